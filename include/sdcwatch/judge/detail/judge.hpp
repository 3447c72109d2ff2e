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
        feeds_(make_feeds(std::move(logs))),
        by_rank_(feeds_.at(0).identity().world_size),
        episodes_(feeds_[0].identity().world_size),
        routed_(std::min<std::size_t>(feeds_.size(), 64) + 1) {
    for (const RankCursor& feed : feeds_) by_rank_.at(feed.identity().rank) = &feed;
    for (std::size_t i = 0; i < kShards; ++i) shards_.emplace_back(cells_left_);
  }

  /// Judges the next step. False if there is none, or, while `live`, none that all ranks have
  /// ended.
  bool advance(bool live) {
    if (step_ == kForever) return false;
    const std::size_t readers = routed_.size() - 1;
    const auto feeds_of = [&](std::size_t reader) {
      const std::size_t first = feeds_.size() * reader / readers;
      return std::span(feeds_).subspan(first, feeds_.size() * (reader + 1) / readers - first);
    };
    std::atomic<bool> ready = true;
    workers_.for_each(
        readers,
        [&](std::size_t reader) {
          routed_[reader].clear();
          for (RankCursor& feed : feeds_of(reader)) {
            if (!feed.fill(step_, live, directory_)) ready = false;
            routed_[reader].add_all(feed.facts(), step_);
          }
        },
        is_large());
    const auto has_news = [&](const RankCursor& feed) {
      return !feed.lagging() && (!feed.ended() || !feed.facts().empty());
    };
    if (!ready || (live && !all_ended() && std::none_of(feeds_.begin(), feeds_.end(), has_news)))
      return false;

    judge_round(false);
    std::vector<Step> next(readers, kForever);
    workers_.for_each(
        readers,
        [&](std::size_t reader) {
          for (RankCursor& feed : feeds_of(reader))
            next[reader] = std::min(next[reader], feed.consume(step_));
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
    return std::any_of(feeds_.begin(), feeds_.end(),
                       [&](const RankCursor& feed) { return feed.last_ended_step() >= step_; });
  }

  /// Goes on without the ranks that hold the others up, if any are ahead of them.
  void stop_waiting() {
    if (!is_held_up()) return;
    for (RankCursor& feed : feeds_) feed.stop_waiting(step_);
  }

  [[nodiscard]] bool all_ended() const {
    return std::all_of(feeds_.begin(), feeds_.end(),
                       [](const RankCursor& feed) { return feed.ended(); });
  }

  [[nodiscard]] std::span<const RankCursor> feeds() const noexcept { return feeds_; }
  /// The next to be judged.
  [[nodiscard]] Step step() const noexcept { return step_; }

  /// For a step that has been judged. It may be a minute early.
  [[nodiscard]] std::uint64_t unix_ms_at(std::uint64_t step) const {
    const auto later = std::ranges::upper_bound(timeline_, step, {}, &Timestamp::step);
    return later != timeline_.begin() ? std::prev(later)->unix_ms
                                      : feeds_[0].identity().started_ns / 1'000'000;
  }

  [[nodiscard]] std::vector<Finding> findings() const {
    std::vector<FindingSet::Episode> all = episodes();
    std::ranges::move(stragglers_.episodes(), std::back_inserter(all));
    std::ranges::move(slow_links_.episodes(), std::back_inserter(all));
    if (const auto found = hangs(); found && found->episode) all.push_back(*found->episode);
    std::vector<Finding> list;
    for (const FindingSet::Episode& episode : all) {
      Finding& finding = list.emplace_back(episode.finding);
      const Identity& first = feeds_[0].identity();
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
    for (ShardQueues& routed : routed_) routed.clear();
    judge_round(true);
    transport_.excuse_software();

    AttemptVerdict verdict;
    for (const RankCursor& feed : feeds_) {
      verdict.first_step = std::min(verdict.first_step, feed.first_step());
      verdict.resumed_at = std::min(verdict.resumed_at, feed.first_step_written());
      verdict.last_step = std::max(verdict.last_step, feed.last_step());
      verdict.last_recorded = std::max(verdict.last_recorded, feed.last_recorded_step());
    }
    excuse_aborts(verdict.last_step);
    verdict.findings = findings();
    verdict.gaps = find_gaps(by_rank_, verdict.last_step, verdict.last_recorded);
    if (const auto found = hangs(); found && found->wait_so_far)
      verdict.gaps.push_back(*found->wait_so_far);
    const auto add_overflow = [&](std::string detail) {
      verdict.gaps.push_back({"too_many_findings", {}, {}, {}, 0, std::move(detail)});
    };
    if (episodes_.omitted() != 0)
      add_overflow(fmt::format("{} later events are not listed", episodes_.omitted()));
    if (const Step step = recomputes_.first_unweighed(); step != kForever)
      add_overflow(
          fmt::format("from step {}, there are too many kinds of mismatch to weigh", step));
    for (const Shard& shard : shards_)
      verdict.tallies[Check::kStatistics].merge(shard.statistics.tally());
    verdict.tallies[Check::kReplica] = replicas_.tally();
    verdict.tallies[Check::kConservation] = transport_.tally();
    for (const RankCursor& feed : feeds_) {
      verdict.tallies[Check::kRecompute].merge(feed.effort(false));
      verdict.tallies[Check::kCheckpointing].merge(feed.effort(true));
      if (auto own = feed.overhead();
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
  static constexpr std::size_t kFactsInMemory = 2 << 20;   // About 450 MiB.
  static constexpr std::int64_t kCellsInMemory = 8 << 20;  // About 512 MiB.

  static std::vector<RankCursor> make_feeds(std::vector<RankLog> logs) {
    const std::size_t max_facts =
        std::clamp<std::size_t>(kFactsInMemory / logs.size(), 128, 1 << 16);
    std::vector<RankCursor> feeds;
    feeds.reserve(logs.size());
    for (RankLog& log : logs)
      feeds.emplace_back(std::move(log.identity), std::move(log.source), max_facts);
    return feeds;
  }

  /// Empty while a log has more to read, or none has a pulse.
  [[nodiscard]] std::optional<Hangs> hangs() const {
    if (!std::ranges::all_of(feeds_, &RankCursor::is_at_end) ||
        std::ranges::none_of(feeds_, &RankCursor::heartbeat))
      return std::nullopt;
    return std::optional<Hangs>(std::in_place, feeds_, directory_, finished_);
  }

  [[nodiscard]] bool is_large() const noexcept { return round_facts_ + feeds_.size() >= 2048; }

  [[nodiscard]] std::vector<FindingSet::Episode> episodes() const {
    // Sharded weights are gathered anew for the second forward pass, and may arrive damaged.
    const auto excuse = [this](std::uint32_t rank, Step step) {
      return step >= aborted_from_ ||
             std::ranges::any_of(episodes_.all(), [&](const auto& episode) {
               const Finding& other = episode.finding;
               return other.check == Check::kConservation && other.grade == Grade::kProof &&
                      static_cast<Step>(other.first_step) <= step &&
                      other.rank.value_or(rank) == static_cast<int>(rank);
             });
    };
    std::vector<FindingSet::Episode> all = episodes_.all();
    const std::uint64_t settled =
        finished_ ? rounds_ : rounds_ - std::min<std::uint64_t>(rounds_, 2);
    std::ranges::move(recomputes_.episodes(settled, excuse), std::back_inserter(all));
    return all;
  }

  /// That of the first rank which has got this far, since the hosts' clocks differ.
  void follow_clock() {
    const auto feed =
        std::ranges::find_if(feeds_, [&](const RankCursor& f) { return f.last_step() >= step_; });
    if (feed == feeds_.end() || feed->moment().unix_ms == 0) return;
    if (timeline_.empty() || feed->moment().step > timeline_.back().step)
      timeline_.push_back(feed->moment());
  }

  void judge_round(bool last) {
    finished_ = last;
    follow_clock();
    for (RankCursor& feed : feeds_) {
      for (const CheckEntry& trial : feed.take_trials())
        recomputes_.add(feed.identity().rank, trial, rounds_ + 1, feed.last_unscanned_step());
      for (CheckpointEntry& entry : feed.take_checkpoints()) saves_.add(std::move(entry));
    }

    // Facts that waited are judged from a list of their own, while the shards fill the next one.
    waited_.clear();
    for (const Shard& shard : shards_)
      waited_.insert(waited_.end(), shard.waiting.begin(), shard.waiting.end());
    routed_.back().clear();
    for (const GlobalRecord& fact : waited_) routed_.back().add_exact(fact);

    round_facts_ = 0;
    std::vector<const GlobalRecord*> non_finite;
    for (const ShardQueues& routed : routed_) {
      round_facts_ += routed.facts;
      for (const GlobalRecord* fact : routed.notable) {
        if (fact->label.kind == Kind::kUnscanned) transport_.note_unscanned(*fact);
        if (fact->label.kind == Kind::kDistance) replicas_.note_exact_distance(*fact);
        if (fact->label.kind <= Kind::kOutput) non_finite.push_back(fact);
        if (fact->is_own_work())
          directory_.last_non_finite = std::max(directory_.last_non_finite, fact->step());
      }
    }
    const auto ranks = static_cast<double>(feeds_.size());
    most_facts_ = std::max(most_facts_, round_facts_);
    const double threshold = Statistics::threshold(static_cast<double>(most_facts_) / ranks,
                                                   ranks * static_cast<double>(++rounds_));
    workers_.for_each(
        kShards,
        [&](std::size_t index) {
          shards_[index].run(index, routed_, directory_, threshold, last);
          if (rounds_ % 1024 == 0 && cells_left_ < kCellsInMemory / 2)
            shards_[index].statistics.forget_before(step_ - 1024);
        },
        is_large());

    // Causes before effects: a bad transfer explains a replica, and either explains odd numbers.
    transport_.judge(gather(&Shard::transfers), [this] { return replicas_.cleared(); });
    for (const Shard& shard : shards_) {
      for (const GlobalRecord& fact : shard.waiting) transport_.note_waiting(fact, step_);
    }
    replicas_.judge(gather(&Shard::replicas));
    if (!non_finite.empty()) non_finite_.judge(std::move(non_finite));
    for (const Alarm& alarm : gather(&Shard::alarms)) suspicions_.add(alarm);
    suspicions_.publish(step_, transport_.has_pipeline());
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
  void excuse_aborts(Step last_step) {
    Step unfinished = kForever;
    for (const RankCursor& feed : feeds_) {
      if (feed.last_step() < last_step || !feed.closed())
        unfinished = std::min(unfinished, feed.last_ended_step() + 1);
      // A GPU's queue may hold the ends of those steps too.
      const Heartbeat* heartbeat = feed.heartbeat();
      if (heartbeat != nullptr && !feed.identity().pci_address.empty() &&
          (heartbeat->has_failed || heartbeat->ending == ExitCause::kAborted))
        unfinished = std::min(unfinished, feed.last_ended_step() - 1);
    }
    aborted_from_ = std::max(unfinished, last_step - 2);
    for (std::size_t index = 0; index < episodes_.all().size(); ++index) {
      Finding& finding = episodes_[index].finding;
      const auto step = static_cast<Step>(finding.first_step);
      if (finding.check == Check::kStatistics || step < aborted_from_) continue;
      finding.component = Component::kSoftware;
      finding.rank.reset();
      finding.detail += "; a rank never finished this step, so an abort may have cut it short";
    }
  }

  Workers& workers_;
  std::vector<RankCursor> feeds_;
  std::vector<const RankCursor*> by_rank_;
  GlobalNames directory_;
  FindingSet episodes_;
  CollectiveCheck transport_{directory_, episodes_};
  Replicas replicas_{directory_, episodes_, by_rank_};
  NonFinite non_finite_{directory_, episodes_, by_rank_};
  AlarmDebouncer suspicions_{directory_, episodes_};
  RecomputeCheck recomputes_;
  Stragglers stragglers_{feeds_};
  SlowLinks slow_links_{feeds_, directory_};
  Saves saves_;
  std::vector<Timestamp> timeline_;

  std::atomic<std::int64_t> cells_left_ = kCellsInMemory;
  std::vector<Shard> shards_;
  std::vector<ShardQueues>
      routed_;  ///< One for each reader, and the last for the facts that waited.
  std::vector<GlobalRecord> waited_;
  Step step_ = 0;
  Step aborted_from_ = kForever;
  bool finished_ = false;
  std::uint64_t rounds_ = 0;
  std::size_t round_facts_ = 0;
  std::size_t most_facts_ = 0;
};

}  // namespace sdcwatch::detail
