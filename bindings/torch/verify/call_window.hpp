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

/// Cuts each list down to one member. False if any has other than so many `members`, or none.
inline bool keep_member(std::span<c10::IValue> arguments, std::size_t members, std::size_t member) {
  for (c10::IValue& value : arguments) {
    if (!value.isList() || value.toListRef().empty()) continue;
    if (value.toListRef().size() != members) return false;
    c10::impl::GenericList one(value.toList().elementType());
    one.push_back(value.toListRef()[member]);
    value = one;
  }
  return true;
}

/// A part of a call that is too large to be run again whole, as the softmax of a large vocabulary
/// is, or the update of all experts' weights. It is a run of rows, or of elements in the order of
/// memory.
class CallWindow {
 public:
  /// Empty if the call fits in `scratch_bytes`, or cannot be cut. `turn` chooses the part. Lists
  /// have been cut down to one member.
  static std::optional<CallWindow> of(const c10::FunctionSchema& schema, const OpTraits& traits,
                                      c10::ArrayRef<c10::IValue> arguments, double scratch_bytes,
                                      std::uint64_t turn) {
    if (!traits.is_pointwise && !traits.is(MajorOp::kRowWise)) return std::nullopt;
    if (const auto index = schema.argumentIndexWithName("memory_format")) {
      const c10::IValue& format = arguments[*index];
      if (!format.isNone() && format.toMemoryFormat() != at::MemoryFormat::Preserve)
        return std::nullopt;
    }
    const std::vector<at::Tensor> tensors = tensors_in(arguments);
    if (tensors.empty() || traits.is_random || !std::ranges::all_of(tensors, is_plain))
      return std::nullopt;
    const at::Tensor& first = tensors[0];
    CallWindow window(first);
    const auto fits_in = [&](std::int64_t most_dimensions) {
      return std::ranges::all_of(tensors, [&](const at::Tensor& each) {
        return each.dim() <= most_dimensions || window.takes(each);
      });
    };
    if (!traits.is_pointwise || !first.is_non_overlapping_and_dense() || !fits_in(0)) {
      window.is_flat_ = false;
      if (!works_by_rows(schema, traits, arguments) || !fits_in(1)) return std::nullopt;
    }
    return window.choose(tensors, scratch_bytes, turn) ? std::optional(window) : std::nullopt;
  }

  /// A view of that part. A tensor that is the same for all parts is left as it is.
  [[nodiscard]] at::Tensor cut(const at::Tensor& tensor) const {
    if (!tensor.defined() || !takes(tensor)) return tensor;
    at::DimVector sizes(is_flat_ ? 1 : tensor.dim(), 1);
    sizes[is_flat_ ? 0 : sizes.size() - 2] = count_;
    if (!is_flat_) sizes.back() = tensor.size(-1);
    auto view = at::detail::make_tensor<c10::TensorImpl>(
        c10::TensorImpl::VIEW, c10::Storage(tensor.storage()), tensor.key_set(), tensor.dtype());
    view.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
    view.unsafeGetTensorImpl()->set_storage_offset(tensor.storage_offset() +
                                                   begin_ * unit_of(tensor));
    return view;
  }

  [[nodiscard]] c10::IValue cut(const c10::IValue& value) const {
    if (value.isTensor()) return cut(value.toTensor());
    if (!value.isTensorList() || value.toListRef().empty()) return value;
    return c10::List<at::Tensor>({cut(value.toListRef()[0].toTensor())});
  }

  /// The share of the call that a window has.
  [[nodiscard]] double portion() const noexcept { return portion_; }

 private:
  explicit CallWindow(const at::Tensor& first) : first_(first) {}

  static std::vector<at::Tensor> tensors_in(c10::ArrayRef<c10::IValue> arguments) {
    std::vector<at::Tensor> tensors;
    for (const c10::IValue& value : arguments) {
      for (const c10::IValue& each :
           value.isTensorList() ? value.toListRef() : c10::ArrayRef(value)) {
        if (each.isTensor() && each.toTensor().defined()) tensors.push_back(each.toTensor());
      }
    }
    return tensors;
  }

  [[nodiscard]] bool takes(const at::Tensor& tensor) const {
    const at::IntArrayRef sizes = first_.sizes;
    if (!is_flat_) return has_rows(tensor, sizes.slice(0, sizes.size() - 1));
    return tensor.sizes() == sizes && tensor.strides() == at::IntArrayRef(first_.strides);
  }

  [[nodiscard]] std::int64_t unit_of(const at::Tensor& tensor) const {
    return is_flat_ ? 1 : tensor.size(-1);
  }

  bool choose(const std::vector<at::Tensor>& tensors, double scratch_bytes, std::uint64_t turn) {
    // A check holds two copies of what is updated, or else results of about the same size.
    double unit_bytes = 0;
    for (const at::Tensor& each : tensors)
      unit_bytes +=
          takes(each) ? 2.1 * static_cast<double>(unit_of(each) * each.element_size()) : 0;
    // A kernel's path may depend on where a row or a block starts, so a window keeps each aligned.
    const std::int64_t aligned = is_flat_ ? 4096 : 16;
    const std::int64_t units = tensors[0].numel() / unit_of(tensors[0]);
    const auto most =
        static_cast<std::int64_t>(scratch_bytes / std::max(unit_bytes, 1.0)) / aligned * aligned;
    if (most == 0 || static_cast<double>(units) * unit_bytes <= scratch_bytes) return false;
    const auto windows = static_cast<std::uint64_t>((units + most - 1) / most);
    begin_ = static_cast<std::int64_t>(turn % windows) * most;
    count_ = std::min(most, units - begin_);
    portion_ = 1 / static_cast<double>(windows);
    return true;
  }

  TensorForm first_;
  bool is_flat_ = true;
  std::int64_t begin_ = 0;
  std::int64_t count_ = 0;
  double portion_ = 1;
};

}  // namespace sdcwatch::pytorch
