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
  const GlobalRecord* fact;
};

/// What one reader thread found in a round.
struct ShardQueues {
  std::array<std::vector<Route>, kShards> tickets;
  std::vector<const GlobalRecord*> notable;  ///< Non-finite facts, and notes that no case takes.

  std::size_t facts = 0;

  void clear() noexcept {
    for (std::vector<Route>& list : tickets) list.clear();
    notable.clear();
    facts = 0;
  }

  void add_all(const std::vector<GlobalRecord>& of_one_rank, Step step) {
    for (const GlobalRecord& fact : of_one_rank) {
      if (fact.step() > step) continue;
      ++facts;

      if (fact.label.kind > Kind::kOutput || (!fact.is_finite() && !fact.is_padded()))
        notable.push_back(&fact);
      if (fact.is_own_work()) add_by_series(fact, Check::kStatistics);
      add_exact(fact);
    }
  }

  /// The checks that wait for late counterparts.
  void add_exact(const GlobalRecord& fact) {
    const Kind kind = fact.label.kind;
    if (kind == Kind::kReplica && has(fact.parts, Parts::kDigest))
      add_by_series(fact, Check::kReplica);
    if (kind == Kind::kOutput || (kind == Kind::kInput && !fact.is_aggregate())) {
      const std::uint64_t key = transfer_key(fact);
      add(key, key, fact, Check::kConservation);
    }
  }

 private:
  void add_by_series(const GlobalRecord& fact, Check check) {
    const std::uint64_t series = fact.series();
    add(series, mix(series, fact.label.step, fact.label.graph_launch), fact, check);
  }

  void add(std::uint64_t route, std::uint64_t key, const GlobalRecord& fact, Check check) {
    tickets[route % kShards].push_back({key << 2 | static_cast<std::uint64_t>(check), &fact});
  }
};

class Shard {
 public:
  /// A scan on a side stream can be logged after its step's end. Cases wait this many rounds.
  static constexpr std::uint8_t kPatience = 2;

  explicit Shard(std::atomic<std::int64_t>& cells_left) : statistics(cells_left) {}

  /// The results stay valid until the next call.
  void run(std::size_t index, const std::vector<ShardQueues>& routed, const GlobalNames& directory,
           double threshold, bool last) {
    tickets_.clear();
    for (const ShardQueues& from : routed) {
      tickets_.insert(tickets_.end(), from.tickets[index].begin(), from.tickets[index].end());
    }
    // Readers deliver in the order of ranks, and only facts that waited are out of it.
    std::stable_sort(tickets_.begin(), tickets_.end(),
                     [](Route a, Route b) { return a.key < b.key; });
    facts_.clear();
    for (const Route& ticket : tickets_) facts_.push_back(ticket.fact);
    alarms.clear();
    transfers.clear();
    replicas.clear();
    waiting.clear();

    for (std::size_t begin = 0, end = 0; begin < tickets_.size(); begin = end) {
      while (end < tickets_.size() && tickets_[end].key == tickets_[begin].key) ++end;
      const std::span<const GlobalRecord*> facts(facts_.data() + begin, end - begin);
      const auto by_rank = [](const GlobalRecord* a, const GlobalRecord* b) {
        return a->rank < b->rank;
      };
      if (!std::ranges::is_sorted(facts, by_rank)) std::ranges::stable_sort(facts, by_rank);
      judge(static_cast<Check>(tickets_[begin].key & 3), facts, directory.group(facts[0]->group),
            threshold, last);
    }
  }

  Statistics statistics;
  std::vector<Alarm> alarms;
  std::vector<CollectiveCheck::Result> transfers;
  std::vector<std::pair<PeerRecords, bool>> replicas;
  std::vector<GlobalRecord> waiting;

 private:
  void judge(Check check, PeerRecords facts, const GlobalNames::GroupInfo& group, double threshold,
             bool last) {
    if (check == Check::kStatistics)
      return statistics.observe(facts, group.size, threshold, alarms);
    if (check == Check::kConservation) {
      const Transfer transfer(facts, group.size);
      if (last || transfer.is_complete(group.writing) || !wait(facts)) {
        transfers.push_back({facts, transfer.check(), transfer.skew()});
      }
    } else if (last || facts.size() >= group.writing || !wait(facts)) {
      // If one rank has two tensors under a name, nobody knows which to compare.
      const bool ambiguous = std::adjacent_find(facts.begin(), facts.end(),
                                                [](const GlobalRecord* a, const GlobalRecord* b) {
                                                  return a->rank == b->rank;
                                                }) != facts.end();
      if (ambiguous) facts = facts.first(1);
      replicas.emplace_back(facts, digests_agree(facts));
    }
  }

  bool wait(PeerRecords facts) {
    if (std::any_of(facts.begin(), facts.end(),
                    [](const GlobalRecord* f) { return f->waited >= kPatience; }))
      return false;
    for (const GlobalRecord* fact : facts) ++waiting.emplace_back(*fact).waited;
    return true;
  }

  std::vector<Route> tickets_;
  std::vector<const GlobalRecord*> facts_;
};

}  // namespace sdcwatch::detail
