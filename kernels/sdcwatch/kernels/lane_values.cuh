#pragma once

// Accumulates the moments, counts, sketch and histogram of the elements that one lane holds.

#include <sdcwatch/kernels/lane_elements.cuh>
#include <sdcwatch/kernels/warp_histogram.cuh>
#include <sdcwatch/kernels/warp_sketch.cuh>
#include <type_traits>

namespace sdcwatch::detail {

/// One lane's raw sums over its part of a tensor. As on the CPU, `ScanResult::finish` derives the
/// number of zeros.
struct LaneSums {
  std::uint64_t digest;
  /// The largest magnitude. For fp64 it is the bits of the whole warp's, which sets the
  /// `Moments::unit` of the sums. For other types it is the lane's own, as fp32 bits.
  std::uint64_t largest;
  double sum2;
  double sum4;
  /// Stays 0 for fp16 and fp8 with a histogram. Only their zeros fall into bin 0, so the other bins
  /// add up to this count.
  std::uint32_t nonzero;
  std::uint32_t nans;
  std::uint32_t infs;
};

/// Adds one tile to a lane's sums. All lanes of a warp do so together.
template <Dtype kDtype>
class LaneValues {
 public:
  __device__ LaneValues(LaneTile& tile, LaneSums& sums, WarpSketch& sketch,
                        WarpHistogram& histogram)
      : elements_(tile), sums_(sums), sketch_(sketch), column_(histogram) {}

  /// Adds the tile's `parts`. Only the sketch uses `keys`.
  __device__ void add(Parts parts, TileKeys keys) {
    const auto largest = elements_.make_finite(sums_.nans, sums_.infs);
    if constexpr (kBits == 64) {
      rescale(largest);
    } else {
      largest_ = __float_as_uint(Elements::to_float(largest));
      sums_.largest = max(static_cast<std::uint32_t>(sums_.largest), largest_);
    }
    if (has(parts, Parts::kHistogram)) {
      // fp16 and fp8 must be converted to find their bins, so one pass does the bins and the sums.
      if constexpr (Elements::kFitsHalf) {
        return accumulate<true>(parts, keys);
      } else {
        count_bins();
        elements_.force_unpack();
      }
    }
    accumulate<false>(parts, keys);
  }

 private:
  using Elements = LaneElements<kDtype>;
  static constexpr std::uint32_t kBits = Elements::kBits;
  static constexpr std::uint32_t kCount = Elements::kCount;
  static constexpr std::uint32_t kPerRow = kCount / kTileRows;
  using Real = std::conditional_t<kBits == 64, double, float>;

  [[nodiscard]] __device__ int unit() const {
    return Moments::unit_for(bit_cast<double>(sums_.largest));
  }

  /// For fp64: takes in this tile's largest magnitude, and rescales the sums if that changes their
  /// unit.
  __device__ void rescale(std::uint64_t largest) {
    const int before = unit();
    sums_.largest = max(sums_.largest, max_of_lanes(largest));
    if (unit() == before) return;
    const double factor = power_of_two(before - unit());
    sums_.sum2 = sums_.sum2 * factor * factor;
    sums_.sum4 = sums_.sum4 * factor * factor * factor * factor;
    sketch_.multiply(factor);
  }

  __device__ void count_bins() const {
    if constexpr (kDtype == Dtype::kBFloat16) {
      if (largest_ < WarpHistogram::kCeiling) {
#pragma unroll
        for (std::uint32_t i = 0; i < kLaneWords; ++i)
          column_.count_pair_below_ceiling(elements_.word(i));
        return;
      }
    }
#pragma unroll
    for (std::uint32_t i = 0; i < kCount; ++i) {
      if constexpr (kBits == 64) {
        column_.count_bin(bin_of(bit_cast<double>(elements_.bits(i))));
      } else {
        column_.count(elements_.value(i));
      }
    }
  }

  template <bool kBins>
  __device__ void accumulate(Parts parts, TileKeys keys) {
    if (has(parts, Parts::kSketch)) {
      elements_.force_unpack();
      accumulate<kBins, true>(keys);
    } else {
      accumulate<kBins, false>(keys);
    }
  }

  /// Sums the tile in `Real`, scaled so that fourth powers fit, and adds the result to the lane's
  /// sums. The rounding does not depend on which parts are computed.
  template <bool kBins, bool kSketch>
  __device__ void accumulate(TileKeys keys) {
    Real sum2[4] = {};  // Short chains keep the rounding small.
    Real sum4[2] = {};
    Real sketch[kSketchSize] = {};
    std::uint32_t zeros = 0;
#pragma unroll
    for (std::uint32_t i = 0; i < kCount; ++i) {
      const Real x = scaled(i);
      if constexpr (kBins) {
        column_.count_below_ceiling(x);
      } else {
        zeros += zero_marks(i);
      }
      const Real square = x * x;
      sum2[i % 4] = fma(x, x, sum2[i % 4]);
      sum4[i % 2] = fma(square, square, sum4[i % 2]);
      if constexpr (kSketch) {
        Real& entry = sketch[bucket_of(i / kPerRow * kPerRow * kTileLanes + i % kPerRow)];
        entry = fma(x, Real{slot_weight(i)}, entry);
      }
    }
    if constexpr (!kBins) sums_.nonzero += kCount - zeros_in(zeros);
    const double up = kBits == 64 || Elements::kFitsHalf ? 1 : Float32Scale(largest_).up();
    sums_.sum2 = fma(double{(sum2[0] + sum2[1]) + (sum2[2] + sum2[3])}, up * up, sums_.sum2);
    sums_.sum4 = fma(double{sum4[0] + sum4[1]}, (up * up) * (up * up), sums_.sum4);
    if constexpr (kSketch)
      sketch_.add(sketch, up * weight(keys), keys.bucket_xor() ^ bucket_of(lane() * kPerRow));
  }

  [[nodiscard]] __device__ Real scaled(std::uint32_t i) const {
    if constexpr (kBits == 64) {
      return bit_cast<double>(elements_.bits(i)) * power_of_two(-unit());
    } else if constexpr (Elements::kFitsHalf) {
      return elements_.value(i);
    } else {
      return elements_.scaled(i, Float32Scale(largest_).down());
    }
  }

  /// A value whose sum over all elements `zeros_in` turns into the number of zeros. Narrow types
  /// are compared in pairs, where a zero gives 0xffff in its half. With `low` and `high` zeros in
  /// the two halves, the negated masks add up to low + (high - low) * 2^16.
  [[nodiscard]] __device__ std::uint32_t zero_marks(std::uint32_t i) const {
    if constexpr (kBits == 64) {
      return (elements_.bits(i) & Elements::F::kMagnitude) == 0 ? 1 : 0;
    } else if constexpr (kBits == 32) {
      std::uint32_t one = 0;  // 1.0F or 0.0F. An addition shifts it down to 1 or 0 for free.
      asm("set.eq.f32.f32 %0, %1, 0f00000000;" : "=r"(one) : "r"(elements_.bits(i)));
      return one >> 29;
    } else {
      return i % 2 == 0 ? -__heq2_mask(elements_.pair(i / 2), bit_cast<__half2>(0U)) : 0;
    }
  }
  __device__ static std::uint32_t zeros_in(std::uint32_t marks) {
    return kBits > 16 ? marks : (2 * marks + (marks >> 16)) & 0xffff;
  }

  /// The tile's weight times the lane's sign.
  __device__ static float weight(TileKeys keys) {
    constexpr std::uint32_t kNegative = [] {
      std::uint32_t lanes = 0;
      for (std::uint32_t i = 0; i < kTileLanes; ++i) lanes |= (lane_weight(i) < 0 ? 1U : 0U) << i;
      return lanes;
    }();
    return __uint_as_float(__float_as_uint(keys.weight()) ^ kNegative >> lane() << 31);
  }

  Elements elements_;
  LaneSums& sums_;
  WarpSketch& sketch_;
  WarpHistogram::Column column_;
  std::uint32_t largest_ = 0;  ///< This tile's largest magnitude, as fp32 bits. Unused for fp64.
};

}  // namespace sdcwatch::detail
