#pragma once

// Reads the boards of a mismatch, and of the further runs that followed it.

#include <sdcwatch/verify/detail/check/check_result.hpp>
#include <sdcwatch/verify/detail/op/op_profile.hpp>

namespace sdcwatch::detail {

inline void note_mismatch(CheckEntry& trial, const PassResult& result) noexcept {
  trial.elements = result.sum;
  trial.first_element = ~result.least;
  trial.bits = result.bits;
  trial.largest = bit_cast<double>(result.largest);
}

/// The digest that most of the further runs gave.
inline std::optional<std::uint64_t> majority(const CheckResult& inquiry, int first) noexcept {
  const std::span runs(inquiry.results + first, CheckResult::kRuns);
  for (const PassResult& run : runs) {
    if (2 * std::ranges::count(runs, run.sum, &PassResult::sum) > CheckResult::kRuns)
      return run.sum;
  }
  return std::nullopt;
}

/// Whether no term, and no partial sum, can have left the normal range of fp32 in either run. A
/// product's last bit is 48 places below its first at most.
inline bool scaling_is_exact(const OpCall& call, const CheckResult& inquiry) noexcept {
  const PassResult* ranges = inquiry.results + CheckResult::kRanges;
  const auto least = [&](int i) {
    return ranges[i].least == 0 ? 1 : bit_cast<double>(~ranges[i].least);
  };
  const auto most = [&](int i) { return std::max(1.0, bit_cast<double>(ranges[i].largest)); };
  const GemmForm form = call.gemm.value_or(GemmForm{});
  const double alpha = std::abs(form.alpha);
  const double beta = form.beta == 0 ? 1 : std::abs(form.beta);
  const auto depth = static_cast<double>(call.slots[GemmForm::kLeft].matrix.columns);
  return ranges[0].sum + ranges[1].sum + ranges[2].sum == 0 &&
         std::min({least(0) * least(1), least(0), least(1)}) * std::min(1.0, alpha) >= 0x1p-78 &&
         least(2) * std::min(1.0, beta) >= 0x1p-78 &&
         most(0) * most(1) * depth * std::max(1.0, alpha) <= 0x1p120 &&
         most(2) * std::max(1.0, beta) <= 0x1p120;
}

/// Completes the entry of a mismatch. False if that says nothing about the hardware: the operands
/// have changed, or a healthy device might have done the same where its peers did not.
inline bool rule(CheckEntry& trial, const OpCall& call, const OpProfile& habit,
                 const CheckResult& mismatch, const CheckResult& inquiry) noexcept {
  // An edge that sums in another order shows in a few outputs, and only for some operands.
  constexpr std::uint64_t kLeastMoved = 16;
  const auto digest = [&](int field) { return mismatch.results[field].sum; };
  if (digest(CheckResult::kOperands) != inquiry.results[CheckResult::kOperandsAfter].sum)
    return false;

  const auto plain = majority(inquiry, CheckResult::kPlainRuns);
  const auto changed = trial.transform != 0 ? majority(inquiry, CheckResult::kChangedRuns) : plain;
  if (!plain || !changed) {
    trial.outcome = CheckOutcome::kScattered;
    return true;
  }
  const bool first_holds = plain == digest(CheckResult::kFirst);
  const bool second_holds = !trial.compares_two_runs() || changed == digest(CheckResult::kSecond);
  if (!first_holds || !second_holds) {
    trial.outcome =
        first_holds || second_holds ? CheckOutcome::kTransient : CheckOutcome::kUnconfirmed;
    trial.reached_job = !first_holds && trial.method != CheckMethod::kProbe &&
                        trial.method != CheckMethod::kKnownAnswer;
    return true;
  }

  trial.outcome = CheckOutcome::kRepeatable;
  const bool sums_are_known = call.gemm && call.gemm->accumulation != Accumulation::kUnknown;
  switch (trial.method) {
    case CheckMethod::kRescaled:
      return trial.is_conclusive =
                 (trial.transform & kScale) == 0 || scaling_is_exact(call, inquiry);
    case CheckMethod::kRolled:
      return trial.is_conclusive = trial.elements >= kLeastMoved;
    case CheckMethod::kProbe:
      return trial.elements >= kLeastMoved;
    case CheckMethod::kKnownAnswer:
      trial.is_conclusive = sums_are_known;
      return true;
    default:
      trial.is_conclusive = sums_are_known;
      trial.reached_job = true;
      return sums_are_known || habit.sums_widely();
  }
}

}  // namespace sdcwatch::detail
