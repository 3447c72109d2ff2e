#pragma once

// Names the outcome of a mismatch from its result and from that of its reruns. These are pure
// functions; docs/verify.md has the table of outcomes.

#include <sdcwatch/verify/detail/check/check.hpp>

namespace sdcwatch::detail {

/// Whether another order of summing could explain a mismatch of the exact results.
inline bool is_within_rounding(const OpCheck& check, const CheckResult& result) noexcept {
  return check.measures && bit_cast<double>(result.pass(CheckResult::kDeviation).largest) <= 1;
}

/// Describes a mismatch in the check's entry. It counts as unconfirmed until `classify` knows more.
inline void note_mismatch(OpCheck& check, const CheckResult& result) {
  CheckEntry& entry = check.entry;
  const bool runs_differ = result.pass(CheckResult::kDifference).sum != 0;
  const PassResult& wrong =
      result.pass(runs_differ ? CheckResult::kDifference : CheckResult::kExcess);
  if (!runs_differ && entry.compares_two_runs()) {
    entry.method = CheckMethod::kBound;  // The two runs agree, but both are outside the bound.
    entry.transform = 0;
  }
  entry.outcome = CheckOutcome::kUnconfirmed;
  entry.elements = wrong.sum;
  entry.first_element = ~wrong.least;
  entry.bits = wrong.bits;
  entry.largest = bit_cast<double>(wrong.largest);
  entry.shape = check.call.shape();
  if (check.measures) check.differing = result.pass(CheckResult::kDeviation).bits;
  entry.may_be_rounding = (check.call.order != SumOrder::kFixed || check.may_take_other_kernel) &&
                          is_within_rounding(check, result);
}

/// The entry for a check's loose results. It is keyed by the operation alone, since no kernel
/// choice can excuse a difference beyond the tolerance.
inline CheckEntry tolerance_entry(const OpCheck& check, const PassResult& deviation) {
  const std::uint64_t key = mix(check.call.op_key(0), CheckMethod::kTolerance);
  CheckEntry entry{
      .step = check.entry.step, .signature = key, .op_key = key, .method = CheckMethod::kTolerance};
  entry.largest = bit_cast<double>(deviation.largest);
  if (!check.profile->rules->is_excessive(entry.largest)) return entry;
  entry.outcome = CheckOutcome::kUnconfirmed;
  entry.may_be_rounding = check.call.order == SumOrder::kByData;  // Or a race among equal indices.
  entry.elements = deviation.sum;
  entry.site = check.entry.site;
  entry.checks_per_step = check.entry.checks_per_step;
  entry.shape = check.call.shape();
  return entry;
}

/// The digest that most reruns of one side gave, if there is one. `first` is that side's field.
inline std::optional<std::uint64_t> majority(const CheckResult& reruns, int first) noexcept {
  const std::span digests(reruns.digests + first, CheckResult::kReruns);
  for (const std::uint64_t digest : digests) {
    if (2 * std::ranges::count(digests, digest) > CheckResult::kReruns) return digest;
  }
  return std::nullopt;
}

/// Whether scaling these operands by a power of two scales the result exactly. It does if no term,
/// and no partial sum, can leave the normal range of fp32 in either run. A product's last bit is at
/// most 48 places below its first.
inline bool scaling_is_exact(const OpCall& call, const CheckResult& reruns) noexcept {
  const PassResult* ranges = &reruns.pass(CheckResult::kRanges);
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

/// Completes the entry of a mismatch that the reruns repeat. That is a fault only if a healthy
/// device is known to pass the check. Returns as `classify` does.
inline bool classify_repeatable(OpCheck& check, const CheckResult& reruns) noexcept {
  // A kernel's edge may sum in another order, which shows in a few outputs of some operands.
  constexpr std::uint64_t kLeastMoved = 16;
  CheckEntry& entry = check.entry;
  const OpCall& call = check.call;
  entry.outcome = CheckOutcome::kRepeatable;
  const bool is_precision_known = call.gemm && call.gemm->accumulation != Accumulation::kUnknown;
  switch (entry.method) {
    case CheckMethod::kRescaled:
      entry.is_conclusive = (entry.transform & kScale) == 0 || scaling_is_exact(call, reruns);
      return entry.is_conclusive;
    case CheckMethod::kRolled:
      entry.is_conclusive = entry.elements >= kLeastMoved && check.profile->rolls_exactly();
      return entry.elements >= kLeastMoved;
    case CheckMethod::kProbe:
      return entry.elements >= kLeastMoved;
    case CheckMethod::kKnownAnswer:
      entry.is_conclusive = is_precision_known;
      return true;
    default:
      entry.is_conclusive = is_precision_known;
      entry.reached_job = true;
      return is_precision_known || check.profile->sums_in_fp32();
  }
}

/// Sets the outcome of a mismatch, by whether the majority of the reruns of each side gives the
/// result that this side gave before. Returns false if the mismatch says nothing about the
/// hardware: the operands have changed, or a healthy device might have it where its peers do not.
inline bool classify(OpCheck& check, const CheckResult& mismatch,
                     const CheckResult& reruns) noexcept {
  CheckEntry& entry = check.entry;
  if (mismatch.digests[CheckResult::kOperands] != reruns.digests[CheckResult::kOperandsAfter])
    return false;
  const auto plain = majority(reruns, CheckResult::kPlainReruns);
  const auto transformed =
      entry.transform != 0 ? majority(reruns, CheckResult::kTransformedReruns) : plain;
  // A graph may replay another kernel than the reruns take, but they all take the same.
  if (check.call.order == SumOrder::kFixed &&
      (!plain || plain == mismatch.digests[CheckResult::kFirst]))
    entry.may_be_rounding = false;
  if (!plain || !transformed) {
    entry.outcome = CheckOutcome::kScattered;
    return true;
  }
  const bool first_holds = plain == mismatch.digests[CheckResult::kFirst];
  const bool second_holds =
      !entry.compares_two_runs() || transformed == mismatch.digests[CheckResult::kSecond];
  if (first_holds && second_holds) return classify_repeatable(check, reruns);
  if (first_holds || second_holds) entry.outcome = CheckOutcome::kTransient;
  entry.reached_job = !first_holds && !entry.is_synthetic();
  return true;
}

}  // namespace sdcwatch::detail
