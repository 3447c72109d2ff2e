#pragma once

#include <ATen/Parallel.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

#include "../verify/op_traits.hpp"
#include "../work/op_constants.hpp"
#include "activations.hpp"
#include "node_places.hpp"

namespace sdcwatch::pytorch {

/// Whether a module that runs now is being run again for the backward pass.
inline bool in_second_forward() {
  return c10::GradMode::is_enabled() && torch::autograd::get_current_graph_task_id() != -1;
}

/// Follows the calls of one layer of a model. It has the layer's output recorded, and under
/// activation checkpointing the digests by which `ForwardComparator` compares the two passes.
///
/// The second pass usually stops short of the layer's end, as soon as it has what the backward pass
/// needs. A *point* is the nth call of some op within the layer, or its end. The layer learns the
/// last point that its second pass reaches, and from the next step on both passes record the result
/// there. A layer that is never run again records no digest.
///
/// Its calls need the GIL, apart from the static ones.
class Layer : public std::enable_shared_from_this<Layer> {
 public:
  Layer(std::shared_ptr<TorchMonitor> monitor, std::string name,
        std::optional<ActivationSite> activations)
      : monitor_(std::move(monitor)),
        name_(std::make_shared<const std::string>(std::move(name))),
        turn_(detail::mix(detail::hash_text(*name_))),
        activations_(std::move(activations)) {}

  /// Call it before the module's `forward`, with its arguments.
  void enter(py::handle arguments, py::handle keywords) {
    Invocation& invocation =
        invocations().emplace_back(Invocation{shared_from_this(), in_second_forward()});
    invocation.first_node = at::sequence_number::peek();
    if (invocation.is_second) has_any_recomputed = true;
    // Selective checkpointing is a dispatch mode. It may keep any of the products from the first
    // pass.
    invocation.skips_products =
        invocation.is_second && c10::impl::TorchDispatchModeTLS::stack_len() != 0;
    const std::uint64_t step = monitor_->current_step();
    if (next_point_ && next_point_->step < step)
      point_ = std::exchange(next_point_, std::nullopt).value_or(ComparePoint{}).point;
    if (step > recomputed_at_ + kForgetAfterSteps) point_ = kNowhere;
    ++monitor_->layer_calls;
    if (point_ == kNowhere || !(invocation.is_second || in_training_forward())) return;
    const auto timing = monitor_->timed(CostPart::kVerifying);
    monitor_->guarded([&] {
      if (!has_turn(step, invocation.is_second)) return;
      at::Tensor input = first_activation(arguments);
      if (!input.defined()) input = first_activation(keywords);
      if (!input.defined()) return;
      if (!label_) label_ = monitor_->site(*name_, Kind::kForwardDigest);
      invocation.number = ++monitor_->layer_runs;
      invocation.point = point_;
      ++comparing;
      record(invocation, input, invocation.is_second ? detail::kSecondInput : detail::kFirstInput);
    });
  }

  /// Call it after `forward`. `output` is None if the layer has raised, as it does where the second
  /// pass stops.
  void leave(py::handle output) {
    if (invocations().empty()) return;
    Invocation invocation = std::move(invocations().back());
    invocations().pop_back();
    if (invocation.point != kNowhere) --comparing;
    NodePlaces::add(name_, invocation.first_node);
    if (!output.is_none() && (invocation.is_second || invocation.point == kEnd))
      monitor_->guarded([&] { reach(invocation, kEnd, first_activation(output)); });
    if (invocation.is_second) {
      recomputed_at_ = monitor_->current_step();
      if (!invocation.is_recorded && invocation.last != kNowhere)
        next_point_ = {recomputed_at_, invocation.last};
    }
    if (activations_) activations_->record(output);
  }

  /// Whether some thread is in a pass that is compared.
  static bool is_comparing() noexcept { return comparing.load(std::memory_order_relaxed) != 0; }

  /// Tells the layers that this thread is in of an op, by a hash of its name.
  static void before_op(std::uint64_t op, c10::ArrayRef<c10::IValue> arguments) noexcept {
    if (invocations().empty() || at::in_parallel_region()) return;
    const c10::DeviceType device = invocations().back().layer->monitor_->device().type();
    for (const c10::IValue& argument : arguments)
      op = detail::mix(op, hash_constants(argument, device));
    for (Invocation& invocation : invocations()) {
      invocation.work += static_cast<std::uint32_t>(op);
      ++invocation.ops;
    }
  }

  /// Tells the layers that this thread is in of an op's result. `major` is one of `kMajorOps`.
  static void after_op(const MajorOp& major, const at::Tensor& result) {
    if (!has_any_recomputed.load(std::memory_order_relaxed)) return;
    if (major.category == MajorOp::kConvolution) return;
    const auto op = static_cast<std::size_t>(&major - kMajorOps);
    for (Invocation& invocation : invocations()) {
      invocation.has_garbage = invocation.has_garbage || major.category == MajorOp::kPadded;
      if ((!invocation.is_second && invocation.point == kNowhere) || invocation.has_garbage ||
          (invocation.skips_products && major.is_gemm()))
        continue;
      const auto point = static_cast<std::uint32_t>(op << 16 | ++invocation.counts[op]);
      invocation.layer->monitor_->guarded(
          [&] { invocation.layer->reach(invocation, point, result); });
    }
  }

  /// The name of the innermost layer that this thread is in, or null.
  static const std::string* innermost() noexcept {
    return invocations().empty() ? nullptr : invocations().back().layer->name_.get();
  }

  /// Where this thread is: a layer's name, and in the backward pass also the node's.
  static std::string place() {
    if (const std::string* layer = innermost()) return *layer;
    const auto node = torch::autograd::get_current_node();
    if (!node) return "";
    const std::string layer = NodePlaces::layer_of(*node);
    return layer.empty() ? node->name() : fmt::format("{} ({})", layer, node->name());
  }

 private:
  static constexpr std::uint32_t kNowhere = 0;
  static constexpr std::uint32_t kEnd = ~std::uint32_t{0};
  static constexpr std::uint64_t kForgetAfterSteps = 8;

  /// One call of a layer that is under way.
  struct Invocation {
    std::shared_ptr<Layer> layer;
    bool is_second;
    std::uint64_t first_node = 0;
    std::uint64_t number = 0;
    std::uint32_t point = kNowhere;  ///< Where to record.
    std::uint32_t last = kNowhere;   ///< The last point reached so far.
    std::uint32_t work = 0;          ///< Its ops and their constants so far, for `Label::work`.
    std::uint32_t ops = 0;
    bool is_recorded = false;
    bool skips_products = false;
    bool has_garbage = false;  ///< An op has left rows unwritten, and later ones carry them along.
    /// Calls so far, counted for each op, since selective checkpointing leaves some ops out of the
    /// second pass.
    std::array<std::uint16_t, std::size(kMajorOps)> counts{};
  };

  /// A point, and the step in which it was learnt.
  struct ComparePoint {
    std::uint64_t step = 0;
    std::uint32_t point = kNowhere;
  };

  /// It spares the ops of a job without checkpointing two look-ups of thread-local storage.
  static inline std::atomic<bool> has_any_recomputed = false;
  static inline std::atomic<int> comparing = 0;

  static std::vector<Invocation>& invocations() noexcept {
    static thread_local std::vector<Invocation> open;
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

  /// Notes that a call has got to `point`, and records `result` if that is the place.
  void reach(Invocation& invocation, std::uint32_t point, const at::Tensor& result) {
    if (!is_readable(result)) return;
    invocation.last = point;
    if (point != invocation.point) return;
    invocation.is_recorded = true;
    record(invocation, result, invocation.is_second ? detail::kSecondOutput : detail::kFirstOutput);
  }

  void record(const Invocation& invocation, const at::Tensor& tensor, detail::ForwardPart part) {
    const auto timing = monitor_->timed(CostPart::kVerifying);
    const bool is_input = part == detail::kFirstInput || part == detail::kSecondInput;
    (is_input ? input_bytes_ : output_bytes_) = static_cast<double>(tensor.nbytes());
    Batch batch;
    Request& request = monitor_->add(batch, tensor, label_.value_or(Label{}), Parts::kDigest);
    request.label.work = invocation.work;
    monitor_->budget().note(
        [&](detail::Demand& demand) { demand.hook_ns += hook_ns::kWrite * invocation.ops; });
    monitor_->recorder().tensors().record_forward_digest(request, part, invocation.number,
                                                         invocation.point, tensor.is_cuda(),
                                                         current_stream(tensor.device()));
  }

  std::shared_ptr<TorchMonitor> monitor_;
  std::shared_ptr<const std::string> name_;
  std::uint64_t turn_;
  std::atomic<double> input_bytes_ = 0;
  std::atomic<double> output_bytes_ = 0;
  std::optional<ActivationSite> activations_;
  std::optional<Label> label_;
  std::uint32_t point_ = kNowhere;
  std::optional<ComparePoint> next_point_;
  std::uint64_t recomputed_at_ = 0;
};

/// Whether checkpointing is running a module again outside any layer.
inline bool in_unseen_second_forward() {
  return in_second_forward() && Layer::innermost() == nullptr;
}

}  // namespace sdcwatch::pytorch
