#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "../core/torch_monitor.hpp"
#include "side_stream.hpp"

namespace sdcwatch::pytorch {

/// Numbers the calls of each process group, so that its members' records can be matched. It counts
/// while no log is open too: ranks open theirs at different calls. Not thread-safe.
class ProcessGroups {
 public:
  /// The counts for one backend of a group. A checkpoint's thread may use gloo while training uses
  /// NCCL, and the two interleave differently on every rank.
  struct State {
    detail::GroupEntry entry;
    std::string torch_name;
    bool is_fake = false;  ///< It moves no data.
    std::uint64_t collectives = 0;
    std::map<std::tuple<Operation, int, std::int64_t>, std::uint64_t> messages{};
    std::weak_ptr<TorchMonitor> declared_in{};
    Group group{};
    std::shared_ptr<SideStream> side_stream = std::make_shared<SideStream>();

    /// The call's sequence number. Messages match in order, among those of one link and `tag`.
    std::uint64_t number(Operation operation, int peer, std::int64_t tag) {
      if (!detail::is_point_to_point(operation)) return collectives++;
      // A job that gives each message a tag of its own must not fill the memory, so tags that are
      // alike in their low bits share a count.
      const std::uint64_t count = messages[{operation, peer, tag % kTags}]++;
      return tag == 0 ? count : detail::mix(count, tag) >> 16;
    }

    Group group_in(const std::shared_ptr<TorchMonitor>& monitor) {
      if (declared_in.lock() != monitor) {
        group = monitor->recorder().collectives().add_group(entry);
        declared_in = monitor;
      }
      return group;
    }
  };

  std::shared_ptr<State> state_of(c10d::ProcessGroup& group, c10::DeviceType type) {
    const c10::intrusive_ptr<c10d::Backend> backend = group.getBackend(type);
    if (const auto found = known_.find(backend.get()); found != known_.end())
      return found->second.second;
    std::erase_if(known_, [](const auto& entry) { return entry.second.first.expired(); });
    auto state = std::make_shared<State>(
        State{identify(group, *backend), group.getGroupName(), group.getBackendName() == "fake"});
    // A group that is made again, as after an abort, meets none of the old one's calls.
    state->entry.id = detail::mix(state->entry.id, generations_[state->entry.id]++);
    known_.try_emplace(backend.get(), c10::weak_intrusive_ptr<c10d::Backend>(backend), state);
    return state;
  }

 private:
  static constexpr std::int64_t kTags = 1 << 12;

  /// An entry whose id is the same on all members. Groups that one call split off share a name, so
  /// their ranks go into the id too.
  static detail::GroupEntry identify(c10d::ProcessGroup& group, c10d::Backend& backend) {
    const std::string& role = group.getGroupDesc();
    std::string name = role.empty() || role == "undefined" ? "pg" + group.getGroupName() : role;
    name.resize(std::min(name.size(), detail::kMaxTextBytes));
    detail::GroupEntry entry{0,
                             detail::mix(detail::hash_text(group.getGroupName()), group.getSize()),
                             static_cast<std::uint32_t>(group.getSize()),
                             static_cast<std::uint32_t>(group.getRank()), std::move(name)};
    try {
      entry.id = detail::mix(entry.id, detail::hash_text(backend.getBackendName()));
      const c10::intrusive_ptr<c10d::Backend::Options> options = backend.getBackendOptions();
      if (!options) return entry;
      for (const std::uint64_t rank : options->global_ranks_in_group)
        entry.id = detail::mix(entry.id, rank);
    } catch (const c10::Error&) {
      return entry;  // A backend without options cannot be split either.
    }
    return entry;
  }

  /// The weak pointer keeps the address from being used again.
  std::unordered_map<const c10d::Backend*,
                     std::pair<c10::weak_intrusive_ptr<c10d::Backend>, std::shared_ptr<State>>>
      known_;
  std::unordered_map<std::uint64_t, std::uint64_t> generations_;
};

}  // namespace sdcwatch::pytorch
