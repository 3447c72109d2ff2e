#pragma once

// The interface between the judge and its checks. To add a check, derive from `AttemptCheck`, and
// add a line to `make_checks` in judge.hpp.

#include <functional>
#include <sdcwatch/judge/detail/input/shard.hpp>
#include <sdcwatch/judge/detail/verdict/last_clean.hpp>

namespace sdcwatch::detail {

/// What the judge and the checks of one attempt share.
struct AttemptState {
  /// `sorted` is sorted by rank, and is not empty.
  explicit AttemptState(std::vector<RankCursor> sorted) : cursors(std::move(sorted)) {
    for (const RankCursor& cursor : cursors) by_rank.at(cursor.identity().rank) = &cursor;
  }

  std::vector<RankCursor> cursors;
  std::uint32_t world_size = cursors.at(0).identity().world_size;
  /// Null for a rank that left no log.
  std::vector<const RankCursor*> by_rank = std::vector<const RankCursor*>(world_size);
  GlobalNames names;
  FindingSet findings{world_size};
  /// The last step up to which all replicas agree. `kForever` if there are none.
  std::function<Step()> replicas_agreed;
  Step step = 0;                 ///< The step of the present round, or else of the next.
  std::uint64_t rounds = 0;      ///< Including the present one.
  bool is_finished = false;      ///< The last round has begun, so no more evidence will come.
  Step aborted_from = kForever;  ///< From this step on, an abort may have left partial results.
};

/// One check of an attempt. The judge calls all checks on one thread, in the order of its list.
///
/// A check reports in one of two ways. It adds a finding to `findings_` as soon as it sees it, so
/// that later checks can treat the effects as explained. Or it works its findings out on demand in
/// `add_episodes`, so that later evidence can withdraw them.
class AttemptCheck {
 public:
  explicit AttemptCheck(AttemptState& state) : state_(state) {}
  virtual ~AttemptCheck() = default;

  /// Called once for each round. The round's records are freed afterwards.
  virtual void judge_round(const Round& /*round*/) {}
  /// Called after the last round of a step. A very large step takes several rounds.
  virtual void end_step(Step /*step*/) {}
  /// May be called between any two rounds, and must change nothing.
  virtual void add_episodes(std::vector<FindingSet::Episode>& /*all*/) const {}
  /// Adds the check's coverage, gaps and doubts so far. May be called between any two rounds.
  virtual void add_to(AttemptVerdict& /*verdict*/) const {}
  /// Called once, after the last round and before the last `add_to`.
  virtual void finish() {}

 protected:
  /// How many checks a rank has had in a step so far, on average.
  [[nodiscard]] double checks_per_step(const Tally& tally) const noexcept {
    // The size cap leaves each log another start.
    const Step first =
        std::ranges::min_element(cursors_, {}, &RankCursor::first_step)->first_step();
    const Step steps = std::max<Step>(1, state_.step - first + 1);
    return std::max(1.0, static_cast<double>(tally.checked) / state_.world_size) /
           static_cast<double>(steps);
  }

  AttemptState& state_;
  GlobalNames& names_ = state_.names;
  FindingSet& findings_ = state_.findings;
  const std::span<const RankCursor> cursors_ = state_.cursors;
};

}  // namespace sdcwatch::detail
