#pragma once

// The part of a round that runs on all cores. Facts that must meet are routed to the same shard,
// which sorts them into cases and runs the checks that need no view of the whole job.

#include <sdcwatch/judge/detail/numeric/collectives.hpp>
#include <sdcwatch/judge/detail/numeric/statistics.hpp>

namespace sdcwatch::detail {

inline constexpr std::size_t kShards = 64;

/// A fact on its way to one check.
struct Route {
  std::uint64_t key;  ///< The same for the facts of a case. Its low bits are the Check.
  const GlobalRecord* record;
};

/// What one reader thread found in a round.
struct ShardQueues {
  std::array<std::vector<Route>, kShards> routes;
  std::vector<const GlobalRecord*> notable;  ///< Non-finite facts, and notes that no case takes.

  std::size_t records = 0;

  void clear() noexcept {
    for (std::vector<Route>& list : routes) list.clear();
    notable.clear();
    records = 0;
  }

  void add_all(const std::vector<GlobalRecord>& of_one_rank, Step step) {
    for (const GlobalRecord& record : of_one_rank) {
      if (record.step() > step) continue;
      ++records;

      if (record.label.kind > Kind::kOutput || (!record.is_finite() && !record.is_padded()))
        notable.push_back(&record);
      if (record.is_computed_locally()) add_by_series(record, Check::kStatistics);
      add_exact(record);
    }
  }

  /// The checks that wait for late counterparts.
  void add_exact(const GlobalRecord& record) {
    const Kind kind = record.label.kind;
    if (kind == Kind::kReplica && has(record.parts, Parts::kDigest))
      add_by_series(record, Check::kReplica);
    if (kind == Kind::kOutput || (kind == Kind::kInput && !record.is_aggregate())) {
      const std::uint64_t key = collective_key(record);
      add(key, key, record, Check::kConservation);
    }
  }

 private:
  void add_by_series(const GlobalRecord& record, Check check) {
    const std::uint64_t series = record.series();
    add(series, mix(series, record.label.step, record.label.graph_launch), record, check);
  }

  void add(std::uint64_t shard_key, std::uint64_t key, const GlobalRecord& record, Check check) {
    routes[shard_key % kShards].push_back({key << 2 | static_cast<std::uint64_t>(check), &record});
  }
};

class Shard {
 public:
  /// A scan on a side stream can be logged after its step's end. Cases wait this many rounds.
  static constexpr std::uint8_t kMaxWaitRounds = 2;

  explicit Shard(std::atomic<std::int64_t>& cells_left) : statistics(cells_left) {}

  /// The results stay valid until the next call.
  void run(std::size_t index, const std::vector<ShardQueues>& queues, const GlobalNames& names,
           double threshold, bool last) {
    routes_.clear();
    for (const ShardQueues& from : queues) {
      routes_.insert(routes_.end(), from.routes[index].begin(), from.routes[index].end());
    }
    // Readers deliver in the order of ranks, and only facts that waited are out of it.
    std::stable_sort(routes_.begin(), routes_.end(),
                     [](Route a, Route b) { return a.key < b.key; });
    records_.clear();
    for (const Route& route : routes_) records_.push_back(route.record);
    alarms.clear();
    collectives.clear();
    replicas.clear();
    waiting.clear();

    for (std::size_t begin = 0, end = 0; begin < routes_.size(); begin = end) {
      while (end < routes_.size() && routes_[end].key == routes_[begin].key) ++end;
      const std::span<const GlobalRecord*> records(records_.data() + begin, end - begin);
      const auto by_rank = [](const GlobalRecord* a, const GlobalRecord* b) {
        return a->rank < b->rank;
      };
      if (!std::ranges::is_sorted(records, by_rank)) std::ranges::stable_sort(records, by_rank);
      judge(static_cast<Check>(routes_[begin].key & 3), records, names.group(records[0]->group),
            threshold, last);
    }
  }

  OutlierDetector statistics;
  std::vector<Alarm> alarms;
  std::vector<CollectiveCheck::Result> collectives;
  std::vector<std::pair<PeerRecords, bool>> replicas;
  std::vector<GlobalRecord> waiting;

 private:
  void judge(Check check, PeerRecords records, const GlobalNames::GroupInfo& group,
             double threshold, bool last) {
    if (check == Check::kStatistics)
      return statistics.observe(records, group.size, threshold, alarms);
    if (check == Check::kConservation) {
      const CollectiveRecords collective(records, group.size);
      if (last || collective.is_complete(group.writing) || !wait(records)) {
        collectives.push_back({records, collective.check(), collective.skew()});
      }
    } else if (last || records.size() >= group.writing || !wait(records)) {
      // If one rank has two tensors under a name, nobody knows which to compare.
      const bool ambiguous = std::adjacent_find(records.begin(), records.end(),
                                                [](const GlobalRecord* a, const GlobalRecord* b) {
                                                  return a->rank == b->rank;
                                                }) != records.end();
      if (ambiguous) records = records.first(1);
      replicas.emplace_back(records, digests_agree(records));
    }
  }

  bool wait(PeerRecords records) {
    if (std::any_of(records.begin(), records.end(),
                    [](const GlobalRecord* f) { return f->waited >= kMaxWaitRounds; }))
      return false;
    for (const GlobalRecord* record : records) ++waiting.emplace_back(*record).waited;
    return true;
  }

  std::vector<Route> routes_;
  std::vector<const GlobalRecord*> records_;
};

}  // namespace sdcwatch::detail
