#pragma once

// One warp's work on one tile. Each lane holds 16 bytes of each row in registers.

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
    const std::byte* address = data + mine;
    const bool aligned = reinterpret_cast<std::uintptr_t>(address) % kLaneBytes == 0;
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
  __device__ void load_aligned(std::uint32_t row, const std::byte* address) {
    const uint4 loaded = __ldg(reinterpret_cast<const uint4*>(address) + row * kTileLanes);
    words[4 * row] = loaded.x;
    words[4 * row + 1] = loaded.y;
    words[4 * row + 2] = loaded.z;
    words[4 * row + 3] = loaded.w;
  }

  __device__ void load_shifted(std::uint32_t row, const std::byte* address) {
    const auto skew = static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(address) % 4);
    const auto* from = reinterpret_cast<const std::uint32_t*>(address - skew) + row * kRowBytes / 4;
    std::uint32_t loaded[5];
#pragma unroll
    for (std::uint32_t i = 0; i < 5; ++i) loaded[i] = __ldg(from + i);
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      words[4 * row + i] = __funnelshift_r(loaded[i], loaded[i + 1], skew * 8);
    }
  }

  __device__ void load_edge(std::uint32_t row, const std::byte* address, int begin, int end,
                            bool aligned) {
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

/// What one thread has counted of a tensor. As on the CPU, ScanResult::finish derives the zeros.
struct Counts {
  std::uint64_t digest;
  std::uint32_t nonzero;
  std::uint32_t nans;
  std::uint32_t infs;
};

/// Each thread's Moments, in shared memory: they are touched once per tile, and would take 22
/// registers.
template <int kThreads>
class ThreadMoments {
 public:
  __device__ double& abs_max() { return abs_max_[threadIdx.x]; }
  __device__ double& sum2() { return sum2_[threadIdx.x]; }
  __device__ double& sum4() { return sum4_[threadIdx.x]; }
  __device__ double& sketch(std::uint32_t k) { return sketch_[k][threadIdx.x]; }

  __device__ void store(const Moments& moments) {
    abs_max() = moments.abs_max;
    sum2() = moments.sum2;
    sum4() = moments.sum4;
#pragma unroll
    for (std::uint32_t k = 0; k < kSketchSize; ++k) sketch(k) = moments.sketch[k];
  }

  __device__ Moments load() {
    Moments moments{abs_max(), sum2(), sum4(), {}};
#pragma unroll
    for (std::uint32_t k = 0; k < kSketchSize; ++k) moments.sketch[k] = sketch(k);
    return moments;
  }

 private:
  double abs_max_[kThreads];
  double sum2_[kThreads];
  double sum4_[kThreads];
  double sketch_[kSketchSize][kThreads];
};

/// A lane's words, seen as elements.
template <Dtype kDtype>
class LaneValues {
 public:
  __device__ explicit LaneValues(LaneTile& tile) : words_(tile.words) {}

  template <class Sums>
  __device__ void add_to(Counts& counts, Sums& sums, TileKeys keys, float own_weight,
                         bool histogram, RowCounters& rows) {
    Bits largest = quick_largest();
    if (largest >= kQuickLimit) {
      forget();
      zero_non_finite(counts.nans, counts.infs);
      forget();
      largest = largest_magnitude();
    }
    forget();
    counts.nonzero += count_nonzero();
    forget();
    if (histogram) count_rows(rows);
    forget();

    const std::uint32_t lane = threadIdx.x % kTileLanes;
    const std::uint32_t twist = keys.twist() ^ bucket_of(lane * kPerRow);
    const double weight = keys.weight() * own_weight;
    if constexpr (kDtype == Dtype::kFloat64) {
      Moments so_far = sums.load();
      so_far.merge({F::value(largest), 0, 0, {}});  // Moves it to the unit that this tile needs.
      sums.store(so_far);
      const double down = power_of_two(-so_far.unit());
      accumulate<double>(
          sums, [&](std::uint32_t i) { return F::value(bits(i)) * down; }, 1, weight, twist);
    } else {
      const float top = to_float(std::uint32_t{largest} << (32 - kBits));
      const Float32Scale scale(__float_as_uint(top));
      const float down = scale.down();
      sums.abs_max() = fmax(sums.abs_max(), widen_exactly(top));
      accumulate<float>(
          sums, [&](std::uint32_t i) { return scaled(i, down); }, scale.up(), weight, twist);
    }
  }

 private:
  using F = Format<kDtype>;
  using Bits = typename F::Bits;
  static constexpr std::uint32_t kBits = 8 * sizeof(Bits);
  static constexpr std::uint32_t kCount = kLaneWords * 32 / kBits;
  static constexpr Bits kQuickLimit = kBits == 16 ? Bits(0x7c00) : F::kNonFinite;
  static constexpr std::uint32_t kPerRow = kCount / kTileRows;

  /// Makes the compiler unpack the words again in each pass. Keeping the elements would spill.
  __device__ void forget() {
#pragma unroll
    for (std::uint32_t i = 0; i < kLaneWords; ++i) asm volatile("" : "+r"(words_[i]));
  }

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
    constexpr std::uint32_t kKeep = 0x80000000 | std::uint32_t{F::kMagnitude}
                                                     << (23 - F::kMantissaBits);
    const float moved =
        __uint_as_float(static_cast<std::uint32_t>(static_cast<int>(top) >> kSpare) & kKeep);
    return kSpare == 0 ? moved : multiply_exactly(moved, __uint_as_float((254 - F::kBias) << 23));
  }

  [[nodiscard]] __device__ float value(std::uint32_t i) const {
    return to_float(words_[i * kBits / 32] << (32 - kBits - i * kBits % 32));
  }

  /// `down` is a power of two, so for bf16 one product does for two elements.
  [[nodiscard]] __device__ float scaled(std::uint32_t i, float down) const {
    if constexpr (kDtype == Dtype::kBFloat16) {
      const std::uint32_t factors = __float_as_uint(down) | __float_as_uint(down) >> 16;
      std::uint32_t pair = 0;
      asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(words_[i / 2]), "r"(factors), "r"(0));
      return __uint_as_float(i % 2 == 0 ? pair << 16 : pair & 0xffff0000);
    } else {
      return multiply_exactly(value(i), down);
    }
  }

  /// Exact below kQuickLimit. Both 16-bit types are compared as pairs of fp16, which all GPUs do in
  /// one instruction, and whose order is that of the bits until they read as Inf or NaN.
  [[nodiscard]] __device__ Bits quick_largest() const {
    if constexpr (kBits != 16) return largest_magnitude();
    auto pair = bit_cast<__half2>(0U);
#pragma unroll
    for (std::uint32_t i = 0; i < kLaneWords; ++i)
      pair = __hmax2_nan(pair, __habs2(bit_cast<__half2>(words_[i])));
    const std::uint32_t both = bit_cast<std::uint32_t>(pair) & 0x7fff7fff;
    return static_cast<Bits>(max(both >> 16, both & 0xffff));
  }

  [[nodiscard]] __device__ Bits largest_magnitude() const {
    Bits largest = 0;
#pragma unroll
    for (std::uint32_t i = 0; i < kCount; ++i) {
      const Bits magnitude = bits(i) & F::kMagnitude;
      largest = magnitude > largest ? magnitude : largest;
    }
    return largest;
  }

  __device__ void zero_non_finite(std::uint32_t& nans, std::uint32_t& infs) {
#pragma unroll
    for (std::uint32_t i = 0; i < kCount; ++i) {
      const bool finite = F::is_finite(bits(i));
      nans += finite || F::is_inf(bits(i)) ? 0 : 1;
      infs += F::is_inf(bits(i)) ? 1 : 0;
      if constexpr (kBits == 64) {
        if (!finite) words_[2 * i] = words_[2 * i + 1] = 0;
      } else {
        if (!finite) words_[i * kBits / 32] &= ~(~0U >> (32 - kBits) << (i * kBits % 32));
      }
    }
  }

  [[nodiscard]] __device__ std::uint32_t count_nonzero() const {
    if constexpr (kBits == 16) {
      // A bf16 is zero exactly when its bits are zero as an fp16, which sm_80 can compare in pairs.
      // Each zero gives 0xffff in its half, so the negated sum is low + (high - low) * 2^16.
      std::uint32_t sum = 0;
#pragma unroll
      for (std::uint32_t i = 0; i < kLaneWords; ++i)
        sum -= __heq2_mask(bit_cast<__half2>(words_[i]), bit_cast<__half2>(0U));
      return kCount - ((2 * sum + (sum >> 16)) & 0xffff);
    } else {
      std::uint32_t nonzero = 0;
#pragma unroll
      for (std::uint32_t i = 0; i < kCount; ++i) nonzero += (bits(i) & F::kMagnitude) != 0 ? 1 : 0;
      return nonzero;
    }
  }

  __device__ void count_rows(RowCounters& rows) const {
    const auto column =
        static_cast<std::uint32_t>(__cvta_generic_to_shared(&rows[0][threadIdx.x % kTileLanes]));
#pragma unroll
    for (std::uint32_t i = 0; i < kCount; ++i) {
      if constexpr (kBits == 64) {
        count_row<24>(column, (bin_of(F::value(bits(i))) + kFirstRow) << 24);
      } else if (kDtype == Dtype::kBFloat16) {
        i % 2 == 0 ? count_row<8>(column, words_[i / 2]) : count_row<24>(column, words_[i / 2]);
      } else {
        count_row<24>(column, __float_as_uint(value(i)));
      }
    }
  }

  /// Counts the row in the seven bits of `word` from `kBit` up. In this order, the shift and the
  /// addition become one instruction.
  template <int kBit>
  __device__ static void count_row(std::uint32_t column, std::uint32_t word) {
    static_assert(sizeof(RowCounters) / kHistogramRows == 1 << 7);
    asm volatile(
        "{ .reg .b32 at; and.b32 at, %1, %2; shr.u32 at, at, %3; add.u32 at, at, %0;"
        "  red.shared.add.u32 [at], 1; }" ::"r"(column),
        "r"(word), "n"(0x7f << kBit), "n"(kBit - 7));
  }

  /// Sums `scaled(i)` in `Real`, and adds the sums, times `up`, to `sums`.
  template <class Real, class Sums, class Scaled>
  __device__ static void accumulate(Sums& sums, Scaled&& scaled, double up, double weight,
                                    std::uint32_t twist) {
    Real sum2[4] = {};  // Short chains keep the rounding small.
    Real sum4[2] = {};
    Real sketch[kSketchSize] = {};
#pragma unroll
    for (std::uint32_t i = 0; i < kCount; ++i) {
      // Never true. The branch keeps the scheduler from unpacking so far ahead that it spills.
      if (i != 0 && i % (kCount / 4) == 0 && sum4[0] < 0) return;
      const Real x = scaled(i);
      const Real square = x * x;
      sum2[i % 4] += square;
      sum4[i % 2] += square * square;
      sketch[bucket_of(i / kPerRow * kPerRow * kTileLanes + i % kPerRow)] += x * slot_weight(i);
    }
    sums.sum2() += ((sum2[0] + sum2[1]) + (sum2[2] + sum2[3])) * (up * up);
    sums.sum4() += (sum4[0] + sum4[1]) * (up * up) * (up * up);
#pragma unroll
    for (std::uint32_t k = 0; k < kSketchSize; ++k)
      sums.sketch(k ^ twist) += sketch[k] * (up * weight);
  }

  std::uint32_t (&words_)[kLaneWords];
};

}  // namespace sdcwatch::detail
