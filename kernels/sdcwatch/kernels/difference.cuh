#pragma once

// The kernel that compares two copies of a tensor element by element, to show where replicas have
// diverged.

#include <sdcwatch/kernels/block.cuh>

namespace sdcwatch::detail {

/// Adds the difference of two elements to `totals`. There, `count` is the number of pairs whose
/// bits differ, and `nan_count` the number of those without a finite difference.
__device__ inline void add_difference(const std::byte* a, const std::byte* b, Dtype dtype,
                                      Totals& totals) {
  bool equal = true;
  for (std::uint32_t at = 0; at < size_of(dtype); ++at) equal = equal && a[at] == b[at];
  if (equal) return;
  ++totals.count;
  const double difference =
      is_float(dtype) ? fabs(value_at(a, dtype) - value_at(b, dtype)) : nan("");
  if (!Format<Dtype::kFloat64>::is_finite(bit_cast<std::uint64_t>(difference))) {
    ++totals.nan_count;
    return;
  }
  const double scaled = difference * power_of_two(-Moments::unit_for(difference));
  totals.moments.merge({difference, scaled * scaled, 0, {}});
}

/// Compares `size` bytes. Each block compares one chunk, and writes its totals to `chunks`. Equal,
/// aligned data, which is the usual case, costs two loads for every 16 bytes.
template <int kThreads>
__global__ void __launch_bounds__(kThreads)
    difference_kernel(const std::byte* mine, const std::byte* reference, std::uint64_t size,
                      std::uint64_t chunk_bytes, Dtype dtype, Totals* chunks) {
  __shared__ typename BlockTotals<kThreads>::Storage storage;
  const std::uint64_t end = min(size, (blockIdx.x + 1) * chunk_bytes);
  const bool aligned =
      (reinterpret_cast<std::uintptr_t>(mine) | reinterpret_cast<std::uintptr_t>(reference)) % 16 ==
      0;
  Totals totals{};
  for (std::uint64_t at = blockIdx.x * chunk_bytes + threadIdx.x * 16; at < end;
       at += kThreads * 16) {
    if (aligned && at + 16 <= end) {
      const uint4 a = *reinterpret_cast<const uint4*>(mine + at);
      const uint4 b = *reinterpret_cast<const uint4*>(reference + at);
      if (a.x == b.x && a.y == b.y && a.z == b.z && a.w == b.w) continue;
    }
    for (std::uint64_t element = at; element < min(at + 16, end); element += size_of(dtype)) {
      add_difference(mine + element, reference + element, dtype, totals);
    }
  }
  BlockTotals<kThreads>::merge(totals, storage, chunks[blockIdx.x]);
}

}  // namespace sdcwatch::detail
