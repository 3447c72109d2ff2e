#pragma once

// The vector operations in which simd_scan.inl is written, implemented with AVX2. A number in a
// name is the width of the lanes in bits.

#include <immintrin.h>

#include <sdcwatch/scan/detail/tiles.hpp>

#define SDCWATCH_SIMD __attribute__((target("avx2,fma,f16c,popcnt"))) inline

namespace sdcwatch::detail::avx2 {

using Ints = __m256i;
using Floats = __m256;

// clang-format off
SDCWATCH_SIMD Ints load_ints(const void* p) { return _mm256_loadu_si256(static_cast<const Ints*>(p)); }
SDCWATCH_SIMD void store_ints(void* p, Ints a) { _mm256_storeu_si256(static_cast<Ints*>(p), a); }
SDCWATCH_SIMD Ints splat32(std::uint32_t x) { return _mm256_set1_epi32(static_cast<int>(x)); }
SDCWATCH_SIMD Ints splat128(__m128i a) { return _mm256_broadcastsi128_si256(a); }
SDCWATCH_SIMD Ints bit_and(Ints a, Ints b) { return _mm256_and_si256(a, b); }
SDCWATCH_SIMD Ints bit_or(Ints a, Ints b) { return _mm256_or_si256(a, b); }
SDCWATCH_SIMD Ints bit_xor(Ints a, Ints b) { return _mm256_xor_si256(a, b); }
SDCWATCH_SIMD Ints add8(Ints a, Ints b) { return _mm256_add_epi8(a, b); }
SDCWATCH_SIMD Ints add64(Ints a, Ints b) { return _mm256_add_epi64(a, b); }
SDCWATCH_SIMD Ints add8_saturating(Ints a, Ints b) { return _mm256_adds_epu8(a, b); }
SDCWATCH_SIMD Ints signed_min8(Ints a, Ints b) { return _mm256_min_epi8(a, b); }
SDCWATCH_SIMD Ints min8(Ints a, Ints b) { return _mm256_min_epu8(a, b); }
SDCWATCH_SIMD Ints min16(Ints a, Ints b) { return _mm256_min_epu16(a, b); }
SDCWATCH_SIMD Ints min32(Ints a, Ints b) { return _mm256_min_epu32(a, b); }
SDCWATCH_SIMD Ints max16(Ints a, Ints b) { return _mm256_max_epu16(a, b); }
SDCWATCH_SIMD Ints max32(Ints a, Ints b) { return _mm256_max_epu32(a, b); }
SDCWATCH_SIMD Ints high8_of16(Ints a) { return _mm256_srli_epi16(a, 8); }
SDCWATCH_SIMD Ints high16_of32(Ints a) { return _mm256_srli_epi32(a, 16); }
SDCWATCH_SIMD Ints high32_of64(Ints a) { return _mm256_shuffle_epi32(a, 0xf5); }
SDCWATCH_SIMD Ints high_bytes(Ints a, Ints b) { return _mm256_blendv_epi8(high8_of16(a), b, splat32(0xff00ff00)); }
SDCWATCH_SIMD Ints high_halves(Ints a, Ints b) { return _mm256_blend_epi16(high16_of32(a), b, 0xaa); }
SDCWATCH_SIMD Ints mul32_to64(Ints a, Ints b) { return _mm256_mul_epu32(a, b); }
SDCWATCH_SIMD Ints sum8_to64(Ints a) { return _mm256_sad_epu8(a, _mm256_setzero_si256()); }
SDCWATCH_SIMD Ints look_up8(Ints table, Ints index) { return _mm256_shuffle_epi8(table, index); }
SDCWATCH_SIMD int count_top_bits8(Ints a) { return __builtin_popcount(static_cast<unsigned>(_mm256_movemask_epi8(a))); }

SDCWATCH_SIMD Floats load_floats(const void* p) { return _mm256_loadu_ps(static_cast<const float*>(p)); }
SDCWATCH_SIMD void store_floats(void* p, Floats a) { _mm256_storeu_ps(static_cast<float*>(p), a); }
SDCWATCH_SIMD Floats splat(float x) { return _mm256_set1_ps(x); }
SDCWATCH_SIMD Floats plus(Floats a, Floats b) { return _mm256_add_ps(a, b); }
SDCWATCH_SIMD Floats mul(Floats a, Floats b) { return _mm256_mul_ps(a, b); }
SDCWATCH_SIMD Floats mul_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
SDCWATCH_SIMD Floats load_fp16(const void* p) { return _mm256_cvtph_ps(_mm_loadu_si128(static_cast<const __m128i*>(p))); }
// clang-format on

SDCWATCH_SIMD Floats even_bf16(Ints a) { return _mm256_castsi256_ps(_mm256_slli_epi32(a, 16)); }
SDCWATCH_SIMD Floats odd_bf16(Ints a) {
  return _mm256_castsi256_ps(bit_and(a, splat32(0xffff0000)));
}

/// Lane `i` of the result is lane `i ^ mask`.
SDCWATCH_SIMD Floats swap_lanes(Floats a, std::uint32_t mask) {
  const Ints lanes = _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7);
  return _mm256_permutevar8x32_ps(a, bit_xor(lanes, splat32(mask)));
}

/// A full adder on every bit: adds `a` and `b` to `sum`, and returns the carry.
SDCWATCH_SIMD Ints carry_save_add(Ints& sum, Ints a, Ints b) {
  const Ints odd = bit_xor(a, b);
  const Ints carry = bit_or(bit_and(a, b), bit_and(odd, sum));
  sum = bit_xor(odd, sum);
  return carry;
}

SDCWATCH_SIMD std::uint32_t largest32(Ints a) {
  __m128i x = _mm_max_epu32(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
  x = _mm_max_epu32(x, _mm_shuffle_epi32(x, 0x4e));
  x = _mm_max_epu32(x, _mm_shuffle_epi32(x, 0xb1));
  return static_cast<std::uint32_t>(_mm_cvtsi128_si32(x));
}

SDCWATCH_SIMD std::uint64_t total64(Ints a) {
  const __m128i x = _mm_add_epi64(_mm256_castsi256_si128(a), _mm256_extracti128_si256(a, 1));
  return static_cast<std::uint64_t>(_mm_cvtsi128_si64(_mm_add_epi64(x, _mm_unpackhi_epi64(x, x))));
}

/// Converts each lane of `a` to double, multiplies it by `factor`, and adds it to its entry of
/// `sums`.
SDCWATCH_SIMD void add_scaled(double* sums, Floats a, double factor) {
  const __m256d times = _mm256_set1_pd(factor);
  const __m256d low = _mm256_cvtps_pd(_mm256_castps256_ps128(a));
  const __m256d high = _mm256_cvtps_pd(_mm256_extractf128_ps(a, 1));
  _mm256_storeu_pd(sums, _mm256_fmadd_pd(low, times, _mm256_loadu_pd(sums)));
  _mm256_storeu_pd(sums + 4, _mm256_fmadd_pd(high, times, _mm256_loadu_pd(sums + 4)));
}

#include <sdcwatch/scan/detail/simd_scan.inl>

}  // namespace sdcwatch::detail::avx2

#undef SDCWATCH_SIMD
