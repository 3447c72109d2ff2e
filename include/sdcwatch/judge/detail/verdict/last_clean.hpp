#pragma once

// How far the evidence clears a job's steps: within an attempt, and from one to the next.

#include <sdcwatch/judge/detail/verdict/attempt_verdict.hpp>
#include <sdcwatch/judge/detail/verdict/findings.hpp>
#include <sdcwatch/judge/detail/verdict/gaps.hpp>

namespace sdcwatch::detail {

/// Far enough back that a fault at the rate observed would have been seen 99 times in 100. A job
/// that stops at once shows next to nothing of the rate, so some clean checks are counted in.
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

/// The last step for which a rank's log leaves nothing in doubt.
inline Step last_complete_step(const RankCursor& cursor, Step last_recorded, bool has_replicas) {
  Step whole = cursor.closed() && cursor.last_ended_step() == kNever ? cursor.last_step()
                                                                     : cursor.last_ended_step();
  whole = std::min(whole, first_silent_step(cursor, last_recorded) - 1);
  // Replicas that agree later vouch for the steps of a gap. Nothing else does.
  for (const auto& [cause, drop] : cursor.losses()) {
    if (!has_replicas && cause != DropCause::kSizeCap && cause != DropCause::kRemovedProof)
      whole = std::min(whole, static_cast<Step>(drop.first_step) - 1);
  }
  return whole;
}

/// Each is `kForever` if it sets no limit.
struct CleanBounds {
  Step replicas_cleared = kForever;
  Step first_unweighed = kForever;
};

/// Sets `last_clean` and `onsets`. `feeds` is indexed by rank, with null for a missing log.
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
    if (cursor != nullptr && cursor->losses().contains(DropCause::kRemovedProof))
      once_proven.push_back(cursor);
  }
  // What most ranks have shown is an operation's habit.
  if (2 * once_proven.size() > std::max<std::size_t>(2, cursors.size())) once_proven.clear();
  for (const RankCursor* cursor : once_proven)
    clean = verdict.onsets[device_of(cursor->identity())] = kNever;
  const bool checked = std::ranges::any_of(verdict.tallies, [](const auto& tally) {
    return tally.first != Check::kPace && tally.second.checked != 0;
  });
  if (checked && clean >= verdict.first_step) verdict.last_clean = clean;
}

}  // namespace sdcwatch::detail
