#pragma once

// One warp's work on one tile. Each lane holds 16 bytes of each row in registers.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <sdcwatch/scan/detail/totals.hpp>

namespace sdcwatch::detail {

inline constexpr std::uint32_t kLaneWords = kTileRows * kLaneBytes / 4;
inline constexpr std::uint32_t kHistogramRows = 128;

/// A counter for each row of two octaves and each lane, so that lanes never share a bank.
using RowCounters = std::uint32_t[kHistogramRows][kTileLanes];

struct LaneTile {
  std::uint32_t words[kLaneWords];

  /// The tile starts at byte `at` of a tensor of `size` bytes. What lies outside reads as zeros.
  __device__ void load(const std::byte* data, std::int64_t size, std::int64_t at) {
    const std::int64_t mine = at + threadIdx.x % kTileLanes * kLaneBytes;
    const auto address = reinterpret_cast<std::uintptr_t>(data) + static_cast<std::uintptr_t>(mine);
    const bool aligned = address % kLaneBytes == 0;
    if (aligned && at >= 0 && at + kTileBytes <= size) {
#pragma unroll
      for (std::uint32_t row = 0; row < kTileRows; ++row) load_aligned(row, address);
    } else if (at >= 4 && at + kTileBytes + 4 <= size) {
#pragma unroll
      for (std::uint32_t row = 0; row < kTileRows; ++row) load_shifted(row, address);
    } else {
      // Both ends, relative to this lane's first byte.
      const auto near = [](std::int64_t x) {
        return static_cast<int>(x < 0 ? 0 : x > kTileBytes ? kTileBytes : x);
      };
#pragma unroll
      for (std::uint32_t row = 0; row < kTileRows; ++row) {
        load_edge(row, address, near(-mine), near(size - mine), aligned);
      }
    }
  }

  /// Before the tile key.
  [[nodiscard]] __device__ std::uint64_t digest(std::uint32_t own_key) const {
    // Hides that the key is the same in every tile, or 32 products would be kept in registers.
    asm volatile("mov.b32 %0, %0;" : "+r"(own_key));
    std::uint64_t sums[2] = {};
#pragma unroll
    for (std::uint32_t i = 0; i < kLaneWords; ++i) {
      sums[i % 2] += std::uint64_t{words[i]} * (own_key * slot_key(i));
    }
    return sums[0] + sums[1];
  }

 private:
  __device__ void load_aligned(std::uint32_t row, std::uintptr_t address) {
    const uint4 loaded = __ldg(reinterpret_cast<const uint4*>(address) + row * kTileLanes);
    words[4 * row] = loaded.x;
    words[4 * row + 1] = loaded.y;
    words[4 * row + 2] = loaded.z;
    words[4 * row + 3] = loaded.w;
  }

  __device__ void load_shifted(std::uint32_t row, std::uintptr_t address) {
    const auto* from = reinterpret_cast<const std::uint32_t*>(address / 4 * 4) + row * kRowBytes / 4;
    std::uint32_t loaded[5];
#pragma unroll
    for (std::uint32_t i = 0; i < 5; ++i) loaded[i] = __ldg(from + i);
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      words[4 * row + i] = __funnelshift_r(loaded[i], loaded[i + 1], address % 4 * 8);
    }
  }

  __device__ void load_edge(std::uint32_t row, std::uintptr_t address, int begin, int end, bool aligned) {
    const auto first = static_cast<int>(row * kRowBytes);
    const auto last = static_cast<int>(first + kLaneBytes);
    if (aligned && first >= begin && last <= end) return load_aligned(row, address);
    std::uint64_t halves[2] = {};
#pragma unroll 1
    for (int at = max(first, begin); at < min(last, end); ++at) {
      const std::uint64_t byte = __ldg(reinterpret_cast<const unsigned char*>(address) + at);
      halves[0] |= at % 16 < 8 ? byte << (at % 8 * 8) : 0;
      halves[1] |= at % 16 < 8 ? 0 : byte << (at % 8 * 8);
    }
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      words[4 * row + i] = static_cast<std::uint32_t>(halves[i / 2] >> (i % 2 * 32));
    }
  }
};

/// `--use_fast_math` would flush subnormal operands of a plain product to zero.
__device__ inline float multiply_exactly(float a, float b) {
  float product = 0;
  asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(a), "f"(b));
  return product;
}

__device__ inline double widen_exactly(float a) {
  double wide = 0;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(a));
  return wide;
}

/// A lane's words, seen as elements.
template <Dtype kDtype>
class LaneValues {
 public:
  __device__ explicit LaneValues(LaneTile& tile) : words_(tile.words) {}

  /// As on the CPU, it counts non-zero elements in `zero_count`, for ScanResult::finish.
  __device__ void add_to(Totals& totals, TileKeys keys, float own_weight, RowCounters* rows) {
    Bits largest = largest_magnitude();
    if (!F::is_finite(largest)) {
      zero_non_finite(totals);
      largest = largest_magnitude();
    }
    totals.zero_count += count_nonzero();
    if (rows != nullptr) count_rows(*rows);

    const std::uint32_t lane = threadIdx.x % kTileLanes;
    const std::uint32_t twist = keys.twist() ^ bucket_of(lane * kPerRow);
    const double weight = keys.weight() * own_weight;
    if constexpr (kDtype == Dtype::kFloat64) {
      Moments tile{F::value(largest), 0, 0, {}};
      const double down = power_of_two(-tile.unit());
      accumulate<double>(tile, [&](std::uint32_t i) { return F::value(bits(i)) * down; }, 1, weight, twist);
      totals.moments.merge(tile);
    } else {
      const float top = to_float(std::uint32_t{largest} << (32 - kBits));
      const Float32Scale scale(__float_as_uint(top));
      const float down = scale.down();
      totals.moments.abs_max = fmax(totals.moments.abs_max, widen_exactly(top));
      accumulate<float>(totals.moments, [&](std::uint32_t i) { return multiply_exactly(value(i), down); },
                        scale.up(), weight, twist);
    }
  }

 private:
  using F = Format<kDtype>;
  using Bits = typename F::Bits;
  static constexpr std::uint32_t kBits = 8 * sizeof(Bits);
  static constexpr std::uint32_t kCount = kLaneWords * 32 / kBits;
  static constexpr std::uint32_t kPerRow = kCount / kTileRows;

  [[nodiscard]] __device__ Bits bits(std::uint32_t i) const {
    if constexpr (kBits == 64) {
      return std::uint64_t{words_[2 * i + 1]} << 32 | words_[2 * i];
    } else {
      return static_cast<Bits>(words_[i * kBits / 32] >> (i * kBits % 32));
    }
  }

  /// Converts the element in the top bits of a word. Narrow exponents are moved into fp32's field
  /// and then rebiased by a product, which gets subnormals right too.
  __device__ static float to_float(std::uint32_t top) {
    constexpr int kSpare = 8 - (static_cast<int>(kBits) - 1 - F::kMantissaBits);
    constexpr std::uint32_t kKeep = 0x80000000 | std::uint32_t{F::kMagnitude} << (23 - F::kMantissaBits);
    const float moved = __uint_as_float(static_cast<std::uint32_t>(static_cast<int>(top) >> kSpare) & kKeep);
    return kSpare == 0 ? moved : multiply_exactly(moved, __uint_as_float((254 - F::kBias) << 23));
  }

  [[nodiscard]] __device__ float value(std::uint32_t i) const {
    return to_float(words_[i * kBits / 32] << (32 - kBits - i * kBits % 32));
  }

  [[nodiscard]] __device__ Bits largest_magnitude() const {
    if constexpr (kBits == 16) {
      using Pair = std::conditional_t<kDtype == Dtype::kBFloat16, __nv_bfloat162, __half2>;
      Pair pair = __habs2(bit_cast<Pair>(words_[0]));
#pragma unroll
      for (std::uint32_t i = 1; i < kLaneWords; ++i) pair = __hmax2_nan(pair, __habs2(bit_cast<Pair>(words_[i])));
      const std::uint32_t both = bit_cast<std::uint32_t>(pair) & 0x7fff7fff;
      return static_cast<Bits>(max(both >> 16, both & 0xffff));
    } else {
      Bits largest = 0;
#pragma unroll
      for (std::uint32_t i = 0; i < kCount; ++i) {
        const Bits magnitude = bits(i) & F::kMagnitude;
        largest = magnitude > largest ? magnitude : largest;
      }
      return largest;
    }
  }

  __device__ void zero_non_finite(Totals& totals) {
    std::uint32_t bad = 0;
    std::uint32_t infs = 0;
#pragma unroll
    for (std::uint32_t i = 0; i < kCount; ++i) {
      const bool finite = F::is_finite(bits(i));
      bad += finite ? 0 : 1;
      infs += F::is_inf(bits(i)) ? 1 : 0;
      if constexpr (kBits == 64) {
        if (!finite) words_[2 * i] = words_[2 * i + 1] = 0;
      } else {
        if (!finite) words_[i * kBits / 32] &= ~(~0U >> (32 - kBits) << (i * kBits % 32));
      }
    }
    totals.inf_count += infs;
    totals.nan_count += bad - infs;
  }

  [[nodiscard]] __device__ std::uint32_t count_nonzero() const {
    if constexpr (kBits == 16) {
      // A bf16 is zero exactly when its bits are zero as an fp16, which sm_80 can compare in pairs.
      const auto zero = bit_cast<__half2>(0U);
      __half2 zeros = zero;
#pragma unroll
      for (const std::uint32_t word : words_) zeros = __hadd2(zeros, __heq2(bit_cast<__half2>(word), zero));
      return kCount - __half2uint_rn(__hadd(__low2half(zeros), __high2half(zeros)));
    } else {
      std::uint32_t nonzero = 0;
#pragma unroll
      for (std::uint32_t i = 0; i < kCount; ++i) nonzero += (bits(i) & F::kMagnitude) != 0 ? 1 : 0;
      return nonzero;
    }
  }

  __device__ void count_rows(RowCounters& rows) const {
    // The row's byte offset is a shift and a mask away from the element, and the lane's fits below.
    const std::uint32_t column = threadIdx.x % kTileLanes * 4;
#pragma unroll
    for (std::uint32_t i = 0; i < kCount; ++i) {
      std::uint32_t row_offset = 0;
      if constexpr (kBits == 64) {
        row_offset = (bin_of(F::value(bits(i))) + kFirstRow) * sizeof(rows[0]);
      } else if constexpr (kDtype == Dtype::kBFloat16) {
        row_offset = words_[i / 2] >> (i % 2 * 16 + 1) & 0x3f80;
      } else {
        row_offset = __float_as_uint(value(i)) >> 17 & 0x3f80;
      }
      atomicAdd(reinterpret_cast<std::uint32_t*>(reinterpret_cast<char*>(rows) + (row_offset | column)), 1);
    }
  }

  /// Sums `scaled(i)` in `Real`, and adds the sums, times `up`, to `moments`.
  template <class Real, class Scaled>
  __device__ static void accumulate(Moments& moments, Scaled&& scaled, double up, double weight,
                                    std::uint32_t twist) {
    Real sum2[4] = {};  // Short chains keep the rounding small.
    Real sum4[2] = {};
    Real sketch[kSketchSize] = {};
#pragma unroll
    for (std::uint32_t i = 0; i < kCount; ++i) {
      const Real x = scaled(i);
      const Real square = x * x;
      sum2[i % 4] += square;
      sum4[i % 2] += square * square;
      sketch[bucket_of(i / kPerRow * kPerRow * kTileLanes + i % kPerRow)] += x * slot_weight(i);
    }
    moments.sum2 += ((sum2[0] + sum2[1]) + (sum2[2] + sum2[3])) * (up * up);
    moments.sum4 += (sum4[0] + sum4[1]) * (up * up) * (up * up);

    // Entry k goes to k ^ twist, by conditional swaps: an index would move the array out of registers.
#pragma unroll
    for (std::uint32_t bit = 1; bit < kSketchSize; bit *= 2) {
#pragma unroll
      for (std::uint32_t k = 0; k < kSketchSize; ++k) {
        if ((k & bit) != 0) continue;
        const Real low = sketch[k];
        sketch[k] = (twist & bit) != 0 ? sketch[k | bit] : low;
        sketch[k | bit] = (twist & bit) != 0 ? low : sketch[k | bit];
      }
    }
#pragma unroll
    for (std::uint32_t k = 0; k < kSketchSize; ++k) moments.sketch[k] += sketch[k] * (up * weight);
  }

  std::uint32_t (&words_)[kLaneWords];
};

}  // namespace sdcwatch::detail
