#pragma once

// Gives each communicator an id that is the same on all of its ranks, without any communication.
// The id comes from the `ncclUniqueId` that created the communicator, or from its parent's id and
// the split's colour.

#include <sdcwatch/nccl/detail/communicator.hpp>

namespace sdcwatch::detail {

/// The table of the process's communicators. Thread-safe. Entries are shared pointers, because a
/// watchdog thread may abort a communicator that another thread is using.
class Communicators {
 public:
  void created(ncclComm_t comm, const ncclUniqueId& id) {
    const std::lock_guard lock(mutex_);
    if (!environment("NCCL_COMM_ID").empty()) {  // NCCL then gives the same id every time.
      known_.erase(comm);
      return;
    }
    add(comm, hash_text({id.internal, sizeof(id.internal)}), fmt::format("nccl{}", roots_++));
  }

  /// For `ncclCommInitAll`, whose communicators are all in this process.
  void created(std::span<const ncclComm_t> comms) {
    const std::lock_guard lock(mutex_);
    const std::uint64_t id = mix(hash_text(host_name()), getpid(), roots_);
    for (ncclComm_t comm : comms) add(comm, id, fmt::format("nccl{}", roots_));
    ++roots_;
  }

  /// Registers a split. NCCL fills `*child` only when the split has finished, which is later if it
  /// is in a group or non-blocking. Until then the child is pending.
  void split(ncclComm_t parent, int color, ncclComm_t* child) {
    const std::uint32_t number = find(parent)->splits++;
    if (color == NCCL_SPLIT_NOCOLOR) return;
    expect(parent, child, mix(number, color), fmt::format("split{}:{}", number, color));
  }

  /// Like `split`. The excluded ranks do not make this call, so the id comes from their list
  /// instead of a count of calls.
  void shrink(ncclComm_t parent, std::span<const int> excluded, ncclComm_t* child) {
    std::uint64_t key = 0;
    for (const int rank : excluded) key += mix(static_cast<std::uint64_t>(rank));
    expect(parent, child, key, "shrunk");
  }

  /// Registers the pending children that NCCL has filled in by now.
  void finish_splits() {
    const std::lock_guard lock(mutex_);
    register_children();
  }

  /// Forgets the pending children of `parent`, or all if it is null. After an error they will not
  /// arrive, and the caller may free the variables that were to receive them.
  void cancel_splits(ncclComm_t parent = nullptr) {
    const std::lock_guard lock(mutex_);
    std::erase_if(pending_children_, [&](const PendingChild& split) {
      return parent == nullptr || split.parent == parent;
    });
  }

  void destroyed(ncclComm_t comm) {
    cancel_splits(comm);
    const std::lock_guard lock(mutex_);
    known_.erase(comm);
  }

  /// The entry for `comm`. One that the wrappers did not create gets an entry without an id.
  std::shared_ptr<Communicator> find(ncclComm_t comm) {
    const std::lock_guard lock(mutex_);
    if (!known_.contains(comm)) register_children();
    std::shared_ptr<Communicator>& entry = known_[comm];
    if (!entry) entry = std::make_shared<Communicator>();
    return entry;
  }

 private:
  struct PendingChild {
    ncclComm_t parent;
    ncclComm_t* child;
    std::uint64_t id;
    std::string name;
  };

  void expect(ncclComm_t parent, ncclComm_t* child, std::uint64_t key, const std::string& label) {
    const std::shared_ptr<Communicator> from = find(parent);
    const std::optional<std::uint64_t> id = from->id;
    if (!id) return;
    const std::lock_guard lock(mutex_);
    pending_children_.push_back(
        {parent, child, mix(*id, key), (from->name + '/' + label).substr(0, kMaxTextBytes)});
    register_children();
  }

  void add(ncclComm_t comm, std::uint64_t id, std::string name) {
    known_[comm] = std::make_shared<Communicator>(id, std::move(name));
  }

  void register_children() {
    std::erase_if(pending_children_, [this](const PendingChild& split) {
      ncclComm_t child = std::atomic_ref(*split.child).load(std::memory_order_acquire);
      if (child != nullptr) add(child, split.id, split.name);
      return child != nullptr;
    });
  }

  std::mutex mutex_;
  std::unordered_map<ncclComm_t, std::shared_ptr<Communicator>> known_;
  std::vector<PendingChild> pending_children_;
  std::uint32_t roots_ = 0;
};

}  // namespace sdcwatch::detail
