#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "recording.hpp"

namespace sdcwatch::pytorch {

/// Numbers the calls of each process group, so that its members' records can be matched. It counts
/// while no log is open too: ranks open theirs at different calls. Not thread-safe.
class ProcessGroups {
 public:
  struct State {
    detail::GroupEntry entry;
    bool is_fake = false;  ///< It moves no data.
    std::uint64_t collectives = 0;
    std::map<std::tuple<Operation, int, std::int64_t>, std::uint64_t> messages{};
    std::weak_ptr<Recording> declared_in{};
    Group group{};

    /// Messages match in order, among those of one link and `tag`.
    std::uint64_t number(Operation operation, int peer, std::int64_t tag) {
      if (operation < Operation::kSend) return collectives++;
      // A job that gives each message a tag of its own must not fill the memory. Links share the
      // count of tags that are alike in their low bits, and both ends count the same way.
      const std::uint64_t count = messages[{operation, peer, tag % kTags}]++;
      return tag == 0 ? count : detail::mix(count, tag) >> 16;
    }

    Group group_in(const std::shared_ptr<Recording>& recording) {
      if (declared_in.lock() != recording) {
        group = recording->recorder().add_group(entry);
        declared_in = recording;
      }
      return group;
    }
  };

  State& state_of(const c10::intrusive_ptr<c10d::ProcessGroup>& group, c10::DeviceType type) {
    const auto found = known_.find(group.get());
    if (found != known_.end()) return *found->second.second;
    std::erase_if(known_, [](const auto& entry) { return entry.second.first.expired(); });
    State fresh{identify(*group, type), group->getBackendName() == "fake"};
    // A group that is made again goes on counting, so that its calls meet none of the old one's.
    State& state = states_.try_emplace(fresh.entry.id, std::move(fresh)).first->second;
    known_.try_emplace(group.get(), c10::weak_intrusive_ptr<c10d::ProcessGroup>(group), &state);
    return state;
  }

 private:
  static constexpr std::int64_t kTags = 1 << 12;

  /// Groups that one call split off share a name, so the ranks count too.
  static detail::GroupEntry identify(c10d::ProcessGroup& group, c10::DeviceType type) {
    const std::string& role = group.getGroupDesc();
    std::string name = role.empty() || role == "undefined" ? "pg" + group.getGroupName() : role;
    name.resize(std::min(name.size(), detail::kMaxTextBytes));
    detail::GroupEntry entry{0,
                             detail::mix(detail::hash_text(group.getGroupName()), group.getSize()),
                             static_cast<std::uint32_t>(group.getSize()),
                             static_cast<std::uint32_t>(group.getRank()), std::move(name)};
    try {
      for (const std::uint64_t rank :
           group.getBackend(type)->getBackendOptions()->global_ranks_in_group)
        entry.id = detail::mix(entry.id, rank);
    } catch (const c10::Error&) {
      return entry;  // A backend without options cannot be split either.
    }
    return entry;
  }

  /// The weak pointer keeps the address from being used again.
  std::unordered_map<const c10d::ProcessGroup*,
                     std::pair<c10::weak_intrusive_ptr<c10d::ProcessGroup>, State*>>
      known_;
  std::unordered_map<std::uint64_t, State> states_;
};

}  // namespace sdcwatch::pytorch
