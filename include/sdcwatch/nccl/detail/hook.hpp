#pragma once

// Puts the scans of a collective just before and just after it in its stream.
//
// NCCL queues nothing until the outermost group ends, and on a non-blocking communicator not until
// it stops saying ncclInProgress. The scans follow suit. Nothing here changes a call or its result.

#include <sdcwatch/detail/process_wide.hpp>
#include <sdcwatch/monitor/detail/registry.hpp>
#include <sdcwatch/nccl/detail/overlap.hpp>

namespace sdcwatch::detail {

/// What a program without a monitor of its own lacks. The preload shim supplies it.
struct Autopilot {
  virtual ~Autopilot() = default;
  /// Called before each use of a communicator whose GPU has never had a monitor.
  virtual void start(const Communicator& communicator) = 0;
  /// Called for each collective, once its scans are in `stream`. Sends and receives do not count.
  virtual void passed(int device, cudaStream_t stream) = 0;
};

struct NcclCall {
  Operation operation;
  const void* input;
  const void* output;
  std::size_t count;
  ncclDataType_t type;
  ncclComm_t comm;
  cudaStream_t stream;
  int peer = 0;
  ncclRedOp_t op = ncclSum;
};

class NcclHook {
 public:
  static constexpr const char* kSharedName = "nccl";

  static NcclHook& get() { return process_wide<NcclHook>(); }
  virtual ~NcclHook() = default;

  /// Runs bookkeeping that can fail only for want of memory. The communicator is then unknown, and
  /// its calls are reported as not recorded.
  template <class Work>
  static void quietly(Work&& work) noexcept {
    try {
      work(get());
    } catch (const std::exception& error) {
      warn(error.what());
    }
  }

  /// Does the bookkeeping for a call that NCCL accepted, and passes its result on.
  template <class Work>
  static ncclResult_t note(ncclResult_t result, Work&& work) noexcept {
    if (accepted(result)) quietly(work);
    return result;
  }

  /// The entry goes first, since NCCL may give the address to a new communicator at once.
  template <class Real>
  static ncclResult_t end(ncclComm_t comm, Real&& real) noexcept {
    quietly([&](NcclHook& hook) { hook.communicators.destroyed(comm); });
    return real();
  }

  template <class Real>
  static ncclResult_t collective(const NcclCall& call, Real&& real) noexcept {
    quietly([&](NcclHook& hook) { hook.admit(call); });
    return launch(real);
  }

  /// Makes a call that launches all that this thread has queued, unless a group is still open.
  template <class Real>
  static ncclResult_t launch(Real&& real) noexcept {
    quietly([](NcclHook& hook) { hook.scan_inputs(); });
    const ncclResult_t result = real();
    quietly([&](NcclHook& hook) { hook.launched(result); });
    return result;
  }

  void enter_group() { ++thread().depth; }
  void leave_group() { thread().depth = std::max(thread().depth - 1, 0); }

  /// Any thread may poll. The lock keeps the others from going on before the scans are queued.
  void polled(ncclComm_t comm, ncclResult_t state) {
    if (state == ncclInProgress) return;
    state == ncclSuccess ? communicators.finish_splits() : communicators.cancel_splits(comm);
    const std::shared_ptr<Communicator> shared = communicators.find(comm);
    Communicator& communicator = *shared;
    const std::lock_guard lock(communicator.mutex);
    if (state == ncclSuccess) scan_outputs(communicator.in_progress);
    communicator.in_progress.clear();
  }

  /// The open monitor of the communicator's GPU, and the communicator's group in it.
  std::pair<std::shared_ptr<Recorder>, Group> group_of(ncclComm_t comm) {
    const std::shared_ptr<Communicator> shared = communicators.find(comm);
    Communicator& communicator = *shared;
    const std::lock_guard lock(communicator.mutex);
    std::shared_ptr<Recorder> recorder = recorder_of(comm, communicator);
    if (recorder) bind(communicator, recorder);
    return {recorder, communicator.group};
  }

  Communicators communicators;
  std::atomic<Autopilot*> autopilot = nullptr;

 private:
  struct ThreadState {
    int depth = 0;
    std::vector<Watched> queued;
    Overlaps overlaps;
  };

  /// Virtual, so that a program and the shim use the same one of their two copies.
  virtual ThreadState& thread() {
    static thread_local ThreadState state;
    return state;
  }

  /// The caller holds the communicator's lock.
  std::shared_ptr<Recorder> recorder_of(ncclComm_t comm, Communicator& communicator) {
    if (communicator.size == 0 &&
        (SDCWATCH_DETAIL_NCCL(ncclCommCuDevice)(comm, &communicator.device) != ncclSuccess ||
         SDCWATCH_DETAIL_NCCL(ncclCommUserRank)(comm, &communicator.member) != ncclSuccess ||
         SDCWATCH_DETAIL_NCCL(ncclCommCount)(comm, &communicator.size) != ncclSuccess)) {
      return nullptr;
    }
    std::shared_ptr<Recorder> recorder = registry_.find(communicator.device);
    if (Autopilot* pilot = autopilot;
        !recorder && pilot != nullptr && !registry_.ever_had(communicator.device)) {
      pilot->start(communicator);
      recorder = registry_.find(communicator.device);
    }
    return recorder;
  }

  static void bind(Communicator& communicator, const std::shared_ptr<Recorder>& recorder) {
    if (communicator.recorder.lock() == recorder) return;
    if (!communicator.id) {
      throw ConfigError(
          "a communicator was not made by sdcwatch's wrappers, so its ranks cannot be matched");
    }
    // Ranks that began to watch at different calls would number them differently. They get
    // different groups instead, and are reported as unchecked.
    communicator.group =
        recorder->add_group({0, mix(*communicator.id, communicator.collectives),
                             static_cast<std::uint32_t>(communicator.size),
                             static_cast<std::uint32_t>(communicator.member), communicator.name});
    communicator.recorder = recorder;
  }

  void admit(const NcclCall& call) {
    if (call.comm == nullptr) return;
    const std::shared_ptr<Communicator> shared = communicators.find(call.comm);
    Communicator& communicator = *shared;
    const std::lock_guard lock(communicator.mutex);
    if (const std::shared_ptr<Recorder> recorder = recorder_of(call.comm, communicator)) {
      recorder->guarded([&] {
        if (!communicator.in_progress.empty()) {
          // The job has gone on, so the buffers may have changed.
          recorder->channel().losses.add(
              LossCause::kNotRecorded,
              "a non-blocking call was not polled through sdcwatch's wrapper",
              communicator.in_progress.size());
          communicator.in_progress.clear();
        }
        bind(communicator, recorder);
        thread().queued.push_back(watch(call, shared, recorder));
      });
    }
    if (call.operation < Operation::kSend) ++communicator.collectives;
  }

  static Watched watch(const NcclCall& call, const std::shared_ptr<Communicator>& shared,
                       const std::shared_ptr<Recorder>& recorder) {
    const Communicator& communicator = *shared;
    const std::optional<Dtype> dtype = dtype_of(call.type);
    if (!dtype)
      throw ConfigError(fmt::format("NCCL's type {} is unknown", static_cast<int>(call.type)));
    Collective collective{call.operation, call.input,         call.output, call.count,
                          *dtype,         communicator.group, call.peer};
    const void* device_factor = nullptr;
    if (const auto found = communicator.factors.find(call.op);
        found != communicator.factors.end()) {
      collective.reduction = Reduction::kPremultipliedSum;
      collective.factor = found->second.value;
      device_factor = found->second.on_device;
    } else if (call.op != ncclSum) {
      collective.reduction = call.op == ncclAvg ? Reduction::kAverage : Reduction::kOther;
    }
    // NCCL means the legacy stream by 0, even if this code is built for per-thread streams.
    cudaStream_t stream = call.stream != nullptr ? call.stream : cudaStreamLegacy;
    return {recorder, shared, recorder->admit(collective, stream, device_factor), stream,
            communicator.device};
  }

  void scan_inputs() {
    ThreadState& state = thread();
    if (state.depth != 0) return;
    state.overlaps.for_each(state.queued, [](Watched& call) {
      call.recorder->guarded([&] { call.recorder->withdraw(call.pending, call.stream); });
    });
    scan(state.queued, Kind::kInput);
  }

  void launched(ncclResult_t result) {
    ThreadState& state = thread();
    if (!accepted(result)) {
      state.queued.clear();  // An error in a group fails all of it.
      return communicators.cancel_splits();
    }
    if (state.depth != 0) return;
    if (result == ncclSuccess) {
      scan_outputs(state.queued);
    } else {
      for (Watched& call : state.queued) {
        const std::shared_ptr<Communicator> communicator = std::move(call.communicator);
        const std::lock_guard lock(communicator->mutex);
        communicator->in_progress.push_back(std::move(call));
      }
    }
    state.queued.clear();
  }

  static void scan(std::span<const Watched> calls, Kind side) noexcept {
    for (const Watched& call : calls) {
      call.recorder->guarded([&] { call.recorder->scan(call.pending, side, call.stream); });
    }
  }

  void scan_outputs(std::span<const Watched> calls) {
    scan(calls, Kind::kOutput);
    Autopilot* pilot = autopilot;
    for (const Watched& call : calls) {
      if (pilot != nullptr && Recorder::boundary(call.pending).call.operation < Operation::kSend) {
        pilot->passed(call.device, call.stream);
      }
    }
  }

  Registry& registry_ = process_wide<Registry>();
};

}  // namespace sdcwatch::detail
