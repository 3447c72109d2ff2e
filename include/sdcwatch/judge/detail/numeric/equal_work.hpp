#pragma once

// Note [Equal work]
//
// Replicas that differ prove a fault in hardware only if the ranks did the same to them. A script
// may merge an adapter on one rank, skip an update there, or give it another weight decay.
//
// So in PyTorch each record of a replica carries a hash of all that the rank's program has done to
// the weight and its optimizer state: the ops that wrote them, with their constants, and each
// update's settings (`Writes` and `WorkHash`, in bindings/torch/tensors). The hash is a sum over
// the whole attempt, so a record that is lost or waits for its turn hides nothing.
//
// What one rank does may be harmless, as when it swaps weights in and out. The judge therefore
// notes how far each rank's hash is from the others' whenever a replica agrees. Ranks have done
// equal work since if those offsets still hold. Only they are compared, to find a faulty card. A
// difference between ranks whose work differs is software's, and `ActEntry`s say what they did.

#include <optional>
#include <sdcwatch/judge/detail/input/rank_cursor.hpp>

namespace sdcwatch::detail {

/// Tells which ranks have done equal work on a replica, and what the others did.
class EqualWork {
 public:
  using Team = std::vector<const GlobalRecord*>;

  explicit EqualWork(std::uint32_t world_size) : ranks_(world_size) {}

  /// Takes the acts that the cursors have read, but for those that all ranks share.
  void take_acts(std::span<RankCursor> cursors) {
    std::vector<std::pair<std::uint32_t, ActEntry>> fresh;
    std::unordered_map<std::uint64_t, std::size_t> doers;
    for (RankCursor& cursor : cursors) {
      for (ActEntry& act : cursor.take_acts()) {
        ++doers[key_of(act)];
        fresh.emplace_back(cursor.identity().rank, std::move(act));
      }
    }
    for (auto& [rank, act] : fresh) {
      if (doers[key_of(act)] == cursors.size()) continue;
      std::vector<ActEntry>& acts = ranks_[rank].acts;
      if (acts.size() == kMaxActs) acts.erase(acts.begin());
      acts.push_back(std::move(act));
    }
  }

  /// Call it with replicas that agree.
  void note_agreement(PeerRecords records) {
    const std::uint32_t usual = usual_work(records);
    const std::uint64_t series = records[0]->series();
    if (offsets_.size() > kMaxOffsets) offsets_.clear();
    for (const GlobalRecord* record : records) {
      if (const std::uint32_t offset = work_of(*record) - usual; offset != 0) {
        offsets_[mix(series, record->rank)] = offset;
      } else if (!offsets_.empty()) {
        offsets_.erase(mix(series, record->rank));
      }
    }
  }

  /// The rank's program has parted some of its state from the others'. An agreement of the rest no
  /// longer shows that what it did there was harmless.
  void note_drift(std::uint32_t rank) noexcept { ranks_[rank].has_drifted = true; }
  [[nodiscard]] bool has_drifted(std::uint32_t rank) const noexcept {
    return ranks_[rank].has_drifted;
  }

  /// Splits the records into teams of ranks that have done equal work, the largest first.
  [[nodiscard]] std::vector<Team> teams(PeerRecords records) const {
    const std::uint32_t usual = usual_work(records);
    const Partition sides = partition_by(records, [&](const GlobalRecord& record) -> std::uint64_t {
      const std::uint32_t offset = work_of(record) - usual;
      if (has_drifted(record.rank))
        return record.has_trait(kIsolated) ? offset : (record.rank + std::uint64_t{1}) << 32;
      const auto known = offsets_.find(mix(record.series(), record.rank));
      return offset == 0 || known == offsets_.end() ? offset : offset - known->second;
    });
    std::vector<Team> all;
    for (const std::vector<int>& side : sides) {
      Team& team = all.emplace_back();
      for (const int rank : side)
        team.push_back(*std::ranges::lower_bound(records, static_cast<std::uint32_t>(rank), {},
                                                 &GlobalRecord::rank));
    }
    return all;
  }

  /// The first thing from `since` to `now` that only one of the two ranks did, in words.
  [[nodiscard]] std::optional<std::string> difference(std::uint32_t rank, std::uint32_t peer,
                                                      Step since, Step now) const {
    const ActEntry* own = first_unshared(rank, peer, since, now);
    const ActEntry* theirs = first_unshared(peer, rank, since, now);
    const bool is_own = own != nullptr && (theirs == nullptr || own->step <= theirs->step);
    const ActEntry* act = is_own ? own : theirs;
    if (act == nullptr) return std::nullopt;
    const auto [doer, other] =
        is_own != act->has_ceased ? std::pair(rank, peer) : std::pair(peer, rank);
    const bool is_alike = own != nullptr && theirs != nullptr && own->what == theirs->what &&
                          own->has_ceased == theirs->has_ceased;
    return fmt::format("in step {}, rank {} {}, {} rank {}", act->step, doer, act->what,
                       is_alike ? "with other constants than" : "unlike", other);
  }

 private:
  static constexpr std::size_t kMaxActs = 32;
  static constexpr std::size_t kMaxOffsets = 1 << 22;

  struct Rank {
    std::vector<ActEntry> acts;
    bool has_drifted = false;
  };

  static std::uint64_t key_of(const ActEntry& act) noexcept {
    return mix(act.step, act.hash, act.has_ceased);
  }

  static std::uint32_t work_of(const GlobalRecord& record) noexcept {
    return record.label.work & ~kWorkTraits;
  }

  /// The hash that most ranks have, if there is one, by Boyer and Moore's vote.
  static std::uint32_t usual_work(PeerRecords records) noexcept {
    std::uint32_t leader = 0;
    std::size_t lead = 0;
    for (const GlobalRecord* record : records) {
      if (lead == 0) leader = work_of(*record);
      lead = work_of(*record) == leader ? lead + 1 : lead - 1;
    }
    return leader;
  }

  [[nodiscard]] const ActEntry* first_unshared(std::uint32_t rank, std::uint32_t peer, Step since,
                                               Step now) const {
    for (const ActEntry& act : ranks_[rank].acts) {
      const auto step = static_cast<Step>(act.step);
      if (step > since && step <= now && !(act.has_ceased && was_own(rank, peer, act)) &&
          std::ranges::count(ranks_[peer].acts, key_of(act), key_of) == 0)
        return &act;
    }
    return nullptr;
  }

  /// Whether an act that has ceased was the rank's own, so that it now does as its peer does.
  [[nodiscard]] bool was_own(std::uint32_t rank, std::uint32_t peer, const ActEntry& ceased) const {
    const auto has = [&](std::uint32_t who) {
      return std::ranges::any_of(ranks_[who].acts, [&](const ActEntry& act) {
        return act.hash == ceased.hash && !act.has_ceased;
      });
    };
    return has(rank) && !has(peer);
  }

  std::vector<Rank> ranks_;
  std::unordered_map<std::uint64_t, std::uint32_t> offsets_;  ///< By series and rank, unless 0.
};

}  // namespace sdcwatch::detail
