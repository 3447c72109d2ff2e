#pragma once

// From torch's tensors to the core's views.

#include <ATen/core/Tensor.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <sdcwatch/monitor/detail/record/device.hpp>
#include <sdcwatch/verify/detail/op/reentry_guard.hpp>

namespace sdcwatch::pytorch {

/// torch's types that the core has too.
inline constexpr std::pair<at::ScalarType, Dtype> kDtypes[] = {
    {at::kFloat, Dtype::kFloat32},
    {at::kBFloat16, Dtype::kBFloat16},
    {at::kHalf, Dtype::kFloat16},
    {at::kFloat8_e4m3fn, Dtype::kFloat8E4M3},
    {at::kFloat8_e5m2, Dtype::kFloat8E5M2},
    {at::kDouble, Dtype::kFloat64},
    {at::kChar, Dtype::kInt8},
    {at::kShort, Dtype::kInt16},
    {at::kInt, Dtype::kInt32},
    {at::kLong, Dtype::kInt64}};

/// The core's type for torch's. A complex element is two real ones. Types that the core lacks are
/// integers of their size, and so get a digest alone.
inline Dtype dtype_of(at::ScalarType type) {
  type = c10::toRealValueType(type);
  for (const auto& [theirs, ours] : kDtypes) {
    if (theirs == type) return ours;
  }
  const std::size_t size = c10::elementSize(type);
  return size == 1   ? Dtype::kInt8
         : size == 2 ? Dtype::kInt16
         : size == 4 ? Dtype::kInt32
                     : Dtype::kInt64;
}

/// Whether the elements are in memory that can be read: not a subclass, a tracer's stand-in, a
/// parameter whose storage FSDP has given back, or torch_remat's placeholder for a skipped result.
inline bool is_readable(const at::Tensor& tensor) {
  using Key = c10::DispatchKey;
  constexpr c10::DispatchKeySet kWrapped({Key::Python, Key::FuncTorchBatched, Key::Batched,
                                          Key::FuncTorchGradWrapper, Key::Functionalize});
  if (!tensor.defined() || tensor.key_set().has_any(kWrapped) ||
      !(tensor.is_cpu() || tensor.is_cuda()) || tensor.layout() != at::kStrided ||
      tensor.is_nested() || tensor.is_quantized() || !tensor.has_storage()) {
    return false;
  }
  if (tensor.numel() == 0) return true;
  std::int64_t last = tensor.storage_offset();
  for (std::int64_t d = 0; d < tensor.dim(); ++d) last += (tensor.size(d) - 1) * tensor.stride(d);
  // A placeholder's storage throws if it is asked for its address in the usual way.
  return tensor.storage().unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get() != nullptr &&
         static_cast<std::size_t>(last) < tensor.storage().nbytes() / tensor.element_size();
}

/// In the order of memory. The tensor is readable, and has no holes or overlaps.
inline Tensor view_of(const at::Tensor& tensor) {
  const auto count = static_cast<std::uint64_t>(tensor.numel()) * (tensor.is_complex() ? 2 : 1);
  return {count == 0 ? nullptr : tensor.const_data_ptr(), count, dtype_of(tensor.scalar_type())};
}

/// The tensor itself if `view_of` can take it, and else a copy. The job's dispatch modes must not
/// see the copy: selective checkpointing counts the operations of a forward pass.
inline at::Tensor without_holes(const at::Tensor& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return tensor;
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks | c10::autograd_dispatch_keyset |
                                                  c10::DispatchKeySet(c10::DispatchKey::Tracer));
  const detail::ReentryGuard not_the_jobs;
  return tensor.contiguous();
}

/// The calling thread's current stream on `device`. It selects no device, so it makes no context.
inline Stream current_stream(c10::Device device) {
  if (!device.is_cuda()) return nullptr;
  const c10::impl::VirtualGuardImpl cuda(device.type());
  return static_cast<Stream>(cuda.getStream(device).native_handle());
}

/// A stream that torch did not make. Its id for such a one is the handle.
inline c10::Stream outside_stream(c10::Device device, Stream handle) {
  const c10::Stream stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(handle));
  if (stream.native_handle() != handle) throw Error("this torch takes no outside stream");
  return stream;
}

}  // namespace sdcwatch::pytorch
