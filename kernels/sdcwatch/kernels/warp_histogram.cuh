#pragma once

// Accumulates the histogram within a warp. scan/detail/element.hpp defines bins and bands.

#include <cuda_fp16.h>

#include <sdcwatch/kernels/warp.cuh>
#include <sdcwatch/scan/detail/element.hpp>

namespace sdcwatch::detail {

/// One warp's histogram, in shared memory. Each lane has its own counter for each bin, so lanes
/// never conflict on a bank. The top byte of an fp32 or bf16 magnitude is its band.
class WarpHistogram {
 public:
  /// The first magnitude above the last bin's band, as fp32 bits. From here up, elements must be
  /// clamped, which only `Column::count` does.
  static constexpr std::uint32_t kCeiling = (kFirstBand + kHistogramBins) << 24;

  /// A `__syncwarp` must come between clearing and counting, and between counting and `total`.
  __device__ void clear() {
#pragma unroll
    for (std::uint32_t i = 0; i < kQuads; ++i)
      counters_[i * kTileLanes / kQuads + lane() / kQuads][lane() % kQuads] = {};
  }

  /// Sums over the warp. Each lane gets the count of the bin with its number. Bin 0 includes the
  /// zeros.
  [[nodiscard]] __device__ std::uint32_t total() const {
    static_assert(kHistogramBins == kTileLanes);
    const std::uint32_t bin = opaque(lane());
    std::uint32_t sum = 0;
#pragma unroll
    for (std::uint32_t i = 0; i < kQuads; ++i) {
      const uint4 quad = counters_[bin][(bin % kQuads) ^ i];  // The XOR avoids bank conflicts.
      sum += quad.x + quad.y + quad.z + quad.w;
    }
    return sum;
  }

  /// One lane's counters. The elements must be finite.
  class Column {
   public:
    __device__ explicit Column(WarpHistogram& histogram)
        : band_0_(static_cast<std::uint32_t>(__cvta_generic_to_shared(&histogram)) + 4 * lane() -
                  kFirstBand * kStride) {}

    __device__ void count_bin(std::uint32_t bin) const { count_band(bin + kFirstBand, 0); }

    __device__ void count(float x) const {
      count_below_ceiling(fminf(fabsf(x), __uint_as_float(kCeiling - 1)));
    }
    __device__ void count_below_ceiling(float x) const {
      count_band(__float_as_uint(fmaxf(fabsf(x), __uint_as_float(kFloor))), 3);
    }
    /// Counts two bf16 elements. Below the ceiling, their bits can be compared as fp16.
    __device__ void count_pair_below_ceiling(std::uint32_t pair) const {
      const auto raised = bit_cast<std::uint32_t>(
          __hmax2(__habs2(bit_cast<__half2>(pair)), bit_cast<__half2>(kFloor | kFloor >> 16)));
      count_band(raised, 1);
      count_band(raised, 3);
    }

   private:
    static constexpr std::uint32_t kFloor = kFirstBand << 24;
    static constexpr std::uint32_t kStride = 4 * kTileLanes;

    /// Counts the band in byte number `byte` of `word`. One dot product both selects the byte and
    /// computes the counter's address.
    __device__ void count_band(std::uint32_t word, std::uint32_t byte) const {
      static_assert(kStride < 256);
      asm volatile("red.shared.add.u32 [%0], 1;" ::"r"(__dp4a(word, kStride << 8 * byte, band_0_)));
    }

    std::uint32_t band_0_;  ///< The address that band 0's counter would have, modulo 2^32.
  };

 private:
  static constexpr std::uint32_t kQuads = kTileLanes / 4;

  uint4 counters_[kHistogramBins][kQuads];
};

}  // namespace sdcwatch::detail
