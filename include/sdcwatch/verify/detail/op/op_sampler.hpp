#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <sdcwatch/monitor/detail/budget/budget.hpp>
#include <utility>

namespace sdcwatch::detail {

/// What the verifier is to do with one operation.
struct Pick {
  enum Task : std::uint8_t {
    kNothing,
    kObserve,  ///< It is not sampled, but the verifier has to see the call.
    kCheck,
  };

  Task task = kNothing;
  std::uint64_t number = 0;  ///< Among the step's GEMMs, or among its other operations.
  bool is_in_graph = false;  ///< A CUDA graph is capturing it.

  explicit operator bool() const noexcept { return task != kNothing; }
};

/// Picks the operations to verify. A step waits for its slowest rank, so the choice follows from
/// the step and the operation's number alone, and all ranks pay in the same steps. The exception is
/// a *focus*: for a few steps after a `SamplingHint`, the rank spends its checks on the GEMMs that
/// come just before the anomalous record.
///
/// It takes no lock. Any thread may call `count`, `may_pick` and `is_picked`, at any time.
class OpSampler {
 public:
  /// Counts an operation, and returns its number.
  std::uint64_t count(bool is_gemm) noexcept {
    return (is_gemm ? gemms_ : others_).count.fetch_add(1, std::memory_order_relaxed);
  }

  /// A quick test, which is true whenever `is_picked` might be.
  [[nodiscard]] bool may_pick(bool is_gemm, std::uint64_t number) const noexcept {
    return is_gemm ? focus_ != 0 || is_due(number, gemms_.share) : is_due(number, others_.share);
  }

  /// `order` is that of the monitor's next record, and so says where in the step the job is.
  bool is_picked(bool is_gemm, std::uint64_t number, std::uint32_t order) noexcept {
    if (const std::uint32_t focus = focus_; focus != 0)
      return is_gemm && is_due_in_focus(focus - 1, order);
    return is_due(number, (is_gemm ? gemms_ : others_).share);
  }

  /// Sets the shares for a step, and returns how many operations the last one had. Shares that the
  /// user has `given` have a floor. `anomaly` is the order of a record to focus on.
  std::uint64_t begin_step(std::uint64_t step, VerifyShares wanted, bool given,
                           std::optional<std::uint32_t> anomaly) noexcept {
    const std::uint64_t gemms = gemms_.count.exchange(0);
    const std::uint64_t others = others_.count.exchange(0);
    const double floor = given ? kFloor : 0;
    const double gemm_floor = others == 0 ? floor : 0.75 * floor;
    step_ = step;
    gemms_.share = as_fixed_point(share_of(gemms, wanted.gemms, gemm_floor));
    others_.share =
        as_fixed_point(share_of(others, wanted.others, gemms == 0 ? floor : floor - gemm_floor));

    checks_per_step_ = std::max<std::uint64_t>(
        1, static_cast<std::uint64_t>(wanted.gemms * static_cast<double>(gemms) +
                                      wanted.others * static_cast<double>(others)));
    last_in_focus_ = in_focus_.exchange(0);
    if (step >= focused_at_ + kFocusSteps || last_in_focus_ == 0) focus_ = 0;
    // A large share reaches those GEMMs often enough, and must not turn away from the rest.
    if (anomaly && wanted.gemms > 0 && wanted.gemms < 0.25 && step >= next_focus_from_) {
      focus_ = *anomaly + 1;
      focused_at_ = step;
      next_focus_from_ = step + 4 * kFocusSteps;
    }
    return gemms + others;
  }

  /// The mean number of checks in a step that a `given` share of `count` operations comes to.
  static double rate_of(std::uint64_t count, double given) noexcept {
    return share_of(count, given, kFloor) * static_cast<double>(count);
  }

  /// The whole number of checks that are due in `step`, for a mean of `rate`.
  static std::uint64_t due_of(double rate, std::uint64_t step) noexcept {
    const auto before = [&](std::uint64_t s) {
      return static_cast<std::uint64_t>(rate * static_cast<double>(s % (1 << 30)));
    };
    return std::max(before(step + 1), before(step)) - before(step);
  }

 private:
  static constexpr double kFloor = 0.5;  // Checks in a step, however small the model.
  static constexpr std::uint64_t kFocusSteps = 8;
  static constexpr std::uint64_t kAll = ~std::uint64_t{0};

  struct OpCounter {
    std::atomic<std::uint64_t> count = 0;
    std::atomic<std::uint64_t> share = 0;  ///< In units of 2^-64.
  };

  static std::uint64_t as_fixed_point(double share) noexcept {
    return share >= 1 ? kAll : static_cast<std::uint64_t>(share * 0x1p64);
  }

  /// Raises a share so that `count` operations get `floor` checks. The count is cut to three bits,
  /// so that peers whose counts differ a little still agree.
  static double share_of(std::uint64_t count, double share, double floor) noexcept {
    if (share == 0 || count == 0) return share;
    const int cut = std::max(0, static_cast<int>(std::bit_width(count)) - 3);
    return std::max(share, floor / static_cast<double>(count >> cut << cut));
  }

  /// The golden ratio spreads the operations evenly round a circle. A window as wide as the share
  /// moves on by its width in each step, and so reaches every operation once in a rotation.
  [[nodiscard]] bool is_due(std::uint64_t number, std::uint64_t share) const noexcept {
    return share == kAll || (number + 1) * 0x9e3779b97f4a7c15 - step_ * share < share;
  }

  /// The GEMMs within two records before the anomalous one are checked in rotation.
  bool is_due_in_focus(std::uint32_t anomaly, std::uint32_t order) noexcept {
    if (order > anomaly || order + 2 < anomaly) return false;
    const std::uint64_t index = in_focus_++;
    const std::uint64_t checks = checks_per_step_;
    const std::uint64_t count = std::max(last_in_focus_.load(), index + 1);
    return (index + step_ * checks) % count < checks && (index < checks || index < last_in_focus_);
  }

  OpCounter gemms_;
  OpCounter others_;
  std::atomic<std::uint64_t> step_ = 0;

  std::atomic<std::uint32_t> focus_ = 0;  ///< One more than the anomalous record's order, or 0.
  std::atomic<std::uint64_t> checks_per_step_ = 1;
  std::atomic<std::uint64_t> in_focus_ = 0;       ///< The GEMMs in focus so far in this step.
  std::atomic<std::uint64_t> last_in_focus_ = 0;  ///< Those of the whole last step.
  std::uint64_t focused_at_ = 0;
  std::uint64_t next_focus_from_ = 0;
};

}  // namespace sdcwatch::detail
