#pragma once

// A further run allocates its results from torch, as the job's own run did. These say when it may.

#include <c10/core/CachingDeviceAllocator.h>

namespace sdcwatch::pytorch {

/// Whether results of `bytes` are within `limit`, or else would leave the job's peak as it is.
inline bool may_allocate(c10::Device device, double bytes, double limit) {
  if (bytes <= limit || !device.is_cuda()) return bytes <= limit;
  const auto stats = c10::getDeviceAllocator(device.type())->getDeviceStats(device.index());
  return bytes <=
         static_cast<double>(stats.allocated_bytes[0].peak - stats.allocated_bytes[0].current);
}

/// Whether a GPU has so much to spare that a workspace beside `bytes` of operands will surely fit.
inline bool has_ample_memory(c10::Device device, double bytes) {
  c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device.type());
  const auto stats = allocator.getDeviceStats(device.index());
  const auto idle = stats.reserved_bytes[0].current - stats.allocated_bytes[0].current;
  const auto free = allocator.getMemoryInfo(device.index()).first;
  return static_cast<double>(free) + static_cast<double>(idle) >= 0x1p30 + 4 * bytes;
}

}  // namespace sdcwatch::pytorch
