#pragma once

// Describes a call of `mm` and its like as a GEMM, which has more ways of being checked.

#include <ATen/ExpandUtils.h>

#include "op_arguments.hpp"
#include "op_settings.hpp"

namespace sdcwatch::pytorch {

inline Matrix like_result(const detail::OpCall& call, const at::Tensor& tensor) {
  const Matrix& left = call.slots[detail::GemmForm::kLeft].matrix;
  const auto size = [](std::uint64_t count) { return static_cast<std::int64_t>(count); };
  return matrix_of(tensor, size(left.batches), size(left.rows),
                   size(call.slots[detail::GemmForm::kRight].matrix.columns));
}

inline bool describe_addend(detail::OpCall& call, OpArgument& argument, const at::Tensor& addend,
                            const at::Tensor* out, at::IntArrayRef sizes) {
  using Form = detail::GemmForm;
  if (!at::is_expandable_to(addend.sizes(), sizes)) return false;
  const bool is_read = call.gemm.value_or(Form{}).beta != 0;
  if (out != nullptr && may_be_shared(*out)) return false;
  if (out != nullptr && addend.const_data_ptr() == out->const_data_ptr() &&
      TensorForm(*out).fits(addend)) {
    call.slots[Form::kResult].access = is_read ? Access::kUpdate : Access::kWrite;
    argument.bind(call, addend, Form::kResult);
  } else if (is_read) {
    argument.bind(call, addend, Form::kAddend);
    call.add(like_result(call, addend), Access::kRead);
  } else {
    argument.bind(call, addend, std::nullopt);
  }
  return true;
}

/// False if the call cannot be checked.
inline bool describe_product(detail::OpCall& call, const c10::FunctionSchema& schema,
                             c10::ArrayRef<c10::IValue> values, c10::Device device,
                             std::span<OpArgument> arguments) {
  using Form = detail::GemmForm;
  const std::vector<c10::Argument>& declared = schema.arguments();
  const std::optional<int> beta = schema.argumentIndexWithName("beta");
  const std::size_t first = beta ? 1 : 0;
  for (std::size_t i = 0; i < values.size(); ++i) {
    if (!values[i].isTensor()) {
      if (values[i].isComplexDouble()) return false;
      arguments[i].take_constant(call, values[i]);
    } else if (!is_plain(values[i].toTensor()) || values[i].toTensor().device() != device ||
               values[i].toTensor().dim() > 3 || values[i].toTensor().is_complex()) {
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
  set_precision(form, left.scalar_type(), device);
  // Kernels round the factors to the type that they sum in, or to that of the tensors.
  for (const double factor : {form.alpha, form.beta}) {
    if (left.element_size() == 2 && (detail::bit_cast<std::uint64_t>(factor) << 19) != 0)
      form.accumulation = Accumulation::kUnknown;
  }
  const std::int64_t batches = left.dim() == 3 ? left.size(0) : 1;
  call.add(matrix_of(left, batches, left.size(-2), left.size(-1)), Access::kRead);
  call.add(matrix_of(right, batches, right.size(-2), right.size(-1)), Access::kRead);
  call.add({}, Access::kWrite);
  arguments[first].bind(call, left, Form::kLeft);
  arguments[first + 1].bind(call, right, Form::kRight);

  at::DimVector sizes(left.sizes());
  sizes.back() = right.size(-1);
  const at::Tensor* out = nullptr;
  for (const std::size_t i : {std::size_t{0}, values.size() - 1}) {
    if (declared[i].alias_info() == nullptr) continue;
    out = &values[i].toTensor();
    if (out->sizes() != at::IntArrayRef(sizes)) return false;
    call.slots[Form::kResult].matrix = like_result(call, *out);
    if (i != 0) arguments[i].bind(call, *out, Form::kResult);
  }
  return !beta || describe_addend(call, arguments[0], values[0].toTensor(), out, sizes);
}

}  // namespace sdcwatch::pytorch
