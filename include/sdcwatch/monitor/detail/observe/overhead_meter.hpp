#pragma once

#include <bit>
#include <optional>
#include <sdcwatch/evidence/overhead.hpp>
#include <utility>

namespace sdcwatch::detail {

/// Turns one clock's running totals into entries for the log. The first step is left out, since it
/// is mostly set-up. Not thread-safe.
class OverheadMeter {
 public:
  explicit OverheadMeter(bool on_device) noexcept { pending_.on_device = on_device; }

  /// Gives an entry after 2, 4, 8 … steps, and then after every 64.
  std::optional<OverheadEntry> end_step(std::uint64_t step, std::uint64_t now_ns,
                                        const PartTimes& totals) noexcept {
    if (steps_++ != 0) {
      pending_.step = step;
      pending_.elapsed_ns += now_ns - std::min(now_ns, last_ns_);
      for (std::size_t part = 0; part < kCostParts; ++part)
        pending_.spent_ns[part] += totals[part] - std::min(totals[part], last_totals_[part]);
    }
    last_ns_ = now_ns;
    last_totals_ = totals;
    return steps_ % 64 == 0 || std::has_single_bit(steps_) ? take() : std::nullopt;
  }

  /// The steps that no entry has covered yet, if there are any.
  std::optional<OverheadEntry> take() noexcept {
    if (pending_.elapsed_ns == 0) return std::nullopt;
    return std::exchange(pending_, {.on_device = pending_.on_device});
  }

 private:
  OverheadEntry pending_;
  PartTimes last_totals_{};
  std::uint64_t last_ns_ = 0;
  std::uint64_t steps_ = 0;
};

}  // namespace sdcwatch::detail
