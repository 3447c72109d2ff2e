#pragma once

#include <cmath>
#include <sdcwatch/verify/detail/op/result_rules.hpp>

namespace sdcwatch::detail {

/// What a rank has learnt about the calls with one signature: which transforms are exact for them,
/// and how their checks come out. No transform is used on a GEMM's own operands until a probe has
/// found it exact.
class OpProfile {
 public:
  OpProfile(const OpCall& call, std::shared_ptr<ResultRules> of_operation) noexcept
      : rules(std::move(of_operation)),
        is_gemm_(call.gemm),
        candidates_(candidates_for(call)),
        has_bound_(call.is_plain_gemm() && are_floats(call)),
        has_known_answer_(has_bound_ && call.slots[0].matrix.columns <= 1 << 20 &&
                          scales_exactly(call.gemm.value_or(GemmForm{}).alpha)) {}

  /// Counts a sampled call, and says whether to check it. Of GEMMs that seldom agree only one in 16
  /// is checked, since each mismatch costs ten reruns.
  bool take_sample() noexcept { return ++samples_ % 16 == 0 || !is_gemm_ || !tally_.is_hopeless(); }

  /// The results that this check holds to a tolerance. See Note [A rule for each result]. One that
  /// has never differed at these shapes is exact again, and so are all of them once in 64 checks.
  [[nodiscard]] OperandSet loose_results(SumOrder order) const noexcept {
    if (order == SumOrder::kByData) return ~OperandSet{0};
    if (is_gemm_ || samples_ % 64 == 0) return 0;
    return rules->loose() & (measured_ < kChecksToTighten ? ~OperandSet{0} : differing_);
  }

  /// The transform for this check. Those that move rows and those that change values alternate.
  [[nodiscard]] Transform transform() const noexcept {
    if (!is_gemm_) return samples_ % 2 == 0 ? candidates_ : Transform{0};
    if (!probed_) return 0;
    const Transform of_values = candidates_ & (kNegate | kScale);
    return (candidates_ & kRoll) != 0 && (samples_ % 2 != 0 || of_values == 0) ? kRoll : of_values;
  }

  /// Whether a `RetryWindow` may open. They are rationed, since each costs up to 32 checks.
  bool take_retry_window() noexcept {
    const bool may = tally_.scattered < 3 &&
                     retry_windows_ < kFirstRetryWindows + samples_ / kSamplesPerRetryWindow;
    retry_windows_ += may ? 1 : 0;
    return may;
  }

  /// The transforms to probe now, if any. Call `end_probe` when that probe is over.
  Transform take_probe() noexcept {
    if (probed_ || probing_ || candidates_ == 0 || ++probes_ > kMaxProbes) return 0;
    probing_ = true;
    return candidates_;
  }
  void end_probe() noexcept { probing_ = false; }

  /// Whether moving the rows is known to be exact. Only GEMMs have probes, so the others must have
  /// shown it on the job's operands.
  [[nodiscard]] bool rolls_exactly() const noexcept { return is_gemm_ || rolls_agreed_ >= 4; }
  /// Whether a second run is known to take the kernel that a CUDA graph replays.
  [[nodiscard]] bool has_repeated() const noexcept { return repeats_agreed_ >= 2; }
  [[nodiscard]] bool has_bound() const noexcept { return has_bound_; }
  [[nodiscard]] bool has_known_answer() const noexcept { return has_known_answer_; }
  /// Peers go through the same few seeds, so that the judge can compare them.
  std::uint8_t next_seed() noexcept { return static_cast<std::uint8_t>(answers_++ % 16); }
  /// True once a known answer has come out right, which shows that partial sums keep 24 bits.
  [[nodiscard]] bool sums_in_fp32() const noexcept { return sums_in_fp32_ && has_known_answer_; }

  /// Takes in an outcome. A mismatch that repeats but proves nothing rules out what may have caused
  /// it: the known answer, or one transform.
  void learn(const CheckEntry& check) noexcept {
    tally_.add(check);
    if (check.outcome == CheckOutcome::kAgreed) {
      repeats_agreed_ += check.method == CheckMethod::kRepeat ? 1 : 0;
      rolls_agreed_ += check.method == CheckMethod::kRolled ? 1 : 0;
      probed_ = probed_ || (check.method == CheckMethod::kProbe && check.transform == candidates_);
      sums_in_fp32_ = sums_in_fp32_ || check.method == CheckMethod::kKnownAnswer;
      return;
    }
    if (check.outcome != CheckOutcome::kRepeatable || check.is_conclusive) return;
    has_known_answer_ = has_known_answer_ && check.method != CheckMethod::kKnownAnswer;
    // The likeliest cause goes first.
    const Transform blamed = (check.transform & kRoll) != 0    ? kRoll
                             : (check.transform & kScale) != 0 ? kScale
                                                               : check.transform;
    candidates_ &= static_cast<Transform>(~blamed);
  }

  /// Takes in which results differed in a plain second run, whether exact or loose.
  void note_differing(OperandSet results) noexcept {
    differing_ |= results;
    ++measured_;
  }

  const std::shared_ptr<ResultRules> rules;

 private:
  static constexpr int kMaxProbes = 8;
  static constexpr std::uint64_t kChecksToTighten = 8;
  static constexpr std::uint64_t kFirstRetryWindows = 4;
  static constexpr std::uint64_t kSamplesPerRetryWindow = 128;

  static bool scales_exactly(double factor) noexcept {
    int exponent = 0;
    return std::abs(std::frexp(factor, &exponent)) == 0.5 && std::abs(exponent) <= 8;
  }

  static bool are_floats(const OpCall& call) noexcept {
    const std::size_t count = call.addend().value_or(GemmForm::kResult) + 1;
    return std::ranges::all_of(call.operands().first(count), [](const Operand& operand) {
      return is_float(operand.matrix.dtype);
    });
  }

  /// The transforms that may be exact for a call, before any probe.
  static Transform candidates_for(const OpCall& call) noexcept {
    if (!call.gemm) return call.by_rows != 0 ? kRoll : 0;
    // A product of a matrix with itself may have a kernel of its own.
    if (call.gemm->formula == GemmForm::kOpaque || !are_floats(call) ||
        call.overlap(GemmForm::kLeft, GemmForm::kRight)) {
      return 0;
    }
    if (!call.is_plain_gemm()) return kNegate;
    // Ordinary values of fp16 and fp8 are too near the ends of their range to be scaled.
    const bool scales = std::ranges::all_of(call.operands(), [](const Operand& operand) {
      return BitLayout(operand.matrix.dtype).bias >= 127;
    });
    // A probe's noise shows neither the order of short sums, nor an edge that rounds `alpha` apart.
    const Matrix& left = call.slots[GemmForm::kLeft].matrix;
    const bool rolls = left.rows > 1 && left.columns >= 32 && scales_exactly(call.gemm->alpha) &&
                       (call.gemm->beta == 0 || scales_exactly(call.gemm->beta));
    return kNegate | (scales ? kScale : 0) | (rolls ? kRoll : 0);
  }

  bool is_gemm_;
  Transform candidates_;
  bool has_bound_;
  bool has_known_answer_;
  bool sums_in_fp32_ = false;

  bool probed_ = false;
  bool probing_ = false;
  std::uint64_t probes_ = 0;
  std::uint64_t retry_windows_ = 0;
  std::uint64_t answers_ = 0;
  std::uint64_t samples_ = 0;
  std::uint64_t rolls_agreed_ = 0;
  std::uint64_t repeats_agreed_ = 0;
  std::uint64_t measured_ = 0;
  OperandSet differing_ = 0;
  CheckTally tally_;
};

}  // namespace sdcwatch::detail
