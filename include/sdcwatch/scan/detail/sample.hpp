#pragma once

// Scanning only a sample of a large tensor's tiles, and estimating the statistics of the whole from
// it.

#include <sdcwatch/scan/detail/totals.hpp>

namespace sdcwatch::detail {

/// Selects every `stride`-th tile of a tensor. The first tile advances with `step`, so that every
/// tile is read within `2 * stride` steps. Unless `stride` is 1, the tensor must have offset 0 and
/// at least `stride` tiles.
struct TileSample {
  std::uint64_t first_tile = 0;
  std::uint64_t elements;  ///< How many elements the selected tiles hold.

  SDCWATCH_HOST_DEVICE TileSample(const Tensor& tensor, std::uint32_t stride,
                                  std::uint64_t step) noexcept
      : elements(tensor.count) {
    if (stride == 1) return;
    const std::uint64_t tiles = ceil_div(tensor.size_bytes(), kTileBytes);
    const std::uint64_t read = tiles / stride;
    first_tile = step % (tiles - (read - 1) * stride);
    const bool has_last_tile = first_tile + (read - 1) * stride + 1 == tiles;
    const std::uint64_t padding = has_last_tile ? tiles * kTileBytes - tensor.size_bytes() : 0;
    elements = (read * kTileBytes - padding) / size_of(tensor.dtype);
  }
};

/// Scales the finished result of a sample up to a tensor of `count` elements. The largest magnitude
/// and the counts of NaN and Inf stay as they were found.
SDCWATCH_HOST_DEVICE inline void extrapolate(ScanResult& result, std::uint64_t count) noexcept {
  Totals& totals = result.totals;
  if (totals.count == count) return;
  const double factor = static_cast<double>(count) / static_cast<double>(totals.count);
  const auto scale = [factor](std::uint64_t& found) {
    found = static_cast<std::uint64_t>(static_cast<double>(found) * factor);
  };
  totals.count = count;
  totals.moments.sum2 *= factor;
  totals.moments.sum4 *= factor;
  scale(totals.zero_count);
  if (!has(result.parts, Parts::kHistogram)) return;
  for (std::uint64_t& bin : result.histogram) scale(bin);
}

}  // namespace sdcwatch::detail
