#pragma once

// `ScanResult::merge`, parallelised over a warp: each lane merges one 64-bit word of the totals,
// and one bin of the histogram.

#include <cstddef>
#include <sdcwatch/kernels/launch.cuh>
#include <sdcwatch/kernels/warp.cuh>

namespace sdcwatch::detail {

/// Merges an item's raw results `part(0)` to `part(count - 1)`, in that order, into `merged`, which
/// may be one of them. All lanes of a warp call it.
template <int kUnroll, class Part>
__device__ void merge_by_warp(const ScanItem& item, std::uint32_t count, Part&& part,
                              ScanResult& merged) {
  constexpr std::uint32_t kWords = sizeof(Totals) / 8;
  constexpr std::uint32_t kMax = (offsetof(Totals, moments) + offsetof(Moments, abs_max)) / 8;
  constexpr std::uint32_t kSum2 = (offsetof(Totals, moments) + offsetof(Moments, sum2)) / 8;
  constexpr std::uint32_t kSum4 = (offsetof(Totals, moments) + offsetof(Moments, sum4)) / 8;
  static_assert(offsetof(Moments, abs_max) == 0, "the integers come before it, and the sums after");
  const std::uint32_t word = lane() % kWords;
  const bool has_bins = has(item.parts, Parts::kHistogram);
  const auto word_of = [&](std::uint32_t i) {
    return reinterpret_cast<const std::uint64_t*>(&part(i).totals)[word];
  };

  // To avoid divergence, each lane computes an integer sum, a maximum and a real sum of its word,
  // and stores the one that applies.
  std::uint64_t integer = 0;
  double largest = 0;
  double real = 0;
  std::uint64_t bin = 0;
#pragma unroll kUnroll
  for (std::uint32_t i = 0; i < count; ++i) {
    const std::uint64_t bits = word_of(i);
    integer += bits;
    largest = bit_cast<double>(bits) > largest ? bit_cast<double>(bits) : largest;
    real += bit_cast<double>(bits);
    if (has_bins) bin += part(i).histogram[lane()];
  }
  if (item.tensor.dtype == Dtype::kFloat64) {  // Only fp64 sums can differ in `Moments::unit`.
    const int unit = Moments::unit_for(__shfl_sync(kAllLanes, largest, kMax));
    real = 0;
#pragma unroll 1
    for (std::uint32_t i = 0; i < count; ++i) {
      const double factor = power_of_two(part(i).totals.moments.unit() - unit);
      double sum = bit_cast<double>(word_of(i)) * factor;
      if (word == kSum2 || word == kSum4) sum *= factor;
      if (word == kSum4) sum = sum * factor * factor;
      real += sum;
    }
  }
  __syncwarp();
  if (lane() < kWords) {
    reinterpret_cast<std::uint64_t*>(&merged.totals)[word] =
        word < kMax ? integer : bit_cast<std::uint64_t>(word == kMax ? largest : real);
  }
  merged.histogram[lane()] = bin;
}

}  // namespace sdcwatch::detail
