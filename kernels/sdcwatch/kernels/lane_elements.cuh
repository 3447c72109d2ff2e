#pragma once

// Decodes the words that a lane has loaded into elements of one type. Conversions and products are
// written in PTX, because `--use_fast_math` would otherwise flush subnormals to zero.

#include <cuda_fp16.h>

#include <sdcwatch/kernels/tile.cuh>

namespace sdcwatch::detail {

/// Converts to double, and keeps subnormals.
__device__ inline double widen_exactly(float a) {
  double wide = 0;
  asm("cvt.f64.f32 %0, %1;" : "=d"(wide) : "f"(a));
  return wide;
}

/// A view of a `LaneTile` as `kCount` elements of `kDtype`.
template <Dtype kDtype>
class LaneElements {
 public:
  using F = Format<kDtype>;
  using Bits = typename F::Bits;
  static constexpr std::uint32_t kBits = 8 * sizeof(Bits);
  static constexpr std::uint32_t kCount = kLaneWords * 32 / kBits;
  /// True for fp16 and fp8, whose values are all exact in fp16. Their fourth powers are then normal
  /// fp32 numbers or zero, and need no scaling.
  static constexpr bool kFitsHalf = F::kBias <= 15;

  __device__ explicit LaneElements(LaneTile& tile) : words_(tile.words) {}

  /// Counts the elements that are not finite, and replaces them by zeros. Returns the largest
  /// magnitude that is left.
  __device__ Bits make_finite(std::uint32_t& nans, std::uint32_t& infs) {
    constexpr bool kAsHalves = kBits <= 16 && kDtype != Dtype::kFloat8E4M3;
    constexpr Bits kLimit = kDtype == Dtype::kBFloat16 ? Bits(0x7c00) : F::kNonFinite;
    Bits found = largest<kAsHalves>();
    if (found >= kLimit) {
      force_unpack();
      zero_non_finite(nans, infs);
      found = largest<kFitsHalf && kAsHalves>();
    }
    force_unpack();
    return found;
  }

  /// Makes the compiler unpack the words again in the next pass. If it kept the unpacked elements,
  /// registers would spill.
  __device__ void force_unpack() {
#pragma unroll
    for (std::uint32_t i = 0; i < kLaneWords; ++i) asm volatile("" : "+r"(words_[i]));
  }

  [[nodiscard]] __device__ std::uint32_t word(std::uint32_t i) const { return words_[i]; }

  [[nodiscard]] __device__ Bits bits(std::uint32_t i) const {
    if constexpr (kBits == 64) {
      return std::uint64_t{words_[2 * i + 1]} << 32 | words_[2 * i];
    } else {
      return static_cast<Bits>(words_[i * kBits / 32] >> (i * kBits % 32));
    }
  }

  /// Elements `2 * i` and `2 * i + 1`, as fp16. bf16 is not converted but keeps its bits, which is
  /// enough to test for zero.
  [[nodiscard]] __device__ __half2 pair(std::uint32_t i) const {
    if constexpr (kBits == 16) {
      return bit_cast<__half2>(words_[i]);
    } else {
      return to_halves(words_[i / 2], i % 2 != 0);
    }
  }

  [[nodiscard]] __device__ static float to_float(Bits bits) {
    if constexpr (!kFitsHalf) {
      return __uint_as_float(std::uint32_t{bits} << (32 - kBits));
    } else if constexpr (kBits == 16) {
      return __half2float(__ushort_as_half(bits));
    } else {
      return __low2float(to_halves(bits, false));
    }
  }

  [[nodiscard]] __device__ float value(std::uint32_t i) const {
    if constexpr (kFitsHalf) {
      return i % 2 == 0 ? __low2float(pair(i / 2)) : __high2float(pair(i / 2));
    } else {
      return to_float(bits(i));
    }
  }

  /// Element `i` times `down`, which is a power of two. For bf16, the bits of `down` are also the
  /// bf16 pair (0, down), so one product of pairs both scales the element and widens it to fp32.
  [[nodiscard]] __device__ float scaled(std::uint32_t i, float down) const {
    if constexpr (kDtype == Dtype::kBFloat16) {
      std::uint32_t pair = words_[i / 2];
      if (i % 2 == 0)
        asm("{ .reg .b16 low, high; mov.b32 {low, high}, %0; mov.b32 %0, {low, low}; }"
            : "+r"(pair));
      asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(pair) : "r"(__float_as_uint(down)), "r"(0));
      return __uint_as_float(pair);
    } else {
      float product = 0;
      asm("mul.rn.f32 %0, %1, %2;" : "=f"(product) : "f"(value(i)), "f"(down));
      return product;
    }
  }

 private:
  // Masks within a 32-bit word: one element, each element's lowest bit, and each sign. fp64 does
  // not use them.
  static constexpr auto kElement = static_cast<std::uint32_t>(static_cast<Bits>(~Bits{0}));
  static constexpr std::uint32_t kOnes = ~0U / kElement;
  static constexpr std::uint32_t kSigns = kOnes * (kElement / 2 + 1);

  /// Converts the lower or the upper two fp8 elements of a word to fp16.
  __device__ static __half2 to_halves(std::uint32_t word, bool upper) {
    if constexpr (kDtype == Dtype::kFloat8E5M2) {
      return bit_cast<__half2>(__byte_perm(word, 0, upper ? 0x3424 : 0x1404));
    } else {
      std::uint32_t pair = 0;
#if __CUDA_ARCH__ >= 890
      std::uint16_t two[2] = {};
      asm("mov.b32 {%0, %1}, %2;" : "=h"(two[0]), "=h"(two[1]) : "r"(word));
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(two[upper ? 1 : 0]));
      return bit_cast<__half2>(pair);
#else
      // Extends the signs, moves the exponents into fp16's field, and rebiases them by 2^8.
      asm("prmt.b32 %0, %1, 0, %2;" : "=r"(pair) : "r"(word), "r"(upper ? 0xb3a2 : 0x9180));
      return __hmul2(bit_cast<__half2>(pair << 7 & 0xbf80bf80), bit_cast<__half2>(0x5c005c00));
#endif
    }
  }

  /// The bits of the largest magnitude.
  ///
  /// Magnitudes in any float layout are ordered like their bits. So narrow types are compared two
  /// at a time, as if they were fp16 (`kAsHalves`) or bf16. That holds up to 0x7c00 or 0x7f80;
  /// larger bits read as NaN, and give a result of all ones. An fp8 element is compared in the top
  /// byte of a half, where the lower byte only breaks ties.
  template <bool kAsHalves>
  [[nodiscard]] __device__ Bits largest() const {
    if constexpr (kBits == 64) {
      Bits found = 0;
#pragma unroll
      for (std::uint32_t i = 0; i < kCount; ++i) found = max(found, bits(i) & F::kMagnitude);
      return found;
    } else {
      std::uint32_t found = 0;
#pragma unroll
      for (std::uint32_t i = 0; i < kLaneWords; ++i) {
        // A comparison of bf16 cannot drop the signs for free.
        const std::uint32_t word = kBits == 32 || kAsHalves ? words_[i] : words_[i] & ~kSigns;
        found = larger<kAsHalves>(found, word);
        if constexpr (kBits == 8) found = larger<kAsHalves>(found, word << 8);
      }
      if constexpr (kBits < 32) found = max(found, found << 16) >> (32 - kBits);
      return static_cast<Bits>(found);
    }
  }

  /// One step of `largest`: the maximum in each half or in the whole word, which propagates NaN.
  template <bool kAsHalves>
  __device__ static std::uint32_t larger(std::uint32_t found, std::uint32_t word) {
    if constexpr (kBits == 32) {
      asm("{ .reg .b32 t; abs.f32 t, %1; max.NaN.f32 %0, %0, t; }" : "+r"(found) : "r"(word));
    } else if constexpr (kAsHalves) {
      asm("{ .reg .b32 t; abs.f16x2 t, %1; max.NaN.f16x2 %0, %0, t; }" : "+r"(found) : "r"(word));
    } else {
      asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(found) : "r"(word));
    }
    return found;
  }

  /// Counts the NaNs and Infs, and replaces them by zeros. All elements of a word are tested at
  /// once: adding a constant to a magnitude carries into the sign bit if the magnitude has reached
  /// the bound.
  __device__ void zero_non_finite(std::uint32_t& nans, std::uint32_t& infs) {
    std::uint32_t all = 0;
    std::uint32_t not_numbers = 0;
    if constexpr (kBits == 64) {
#pragma unroll
      for (std::uint32_t i = 0; i < kCount; ++i) {
        const bool finite = F::is_finite(bits(i));
        all += finite ? 0 : 1;
        not_numbers += finite || F::is_inf(bits(i)) ? 0 : 1;
        if (!finite) words_[2 * i] = words_[2 * i + 1] = 0;
      }
    } else {
      constexpr std::uint32_t kFirstNan = F::kNonFinite + (F::is_inf(F::kNonFinite) ? 1 : 0);
#pragma unroll
      for (std::uint32_t& word : words_) {
        const std::uint32_t magnitudes = word & ~kSigns;
        const std::uint32_t marks = (magnitudes + (kSigns - F::kNonFinite * kOnes)) & kSigns;
        all += __popc(marks);
        not_numbers += __popc((magnitudes + (kSigns - kFirstNan * kOnes)) & kSigns);
        word &= ~((marks >> (kBits - 1)) * kElement);
      }
    }
    nans += not_numbers;
    infs += all - not_numbers;
  }

  std::uint32_t (&words_)[kLaneWords];
};

}  // namespace sdcwatch::detail
