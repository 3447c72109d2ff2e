#pragma once

// The vector operations in which simd_scan.inl is written, implemented with AVX-512 F and BW.

#include <sdcwatch/scan/detail/avx2.hpp>

// Tests set this to AVX2, to run the code below on emulated intrinsics.
#ifndef SDCWATCH_DETAIL_AVX512_TARGET
#define SDCWATCH_DETAIL_AVX512_TARGET "avx512f,avx512bw,avx2,fma,f16c,popcnt"
#endif
#define SDCWATCH_SIMD __attribute__((target(SDCWATCH_DETAIL_AVX512_TARGET))) inline

// GCC 12's AVX-512 intrinsics warn about their own undefined pass-through operands.
#if !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

namespace sdcwatch::detail::avx512 {

using Ints = __m512i;
using Floats = __m512;

// clang-format off
SDCWATCH_SIMD Ints load_ints(const void* p) { return _mm512_loadu_si512(p); }
SDCWATCH_SIMD void store_ints(void* p, Ints a) { _mm512_storeu_si512(p, a); }
SDCWATCH_SIMD Ints splat32(std::uint32_t x) { return _mm512_set1_epi32(static_cast<int>(x)); }
SDCWATCH_SIMD Ints splat128(__m128i a) { return _mm512_broadcast_i32x4(a); }
SDCWATCH_SIMD Ints bit_and(Ints a, Ints b) { return _mm512_and_si512(a, b); }
SDCWATCH_SIMD Ints bit_xor(Ints a, Ints b) { return _mm512_xor_si512(a, b); }
SDCWATCH_SIMD Ints add8(Ints a, Ints b) { return _mm512_add_epi8(a, b); }
SDCWATCH_SIMD Ints add64(Ints a, Ints b) { return _mm512_add_epi64(a, b); }
SDCWATCH_SIMD Ints add8_saturating(Ints a, Ints b) { return _mm512_adds_epu8(a, b); }
SDCWATCH_SIMD Ints signed_min8(Ints a, Ints b) { return _mm512_min_epi8(a, b); }
SDCWATCH_SIMD Ints min8(Ints a, Ints b) { return _mm512_min_epu8(a, b); }
SDCWATCH_SIMD Ints min16(Ints a, Ints b) { return _mm512_min_epu16(a, b); }
SDCWATCH_SIMD Ints min32(Ints a, Ints b) { return _mm512_min_epu32(a, b); }
SDCWATCH_SIMD Ints max16(Ints a, Ints b) { return _mm512_max_epu16(a, b); }
SDCWATCH_SIMD Ints max32(Ints a, Ints b) { return _mm512_max_epu32(a, b); }
SDCWATCH_SIMD Ints high8_of16(Ints a) { return _mm512_srli_epi16(a, 8); }
SDCWATCH_SIMD Ints high16_of32(Ints a) { return _mm512_srli_epi32(a, 16); }
SDCWATCH_SIMD Ints high32_of64(Ints a) { return _mm512_srli_epi64(a, 32); }
SDCWATCH_SIMD Ints high_bytes(Ints a, Ints b) { return _mm512_ternarylogic_epi32(high8_of16(a), b, splat32(0xff00ff00), 0xf8); }
SDCWATCH_SIMD Ints high_halves(Ints a, Ints b) { return _mm512_ternarylogic_epi32(high16_of32(a), b, splat32(0xffff0000), 0xf8); }
SDCWATCH_SIMD Ints mul32_to64(Ints a, Ints b) { return _mm512_mul_epu32(a, b); }
SDCWATCH_SIMD Ints sum8_to64(Ints a) { return _mm512_sad_epu8(a, _mm512_setzero_si512()); }
SDCWATCH_SIMD Ints look_up8(Ints table, Ints index) { return _mm512_shuffle_epi8(table, index); }
SDCWATCH_SIMD int count_top_bits8(Ints a) { return __builtin_popcountll(_mm512_movepi8_mask(a)); }

SDCWATCH_SIMD Floats load_floats(const void* p) { return _mm512_loadu_ps(p); }
SDCWATCH_SIMD void store_floats(void* p, Floats a) { _mm512_storeu_ps(p, a); }
SDCWATCH_SIMD Floats splat(float x) { return _mm512_set1_ps(x); }
SDCWATCH_SIMD Floats plus(Floats a, Floats b) { return _mm512_add_ps(a, b); }
SDCWATCH_SIMD Floats mul(Floats a, Floats b) { return _mm512_mul_ps(a, b); }
SDCWATCH_SIMD Floats mul_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
SDCWATCH_SIMD Floats load_fp16(const void* p) { return _mm512_cvtph_ps(avx2::load_ints(p)); }

SDCWATCH_SIMD __m256i low_half(Ints a) { return _mm512_castsi512_si256(a); }
SDCWATCH_SIMD __m256i high_half(Ints a) { return _mm512_extracti64x4_epi64(a, 1); }
SDCWATCH_SIMD std::uint32_t largest32(Ints a) { return avx2::largest32(avx2::max32(low_half(a), high_half(a))); }
SDCWATCH_SIMD std::uint64_t total64(Ints a) { return avx2::total64(avx2::add64(low_half(a), high_half(a))); }
// clang-format on

SDCWATCH_SIMD Floats even_bf16(Ints a) { return _mm512_castsi512_ps(_mm512_slli_epi32(a, 16)); }
SDCWATCH_SIMD Floats odd_bf16(Ints a) {
  return _mm512_castsi512_ps(bit_and(a, splat32(0xffff0000)));
}

/// Lane `i` of the result is lane `i ^ mask`.
SDCWATCH_SIMD Floats swap_lanes(Floats a, std::uint32_t mask) {
  const Ints lanes = _mm512_set_epi32(15, 14, 13, 12, 11, 10, 9, 8, 7, 6, 5, 4, 3, 2, 1, 0);
  return _mm512_permutexvar_ps(bit_xor(lanes, splat32(mask)), a);
}

/// A full adder on every bit: adds `a` and `b` to `sum`, and returns the carry.
SDCWATCH_SIMD Ints carry_save_add(Ints& sum, Ints a, Ints b) {
  const Ints carry = _mm512_ternarylogic_epi32(sum, a, b, 0xe8);  // Majority.
  sum = _mm512_ternarylogic_epi32(sum, a, b, 0x96);               // Parity.
  return carry;
}

SDCWATCH_SIMD void add_scaled(double* sums, Floats a, double factor) {
  const Ints bits = _mm512_castps_si512(a);
  avx2::add_scaled(sums, _mm256_castsi256_ps(low_half(bits)), factor);
  avx2::add_scaled(sums + 8, _mm256_castsi256_ps(high_half(bits)), factor);
}

#include <sdcwatch/scan/detail/simd_scan.inl>

}  // namespace sdcwatch::detail::avx512

#if !defined(__clang__)
#pragma GCC diagnostic pop
#endif
#undef SDCWATCH_SIMD
