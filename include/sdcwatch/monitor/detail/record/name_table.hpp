#pragma once

#include <deque>
#include <mutex>
#include <sdcwatch/monitor/detail/settings/identity.hpp>
#include <unordered_map>
#include <vector>

namespace sdcwatch::detail {

/// The names and groups that records refer to by index. The hooks add, and the drain reads.
/// Thread-safe.
class NameTable {
 public:
  /// Interns a name. It allocates only the first time that it sees a name.
  std::uint32_t index_of(std::string_view name, bool is_for_gap = false) {
    const std::lock_guard lock(mutex_);
    if (const auto found = indices_.find(name); found != indices_.end()) return found->second;
    require_short("a name", name);
    require_room("names", names_.size(), kMaxNames - (is_for_gap ? 0 : kNamesForGaps));
    const auto index = static_cast<std::uint32_t>(names_.size());
    indices_.emplace(names_.emplace_back(name), index);
    return index;
  }

  [[nodiscard]] std::string name(std::uint32_t index) const {
    const std::lock_guard lock(mutex_);
    return names_.at(index);
  }

  /// Returns the group's index, which is the old one if its id is known.
  std::uint16_t add(GroupEntry group) {
    require_short("a group's name", group.name);
    const std::lock_guard lock(mutex_);
    for (const GroupEntry& known : groups_) {
      if (known.id != group.id) continue;
      // Buffers are scanned by these, so another group's would read past their ends.
      if (known.size != group.size || known.member != group.member)
        throw ConfigError(fmt::format("groups '{}' and '{}' have one id", known.name, group.name));
      return static_cast<std::uint16_t>(known.index);
    }
    require_room("groups", groups_.size(), kMaxGroupsOfRank);
    group.index = static_cast<std::uint32_t>(groups_.size());
    return static_cast<std::uint16_t>(groups_.emplace_back(std::move(group)).index);
  }

  [[nodiscard]] GroupEntry group(std::uint16_t index) const {
    const std::lock_guard lock(mutex_);
    return groups_.at(index);
  }

  [[nodiscard]] std::vector<GroupEntry> groups_from(std::size_t first) const {
    const std::lock_guard lock(mutex_);
    return {groups_.begin() + static_cast<std::ptrdiff_t>(first), groups_.end()};
  }

 private:
  /// A gap's cause is a name too, and may be that the others are used up.
  static constexpr std::uint32_t kNamesForGaps = 288;

  static void require_room(const char* what, std::size_t in_use, std::size_t limit) {
    if (in_use >= limit) {
      throw ConfigError(
          fmt::format("a rank may use {} different {}; keep the step out of them", limit, what));
    }
  }

  mutable std::mutex mutex_;
  std::deque<std::string> names_;
  std::unordered_map<std::string_view, std::uint32_t> indices_;
  std::vector<GroupEntry> groups_;
};

}  // namespace sdcwatch::detail
