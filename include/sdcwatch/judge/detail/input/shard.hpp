#pragma once

// The phase of a round that compares records, on all cores. Readers route the records that must be
// compared with each other to the same shard. The shard groups them, and runs the comparisons that
// need no view of the whole job. Deciding whom a difference blames is left to the checks.

#include <sdcwatch/judge/detail/input/global_names.hpp>
#include <sdcwatch/judge/detail/numeric/conservation.hpp>
#include <sdcwatch/judge/detail/numeric/statistics.hpp>

namespace sdcwatch::detail {

inline constexpr std::size_t kShards = 64;

/// What a round's comparisons found. Its pointers are valid until the round ends.
struct Round {
  struct Collective {
    PeerRecords records;
    ConservationResult outcome;
    Step skew;  ///< The last of the members' steps if those differ, and else `kNever`.
  };

  std::vector<Collective> collectives;
  /// The ranks' copies of each replicated tensor, and whether their digests agree.
  std::vector<std::pair<PeerRecords, bool>> replicas;
  std::vector<Alarm> alarms;
  /// Records whose counterparts have not arrived. The next round takes them again.
  std::vector<GlobalRecord> waiting;
  /// Scans with NaN or Inf, and all records that are not scans.
  std::vector<const GlobalRecord*> notable;

  void clear() noexcept {
    collectives.clear();
    replicas.clear();
    alarms.clear();
    waiting.clear();
    notable.clear();
  }

  /// Moves a shard's results to the end of these.
  void take_from(Round& shard) {
    std::ranges::move(shard.collectives, std::back_inserter(collectives));
    std::ranges::move(shard.replicas, std::back_inserter(replicas));
    std::ranges::move(shard.alarms, std::back_inserter(alarms));
    std::ranges::move(shard.waiting, std::back_inserter(waiting));
    shard.clear();
  }
};

/// A record on its way to one comparison.
struct Route {
  enum Target : std::uint8_t { kStatistics, kReplica, kConservation };

  /// The same for records that are compared with each other. Its low two bits are the `Target`.
  std::uint64_t key;
  const GlobalRecord* record;
};

/// The records that one reader thread has read in a round, sorted by shard.
struct ShardQueues {
  std::array<std::vector<Route>, kShards> routes;
  std::vector<const GlobalRecord*> notable;  ///< As in `Round`.
  std::size_t records = 0;

  void clear() noexcept {
    for (std::vector<Route>& list : routes) list.clear();
    notable.clear();
    records = 0;
  }

  /// Routes a rank's records up to `step`.
  void add_all(const std::vector<GlobalRecord>& of_one_rank, Step step) {
    for (const GlobalRecord& record : of_one_rank) {
      if (record.step() > step) continue;
      ++records;
      if (!is_scan(record.label.kind) || (!record.is_finite() && !record.is_padded()))
        notable.push_back(&record);
      if (record.is_computed_locally()) add_by_series(record, Route::kStatistics);
      add_exact(record);
    }
  }

  /// Routes a record to the exact comparisons, which are the ones that wait for late counterparts.
  void add_exact(const GlobalRecord& record) {
    const Kind kind = record.label.kind;
    if (kind == Kind::kReplica && has(record.parts, Parts::kDigest))
      add_by_series(record, Route::kReplica);
    if (kind == Kind::kOutput || (kind == Kind::kInput && !record.is_aggregate())) {
      const std::uint64_t key = collective_key(record);
      add(key, key, record, Route::kConservation);
    }
  }

 private:
  /// A series goes to the same shard in every step, since that shard keeps its history.
  void add_by_series(const GlobalRecord& record, Route::Target target) {
    const std::uint64_t series = record.series();
    add(series, mix(series, record.label.step, record.label.graph_launch), record, target);
  }

  void add(std::uint64_t shard, std::uint64_t key, const GlobalRecord& record,
           Route::Target target) {
    routes[shard % kShards].push_back({key << 2 | target, &record});
  }
};

/// Compares one share of a round's records. Shards write to no common state but the memory budget.
class Shard {
 public:
  explicit Shard(std::atomic<std::int64_t>& cells_left) : outliers(cells_left) {}

  /// Fills `results` from the routes to shard `index`. In the `last` round, no record waits.
  void run(std::size_t index, const std::vector<ShardQueues>& queues, const GlobalNames& names,
           double threshold, bool last) {
    routes_.clear();
    for (const ShardQueues& from : queues)
      routes_.insert(routes_.end(), from.routes[index].begin(), from.routes[index].end());
    // Readers deliver by rank, and a stable sort keeps that. Only records that waited are out of
    // order.
    std::stable_sort(routes_.begin(), routes_.end(),
                     [](Route a, Route b) { return a.key < b.key; });
    records_.clear();
    for (const Route& route : routes_) records_.push_back(route.record);

    for (std::size_t begin = 0, end = 0; begin < routes_.size(); begin = end) {
      while (end < routes_.size() && routes_[end].key == routes_[begin].key) ++end;
      const std::span<const GlobalRecord*> records(records_.data() + begin, end - begin);
      if (!std::ranges::is_sorted(records, {}, &GlobalRecord::rank))
        std::ranges::stable_sort(records, {}, &GlobalRecord::rank);
      compare(static_cast<Route::Target>(routes_[begin].key & 3), records,
              names.group(records[0]->group), threshold, last);
    }
  }

  OutlierDetector outliers;
  Round results;

 private:
  /// A scan on a side stream can be logged after its step's end, so its peers wait this long.
  static constexpr std::uint8_t kMaxWaitRounds = 2;

  void compare(Route::Target target, PeerRecords records, const GlobalNames::GroupInfo& group,
               double threshold, bool last) {
    if (target == Route::kStatistics)
      return outliers.observe(records, group.size, threshold, results.alarms);
    if (target == Route::kConservation) {
      const CollectiveRecords collective(records, group.size);
      if (last || collective.is_complete(group.writing) || !try_to_wait(records))
        results.collectives.push_back({records, collective.check(), collective.skew()});
    } else if (last || records.size() >= group.writing || !try_to_wait(records)) {
      // If one rank has two tensors under a name, it is unknown which to compare, so none is.
      if (std::ranges::adjacent_find(records, {}, &GlobalRecord::rank) != records.end())
        records = records.first(1);
      results.replicas.emplace_back(records, digests_agree(records));
    }
  }

  /// Keeps the records for the next round. False if they have waited long enough.
  bool try_to_wait(PeerRecords records) {
    if (std::ranges::any_of(records, [](auto* each) { return each->waited >= kMaxWaitRounds; }))
      return false;
    for (const GlobalRecord* record : records) ++results.waiting.emplace_back(*record).waited;
    return true;
  }

  std::vector<Route> routes_;
  std::vector<const GlobalRecord*> records_;
};

}  // namespace sdcwatch::detail
