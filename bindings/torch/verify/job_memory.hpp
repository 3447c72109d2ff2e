#pragma once

// How much of the GPU's memory the job leaves to verifying: for the results that a further run
// allocates from torch, and for the verifier's arena.

#include <c10/core/CachingDeviceAllocator.h>

#include <optional>
#include <utility>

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

/// Follows the most GPU memory that the job's tensors have needed in a step.
class JobPeak {
 public:
  /// Call it as each step ends. If the peak has risen, it gives the bytes that would be free at the
  /// peak. That is less than are free now if the job has emptied torch's cache.
  std::optional<double> free_at_new_peak(c10::Device device) {
    c10::DeviceAllocator& allocator = *c10::getDeviceAllocator(device.type());
    const auto stats = allocator.getDeviceStats(device.index());
    const auto& allocated = stats.allocated_bytes[0];
    // Torch's peak may date from loading or tuning, and the job may reset it. So it counts only
    // once a later step has changed it.
    const auto before = std::exchange(torchs_peak_, allocated.peak);
    const std::int64_t peak =
        before && *before != allocated.peak ? allocated.peak : allocated.current;
    if (peak <= peak_) return std::nullopt;
    peak_ = peak;
    return static_cast<double>(allocator.getMemoryInfo(device.index()).first) +
           static_cast<double>(stats.reserved_bytes[0].current - peak);
  }

 private:
  std::optional<std::int64_t> torchs_peak_;
  std::int64_t peak_ = 0;
};

}  // namespace sdcwatch::pytorch
