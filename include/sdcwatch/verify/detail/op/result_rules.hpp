#pragma once

// Note [A rule for each result]
//
// One call may have results that repeat to the bit, such as attention's dK and dV, beside one that
// is summed with atomics, such as dQ. Nothing declares which, so it is learnt. Every result starts
// out *exact*. Those that keep differing become *loose*: they are then only held to a tolerance,
// which gives suspicions, and the others go on giving proofs. The mismatches that led there are
// logged like any other, so a faulty card does not get off by making a result loose.

#include <sdcwatch/evidence/proof_rule.hpp>
#include <sdcwatch/verify/detail/op/op_call.hpp>

namespace sdcwatch::detail {

/// What a rank has learnt about the results of one operation. It is shared by all shapes, since a
/// job's shapes may never come back.
class ResultRules {
 public:
  [[nodiscard]] OperandSet loose() const noexcept { return loose_; }
  [[nodiscard]] bool has_mismatched() const noexcept { return has_mismatched_; }

  /// Takes in a comparison of the exact results, of which `differing` did not agree.
  void learn(const CheckEntry& check, OperandSet differing) noexcept {
    if (check.method != CheckMethod::kRepeat) return;
    has_mismatched_ = has_mismatched_ || check.outcome != CheckOutcome::kAgreed;
    differing_ |= differing;
    check.may_be_rounding ? static_cast<void>(++roundings_) : tally_.add(check);
    if (!tally_.is_hopeless() && roundings_ < kLopsidedMismatches + 4) return;
    loose_ |= std::exchange(differing_, 0);
    tally_ = {};
    roundings_ = 0;
  }

  /// Whether loose results are too far apart. `deviation` is in units of their type's tolerance. An
  /// operation that is always noisier than that gets more room, but only so much.
  bool is_excessive(double deviation) noexcept {
    const bool exceeds = deviation > std::max(1.0, 8 * noise_);
    const bool is_learning = ++loose_checks_ <= kLearningChecks;
    if (is_learning || !exceeds) noise_ = std::max(noise_, std::min(deviation, kMostNoise));
    return exceeds && deviation > 8 * noise_;
  }

 private:
  static constexpr std::uint64_t kLearningChecks = 4;
  static constexpr double kMostNoise = 2;

  OperandSet loose_ = 0;
  OperandSet differing_ = 0;
  CheckTally tally_;
  std::uint64_t roundings_ = 0;
  bool has_mismatched_ = false;
  std::uint64_t loose_checks_ = 0;
  double noise_ = 0;
};

}  // namespace sdcwatch::detail
