#pragma once

// Accumulates the sketch within a warp.

#include <sdcwatch/kernels/warp.cuh>

namespace sdcwatch::detail {

/// One sketch for each lane of a warp. They are in shared memory because each tile permutes the
/// entries, and registers cannot be indexed at run time.
class WarpSketch {
 public:
  __device__ void clear() {
#pragma unroll
    for (std::uint32_t k = 0; k < kSketchSize; ++k) entries_[k][lane()] = 0;
  }

  __device__ void multiply(double factor) {
#pragma unroll 1
    for (std::uint32_t k = 0; k < kSketchSize; ++k) entries_[k][lane()] *= factor;
  }

  /// Adds `sums[k] * weight` to this lane's entry `k ^ bucket_xor`.
  template <class Real>
  __device__ void add(const Real (&sums)[kSketchSize], double weight, std::uint32_t bucket_xor) {
    // With the index as a byte offset, each further `k` costs one instruction.
    constexpr auto kRow = static_cast<std::uint32_t>(sizeof(entries_[0]));
    std::uint32_t first = bucket_xor * kRow + lane() * std::uint32_t{sizeof(double)};
    asm("" : "+r"(first));
#pragma unroll
    for (std::uint32_t k = 0; k < kSketchSize; ++k) {
      auto& entry =
          *reinterpret_cast<double*>(reinterpret_cast<std::byte*>(entries_) + (first ^ k * kRow));
      entry = fma(double{sums[k]}, weight, entry);
    }
  }

  static constexpr std::uint32_t kLanesPerEntry = kTileLanes / kSketchSize;

  /// Sums over the warp. Each lane gets entry `lane() / kLanesPerEntry`. A `__syncwarp` must come
  /// first.
  [[nodiscard]] __device__ double total() const {
    const std::uint32_t own = opaque(lane());
    double sum = 0;
#pragma unroll
    for (std::uint32_t other = 0; other < kTileLanes; other += kLanesPerEntry)
      sum += entries_[own / kLanesPerEntry][own ^ other];
    return sum_lanes<kLanesPerEntry>(sum);
  }

 private:
  double entries_[kSketchSize][kTileLanes];
};

}  // namespace sdcwatch::detail
