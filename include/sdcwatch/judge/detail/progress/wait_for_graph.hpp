#pragma once

// Works out which ranks wait for which, from the last heartbeat in each log.

#include <sdcwatch/judge/detail/input/rank_cursor.hpp>

namespace sdcwatch::detail {

/// The open collectives and messages of all groups. The constructor fills the public lists.
class WaitForGraph {
 public:
  /// One collective or message, with the ranks that are in it and those that have not come.
  struct Wait {
    std::uint64_t group = 0;
    CollectiveState call;
    std::vector<const RankCursor*> waiters{};
    std::vector<const RankCursor*> absent{};
    std::size_t unknown = 0;  ///< Members that have no log, or never used the group.
    bool is_by_gpu = false;   ///< An absent rank has issued it, but its GPU has not got there.
  };

  /// Ranks that made different calls as the same collective of a group.
  struct Mismatch {
    std::uint64_t group = 0;
    std::vector<std::pair<CollectiveState, std::vector<int>>> sides;  ///< The largest first.
  };

  WaitForGraph(std::span<const RankCursor> cursors, const GlobalNames& names) {
    std::map<std::uint64_t, Group> groups;
    for (const RankCursor& cursor : cursors) {
      const Heartbeat* heartbeat = cursor.heartbeat();
      if (heartbeat == nullptr) continue;
      for (const CollectiveState& call : heartbeat->collectives) {
        if (const RankCursor::Membership* group = cursor.membership(call.group))
          groups[group->id].collectives[&cursor].push_back(call);
      }
    }
    for (const RankCursor& cursor : cursors) {
      for (const auto& [index, membership] : cursor.memberships()) {
        if (const auto group = groups.find(membership.id); group != groups.end())
          group->second.members[membership.member] = &cursor;
      }
    }
    for (auto& [id, group] : groups) {
      group.size = names.group(id).size;
      // A rank declares a group only at its first call. All ranks belong to one of the world's
      // size.
      if (group.size == cursors[0].identity().world_size) {
        for (const RankCursor& cursor : cursors) group.everyone.push_back(&cursor);
      } else {
        for (const auto& [member, cursor] : group.members) group.everyone.push_back(cursor);
      }
      find_collectives(id, group);
      find_messages(id, group);
    }
  }

  std::vector<Wait> waits;  ///< Some member is absent or unknown.
  std::vector<Wait> stuck;  ///< All members are inside.
  std::vector<Mismatch> mismatches;

 private:
  using Calls = std::vector<CollectiveState>;

  struct Group {
    std::uint32_t size = 0;
    std::map<std::uint32_t, const RankCursor*> members;
    std::vector<const RankCursor*> everyone;
    std::map<const RankCursor*, Calls> collectives;

    [[nodiscard]] const Calls& of(const RankCursor* cursor) const {
      static const Calls none;
      const auto found = collectives.find(cursor);
      return found != collectives.end() ? found->second : none;
    }
  };

  /// Whether the rank may be blocked in the call. A rank that closed its log normally is not.
  static bool may_wait(const RankCursor& cursor, const CollectiveState& call) noexcept {
    return (call.stage == CollectiveStage::kInside || call.stage == CollectiveStage::kUnknown) &&
           (cursor.heartbeat()->ending != ExitCause::kClosed || cursor.heartbeat()->has_failed);
  }

  /// Adds the group's first mismatch, or else its stuck collectives up to its first wait.
  void find_collectives(std::uint64_t id, const Group& group) {
    constexpr std::size_t kMaxOpenCollectives = 64;
    std::set<std::uint64_t> open;
    for (const auto& [cursor, collectives] : group.collectives) {
      for (const CollectiveState& call : collectives) {
        if (!call.is_message() && may_wait(*cursor, call)) open.insert(call.sequence);
        if (open.size() > kMaxOpenCollectives) open.erase(std::prev(open.end()));
      }
    }
    for (const std::uint64_t sequence : open) {
      if (find_mismatch(id, group, sequence)) return;
    }
    for (const std::uint64_t sequence : open) {
      Wait wait{id, {}};
      wait.unknown = group.size - std::min<std::size_t>(group.size, group.everyone.size());
      std::size_t inside = 0;
      for (const RankCursor* cursor : group.everyone)
        inside += add_member(wait, *cursor, group.of(cursor), sequence) ? 1 : 0;
      if (wait.waiters.empty()) continue;
      if (!wait.absent.empty() || (wait.unknown != 0 && inside != 0))
        return waits.push_back(std::move(wait));
      if (inside == group.size) stuck.push_back(std::move(wait));
    }
  }

  /// Adds the rank to the wait's waiters or to its absent, or to neither if it has left the
  /// collective. True if it is known to be inside.
  static bool add_member(Wait& wait, const RankCursor& cursor, const Calls& collectives,
                         std::uint64_t sequence) {
    bool has_issued = false;
    bool is_behind = false;
    const CollectiveState* own = nullptr;
    for (const CollectiveState& call : collectives) {
      if (call.is_message()) continue;
      has_issued = has_issued || call.sequence >= sequence;
      is_behind =
          is_behind || (call.sequence <= sequence && call.stage == CollectiveStage::kIssued);
      if (call.sequence == sequence) own = &call;
    }
    if (is_behind ||
        (!has_issued && (cursor.heartbeat() == nullptr || cursor.heartbeat()->is_whole))) {
      wait.absent.push_back(&cursor);
      wait.is_by_gpu = wait.is_by_gpu || is_behind;
      return false;
    }
    if (own == nullptr || !may_wait(cursor, *own)) return false;
    wait.call = *own;
    wait.waiters.push_back(&cursor);
    return own->stage == CollectiveStage::kInside;
  }

  /// What all members' calls must have in common. Copies may differ in type, and the pieces of an
  /// all-to-all in size.
  static std::uint64_t signature_of(const CollectiveState& call) noexcept {
    return mix(call.peer, call.operation, reduces(call.operation) ? call.dtype : Dtype::kInt8,
               is_piecewise(call.operation) ? 0 : call.count * size_of(call.dtype));
  }

  bool find_mismatch(std::uint64_t id, const Group& group, std::uint64_t sequence) {
    std::map<std::uint64_t, std::pair<CollectiveState, std::vector<int>>> sides;
    for (const auto& [cursor, collectives] : group.collectives) {
      const auto call = std::ranges::find_if(collectives, [&](const CollectiveState& each) {
        return !each.is_message() && each.sequence == sequence;
      });
      if (call == collectives.end()) continue;
      auto& [example, ranks] = sides[signature_of(*call)];
      example = *call;
      ranks.push_back(static_cast<int>(cursor->identity().rank));
    }
    if (sides.size() < 2) return false;
    Mismatch& mismatch = mismatches.emplace_back(Mismatch{id, {}});
    for (auto& [signature, side] : sides) mismatch.sides.push_back(std::move(side));
    std::ranges::sort(mismatch.sides, {}, [](const auto& side) {
      return std::pair(-std::ssize(side.second), side.second[0]);
    });
    return true;
  }

  /// Adds the group's sends and receives that are open, by whether the other end has made its call.
  void find_messages(std::uint64_t id, const Group& group) {
    for (const auto& [cursor, collectives] : group.collectives) {
      const RankCursor* sender = cursor;
      for (const CollectiveState& call : collectives) {
        if (!call.is_message() || !may_wait(*cursor, call)) continue;
        const auto peer = group.members.find(call.peer);
        if (peer == group.members.end()) {
          if (call.stage == CollectiveStage::kInside) waits.push_back({id, call, {cursor}, {}, 1});
          continue;
        }
        const Calls& theirs = group.of(peer->second);
        const auto counterpart = std::ranges::find_if(theirs, [&](const CollectiveState& other) {
          const auto to = group.members.find(other.peer);
          return other.is_message() && other.operation != call.operation &&
                 to != group.members.end() && to->second == sender;
        });
        if (counterpart != theirs.end() && counterpart->stage != CollectiveStage::kIssued) {
          if (counterpart->stage == CollectiveStage::kInside &&
              call.stage == CollectiveStage::kInside)
            stuck.push_back({id, call, {cursor, peer->second}});
        } else if (call.stage == CollectiveStage::kInside) {
          waits.push_back({id, call, {cursor}, {peer->second}, 0, counterpart != theirs.end()});
        }
      }
    }
  }
};

}  // namespace sdcwatch::detail
