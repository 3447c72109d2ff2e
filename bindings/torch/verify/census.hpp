#pragma once

// Note [The census]
//
// Kernels that a library launches by itself pass every hook, yet they are part of the job's work.
// Now and then, one step is observed through torch's RecordFunction callbacks, which see every op
// and every autograd function. They need no CUPTI, and so leave a user's profiler alone.
//
// A *segment* is a stretch of one thread that has no hooked kernel in it, and is either inside
// another library's op, or follows an allocation in an autograd function: something is about to
// fill that tensor. Its time is taken to be that of unseen kernels. This misses a kernel that works
// in place, or outside any autograd function, as a fused optimizer does.

#include <ATen/record_function.h>
#include <c10/core/Event.h>

#include "../core/torch_monitor.hpp"
#include "op_traits.hpp"

namespace sdcwatch::pytorch {

/// Takes the census of a process. Thread-safe.
class Census {
 public:
  /// Spans a kernel that a hook counts, with its check. One that `fills` a tensor that it is given
  /// accounts for the allocation before it.
  class Counted {
   public:
    explicit Counted(bool fills) noexcept : is_on_(state().is_on && !thread().is_in_kernel) {
      if (!is_on_) return;
      thread().is_in_kernel = true;
      close_segment(!fills || thread().owner.obstacle == Obstacle::kForeign);
    }
    Counted(const Counted&) = delete;
    Counted& operator=(const Counted&) = delete;
    ~Counted() {
      if (!is_on_) return;
      thread().is_in_kernel = false;
      if (thread().owner.obstacle == Obstacle::kForeign) open_segment();
    }

    /// Makes the job's own call.
    template <class Call>
    void time(Call&& call) const {
      const std::uint64_t start = is_on_ ? detail::steady_ns() : 0;
      call();
      if (is_on_) state().counted_ns += detail::steady_ns() - start;
    }

   private:
    bool is_on_;
  };

  static bool is_under_way() noexcept { return state().is_on; }

  /// The op has a hook from now on.
  static void exempt(const std::string& op) {
    const std::lock_guard lock(state().mutex);
    state().hooked.insert(op);
  }

  /// No event may be recorded while a CUDA graph is being captured.
  static void stop() {
    State& all = state();
    if (all.is_on.exchange(false)) at::removeCallback(all.callback);
  }

  static void start_afresh() {
    stop();
    const std::lock_guard lock(state().mutex);
    state().segments.clear();
    state().steps = 0;
    state().is_unread = false;
  }

  /// Call it just before the monitor ends a step. Returns whether the next one has a census.
  static bool end_step(TorchMonitor& monitor) {
    State& all = state();
    const bool has_ended = all.is_on;
    stop();
    const std::lock_guard lock(all.mutex);
    all.is_unread = all.is_unread || has_ended;
    if (all.is_unread && !monitor.is_capturing_graph()) report(monitor);
    // That of step 5 waits for compilers and for lazy starts, and that of 200 in case they took
    // longer. A CUDA graph may hide the kernels from step 2 on.
    ++all.steps;
    const bool is_due = (all.steps == 1 && monitor.device().is_cuda()) || all.steps == 5 ||
                        all.steps == 200 || all.steps % 4096 == 0;
    if (!is_due || all.is_unread || !monitor.verifier().is_active() || monitor.is_capturing_graph())
      return false;
    all.device = monitor.device();
    all.counted_ns = 0;
    all.segments.clear();
    all.callback = at::addGlobalCallback(
        at::RecordFunctionCallback(enter, leave)
            .needsInputs(true)
            .scopes({at::RecordScope::FUNCTION, at::RecordScope::BACKWARD_FUNCTION}));
    return all.is_on = true;
  }

 private:
  static constexpr std::size_t kMaxSegments = 1 << 15;
  /// On a CPU, this much of a segment is put down to Python.
  static constexpr double kPythonNs = 30'000;

  /// What a thread is in, apart from aten's ops.
  struct Owner {
    std::string name{};
    Obstacle obstacle = Obstacle::kNone;  ///< `kNone` where no segment can open.
    int aten_depth = 0;
  };

  struct Segment {
    Owner owner;
    std::uint64_t host_ns;  ///< When it began, and later how long it took.
    std::optional<c10::Event> begin{};
    std::optional<c10::Event> end{};
    bool has_idled = false;  ///< The GPU may have waited for the host meanwhile.
  };

  struct Thread {
    Owner owner;
    std::optional<Segment> open;
    bool is_in_kernel = false;
  };

  struct Scope final : at::ObserverContext {
    const Thread* thread = nullptr;
    std::optional<Owner> outer;  ///< Empty for an op of aten's.
  };

  struct State {
    std::atomic<bool> is_on = false;
    std::atomic<std::uint64_t> counted_ns = 0;
    std::mutex mutex;
    at::CallbackHandle callback = 0;
    c10::Device device = c10::kCPU;
    std::set<std::string, std::less<>> hooked;
    std::vector<Segment> segments;
    std::uint64_t steps = 0;
    bool is_unread = false;
  };

  static State& state() {
    static auto* all = new State();
    return *all;
  }

  static Thread& thread() noexcept {
    static thread_local Thread own;
    return own;
  }

  static std::unique_ptr<at::ObserverContext> enter(const at::RecordFunction& function) {
    if (detail::ReentryGuard::inside() || function.isAsync()) return nullptr;
    const std::string_view name = function.name();
    Thread& own = thread();
    auto scope = std::make_unique<Scope>();
    scope->thread = &own;
    if (name.starts_with("aten::")) {
      if (own.owner.aten_depth++ == 0 && !own.open && allocates(function)) open_segment();
      return scope;
    }
    // Waiting for peers is no work, and neither is what surrounds it.
    if (contains_any(name, {"c10d", "_dtensor::", "symm_mem::", "deepep", "record_param_comms"})) {
      close_segment(false);
      own.owner.obstacle = Obstacle::kNone;
      return nullptr;
    }
    if (own.owner.obstacle == Obstacle::kForeign) return nullptr;
    close_segment(!name.starts_with("fsdp::"));  // Its ops fill their results with aten's.
    scope->outer = std::exchange(own.owner, {std::string(name), obstacle_of(function)});
    if (own.owner.obstacle == Obstacle::kForeign) open_segment();
    return scope;
  }

  /// No kernel fills a placeholder, which has no elements or no memory.
  static bool allocates(const at::RecordFunction& function) {
    const std::string_view name = function.name();
    if (!name.starts_with("aten::empty") && !name.starts_with("aten::new_empty")) return false;
    const auto inputs = function.inputs();
    const auto* sizes = std::ranges::find_if(inputs, &c10::IValue::isIntList);
    if (sizes != inputs.end() && std::ranges::count(sizes->toIntVector(), 0) != 0) return false;
    return std::ranges::none_of(inputs, [](const c10::IValue& input) {
      return input.isDevice() && input.toDevice().type() != state().device.type();
    });
  }

  static void leave(const at::RecordFunction& /*function*/, at::ObserverContext* context) {
    auto* scope = static_cast<Scope*>(context);
    Thread& own = thread();
    if (scope == nullptr || scope->thread != &own) return;
    if (!scope->outer) return static_cast<void>(--own.owner.aten_depth);
    close_segment(true);
    own.owner = std::move(*scope->outer);
  }

  static Obstacle obstacle_of(const at::RecordFunction& function) {
    const std::string_view name = function.name();
    if (!function.operator_name())
      return contains_any(name, {"::"}) ? Obstacle::kNone : Obstacle::kUnseen;
    const std::lock_guard lock(state().mutex);
    const bool is_torchs =
        contains_any(name, {"profiler::", "fsdp::", "inductor::", "prim", "sdcwatch::"});
    return is_torchs || state().hooked.contains(name) ? Obstacle::kNone : Obstacle::kForeign;
  }

  /// Torch 2.11 has only the older name, which later releases warn of.
  template <class Flag>
  static constexpr Flag with_timing() noexcept {
    if constexpr (requires { Flag::TIMING; }) {
      return Flag::TIMING;
    } else {
      return Flag::BACKEND_DEFAULT;
    }
  }

  static std::optional<c10::Event> event_now() {
    const c10::Device device = state().device;
    if (!device.is_cuda()) return std::nullopt;
    c10::Event event(device.type(), with_timing<c10::EventFlag>());
    event.record(c10::impl::VirtualGuardImpl(device.type()).getStream(device));
    return event;
  }

  static void open_segment() noexcept {
    Thread& own = thread();
    if (!state().is_on || own.owner.obstacle == Obstacle::kNone) return;
    try {
      own.open = Segment{own.owner, detail::steady_ns(), event_now()};
    } catch (const std::exception&) {
      own.open.reset();  // The job will meet the same error.
    }
  }

  static void close_segment(bool counts) noexcept {
    std::optional<Segment> segment = std::exchange(thread().open, std::nullopt);
    if (!segment || !counts || !state().is_on) return;
    try {
      segment->host_ns = detail::steady_ns() - segment->host_ns;
      segment->has_idled = segment->begin && segment->begin->query();
      segment->end = event_now();
      const std::lock_guard lock(state().mutex);
      if (state().segments.size() < kMaxSegments) state().segments.push_back(std::move(*segment));
    } catch (const std::exception&) {
      segment.reset();
    }
  }

  /// Hands the result to the verifier, unless the GPU has not got that far. On a CPU the counted
  /// kernels are timed too, and on a GPU the cost model stands in.
  static void report(TorchMonitor& monitor) {
    State& all = state();
    if (!std::ranges::all_of(all.segments, [](const Segment& each) {
          return !each.begin || !each.end || (each.begin->query() && each.end->query());
        }))
      return;
    detail::UnreachedWork& unreached = monitor.verifier().unreached();
    const double counted =
        all.device.is_cuda() ? unreached.last_step_ns() : static_cast<double>(all.counted_ns);
    std::map<std::string, detail::UnseenKernel> found;
    for (const Segment& segment : std::exchange(all.segments, {})) {
      const auto host = static_cast<double>(segment.host_ns);
      const double time =
          segment.begin && segment.end
              ? 1e6 * segment.begin->elapsedTime(*segment.end) - (segment.has_idled ? host : 0)
              : host - kPythonNs;
      const Owner& owner = segment.owner;
      if (time > 0 && counted > 0)
        found.try_emplace(owner.name, detail::UnseenKernel{owner.name, owner.obstacle, 0})
            .first->second.share += time / counted;
    }
    std::vector<detail::UnseenKernel> kernels;
    kernels.reserve(found.size());
    for (auto& entry : found) kernels.push_back(std::move(entry.second));
    unreached.set_census(std::move(kernels));
    all.is_unread = false;
  }
};

}  // namespace sdcwatch::pytorch
