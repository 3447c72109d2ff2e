#pragma once

// Says what the logs of one attempt lack.

#include <sdcwatch/judge/detail/input/rank_cursor.hpp>
#include <sdcwatch/judge/verdict.hpp>

namespace sdcwatch::detail {

inline std::string explain(const Drop& drop) {
  constexpr std::string_view kTexts[] = {
      "{} records were dropped because the ring was full",
      "{} calls were not recorded; the job's warnings say why",
      "{} calls came from a forked child, and were not recorded",
      "{} records could not be written to disk",
      "{} old records are gone with the oldest segments, which the size cap removes",
      "{} confirmed mismatches are gone with the oldest segments; replay their captures",
      "{} damaged bytes were skipped",
      "{} log segments are missing or cut short"};
  return fmt::format(fmt::runtime(kTexts[static_cast<int>(drop.cause)]), drop.count);
}

/// The first step from which a rank went on training without recording anything, while other ranks
/// did record. `kForever` if there is none.
inline Step first_silent_step(const RankCursor& cursor, Step last_recorded_by_any) noexcept {
  constexpr Step kGrace = 16;
  const Step own = cursor.last_recorded_step();
  const Step others = std::min(last_recorded_by_any, cursor.last_ended_step());
  return others > own && (own == kNever || others - own > kGrace) ? own + 1 : kForever;
}

/// Lists one gap of each kind, and of `unwatched` one for each text. `cursors` is indexed by rank,
/// with null for a rank that left no log.
inline std::vector<Gap> find_gaps(const std::vector<const RankCursor*>& cursors, Step last_step,
                                  Step last_recorded) {
  std::map<std::pair<std::string_view, std::string>, Gap> gaps;
  const auto add = [&](std::string_view kind, int rank, std::string detail, Step first, Step last) {
    Gap& gap = gaps[{kind, kind == "unwatched" ? detail : ""}];
    gap.kind = kind;
    gap.ranks.push_back(rank);
    gap.detail = std::move(detail);
    const auto step = [](Step s) { return static_cast<std::uint64_t>(s); };
    if (first != kNever) gap.first_step = std::min(gap.first_step.value_or(kMaxStep), step(first));
    if (last != kNever) gap.last_step = std::max(gap.last_step.value_or(0), step(last));
  };

  // After the last update, one rank may still run the model, as to count its FLOPs.
  Step last_ended = kNever;
  for (const RankCursor* cursor : cursors) {
    if (cursor != nullptr) last_ended = std::max(last_ended, cursor->last_ended_step());
  }
  std::map<DropCause, Drop> totals;
  for (int rank = 0; rank < static_cast<int>(cursors.size()); ++rank) {
    const RankCursor* cursor = cursors[static_cast<std::size_t>(rank)];
    if (cursor == nullptr) {
      add("missing_rank", rank, "no log was found", kNever, kNever);
      continue;
    }
    for (const auto& [cause, drop] : cursor->drops()) {
      Drop& total = totals.try_emplace(cause, Drop{cause}).first->second;
      total.widen(drop);
      add(name_of(cause), rank, explain(total), static_cast<Step>(drop.first_step),
          static_cast<Step>(drop.last_step));
    }
    for (const auto& [what, step] : cursor->unwatched()) add("unwatched", rank, what, step, kNever);
    const Step unseen = cursor->last_ended_step() + 1;
    if (!cursor->closed()) {
      add("not_closed", rank,
          "the log was not closed: the rank is running, was killed, or cannot write", unseen,
          kNever);
    } else if (cursor->has_crashed()) {
      add("crashed", rank, "an exception has ended the job", unseen, kNever);
    } else if (cursor->last_step() < (last_ended == kNever ? last_step : last_ended)) {
      add("left_early", rank, "the log ends before those of the other ranks", unseen, last_step);
    }
    if (const Step step = first_silent_step(*cursor, last_recorded); step != kForever) {
      add("silent", rank, "training went on but nothing was recorded, so the hooks are not firing",
          step, cursor->last_step());
    }
    if (cursor->has_trained_without_a_step()) {
      add("no_step", rank, "gradients were recorded, but no step ever ended", cursor->first_step(),
          kNever);
    }
    if (cursor->fell_behind() != kForever) {
      add("fell_behind", rank,
          "the other ranks were judged before this log had arrived; judge the folder again",
          cursor->fell_behind(), kNever);
    }
  }
  std::vector<Gap> list;
  list.reserve(gaps.size());
  for (auto& [kind, gap] : gaps) list.push_back(std::move(gap));
  return list;
}

}  // namespace sdcwatch::detail
