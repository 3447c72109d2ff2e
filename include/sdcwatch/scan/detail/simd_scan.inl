// The vectorised scan, written once for both instruction sets. avx2.hpp and avx512.hpp each include
// it in their own namespace, because a function template cannot take its instruction set as a
// parameter.
//
// Each tile is read from memory once and then from L1, in two passes. The integer pass finds the
// digest and the largest magnitude. The floating-point pass scales the elements by that magnitude,
// so that their fourth powers cannot overflow. Both passes prefetch, to keep memory busy
// throughout.

#ifndef SDCWATCH_SIMD_UNROLL
#ifdef __NVCC__
#define SDCWATCH_SIMD_UNROLL  // Its front end rejects the pragma.
#else
#define SDCWATCH_SIMD_UNROLL _Pragma("GCC unroll 8")
#endif
#endif

inline constexpr std::size_t kFloatLanes = sizeof(Floats) / 4;

SDCWATCH_SIMD Ints splat8(std::uint32_t x) { return splat32((x & 255) * 0x01010101); }
SDCWATCH_SIMD __m128i load128(const void* p) {
  return _mm_loadu_si128(static_cast<const __m128i*>(p));
}
SDCWATCH_SIMD std::uint32_t largest16(Ints a) {
  return largest32(max32(bit_and(a, splat32(0xffff)), high16_of32(a)));
}
SDCWATCH_SIMD std::uint32_t smallest8(Ints a) {
  return 255 - (largest16(bit_xor(min8(a, high8_of16(a)), splat8(255))) & 255);
}

#include <sdcwatch/scan/detail/simd_histogram.inl>
#include <sdcwatch/scan/detail/simd_moments.inl>

/// Accumulates the digest of one tile, before it is multiplied by the tile's key.
struct WordSum {
  Ints sum;

  SDCWATCH_SIMD void add(Ints words, const std::uint32_t* keys) {
    const Ints even = mul32_to64(words, load_ints(keys));
    sum = add64(sum, add64(even, mul32_to64(high32_of64(words), load_ints(keys + kTileWords))));
  }
};

/// The digest of one tile, for scans that need no other integer pass.
SDCWATCH_SIMD std::uint64_t tile_digest(const std::byte* tile, const std::byte* ahead) {
  const std::uint32_t* keys = word_keys();
  WordSum digest{splat32(0)};
  for (std::size_t at = 0; at < kTileBytes; at += sizeof(Ints)) {
    __builtin_prefetch(ahead + at);
    digest.add(load_ints(tile + at), keys + at / 4);
  }
  return total64(digest.sum);
}

/// What the integer pass finds in one tile.
struct Magnitudes {
  std::uint64_t digest;
  std::uint64_t nonzero;
  std::uint32_t largest;       ///< As fp32 bits.
  std::uint32_t lowest_index;  ///< See BinCounter::to_indices.
};

/// The integer pass over 4 KiB of fp32 or bf16. With `kHistogram`, it also writes each element's
/// histogram index to `indices`.
template <bool kBf16, bool kHistogram, bool kDigest>
SDCWATCH_SIMD Magnitudes magnitudes_of(const std::byte* tile, const std::byte* ahead,
                                       std::byte* indices) {
  const std::uint32_t* keys = word_keys();
  const Ints mask = splat32(kBf16 ? 0x7fff7fff : 0x7fffffff);
  const Ints one = splat32(kBf16 ? 0x00010001 : 1);
  WordSum digest{splat32(0)};
  Ints largest = splat32(0);
  Ints nonzero = splat32(0);  // A byte is enough: a lane sees at most 128 elements.
  Ints lowest = splat8(255);
  for (std::size_t at = 0; at < kTileBytes; at += 4 * sizeof(Ints)) {
    Ints m[4];
    SDCWATCH_SIMD_UNROLL
    for (std::size_t k = 0; k < 4; ++k) {
      const std::size_t here = at + k * sizeof(Ints);
      if (k * sizeof(Ints) % 128 == 0) __builtin_prefetch(ahead + here / 2);
      const Ints words = load_ints(tile + here);
      if constexpr (kDigest) digest.add(words, keys + here / 4);
      m[k] = bit_and(words, mask);
      largest = kBf16 ? max16(largest, m[k]) : max32(largest, m[k]);
      nonzero = add8(nonzero, kBf16 ? min16(m[k], one) : min32(m[k], one));
    }
    if constexpr (kHistogram && kBf16) {
      const Ints a = BinCounter::to_indices(high_bytes(m[0], m[1]));
      const Ints b = BinCounter::to_indices(high_bytes(m[2], m[3]));
      store_ints(indices + at / 2, a);
      store_ints(indices + at / 2 + sizeof(Ints), b);
      lowest = min8(lowest, min8(a, b));
    } else if constexpr (kHistogram) {
      const Ints a =
          BinCounter::to_indices(high_bytes(high_halves(m[0], m[1]), high_halves(m[2], m[3])));
      store_ints(indices + at / 4, a);
      lowest = min8(lowest, a);
    }
  }
  return {total64(digest.sum), total64(sum8_to64(nonzero)),
          kBf16 ? largest16(largest) << 16 : largest32(largest),
          kHistogram ? smallest8(lowest) : 255};
}

/// Converts 1,024 elements of fp16 or fp8 to fp32, which then fill one tile.
template <Dtype kDtype>
SDCWATCH_SIMD void widen(const std::byte* from, std::byte* to) {
  alignas(64) std::uint16_t halves[kTileWords];
  const void* source = from;
  if constexpr (size_of(kDtype) == 1) {
    for (std::size_t at = 0; at < kTileWords; at += 16) {
      __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load128(from + at)), 7);
      if constexpr (kDtype == Dtype::kFloat8E5M2) {
        bits = _mm256_add_epi16(bits, bits);  // e5m2 is the high byte of an fp16.
      } else {
        // With the extra copy of the sign cleared, this is an fp16 that is 256 times too small. For
        // a NaN, whose magnitude bits are all set, the carry sets that bit again, so that it stays
        // a NaN.
        bits = _mm256_andnot_si256(_mm256_set1_epi16(0x4000), bits);
        const __m256i carried = _mm256_add_epi16(bits, _mm256_set1_epi16(0x0080));
        bits = _mm256_or_si256(bits, _mm256_and_si256(carried, _mm256_set1_epi16(0x4000)));
      }
      _mm256_store_si256(reinterpret_cast<__m256i*>(halves + at), bits);
    }
    source = halves;
  }
  const Floats scale = splat(kDtype == Dtype::kFloat8E4M3 ? 256 : 1);
  for (std::size_t at = 0; at < kTileWords; at += kFloatLanes) {
    store_floats(to + 4 * at,
                 mul(load_fp16(static_cast<const std::byte*>(source) + 2 * at), scale));
  }
}

/// Runs both passes on each tile of a scan. The tiles are bf16 if `kBf16`, and otherwise fp32.
template <bool kBf16>
class TileScanner {
 public:
  SDCWATCH_SIMD explicit TileScanner(Parts parts) : parts_(parts) {}

  /// Adds 4 KiB of elements, and returns their digest, before it is multiplied by the tile's key.
  SDCWATCH_SIMD std::uint64_t add(const std::byte* tile, const std::byte* ahead,
                                  const SketchKeys& keys, Totals& totals) {
    constexpr Dtype kDtype = kBf16 ? Dtype::kBFloat16 : Dtype::kFloat32;
    constexpr std::size_t kCount = kTileBytes / size_of(kDtype);
    Magnitudes found = magnitudes(tile, ahead);
    const std::uint64_t digest = found.digest;
    if (!Format<Dtype::kFloat32>::is_finite(found.largest)) {
      copy_finite<kDtype>(tile, finite_, kCount, totals);
      tile = finite_;
      found = magnitudes(tile, ahead);
    }
    totals.zero_count += found.nonzero;
    moments_.add(tile, ahead + kTileBytes / 2, found.largest, keys, has(parts_, Parts::kSketch));
    bins_.count(indices_, kCount, found.lowest_index, found.largest >> 24);
    return digest;
  }

  SDCWATCH_SIMD void finish(ScanResult& result) {
    result.totals.moments = moments_.total();
    bins_.finish(result.histogram);
  }

 private:
  SDCWATCH_SIMD Magnitudes magnitudes(const std::byte* tile, const std::byte* ahead) {
    const bool digest = has(parts_, Parts::kDigest);
    const auto pass =
        has(parts_, Parts::kHistogram)
            ? (digest ? magnitudes_of<kBf16, true, true> : magnitudes_of<kBf16, true, false>)
            : (digest ? magnitudes_of<kBf16, false, true> : magnitudes_of<kBf16, false, false>);
    return pass(tile, ahead, indices_);
  }

  Parts parts_;
  MomentSums<kBf16> moments_;
  BinCounter bins_;
  alignas(64) std::byte indices_[kTileBytes / 2];
  alignas(64) std::byte finite_[kTileBytes];
};

/// Adds every `stride`-th tile to the raw sums in `result`. fp16 and fp8 are converted to fp32
/// first.
template <Dtype kDtype>
SDCWATCH_SIMD void scan_tiles(const Tensor& tensor, std::uint32_t stride, Parts parts,
                              ScanResult& result) noexcept {
  constexpr bool kIsBf16 = kDtype == Dtype::kBFloat16;
  constexpr bool kIsWidened = !kIsBf16 && kDtype != Dtype::kFloat32;
  const float* weights = kIsBf16 ? paired_weights() : element_weights<size_of(kDtype)>();
  TileWalk walk(tensor, stride);
  TileScanner<kIsBf16> scanner(kIsWidened ? parts & (Parts::kSketch | Parts::kHistogram) : parts);
  while (const std::byte* tile = walk.next()) {
    const TileKeys keys = walk.keys();
    std::uint64_t digest = 0;
    if (!has(parts, Parts::kMoments)) {
      digest = tile_digest(tile, walk.ahead());
    } else if constexpr (!kIsWidened) {
      digest = scanner.add(tile, walk.ahead(), {weights, keys.weight(), keys.bucket_xor()},
                           result.totals);
    } else {
      if (has(parts, Parts::kDigest)) digest = tile_digest(tile, tile);
      alignas(64) std::byte wide[kTileBytes];
      for (std::uint32_t first = 0; first < kTileBytes / size_of(kDtype); first += kTileWords) {
        widen<kDtype>(tile + std::size_t{first} * size_of(kDtype), wide);
        scanner.add(wide, walk.ahead(),
                    {weights + first, keys.weight(), keys.bucket_xor() ^ bucket_of(first)},
                    result.totals);
      }
    }
    if (has(parts, Parts::kDigest)) result.totals.digest += digest * keys.digest_key();
  }
  scanner.finish(result);
}
