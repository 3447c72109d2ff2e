#pragma once

// Judges one attempt of a job.
//
// The judge reads all ranks in lockstep, so its memory does not grow with the length of the job.
// Each *round* takes one step, or a part of a very large one, through three phases:
//
//     read (parallel, by rank)    compare (parallel, by tensor)    blame (one thread)
//     RankCursor -> ShardQueues   Shard -> Round                   AttemptCheck... -> findings
//
// It uses no clock, file or network: entries come from `EntrySource`s. The verdict is the same for
// any number of threads.

#include <sdcwatch/detail/parallel.hpp>
#include <sdcwatch/judge/detail/numeric/alarms.hpp>
#include <sdcwatch/judge/detail/numeric/collectives.hpp>
#include <sdcwatch/judge/detail/numeric/non_finite.hpp>
#include <sdcwatch/judge/detail/numeric/recompute.hpp>
#include <sdcwatch/judge/detail/numeric/replicas.hpp>
#include <sdcwatch/judge/detail/progress/hangs.hpp>
#include <sdcwatch/judge/detail/progress/slow_links.hpp>
#include <sdcwatch/judge/detail/progress/stragglers.hpp>

namespace sdcwatch::detail {

/// The list of checks. Causes come before their effects: a bad collective explains replicas that
/// differ, and either explains NaNs and outliers.
inline std::vector<std::unique_ptr<AttemptCheck>> make_checks(AttemptState& state) {
  std::vector<std::unique_ptr<AttemptCheck>> checks;
  auto replicas = std::make_unique<ReplicaCheck>(state);
  state.replicas_agreed = [check = replicas.get()] { return check->cleared(); };
  checks.push_back(std::make_unique<CollectiveCheck>(state));
  checks.push_back(std::move(replicas));
  checks.push_back(std::make_unique<NonFiniteCheck>(state));
  checks.push_back(std::make_unique<AlarmDebouncer>(state));
  checks.push_back(std::make_unique<RecomputeCheck>(state));
  checks.push_back(std::make_unique<StragglerCheck>(state));
  checks.push_back(std::make_unique<SlowLinkCheck>(state));
  checks.push_back(std::make_unique<HangCheck>(state));
  return checks;
}

/// Runs the rounds of one attempt. Call `advance` while the job runs, and `finish` at its end.
class Judge {
 public:
  /// `logs` are sorted by rank, share a world size, and are not empty.
  Judge(std::vector<RankLog> logs, Workers& workers)
      : workers_(workers),
        state_(make_cursors(std::move(logs))),
        queues_(std::min<std::size_t>(cursors_.size(), 64) + 1) {
    for (std::size_t i = 0; i < kShards; ++i) shards_.emplace_back(cells_left_);
  }

  /// Runs one round, and returns false if there was nothing to judge. While the job is `live`, a
  /// step is judged only once all ranks have ended it.
  bool advance(bool live) {
    const Step step = state_.step;
    if (step == kForever) return false;
    const std::size_t readers = queues_.size() - 1;
    const auto cursors_of = [&](std::size_t reader) {
      const std::size_t first = cursors_.size() * reader / readers;
      return cursors_.subspan(first, cursors_.size() * (reader + 1) / readers - first);
    };
    std::atomic<bool> ready = true;
    in_parallel(readers, [&](std::size_t reader) {
      queues_[reader].clear();
      for (RankCursor& cursor : cursors_of(reader)) {
        if (!cursor.fill(step, live, state_.names)) ready = false;
        queues_[reader].add_all(cursor.records(), step);
      }
    });
    const auto has_more = [](const RankCursor& cursor) {
      return !cursor.lagging() && (!cursor.ended() || !cursor.records().empty());
    };
    if (!ready || (live && !all_ended() && std::ranges::none_of(cursors_, has_more))) return false;

    judge_round();
    std::vector<Step> next(readers, kForever);
    in_parallel(readers, [&](std::size_t reader) {
      for (RankCursor& cursor : cursors_of(reader))
        next[reader] = std::min(next[reader], cursor.consume(step));
    });
    const Step following = std::ranges::min(next);
    if (following != step) {
      for (const auto& check : checks_) check->end_step(step);
    }
    state_.step = following == kForever && !all_ended() ? step + 1 : following;
    return true;
  }

  /// Whether some rank has ended the next step, so that only slower ranks keep it from being
  /// judged.
  [[nodiscard]] bool is_held_up() const {
    return std::ranges::any_of(
        cursors_, [&](const RankCursor& cursor) { return cursor.last_ended_step() >= step(); });
  }

  /// If the judge is held up, lets it go on without the slower ranks. That leaves a gap.
  void stop_waiting() {
    if (!is_held_up()) return;
    for (RankCursor& cursor : cursors_) cursor.stop_waiting(step());
  }

  /// Whether every log has been read to its end.
  [[nodiscard]] bool all_ended() const { return std::ranges::all_of(cursors_, &RankCursor::ended); }

  [[nodiscard]] std::span<const RankCursor> cursors() const noexcept { return cursors_; }
  /// The next step to be judged.
  [[nodiscard]] Step step() const noexcept { return state_.step; }

  /// The wall-clock time of a step that has been judged. It may be up to a minute early.
  [[nodiscard]] std::uint64_t unix_ms_at(std::uint64_t step) const {
    const auto later = std::ranges::upper_bound(timeline_, step, {}, &Timestamp::step);
    return later != timeline_.begin() ? std::prev(later)->unix_ms
                                      : cursors_[0].identity().started_ns / 1'000'000;
  }

  /// The findings so far, by first step. Later evidence may withdraw some.
  [[nodiscard]] std::vector<Finding> findings() const { return findings_of(episodes()); }

  /// The verdict on the steps so far, without what only the end of the attempt can tell.
  [[nodiscard]] AttemptVerdict so_far() const {
    AttemptVerdict verdict = outline();
    add_findings(verdict);
    return verdict;
  }

  /// The verdict as it would be if the logs were closed after the steps so far.
  [[nodiscard]] AttemptVerdict as_if_closed() const {
    AttemptVerdict verdict = outline_with_checks();
    std::erase_if(verdict.gaps, [](const Gap& gap) { return gap.kind == "not_closed"; });
    add_findings(verdict);
    add_final_doubts(verdict, state_.by_rank);
    verdict.history = history_;
    return verdict;
  }

  /// Judges all that is left. Call it once.
  AttemptVerdict finish() {
    while (advance(false)) {
    }
    // One more round takes the records that still wait for their counterparts.
    for (ShardQueues& queues : queues_) queues.clear();
    state_.is_finished = true;
    judge_round();

    for (const auto& check : checks_) check->finish();
    AttemptVerdict verdict = outline_with_checks();
    blame_aborts_on_software(verdict.last_step);

    add_findings(verdict);
    add_final_doubts(verdict, state_.by_rank);
    verdict.history = std::move(history_);
    return verdict;
  }

 private:
  static constexpr std::int64_t kCellsInMemory = 8 << 20;  // About 512 MiB.

  /// A statistic that begins to move is reported this many steps later.
  static constexpr Step kUnsettledSteps = 16;

  /// Uses the worker threads only if the round is large enough to pay for waking them.
  void in_parallel(std::size_t count, const std::function<void(std::size_t)>& body) {
    workers_.for_each(count, body, round_records_ + cursors_.size() >= 2048);
  }

  /// The phases that follow reading.
  void judge_round() {
    extend_timeline();
    for (RankCursor& cursor : cursors_) {
      for (CheckpointEntry& entry : cursor.take_checkpoints())
        history_.add(cursor.identity().rank, std::move(entry));
    }
    // This round's results will point into `waited_`, while the shards fill `round_.waiting` anew.
    waited_.swap(round_.waiting);
    round_.clear();
    queues_.back().clear();
    for (const GlobalRecord& record : waited_) queues_.back().add_exact(record);

    round_records_ = 0;
    for (const ShardQueues& queues : queues_) {
      round_records_ += queues.records;
      round_.notable.insert(round_.notable.end(), queues.notable.begin(), queues.notable.end());
    }
    const auto ranks = static_cast<double>(cursors_.size());
    most_records_ = std::max(most_records_, round_records_);
    const double threshold = OutlierDetector::threshold(
        static_cast<double>(most_records_) / ranks, ranks * static_cast<double>(++state_.rounds));
    in_parallel(kShards, [&](std::size_t index) {
      shards_[index].run(index, queues_, state_.names, threshold, state_.is_finished);
      if (state_.rounds % 1024 == 0 && cells_left_ < kCellsInMemory / 2)
        shards_[index].outliers.forget_before(step() - 1024);
    });
    for (Shard& shard : shards_) round_.take_from(shard.results);
    for (const auto& check : checks_) check->judge_round(round_);
  }

  /// The hosts' clocks differ, so this follows one: that of the first rank which reached the step.
  void extend_timeline() {
    const auto cursor = std::ranges::find_if(
        cursors_, [&](const RankCursor& each) { return each.last_step() >= step(); });
    if (cursor == cursors_.end() || cursor->timestamp().unix_ms == 0) return;
    if (timeline_.empty() || cursor->timestamp().step > timeline_.back().step)
      timeline_.push_back(cursor->timestamp());
  }

  [[nodiscard]] std::vector<FindingSet::Episode> episodes() const {
    std::vector<FindingSet::Episode> all = state_.findings.all();
    for (const auto& check : checks_) check->add_episodes(all);
    std::ranges::stable_sort(all, {},
                             [](const auto& episode) { return episode.finding.first_step; });
    // After a proof, a rank that exits and leaves the others waiting has been stopped for it.
    const auto proof = std::ranges::find_if(all, proves_corruption, &FindingSet::Episode::finding);
    const auto is_exit = [](const FindingSet::Episode& episode) {
      const Finding& finding = episode.finding;
      return finding.kind == FindingKind::kHang && finding.component == Component::kSoftware &&
             finding.grade == Grade::kSuspicion && finding.rank;
    };
    all.erase(std::remove_if(proof, all.end(), is_exit), all.end());
    return all;
  }

  /// The parts of a verdict that an attempt has before it ends, but for its findings.
  [[nodiscard]] AttemptVerdict outline() const {
    AttemptVerdict verdict;
    // The steps that all ranks have had in their logs.
    Step first = 0;
    Step last = cursors_.size() != state_.world_size ? kNever
                : state_.is_finished                 ? kForever
                                                     : step() - 1 - kUnsettledSteps;
    for (const RankCursor& cursor : cursors_) {
      verdict.first_step = std::min(verdict.first_step, cursor.first_step());
      verdict.resumed_at = std::min(verdict.resumed_at, cursor.first_step_written());
      verdict.last_step = std::max(verdict.last_step, cursor.last_step());
      verdict.last_recorded = std::max(verdict.last_recorded, cursor.last_recorded_step());
      verdict.has_ended_a_step = verdict.has_ended_a_step || cursor.last_ended_step() != kNever;
      if (auto own = cursor.overhead();
          own && (!verdict.overhead || own->share() > verdict.overhead->share()))
        verdict.overhead = std::move(own);
      last = std::min({last, cursor.last_ended_step(), cursor.fell_behind() - 1});
      for (const auto& [cause, drop] : cursor.drops()) {
        if (cause == DropCause::kSizeCap)
          first = std::max(first, static_cast<Step>(drop.last_step) + 1);
        if (cause == DropCause::kMissingSegment &&
            !cursor.drops().contains(DropCause::kWriteFailed))
          last = std::min(last, static_cast<Step>(drop.first_step) - 1);
      }
    }
    if (first <= last) verdict.judged = {{first, last}};
    verdict.replicas_agreed = state_.replicas_agreed();
    verdict.gaps = find_gaps(state_.by_rank, verdict.last_step, verdict.last_recorded);
    add_drop_doubts(verdict, cursors_);
    return verdict;
  }

  [[nodiscard]] AttemptVerdict outline_with_checks() const {
    AttemptVerdict verdict = outline();
    for (const Shard& shard : shards_)
      verdict.tallies[Check::kStatistics].merge(shard.outliers.tally());
    // Only the stages of a pipeline are known to have no peers by design.
    if (!state_.names.has_pipeline) verdict.tallies[Check::kStatistics].peerless = 0;
    for (const auto& check : checks_) check->add_to(verdict);
    if (const std::uint64_t omitted = state_.findings.omitted(); omitted != 0)
      verdict.add_gap("too_many_findings", fmt::format("{} later events are not listed", omitted));
    return verdict;
  }

  void add_findings(AttemptVerdict& verdict) const {
    const std::vector<FindingSet::Episode> all = episodes();
    verdict.findings = findings_of(all);
    add_fault_doubts(verdict, all, state_.by_rank);
  }

  /// Gives each episode its id and its device.
  [[nodiscard]] std::vector<Finding> findings_of(
      const std::vector<FindingSet::Episode>& episodes) const {
    std::vector<Finding> list;
    for (const FindingSet::Episode& episode : episodes) {
      Finding& finding = list.emplace_back(episode.finding);
      const Identity& who =
          finding.rank ? state_.by_rank[static_cast<std::size_t>(*finding.rank)]->identity()
                       : cursors_[0].identity();
      // An id must not change as evidence is added. In the other checks, the first step can.
      const bool is_step_final = finding.check == Check::kStatistics ||
                                 finding.check == Check::kReplica ||
                                 finding.check == Check::kConservation;
      const std::uint64_t since = is_step_final ? finding.first_step : 0;
      finding.id = fmt::format("{:016x}", mix(episode.key, who.run, since));
      if (finding.rank) name_device(finding, who);
    }
    return list;
  }

  /// Takes the blame off the hardware for differences in the last steps of an aborted job.
  ///
  /// When a rank hangs or dies, a watchdog aborts its peers' collectives. The peers then scan
  /// partial results, and update their weights with them, for the step or two that they had queued.
  void blame_aborts_on_software(Step last_step) {
    Step unfinished = kForever;
    for (const RankCursor& cursor : cursors_) {
      if (cursor.last_step() < last_step || !cursor.closed())
        unfinished = std::min(unfinished, cursor.last_ended_step() + 1);
      // A GPU's queue may also hold the end marks of those steps, which then look complete.
      const Heartbeat* heartbeat = cursor.heartbeat();
      if (heartbeat != nullptr && !cursor.identity().pci_address.empty() &&
          (heartbeat->has_failed || heartbeat->ending == ExitCause::kAborted))
        unfinished = std::min(unfinished, cursor.last_ended_step() - 1);
    }
    state_.aborted_from = std::max(unfinished, last_step - 2);
    for (std::size_t index = 0; index < state_.findings.all().size(); ++index) {
      Finding& finding = state_.findings[index].finding;
      if (finding.check != Check::kStatistics &&
          static_cast<Step>(finding.first_step) >= state_.aborted_from)
        blame_software(
            finding, "a rank never finished this step, so an abort may have left partial results");
    }
  }

  Workers& workers_;
  AttemptState state_;
  std::span<RankCursor> cursors_ = state_.cursors;
  std::vector<std::unique_ptr<AttemptCheck>> checks_ = make_checks(state_);
  History history_;
  std::vector<Timestamp> timeline_;

  std::atomic<std::int64_t> cells_left_ = kCellsInMemory;
  std::vector<Shard> shards_;
  /// One for each reader, and a last one for the records that waited.
  std::vector<ShardQueues> queues_;
  Round round_;
  std::vector<GlobalRecord> waited_;
  std::size_t round_records_ = 0;
  std::size_t most_records_ = 0;  ///< In any round so far.
};

}  // namespace sdcwatch::detail
