#pragma once

// Records a rank's own gradients, before any framework divides or reduces them.
//
// Where microbatches add up in `.grad` and nothing else touches it, the sum is read once, after the
// last. Where each microbatch's gradient is reduced by itself, as FSDP does by default, no such sum
// exists, and the gradients are read as autograd hands them over.

#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include "../core/python_values.hpp"
#include "../core/torch_monitor.hpp"
#include "activations.hpp"

namespace sdcwatch::pytorch {

/// Follows a parameter's `.grad` through the microbatches of a step, by its address and version.
class Accumulator {
 public:
  /// Call it before autograd adds `gradient` to `sum`, which is `.grad`. `index` counts the earlier
  /// arrivals of the step. True if `sum` will then hold this rank's own gradients, and no others.
  bool follow(std::uint32_t index, const at::Tensor& gradient, const at::Tensor& sum) {
    if (index == 0) {
      was_own_ = std::exchange(is_own_, true);
    } else if (!is_plain(sum)) {
      is_own_ = false;
    } else if (sum.const_data_ptr() == data_) {
      is_own_ = is_own_ && sum._version() == version_;
    } else {
      // Autograd has copied the first gradient, which makes at most one write.
      is_own_ = is_own_ && may_be_copied_ && sum._version() <= 1;
    }
    may_be_copied_ = !sum.defined();
    const at::Tensor& next = sum.defined() ? sum : gradient;
    if (is_subclass(next) || !is_readable(next) || next.is_inference()) return is_own_ = false;
    data_ = next.const_data_ptr();
    version_ = next._version() + (sum.defined() ? 1 : 0);
    return is_own_;
  }

  /// Whether `.grad` held this rank's own gradients to the end of the last step.
  [[nodiscard]] bool was_own() const noexcept { return was_own_; }

 private:
  /// Whether the version of `sum` counts just the writes to it. That of a bucket's view is shared
  /// with the other views, and with `create_graph` each sum is a new tensor.
  static bool is_plain(const at::Tensor& sum) {
    return is_readable(sum) && sum.is_non_overlapping_and_dense() && !sum.is_inference() &&
           sum.storage().nbytes() == sum.nbytes() && !c10::GradMode::is_enabled();
  }

  const void* data_ = nullptr;
  std::int64_t version_ = 0;
  bool may_be_copied_ = false;
  bool is_own_ = true;
  bool was_own_ = true;
};

/// Flushes the scan queue at the end of each backward pass of one model. Thread-safe.
class BackwardPass : public std::enable_shared_from_this<BackwardPass> {
 public:
  explicit BackwardPass(std::shared_ptr<TorchMonitor> into) : monitor(std::move(into)) {}

  /// Asks autograd to call `end` after this pass. DDP asks for its own callback later, so that one,
  /// which overwrites the gradients with their mean, runs after ours.
  void await_end() {
    const std::uint64_t mark = monitor->current_step() + 1;  // A pass that raised calls nothing.
    if (awaited_.exchange(mark) == mark) return;
    torch::autograd::Engine::get_default_engine().queue_callback(
        [self = shared_from_this()] { self->end(); });
  }

  /// Offers a gradient that is scanned only if it turns out to be the pass's last offer.
  /// A NaN anywhere in a pass spreads to its last gradients. So of a pass that does not have its
  /// turn, the last small gradient is still read, and the first rank with a NaN can be named.
  void offer_last(ScanQueue::Item item, c10::Device device) {
    std::optional<Last> other(Last{std::move(item), device});
    {
      const std::lock_guard lock(mutex_);
      last_.swap(other);
    }
    await_end();
  }

  const std::shared_ptr<TorchMonitor> monitor;

 private:
  struct Last {
    ScanQueue::Item item;
    c10::Device device;
  };

  void end() noexcept {
    const auto timing = monitor->timed(CostPart::kGradients);
    awaited_ = 0;
    std::optional<Last> last;
    {
      const std::lock_guard lock(mutex_);
      last_.swap(last);
    }
    monitor->guarded([&] {
      if (last && last->item.memory.state() == HeldMemory::State::kIntact)
        monitor->record_soon(std::move(last->item), last->device);
      monitor->queue().end_pass();
    });
  }

  std::atomic<std::uint64_t> awaited_ = 0;
  std::mutex mutex_;
  std::optional<Last> last_;
};

/// Records the gradient of one parameter, or of FSDP's flat one, which holds many. Thread-safe.
class GradientSite {
 public:
  /// A name and its number of elements. The name of padding is empty.
  using Segment = std::pair<std::string, std::uint64_t>;

  /// A single segment stands for the whole tensor, whatever its size.
  GradientSite(std::shared_ptr<BackwardPass> pass, const std::vector<Segment>& segments,
               Group peers)
      : pass_(std::move(pass)), monitor_(*pass_->monitor) {
    for (const auto& [name, count] : segments) {
      if (!name.empty())
        slices_.push_back({monitor_.site(name, Kind::kGradient, peers), count_, count});
      count_ += count;
    }
    flat_ = segments.size() > 1;
  }

  /// Autograd is about to add `gradient` to `sum`, which is `.grad` and may be undefined.
  void arrive(const at::Tensor& gradient, const at::Tensor& sum) noexcept {
    const auto timing = monitor_.timed(CostPart::kGradients);
    monitor_.guarded([&] {
      const at::Tensor local = elements_of(gradient);
      if (!local.defined()) return;
      const Choice choice = choose(gradient, sum, local);
      if (choice.what == Choice::kNothing) return;
      if (flat_ && choice.what != Choice::kIfLast) {
        // FSDP divides it in another stream, so it cannot wait.
        Batch batch;
        add_to(batch, local, choice.sampling);
        return submit(monitor_, batch);
      }
      const at::Tensor dense = choice.what == Choice::kSum ? sum : without_holes(local);
      ScanQueue::Item item{
          {view_of(dense), Parts::kMoments, slices_[0].label},
          {dense.is_same(local) ? gradient : dense, dense, choice.what == Choice::kSum},
          choice.what == Choice::kSum ? sum_deferral_ : deferral_,
          {},
          choice.due};
      apply(choice.sampling, monitor_.budget().model(), item.request);
      item.scale = monitor_.apply_loss_scale({&item.request, 1});
      if (choice.what == Choice::kIfLast) return pass_->offer_last(std::move(item), dense.device());
      if (dense.is_cuda() || choice.what == Choice::kSum) pass_->await_end();
      monitor_.record_soon(std::move(item), dense.device());
    });
  }

  /// Records sums that a framework keeps by itself, such as Megatron's `main_grad`, at once.
  static void record_all(const std::vector<std::pair<GradientSite*, at::Tensor>>& sums) noexcept {
    if (sums.empty()) return;
    TorchMonitor& monitor = sums[0].first->monitor_;
    const auto timing = monitor.timed(CostPart::kGradients);
    monitor.guarded([&] {
      const detail::Sampling sampling{1, monitor.budget().plan().gradients.stride};
      Batch batch;
      for (const auto& [site, sum] : sums) {
        const at::Tensor local = site->elements_of(sum);
        if (!local.defined()) continue;
        monitor.note_statistics(Kind::kGradient, 1, static_cast<double>(local.nbytes()), 0);
        site->add_to(batch, local, sampling);
      }
      submit(monitor, batch);
    });
  }

 private:
  static constexpr std::size_t kSmallBytes = 1 << 20;

  struct Slice {
    Label label;
    std::uint64_t first;
    std::uint64_t count;
  };

  /// What to read of an arrival.
  struct Choice {
    enum What : std::uint8_t { kNothing, kGradient, kSum, kIfLast };

    What what = kNothing;
    detail::Sampling sampling{};
    ScanQueue::Due due = ScanQueue::Due::kEndOfPass;
  };

  /// The local, dense elements of a gradient. Undefined, with a gap, if they cannot be read.
  at::Tensor elements_of(const at::Tensor& gradient) {
    at::Tensor tensor = gradient;
    if (is_subclass(tensor)) {
      const py::gil_scoped_acquire gil;
      tensor = local_part(tensor);
    }
    if (tensor.is_sparse()) tensor = tensor._values();
    if (is_readable(tensor) && !slices_.empty() && (!flat_ || view_of(tensor).count >= count_)) {
      ++monitor_.gradients;
      return tensor;
    }
    monitor_.note_unwatched("gradients of a kind of tensor that cannot be read are not recorded");
    return {};
  }

  Choice choose(const at::Tensor& gradient, const at::Tensor& sum, const at::Tensor& local) {
    const detail::Sampling planned = monitor_.budget().plan().gradients;
    const bool is_small = !flat_ && local.nbytes() <= kSmallBytes;
    const std::lock_guard lock(mutex_);
    const std::uint32_t index = calls_.count(monitor_.current_step());
    const bool adds_up = accumulator_.follow(index, gradient, sum) && accumulator_.was_own() &&
                         !flat_ && local.device() == monitor_.device() &&
                         *sum_deferral_ != Deferral::kUnsafe;
    // Passes may take turns only if each has a small gradient to read.
    if (index == 0 || !adds_up) {
      monitor_.note_statistics(Kind::kGradient, static_cast<double>(slices_.size()),
                               static_cast<double>(local.nbytes()), is_small ? index : 0);
    }
    if (adds_up) {
      if (index + 1 < calls_.expected()) return {};
      return {index == 0 ? Choice::kGradient : Choice::kSum, {1, planned.stride}};
    }
    const detail::Sampling sampling = calls_.fit(planned);
    if (calls_.is_due(sampling)) return {Choice::kGradient, sampling};
    if (!is_small) return {};
    // The first of a step may become `.grad`, which DDP overwrites right after the pass.
    return {
        Choice::kIfLast, {}, index == 0 ? ScanQueue::Due::kEndOfPass : ScanQueue::Due::kEndOfStep};
  }

  void add_to(Batch& batch, const at::Tensor& local, detail::Sampling sampling) const {
    const at::Tensor dense = without_holes(local);
    for (const Slice& slice : slices_) {
      Request& request = monitor_.add(batch, dense, slice.label, Parts::kMoments);
      if (flat_) request.tensor = request.tensor.shard(slice.first, slice.count);
      apply(sampling, monitor_.budget().model(), request);
    }
  }

  static void submit(TorchMonitor& monitor, Batch& batch) {
    for (std::vector<Request>& requests : batch.requests)
      batch.held.push_back(monitor.apply_loss_scale(requests));
    const std::uint64_t launches =
        detail::ceil_div(batch.requests[1].size(), detail::kTensorsPerLaunch);
    monitor.budget().note([&](detail::Demand& demand) {
      demand.gradients.work.launches += static_cast<double>(launches);
    });
    monitor.submit(batch);
  }

  std::shared_ptr<BackwardPass> pass_;
  TorchMonitor& monitor_;
  std::vector<Slice> slices_;
  std::uint64_t count_ = 0;
  bool flat_ = false;
  const SiteDeferral deferral_ = std::make_shared<std::atomic<Deferral>>();
  const SiteDeferral sum_deferral_ = std::make_shared<std::atomic<Deferral>>();

  std::mutex mutex_;
  CallCounter calls_;
  Accumulator accumulator_;
};

/// The autograd hook that calls a `GradientSite`. It sits on the tensor. One on the parameter's
/// autograd node would have to keep that node alive, whose stream would then break a CUDA graph's
/// capture. Pickles and copies leave it behind.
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
    auto hook =
        std::make_unique<GradientHook>(*torch::autograd::impl::get_autograd_meta(parameter));
    hook->aim_at(site);
    hooks.push_back(std::move(hook));
  }

  /// `owner` is the parameter's, and holds this hook.
  explicit GradientHook(const torch::autograd::AutogradMeta& owner) noexcept : owner_(owner) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& grads) override {
    std::unique_lock lock(mutex_);
    const std::shared_ptr<GradientSite> site = site_.lock();
    lock.unlock();
    if (site && !grads.empty() && grads[0].defined() && is_accumulating() && !evaluating())
      site->arrive(grads[0], owner_.grad_);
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

  const torch::autograd::AutogradMeta& owner_;
  std::mutex mutex_;
  std::weak_ptr<GradientSite> site_;
};

/// The hooked parameters of a model. The hooks fall silent when it goes. Its calls need the GIL.
class Gradients {
 public:
  void add(TensorRef parameter, std::shared_ptr<GradientSite> site) {
    sites_.emplace_back(std::move(parameter), std::move(site));
  }

  void attach() const {
    for (const auto& [parameter, site] : sites_)
      GradientHook::attach(as_tensor(parameter.get()), site);
  }

  /// Attaches the hooks anew, once a step. Call it after each forward pass.
  void refresh() {
    if (!std::exchange(is_fresh_, true)) attach();
  }

  /// Attaches them anew if no forward pass did so in this step.
  void end_step() {
    if (!std::exchange(is_fresh_, false)) attach();
  }

 private:
  bool is_fresh_ = false;
  std::vector<std::pair<TensorRef, std::shared_ptr<GradientSite>>> sites_;
};

}  // namespace sdcwatch::pytorch
