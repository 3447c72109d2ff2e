#pragma once

// One kernel on each checked op, just above the backend: under autograd and autocast, so that it
// sees what the device really computes, forward and backward.

#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include "layers.hpp"
#include "op_call.hpp"

namespace sdcwatch::pytorch {

class OperationHook {
 public:
  /// The kernels stay, since removing one is not safe while another thread may be in it.
  static void verify_for(const std::shared_ptr<Recording>& recording) {
    if (recording) install();
    const std::lock_guard lock(state()->mutex);
    state()->recording = recording;
  }

  /// In a forked child, which may have inherited the lock in any state.
  static void start_afresh() { state() = new State(); }

 private:
  struct State {
    std::mutex mutex;
    std::shared_ptr<Recording> recording;
  };

  static State*& state() {
    static auto* current = new State();
    return current;
  }

  static std::shared_ptr<Recording> recording() {
    const std::lock_guard lock(state()->mutex);
    return state()->recording;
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
        const bool is_wanted = op.sort <= CheckedOp::kOpaqueProduct || name.overload_name != "out";
        if (!handle || !is_wanted ||
            handle->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect))
          continue;
        library->impl(c10::toString(name).c_str(),
                      torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(index)));
      }
    }
  }

  class Kernel final : public c10::OperatorKernel {
   public:
    explicit Kernel(std::size_t index) noexcept : index_(index) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) const {
      using Key = c10::DispatchKey;
      constexpr c10::DispatchKeySet kBelow(c10::DispatchKeySet::FULL_AFTER, Key::BackendSelect);
      // The compiler's dispatcher must still get to choose the kernel below.
      keys = keys & (kBelow | c10::DispatchKeySet(Key::PythonDispatcher));
      const Key backend = keys.highestPriorityTypeId();
      const bool may_count = (backend == Key::CPU || backend == Key::CUDA) &&
                             !detail::Nesting::inside() && !at::in_parallel_region();
      const std::shared_ptr<Recording> watched = may_count ? recording() : nullptr;
      if (!watched || watched->device().is_cuda() != (backend == Key::CUDA))
        return op.redispatchBoxed(keys, stack);

      const std::size_t base = stack->size() - op.schema().arguments().size();
      const auto values = [&] { return c10::ArrayRef(*stack).slice(base); };
      const CheckedOp::Sort sort = kCheckedOps[index_].sort;
      OpCall again(op, sort, keys, watched->device());
      watched->engine().watch(
          sort <= CheckedOp::kOpaqueProduct, watched->stream(), again,
          [&](detail::Call& call) {
            bool described = false;
            watched->guarded([&] {
              call.place = place();
              described =
                  again.describe(call, values(), detail::mix(watched->current_step(), turns_++));
            });
            return described;
          },
          [&](detail::Call* call) {
            op.redispatchBoxed(keys, stack);
            bool completed = false;
            if (call != nullptr)
              watched->guarded([&] { completed = again.complete(*call, values()); });
            return completed;
          });
      if (!values().empty() && values()[0].isTensor())
        Layer::after_op(index_, values()[0].toTensor());
    }

   private:
    static std::string place() {
      if (const std::string* layer = Layer::innermost()) return *layer;
      const auto node = torch::autograd::get_current_node();
      return node ? node->name() : "";
    }

    std::size_t index_;
    mutable std::atomic<std::uint64_t> turns_ = 0;
  };
};

}  // namespace sdcwatch::pytorch
