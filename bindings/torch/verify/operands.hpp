#pragma once

// From torch's tensors to the matrices of verification, and back.

#include <ATen/EmptyTensor.h>
#include <ATen/ops/from_blob.h>

#include <sdcwatch/verify/detail/op/op_call.hpp>

#include "../core/tensors.hpp"

namespace sdcwatch::pytorch {

/// Whether a tensor's memory holds its values as they are, with no pending negation or the like.
inline bool is_plain(const at::Tensor& tensor) {
  return is_readable(tensor) && tensor.numel() != 0 && !tensor.is_conj() && !tensor.is_neg() &&
         !tensor._is_zerotensor();
}

/// Whether other processes may write it, as in Hogwild or in symmetric memory. Torch's own
/// allocator for the CPU needs no context.
inline bool may_be_shared(const at::Tensor& tensor) {
  const c10::DataPtr& memory = tensor.storage().data_ptr();
  return tensor.is_cpu() ? memory.get() != memory.get_context()
                         : tensor.storage().allocator() == nullptr;
}

/// A copy of a number in host memory, which a scheduler may change before the reruns.
inline at::Tensor snapshot_of(const at::Tensor& number) {
  if (number.unsafeGetTensorImpl()->is_wrapped_number()) return number;
  at::Tensor copy = at::detail::empty_cpu({}, number.scalar_type());
  std::memcpy(copy.mutable_data_ptr(), number.const_data_ptr(), number.nbytes());
  return copy;
}

/// All that a tensor is, apart from its address.
struct TensorForm {
  at::DimVector sizes;
  at::DimVector strides;
  at::TensorOptions options;

  explicit TensorForm(const at::Tensor& tensor)
      : sizes(tensor.sizes()), strides(tensor.strides()), options(tensor.options()) {}

  [[nodiscard]] bool fits(const at::Tensor& tensor) const {
    return tensor.defined() && tensor.sizes() == at::IntArrayRef(sizes) &&
           tensor.strides() == at::IntArrayRef(strides) && tensor.dtype() == options.dtype();
  }

  [[nodiscard]] std::uint64_t hash() const {
    std::uint64_t hash = detail::mix(0, options.dtype().toScalarType());
    for (std::size_t d = 0; d < sizes.size(); ++d) hash = detail::mix(hash, sizes[d], strides[d]);
    return hash;
  }

  [[nodiscard]] at::Tensor at(void* address) const {
    return at::for_blob(address, sizes)
        .strides(strides)
        .options(options)
        .target_device(options.device())
        .make_tensor();
  }
};

/// A tensor's last three dimensions as a matrix, broadcast to the given sizes.
inline Matrix matrix_of(const at::Tensor& tensor, std::int64_t batches, std::int64_t rows,
                        std::int64_t columns) {
  const auto stride = [&](std::int64_t from_end) {
    const std::int64_t d = tensor.dim() - from_end;
    return static_cast<std::uint64_t>(d < 0 || tensor.size(d) == 1 ? 0 : tensor.stride(d));
  };
  const auto count = [](std::int64_t size) { return static_cast<std::uint64_t>(size); };
  return {tensor.const_data_ptr(),
          dtype_of(tensor.scalar_type()),
          count(rows),
          count(columns),
          stride(2),
          stride(1),
          count(batches),
          stride(3)};
}

/// A tensor's elements as a matrix, in the order of memory. Empty if they lie along more than three
/// strides.
inline std::optional<Matrix> elements_of(const at::Tensor& tensor) {
  struct Axis {
    std::uint64_t stride = 0;
    std::uint64_t size = 1;
  };
  c10::SmallVector<Axis, 8> axes;
  const std::uint64_t parts = tensor.is_complex() ? 2 : 1;
  if (parts == 2) axes.push_back({1, 2});
  for (std::int64_t d = 0; d < tensor.dim(); ++d) {
    if (tensor.size(d) > 1 && tensor.stride(d) != 0)
      axes.push_back({parts * static_cast<std::uint64_t>(tensor.stride(d)),
                      static_cast<std::uint64_t>(tensor.size(d))});
  }
  std::ranges::sort(axes, {}, &Axis::stride);
  Axis merged[3];
  std::size_t used = 0;
  for (const Axis& axis : axes) {
    if (used != 0 && merged[used - 1].stride * merged[used - 1].size == axis.stride) {
      merged[used - 1].size *= axis.size;
    } else if (used == std::size(merged)) {
      return std::nullopt;
    } else {
      merged[used++] = axis;
    }
  }
  const auto& [columns, rows, batches] = merged;
  return Matrix{tensor.const_data_ptr(),
                dtype_of(tensor.scalar_type()),
                rows.size,
                columns.size,
                rows.stride,
                columns.stride,
                batches.size,
                batches.stride};
}

/// A tensor's memory from its first element to its last, with any holes, as one row.
inline Matrix span_of(const at::Tensor& tensor) {
  const Dtype dtype = dtype_of(tensor.scalar_type());
  const std::size_t bytes =
      at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize());
  return {tensor.const_data_ptr(), dtype, 1, bytes / detail::size_of(dtype)};
}

/// A result that the call has allocated.
struct AllocatedResult {
  std::size_t slot;
  TensorForm form;

  /// Adds it to a call. Empty if it cannot be compared.
  static std::optional<AllocatedResult> add(detail::OpCall& call, const at::Tensor& tensor) {
    const std::optional<Matrix> matrix = is_plain(tensor) ? elements_of(tensor) : std::nullopt;
    if (!matrix || call.count == detail::kMaxOperands) return std::nullopt;
    call.add(*matrix, Access::kWrite);
    call.slots[call.count - 1].is_allocated = call.slots[call.count - 1].is_poisoned = true;
    return AllocatedResult{call.count - 1, TensorForm(tensor)};
  }

  /// Tells the verifier where another run has put it.
  void find(const at::Tensor& tensor, detail::Addresses& addresses) const {
    if (!form.fits(tensor))
      throw detail::CheckSkipped("its result has another shape each time",
                                 detail::Obstacle::kArguments);
    addresses[slot] = const_cast<void*>(tensor.const_data_ptr());
  }
};

}  // namespace sdcwatch::pytorch
