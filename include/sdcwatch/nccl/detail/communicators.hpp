#pragma once

// Gives each communicator an id that is the same on all its ranks, without any communication: from
// the unique id that it was made with, or from its parent's and the colour of the split.

#include <sdcwatch/monitor/detail/recorder.hpp>
#include <sdcwatch/nccl/detail/library.hpp>

namespace sdcwatch::detail {

struct Communicator;

/// A call whose scans are still to come.
struct Watched {
  std::shared_ptr<Recorder> recorder;
  std::shared_ptr<Communicator> communicator;  ///< Null while it is in that one's own list.
  PendingCollective pending;
  cudaStream_t stream = nullptr;
  int device = 0;
};

struct Communicator {
  struct Factor {
    double value = 1;
    const void* on_device = nullptr;
  };

  std::optional<std::uint64_t> id;  ///< Empty if it was made past the hook.
  std::string name;

  std::mutex mutex;
  int size = 0;  ///< 0 until its first use, since a non-blocking one cannot be asked at once.
  int member = 0;
  int device = 0;
  std::uint32_t splits = 0;
  std::uint64_t collectives = 0;
  std::weak_ptr<Recorder> recorder;  ///< The one that `group` belongs to.
  Group group;
  std::map<ncclRedOp_t, Factor> factors;
  std::vector<Watched> in_progress;

  void add_factor(ncclRedOp_t op, const void* scalar, ncclDataType_t type,
                  ncclScalarResidence_t residence) {
    const std::optional<Dtype> dtype = dtype_of(type);
    if (!dtype || !is_float(*dtype)) return;
    const std::lock_guard lock(mutex);
    factors[op] =
        residence == ncclScalarDevice ? Factor{1, scalar} : Factor{value_at(scalar, *dtype)};
  }

  void remove_factor(ncclRedOp_t op) {
    const std::lock_guard lock(mutex);
    factors.erase(op);
  }
};

/// Thread-safe. Entries are shared, since a watchdog may abort a communicator that is in use.
class Communicators {
 public:
  void created(ncclComm_t comm, const ncclUniqueId& id) {
    const std::lock_guard lock(mutex_);
    add(comm, hash_text({id.internal, sizeof(id.internal)}), fmt::format("nccl{}", roots_++));
  }

  /// For communicators that only this process has.
  void created(std::span<const ncclComm_t> comms) {
    const std::lock_guard lock(mutex_);
    const std::uint64_t id = mix(hash_text(host_name()), getpid(), roots_);
    for (ncclComm_t comm : comms) add(comm, id, fmt::format("nccl{}", roots_));
    ++roots_;
  }

  /// NCCL fills `*child` only when the split is over, which in a group or without blocking is
  /// later.
  void split(ncclComm_t parent, int color, ncclComm_t* child) {
    const std::shared_ptr<Communicator> from = find(parent);
    const std::lock_guard lock(mutex_);
    const std::uint32_t number = from->splits++;
    if (color == NCCL_SPLIT_NOCOLOR || !from->id) return;
    const std::string name = fmt::format("{}/split{}:{}", from->name, number, color);
    unborn_.push_back(
        {parent, child, mix(*from->id, number, color), name.substr(0, kMaxTextBytes)});
    adopt_children();
  }

  void finish_splits() {
    const std::lock_guard lock(mutex_);
    adopt_children();
  }

  /// After an error no child will come, and the place for it may go away.
  void cancel_splits(ncclComm_t parent = nullptr) {
    const std::lock_guard lock(mutex_);
    std::erase_if(unborn_,
                  [&](const Unborn& split) { return parent == nullptr || split.parent == parent; });
  }

  void destroyed(ncclComm_t comm) {
    cancel_splits(comm);
    const std::lock_guard lock(mutex_);
    known_.erase(comm);
  }

  std::shared_ptr<Communicator> find(ncclComm_t comm) {
    const std::lock_guard lock(mutex_);
    if (!known_.contains(comm)) adopt_children();
    std::shared_ptr<Communicator>& entry = known_[comm];
    if (!entry) entry = std::make_shared<Communicator>();
    return entry;
  }

 private:
  struct Unborn {
    ncclComm_t parent;
    ncclComm_t* child;
    std::uint64_t id;
    std::string name;
  };

  void add(ncclComm_t comm, std::uint64_t id, std::string name) {
    Communicator& entry = *(known_[comm] = std::make_shared<Communicator>());
    entry.id = id;
    entry.name = std::move(name);
  }

  void adopt_children() {
    std::erase_if(unborn_, [this](const Unborn& split) {
      ncclComm_t child = std::atomic_ref(*split.child).load(std::memory_order_acquire);
      if (child != nullptr) add(child, split.id, split.name);
      return child != nullptr;
    });
  }

  std::mutex mutex_;
  std::unordered_map<ncclComm_t, std::shared_ptr<Communicator>> known_;
  std::vector<Unborn> unborn_;
  std::uint32_t roots_ = 0;
};

}  // namespace sdcwatch::detail
