#pragma once

// Finds an attempt's last clean step: the latest whose state is safe to resume from.

#include <sdcwatch/judge/detail/verdict/attempt_verdict.hpp>
#include <sdcwatch/judge/detail/verdict/findings.hpp>
#include <sdcwatch/judge/detail/verdict/gaps.hpp>

namespace sdcwatch::detail {

/// The last step before a fault that a sampled check found may have begun.
///
/// Such a fault can go unseen for a while. If it is caught r times a step, it stays unseen for
/// ln(100) / r steps only 1 time in 100. The rate r is the finding's events over the steps since
/// its first. A job that stops at once would give far too high a rate, so the steps of 100 further
/// checks are added to that window. docs/judge.md has an example.
inline Step step_before_onset(const Finding& finding, const AttemptVerdict& verdict,
                              std::size_t ranks) {
  constexpr double kAssumedChecks = 100;
  const auto first = static_cast<double>(finding.first_step);
  const auto steps = static_cast<double>(verdict.last_step - verdict.first_step + 1);
  const auto checks = static_cast<double>(verdict.tallies.at(finding.check).checked);
  const double checks_per_step = std::max(1.0, checks / static_cast<double>(ranks)) / steps;
  const double window = std::max(1.0, static_cast<double>(verdict.last_step) - first + 1) +
                        kAssumedChecks / checks_per_step;
  const double unseen = std::log(100.0) * window / static_cast<double>(finding.events);
  return static_cast<Step>(std::max(-1.0, first - 1 - std::ceil(unseen)));
}

/// The last step up to which a rank's log is complete enough to clear it.
inline Step last_complete_step(const RankCursor& cursor, Step last_recorded, bool has_replicas) {
  Step whole = cursor.closed() && cursor.last_ended_step() == kNever ? cursor.last_step()
                                                                     : cursor.last_ended_step();
  whole = std::min(whole, first_silent_step(cursor, last_recorded) - 1);
  // Dropped records end the clean steps, unless replicas are recorded: a later agreement clears
  // them.
  for (const auto& [cause, drop] : cursor.drops()) {
    if (!has_replicas && cause != DropCause::kSizeCap && cause != DropCause::kRemovedProof)
      whole = std::min(whole, static_cast<Step>(drop.first_step) - 1);
  }
  return whole;
}

/// Limits that checks set on the last clean step. `kForever` sets none.
struct CleanBounds {
  Step replicas_cleared = kForever;  ///< The last step up to which all replicas agree.
  Step first_unweighed = kForever;   ///< The first step with a mismatch that could not be graded.
};

/// Sets the verdict's `last_clean` and `onsets`. `cursors` is indexed by rank, with null for a
/// missing log.
inline void find_last_clean(AttemptVerdict& verdict,
                            const std::vector<FindingSet::Episode>& episodes,
                            const std::vector<const RankCursor*>& cursors, CleanBounds bounds) {
  Step clean =
      std::min({bounds.replicas_cleared, bounds.first_unweighed - 1, verdict.last_recorded});
  for (const FindingSet::Episode& episode : episodes) {
    clean = std::min(clean, episode.last_clean);
    if (!episode.sampled) continue;
    const Finding& finding = episode.finding;
    const Step before = step_before_onset(finding, verdict, cursors.size());
    clean = std::min(clean, before);
    if (!finding.rank || finding.component != Component::kGpu) continue;
    const Identity& who = cursors[static_cast<std::size_t>(*finding.rank)]->identity();
    Step& onset = verdict.onsets.try_emplace(device_of(who), before).first->second;
    onset = std::min(onset, before);
  }
  std::vector<const RankCursor*> once_proven;
  for (const RankCursor* cursor : cursors) {
    const bool has_replicas = bounds.replicas_cleared != kForever;
    clean = cursor == nullptr
                ? kNever
                : std::min(clean, last_complete_step(*cursor, verdict.last_recorded, has_replicas));
    if (cursor != nullptr && cursor->drops().contains(DropCause::kRemovedProof))
      once_proven.push_back(cursor);
  }
  // These ranks' proofs were removed by the size cap, so their faults' onsets are unknown. But if
  // most ranks had one, the cause is an operation that is not deterministic.
  if (2 * once_proven.size() > std::max<std::size_t>(2, cursors.size())) once_proven.clear();
  for (const RankCursor* cursor : once_proven)
    clean = verdict.onsets[device_of(cursor->identity())] = kNever;
  const bool checked = std::ranges::any_of(verdict.tallies, [](const auto& tally) {
    return tally.first != Check::kPace && tally.second.checked != 0;
  });
  if (checked && clean >= verdict.first_step) verdict.last_clean = clean;
}

}  // namespace sdcwatch::detail
