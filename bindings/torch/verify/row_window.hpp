#pragma once

#include "op_traits.hpp"
#include "operands.hpp"

namespace sdcwatch::pytorch {

/// Whether an op treats each row of its first tensor apart. A row is its last dimension.
inline bool works_by_rows(const c10::FunctionSchema& schema, const OpTraits& traits,
                          c10::ArrayRef<c10::IValue> arguments) {
  if ((!traits.is_pointwise && !traits.is(MajorOp::kRowWise)) || traits.is_random ||
      !arguments[0].isTensor())
    return false;
  const at::Tensor& first = arguments[0].toTensor();
  if (!is_plain(first) || first.dim() < 2) return false;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const std::string& name = schema.arguments()[i].name();
    if ((name == "dim" && (arguments[i].toInt() + 1) % first.dim() != 0) ||
        (name == "normalized_shape" && arguments[i].toListRef().size() != 1))
      return false;
  }
  return true;
}

/// Whether a tensor has one row, in order, for each index of the dimensions `leading`.
inline bool has_rows(const at::Tensor& tensor, at::IntArrayRef leading) {
  return tensor.sizes().size() == leading.size() + 1 && tensor.is_contiguous() &&
         !tensor.is_complex() && tensor.sizes().slice(0, leading.size()) == leading;
}

/// Some of the rows of a call that is too large to be run again whole, as the softmax of a large
/// vocabulary is.
class RowWindow {
 public:
  /// Empty if the call fits in `scratch_bytes`, or cannot be cut. `turn` chooses the rows.
  static std::optional<RowWindow> of(const c10::FunctionSchema& schema, const OpTraits& traits,
                                     c10::ArrayRef<c10::IValue> arguments, double scratch_bytes,
                                     std::uint64_t turn = 0) {
    if (!works_by_rows(schema, traits, arguments)) return std::nullopt;
    const at::Tensor& first = arguments[0].toTensor();
    const at::IntArrayRef leading = first.sizes().slice(0, first.dim() - 1);
    const std::int64_t rows = c10::multiply_integers(leading);
    // Two copies of a result in fp32, and room to spare.
    const double row_bytes = 12 * static_cast<double>(first.size(-1));
    const auto most = static_cast<std::int64_t>(scratch_bytes / row_bytes);
    const auto can_be_cut = [&](const c10::IValue& value) {
      if (!value.isTensor() || !value.toTensor().defined()) return true;
      return is_plain(value.toTensor()) &&
             (value.toTensor().dim() <= 1 || has_rows(value.toTensor(), leading));
    };
    if (rows <= most || most < kRowsAligned || !std::ranges::all_of(arguments, can_be_cut))
      return std::nullopt;
    const std::int64_t count = most / kRowsAligned * kRowsAligned;
    const auto windows = static_cast<std::uint64_t>((rows + count - 1) / count);
    const std::int64_t begin = static_cast<std::int64_t>(turn % windows) * count;
    return RowWindow(leading, begin, std::min(count, rows - begin),
                     1 / static_cast<double>(windows));
  }

  /// A view of those rows, with as many dimensions. A tensor without rows is left as it is.
  [[nodiscard]] at::Tensor cut(const at::Tensor& tensor) const {
    if (!tensor.defined() || !has_rows(tensor, leading_)) return tensor;
    at::DimVector sizes(tensor.dim(), 1);
    sizes.back() = tensor.size(-1);
    sizes[sizes.size() - 2] = count_;
    auto view = at::detail::make_tensor<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(tensor.storage()), tensor.key_set(), tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    view.unsafeGetTensorImpl()->set_storage_offset(tensor.storage_offset() +
                                                   begin_ * tensor.size(-1));
    return view;
  }

  /// The mean share of the rows that a window has.
  [[nodiscard]] double portion() const noexcept { return portion_; }

 private:
  /// A kernel's path may depend on where a row starts, so a window keeps the alignment of each.
  static constexpr std::int64_t kRowsAligned = 32;

  RowWindow(at::IntArrayRef leading, std::int64_t begin, std::int64_t count, double portion)
      : leading_(leading), begin_(begin), count_(count), portion_(portion) {}

  at::DimVector leading_;
  std::int64_t begin_;
  std::int64_t count_;
  double portion_;
};

}  // namespace sdcwatch::pytorch
