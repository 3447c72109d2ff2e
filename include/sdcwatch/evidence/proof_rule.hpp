#pragma once

// Note [When a mismatch is a proof]
//
// Two results can differ because the device is faulty, or because the operation is not
// deterministic or a transform is not exact for it. The mismatch alone cannot tell these apart, so
// it is weighed against how the same check usually comes out, on this rank and on its peers.
//
// The judge has all ranks' tallies, and applies `is_proof`. A rank has only its own, and applies
// `is_proof_without_peers`, which asks for all of that and for a steadier past. So a rank that
// stops its job never claims more than a judge would from the same tallies.

#include <sdcwatch/evidence/check_entry.hpp>

namespace sdcwatch::detail {

/// So many checks must agree before an operation counts as deterministic.
inline constexpr std::uint64_t kSteadyChecks = 16;
/// So many mismatches make a fault recurring.
inline constexpr std::uint64_t kRecurringMismatches = 3;
/// So many mismatches that may be rounding must all be one rank's. Among three healthy ranks, that
/// has a chance of 6 in a million.
inline constexpr std::uint64_t kLopsidedMismatches = 12;

/// How the checks with some key have come out.
struct CheckTally {
  std::uint64_t agreed = 0;
  std::uint64_t mismatched = 0;
  std::uint64_t unsteady = 0;   ///< Mismatches in which the same operands gave two results.
  std::uint64_t scattered = 0;  ///< Of those, the ones whose reruns disagreed too.

  void add(const CheckEntry& check) noexcept {
    (check.outcome == CheckOutcome::kAgreed ? agreed : mismatched) += check.count;
    unsteady += check.is_unsteady() ? check.count : 0;
    scattered += check.outcome == CheckOutcome::kScattered ? check.count : 0;
  }

  /// Whether over one outcome is scattered for every 16 that agree. A fault scatters the reruns
  /// only now and then, so such an operation is taken to be nondeterministic.
  [[nodiscard]] bool scatters() const noexcept { return kSteadyChecks * scattered > agreed; }

  /// Whether further exact comparisons would mostly pay for reruns that show nothing new.
  [[nodiscard]] bool is_hopeless() const noexcept {
    return scattered >= kRecurringMismatches || (mismatched >= 8 && mismatched > agreed);
  }

  [[nodiscard]] bool is_steady() const noexcept {
    return agreed >= kSteadyChecks && !scatters() && 2 * unsteady <= agreed;
  }
};

/// Whether a check counts in the tallies of its signature and its op key. A known answer that came
/// out right does not, since it ran only once. Nor does a check to a tolerance.
inline bool tells_of_determinism(const CheckEntry& check) noexcept {
  if (check.method == CheckMethod::kTolerance) return false;
  return check.compares_two_runs() || check.outcome != CheckOutcome::kAgreed;
}

/// What is known around a mismatch.
struct MismatchContext {
  CheckTally same_check;          ///< The checks that should have come out as this one did.
  CheckTally same_op;             ///< The checks of the operation, at any shape.
  std::uint64_t clean_peers = 0;  ///< Ranks that made the same check, and never had a mismatch.
  std::uint64_t events = 1;       ///< This rank's mismatches in the operation.
  bool has_recovered = false;     ///< The same check has agreed on this rank since.
};

/// Whether one rank's own past explains a mismatch without any fault.
inline bool is_usual_on_one_rank(const CheckEntry& mismatch, const CheckTally& past) noexcept {
  if (mismatch.outcome == CheckOutcome::kRepeatable) return !mismatch.is_conclusive;
  if (mismatch.method == CheckMethod::kTolerance)
    return kSteadyChecks * past.mismatched > past.agreed;
  if (past.scatters()) return true;
  return mismatch.outcome == CheckOutcome::kTransient ? past.unsteady > past.agreed + 1
                                                      : 2 * past.unsteady > past.agreed;
}

/// Whether a mismatch that is not usual proves a fault. Otherwise it is a suspicion.
inline bool is_proof(const CheckEntry& mismatch, const MismatchContext& context) noexcept {
  // No rerun can confirm these, so the layer must have agreed before, after, and on a peer.
  if (mismatch.method == CheckMethod::kCheckpoint)
    return mismatch.is_conclusive && context.has_recovered && context.clean_peers >= 1;
  const bool peers_pass = context.clean_peers >= 2;
  if (mismatch.may_be_rounding && (!peers_pass || context.events < kLopsidedMismatches))
    return false;
  switch (mismatch.outcome) {
    case CheckOutcome::kTransient:
      return peers_pass || context.same_op.agreed >= kSteadyChecks;
    case CheckOutcome::kScattered:
      return context.events >= kRecurringMismatches &&
             (peers_pass || context.same_check.agreed >= kRecurringMismatches);
    case CheckOutcome::kRepeatable:
      // Peers had the very same synthetic operands. For a bound, each has operands of its own.
      return mismatch.is_conclusive || (mismatch.is_synthetic() && peers_pass);
    default:
      return false;
  }
}

/// Whether a rank may act on a mismatch by itself. No peer can show it that the mismatch is usual,
/// so the operation must also have been steady here.
inline bool is_proof_without_peers(const CheckEntry& mismatch,
                                   const MismatchContext& context) noexcept {
  if (is_usual_on_one_rank(mismatch, context.same_check) || !is_proof(mismatch, context))
    return false;
  if (mismatch.outcome == CheckOutcome::kRepeatable) return context.same_op.is_steady();
  return context.same_check.is_steady() ||
         (context.same_op.is_steady() && context.same_check.agreed != 0);
}

}  // namespace sdcwatch::detail
