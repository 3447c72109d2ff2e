#pragma once

// Reads the boards of a mismatch, and of the further runs that followed it.

#include <sdcwatch/verify/detail/board.hpp>
#include <sdcwatch/verify/detail/habit.hpp>

namespace sdcwatch::detail {

inline void note_mismatch(TrialEntry& trial, const PassResult& result) noexcept {
  trial.elements = result.sum;
  trial.first_element = ~result.least;
  trial.bits = result.bits;
  trial.largest = bit_cast<double>(result.largest);
}

/// The digest that most of the further runs gave.
inline std::optional<std::uint64_t> majority(const Board& inquiry, int first) noexcept {
  const std::span runs(inquiry.results + first, Board::kRuns);
  for (const PassResult& run : runs) {
    if (2 * std::ranges::count(runs, run.sum, &PassResult::sum) > Board::kRuns) return run.sum;
  }
  return std::nullopt;
}

/// Whether no term, and no partial sum, can have left the normal range of fp32 in either run. A
/// product's last bit is 48 places below its first at most.
inline bool scaling_is_exact(const Call& call, const Board& inquiry) noexcept {
  const PassResult* ranges = inquiry.results + Board::kRanges;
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
inline bool rule(TrialEntry& trial, const Call& call, const Habit& habit, const Board& mismatch,
                 const Board& inquiry) noexcept {
  // An edge that sums in another order shows in a few outputs, and only for some operands.
  constexpr std::uint64_t kLeastMoved = 16;
  const auto digest = [&](int field) { return mismatch.results[field].sum; };
  if (digest(Board::kOperands) != inquiry.results[Board::kOperandsAfter].sum) return false;

  const auto plain = majority(inquiry, Board::kPlainRuns);
  const auto changed = trial.changes != 0 ? majority(inquiry, Board::kChangedRuns) : plain;
  if (!plain || !changed) {
    trial.ruling = Ruling::kScattered;
    return true;
  }
  const bool first_holds = plain == digest(Board::kFirst);
  const bool second_holds = !trial.compares_two_runs() || changed == digest(Board::kSecond);
  if (!first_holds || !second_holds) {
    trial.ruling = first_holds || second_holds ? Ruling::kTransient : Ruling::kUnconfirmed;
    trial.reached_job =
        !first_holds && trial.method != Method::kProbe && trial.method != Method::kKnownAnswer;
    return true;
  }

  trial.ruling = Ruling::kRepeatable;
  const bool sums_are_known = call.gemm && call.gemm->accumulation != Accumulation::kUnknown;
  switch (trial.method) {
    case Method::kRescaled:
      return trial.rigorous = (trial.changes & kScale) == 0 || scaling_is_exact(call, inquiry);
    case Method::kRolled:
      return trial.rigorous = trial.elements >= kLeastMoved;
    case Method::kProbe:
      return trial.elements >= kLeastMoved;
    case Method::kKnownAnswer:
      trial.rigorous = sums_are_known;
      return true;
    default:
      trial.rigorous = sums_are_known;
      trial.reached_job = true;
      return sums_are_known || habit.sums_widely();
  }
}

}  // namespace sdcwatch::detail
