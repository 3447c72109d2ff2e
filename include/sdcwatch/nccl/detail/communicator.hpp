#pragma once

// The state that the NCCL hook keeps for each communicator, and for each call until its scans are
// queued.

#include <sdcwatch/monitor/detail/record/recorder.hpp>
#include <sdcwatch/nccl/detail/library.hpp>

namespace sdcwatch::detail {

/// The arguments of a collective, a send or a receive.
struct NcclCall {
  Operation operation;
  const void* input;
  const void* output;
  std::size_t count;
  ncclDataType_t type;
  ncclComm_t comm;
  cudaStream_t stream;
  int peer = 0;  ///< The root, or the other end of a send or receive.
  ncclRedOp_t op = ncclSum;
};

/// One communicator's identity, call counts and premultiplied-sum operators. Thread-safe.
class Communicator {
 public:
  /// This rank's place in the communicator.
  struct Place {
    int size = 0;  ///< 0 if NCCL could not be queried.
    int member = 0;
    int device = 0;
  };
  /// The scalar of a premultiplied sum: a value, or an address in device memory.
  struct Factor {
    double value = 1;
    const void* on_device = nullptr;
  };

  const std::optional<std::uint64_t> id;  ///< Empty if the wrappers did not create it.
  const std::string name;
  std::atomic<std::uint32_t> splits = 0;

  explicit Communicator(std::optional<std::uint64_t> shared_id = {}, std::string label = {})
      : id(shared_id), name(std::move(label)) {}

  /// Queries NCCL at first use, because a non-blocking communicator cannot answer while it is being
  /// created.
  Place place(ncclComm_t comm) {
    std::unique_lock lock(mutex_);
    if (place_.size != 0) return place_;
    lock.unlock();
    Place found;
    if (SDCWATCH_DETAIL_NCCL(ncclCommCuDevice)(comm, &found.device) != ncclSuccess ||
        SDCWATCH_DETAIL_NCCL(ncclCommUserRank)(comm, &found.member) != ncclSuccess ||
        SDCWATCH_DETAIL_NCCL(ncclCommCount)(comm, &found.size) != ncclSuccess) {
      return {};
    }
    lock.lock();
    return place_ = found;
  }

  /// Returns the call's sequence number: among the collectives, or among the sends to or receives
  /// from one peer. Calls are numbered even without a monitor, so that a rank that starts watching
  /// late still matches its peers.
  std::uint64_t number(const NcclCall& call) {
    ++calls_;
    const std::lock_guard lock(mutex_);
    return !is_point_to_point(call.operation) ? collectives_++
                                              : messages_[{call.operation, call.peer}]++;
  }
  [[nodiscard]] std::uint64_t calls() const noexcept { return calls_; }

  /// The communicator's group in `recorder`, which is registered at first use. Throws `ConfigError`
  /// if the communicator has no id.
  Group group_in(const std::shared_ptr<Recorder>& recorder) {
    std::unique_lock lock(mutex_);
    if (recorder_.lock() == recorder) return group_;
    const Place where = place_;
    lock.unlock();
    if (!id)
      throw ConfigError(
          "a communicator was created without sdcwatch's wrappers, or with NCCL_COMM_ID, so its "
          "ranks cannot be matched");
    recorder->require_device();  // A GPU reset ends all communicators, so check at each new one.
    const Group group =
        recorder->collectives().add_group({0, *id, static_cast<std::uint32_t>(where.size),
                                           static_cast<std::uint32_t>(where.member), name});
    lock.lock();
    recorder_ = recorder;
    return group_ = group;
  }

  /// The recorder that has recorded this communicator's calls, or null.
  [[nodiscard]] std::shared_ptr<Recorder> recorder() const {
    const std::lock_guard lock(mutex_);
    return recorder_.lock();
  }

  void add_factor(ncclRedOp_t op, const void* scalar, ncclDataType_t type,
                  ncclScalarResidence_t residence) {
    const std::optional<Dtype> dtype = dtype_of(type);
    if (!dtype || !is_float(*dtype)) return;
    const std::lock_guard lock(mutex_);
    factors_[op] =
        residence == ncclScalarDevice ? Factor{1, scalar} : Factor{value_at(scalar, *dtype)};
  }

  void remove_factor(ncclRedOp_t op) {
    const std::lock_guard lock(mutex_);
    factors_.erase(op);
  }

  [[nodiscard]] std::optional<Factor> factor_of(ncclRedOp_t op) const {
    const std::lock_guard lock(mutex_);
    const auto found = factors_.find(op);
    return found != factors_.end() ? std::optional(found->second) : std::nullopt;
  }

 private:
  mutable std::mutex mutex_;
  Place place_;
  std::atomic<std::uint64_t> calls_ = 0;
  std::uint64_t collectives_ = 0;
  std::map<std::pair<Operation, int>, std::uint64_t> messages_;
  std::weak_ptr<Recorder> recorder_;
  Group group_;
  std::map<ncclRedOp_t, Factor> factors_;
};

/// A call whose scans have yet to be queued.
struct PendingCall {
  NcclCall call;
  std::shared_ptr<Communicator> communicator;
  std::shared_ptr<Recorder> recorder{};  ///< Null without a monitor.
  std::optional<Communicator::Factor> factor{};
  PendingCollective pending{};
  int device = 0;
  std::uint64_t calls_so_far = 0;

  /// False once a later call was made on the communicator, after which the buffers may have
  /// changed.
  [[nodiscard]] bool is_latest() const noexcept { return communicator->calls() == calls_so_far; }
};

}  // namespace sdcwatch::detail
