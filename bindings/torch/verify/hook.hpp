#pragma once

#include <ATen/Operators.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include "../tensors/layers.hpp"
#include "aten_call.hpp"
#include "op_shapes.hpp"

namespace sdcwatch::pytorch {

/// Hands torch's ops to the verifier, by one dispatcher kernel on each of `kCheckedOps`. The kernel
/// is just above the backend, under autograd and autocast, so it sees what the device really
/// computes, forward and backward. An op that is not due is only counted, with no lock.
/// Thread-safe.
class OperationHook {
 public:
  /// Starts verifying for a monitor, or stops if that is null. The kernels stay, since removing one
  /// is not safe while another thread may be in it.
  static void verify_for(const std::shared_ptr<TorchMonitor>& monitor) {
    if (monitor) install();
    State& all = *state();
    const std::lock_guard lock(all.mutex);
    all.monitor = monitor;
    if (!monitor) return current().store(nullptr);
    const auto memory = static_cast<double>(monitor->recorder().shared().config.verify_bytes);
    const auto backend =
        monitor->device().is_cuda() ? c10::DispatchKey::CUDA : c10::DispatchKey::CPU;
    all.gates.push_back({monitor->verifier().gate(), backend, memory * 2 / 3});
    current() = &all.gates.back();
  }

  /// While torch captures a CUDA graph, each op asks CUDA whether it is part of that. At other
  /// times only those that are due do.
  static void expect_capture(bool is_under_way) noexcept { may_be_in_graph() = is_under_way; }

  /// Call it in a forked child, which may have inherited the lock in any state.
  static void start_afresh() {
    current() = nullptr;
    state() = new State();
  }

 private:
  /// What an op needs unless it is due. None is ever freed, so that using one takes no lock.
  struct Gate {
    std::shared_ptr<detail::OpGate> ops;
    c10::DispatchKey backend;
    double scratch_bytes;
  };

  struct State {
    std::mutex mutex;
    std::shared_ptr<TorchMonitor> monitor;
    std::deque<Gate> gates;
  };

  static State*& state() {
    static auto* all = new State();
    return all;
  }

  static std::atomic<const Gate*>& current() noexcept {
    static std::atomic<const Gate*> gate = nullptr;
    return gate;
  }

  static std::atomic<bool>& may_be_in_graph() noexcept {
    static std::atomic<bool> value = false;
    return value;
  }

  /// How an unboxed kernel tells the boxed one that it has counted the op.
  static std::optional<std::uint64_t>& counted_as() noexcept {
    static thread_local std::optional<std::uint64_t> number;
    return number;
  }

  static std::shared_ptr<TorchMonitor> monitor() {
    const std::lock_guard lock(state()->mutex);
    return state()->monitor;
  }

  /// The keys to redispatch with. The compiler's Python dispatcher must still get to choose a
  /// kernel.
  static c10::DispatchKeySet below(c10::DispatchKeySet keys) noexcept {
    constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER,
                                         c10::DispatchKey::BackendSelect);
    return keys & (kBelow | c10::DispatchKeySet(c10::DispatchKey::PythonDispatcher));
  }

  /// Null for an op that does not count: one on another device, inside another op, or in a CPU
  /// worker thread.
  static const Gate* gate_for(c10::DispatchKeySet keys, bool is_nested) noexcept {
    const Gate* gate = current().load(std::memory_order_acquire);
    if (gate == nullptr || keys.highestPriorityTypeId() != gate->backend || is_nested)
      return nullptr;
    return gate->backend == c10::DispatchKey::CPU && at::in_parallel_region() ? nullptr : gate;
  }

  /// Counts the op, and says whether the verifier must see it.
  static bool count_and_test(const Gate& gate, bool is_gemm) noexcept {
    if (may_be_in_graph().load(std::memory_order_relaxed)) return true;
    const std::uint64_t number = gate.ops->sampler.count(is_gemm);
    if (!gate.ops->stops(is_gemm, number)) return false;
    counted_as() = number;
    return true;
  }

  /// Meters an op that has run, and tells the layers of its result.
  static void finish(std::size_t index, const OpShapes& shapes, const at::Tensor* result,
                     const Gate& gate, detail::OpMeter& meter) {
    shapes.charge(kCheckedOps[index], result, gate.scratch_bytes, meter);
    if (result != nullptr) Layer::after_op(index, *result);
  }

  /// The kernel for any op. It verifies those that are due.
  class Boxed final : public c10::OperatorKernel {
   public:
    explicit Boxed(std::size_t index) noexcept : index_(index) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) const {
      keys = below(keys);
      const Gate* gate = gate_for(keys, detail::ReentryGuard::inside());
      const bool stops =
          gate != nullptr && (counted_as() || count_and_test(*gate, kCheckedOps[index_].is_gemm()));
      const std::optional<std::uint64_t> number = std::exchange(counted_as(), std::nullopt);
      if (gate == nullptr) return op.redispatchBoxed(keys, stack);

      const std::size_t base = stack->size() - op.schema().arguments().size();
      OpShapes shapes;
      for (const c10::IValue& value : c10::ArrayRef(*stack).slice(base)) shapes.add_boxed(value);
      const detail::ReentryGuard reentry;
      const std::shared_ptr<TorchMonitor> watching = stops ? monitor() : nullptr;
      detail::OpMeter* meter = &gate->ops->meter;
      if (watching && watching->verifier().gate() == gate->ops) {
        meter = &watching->verifier().meter_for(verify(*watching, number, op, keys, stack));
      } else {
        op.redispatchBoxed(keys, stack);
      }
      const bool has_tensor = stack->size() > base && (*stack)[base].isTensor();
      finish(index_, shapes, has_tensor ? &(*stack)[base].toTensor() : nullptr, *gate, *meter);
    }

   private:
    detail::Pick verify(TorchMonitor& watching, std::optional<std::uint64_t> number,
                        const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                        torch::jit::Stack* stack) const {
      const std::size_t base = stack->size() - op.schema().arguments().size();
      const auto values = [&] { return c10::ArrayRef(*stack).slice(base); };
      const CheckedOp& checked = kCheckedOps[index_];
      const detail::Pick pick =
          watching.verifier().pick(checked.is_gemm(), watching.stream(), number);
      AtenCall again(op, checked.category, keys, watching.device());
      watching.verifier().run(
          pick, watching.stream(), again,
          [&](detail::OpCall& call) {
            bool described = false;
            watching.guarded([&] {
              call.place = place();
              described =
                  again.describe(call, values(), detail::mix(watching.current_step(), turns_++));
            });
            return described;
          },
          [&](detail::OpCall* call) {
            op.redispatchBoxed(keys, stack);
            bool completed = false;
            if (call != nullptr)
              watching.guarded([&] { completed = again.complete(*call, values()); });
            return completed;
          });
      return pick;
    }

    static std::string place() {
      if (const std::string* layer = Layer::innermost()) return *layer;
      const auto node = torch::autograd::get_current_node();
      return node ? node->name() : "";
    }

    std::size_t index_;
    mutable std::atomic<std::uint64_t> turns_ = 0;
  };

  /// The kernel for a frequent op, whose arguments it boxes only if it is due: boxing takes over
  /// 100 ns.
  template <class Op, class Signature = typename Op::schema>
  struct Unboxed;

  template <class Op, class Result, class... Arguments>
  struct Unboxed<Op, Result(Arguments...)> {
    struct Target {
      std::size_t index;
      c10::OperatorHandle op;
      c10::KernelFunction boxed;
    };
    static inline const Target* target = nullptr;

    static Result call(c10::DispatchKeySet keys, Arguments... arguments) {
      keys = below(keys);
      bool& is_nested = detail::ReentryGuard::inside();
      const Gate* gate = gate_for(keys, is_nested);
      if (gate == nullptr) return Op::redispatch(keys, std::forward<Arguments>(arguments)...);
      if (count_and_test(*gate, kCheckedOps[target->index].is_gemm())) {
        return target->boxed.template call<Result, Arguments...>(
            target->op, keys, std::forward<Arguments>(arguments)...);
      }
      OpShapes shapes;
      (shapes.add(arguments), ...);
      const detail::ReentryGuard reentry(is_nested);
      if constexpr (std::is_void_v<Result>) {
        Op::redispatch(keys, std::forward<Arguments>(arguments)...);
        finish(target->index, shapes, nullptr, *gate, gate->ops->meter);
      } else {
        Result result = Op::redispatch(keys, std::forward<Arguments>(arguments)...);
        if constexpr (std::same_as<std::remove_cvref_t<Result>, at::Tensor>) {
          finish(target->index, shapes, &result, *gate, gate->ops->meter);
        } else {
          finish(target->index, shapes, &std::get<0>(result), *gate, gate->ops->meter);
        }
        return result;
      }
    }

    /// False if `op` is another one.
    static bool install(torch::Library& library, const c10::OperatorHandle& op, std::size_t index) {
      if (op.operator_name() != c10::OperatorName(Op::name, Op::overload_name)) return false;
      target = new Target{index, op,
                          c10::KernelFunction::makeFromBoxedKernel(
                              c10::BoxedKernel::makeFromFunctor(std::make_unique<Boxed>(index)))};
      library.impl(c10::toString(op.operator_name()).c_str(), TORCH_FN(call));
      return true;
    }
  };

  template <class... Ops>
  static bool install_one_of(torch::Library& library, const c10::OperatorHandle& op,
                             std::size_t index) {
    return (Unboxed<Ops>::install(library, op, index) || ...);
  }

  static bool install_unboxed(torch::Library& library, const c10::OperatorHandle& op,
                              std::size_t index) {
    using namespace at::_ops;
    return install_one_of<
        mm, mm_out, bmm, bmm_out, addmm, addmm_out, baddbmm, _scaled_mm, _grouped_mm, convolution,
        convolution_backward, _scaled_dot_product_flash_attention,
        _scaled_dot_product_flash_attention_backward, _scaled_dot_product_efficient_attention,
        _scaled_dot_product_efficient_attention_backward, _scaled_dot_product_cudnn_attention,
        _scaled_dot_product_cudnn_attention_backward, _softmax, _softmax_backward_data,
        native_layer_norm, native_layer_norm_backward, _fused_rms_norm, _fused_rms_norm_backward,
        gelu, gelu_backward, silu, silu_backward, relu, threshold_backward, at::_ops::tanh,
        tanh_backward, addcdiv_, _foreach_add__Scalar, _foreach_add__List,
        _foreach_addcdiv__ScalarList, _fused_adam_, _fused_adamw_>(library, op, index);
  }

  static void install() {
    static torch::Library* library = nullptr;
    if (library != nullptr) return;
    library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect,
                                 __FILE__, __LINE__);
    for (std::size_t index = 0; index < std::size(kCheckedOps); ++index) {
      const CheckedOp& op = kCheckedOps[index];
      for (const char* overload :
           {"", "out", "dtype", "dtype_out", "Scalar", "ScalarList", "List", "tensor_lr"}) {
        const c10::OperatorName name(std::string("aten::") + op.name, overload);
        const auto handle = c10::Dispatcher::singleton().findSchema(name);
        // Other ops' `out` forms are built on the plain ones. Those of products are what Inductor
        // calls.
        const bool is_wanted = op.is_gemm() || name.overload_name != "out";
        if (!handle || !is_wanted ||
            handle->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect) ||
            install_unboxed(*library, *handle, index))
          continue;
        library->impl(c10::toString(name).c_str(),
                      torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Boxed>(index)));
      }
    }
  }
};

}  // namespace sdcwatch::pytorch
