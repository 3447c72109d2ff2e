#pragma once

#include <ATen/core/stack.h>

#include <sdcwatch/evidence/safetensors.hpp>

#include "operands.hpp"

namespace sdcwatch::pytorch {

/// One argument of a torch op, kept so that the call can be rebuilt at other addresses. Its tensors
/// become operands of the call, and anything else is a constant.
class OpArgument {
 public:
  /// False if it can be neither.
  bool take(detail::OpCall& call, const c10::IValue& value, Access access, c10::Device device) {
    const auto is_tensor = [](const c10::IValue& each) {
      return each.isTensor() && each.toTensor().defined();
    };
    if (value.isList() && std::ranges::any_of(value.toListRef(), &c10::IValue::isTensor)) {
      list_of_ = value.toList().elementType();
      return std::ranges::all_of(value.toListRef(), [&](const c10::IValue& member) {
        if (is_tensor(member)) return take_tensor(call, member.toTensor(), access, device);
        parts_.push_back({member});
        return true;
      });
    }
    if (is_tensor(value)) return take_tensor(call, value.toTensor(), access, device);
    take_constant(call, value);
    return !value.isObject() && !value.isPyObject() && !value.isCapsule();
  }

  /// A number, such as a learning rate, changes the result but not the kernel.
  void take_constant(detail::OpCall& call, const c10::IValue& value, bool is_scalar = false) {
    parts_.push_back({value});
    const bool is_number = is_scalar || value.isDouble() || value.isTensor() ||
                           (value.isList() && !value.isIntList() && !value.isBoolList());
    std::uint64_t& hash = is_number ? call.identity : call.setting;
    hash = detail::mix(hash, detail::hash_text(text_of(value)));
  }

  /// Makes it the tensor in a slot that the caller has filled. With no slot it is never read.
  void bind(detail::OpCall& call, const at::Tensor& tensor, std::optional<std::size_t> slot) {
    TensorForm form(tensor);
    call.setting = detail::mix(call.setting, form.hash());
    if (!slot) std::ranges::fill(form.strides, 0);
    parts_.push_back({{}, std::move(form), slot});
  }

  /// The slot of an argument that is one tensor.
  [[nodiscard]] std::optional<std::size_t> slot() const {
    return list_of_ || parts_.empty() ? std::nullopt : parts_[0].slot;
  }

  /// Whether that tensor is still as it was. An op may resize its `out`.
  [[nodiscard]] bool is_still(const detail::OpCall& call, const at::Tensor& tensor) const {
    const Part& part = parts_.at(0);
    return part.form && part.slot && part.form->fits(tensor) &&
           tensor.const_data_ptr() == call.slots[*part.slot].matrix.data;
  }

  [[nodiscard]] c10::IValue at(const detail::Addresses& addresses) const {
    const auto value_of = [&](const Part& part) -> c10::IValue {
      if (!part.form) return part.constant;
      return part.form->at(addresses[part.slot.value_or(0)]);
    };
    if (!list_of_) return value_of(parts_.at(0));
    c10::impl::GenericList list(list_of_);
    for (const Part& part : parts_) list.push_back(value_of(part));
    return list;
  }

  /// As docs/formats.md gives it for kept operands.
  [[nodiscard]] std::string as_json() const {
    const bool is_array = list_of_ && (parts_.size() != 1 || !parts_[0].form);
    std::vector<std::string> texts;
    texts.reserve(parts_.size());
    for (const Part& part : parts_) {
      texts.push_back(
          !part.form ? detail::json_string(text_of(part.constant))
                     : fmt::format(
                           R"({{"operand":{},"sizes":[{}],"strides":[{}],"dtype":"{}","list":{}}})",
                           part.slot ? std::to_string(*part.slot) : "null",
                           c10::Join(",", part.form->sizes), c10::Join(",", part.form->strides),
                           c10::toString(part.form->options.dtype().toScalarType()),
                           list_of_ && !is_array));
    }
    return is_array ? '[' + c10::Join(",", texts) + ']' : texts.at(0);
  }

 private:
  struct Part {
    c10::IValue constant{};
    std::optional<TensorForm> form{};
    std::optional<std::size_t> slot{};  ///< Empty for a tensor that is not read.
  };

  static std::string text_of(const c10::IValue& value) {
    if (value.isGenerator() || (value.isTensor() && !value.toTensor().defined())) return "None";
    return c10::str(value.isTensor() ? c10::IValue(value.toTensor().item()) : value);
  }

  bool take_tensor(detail::OpCall& call, const at::Tensor& tensor, Access access,
                   c10::Device device) {
    if (is_readable(tensor) && tensor.numel() == 0 && access == Access::kRead) {
      bind(call, tensor, std::nullopt);
      return true;
    }
    if (!is_plain(tensor)) return false;
    if (tensor.device() != device || tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      if (!tensor.is_cpu() || tensor.dim() != 0 || access != Access::kRead) return false;
      take_constant(call, snapshot_of(tensor));
      return true;
    }
    if (access == Access::kUpdate && may_be_shared(tensor)) return false;
    std::optional<Matrix> matrix = elements_of(tensor);
    if (access == Access::kRead && (!matrix || detail::overlaps_itself(*matrix)))
      matrix = span_of(tensor);
    if (!matrix || call.count == detail::kMaxOperands) return false;
    bind(call, tensor, call.count);
    call.add(*matrix, access);
    return true;
  }

  c10::TypePtr list_of_;  ///< Null unless it is a list with tensors.
  c10::SmallVector<Part, 1> parts_;
};

}  // namespace sdcwatch::pytorch
