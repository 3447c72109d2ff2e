#pragma once

// Follows the runs of a model's layers, and has the two forward passes of activation checkpointing
// compared.

#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "../verify/op_registry.hpp"
#include "activations.hpp"

namespace sdcwatch::pytorch {

/// Whether a module that runs now is being run again for the backward pass.
inline bool in_second_forward() {
  return c10::GradMode::is_enabled() && torch::autograd::get_current_graph_task_id() != -1;
}

/// Its calls need the GIL, apart from the static ones.
///
/// The second pass usually stops short of the layer's end, as soon as it has what the backward pass
/// needs. So a layer learns the last *point* that it reaches, and from the next step on both passes
/// record the result there. Until a layer is first run again, nothing is recorded.
class Layer : public std::enable_shared_from_this<Layer> {
 public:
  Layer(std::shared_ptr<TorchMonitor> monitor, std::string name,
        std::optional<ActivationSite> activations)
      : monitor_(std::move(monitor)),
        name_(std::move(name)),
        turn_(detail::mix(detail::hash_text(name_))),
        activations_(std::move(activations)) {}

  void enter(py::handle arguments, py::handle keywords) {
    Run& run = runs().emplace_back(Run{shared_from_this(), in_second_forward()});
    if (run.is_second) has_any_run_again = true;
    // Selective checkpointing is a dispatch mode. It may keep any of the products from the first
    // pass.
    run.skips_products = run.is_second && c10::impl::TorchDispatchModeTLS::stack_len() != 0;
    const std::uint64_t step = monitor_->current_step();
    if (learnt_ && learnt_->step < step)
      point_ = std::exchange(learnt_, std::nullopt).value_or(ComparePoint{}).point;
    if (step > run_again_at_ + kPatienceSteps) point_ = kNowhere;
    ++monitor_->layer_calls;
    if (point_ == kNowhere || !(run.is_second || in_training_forward())) return;
    const auto timing = monitor_->timed(CostPart::kVerifying);
    monitor_->guarded([&] {
      if (!has_turn(step, run.is_second)) return;
      at::Tensor input = first_activation(arguments);
      if (!input.defined()) input = first_activation(keywords);
      if (!input.defined() || monitor_->is_capturing_graph()) return;
      if (!label_) label_ = monitor_->site(name_, Kind::kForwardDigest);
      run.number = ++monitor_->layer_runs;
      run.point = point_;
      record(run, input, run.is_second ? detail::kSecondInput : detail::kFirstInput);
    });
  }

  /// `output` is None if the layer has raised, as it does where the second pass stops.
  void leave(py::handle output) {
    if (runs().empty()) return;
    Run run = std::move(runs().back());
    runs().pop_back();
    if (!output.is_none() && (run.is_second || run.point == kEnd))
      monitor_->guarded([&] { reach(run, kEnd, first_activation(output)); });
    if (run.is_second) {
      run_again_at_ = monitor_->current_step();
      if (!run.is_recorded && run.last != kNowhere) learnt_ = {run_again_at_, run.last};
    }
    if (activations_) activations_->record(output);
  }

  /// `op` is a place in `kCheckedOps`.
  static void after_op(std::size_t op, const at::Tensor& result) {
    if (!has_any_run_again.load(std::memory_order_relaxed)) return;
    for (Run& run : runs()) {
      const CheckedOp::Sort sort = kCheckedOps[op].sort;
      if (sort == CheckedOp::kUnverified) return;
      run.has_garbage = run.has_garbage || sort == CheckedOp::kOutOfReach;
      if ((!run.is_second && run.point == kNowhere) || run.has_garbage ||
          (run.skips_products && sort <= CheckedOp::kOpaqueProduct))
        continue;
      const auto point = static_cast<std::uint32_t>(op << 16 | ++run.counts[op]);
      run.layer->monitor_->guarded([&] { run.layer->reach(run, point, result); });
    }
  }

  /// Null if this thread is in none.
  static const std::string* innermost() noexcept {
    return runs().empty() ? nullptr : &runs().back().layer->name_;
  }

 private:
  static constexpr std::uint32_t kNowhere = 0;
  static constexpr std::uint32_t kEnd = ~std::uint32_t{0};
  static constexpr std::uint64_t kPatienceSteps = 8;

  struct Run {
    std::shared_ptr<Layer> layer;
    bool is_second;
    std::uint64_t number = 0;
    std::uint32_t point = kNowhere;
    std::uint32_t last = kNowhere;
    bool is_recorded = false;
    bool skips_products = false;
    bool has_garbage = false;  ///< An op has left rows unwritten, and later ones carry them along.
    /// By op, since selective checkpointing leaves some ops out of the second pass.
    std::array<std::uint16_t, std::size(kCheckedOps)> counts{};
  };

  struct ComparePoint {
    std::uint64_t step = 0;
    std::uint32_t point = kNowhere;
  };

  /// It spares the ops of a job without checkpointing two look-ups of thread-local storage.
  static inline std::atomic<bool> has_any_run_again = false;

  static std::vector<Run>& runs() noexcept {
    static thread_local std::vector<Run> open;
    return open;
  }

  /// Layers take turns where comparing all of them would not fit the budget.
  bool has_turn(std::uint64_t step, bool is_second) const {
    const bool is_due = (step + turn_) % monitor_->budget().plan().forward_digest_turns == 0;
    if (!is_second) return is_due;
    monitor_->budget().note([&](detail::Demand& demand) {
      demand.forward_digests += {4, 4, 2 * (input_bytes_ + output_bytes_)};
      demand.recomputes_left_out += is_due ? 0 : 1;
    });
    return is_due;
  }

  void reach(Run& run, std::uint32_t point, const at::Tensor& result) {
    if (!is_readable(result)) return;
    run.last = point;
    if (point != run.point) return;
    run.is_recorded = true;
    record(run, result, run.is_second ? detail::kSecondOutput : detail::kFirstOutput);
  }

  void record(const Run& run, const at::Tensor& tensor, detail::ForwardPart part) {
    const auto timing = monitor_->timed(CostPart::kVerifying);
    const bool is_input = part == detail::kFirstInput || part == detail::kSecondInput;
    (is_input ? input_bytes_ : output_bytes_) = static_cast<double>(tensor.nbytes());
    Batch batch;
    const Request& request = monitor_->add(batch, tensor, label_.value_or(Label{}), Parts::kDigest);
    monitor_->recorder().tensors().record_forward_digest(
        request, part, run.number, run.point, tensor.is_cuda(), current_stream(tensor.device()));
  }

  std::shared_ptr<TorchMonitor> monitor_;
  std::string name_;
  std::uint64_t turn_;
  std::atomic<double> input_bytes_ = 0;
  std::atomic<double> output_bytes_ = 0;
  std::optional<ActivationSite> activations_;
  std::optional<Label> label_;
  std::uint32_t point_ = kNowhere;
  std::optional<ComparePoint> learnt_;
  std::uint64_t run_again_at_ = 0;
};

/// Whether checkpointing is running a module again outside any layer.
inline bool in_unseen_second_forward() {
  return in_second_forward() && Layer::innermost() == nullptr;
}

}  // namespace sdcwatch::pytorch
