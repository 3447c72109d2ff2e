#pragma once

// The scan in plain C++, for fp64 and for processors without AVX2.

#include <cmath>
#include <sdcwatch/scan/detail/tiles.hpp>

namespace sdcwatch::detail::portable {

/// The digest of one tile, before it is multiplied by the tile's key.
inline std::uint64_t tile_digest(const std::byte* tile) noexcept {
  const std::uint32_t* keys = word_keys();
  std::uint64_t sum = 0;
  for (std::size_t word = 0; word < kTileWords; ++word) {
    sum += std::uint64_t{load<std::uint32_t>(tile + 4 * word)} * keys[word];
  }
  return sum;
}

/// Adds one tile's moments, counts, sketch and histogram to the raw sums in `result`.
template <Dtype kDtype>
void add_values(const std::byte* tile, TileKeys keys, Parts parts, ScanResult& result) noexcept {
  using F = Format<kDtype>;
  constexpr std::uint32_t kCount = kTileBytes / size_of(kDtype);
  std::byte finite[kTileBytes];
  copy_finite<kDtype>(tile, finite, kCount, result.totals);
  const auto bits_at = [&](std::size_t index) {
    return load<typename F::Bits>(finite + index * size_of(kDtype));
  };

  typename F::Bits largest = 0;
  std::uint32_t nonzero = 0;
  for (std::uint32_t index = 0; index < kCount; ++index) {
    const typename F::Bits magnitude = bits_at(index) & F::kMagnitude;
    largest = std::max(largest, magnitude);
    nonzero += magnitude != 0 ? 1 : 0;
  }
  result.totals.zero_count += nonzero;
  if (has(parts, Parts::kHistogram)) {
    for (std::uint32_t i = 0; i < kCount; ++i) ++result.histogram[bin_of(F::value(bits_at(i)))];
  }

  Moments moments{F::value(largest), 0, 0, {}};
  const double scale = power_of_two(-moments.unit());
  const float* weights = element_weights<size_of(kDtype)>();
  // Independent sums, which a compiler can keep in vectors.
  double sum2[kSketchSize] = {};
  double sum4[kSketchSize] = {};
  double runs[kSketchSize][kSketchSize] = {};
  for (std::size_t first = 0; first < kCount; first += kSketchSize) {
    double* run = runs[bucket_of(static_cast<std::uint32_t>(first))];
    for (std::size_t k = 0; k < kSketchSize; ++k) {
      const double x = F::value(bits_at(first + k)) * scale;
      sum2[k] += x * x;
      sum4[k] += (x * x) * (x * x);
      run[k] += x * weights[first + k];
    }
  }
  for (std::uint32_t k = 0; k < kSketchSize; ++k) {
    moments.sum2 += sum2[k];
    moments.sum4 += sum4[k];
    for (std::uint32_t bucket = 0; bucket < kSketchSize; ++bucket) {
      moments.sketch[k ^ bucket ^ keys.bucket_xor()] += runs[bucket][k] * keys.weight();
    }
  }
  result.totals.moments.merge(moments);
}

/// Adds every `stride`-th tile to the raw sums in `result`.
template <Dtype kDtype>
void scan_tiles(const Tensor& tensor, std::uint32_t stride, Parts parts,
                ScanResult& result) noexcept {
  TileWalk walk(tensor, stride);
  while (const std::byte* tile = walk.next()) {
    if (has(parts, Parts::kDigest)) {
      result.totals.digest += tile_digest(tile) * walk.keys().digest_key();
    }
    if (has(parts, Parts::kMoments)) add_values<kDtype>(tile, walk.keys(), parts, result);
  }
}

}  // namespace sdcwatch::detail::portable
