#pragma once

#include <ATen/ExpandUtils.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>

#include <sdcwatch/evidence/safetensors.hpp>
#include <sdcwatch/verify/detail/op/op_call.hpp>

#include "op_registry.hpp"
#include "op_settings.hpp"
#include "operands.hpp"

namespace sdcwatch::pytorch {

/// One call of a torch op. It describes the arguments to the verifier, and rebuilds them at other
/// addresses to run the op again.
class AtenCall final : public detail::Rerun {
 public:
  /// `keys` lead to the backend's kernel.
  AtenCall(const c10::OperatorHandle& op, CheckedOp::Category category, c10::DispatchKeySet keys,
           c10::Device device) noexcept
      : op_(op), category_(category), keys_(keys), device_(device) {}

  /// Fills in `call` before the op runs. `turn` chooses the member of an op's lists that is
  /// checked. False if the call cannot be checked.
  bool describe(detail::OpCall& call, c10::ArrayRef<c10::IValue> values, std::uint64_t turn) {
    if (category_ >= CheckedOp::kOutOfReach) return false;
    const c10::FunctionSchema& schema = op_.schema();
    call.name = c10::toString(schema.operator_name());
    call.setting = settings_ = settings_hash(device_);
    thread_keys_ = c10::impl::tls_local_dispatch_key_set();
    thread_keys_.excluded_ = thread_keys_.excluded_ | c10::python_ks;
    thread_keys_.included_ = thread_keys_.included_ - c10::python_ks;
    arguments_.resize(values.size());
    if (category_ == CheckedOp::kProduct) return describe_product(call, values);
    if (category_ == CheckedOp::kList && !choose_member(values, turn)) return false;
    for (std::size_t i = 0; i < values.size(); ++i) {
      const c10::Argument& declared = schema.arguments()[i];
      if (declared.name() == "dropout_p" && values[i].toDouble() != 0) return false;
      const bool is_written = declared.alias_info() != nullptr && declared.alias_info()->isWrite();
      if (!take(call, arguments_[i], values[i],
                declared.is_out() ? Access::kWrite
                : is_written      ? Access::kUpdate
                                  : Access::kRead))
        return false;
    }
    return call.count != 0;
  }

  /// Adds the results that the op has allocated. False if they cannot be compared.
  bool complete(detail::OpCall& call, c10::ArrayRef<c10::IValue> results) {
    for (const Argument& argument : arguments_) {
      // It may have resized its `out`, whose address and strides are then others.
      if (argument.slot && argument.form && call.slots[*argument.slot].access == Access::kWrite) {
        return results.size() == 1 && argument.form->fits(results[0].toTensor()) &&
               results[0].toTensor().const_data_ptr() == call.slots[*argument.slot].matrix.data;
      }
    }
    for (std::size_t i = 0; i < (category_ == CheckedOp::kAttention ? 1 : results.size()); ++i) {
      if (op_.schema().returns()[i].alias_info() != nullptr || !results[i].isTensor()) continue;
      const at::Tensor& tensor = results[i].toTensor();
      if (!tensor.defined() || tensor.numel() == 0) continue;
      if (!is_plain(tensor)) return false;
      const std::size_t slot = call.gemm ? std::size_t{detail::GemmForm::kResult} : call.count;
      if (call.gemm) {
        call.slots[slot].matrix = like_result(call, tensor);
      } else if (const auto matrix = elements_of(tensor)) {
        call.add(*matrix, Access::kWrite);
      } else {
        return false;
      }
      results_.push_back({i, slot, TensorForm(tensor)});
    }
    return std::ranges::any_of(call.operands(), &detail::Operand::is_written);
  }

  /// It runs in the thread's current stream, which is the one that the verifier was told of.
  void run(detail::Addresses& addresses, Stream /*stream*/) override {
    if (settings_hash(device_) != settings_)
      throw detail::CheckSkipped("torch's settings have changed");
    const c10::impl::ForceDispatchKeyGuard as_then(thread_keys_);
    stack_.clear();
    for (const Argument& argument : arguments_) {
      if (!argument.form) {
        stack_.push_back(argument.constant);
        continue;
      }
      at::Tensor tensor = argument.form->at(addresses[argument.slot.value_or(0)]);
      stack_.push_back(argument.is_list ? c10::IValue(c10::List<at::Tensor>({tensor}))
                                        : c10::IValue(std::move(tensor)));
    }
    try {
      op_.redispatchBoxed(keys_, &stack_);
    } catch (const c10::OutOfMemoryError&) {
      throw detail::CheckSkipped("the job leaves no memory for its result");
    } catch (const c10::Error& error) {
      throw Error(error.what_without_backtrace());
    }
    for (const Result& result : results_) {
      const at::Tensor& tensor = stack_[result.index].toTensor();
      if (!result.form.fits(tensor))
        throw detail::CheckSkipped("its result has other strides each time");
      addresses[result.slot] = tensor.mutable_data_ptr();
    }
  }

  [[nodiscard]] std::shared_ptr<Rerun> keep() const override {
    auto copy = std::make_shared<AtenCall>(*this);
    copy->stack_.clear();
    return copy;
  }
  void release() noexcept override { stack_.clear(); }

  [[nodiscard]] std::string arguments() const override {
    std::vector<std::string> parts;
    for (const Argument& argument : arguments_) {
      if (argument.form) {
        parts.push_back(fmt::format(
            R"({{"operand":{},"sizes":[{}],"strides":[{}],"dtype":"{}","list":{}}})",
            argument.slot ? std::to_string(*argument.slot) : "null",
            c10::Join(",", argument.form->sizes), c10::Join(",", argument.form->strides),
            c10::toString(argument.form->options.dtype().toScalarType()), argument.is_list));
      } else {
        parts.push_back(detail::json_string(text_of(argument.constant)));
      }
    }
    return '[' + c10::Join(",", parts) + ']';
  }

 private:
  struct Argument {
    c10::IValue constant{};
    std::optional<TensorForm> form{};
    std::optional<std::size_t> slot{};  ///< Empty for a tensor that is not read.
    bool is_list = false;
  };

  struct Result {
    std::size_t index;
    std::size_t slot;
    TensorForm form;
  };

  static std::string text_of(const c10::IValue& value) {
    if (!value.isTensor()) return c10::str(value);
    return value.toTensor().defined() ? fmt::format("{}", value.toTensor().item<double>()) : "None";
  }

  static Matrix like_result(const detail::OpCall& call, const at::Tensor& tensor) {
    const Matrix& left = call.slots[detail::GemmForm::kLeft].matrix;
    const auto size = [](std::uint64_t count) { return static_cast<std::int64_t>(count); };
    return matrix_of(tensor, size(left.batches), size(left.rows),
                     size(call.slots[detail::GemmForm::kRight].matrix.columns));
  }

  /// Picks the member to check. False for lists of mixed tensors, since one member alone could take
  /// a fused kernel that the whole list did not.
  bool choose_member(c10::ArrayRef<c10::IValue> values, std::uint64_t turn) {
    const auto leading = values[0].toListRef();
    if (leading.empty()) return false;
    members_ = leading.size();
    member_ = turn % members_;
    if (is_listed_twice(leading)) return false;
    const bool is_fused = op_.schema().name().starts_with("aten::_fused");
    for (const c10::IValue& value : values) {
      if (!is_fused && value.isTensor()) return false;  // It may hold a number for each member.
      if (is_fused || !value.isTensorList()) continue;
      const auto list = value.toListRef();
      for (std::size_t i = 0; i < std::min(list.size(), members_); ++i) {
        const at::Tensor& tensor = list[i].toTensor();
        if (!is_plain(tensor) || !tensor.is_floating_point() || !tensor.is_contiguous() ||
            tensor.device() != device_ || tensor.dtype() != leading[0].toTensor().dtype() ||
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
    const auto span_of = [&](std::size_t i) {
      const at::Tensor& tensor = list[i].toTensor();
      const auto begin =
          reinterpret_cast<std::uintptr_t>(is_readable(tensor) ? tensor.const_data_ptr() : nullptr);
      return std::pair(begin, begin + (begin != 0 ? tensor.nbytes() : 0));
    };
    const auto [begin, end] = span_of(member_);
    for (std::size_t i = 0; i < list.size(); ++i) {
      const auto other = span_of(i);
      if (i != member_ && other.first < end && begin < other.second) return true;
    }
    return false;
  }

  /// Makes an argument an operand or a constant. False if it can be neither.
  bool take(detail::OpCall& call, Argument& argument, const c10::IValue& value,
            Access access) const {
    if (value.isList() && !value.toListRef().empty() &&
        (category_ == CheckedOp::kList || value.isTensorList())) {
      if (value.toListRef().size() != members_) return false;
      const c10::IValue& member = value.toListRef()[member_];
      argument.is_list = member.isTensor();
      if (argument.is_list) return take(call, argument, member, access) && argument.form;
      c10::impl::GenericList one(value.toList().elementType());
      one.push_back(member);
      return take_constant(call, argument, one);
    }
    if (!value.isTensor() || !value.toTensor().defined())
      return take_constant(call, argument, value);
    const at::Tensor& tensor = value.toTensor();
    if (!is_plain(tensor)) return false;
    if (tensor.device() != device_ || tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      return tensor.is_cpu() && tensor.dim() == 0 && access == Access::kRead &&
             take_constant(call, argument, snapshot_of(tensor));
    }
    if (access == Access::kUpdate && may_be_shared(tensor)) return false;
    const std::optional<Matrix> matrix = elements_of(tensor);
    if (!matrix || call.count == detail::kMaxOperands) return false;
    bind(call, argument, tensor, call.count);
    call.add(*matrix, access);
    return true;
  }

  /// Keeps an argument that is no operand. A number, such as a learning rate, changes the result
  /// but not the kernel.
  static bool take_constant(detail::OpCall& call, Argument& argument, const c10::IValue& value) {
    argument.constant = value;
    const bool is_number = value.isDouble() || value.isTensor() ||
                           (value.isList() && !value.isIntList() && !value.isBoolList());
    std::uint64_t& hash = is_number ? call.identity : call.setting;
    hash = detail::mix(hash, detail::hash_text(text_of(value)));
    return true;
  }

  static void bind(detail::OpCall& call, Argument& argument, const at::Tensor& tensor,
                   std::size_t slot) {
    call.setting = detail::mix(call.setting, argument.form.emplace(tensor).hash());
    argument.slot = slot;
  }

  bool describe_product(detail::OpCall& call, c10::ArrayRef<c10::IValue> values) {
    using Form = detail::GemmForm;
    const std::vector<c10::Argument>& declared = op_.schema().arguments();
    const std::optional<int> beta = op_.schema().argumentIndexWithName("beta");
    const std::size_t first = beta ? 1 : 0;
    for (std::size_t i = 0; i < values.size(); ++i) {
      if (!values[i].isTensor()) {
        if (values[i].isComplexDouble()) return false;
        take_constant(call, arguments_[i], values[i]);
      } else if (!is_plain(values[i].toTensor()) || values[i].toTensor().device() != device_ ||
                 values[i].toTensor().dim() > 3) {
        return false;
      }
    }
    const at::Tensor& left = values[first].toTensor();
    const at::Tensor& right = values[first + 1].toTensor();
    if (left.dim() < 2 || left.dim() != right.dim() || left.size(-1) != right.size(-2) ||
        left.dtype() != right.dtype() || (left.dim() == 3 && left.size(0) != right.size(0))) {
      return false;
    }
    Form& form = call.gemm.emplace();
    if (beta) {
      form.beta = values[*beta].toScalar().toDouble();
      form.alpha = values[*beta + 1].toScalar().toDouble();
    }
    set_precision(form, left.scalar_type(), device_);
    // Kernels round the factors to the type that they sum in, or to that of the tensors.
    for (const double factor : {form.alpha, form.beta}) {
      if (left.element_size() == 2 && (detail::bit_cast<std::uint64_t>(factor) << 19) != 0)
        form.accumulation = Accumulation::kUnknown;
    }
    const std::int64_t batches = left.dim() == 3 ? left.size(0) : 1;
    call.add(matrix_of(left, batches, left.size(-2), left.size(-1)), Access::kRead);
    call.add(matrix_of(right, batches, right.size(-2), right.size(-1)), Access::kRead);
    call.add({}, Access::kWrite);
    bind(call, arguments_[first], left, Form::kLeft);
    bind(call, arguments_[first + 1], right, Form::kRight);

    at::DimVector sizes(left.sizes());
    sizes.back() = right.size(-1);
    const at::Tensor* out = nullptr;
    for (const std::size_t i : {std::size_t{0}, values.size() - 1}) {
      if (declared[i].alias_info() == nullptr) continue;
      out = &values[i].toTensor();
      if (out->sizes() != at::IntArrayRef(sizes)) return false;
      call.slots[Form::kResult].matrix = like_result(call, *out);
      bind(call, arguments_[i], *out, Form::kResult);
    }
    return !beta || describe_addend(call, values[0].toTensor(), out, sizes);
  }

  bool describe_addend(detail::OpCall& call, const at::Tensor& addend, const at::Tensor* out,
                       at::IntArrayRef sizes) {
    using Form = detail::GemmForm;
    if (!at::is_expandable_to(addend.sizes(), sizes)) return false;
    const bool is_read = call.gemm.value_or(Form{}).beta != 0;
    if (out != nullptr && may_be_shared(*out)) return false;
    if (out != nullptr && addend.const_data_ptr() == out->const_data_ptr() &&
        TensorForm(*out).fits(addend)) {
      call.slots[Form::kResult].access = is_read ? Access::kUpdate : Access::kWrite;
      bind(call, arguments_[0], addend, Form::kResult);
    } else if (is_read) {
      bind(call, arguments_[0], addend, Form::kAddend);
      call.add(like_result(call, addend), Access::kRead);
    } else {
      std::ranges::fill(arguments_[0].form.emplace(addend).strides, 0);
    }
    return true;
  }

  c10::OperatorHandle op_;
  CheckedOp::Category category_;
  c10::DispatchKeySet keys_;
  c10::Device device_;
  c10::impl::LocalDispatchKeySet thread_keys_{c10::impl::PODLocalDispatchKeySet{}};
  std::uint64_t settings_ = 0;
  std::size_t members_ = 1;
  std::size_t member_ = 0;
  std::vector<Argument> arguments_;
  std::vector<Result> results_;
  torch::jit::Stack stack_;  ///< It holds the results of the last run.
};

}  // namespace sdcwatch::pytorch
