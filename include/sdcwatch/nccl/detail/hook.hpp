#pragma once

// The logic behind the NCCL wrappers: it queues a scan of a collective's input just before it in
// its stream, and a scan of its output just after.
//
// NCCL queues no work until the outermost group ends, and on a non-blocking communicator not until
// it stops returning `ncclInProgress`. So each thread keeps its calls pending, and queues their
// scans at those same moments.
//
// The hook never changes a call or its result. It holds no lock while it calls NCCL, which may call
// back through the shim, or during a launch, which can block. So a watchdog thread can always poll
// and abort.

#include <sdcwatch/detail/process_wide.hpp>
#include <sdcwatch/monitor/detail/record/registry.hpp>
#include <sdcwatch/nccl/detail/overlap.hpp>

namespace sdcwatch::detail {

/// Starts monitors and ends steps for a program that does not do so itself. The preload shim
/// implements it.
struct AutoMonitor {
  virtual ~AutoMonitor() = default;
  /// Called before each use of a communicator whose GPU has never had a monitor.
  virtual void start(const Communicator::Place& place) = 0;
  /// Called for each collective, once its scans are queued in `stream`, but not for sends and
  /// receives.
  virtual void after_collective(int device, cudaStream_t stream) = 0;
  /// Says which of the program's calls to NCCL may go unseen, or is null if none does.
  [[nodiscard]] virtual const char* blind_spot() const = 0;
};

/// The process's one hook, which a program and the preload shim share. Thread-safe.
class NcclHook {
 public:
  static constexpr const char* kSharedName = "nccl";

  static NcclHook& get() { return process_wide<NcclHook>(); }
  virtual ~NcclHook() = default;

  /// Runs `work(hook)`, and turns an exception into a warning, so that none reaches the job.
  template <class Work>
  static void try_run(Work&& work) noexcept {
    try {
      work(get());
    } catch (const std::exception& error) {
      warn(error.what());
    }
  }

  /// Runs `work(hook)` if NCCL has accepted the call that gave `result`, and returns `result`.
  template <class Work>
  static ncclResult_t if_accepted(ncclResult_t result, Work&& work) noexcept {
    if (accepted(result)) try_run(work);
    return result;
  }

  /// Records `call`, and makes it by calling `real`.
  template <class Real>
  static ncclResult_t collective(const NcclCall& call, Real&& real) noexcept {
    try_run([&](NcclHook& hook) { hook.enqueue(call); });
    return launch(real);
  }

  /// Calls `real`, which is a collective or `ncclGroupEnd`. Unless a group is still open, NCCL then
  /// launches all of this thread's pending calls, so their scans are queued around it.
  template <class Real>
  static ncclResult_t launch(Real&& real) noexcept {
    try_run([](NcclHook& hook) { hook.scan_inputs(); });
    const ncclResult_t result = real();
    try_run([&](NcclHook& hook) { hook.launched(result); });
    return result;
  }

  void enter_group() { ++thread().depth; }
  void leave_group() { thread().depth = std::max(thread().depth - 1, 0); }
  void discard_group() {
    leave_group();
    if (thread().depth == 0) thread().queued.clear();
  }

  /// Takes the `state` that polling `comm` gave. Only the thread that made a call scans its output,
  /// because a success that another thread sees may date from before the call.
  void polled(ncclComm_t comm, ncclResult_t state) {
    if (state == ncclInProgress) return;
    if (state == ncclSuccess) {
      communicators.finish_splits();
    } else {
      interrupted(comm);
    }
    if (thread().in_progress.empty()) return;
    const std::shared_ptr<Communicator> communicator = communicators.find(comm);
    std::erase_if(thread().in_progress, [&](const PendingCall& watched) {
      if (watched.communicator != communicator) return false;
      if (state == ncclSuccess && watched.is_latest()) scan_outputs({&watched, 1});
      return true;
    });
  }

  /// Call it before NCCL aborts running collectives. The scans queued behind those would read
  /// unfinished buffers.
  void interrupted(ncclComm_t comm) {
    communicators.cancel_splits(comm);
    if (const auto recorder = communicators.find(comm)->recorder()) recorder->note_abort();
  }

  /// The recorder of the communicator's GPU, or null, and the communicator's group in it.
  std::pair<std::shared_ptr<Recorder>, Group> group_of(ncclComm_t comm) {
    const std::shared_ptr<Communicator> communicator = communicators.find(comm);
    const std::shared_ptr<Recorder> recorder = recorder_at(communicator->place(comm));
    return {recorder, recorder ? communicator->group_in(recorder) : Group()};
  }

  /// Reports traffic on `comm` that cannot be recorded, as a gap. `why` must outlive the monitor.
  void note_unrecorded(ncclComm_t comm, const char* why) {
    if (comm == nullptr) return;
    const std::shared_ptr<Communicator> communicator = communicators.find(comm);
    count_drop({{}, communicator, recorder_at(communicator->place(comm))}, why);
  }

  Communicators communicators;
  std::atomic<AutoMonitor*> auto_monitor = nullptr;

 private:
  static constexpr std::size_t kMaxInGroup = 1 << 16;

  struct ThreadState {
    int depth = 0;                         ///< How many NCCL groups are open.
    std::vector<PendingCall> queued;       ///< Not yet launched.
    std::vector<PendingCall> in_progress;  ///< Non-blocking calls that await a successful poll.
    Overlaps overlaps;
  };

  /// The calling thread's state. A program and the shim each have a copy of this function and its
  /// variables, so it is virtual to make both use the same one. The state is created again if an
  /// exit handler calls NCCL after the thread-local objects were destroyed.
  virtual ThreadState& thread() {
    static thread_local ThreadState* state = nullptr;
    struct Owner {
      ~Owner() { delete std::exchange(state, nullptr); }
    };
    static thread_local const Owner owner;
    if (state == nullptr) state = new ThreadState();
    return *state;
  }

  /// The recorder for a communicator's GPU, which the shim may first start. Null if the calls are
  /// not to be recorded.
  std::shared_ptr<Recorder> recorder_at(const Communicator::Place& place) {
    if (place.size == 0 || registry_.hooked_above) return nullptr;
    std::shared_ptr<Recorder> recorder = registry_.find(place.device);
    AutoMonitor* automatic = auto_monitor;
    if (recorder || automatic == nullptr || registry_.ever_had(place.device)) return recorder;
    automatic->start(place);
    return registry_.find(place.device);
  }

  /// Reports a call that will not be recorded, as a gap.
  static void count_drop(const PendingCall& watched, const char* why) noexcept {
    if (watched.recorder)
      watched.recorder->guarded(
          [&] { watched.recorder->shared().drops.add(DropCause::kNotRecorded, why); });
  }

  /// Adds a call to this thread's pending ones.
  void enqueue(const NcclCall& call) {
    if (call.comm == nullptr) return;
    PendingCall watched{call, communicators.find(call.comm)};
    const Communicator::Place place = watched.communicator->place(call.comm);
    watched.device = place.device;
    watched.recorder = recorder_at(place);
    watched.factor = watched.communicator->factor_of(call.op);  // The group may destroy the op.
    if (const AutoMonitor* automatic = auto_monitor;
        automatic != nullptr && watched.recorder && !watched.communicator->recorder()) {
      if (const char* why = automatic->blind_spot())
        count_drop(watched, why);  // Once for each communicator.
    }
    // To NCCL, stream 0 is the legacy stream, even if this code is built for per-thread streams.
    if (call.stream == nullptr) watched.call.stream = cudaStreamLegacy;

    ThreadState& state = thread();
    std::erase_if(state.in_progress, [&](const PendingCall& earlier) {
      if (earlier.communicator != watched.communicator) return false;
      count_drop(earlier,
                 "a non-blocking call was not polled by its thread, through sdcwatch's wrapper");
      return true;
    });
    if (state.queued.size() < kMaxInGroup) return state.queued.push_back(std::move(watched));
    count_drop(watched, "an NCCL group has over 65,536 calls, or ended without sdcwatch's wrapper");
  }

  /// Numbers the call, and lets the recorder decide whether to scan it.
  static void admit(PendingCall& watched) {
    const NcclCall& call = watched.call;
    const std::uint64_t sequence = watched.communicator->number(call);
    if (!watched.recorder) return;
    watched.recorder->guarded([&] {
      const std::optional<Dtype> dtype = dtype_of(call.type);
      if (!dtype)
        throw ConfigError(fmt::format("NCCL's type {} is unknown", static_cast<int>(call.type)));
      const Reduction reduction = watched.factor       ? Reduction::kPremultipliedSum
                                  : call.op == ncclSum ? Reduction::kSum
                                  : call.op == ncclAvg ? Reduction::kAverage
                                                       : Reduction::kOther;
      const Communicator::Factor factor = watched.factor.value_or(Communicator::Factor{});
      watched.pending = watched.recorder->collectives().admit(
          {call.operation, call.input, call.output, call.count, *dtype,
           watched.communicator->group_in(watched.recorder), call.peer, reduction, factor.value},
          call.stream, LibraryCall{sequence, factor.on_device});
    });
  }

  /// Outside a group, admits the pending calls, withdraws those that cannot be scanned safely, and
  /// queues the scans of the others' inputs.
  void scan_inputs() {
    ThreadState& state = thread();
    if (state.depth != 0) return;
    for (PendingCall& watched : state.queued) admit(watched);
    const auto withdraw = [](PendingCall& watched) {
      if (Recorder* recorder = watched.recorder.get())
        recorder->guarded(
            [&] { recorder->collectives().withdraw(watched.pending, watched.call.stream); });
    };
    state.overlaps.for_each(state.queued, withdraw);
    state.overlaps.for_each_joined(state.queued, withdraw);
    for (PendingCall& watched : state.queued) {
      if (watched.recorder && watched.recorder->collectives().would_hold_up(watched.call.stream))
        withdraw(watched);
    }
    scan(state.queued, Kind::kInput);
  }

  /// Queues the scans of the outputs, or defers them until a poll if NCCL is still in progress.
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
      for (PendingCall& watched : state.queued) {
        watched.calls_so_far = watched.communicator->calls();
        state.in_progress.push_back(std::move(watched));
      }
    }
    state.queued.clear();
  }

  static void scan(std::span<const PendingCall> calls, Kind side) noexcept {
    for (const PendingCall& watched : calls) {
      Recorder* recorder = watched.recorder.get();
      if (recorder != nullptr)
        recorder->guarded(
            [&] { recorder->collectives().scan(watched.pending, side, watched.call.stream); });
    }
  }

  void scan_outputs(std::span<const PendingCall> calls) {
    scan(calls, Kind::kOutput);
    AutoMonitor* automatic = auto_monitor;
    for (const PendingCall& watched : calls) {
      if (automatic != nullptr && !is_point_to_point(watched.call.operation))
        automatic->after_collective(watched.device, watched.call.stream);
    }
  }

  MonitorRegistry& registry_ = process_wide<MonitorRegistry>();
};

}  // namespace sdcwatch::detail
