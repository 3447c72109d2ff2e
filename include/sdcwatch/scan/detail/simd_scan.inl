// The vector scan. avx2.hpp and avx512.hpp each include it in their own namespace, since a
// function template cannot take its instruction set as a parameter.
//
// A tile is read from memory once and then from L1: first as integers, for the digest and the
// largest magnitude, then as floats scaled by that magnitude, so that no power of them overflows.
// Both passes prefetch, to keep memory busy throughout.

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

/// The digest of one tile, before its tile key.
struct WordSum {
  Ints sum;

  SDCWATCH_SIMD void add(Ints words, const std::uint32_t* keys) {
    const Ints even = mul32_to64(words, load_ints(keys));
    sum = add64(sum, add64(even, mul32_to64(high32_of64(words), load_ints(keys + 1))));
  }
};

SDCWATCH_SIMD std::uint64_t tile_digest(const std::byte* tile, const std::byte* ahead) {
  const std::uint32_t* keys = word_keys();
  WordSum digest{splat32(0)};
  for (std::size_t at = 0; at < kTileBytes; at += sizeof(Ints)) {
    __builtin_prefetch(ahead + at);
    digest.add(load_ints(tile + at), keys + at / 4);
  }
  return total64(digest.sum);
}

struct Magnitudes {
  std::uint64_t digest;
  std::uint64_t nonzero;
  std::uint32_t largest;       ///< As fp32 bits.
  std::uint32_t lowest_index;  ///< See BinCounter::to_indices.
};

/// The integer pass over a tile's worth of fp32 or bf16.
template <bool kBf16, bool kHistogram>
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
      digest.add(words, keys + here / 4);
      m[k] = bit_and(words, mask);
      largest = kBf16 ? max16(largest, m[k]) : max32(largest, m[k]);
      nonzero = add8(nonzero, kBf16 ? min16(m[k], one) : min32(m[k], one));
    }
    if constexpr (kHistogram && kBf16) {
      const Ints a = BinCounter::to_indices(m[0], m[1]);
      const Ints b = BinCounter::to_indices(m[2], m[3]);
      store_ints(indices + at / 2, a);
      store_ints(indices + at / 2 + sizeof(Ints), b);
      lowest = min8(lowest, min8(a, b));
    } else if constexpr (kHistogram) {
      const Ints a = BinCounter::to_indices(pack32_to16(high16_of32(m[0]), high16_of32(m[1])),
                                            pack32_to16(high16_of32(m[2]), high16_of32(m[3])));
      store_ints(indices + at / 4, a);
      lowest = min8(lowest, a);
    }
  }
  return {total64(digest.sum), total64(sum8_to64(nonzero)),
          kBf16 ? largest16(largest) << 16 : largest32(largest),
          kHistogram ? smallest8(lowest) : 255};
}

/// The first element of each vector, ordered by bucket, so that a run of them shares accumulators.
template <std::size_t kCount>
inline constexpr auto kVectorsByBucket = [] {
  std::array<std::uint16_t, kCount / kFloatLanes> order{};
  std::size_t next = 0;
  for (std::uint32_t bucket = 0; bucket < kSketchSize; ++bucket) {
    for (std::uint32_t first = 0; first < kCount; first += kFloatLanes) {
      if (bucket_of(first) == bucket) order[next++] = static_cast<std::uint16_t>(first);
    }
  }
  return order;
}();

/// The float pass over a tile's worth of finite fp32 or bf16.
template <bool kBf16, bool kScaled>
SDCWATCH_SIMD void add_moments(const std::byte* tile, const std::byte* ahead, const float* weights,
                               std::uint32_t largest, float tile_weight, std::uint32_t twist,
                               Moments& moments) {
  constexpr std::size_t kCount = kTileBytes / (kBf16 ? 2 : 4);
  constexpr std::size_t kRun = kCount / kFloatLanes / kSketchSize;
  const Float32Scale scale(kScaled ? largest : bit_cast<std::uint32_t>(1.0F));
  const Floats down = splat(scale.down());
  const Floats zero = splat(0);
  const std::uint16_t* order = kVectorsByBucket<kCount>.data();
  Floats sum2 = zero;
  Floats sum4[4] = {zero, zero, zero, zero};
  Floats sketch = zero;
  for (std::uint32_t bucket = 0; bucket < kSketchSize; ++bucket) {
    // Short chains of additions hide latency and keep the rounding small.
    Floats run2[2] = {zero, zero};
    Floats run[2] = {zero, zero};
    for (std::size_t done = 0; done < kRun; done += 8, order += 8) {
      SDCWATCH_SIMD_UNROLL
      for (std::size_t k = 0; k < 8; ++k) {
        if (k % (kCount / kFloatLanes / 32) == 0) __builtin_prefetch(ahead), ahead += 64;
        const std::size_t first = order[k];
        Floats x = kBf16 ? load_bf16(tile + 2 * first) : load_floats(tile + 4 * first);
        if constexpr (kScaled) x = mul(x, down);
        const Floats square = mul(x, x);
        run2[k % 2] = add(run2[k % 2], square);
        sum4[k % 4] = mul_add(square, square, sum4[k % 4]);
        run[k % 2] = mul_add(x, load_floats(weights + first), run[k % 2]);
      }
    }
    sum2 = add(sum2, add(run2[0], run2[1]));
    sketch = add(sketch, swap_lanes(add(run[0], run[1]), bucket ^ twist));
  }

  const double up = scale.up();
  moments.abs_max = std::max<double>(moments.abs_max, bit_cast<float>(largest));
  moments.sum2 += total(sum2) * (up * up);
  moments.sum4 += total(add(add(sum4[0], sum4[1]), add(sum4[2], sum4[3]))) * (up * up) * (up * up);
  float lanes[kFloatLanes];
  store_floats(lanes, sketch);
  for (std::uint32_t lane = 0; lane < kFloatLanes; ++lane) {
    moments.sketch[bucket_of(lane)] += lanes[lane] * (up * tile_weight);
  }
}

/// Widens the fp16 or fp8 elements that fill one tile as fp32.
template <Dtype kDtype>
SDCWATCH_SIMD void widen(const std::byte* from, std::byte* to) {
  alignas(64) std::uint16_t halves[kTileWords];
  const void* source = from;
  if constexpr (size_of(kDtype) == 1) {
    for (std::size_t at = 0; at < kTileWords; at += 16) {
      __m256i bits = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load128(from + at)), 7);
      if constexpr (kDtype == Dtype::kFloat8E5M2) {
        bits = _mm256_add_epi16(bits, bits);  // It is the high byte of an fp16.
      } else {
        // An fp16 that is 256 times too small, once the spare copy of the sign is cleared. That bit
        // is set instead if all the others are, which keeps a NaN a NaN.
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

class TileScanner {
 public:
  /// Adds a tile's worth of fp32 or bf16, and returns its digest before the tile key.
  template <bool kBf16>
  SDCWATCH_SIMD std::uint64_t add(const std::byte* tile, const std::byte* ahead,
                                  const float* weights, float tile_weight, std::uint32_t twist,
                                  bool histogram, Totals& totals) {
    constexpr Dtype kDtype = kBf16 ? Dtype::kBFloat16 : Dtype::kFloat32;
    constexpr std::size_t kCount = kTileBytes / size_of(kDtype);
    Magnitudes found = histogram ? magnitudes_of<kBf16, true>(tile, ahead, indices_)
                                 : magnitudes_of<kBf16, false>(tile, ahead, indices_);
    const std::uint64_t digest = found.digest;
    if (!Format<Dtype::kFloat32>::is_finite(found.largest)) {
      copy_finite<kDtype>(tile, finite_, kCount, totals);
      tile = finite_;
      found = magnitudes_of<kBf16, true>(tile, ahead, indices_);
    }
    totals.zero_count += found.nonzero;
    // The multipliers are the bottleneck, and ordinary magnitudes need no scaling.
    const auto largest = bit_cast<float>(found.largest);
    const bool ordinary = largest >= 0x1p-20F && largest <= 0x1p24F;
    (ordinary ? add_moments<kBf16, false>
              : add_moments<kBf16, true>)(tile, ahead + kTileBytes / 2, weights, found.largest,
                                          tile_weight, twist, totals.moments);
    if (histogram && found.lowest_index != 255) {
      const std::uint32_t highest = bin_of_row(static_cast<int>(found.largest >> 24)) - 1;
      bins_.count(indices_, kCount, found.lowest_index, highest);
    }
    return digest;
  }

  SDCWATCH_SIMD void finish(std::uint64_t* histogram) { bins_.finish(histogram); }

 private:
  BinCounter bins_;
  alignas(64) std::byte indices_[kTileBytes / 2];
  alignas(64) std::byte finite_[kTileBytes];
};

template <Dtype kDtype>
SDCWATCH_SIMD void scan_tiles(const Tensor& tensor, Parts parts, ScanResult& result) noexcept {
  const bool histogram = has(parts, Parts::kHistogram);
  const float* weights = element_weights<size_of(kDtype)>();
  TileWalk walk(tensor);
  TileScanner scanner;
  while (const std::byte* tile = walk.next()) {
    const TileKeys keys = walk.keys();
    std::uint64_t digest = 0;
    if (!has(parts, Parts::kMoments)) {
      digest = tile_digest(tile, walk.ahead());
    } else if constexpr (kDtype == Dtype::kFloat32 || kDtype == Dtype::kBFloat16) {
      digest = scanner.add<kDtype == Dtype::kBFloat16>(tile, walk.ahead(), weights, keys.weight(),
                                                       keys.twist(), histogram, result.totals);
    } else {
      digest = tile_digest(tile, tile);
      alignas(64) std::byte wide[kTileBytes];
      for (std::uint32_t first = 0; first < kTileBytes / size_of(kDtype); first += kTileWords) {
        widen<kDtype>(tile + std::size_t{first} * size_of(kDtype), wide);
        scanner.add<false>(wide, walk.ahead(), weights + first, keys.weight(),
                           keys.twist() ^ bucket_of(first), histogram, result.totals);
      }
    }
    if (has(parts, Parts::kDigest)) result.totals.digest += digest * keys.digest_key();
  }
  if (histogram) scanner.finish(result.histogram);
}
