#pragma once

// Each log numbers its names and groups in its own way. This table gives them ids that all ranks
// share, and keeps what the checks learn about each process group.

#include <mutex>
#include <sdcwatch/judge/detail/input/global_record.hpp>
#include <set>
#include <unordered_map>

namespace sdcwatch::detail {

/// The names and groups of one attempt, pieced together from all its logs.
///
/// `add`, `name` and `leave` may run on many threads at once, but not while any other member is
/// used.
class GlobalNames {
 public:
  struct GroupInfo {
    std::string name;
    std::uint32_t size = 0;
    std::uint32_t writing = 0;      ///< How many members' logs have not ended.
    std::set<std::uint32_t> ranks;  ///< The ranks that have declared the group.
    Step last_checked =
        kNever;  ///< The last step in which its members' received data was verified.
    Step last_unscanned = kNever;  ///< The last step in which some received data went unchecked.
    Step last_waiting = kNever;    ///< The last step in which such a check still lacked a record.
    bool communicates = false;     ///< It has run a collective.
    bool sampled = false;          ///< Some of its collectives were not scanned.
  };

  /// Returns the name's id, which is never 0.
  std::uint64_t add(const NameEntry& entry) {
    const std::uint64_t id = hash_text(entry.name) | 1;
    const std::lock_guard lock(mutex_);
    names_.try_emplace(id, entry.name);
    return id;
  }

  void add(const GroupEntry& entry, std::uint32_t rank) {
    const std::lock_guard lock(mutex_);
    GroupInfo& group = groups_[entry.id];
    if (group.size == 0) group.name = entry.name;
    group.size = std::max(group.size, entry.size);
    ++group.writing;
    group.ranks.insert(rank);
  }

  [[nodiscard]] std::string name(std::uint64_t id) {
    const std::lock_guard lock(mutex_);
    return names_.at(id);
  }

  /// Notes that the log of one of the group's members has ended.
  void leave(std::uint64_t id) {
    const std::lock_guard lock(mutex_);
    --groups_.at(id).writing;
  }

  [[nodiscard]] GroupInfo& group(std::uint64_t id) { return groups_.at(id); }
  [[nodiscard]] const GroupInfo& group(std::uint64_t id) const { return groups_.at(id); }

  /// Whether all that `rank` received from the other members of group `id`, over any group, was
  /// verified from `since` to `now`. If not, its replica may differ through no fault of its GPU.
  [[nodiscard]] bool received_data_verified(std::uint64_t id, std::uint32_t rank, Step since,
                                            Step now) const {
    const std::set<std::uint32_t>& members = group(id).ranks;
    const auto is_other_member = [&](std::uint32_t other) {
      return other != rank && members.contains(other);
    };
    bool checked = false;
    for (const auto& [key, other] : groups_) {
      if (!other.ranks.contains(rank) || std::ranges::none_of(other.ranks, is_other_member))
        continue;
      if (other.last_unscanned >= since || other.last_waiting >= now) return false;
      checked = checked || other.last_checked >= std::min(since + 1, now);
    }
    return checked;
  }

  /// Whether `visit(rank)` is true for a rank that shares a communicating group with some of the
  /// replicas' holders, but not with all. A fault on such a rank can make healthy replicas differ.
  template <class Visit>
  bool any_uneven_sender(PeerRecords replicas, Visit&& visit) const {
    return std::ranges::any_of(groups_, [&](const auto& entry) {
      const GroupInfo& group = entry.second;
      const auto is_member = [&](const GlobalRecord* record) {
        return group.ranks.contains(record->rank);
      };
      return group.communicates && std::ranges::any_of(replicas, is_member) &&
             !std::ranges::all_of(replicas, is_member) && std::ranges::any_of(group.ranks, visit);
    });
  }

  /// Whether the job sends point-to-point messages, as pipeline stages do.
  bool has_pipeline = false;
  /// The last step in which the members of a collective disagreed on the step's number.
  Step last_skew = kNever;

  /// The text that a finding gives as the record's site.
  [[nodiscard]] std::string site(const GlobalRecord& record) const {
    const Label& label = record.label;
    if (record.name != 0) return names_.at(record.name);
    const std::string& where = group(record.group).name;
    if (!is_transfer(label.kind)) return fmt::format("all {}s of {}", name_of(label.kind), where);
    if (record.is_aggregate())
      return fmt::format("every {} on {}", name_of(label.operation), where);
    return fmt::format("{} #{} on {}", name_of(label.operation), label.site, where);
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::string> names_;
  std::unordered_map<std::uint64_t, GroupInfo> groups_;
};

}  // namespace sdcwatch::detail
