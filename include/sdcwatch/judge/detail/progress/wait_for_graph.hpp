#pragma once

// Who waits for whom, by the last pulses in the logs.

#include <sdcwatch/judge/detail/input/rank_cursor.hpp>

namespace sdcwatch::detail {

class WaitForGraph {
 public:
  struct Wait {
    std::uint64_t group = 0;
    CollectiveState visit;
    std::vector<const RankCursor*> waiters{};
    std::vector<const RankCursor*> absent{};
    std::size_t unknown = 0;  ///< Members that have no log, or never used the group.
    bool is_by_gpu = false;   ///< The absent have issued it, but their GPUs have not got there.
  };

  /// Ranks that made different calls as the same collective of a group.
  struct Mismatch {
    std::uint64_t group = 0;
    std::vector<std::pair<CollectiveState, std::vector<int>>> sides;  ///< The largest first.
  };

  WaitForGraph(std::span<const RankCursor> feeds, const GlobalNames& directory) {
    std::map<std::uint64_t, Group> groups;
    for (const RankCursor& feed : feeds) {
      const Heartbeat* heartbeat = feed.heartbeat();
      for (std::size_t i = 0; heartbeat != nullptr && i < heartbeat->collectives.size(); ++i) {
        const CollectiveState& visit = heartbeat->collectives[i];
        if (const RankCursor::Membership* group = feed.membership(visit.group))
          groups[group->id].collectives[&feed].push_back(visit);
      }
    }
    for (const RankCursor& feed : feeds) {
      for (const auto& [index, membership] : feed.memberships()) {
        if (const auto group = groups.find(membership.id); group != groups.end())
          group->second.members[membership.member] = &feed;
      }
    }
    for (auto& [id, group] : groups) {
      group.size = directory.group(id).size;
      // A rank declares a group at its first call.
      if (group.size == feeds[0].identity().world_size) {
        for (const RankCursor& feed : feeds) group.everyone.push_back(&feed);
      } else {
        for (const auto& [member, feed] : group.members) group.everyone.push_back(feed);
      }
      find_collectives(id, group);
      find_messages(id, group);
    }
  }

  std::vector<Wait> waits;
  std::vector<Wait> stuck;  ///< All members are inside.
  std::vector<Mismatch> mismatches;

 private:
  using Visits = std::vector<CollectiveState>;

  struct Group {
    std::uint32_t size = 0;
    std::map<std::uint32_t, const RankCursor*> members;
    std::vector<const RankCursor*> everyone;
    std::map<const RankCursor*, Visits> collectives;

    [[nodiscard]] const Visits& of(const RankCursor* feed) const {
      static const Visits none;
      const auto found = collectives.find(feed);
      return found != collectives.end() ? found->second : none;
    }
  };

  /// A rank that closes its log has let go of what it had not waited for.
  static bool may_wait(const RankCursor& feed, const CollectiveState& visit) noexcept {
    return (visit.stage == CollectiveStage::kInside || visit.stage == CollectiveStage::kUnknown) &&
           (feed.heartbeat()->ending != ExitCause::kClosed || feed.heartbeat()->has_failed);
  }

  void find_collectives(std::uint64_t id, const Group& group) {
    constexpr std::size_t kMostTried = 64;
    std::set<std::uint64_t> open;
    for (const auto& [feed, collectives] : group.collectives) {
      for (const CollectiveState& visit : collectives) {
        if (!visit.is_message() && may_wait(*feed, visit)) open.insert(visit.sequence);
        if (open.size() > kMostTried) open.erase(std::prev(open.end()));
      }
    }
    for (const std::uint64_t sequence : open) {
      if (find_mismatch(id, group, sequence)) return;
    }
    for (const std::uint64_t sequence : open) {
      Wait wait{id, {}};
      wait.unknown = group.size - std::min<std::size_t>(group.size, group.everyone.size());
      std::size_t inside = 0;
      for (const RankCursor* feed : group.everyone)
        inside += place(wait, *feed, group.of(feed), sequence) ? 1 : 0;
      if (wait.waiters.empty()) continue;
      if (!wait.absent.empty() || (wait.unknown != 0 && inside != 0))
        return waits.push_back(std::move(wait));
      if (inside == group.size) stuck.push_back(std::move(wait));
    }
  }

  /// True if it is known to be inside.
  static bool place(Wait& wait, const RankCursor& feed, const Visits& collectives,
                    std::uint64_t sequence) {
    bool has_issued = false;
    bool is_behind = false;
    const CollectiveState* own = nullptr;
    for (const CollectiveState& visit : collectives) {
      if (visit.is_message()) continue;
      has_issued = has_issued || visit.sequence >= sequence;
      is_behind =
          is_behind || (visit.sequence <= sequence && visit.stage == CollectiveStage::kIssued);
      if (visit.sequence == sequence) own = &visit;
    }
    if (is_behind || (!has_issued && (feed.heartbeat() == nullptr || feed.heartbeat()->is_whole))) {
      wait.absent.push_back(&feed);
      wait.is_by_gpu = wait.is_by_gpu || is_behind;
      return false;
    }
    if (own == nullptr || !may_wait(feed, *own)) return false;
    wait.visit = *own;
    wait.waiters.push_back(&feed);
    return own->stage == CollectiveStage::kInside;
  }

  /// Copies may differ in type, and the pieces of an all-to-all in size.
  static std::uint64_t signature_of(const CollectiveState& visit) noexcept {
    return mix(visit.peer, visit.operation, reduces(visit.operation) ? visit.dtype : Dtype::kInt8,
               is_piecewise(visit.operation) ? 0 : visit.count * size_of(visit.dtype));
  }

  bool find_mismatch(std::uint64_t id, const Group& group, std::uint64_t sequence) {
    std::map<std::uint64_t, std::pair<CollectiveState, std::vector<int>>> sides;
    for (const auto& [feed, collectives] : group.collectives) {
      const auto visit = std::ranges::find_if(collectives, [&](const CollectiveState& each) {
        return !each.is_message() && each.sequence == sequence;
      });
      if (visit == collectives.end()) continue;
      auto& [call, ranks] = sides[signature_of(*visit)];
      call = *visit;
      ranks.push_back(static_cast<int>(feed->identity().rank));
    }
    if (sides.size() < 2) return false;
    Mismatch& mismatch = mismatches.emplace_back(Mismatch{id, {}});
    for (auto& [signature, side] : sides) mismatch.sides.push_back(std::move(side));
    std::ranges::sort(mismatch.sides, {}, [](const auto& side) {
      return std::pair(-std::ssize(side.second), side.second[0]);
    });
    return true;
  }

  void find_messages(std::uint64_t id, const Group& group) {
    for (const auto& [feed, collectives] : group.collectives) {
      const RankCursor* sender = feed;
      for (const CollectiveState& visit : collectives) {
        if (!visit.is_message() || !may_wait(*feed, visit)) continue;
        const auto peer = group.members.find(visit.peer);
        if (peer == group.members.end()) {
          if (visit.stage == CollectiveStage::kInside) waits.push_back({id, visit, {feed}, {}, 1});
          continue;
        }
        const Visits& theirs = group.of(peer->second);
        const auto answer = std::ranges::find_if(theirs, [&](const CollectiveState& other) {
          const auto to = group.members.find(other.peer);
          return other.is_message() && other.operation != visit.operation &&
                 to != group.members.end() && to->second == sender;
        });
        if (answer != theirs.end() && answer->stage != CollectiveStage::kIssued) {
          if (answer->stage == CollectiveStage::kInside && visit.stage == CollectiveStage::kInside)
            stuck.push_back({id, visit, {feed, peer->second}});
        } else if (visit.stage == CollectiveStage::kInside) {
          waits.push_back({id, visit, {feed}, {peer->second}, 0, answer != theirs.end()});
        }
      }
    }
  }
};

}  // namespace sdcwatch::detail
