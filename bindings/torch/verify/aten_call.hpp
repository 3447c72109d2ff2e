#pragma once

#include "job_memory.hpp"
#include "moved_rows.hpp"
#include "products.hpp"
#include "rerun_context.hpp"

namespace sdcwatch::pytorch {

/// One call of an op of torch's dispatcher. It describes the arguments to the verifier, by the op's
/// schema, and rebuilds them at other addresses to run the op again.
class AtenCall final : public detail::Rerun {
 public:
  /// `keys` lead to the backend's kernel.
  AtenCall(const c10::OperatorHandle& op, const OpTraits& traits, c10::DispatchKeySet keys,
           c10::Device device, double scratch_bytes) noexcept
      : op_(op), traits_(traits), keys_(keys), device_(device), scratch_bytes_(scratch_bytes) {}

  /// Fills in `call` before the op runs. `turn` chooses the member of an op's lists, or the window,
  /// that are checked. False if the call cannot be checked.
  bool describe(detail::OpCall& call, c10::ArrayRef<c10::IValue> values, std::uint64_t turn) {
    if (traits_.has_hidden_state) {
      call.obstacle = Obstacle::kHiddenState;
      return false;
    }
    const c10::FunctionSchema& schema = op_.schema();
    call.name = c10::toString(schema.operator_name());
    call.order = order();
    call.has_independent_blocks =
        traits_.is_aten && traits_.order == SumOrder::kFixed &&
        (traits_.major == nullptr || traits_.major->arithmetic == MajorOp::kNegligible);
    call.setting = note_context(call, values).settings();
    arguments_.resize(values.size());
    if (is_transfer(values)) return false;
    if (traits_.is(MajorOp::kProduct))
      return describe_product(call, schema, values, device_, arguments_);
    if (traits_.is_by_members && !choose_member(values, turn)) return false;
    std::vector<c10::IValue> parts = values.vec();
    if (traits_.is_by_members && !keep_member(parts, members_, member_)) return false;
    window_ = CallWindow::of(schema, traits_, parts, scratch_bytes_, detail::mix(turn));
    // A kernel may take another path for a part, but a copy has one right result.
    if (window_ && schema.name() != "aten::copy_") call.order = SumOrder::kUnknown;
    if (!window_) rows_ = MovedRows::of(schema, traits_, values);
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (schema.arguments()[i].type()->kind() == c10::TypeKind::NumberType) {
        arguments_[i].take_constant(call, values[i], true);
        continue;
      }
      // An `out` is copied too, so that what the op leaves unwritten is alike in both runs.
      const bool writes = is_written(schema, schema.arguments()[i]);
      const c10::IValue value = window_ ? window_->cut(parts[i]) : parts[i];
      if (!arguments_[i].take(call, value, writes ? Access::kUpdate : Access::kRead, device_))
        return false;
      if (const auto slot = arguments_[i].slot(); slot && rows_)
        rows_->add(call, *slot, values[i].toTensor());
      if (writes && value.isTensor() && value.toTensor().defined())
        written_.emplace_back(i, value.toTensor());
    }
    return call.count != 0;
  }

  /// Adds the results that the op has allocated. False if they cannot be compared.
  bool complete(detail::OpCall& call, c10::ArrayRef<c10::IValue> results) {
    if (context_) call.identity += context_->after_first_run();
    for (const auto& [i, tensor] : std::exchange(written_, {})) {
      if (!arguments_[i].is_still(call, tensor)) return false;
    }
    std::vector<at::Tensor> tensors = allocated(results, true);
    // Its others have padding, and a generator's state that is written only under dropout.
    if (traits_.is(MajorOp::kOther) && traits_.major->arithmetic == MajorOp::kAttends)
      tensors.resize(1);
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor tensor = window_ ? window_->cut(tensors[i]) : tensors[i];
      if (!tensor.defined() || tensor.device() != device_ || tensor.numel() == 0) continue;
      allocated_bytes_ += static_cast<double>(tensor.numel() * tensor.element_size());
      if (call.gemm) {
        if (!is_plain(tensor)) return false;
        call.slots[detail::GemmForm::kResult].matrix = like_result(call, tensor);
        call.slots[detail::GemmForm::kResult].is_allocated = true;
        results_.push_back({i, {detail::GemmForm::kResult, TensorForm(tensor)}});
      } else if (const auto result = AllocatedResult::add(call, tensor)) {
        results_.emplace_back(i, *result);
        if (rows_) rows_->add(call, result->slot, tensor);
      } else {
        return false;
      }
    }
    bytes_ = call.work().bytes;
    for (std::size_t i = 0; i < call.count && call.order != SumOrder::kFixed; ++i)
      call.slots[i].is_partly_updated = call.slots[i].access == Access::kUpdate;
    if (rows_) call.by_rows = rows_->slots();
    return std::ranges::any_of(call.operands(), &detail::Operand::is_written);
  }

  void run(detail::Addresses& addresses, Stream stream) override {
    if (!context_) return;
    stack_.clear();
    // If cuDNN's workspace does not fit, torch takes another algorithm, and the job then keeps
    // that.
    if (traits_.order == SumOrder::kTuned && device_.is_cuda() &&
        !has_ample_memory(device_, bytes_))
      throw detail::CheckSkipped("the job leaves too little memory for its workspace");
    if (!may_allocate(device_, allocated_bytes_, scratch_bytes_))
      throw detail::CheckSkipped("it needs more memory than verify_bytes gives");
    // Torch caches memory for each stream apart, and each set of SMs has a stream of its own.
    constexpr double kSetsToCome = 20;
    if (stream != current_stream(device_) && allocated_bytes_ != 0 &&
        !has_ample_memory(device_, kSetsToCome * allocated_bytes_))
      throw detail::CheckSkipped("the job leaves too little memory for that");
    try {
      context_->rerun(stream, [&](const std::optional<at::Generator>& generator) {
        for (const OpArgument& argument : arguments_) stack_.push_back(argument.at(addresses));
        if (generator && generator_at_) stack_[*generator_at_] = *generator;
        op_.redispatchBoxed(keys_, &stack_);
      });
    } catch (const c10::OutOfMemoryError&) {
      throw detail::CheckSkipped("the job leaves no memory for its result");
    } catch (const c10::Error& error) {
      throw Error(error.what_without_backtrace());
    } catch (const pybind11::error_already_set& error) {
      const pybind11::gil_scoped_acquire gil;
      pass_on(error);
    }
    const std::vector<at::Tensor> tensors = allocated(stack_, false);
    for (const auto& [i, result] : results_) result.find(tensors.at(i), addresses);
  }

  [[nodiscard]] std::shared_ptr<Rerun> keep() const override {
    auto copy = std::make_shared<AtenCall>(*this);
    copy->stack_.clear();
    return copy;
  }
  void release() noexcept override { stack_.clear(); }

  [[nodiscard]] std::string arguments() const override {
    std::vector<std::string> parts(arguments_.size());
    std::ranges::transform(arguments_, parts.begin(), &OpArgument::as_json);
    return '[' + c10::Join(",", parts) + ']';
  }

 private:
  /// A copy from the host reads even a single number later, in stream order.
  [[nodiscard]] bool is_transfer(c10::ArrayRef<c10::IValue> values) const {
    const auto is_elsewhere = [&](const c10::IValue& value) {
      return value.isTensor() && value.toTensor().defined() && value.toTensor().device() != device_;
    };
    return contains_any(op_.schema().name(), {"copy"}) && std::ranges::any_of(values, is_elsewhere);
  }

  [[nodiscard]] SumOrder order() const {
    if (traits_.is_aten && device_.is_cpu() && at::get_num_threads() == 1) return SumOrder::kFixed;
    const at::Context& torch = at::globalContext();
    const bool is_untuned = traits_.order == SumOrder::kTuned && !torch.benchmarkCuDNN();
    const bool is_tamed = traits_.order == SumOrder::kByData && traits_.is_aten &&
                          torch.deterministicAlgorithms() &&
                          !torch.deterministicAlgorithmsWarnOnly();
    return is_untuned || is_tamed ? SumOrder::kUnknown : traits_.order;
  }

  const RerunContext& note_context(const detail::OpCall& call, c10::ArrayRef<c10::IValue> values) {
    std::optional<at::Generator> generator;
    if (traits_.is_random) generator = RerunContext::default_generator(device_);
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!traits_.is_random && !values[i].isGenerator()) continue;
      if (!contains_any(op_.schema().arguments()[i].type()->str(), {"Generator"})) continue;
      generator_at_ = i;
      if (values[i].isGenerator() && values[i].toGenerator().defined())
        generator = values[i].toGenerator();
    }
    const bool writes_whole = traits_.is_gemm() || traits_.is_pointwise;
    return context_.emplace(call, device_, !writes_whole, generator, generator_at_.has_value());
  }

  /// The tensors among a run's results that are not its arguments, in the same order for each run.
  [[nodiscard]] std::vector<at::Tensor> allocated(c10::ArrayRef<c10::IValue> results,
                                                  bool has_all_members) const {
    std::vector<at::Tensor> tensors;
    for (std::size_t i = 0; i < results.size(); ++i) {
      if (op_.schema().returns()[i].alias_info() != nullptr) continue;
      c10::ArrayRef<c10::IValue> parts =
          results[i].isList() ? results[i].toListRef() : results.slice(i, 1);
      if (has_all_members && traits_.is_by_members) parts = parts.slice(member_, 1);
      for (const c10::IValue& part : parts)
        tensors.push_back(part.isTensor() ? part.toTensor() : at::Tensor());
    }
    return tensors;
  }

  /// Picks the member to check. False for lists of mixed tensors, since one member alone could take
  /// a fused kernel that the whole list did not.
  bool choose_member(c10::ArrayRef<c10::IValue> values, std::uint64_t turn) {
    const auto* list_at = std::ranges::find_if(values, &c10::IValue::isTensorList);
    if (list_at == values.end() || list_at->toListRef().empty()) return false;
    const auto leading = list_at->toListRef();
    members_ = leading.size();
    member_ = turn % members_;
    if (is_listed_twice(leading)) return false;
    const bool is_fused = op_.schema().name().starts_with("aten::_fused");
    for (const c10::IValue& value : values) {
      // It may hold a number for each member.
      if (!is_fused && value.isTensor() && value.toTensor().dim() != 0) return false;
      if (is_fused || !value.isTensorList()) continue;
      const auto list = value.toListRef();
      for (std::size_t i = 0; i < std::min(list.size(), members_); ++i) {
        const at::Tensor& tensor = list[i].toTensor();
        if (!is_plain(tensor) || !tensor.is_floating_point() || !tensor.is_contiguous() ||
            tensor.device() != device_ || tensor.dtype() != list[0].toTensor().dtype() ||
            tensor.sizes() != leading[i].toTensor().sizes()) {
          return false;
        }
      }
    }
    return true;
  }

  /// Whether the member overlaps another, as a tied weight may. The job's call then updates it
  /// twice.
  [[nodiscard]] bool is_listed_twice(c10::ArrayRef<c10::IValue> list) const {
    const auto range_of = [&](std::size_t i) {
      const at::Tensor& tensor = list[i].toTensor();
      const auto begin =
          reinterpret_cast<std::uintptr_t>(is_readable(tensor) ? tensor.const_data_ptr() : nullptr);
      return std::pair(begin, begin + (begin != 0 ? tensor.nbytes() : 0));
    };
    const auto [begin, end] = range_of(member_);
    for (std::size_t i = 0; i < list.size(); ++i) {
      const auto other = range_of(i);
      if (i != member_ && other.first < end && begin < other.second) return true;
    }
    return false;
  }

  c10::OperatorHandle op_;
  OpTraits traits_;
  c10::DispatchKeySet keys_;
  c10::Device device_;
  double scratch_bytes_;
  std::optional<RerunContext> context_;
  std::optional<std::size_t> generator_at_;
  std::optional<CallWindow> window_;
  std::optional<MovedRows> rows_;
  double bytes_ = 0;
  double allocated_bytes_ = 0;
  std::size_t members_ = 1;
  std::size_t member_ = 0;
  std::vector<OpArgument> arguments_;
  std::vector<std::pair<std::size_t, at::Tensor>> written_;  ///< During the job's own run alone.
  std::vector<std::pair<std::size_t, AllocatedResult>>
      results_;              ///< By their place in `allocated`.
  torch::jit::Stack stack_;  ///< It holds the results of the last run.
};

}  // namespace sdcwatch::pytorch
