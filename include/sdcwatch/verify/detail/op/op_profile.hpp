#pragma once

#include <cmath>
#include <sdcwatch/verify/detail/op/op_call.hpp>

namespace sdcwatch::detail {

/// What a rank has learnt about one kind of operation. No change is used on the job's operands
/// until a probe has found it exact.
class OpProfile {
 public:
  explicit OpProfile(const OpCall& call) noexcept
      : candidates_(candidates_for(call)),
        has_formula_(call.is_plain_gemm() && are_floats(call)),
        has_answer_(has_formula_ && call.slots[0].matrix.columns <= 1 << 20 &&
                    scales_exactly(call.gemm.value_or(GemmForm{}).alpha)) {}

  /// False for most samples of a kind that seldom agrees, since each mismatch costs ten runs.
  bool take_sample() noexcept {
    const bool is_hopeless = scattered_ >= 3 || (mismatches_ >= 8 && mismatches_ > agreed_);
    return ++samples_ % 16 == 0 || !is_hopeless;
  }

  [[nodiscard]] Transform transform() const noexcept {
    if (!probed_) return 0;
    const Transform of_values = candidates_ & (kNegate | kScale);
    return (candidates_ & kRoll) != 0 && (samples_ % 2 != 0 || of_values == 0) ? kRoll : of_values;
  }

  bool take_hunt() noexcept {
    const bool may = scattered_ < 3 && hunts_ < kFirstHunts + samples_ / kSamplesPerHunt;
    hunts_ += may ? 1 : 0;
    return may;
  }

  /// The changes to probe now, if any.
  Transform take_probe() noexcept {
    if (probed_ || probing_ || candidates_ == 0 || ++probes_ > kMaxProbes) return 0;
    probing_ = true;
    return candidates_;
  }
  void end_probe() noexcept { probing_ = false; }

  [[nodiscard]] bool has_formula() const noexcept { return has_formula_; }
  [[nodiscard]] bool has_answer() const noexcept { return has_answer_; }
  /// Peers go through the same few seeds, so that the judge can compare them.
  std::uint8_t next_seed() noexcept { return static_cast<std::uint8_t>(answers_++ % 16); }
  /// A known answer has come out right, so partial sums keep 24 bits.
  [[nodiscard]] bool sums_widely() const noexcept { return sums_widely_ && has_answer_; }

  void learn(const CheckEntry& trial) noexcept {
    if (trial.outcome == CheckOutcome::kAgreed) {
      ++agreed_;
      probed_ = probed_ || (trial.method == CheckMethod::kProbe && trial.transform == candidates_);
      sums_widely_ = sums_widely_ || trial.method == CheckMethod::kKnownAnswer;
      return;
    }
    ++mismatches_;

    scattered_ += trial.outcome == CheckOutcome::kScattered ? 1 : 0;
    if (trial.outcome != CheckOutcome::kRepeatable || trial.is_conclusive) return;
    has_answer_ = has_answer_ && trial.method != CheckMethod::kKnownAnswer;
    // The likeliest cause goes first.
    const Transform blamed = (trial.transform & kRoll) != 0    ? kRoll
                             : (trial.transform & kScale) != 0 ? kScale
                                                               : trial.transform;
    candidates_ &= static_cast<Transform>(~blamed);
  }

 private:
  static constexpr int kMaxProbes = 8;
  static constexpr std::uint64_t kFirstHunts = 4;
  static constexpr std::uint64_t kSamplesPerHunt = 128;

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

  static Transform candidates_for(const OpCall& call) noexcept {
    // A product of a matrix with itself may have a kernel of its own.
    if (!call.gemm || call.gemm->formula == GemmForm::kOpaque || !are_floats(call) ||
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

  Transform candidates_;
  bool has_formula_;
  bool has_answer_;
  bool sums_widely_ = false;

  bool probed_ = false;
  bool probing_ = false;
  std::uint64_t probes_ = 0;
  std::uint64_t hunts_ = 0;
  std::uint64_t answers_ = 0;
  std::uint64_t samples_ = 0;
  std::uint64_t agreed_ = 0;
  std::uint64_t mismatches_ = 0;
  std::uint64_t scattered_ = 0;
};

}  // namespace sdcwatch::detail
