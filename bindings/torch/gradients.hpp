#pragma once

// Records each gradient as autograd hands it to its parameter. That is before any framework adds,
// divides or reduces it, so it is this rank's own work on one microbatch.

#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "python_values.hpp"
#include "recording.hpp"

namespace sdcwatch::pytorch {

/// The gradient of one parameter, or of FSDP's flat one, which holds many.
class GradientSite {
 public:
  /// A name and its number of elements. The name of padding is empty.
  using Stretch = std::pair<std::string, std::uint64_t>;

  /// One stretch stands for the whole tensor, whatever its size.
  GradientSite(std::shared_ptr<Recording> recording, const std::vector<Stretch>& stretches,
               Group peers)
      : recording_(std::move(recording)) {
    for (const auto& [name, count] : stretches) {
      if (!name.empty())
        slices_.push_back({recording_->site(name, Kind::kGradient, peers), count_, count});
      count_ += count;
    }
    flat_ = stretches.size() > 1;
  }

  void record(const at::Tensor& gradient) const noexcept {
    recording_->guarded([&] {
      at::Tensor tensor = gradient;
      if (is_subclass(tensor)) {
        const py::gil_scoped_acquire gil;
        tensor = local_part(tensor);
      }
      if (tensor.is_sparse()) tensor = tensor._values();
      if (!is_readable(tensor) || (flat_ && view_of(tensor).count < count_)) {
        return recording_->note_unwatched(
            "gradients of a kind of tensor that cannot be read are not recorded");
      }
      Batch batch;
      for (const Slice& slice : slices_) {
        Request& request = recording_->add(batch, tensor, slice.label, Parts::kMoments);
        if (flat_) request.tensor = request.tensor.shard(slice.first, slice.count);
      }
      recording_->apply_loss_scale(batch);
      ++recording_->gradients;
      recording_->submit(batch);
    });
  }

 private:
  struct Slice {
    Label label;
    std::uint64_t first;
    std::uint64_t count;
  };

  std::shared_ptr<Recording> recording_;
  std::vector<Slice> slices_;
  std::uint64_t count_ = 0;
  bool flat_ = false;
};

/// It sits on the tensor. One on the parameter's autograd node would have to keep that node alive,
/// whose stream would then break a CUDA graph's capture. Pickles and copies leave it behind.
class GradientHook final : public torch::autograd::FunctionPreHook {
 public:
  /// Set while `torch.autograd.grad` stands in for a backward pass, as in zero-bubble pipelines.
  static inline std::atomic<bool> grad_accumulates = false;

  /// Registering a Python hook on a tensor removes all others, so this is repeated in every step.
  static void attach(const at::Tensor& parameter, const std::shared_ptr<GradientSite>& site) {
    if (!parameter.defined() || !parameter.requires_grad() || !parameter.is_leaf()) return;
    auto& hooks = torch::autograd::impl::hooks(parameter);
    for (const auto& hook : hooks) {
      if (auto* ours = dynamic_cast<GradientHook*>(hook.get())) return ours->aim_at(site);
    }
    auto hook = std::make_unique<GradientHook>();
    hook->aim_at(site);
    hooks.push_back(std::move(hook));
  }

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<GradientSite> site = site_.lock();
    lock.unlock();
    if (site && !grads.empty() && grads[0].defined() && is_accumulating()) site->record(grads[0]);
    return grads;
  }

  /// Compiled autograd leaves the hook out, which shows as a gap.
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {}

 private:
  void aim_at(const std::shared_ptr<GradientSite>& site) {
    const std::lock_guard lock(mutex_);
    site_ = site;
  }

  /// False under `torch.autograd.grad`, which gradient penalties and per-layer CUDA graphs call.
  static bool is_accumulating() {
    const auto* plan = torch::autograd::get_current_graph_task_exec_info();
    return grad_accumulates || plan == nullptr || std::ranges::none_of(*plan, [](const auto& node) {
             return node.second.captures_ != nullptr;
           });
  }

  std::mutex mutex_;
  std::weak_ptr<GradientSite> site_;
};

/// The hooked parameters of a model. The hooks fall silent when it goes. Its calls need the GIL.
class Gradients {
 public:
  void add(Source parameter, std::shared_ptr<GradientSite> site) {
    sites_.emplace_back(std::move(parameter), std::move(site));
  }

  void attach() const {
    for (const auto& [parameter, site] : sites_)
      GradientHook::attach(as_tensor(parameter.get()), site);
  }

  /// After a step's first forward pass.
  void refresh() {
    if (!std::exchange(is_fresh_, true)) attach();
  }

  /// For a model whose forward passes are not seen.
  void end_step() {
    if (!std::exchange(is_fresh_, false)) attach();
  }

 private:
  bool is_fresh_ = false;
  std::vector<std::pair<Source, std::shared_ptr<GradientSite>>> sites_;
};

}  // namespace sdcwatch::pytorch
