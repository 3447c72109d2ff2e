#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/library.h>

#include <sdcwatch/faults/faults.hpp>

#include "gpu.hpp"
#include "tensors.hpp"

namespace sdcwatch::pytorch {

/// Has a defect strike a result, in place and in stream order. It spares what is not a dense tensor
/// of 16 bits or more of floating point.
inline void strike(faults::Defect& defect, const at::Tensor& result) {
  if (!is_readable(result) || !result.is_non_overlapping_and_dense()) return;
  const std::pair<at::ScalarType, faults::FloatType> types[] = {{at::kDouble, faults::kFloat64},
                                                                {at::kFloat, faults::kFloat32},
                                                                {at::kHalf, faults::kFloat16},
                                                                {at::kBFloat16, faults::kBFloat16}};
  for (const auto& [theirs, type] : types) {
    if (theirs != result.scalar_type()) continue;
    const faults::Strike strike =
        defect.next(type, static_cast<std::uint64_t>(result.numel()),
                    static_cast<std::uint64_t>(result.dim() == 0 ? 1 : result.size(-1)));
    if (strike.size() == 0) return;
    void* data = const_cast<void*>(result.const_data_ptr());
    if (result.is_cuda())
      return strike_on_gpu(result.get_device(), strike, data, current_stream(result.device()));
    strike.apply(data);
  }
}

/// Puts a defect into the backend's kernels of some ops, below every hook. It strikes the op's
/// first argument if the op writes that, and else its first result.
class FaultyOps {
 public:
  /// Ops with no kernel of their own are left out. `in_backward` confines it to one of the passes.
  FaultyOps(std::shared_ptr<faults::Defect> defect,
            const std::vector<std::pair<std::string, std::string>>& ops, bool on_gpu,
            std::optional<std::vector<std::int64_t>> shape, std::optional<bool> in_backward)
      : fault_(new Fault{std::move(defect), std::move(shape), in_backward}) {
    using Key = c10::DispatchKey;
    const Key backend = on_gpu ? Key::CUDA : Key::CPU;
    Quiet quiet;
    const c10::WarningUtils::WarningHandlerGuard no_warning_of_overrides(&quiet);
    for (const auto& [name, overload] : ops) {
      const auto op = c10::Dispatcher::singleton().findSchema({name, overload});
      if (!op) continue;
      const auto has_kernel = [&](Key key) { return op->hasKernelForDispatchKey(key); };
      if (!has_kernel(backend) && !has_kernel(Key::CompositeExplicitAutograd) &&
          !has_kernel(Key::CompositeExplicitAutogradNonFunctional))
        continue;
      auto kernel = std::make_unique<Kernel>(op->getComputedKernelForDispatchKey(backend), fault_);
      libraries_
          .emplace_back(torch::Library::IMPL, name.substr(0, name.find(':')), backend, __FILE__,
                        __LINE__)
          .impl(c10::toString(op->operator_name()).c_str(),
                torch::CppFunction::makeFromBoxedFunctor(std::move(kernel)));
    }
  }

  FaultyOps(const FaultyOps&) = delete;
  FaultyOps& operator=(const FaultyOps&) = delete;
  ~FaultyOps() = default;

  [[nodiscard]] std::size_t count() const noexcept { return libraries_.size(); }
  void heal() noexcept { fault_->is_healed = true; }
  /// Any that were made later must be unregistered first, since their kernels call these.
  void unregister() noexcept { libraries_.clear(); }

 private:
  struct Fault {
    std::shared_ptr<faults::Defect> defect;
    std::optional<std::vector<std::int64_t>> shape;
    std::optional<bool> in_backward;
    std::atomic<bool> is_healed = false;
  };

  struct Quiet final : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  };

  class Kernel final : public c10::OperatorKernel {
   public:
    Kernel(c10::SafeKernelFunction sound, std::shared_ptr<const Fault> fault)
        : sound_(std::move(sound)), fault_(std::move(fault)) {}

    void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                    torch::jit::Stack* stack) const {
      const std::vector<c10::Argument>& arguments = op.schema().arguments();
      const std::size_t base = stack->size() - arguments.size();
      const c10::AliasInfo* alias = arguments.empty() ? nullptr : arguments[0].alias_info();
      c10::IValue target = alias != nullptr && alias->isWrite() ? (*stack)[base] : c10::IValue();
      sound_.callBoxed(op, keys, stack);
      // A forward pass that activation checkpointing repeats is no backward pass.
      const bool in_backward =
          torch::autograd::get_current_graph_task_id() != -1 && !c10::GradMode::is_enabled();
      if (fault_->is_healed || fault_->in_backward.value_or(in_backward) != in_backward) return;
      if (target.isNone() && stack->size() > base) target = (*stack)[base];
      for (const c10::IValue& each : target.isList() ? target.toListRef() : c10::ArrayRef(target)) {
        if (!each.isTensor() || !is_readable(each.toTensor())) continue;
        if (!fault_->shape || each.toTensor().sizes() == at::IntArrayRef(*fault_->shape))
          strike(*fault_->defect, each.toTensor());
      }
    }

   private:
    c10::SafeKernelFunction sound_;
    std::shared_ptr<const Fault> fault_;
  };

  std::shared_ptr<Fault> fault_;
  std::list<torch::Library> libraries_;
};

}  // namespace sdcwatch::pytorch
