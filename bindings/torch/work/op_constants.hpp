#pragma once

#include <ATen/core/ivalue.h>

#include <bit>
#include <sdcwatch/detail/bits.hpp>

#include "../core/tensors.hpp"

namespace sdcwatch::pytorch {

/// Whether a tensor only carries a number from the host into an op on `device`.
inline bool is_constant(const at::Tensor& tensor, c10::DeviceType device) {
  return tensor.unsafeGetTensorImpl()->is_wrapped_number() ||
         (device != c10::kCPU && tensor.dim() == 0 && tensor.is_cpu());
}

/// A hash of the bytes of a host tensor's first element.
inline std::uint64_t hash_number_in(const at::Tensor& tensor) {
  if (!is_readable(tensor) || tensor.numel() == 0) return 0;
  return detail::hash_text({static_cast<const char*>(tensor.const_data_ptr()), tensor.itemsize()});
}

/// A hash of the numbers and texts in an argument of an op on `device`. Other tensors count as 0.
inline std::uint64_t hash_constants(const c10::IValue& value, c10::DeviceType device) {
  if (value.isTensor()) {
    const at::Tensor& tensor = value.toTensor();
    return tensor.defined() && is_constant(tensor, device) ? hash_number_in(tensor) : 0;
  }
  if (value.isDouble()) return detail::mix(std::bit_cast<std::uint64_t>(value.toDouble()));
  if (value.isInt()) return detail::mix(static_cast<std::uint64_t>(value.toInt()));
  if (value.isBool()) return value.toBool() ? 1 : 2;
  if (value.isString()) return detail::hash_text(value.toStringRef());
  std::uint64_t hash = 0;
  if (value.isList()) {
    for (const c10::IValue& member : value.toListRef())
      hash = detail::mix(hash, hash_constants(member, device));
  }
  return hash;
}

}  // namespace sdcwatch::pytorch
