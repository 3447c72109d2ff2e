#pragma once

#include "../tensors/layers.hpp"
#include "census.hpp"

namespace sdcwatch::pytorch {

/// What the hooks on kernels share: the way to the verifier, and the kinds of kernel. None is ever
/// freed, so that a call which is not due takes no lock. Thread-safe.
class VerifyGate {
 public:
  /// A call that the verifier or the meter must see.
  struct Stop {
    std::optional<std::uint64_t> number;  ///< Empty if it may be part of a CUDA graph.
  };

  explicit VerifyGate(const std::shared_ptr<TorchMonitor>& monitor)
      : device(monitor->device()),
        backend(device.is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU),
        scratch_bytes(static_cast<double>(monitor->recorder().shared().config.verify_bytes) * 2 /
                      3),
        sampler_(monitor->verifier().sampler()) {}

  /// Starts verifying for a monitor, or stops if that is null.
  static void open_for(const std::shared_ptr<TorchMonitor>& monitor) {
    Census::start_afresh();
    State& all = *state();
    const std::lock_guard lock(all.mutex);
    all.monitor = monitor;
    open() = monitor ? &all.gates.emplace_back(monitor) : nullptr;
  }

  /// Null while nothing is verified.
  static const VerifyGate* current() noexcept { return open().load(std::memory_order_acquire); }

  /// While torch captures a CUDA graph, each op asks CUDA whether it is part of that. At other
  /// times only those that are due do.
  static void expect_capture(bool is_under_way) {
    if (is_under_way) Census::stop();
    may_be_in_graph() = is_under_way;
  }

  /// Call it in a forked child, which may have inherited the lock in any state.
  static void start_afresh() {
    open() = nullptr;
    state() = new State();
    Census::stop();
  }

  static detail::KernelKind& kind_named(const std::string& name, bool is_gemm = false) {
    State& all = *state();
    const std::lock_guard lock(all.mutex);
    const std::string& key = all.kinds.size() < kMaxKinds ? name : "other kernels";
    return all.kinds.try_emplace(key, key, is_gemm).first->second;
  }

  /// Counts a call. Empty for nearly all, which then need nothing more.
  [[nodiscard]] std::optional<Stop> count(detail::KernelKind& kind) const noexcept {
    if (may_be_in_graph().load(std::memory_order_relaxed)) return Stop{};
    const std::uint64_t number = sampler_->count(kind);
    return sampler_->stops(kind, number) ? std::optional(Stop{number}) : std::nullopt;
  }

  /// Makes a call that has stopped, and checks it if it is due. The caller holds a `ReentryGuard`.
  ///
  /// `first()` is the job's own run, and `describe(OpCall&, turn)` and `complete(OpCall&)` come
  /// before and after it, as those of `AtenCall` do. `measure()` comes before too, and returns a
  /// function that gives the `CallWork` afterwards.
  template <class Describe, class First, class Complete, class Measure>
  void pass(Stop stop, detail::KernelKind& kind, bool fills, detail::Rerun& again,
            Describe&& describe, First&& first, Complete&& complete, Measure&& measure) const {
    const std::shared_ptr<TorchMonitor> watching = monitor();
    if (!watching || watching->verifier().sampler() != sampler_) return first();
    detail::OpVerifier& verifier = watching->verifier();
    const Census::Counted counted(fills);
    const Stream stream = watching->stream();
    const detail::Pick pick = verifier.pick(kind, stream, stop.number);
    std::optional<std::invoke_result_t<Measure>> work;
    if (pick.site || kind.is_metered()) watching->guarded([&] { work.emplace(measure()); });
    verifier.run(
        pick, stream, again,
        [&](detail::OpCall& call) {
          bool is_described = false;
          unless_skipped(*watching, [&] {
            call.place = Layer::place();
            is_described = describe(call, detail::mix(watching->current_step(), pick.number));
          });
          return is_described;
        },
        [&](detail::OpCall* call) {
          counted.time(first);
          bool is_complete = false;
          if (call != nullptr) unless_skipped(*watching, [&] { is_complete = complete(*call); });
          return is_complete;
        });
    if (work) watching->guarded([&] { verifier.measure(pick, *work); });
  }

  const c10::Device device;
  const c10::DispatchKey backend;
  const double scratch_bytes;  ///< The most memory that a check may take.

 private:
  static constexpr std::size_t kMaxKinds = 1 << 13;

  struct State {
    std::mutex mutex;
    std::shared_ptr<TorchMonitor> monitor;
    std::list<VerifyGate> gates;
    std::map<std::string, detail::KernelKind> kinds;
  };

  template <class Work>
  static void unless_skipped(TorchMonitor& watching, Work&& work) noexcept {
    watching.guarded([&] {
      try {
        work();
      } catch (const detail::CheckSkipped&) {
        return;
      }
    });
  }

  static State*& state() {
    static auto* all = new State();
    return all;
  }

  static std::atomic<const VerifyGate*>& open() noexcept {
    static std::atomic<const VerifyGate*> gate = nullptr;
    return gate;
  }

  static std::atomic<bool>& may_be_in_graph() noexcept {
    static std::atomic<bool> value = false;
    return value;
  }

  static std::shared_ptr<TorchMonitor> monitor() {
    const std::lock_guard lock(state()->mutex);
    return state()->monitor;
  }

  std::shared_ptr<detail::OpSampler> sampler_;
};

}  // namespace sdcwatch::pytorch
