#pragma once

// Judges one attempt of a job. It reads all ranks in lockstep, a step per round, so its memory does
// not grow with the length of the job. It has no clock, file or network: entries come from sources.

#include <sdcwatch/detail/parallel.hpp>
#include <sdcwatch/judge/detail/input/shard.hpp>
#include <sdcwatch/judge/detail/numeric/alarms.hpp>
#include <sdcwatch/judge/detail/numeric/non_finite.hpp>
#include <sdcwatch/judge/detail/numeric/recompute.hpp>
#include <sdcwatch/judge/detail/numeric/replicas.hpp>
#include <sdcwatch/judge/detail/progress/hangs.hpp>
#include <sdcwatch/judge/detail/progress/slow_links.hpp>
#include <sdcwatch/judge/detail/progress/stragglers.hpp>
#include <sdcwatch/judge/detail/verdict/last_clean.hpp>

namespace sdcwatch::detail {

struct RankLog {
  Identity identity;
  std::unique_ptr<EntrySource> source;
};

class Judge {
 public:
  /// `logs` are sorted by rank, share a world size, and are not empty.
  Judge(std::vector<RankLog> logs, Workers& workers)
      : workers_(workers),
        cursors_(make_cursors(std::move(logs))),
        by_rank_(cursors_.at(0).identity().world_size),
        findings_(cursors_[0].identity().world_size),
        queues_(std::min<std::size_t>(cursors_.size(), 64) + 1) {
    for (const RankCursor& cursor : cursors_) by_rank_.at(cursor.identity().rank) = &cursor;
    for (std::size_t i = 0; i < kShards; ++i) shards_.emplace_back(cells_left_);
  }

  /// Judges the next step. False if there is none, or, while `live`, none that all ranks have
  /// ended.
  bool advance(bool live) {
    if (step_ == kForever) return false;
    const std::size_t readers = queues_.size() - 1;
    const auto cursors_of = [&](std::size_t reader) {
      const std::size_t first = cursors_.size() * reader / readers;
      return std::span(cursors_).subspan(first, cursors_.size() * (reader + 1) / readers - first);
    };
    std::atomic<bool> ready = true;
    workers_.for_each(
        readers,
        [&](std::size_t reader) {
          queues_[reader].clear();
          for (RankCursor& cursor : cursors_of(reader)) {
            if (!cursor.fill(step_, live, names_)) ready = false;
            queues_[reader].add_all(cursor.records(), step_);
          }
        },
        is_large());
    const auto has_news = [&](const RankCursor& cursor) {
      return !cursor.lagging() && (!cursor.ended() || !cursor.records().empty());
    };
    if (!ready ||
        (live && !all_ended() && std::none_of(cursors_.begin(), cursors_.end(), has_news)))
      return false;

    judge_round(false);
    std::vector<Step> next(readers, kForever);
    workers_.for_each(
        readers,
        [&](std::size_t reader) {
          for (RankCursor& cursor : cursors_of(reader))
            next[reader] = std::min(next[reader], cursor.consume(step_));
        },
        is_large());
    const Step following = *std::min_element(next.begin(), next.end());
    if (following != step_) {
      stragglers_.judge(step_);
      slow_links_.judge(step_);
    }
    step_ = following == kForever && !all_ended() ? step_ + 1 : following;
    return true;
  }

  /// Whether some rank has ended the step that is to be judged next.
  [[nodiscard]] bool is_held_up() const {
    return std::any_of(cursors_.begin(), cursors_.end(),
                       [&](const RankCursor& cursor) { return cursor.last_ended_step() >= step_; });
  }

  /// Goes on without the ranks that hold the others up, if any are ahead of them.
  void stop_waiting() {
    if (!is_held_up()) return;
    for (RankCursor& cursor : cursors_) cursor.stop_waiting(step_);
  }

  [[nodiscard]] bool all_ended() const {
    return std::all_of(cursors_.begin(), cursors_.end(),
                       [](const RankCursor& cursor) { return cursor.ended(); });
  }

  [[nodiscard]] std::span<const RankCursor> feeds() const noexcept { return cursors_; }
  /// The next to be judged.
  [[nodiscard]] Step step() const noexcept { return step_; }

  /// For a step that has been judged. It may be a minute early.
  [[nodiscard]] std::uint64_t unix_ms_at(std::uint64_t step) const {
    const auto later = std::ranges::upper_bound(timeline_, step, {}, &Timestamp::step);
    return later != timeline_.begin() ? std::prev(later)->unix_ms
                                      : cursors_[0].identity().started_ns / 1'000'000;
  }

  [[nodiscard]] std::vector<Finding> findings() const {
    std::vector<FindingSet::Episode> all = episodes();
    std::ranges::move(stragglers_.episodes(), std::back_inserter(all));
    std::ranges::move(slow_links_.episodes(), std::back_inserter(all));
    if (const auto found = hangs(); found && found->episode) all.push_back(*found->episode);
    std::vector<Finding> list;
    for (const FindingSet::Episode& episode : all) {
      Finding& finding = list.emplace_back(episode.finding);
      const Identity& first = cursors_[0].identity();
      const Identity& who =
          finding.rank ? by_rank_[static_cast<std::size_t>(*finding.rank)]->identity() : first;
      // Later evidence may show that a mismatch was not a rank's first.
      const std::uint64_t since = finding.check < Check::kRecompute ? finding.first_step : 0;
      finding.id = fmt::format("{:016x}", mix(episode.key, who.run, since));
      if (!finding.rank) continue;
      finding.node_id = who.node_id;
      finding.gpu_uuid = who.gpu_uuid;
      finding.pci_address = who.pci_address;
    }
    std::stable_sort(list.begin(), list.end(), [](const Finding& a, const Finding& b) {
      return a.first_step < b.first_step;
    });
    return list;
  }

  /// Judges all that is left. Call it once.
  AttemptVerdict finish() {
    while (advance(false)) {
    }
    for (ShardQueues& queues : queues_) queues.clear();
    judge_round(true);
    collectives_.blame_software_for_frequent_failures();

    AttemptVerdict verdict;
    for (const RankCursor& cursor : cursors_) {
      verdict.first_step = std::min(verdict.first_step, cursor.first_step());
      verdict.resumed_at = std::min(verdict.resumed_at, cursor.first_step_written());
      verdict.last_step = std::max(verdict.last_step, cursor.last_step());
      verdict.last_recorded = std::max(verdict.last_recorded, cursor.last_recorded_step());
    }
    blame_aborts_on_software(verdict.last_step);
    verdict.findings = findings();
    verdict.gaps = find_gaps(by_rank_, verdict.last_step, verdict.last_recorded);
    if (const auto found = hangs(); found && found->wait_so_far)
      verdict.gaps.push_back(*found->wait_so_far);
    const auto add_overflow = [&](std::string detail) {
      verdict.gaps.push_back({"too_many_findings", {}, {}, {}, 0, std::move(detail)});
    };
    if (findings_.omitted() != 0)
      add_overflow(fmt::format("{} later events are not listed", findings_.omitted()));
    if (const Step step = recomputes_.first_unweighed(); step != kForever)
      add_overflow(
          fmt::format("from step {}, there are too many kinds of mismatch to weigh", step));
    for (const Shard& shard : shards_)
      verdict.tallies[Check::kStatistics].merge(shard.statistics.tally());
    verdict.tallies[Check::kReplica] = replicas_.tally();
    verdict.tallies[Check::kConservation] = collectives_.tally();
    for (const RankCursor& cursor : cursors_) {
      verdict.tallies[Check::kRecompute].merge(cursor.effort(false));
      verdict.tallies[Check::kCheckpointing].merge(cursor.effort(true));
      if (auto own = cursor.overhead();
          own && (!verdict.overhead || own->share() > verdict.overhead->share()))
        verdict.overhead = std::move(own);
    }
    find_last_clean(verdict, episodes(), by_rank_,
                    {replicas_.cleared(), recomputes_.first_unweighed()});
    verdict.tallies[Check::kPace] = stragglers_.tally();  // It clears no step.
    verdict.saved = saves_.parts();
    return verdict;
  }

 private:
  static constexpr std::size_t kRecordsInMemory = 2 << 20;  // About 450 MiB.
  static constexpr std::int64_t kCellsInMemory = 8 << 20;   // About 512 MiB.

  static std::vector<RankCursor> make_cursors(std::vector<RankLog> logs) {
    const std::size_t max_records =
        std::clamp<std::size_t>(kRecordsInMemory / logs.size(), 128, 1 << 16);
    std::vector<RankCursor> cursors;
    cursors.reserve(logs.size());
    for (RankLog& log : logs)
      cursors.emplace_back(std::move(log.identity), std::move(log.source), max_records);
    return cursors;
  }

  /// Empty while a log has more to read, or none has a pulse.
  [[nodiscard]] std::optional<HangDiagnosis> hangs() const {
    if (!std::ranges::all_of(cursors_, &RankCursor::is_at_end) ||
        std::ranges::none_of(cursors_, &RankCursor::heartbeat))
      return std::nullopt;
    return std::optional<HangDiagnosis>(std::in_place, cursors_, names_, finished_);
  }

  [[nodiscard]] bool is_large() const noexcept { return round_records_ + cursors_.size() >= 2048; }

  [[nodiscard]] std::vector<FindingSet::Episode> episodes() const {
    // Sharded weights are gathered anew for the second forward pass, and may arrive damaged.
    const auto excuse = [this](std::uint32_t rank, Step step) {
      return step >= aborted_from_ ||
             std::ranges::any_of(findings_.all(), [&](const auto& episode) {
               const Finding& other = episode.finding;
               return other.check == Check::kConservation && other.grade == Grade::kProof &&
                      static_cast<Step>(other.first_step) <= step &&
                      other.rank.value_or(rank) == static_cast<int>(rank);
             });
    };
    std::vector<FindingSet::Episode> all = findings_.all();
    const std::uint64_t settled =
        finished_ ? rounds_ : rounds_ - std::min<std::uint64_t>(rounds_, 2);
    std::ranges::move(recomputes_.episodes(settled, excuse), std::back_inserter(all));
    return all;
  }

  /// That of the first rank which has got this far, since the hosts' clocks differ.
  void follow_clock() {
    const auto cursor =
        std::ranges::find_if(cursors_, [&](const RankCursor& f) { return f.last_step() >= step_; });
    if (cursor == cursors_.end() || cursor->moment().unix_ms == 0) return;
    if (timeline_.empty() || cursor->moment().step > timeline_.back().step)
      timeline_.push_back(cursor->moment());
  }

  void judge_round(bool last) {
    finished_ = last;
    follow_clock();
    for (RankCursor& cursor : cursors_) {
      for (const CheckEntry& check : cursor.take_checks())
        recomputes_.add(cursor.identity().rank, check, rounds_ + 1, cursor.last_unscanned_step());
      for (CheckpointEntry& entry : cursor.take_checkpoints()) saves_.add(std::move(entry));
    }

    // Facts that waited are judged from a list of their own, while the shards fill the next one.
    waited_.clear();
    for (const Shard& shard : shards_)
      waited_.insert(waited_.end(), shard.waiting.begin(), shard.waiting.end());
    queues_.back().clear();
    for (const GlobalRecord& record : waited_) queues_.back().add_exact(record);

    round_records_ = 0;
    std::vector<const GlobalRecord*> non_finite;
    for (const ShardQueues& queues : queues_) {
      round_records_ += queues.records;
      for (const GlobalRecord* record : queues.notable) {
        if (record->label.kind == Kind::kUnscanned) collectives_.note_unscanned(*record);
        if (record->label.kind == Kind::kDistance) replicas_.note_exact_distance(*record);
        if (record->label.kind <= Kind::kOutput) non_finite.push_back(record);
        if (record->is_computed_locally())
          names_.last_non_finite = std::max(names_.last_non_finite, record->step());
      }
    }
    const auto ranks = static_cast<double>(cursors_.size());
    most_records_ = std::max(most_records_, round_records_);
    const double threshold = OutlierDetector::threshold(static_cast<double>(most_records_) / ranks,
                                                        ranks * static_cast<double>(++rounds_));
    workers_.for_each(
        kShards,
        [&](std::size_t index) {
          shards_[index].run(index, queues_, names_, threshold, last);
          if (rounds_ % 1024 == 0 && cells_left_ < kCellsInMemory / 2)
            shards_[index].statistics.forget_before(step_ - 1024);
        },
        is_large());

    // Causes before effects: a bad transfer explains a replica, and either explains odd numbers.
    collectives_.judge(gather(&Shard::collectives), [this] { return replicas_.cleared(); });
    for (const Shard& shard : shards_) {
      for (const GlobalRecord& record : shard.waiting) collectives_.note_waiting(record, step_);
    }
    replicas_.judge(gather(&Shard::replicas));
    if (!non_finite.empty()) non_finite_.judge(std::move(non_finite));
    for (const Alarm& alarm : gather(&Shard::alarms)) alarms_.add(alarm);
    alarms_.publish(step_, collectives_.has_pipeline());
  }

  template <class T>
  std::vector<T> gather(std::vector<T> Shard::* list) {
    std::vector<T> all;
    for (Shard& shard : shards_)
      std::move((shard.*list).begin(), (shard.*list).end(), std::back_inserter(all));
    return all;
  }

  /// When a rank hangs or dies, a watchdog aborts its peers' collectives. They then scan half-made
  /// results, and update their weights with them, for the step or two that they had queued.
  void blame_aborts_on_software(Step last_step) {
    Step unfinished = kForever;
    for (const RankCursor& cursor : cursors_) {
      if (cursor.last_step() < last_step || !cursor.closed())
        unfinished = std::min(unfinished, cursor.last_ended_step() + 1);
      // A GPU's queue may hold the ends of those steps too.
      const Heartbeat* heartbeat = cursor.heartbeat();
      if (heartbeat != nullptr && !cursor.identity().pci_address.empty() &&
          (heartbeat->has_failed || heartbeat->ending == ExitCause::kAborted))
        unfinished = std::min(unfinished, cursor.last_ended_step() - 1);
    }
    aborted_from_ = std::max(unfinished, last_step - 2);
    for (std::size_t index = 0; index < findings_.all().size(); ++index) {
      Finding& finding = findings_[index].finding;
      const auto step = static_cast<Step>(finding.first_step);
      if (finding.check == Check::kStatistics || step < aborted_from_) continue;
      finding.component = Component::kSoftware;
      finding.rank.reset();
      finding.detail += "; a rank never finished this step, so an abort may have cut it short";
    }
  }

  Workers& workers_;
  std::vector<RankCursor> cursors_;
  std::vector<const RankCursor*> by_rank_;
  GlobalNames names_;
  FindingSet findings_;
  CollectiveCheck collectives_{names_, findings_};
  ReplicaCheck replicas_{names_, findings_, by_rank_};
  NonFiniteCheck non_finite_{names_, findings_, by_rank_};
  AlarmDebouncer alarms_{names_, findings_};
  RecomputeCheck recomputes_;
  StragglerCheck stragglers_{cursors_};
  SlowLinkCheck slow_links_{cursors_, names_};
  SaveLog saves_;
  std::vector<Timestamp> timeline_;

  std::atomic<std::int64_t> cells_left_ = kCellsInMemory;
  std::vector<Shard> shards_;
  std::vector<ShardQueues>
      queues_;  ///< One for each reader, and the last for the facts that waited.
  std::vector<GlobalRecord> waited_;
  Step step_ = 0;
  Step aborted_from_ = kForever;
  bool finished_ = false;
  std::uint64_t rounds_ = 0;
  std::size_t round_records_ = 0;
  std::size_t most_records_ = 0;
};

}  // namespace sdcwatch::detail
