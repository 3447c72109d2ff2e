#pragma once

// Lists an attempt's doubts. The last clean step is the earliest that they leave.

#include <sdcwatch/judge/detail/verdict/attempt_verdict.hpp>
#include <sdcwatch/judge/detail/verdict/findings.hpp>
#include <sdcwatch/judge/detail/verdict/gaps.hpp>

namespace sdcwatch::detail {

/// The last step before a fault that a sampled check found may have begun. `steps_back` is the
/// rank's own bound. See Note [How old a sampled fault is].
inline Step step_before_onset(std::span<const Step> events, double checks_per_step, Step last_step,
                              std::uint64_t steps_back = 0) {
  if (checks_per_step <= 0) return kLongAgo;
  const double unseen =
      std::max({kLeastUnseenChecks / checks_per_step, wait_before_first(events, last_step),
                static_cast<double>(steps_back)});
  return events[0] - 1 -
         static_cast<Step>(std::ceil(std::min(unseen, -0.5 * static_cast<double>(kLongAgo))));
}

/// A doubt that a finding casts on the steps after `last_clean`.
inline Doubt doubt_of(const Finding& finding, Step last_clean, bool is_sampled = false) {
  const std::string where = finding.rank ? fmt::format(" on rank {}", *finding.rank) : "";
  return {.id = std::stoull(finding.id, nullptr, 16),
          .last_clean = last_clean,
          .what = fmt::format("a {} by the {}{} check{}", to_string(finding.grade),
                              is_sampled ? "sampled " : "", to_string(finding.check), where),
          .seen_at = static_cast<Step>(finding.first_step),
          .until = static_cast<Step>(std::max(finding.first_step, finding.last_step)),
          .check = finding.check};
}

/// Adds the doubts of the findings. `episodes` are in the order of `verdict.findings`, and
/// `cursors` is indexed by rank.
inline void add_fault_doubts(AttemptVerdict& verdict, std::span<const FindingSet::Episode> episodes,
                             const std::vector<const RankCursor*>& cursors) {
  std::vector<Doubt> onsets;
  for (std::size_t i = 0; i < episodes.size(); ++i) {
    const FindingSet::Episode& episode = episodes[i];
    const Finding& finding = verdict.findings[i];
    if (episode.last_clean == kForever) continue;
    const bool is_unvouched = episode.may_be_in_weights && verdict.replicas_agreed == kForever;
    Doubt& doubt =
        verdict.doubts.emplace_back(doubt_of(finding, episode.last_clean - (is_unvouched ? 1 : 0)));
    doubt.rests_on_replicas =
        finding.check == Check::kReplica || finding.check == Check::kConservation;
    if (!episode.sampled) continue;
    double rate = episode.checks_per_step;
    if (rate == 0 && finding.rank)  // It came before any count of checks.
      rate = cursors[static_cast<std::size_t>(*finding.rank)]->first_check_rate(
          finding.check == Check::kCheckpointing);
    Doubt& onset = onsets.emplace_back(doubt_of(
        finding, step_before_onset(episode.events, rate, verdict.last_step, episode.steps_back),
        true));
    if (finding.component == Component::kGpu) onset.gpu_of_rank = finding.rank.value_or(-1);
  }
  // Where checkpointed layers have seen the same GPU fail, they date the fault: they check far
  // more.
  for (const Doubt& layers : onsets) {
    if (layers.check != Check::kCheckpointing || layers.gpu_of_rank < 0) continue;
    for (Doubt& sample : onsets) {
      if (sample.check == Check::kRecompute && sample.gpu_of_rank == layers.gpu_of_rank &&
          layers.last_clean < sample.seen_at)
        sample.last_clean = std::max(sample.last_clean, layers.last_clean);
    }
  }
  verdict.doubts.insert(verdict.doubts.end(), onsets.begin(), onsets.end());
}

/// Adds the doubts that lost records leave. Where replicas are recorded, a later agreement of
/// theirs makes up for a few.
inline void add_drop_doubts(AttemptVerdict& verdict, std::span<const RankCursor> cursors) {
  std::map<DropCause, Drop> all;
  for (const RankCursor& cursor : cursors) {
    for (const auto& [cause, drop] : cursor.drops()) {
      const bool lacks_segments =
          cause == DropCause::kMissingSegment && !cursor.drops().contains(DropCause::kWriteFailed);
      if (cause != DropCause::kSizeCap && cause != DropCause::kRemovedProof &&
          (lacks_segments || verdict.replicas_agreed == kForever))
        all.try_emplace(cause, Drop{cause})
            .first->second.widen({cause, 1, drop.first_step, drop.last_step});
    }
  }
  for (const auto& [cause, drop] : all) {
    verdict.add_unchecked(Doubt::Kind::kUnchecked, static_cast<Step>(drop.first_step),
                          fmt::format("lost records ({})", name_of(cause)),
                          static_cast<Step>(drop.last_step));
  }
}

/// Adds the doubts that only a finished attempt can have. `cursors` has null for a missing log.
inline void add_final_doubts(AttemptVerdict& verdict,
                             const std::vector<const RankCursor*>& cursors) {
  using enum Doubt::Kind;
  const Step start = verdict.resumed_at == kForever ? 0 : verdict.resumed_at;
  Step ended = verdict.last_recorded;
  Step silent = kForever;
  std::vector<int> once_proven;
  for (const RankCursor* cursor : cursors) {
    if (cursor == nullptr) continue;
    const bool is_one_step = cursor->closed() && cursor->last_ended_step() == kNever;
    ended = std::min(ended, is_one_step ? cursor->last_step() : cursor->last_ended_step());
    silent = std::min(silent, first_silent_step(*cursor, verdict.last_recorded));
    if (cursor->drops().contains(DropCause::kRemovedProof))
      once_proven.push_back(static_cast<int>(cursor->identity().rank));
  }
  verdict.add_unchecked(kUnfinished, std::max(start, ended + 1), "the end of a rank's evidence");
  if (verdict.replicas_agreed != kForever) {
    verdict.add_unchecked(kUnfinished, std::max(start, verdict.replicas_agreed + 1),
                          "replicas that have not been seen to agree");
    verdict.doubts.back().rests_on_replicas = true;
  }
  if (silent != kForever)
    verdict.add_unchecked(kUnchecked, std::max(start, silent), "a rank that recorded nothing");
  if (std::ranges::count(cursors, nullptr) != 0)
    verdict.add_unchecked(kUnchecked, start, "a rank without a log");
  const auto has_checked = [](const auto& tally) {
    return tally.first != Check::kPace && tally.second.checked != 0;
  };
  if (std::ranges::none_of(verdict.tallies, has_checked))
    verdict.add_unchecked(kUnchecked, start, "an attempt in which nothing was checked");
  // If most ranks had a proof, the cause is an operation that is not deterministic.
  if (2 * once_proven.size() > std::max<std::size_t>(2, cursors.size())) return;
  for (const int rank : once_proven) {
    const std::string what = fmt::format("a proof on rank {} that the size cap has removed", rank);
    verdict.doubts.push_back(
        {.id = hash_text(what), .last_clean = kLongAgo, .what = what, .gpu_of_rank = rank});
  }
}

}  // namespace sdcwatch::detail
