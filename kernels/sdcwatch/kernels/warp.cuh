#pragma once

// Warp-level helpers: lane numbers, reductions, and hints to the compiler. All lanes must call the
// functions that shuffle.

#include <cstdint>
#include <sdcwatch/scan/detail/keys.hpp>

namespace sdcwatch::detail {

inline constexpr std::uint32_t kAllLanes = ~0U;

__device__ inline std::uint32_t lane() { return threadIdx.x % kTileLanes; }
__device__ inline std::uint32_t warp() { return threadIdx.x / kTileLanes; }

/// Returns `value`, which must be equal in all lanes and fit 32 bits. The compiler then knows that
/// a branch on it cannot diverge, and emits no code to reconverge.
template <class T>
__device__ T uniform(T value) {
  return static_cast<T>(__shfl_sync(kAllLanes, static_cast<std::uint32_t>(value), 0));
}

/// Returns `value`, but hides that from the compiler. The compiler can then neither recompute the
/// value later, nor hoist what depends on it out of a loop, where it would occupy registers.
__device__ inline std::uint32_t opaque(std::uint32_t value) {
  return __shfl_sync(kAllLanes, value, static_cast<int>(lane()));
}

/// The sum over each group of `kWidth` neighbouring lanes. All lanes of a group get the same bits.
template <std::uint32_t kWidth = kTileLanes, class T>
__device__ T sum_lanes(T value) {
#pragma unroll
  for (int distance = kWidth / 2; distance != 0; distance /= 2)
    value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

__device__ inline std::uint64_t max_of_lanes(std::uint64_t value) {
  const auto high = static_cast<std::uint32_t>(value >> 32);
  const std::uint32_t top = __reduce_max_sync(kAllLanes, high);
  const auto low = static_cast<std::uint32_t>(high == top ? value : 0);
  return std::uint64_t{top} << 32 | __reduce_max_sync(kAllLanes, low);
}

}  // namespace sdcwatch::detail
