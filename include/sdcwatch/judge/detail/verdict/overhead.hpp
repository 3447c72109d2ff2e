#pragma once

// Turns the overhead entries of a rank's log into shares of its time.

#include <sdcwatch/evidence/overhead.hpp>
#include <sdcwatch/judge/verdict.hpp>

namespace sdcwatch::detail {

/// Adds up the overhead that one rank has logged.
class OverheadTally {
 public:
  void add(const OverheadEntry& entry) noexcept {
    Clock& clock = entry.on_device ? device_ : host_;
    clock.elapsed_ns += static_cast<double>(entry.elapsed_ns);
    for (std::size_t part = 0; part < kCostParts; ++part)
      clock.spent_ns[part] += static_cast<double>(entry.spent_ns[part]);
  }

  /// How long the rank's steps have taken.
  [[nodiscard]] double seconds() const noexcept {
    return std::max(host_.elapsed_ns, device_.elapsed_ns) / 1e9;
  }

  /// Empty if the rank has logged no overhead.
  [[nodiscard]] std::optional<Overhead> of_rank(std::uint32_t rank) const {
    if (device_.elapsed_ns == 0 && host_.elapsed_ns == 0) return std::nullopt;
    Overhead overhead;
    overhead.rank = static_cast<int>(rank);
    for (std::size_t part = 0; part < kCostParts; ++part) {
      const Overhead::Shares shares{device_.share_of(part), host_.share_of(part)};
      overhead.parts[std::string(name_of(static_cast<CostPart>(part)))] = shares;
      overhead.total.device += shares.device;
      overhead.total.host += shares.host;
    }
    return overhead;
  }

 private:
  struct Clock {
    double elapsed_ns = 0;
    std::array<double, kCostParts> spent_ns{};

    [[nodiscard]] double share_of(std::size_t part) const noexcept {
      return elapsed_ns == 0 ? 0 : spent_ns[part] / elapsed_ns;
    }
  };

  Clock device_;
  Clock host_;
};

}  // namespace sdcwatch::detail
