// The vector scan's floating-point pass over a tile, which sums the moments and the sketch.
// simd_scan.inl includes it.

/// The weights and the bucket permutation with which one tile enters the sketch.
struct SketchKeys {
  const float* weights;
  float tile_weight;
  std::uint32_t bucket_xor;
};

/// The sketch weights for bf16, in the order that the loop needs. One load of bf16 yields two
/// vectors of floats: the even elements, and then the odd ones.
inline const float* paired_weights() noexcept {
  alignas(64) static const auto table = [] {
    std::array<float, kTileBytes / 2> weights{};
    for (std::size_t index = 0; index < weights.size(); ++index) {
      const std::size_t within = index % (2 * kFloatLanes);
      weights[index - within + within % 2 * kFloatLanes + within / 2] = element_weights<2>()[index];
    }
    return weights;
  }();
  return table.data();
}

/// Accumulates the moments and the sketch over the tiles of a scan. It keeps a sum for each vector
/// lane, and adds the lanes together only in `total`.
template <bool kBf16>
class MomentSums {
 public:
  /// Adds a tile whose elements are all finite. `largest` is its largest magnitude, as fp32 bits,
  /// and `ahead` is memory to prefetch.
  SDCWATCH_SIMD void add(const std::byte* tile, const std::byte* ahead, std::uint32_t largest,
                         const SketchKeys& keys, bool with_sketch) {
    largest_ = std::max(largest_, largest);
    // Scaling costs a multiplication, and those are the bottleneck. So only extreme magnitudes are
    // scaled.
    if (const auto top = bit_cast<float>(largest); top < 0x1p-20F || top > 0x1p24F)
      return add_tile<true, true>(tile, ahead, Float32Scale(largest), keys);
    const Float32Scale none(bit_cast<std::uint32_t>(1.0F));
    with_sketch ? add_tile<false, true>(tile, ahead, none, keys)
                : add_tile<false, false>(tile, ahead, none, keys);
  }

  [[nodiscard]] SDCWATCH_SIMD Moments total() const {
    Moments moments{bit_cast<float>(largest_), 0, 0, {}};
    for (std::uint32_t lane = 0; lane < kFloatLanes; ++lane) {
      moments.sum2 += sum2_[lane];
      moments.sum4 += sum4_[lane];
      moments.sketch[bucket_of(kBf16 ? 2 * lane : lane)] += sketch_[lane];
    }
    return moments;
  }

 private:
  static constexpr std::size_t kLoads = kTileBytes / sizeof(Ints);
  static constexpr std::size_t kPerLoad = kBf16 ? 2 * kFloatLanes : kFloatLanes;
  static constexpr std::size_t kUnroll = kBf16 ? 4 : 8;

  /// The index of each load's first element, sorted by bucket, so that consecutive loads share
  /// accumulators.
  static constexpr auto kLoadsByBucket = [] {
    std::array<std::uint16_t, kLoads> order{};
    std::size_t next = 0;
    for (std::uint32_t bucket = 0; bucket < kSketchSize; ++bucket) {
      for (std::uint32_t first = 0; first < kLoads * kPerLoad; first += kPerLoad) {
        if (bucket_of(first) == bucket) order[next++] = static_cast<std::uint16_t>(first);
      }
    }
    return order;
  }();

  /// Moves each lane's sum to the lane whose bucket differs from its own by `change`.
  SDCWATCH_SIMD static Floats rebucket(Floats sums, std::uint32_t change) {
    return swap_lanes(sums, kBf16 ? (change >> 1 | change << 2) % kSketchSize : change);
  }

  template <bool kScaled, bool kSketch>
  SDCWATCH_SIMD void add_tile(const std::byte* tile, const std::byte* ahead, Float32Scale scale,
                              const SketchKeys& keys) {
    const Floats down = splat(scale.down());
    const Floats zero = splat(0);
    const float* weights = keys.weights;
    const std::uint16_t* order = kLoadsByBucket.data();
    Floats sum2 = zero;
    Floats sum4[4] = {zero, zero, zero, zero};
    Floats sketch = zero;
    for (std::uint32_t bucket = 0; bucket < kSketchSize; ++bucket) {
      // Short chains of additions hide latency and keep the rounding small.
      Floats run2[2] = {zero, zero};
      Floats run[2] = {zero, zero};
      for (std::size_t done = 0; done < kLoads / kSketchSize; done += kUnroll, order += kUnroll) {
        SDCWATCH_SIMD_UNROLL
        for (std::size_t k = 0; k < 8; ++k) {
          if (k % (8 / kUnroll * kLoads / 32) == 0) __builtin_prefetch(ahead), ahead += 64;
          const std::size_t first = order[kBf16 ? k / 2 : k];
          const std::size_t half = kBf16 ? k % 2 : 0;
          Floats x = !kBf16      ? load_floats(tile + 4 * first)
                     : half == 0 ? even_bf16(load_ints(tile + 2 * first))
                                 : odd_bf16(load_ints(tile + 2 * first));
          if constexpr (kScaled) x = mul(x, down);
          const Floats square = mul(x, x);
          run2[k % 2] = plus(run2[k % 2], square);
          sum4[k % 4] = mul_add(square, square, sum4[k % 4]);
          if constexpr (kSketch)
            run[k % 2] = mul_add(x, load_floats(weights + first + half * kFloatLanes), run[k % 2]);
        }
      }
      sum2 = plus(sum2, plus(run2[0], run2[1]));
      if constexpr (kSketch) {
        const Floats both = plus(run[0], kBf16 ? rebucket(run[1], 1) : run[1]);
        sketch = plus(sketch, rebucket(both, bucket ^ keys.bucket_xor));
      }
    }
    const double up = scale.up();
    add_scaled(sum2_, sum2, up * up);
    add_scaled(sum4_, plus(plus(sum4[0], sum4[1]), plus(sum4[2], sum4[3])), (up * up) * (up * up));
    if constexpr (kSketch) add_scaled(sketch_, sketch, up * keys.tile_weight);
  }

  alignas(64) double sum2_[kFloatLanes] = {};
  alignas(64) double sum4_[kFloatLanes] = {};
  alignas(64) double sketch_[kFloatLanes] = {};
  std::uint32_t largest_ = 0;
};
