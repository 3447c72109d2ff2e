#pragma once

// From the ranks' entries on each kind of kernel to the shares of the job's work that were in reach
// and that were checked.

#include <algorithm>
#include <cmath>
#include <functional>
#include <sdcwatch/evidence/kernel_entry.hpp>
#include <sdcwatch/judge/verdict.hpp>

namespace sdcwatch::detail {

/// What the user can do about an obstacle.
constexpr std::string_view advice_on(Obstacle obstacle) noexcept {
  constexpr std::string_view kAdvice[] = {
      "",
      "it is in a CUDA graph, and cannot be run again outside; docs/verify.md says which can",
      "a check does not fit in memory; raise verify_bytes",
      "its arguments overlap, or are no plain tensors; test the card between jobs",
      "it may communicate or keep state, and is never run twice; test the card between jobs",
      "if it neither communicates nor keeps state, pass it to sdcwatch.verify",
      "it launches kernels past all hooks; wrap the function that does so in sdcwatch.verify"};
  return kAdvice[static_cast<int>(obstacle)];
}

/// Adds up `KernelEntry`s by name, over ranks and steps.
class KernelTally {
 public:
  [[nodiscard]] bool empty() const noexcept { return work_ns() == 0; }

  void add(const KernelEntry& entry) {
    const auto real = [](std::uint64_t count) { return static_cast<double>(count); };
    add(entry.name,
        {entry.obstacle, real(entry.work_ns), real(entry.barred_ns), real(entry.checked_ns),
         real(entry.loose_ns), real(entry.tried), real(entry.failed)});
  }

  void merge(const KernelTally& other) {
    for (const auto& [name, sums] : other.kinds_) add(name, sums);
  }

  [[nodiscard]] Coverage coverage() const {
    return {share_of(&Sums::reachable_ns), share_of([](const Sums& kind) {
              return std::min(kind.checked_ns, kind.reachable_ns());
            })};
  }

  /// The share of the work that is in reach, and compared bit for bit.
  [[nodiscard]] double exact() const {
    return share_of([](const Sums& kind) {
      return kind.reachable_ns() * (kind.checked_ns == 0 ? 1 : 1 - kind.loose_ns / kind.checked_ns);
    });
  }

  /// The largest kernels that are out of reach.
  [[nodiscard]] std::vector<UnverifiedKernel> unverified() const {
    std::vector<UnverifiedKernel> list;
    const double all = work_ns();
    for (const auto& [name, kind] : kinds_) {
      const double share = (kind.work_ns - kind.reachable_ns()) / all;
      if (share >= kLeastListed)
        list.push_back({name, share, std::string(name_of(kind.obstacle)),
                        std::string(advice_on(kind.obstacle))});
    }
    std::ranges::stable_sort(list, std::greater(), &UnverifiedKernel::share);
    list.resize(std::min(list.size(), kMostListed));
    return list;
  }

  /// The longest mean time between faults at which, in `seconds` of training, one would have fallen
  /// in an exact check with a chance of 95%. Faults are taken to strike all work alike.
  [[nodiscard]] double detectable_interval(double seconds) const {
    const double share = share_of([](const Sums& kind) { return kind.checked_ns - kind.loose_ns; });
    return share * seconds / -std::log(0.05);
  }

 private:
  static constexpr std::size_t kMaxKinds = 1 << 14;
  static constexpr std::size_t kMostListed = 8;
  static constexpr double kLeastListed = 0.001;

  struct Sums {
    Obstacle obstacle = Obstacle::kNone;
    double work_ns = 0;
    double barred_ns = 0;
    double checked_ns = 0;
    double loose_ns = 0;
    double tried = 0;
    double failed = 0;

    /// A call that is known to be out of reach also fails if it is sampled, so the two do not add.
    [[nodiscard]] double reachable_ns() const noexcept {
      return std::min(work_ns - barred_ns, tried == 0 ? work_ns : work_ns * (1 - failed / tried));
    }
  };

  void add(const std::string& name, const Sums& more) {
    Sums& sums =
        kinds_[kinds_.size() < kMaxKinds || kinds_.contains(name) ? name : "other kernels"];
    if (more.obstacle != Obstacle::kNone) sums.obstacle = more.obstacle;
    for (const auto field : {&Sums::work_ns, &Sums::barred_ns, &Sums::checked_ns, &Sums::loose_ns,
                             &Sums::tried, &Sums::failed})
      sums.*field += more.*field;
  }

  [[nodiscard]] double work_ns() const noexcept {
    double sum = 0;
    for (const auto& [name, kind] : kinds_) sum += kind.work_ns;
    return sum;
  }

  /// Rounded to a millionth, so that the whole is exactly 1.
  template <class Part>
  [[nodiscard]] double share_of(Part part) const {
    double sum = 0;
    for (const auto& [name, kind] : kinds_) sum += std::invoke(part, kind);
    return std::round(1e6 * sum / work_ns()) / 1e6;
  }

  std::map<std::string, Sums> kinds_;
};

}  // namespace sdcwatch::detail
