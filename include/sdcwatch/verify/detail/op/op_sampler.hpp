#pragma once

// Picks the operations to verify. A step waits for its slowest rank, so the choice follows from the
// step and the operation's number alone, and peers pay at the same time.

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <sdcwatch/monitor/detail/budget/budget.hpp>
#include <utility>

namespace sdcwatch::detail {

struct Pick {
  enum Task : std::uint8_t {
    kNothing,
    kAttend,  ///< Not picked, but the engine has to see the call.
    kChecksum,
    kTrial,
  };

  Task task = kNothing;
  std::uint64_t number = 0;  ///< Among the step's GEMMs, or among its other operations.
  bool is_captured = false;  ///< In a CUDA graph.

  explicit operator bool() const noexcept { return task != kNothing; }
};

/// It takes no lock. `count`, `may_pick` and `pick` may run on many threads, and beside the rest.
class OpSampler {
 public:
  /// Returns the operation's number.
  std::uint64_t count(bool is_gemm) noexcept {
    return (is_gemm ? gemms_ : others_).count.fetch_add(1, std::memory_order_relaxed);
  }

  /// False if `pick` is sure to give nothing.
  [[nodiscard]] bool may_pick(bool is_gemm, std::uint64_t number) const noexcept {
    if (!is_gemm) return is_due(number, others_.share);
    return scent_ != 0 || is_due(number, gemms_.share) || is_due(number, checksums_);
  }

  /// `order` is that of the monitor's next record, and so says where in the step the job is.
  Pick pick(bool is_gemm, std::uint64_t number, std::uint32_t order) noexcept {
    if (const std::uint32_t scent = scent_; scent != 0)
      return {is_gemm && follows(scent - 1, order) ? Pick::kTrial : Pick::kNothing, number};
    if (is_due(number, (is_gemm ? gemms_ : others_).share)) return {Pick::kTrial, number};
    return {is_gemm && is_due(number, checksums_) ? Pick::kChecksum : Pick::kNothing, number};
  }

  /// Returns how many operations the last step had. Shares that are `given`, and not planned, have
  /// a floor. `scent` is as in `SharedState::scent`.
  std::uint64_t begin_step(std::uint64_t step, VerifyShares wanted, bool given, double checksums,
                           std::uint32_t scent) noexcept {
    const std::uint64_t gemms = gemms_.count.exchange(0);
    const std::uint64_t others = others_.count.exchange(0);
    const double floor = given ? kFloor : 0;
    const double gemm_floor = others == 0 ? floor : 0.75 * floor;
    const double gemm_share = share_of(gemms, wanted.gemms, gemm_floor);
    step_ = step;
    gemms_.share = fixed(gemm_share * (1 - checksums));
    checksums_ = fixed(gemm_share * checksums * kChecksumsPerTrial);
    others_.share = fixed(share_of(others, wanted.others, gemms == 0 ? floor : floor - gemm_floor));

    allowance_ = std::max<std::uint64_t>(
        1, static_cast<std::uint64_t>(wanted.gemms * static_cast<double>(gemms) +
                                      wanted.others * static_cast<double>(others)));
    near_before_ = near_.exchange(0);
    if (step >= scent_since_ + kScentSteps || near_before_ == 0) scent_ = 0;
    // A large budget reaches those sites often enough, and must not turn away from the rest.
    if (scent != 0 && wanted.gemms > 0 && wanted.gemms < 0.25 && step >= rested_at_) {
      scent_ = scent;
      scent_since_ = step;
      rested_at_ = step + 4 * kScentSteps;
    }
    return gemms + others;
  }

  /// How many of the `count` operations that graphs replay a `given` share asks for in a step.
  static double rate_of(std::uint64_t count, double given) noexcept {
    return share_of(count, given, kFloor) * static_cast<double>(count);
  }

  /// The whole number that is due in `step`, for a mean of `rate`.
  static std::uint64_t due_of(double rate, std::uint64_t step) noexcept {
    const auto before = [&](std::uint64_t s) {
      return static_cast<std::uint64_t>(rate * static_cast<double>(s % (1 << 30)));
    };
    return std::max(before(step + 1), before(step)) - before(step);
  }

 private:
  static constexpr double kFloor = 0.5;  // Operations in a step, however small the model.
  static constexpr double kChecksumsPerTrial = 4;
  static constexpr std::uint64_t kScentSteps = 8;
  static constexpr std::uint64_t kAll = ~std::uint64_t{0};

  struct Wheel {
    std::atomic<std::uint64_t> count = 0;
    std::atomic<std::uint64_t> share = 0;  ///< Of 2^64.
  };

  static std::uint64_t fixed(double share) noexcept {
    return share >= 1 ? kAll : static_cast<std::uint64_t>(share * 0x1p64);
  }

  /// The count is cut to three bits, so that peers whose counts differ a little still agree.
  static double share_of(std::uint64_t count, double verify, double floor) noexcept {
    if (verify == 0 || count == 0) return verify;
    const int cut = std::max(0, static_cast<int>(std::bit_width(count)) - 3);
    return std::max(verify, floor / static_cast<double>(count >> cut << cut));
  }

  /// The golden ratio spreads the operations evenly round a circle. A window as wide as the share
  /// moves on by its width in each step, and so reaches every one once in a turn.
  [[nodiscard]] bool is_due(std::uint64_t number, std::uint64_t share) const noexcept {
    return share == kAll || (number + 1) * 0x9e3779b97f4a7c15 - step_ * share < share;
  }

  /// The GEMMs just before the odd record take turns.
  bool follows(std::uint32_t odd, std::uint32_t order) noexcept {
    if (order > odd || order + 2 < odd) return false;
    const std::uint64_t index = near_++;
    const std::uint64_t allowance = allowance_;
    const std::uint64_t count = std::max(near_before_.load(), index + 1);
    return (index + step_ * allowance) % count < allowance &&
           (index < allowance || index < near_before_);
  }

  Wheel gemms_;
  Wheel others_;
  std::atomic<std::uint64_t> checksums_ = 0;
  std::atomic<std::uint64_t> step_ = 0;

  std::atomic<std::uint32_t> scent_ = 0;
  std::atomic<std::uint64_t> allowance_ = 1;
  std::atomic<std::uint64_t> near_ = 0;
  std::atomic<std::uint64_t> near_before_ = 0;
  std::uint64_t scent_since_ = 0;
  std::uint64_t rested_at_ = 0;
};

}  // namespace sdcwatch::detail
