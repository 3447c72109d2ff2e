#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <torch/library.h>

#include "../work/writes.hpp"
#include "process_groups.hpp"
#include "traffic.hpp"
#include "work.hpp"

namespace sdcwatch::pytorch {

/// Records the collectives of every framework, by one dispatcher kernel on each c10d op, just above
/// the backend. The kernel scans the inputs, and wraps the op's Work in a `WatchedWork` that scans
/// the outputs. There is one for the process. Thread-safe.
class CollectiveHook {
 public:
  static CollectiveHook& get() { return *instance(); }

  /// Call it in a forked child, which may have inherited the lock in any state.
  static void start_afresh() { instance() = new CollectiveHook(); }

  /// Registers the kernels. All ranks call it at the same point of the program. They stay, since
  /// removing a kernel is not
  /// safe while another thread may be in it.
  static void install() {
    static torch::Library* library = nullptr;
    if (library != nullptr) return;
    detail::process_wide<detail::MonitorRegistry>().hooked_above = true;
    library = new torch::Library(torch::Library::IMPL, "c10d", c10::DispatchKey::BackendSelect,
                                 __FILE__, __LINE__);
    for (const HookedOp& op : kHookedOps) {
      const auto handle =
          c10::Dispatcher::singleton().findSchema({std::string("c10d::") + op.name, ""});
      if (!handle) continue;
      library->impl(op.name, torch::CppFunction::makeFromBoxedFunctor(
                                 std::make_unique<Kernel>(op, handle->schema())));
    }
  }

  // These three are called without the GIL, which a Python backend takes under the lock.

  void record_into(std::shared_ptr<TorchMonitor> monitor) {
    Calls unfinished;
    const std::lock_guard lock(mutex_);
    monitor_ = std::move(monitor);
    unfinished.swap(in_flight_);
  }

  /// Lets go of calls whose Work the job has dropped.
  void end_step() {
    const std::lock_guard lock(mutex_);
    std::erase_if(in_flight_,
                  [](const auto& call) { return call->finished() || call.use_count() == 1; });
    traffic_ = {};
  }

  Traffic traffic() {
    const std::lock_guard lock(mutex_);
    return traffic_;
  }

  /// Has this thread's collectives ignored. It is for sdcwatch's own, which all members make alike.
  static void pause(bool paused) noexcept { thread().paused = paused; }

  /// Between these two, NCCL launches nothing, and the Work of each call means nothing.
  static void start_coalescing() { ++thread().coalescing; }
  static c10::intrusive_ptr<c10d::Work> end_coalescing(c10::intrusive_ptr<c10d::Work> work,
                                                       bool launched) {
    ThreadState& state = thread();
    if (state.coalescing == 0) return work;
    if (--state.coalescing != 0) return work;
    Calls calls = std::exchange(state.coalesced, {});
    if (work && launched)
      return c10::make_intrusive<WatchedWork>(std::move(work), std::move(calls));
    // Without a Work, nothing says that the stream is ordered after them.
    for (const auto& call : calls) call->abandon();
    return work;
  }

 private:
  static constexpr std::size_t kMaxInFlight = 1024;

  struct ThreadState {
    bool paused = false;
    int coalescing = 0;
    Calls coalesced;
  };

  /// Where an op has its arguments.
  struct ArgumentIndices {
    const HookedOp& op;
    std::size_t count;
    std::size_t group;
    std::optional<int> reduction, is_async, peer, tag;
  };

  /// A call that is about to reach the backend.
  struct Admitted {
    std::shared_ptr<CollectiveCall> call{};
    std::function<void(int)> on_source{};
    bool is_async = true;
  };

  class Kernel final : public c10::OperatorKernel {
   public:
    Kernel(const HookedOp& op, const c10::FunctionSchema& schema)
        : indices_{
              op,
              schema.arguments().size(),
              static_cast<std::size_t>(schema.argumentIndexWithName("process_group").value_or(0)),
              schema.argumentIndexWithName("reduce_op"),
              schema.argumentIndexWithName("async_op"),
              {},
              schema.argumentIndexWithName("tag")} {
      for (const char* name : {"root_rank", "dst", "src"}) {
        if (!indices_.peer) indices_.peer = schema.argumentIndexWithName(name);
      }
    }

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) const {
      Admitted admitted = get().before(indices_, torch::jit::last(*stack, indices_.count));
      constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                           c10::DispatchKey::BackendSelect);
      try {
        const detail::ReentryGuard receiving(Writes::is_receiving());
        op.redispatchBoxed(keys & kBelow, stack);
      } catch (...) {
        if (admitted.call) admitted.call->abandon();
        throw;
      }
      if (admitted.call || admitted.on_source) after(std::move(admitted), stack->back());
    }

   private:
    ArgumentIndices indices_;
  };

  /// It is never destroyed, since other threads may be in a collective during exit.
  static CollectiveHook*& instance() {
    static auto* hook = new CollectiveHook();
    return hook;
  }

  static ThreadState& thread() noexcept {
    static thread_local ThreadState state;
    return state;
  }

  Admitted before(const ArgumentIndices& indices, c10::ArrayRef<c10::IValue> arguments) noexcept {
    if (thread().paused) return {};
    try {
      return admit(indices, arguments);
    } catch (const std::exception& error) {
      const std::lock_guard lock(mutex_);
      if (monitor_) monitor_->guarded([&] { throw Error(error.what()); });
      return {};
    }
  }

  /// Numbers a call, and scans its inputs if a monitor is open and the call is sampled.
  Admitted admit(const ArgumentIndices& indices, c10::ArrayRef<c10::IValue> arguments) {
    const auto argument = [&](int index) -> const c10::IValue& {
      return arguments[static_cast<std::size_t>(index)];
    };
    const auto group = arguments[indices.group].toCustomClass<c10d::ProcessGroup>();
    const int peer = indices.peer ? static_cast<int>(argument(*indices.peer).toInt()) : 0;
    if (group->getSize() < 2 || peer < 0 || peer >= group->getSize()) return {};
    Transfers transfers =
        indices.op.describe({arguments, group->getSize(), group->getRank(), peer});
    if (transfers.empty() || (transfers[0].inputs.empty() && transfers[0].outputs.empty()))
      return {};
    c10::Device device = transfers[0].first_region().device;
    if (device.is_meta()) return {};  // Tracing.
    const Factor factor = indices.reduction
                              ? factor_of(argument(*indices.reduction), transfers[0], device)
                              : Factor{};
    // NCCL takes no notice of tags.
    const std::int64_t tag = indices.tag && device.is_cpu() ? argument(*indices.tag).toInt() : 0;

    Admitted admitted{.is_async = !indices.is_async || argument(*indices.is_async).toBool()};
    std::unique_lock lock(mutex_);
    const auto state = groups_.state_of(*group, device.type());
    if (state->is_fake) return {};
    if (transfers[0].is_barrier) device = c10::kCPU;  // It is the host that waits.
    if (indices.tag && !indices.peer) {
      admitted.on_source = [this, state, tag](int source) {
        const std::lock_guard again(mutex_);
        state->number(Operation::kReceive, source, tag);
      };
      return admitted;
    }
    std::vector<std::uint64_t> sequences;
    for (const Transfer& transfer : transfers) {
      sequences.push_back(state->number(transfer.operation, transfer.peer, tag));
      traffic_.add(state->torch_name, transfer);
    }
    const std::shared_ptr<TorchMonitor> monitor = monitor_;
    if (!monitor) return {};
    const Group declared = state->group_in(monitor);
    lock.unlock();
    if (Writes* writes = Writes::current()) {
      for (const Transfer& transfer : transfers)
        writes->before_collective(transfer, state->torch_name);
    }

    const auto timing = monitor->timed(CostPart::kCollectives);
    ++monitor->collectives;
    monitor->guarded([&] {
      monitor->queue().flush_if([&](const ScanQueue::Item& waiting) {
        return std::ranges::any_of(transfers, [&](const Transfer& transfer) {
          return transfer.writes(waiting.request.tensor);
        });
      });
      monitor->queue().release_memory();
      detail::Recorder& recorder = monitor->recorder();
      const bool on_gpu = monitor->is_gpu(device);
      for (std::size_t i = 0; i < transfers.size(); ++i) {
        Collective call = transfers[i].as_collective(static_cast<std::uint64_t>(group->getSize()));
        call.group = declared;
        call.reduction = factor.reduction;
        call.factor = factor.value;
        PendingCollective& pending = transfers[i].pending;
        pending = recorder.collectives().admit(
            call, current_stream(device),
            detail::LibraryCall{sequences[i], factor.on_gpu, on_gpu, transfers[i].is_barrier});
        if (!transfers[i].fits(detail::CollectiveRecorder::buffers(pending), device) ||
            (on_gpu && !admitted.is_async &&
             recorder.collectives().would_hold_up(current_stream(device))))
          recorder.collectives().withdraw(pending, current_stream(device));
      }
      admitted.call = std::make_shared<CollectiveCall>(monitor, std::move(transfers), device,
                                                       state->side_stream, admitted.is_async);
    });
    if (!admitted.call) return {};
    track(admitted.call);
    admitted.call->scan_inputs();
    return admitted;
  }

  /// A reduction, with its multiplier as a number or in device memory.
  struct Factor {
    Reduction reduction = Reduction::kSum;
    double value = 1;
    const void* on_gpu = nullptr;
  };

  static Factor factor_of(const c10::IValue& argument, const Transfer& transfer,
                          c10::Device device) {
    const auto op = argument.toCustomClass<c10d::ReduceOp>();
    if (op->op_ == c10d::ReduceOp::SUM) return {};
    if (op->op_ == c10d::ReduceOp::AVG) return {Reduction::kAverage};
    if (op->op_ != c10d::ReduceOp::PREMUL_SUM || !op->supplement_) return {Reduction::kOther};
    const auto& given = static_cast<const c10d::NCCLPreMulSumSupplement&>(*op->supplement_);
    const at::Tensor& tensor = given.tensor_factor;
    if (!tensor.defined()) return {Reduction::kPremultipliedSum, given.double_factor};
    const bool usable = device.is_cuda() && tensor.device() == device &&
                        dtype_of(tensor.scalar_type()) == transfer.inputs.at(0).view.dtype;
    return usable ? Factor{Reduction::kPremultipliedSum, 1, tensor.const_data_ptr()}
                  : Factor{Reduction::kOther};
  }

  /// Tracks a call, and leaves it unscanned if it shares memory with an unfinished one, along with
  /// that one. A job may chain calls on one buffer and wait only for the last, since NCCL runs them
  /// in order. Scans in the job's own stream are not in that order.
  void track(const std::shared_ptr<CollectiveCall>& call) {
    Calls chained;
    {
      const std::lock_guard lock(mutex_);
      std::erase_if(in_flight_, [](const auto& earlier) { return earlier->finished(); });
      for (const auto& earlier : in_flight_) {
        if (earlier->feeds(*call)) chained.push_back(earlier);
      }
      if (in_flight_.size() == kMaxInFlight) in_flight_.erase(in_flight_.begin());
      in_flight_.push_back(call);
    }
    std::erase_if(chained, [](const auto& earlier) { return earlier->order_after_scans(); });
    if (!chained.empty()) chained.push_back(call);
    for (const auto& doubtful : chained) doubtful->abandon();
  }

  /// Wraps `result`, the op's Work. NCCL returns none if the current stream ran the call.
  static void after(Admitted admitted, c10::IValue& result) {
    Calls calls;
    if (admitted.call) calls.push_back(admitted.call);
    if (thread().coalescing != 0) {
      if (admitted.call) thread().coalesced.push_back(admitted.call);
      return;
    }
    auto work = result.isNone() ? nullptr : result.toCustomClass<c10d::Work>();
    if (work) {
      result = c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<WatchedWork>(
          std::move(work), std::move(calls), std::move(admitted.on_source)));
    } else if (admitted.call) {
      admitted.is_async ? admitted.call->abandon() : admitted.call->finish();
    }
  }

  std::mutex mutex_;
  ProcessGroups groups_;
  Traffic traffic_;
  std::shared_ptr<TorchMonitor> monitor_;
  Calls in_flight_;
};

}  // namespace sdcwatch::pytorch
