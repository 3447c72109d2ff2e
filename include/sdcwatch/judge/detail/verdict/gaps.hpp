#pragma once

// Says what the logs of one attempt lack.

#include <sdcwatch/judge/detail/input/rank_cursor.hpp>
#include <sdcwatch/judge/verdict.hpp>

namespace sdcwatch::detail {

inline std::string explain(const Drop& loss) {
  constexpr std::string_view kTexts[] = {
      "{} records were dropped because the ring was full",
      "{} calls were not recorded; the job's warnings say why",
      "{} calls came from a forked child, and were not recorded",
      "{} records could not be written to disk",
      "{} old records are gone with the oldest segments, which the size cap removes",
      "{} confirmed mismatches are gone with the oldest segments; replay their captures",
      "{} damaged bytes were skipped",
      "{} log segments are missing or cut short"};
  return fmt::format(fmt::runtime(kTexts[static_cast<int>(loss.cause)]), loss.count);
}

/// The first step from which a rank went on without recording what others did. Else `kForever`.
inline Step fell_silent(const RankCursor& feed, Step last_recorded_by_any) noexcept {
  constexpr Step kGrace = 16;
  const Step own = feed.last_recorded_step();
  const Step others = std::min(last_recorded_by_any, feed.last_ended_step());
  return others > own && (own == kNever || others - own > kGrace) ? own + 1 : kForever;
}

/// `feeds` is indexed by rank, with null for ranks that left no log. There is one gap of each kind,
/// and of `unwatched` one for each text.
inline std::vector<Gap> find_gaps(const std::vector<const RankCursor*>& feeds, Step last_step,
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

  std::map<DropCause, Drop> totals;
  for (int rank = 0; rank < static_cast<int>(feeds.size()); ++rank) {
    const RankCursor* feed = feeds[static_cast<std::size_t>(rank)];
    if (feed == nullptr) {
      add("missing_rank", rank, "no log was found", kNever, kNever);
      continue;
    }
    for (const auto& [cause, loss] : feed->losses()) {
      Drop& total = totals.try_emplace(cause, Drop{cause}).first->second;
      total.widen(loss);
      add(name_of(cause), rank, explain(total), static_cast<Step>(loss.first_step),
          static_cast<Step>(loss.last_step));
    }
    for (const auto& [what, step] : feed->unwatched()) add("unwatched", rank, what, step, kNever);
    const Step unseen = feed->last_ended_step() + 1;
    if (!feed->closed()) {
      add("not_closed", rank,
          "the log was not closed: the rank is running, was killed, or cannot write", unseen,
          kNever);
    } else if (feed->last_step() < last_step) {
      add("left_early", rank, "the log ends before the others'", unseen, last_step);
    }
    if (const Step step = fell_silent(*feed, last_recorded); step != kForever) {
      add("silent", rank, "steps went by with nothing recorded: the hooks do not fire", step,
          feed->last_step());
    }
    if (feed->fell_behind() != kForever) {
      add("fell_behind", rank,
          "the others were judged before this log had arrived; judge the folder again",
          feed->fell_behind(), kNever);
    }
  }
  std::vector<Gap> list;
  list.reserve(gaps.size());
  for (auto& [kind, gap] : gaps) list.push_back(std::move(gap));
  return list;
}

}  // namespace sdcwatch::detail
