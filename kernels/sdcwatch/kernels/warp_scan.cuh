#pragma once

// One warp's share of a scan: the loop over its tiles, and the reduction of its lanes' sums. Only
// the parts that were asked for are computed.

#include <sdcwatch/kernels/lane_values.cuh>

namespace sdcwatch::detail {

/// A warp's shared memory. The record reuses the sketch's space, once the sketch has been reduced.
struct WarpStorage {
  WarpHistogram histogram;
  union {
    WarpSketch sketch;
    Record record;
  };
};

/// Scans the tiles in `run`. Returns this lane's sums, and leaves the sketch and the histogram in
/// `storage`.
__device__ inline LaneSums scan_tiles(const ScanItem& item, TileRun run, WarpStorage& storage) {
  const Parts parts = uniform(item.parts);
  const Dtype dtype = uniform(item.tensor.dtype);
  WarpWalk walk(item, run);
  if (item.is_small()) walk.prefetch();
  if (has(parts, Parts::kSketch)) storage.sketch.clear();
  if (has(parts, Parts::kHistogram)) storage.histogram.clear();
  __syncwarp();

  const std::uint32_t own_key = has(parts, Parts::kDigest) ? opaque(lane_key(lane())) : 0;
  LaneSums sums{};
#pragma unroll 1
  for (; walk.has_tile(); walk.advance()) {
    LaneTile tile;
    walk.load(tile);
    TileKeys keys{};
    if (has(parts, Parts::kDigest) || has(parts, Parts::kSketch)) keys = walk.keys();
    if (has(parts, Parts::kDigest)) sums.digest += tile.digest(own_key) * keys.digest_key();
    if (!has(parts, Parts::kMoments)) continue;
    dispatch(dtype, [&](auto tag) {
      LaneValues<decltype(tag)::kValue>(tile, sums, storage.sketch, storage.histogram)
          .add(parts, keys);
    });
  }
  return sums;
}

/// Reduces the lanes' sums, and stores the warp's raw result in `storage.record.result`. Parts that
/// were not asked for are zeros.
__device__ inline void reduce_lanes(const ScanItem& item, const LaneSums& sums,
                                    WarpStorage& storage) {
  const Parts parts = uniform(item.parts);
  __syncwarp();
  const double entry = has(parts, Parts::kSketch) ? storage.sketch.total() : 0;
  std::uint32_t bin = has(parts, Parts::kHistogram) ? storage.histogram.total() : 0;
  if (lane() == 0) bin = 0;
  __syncwarp();

  Totals totals{};
  if (has(parts, Parts::kDigest)) totals.digest = sum_lanes(sums.digest);
  if (has(parts, Parts::kMoments)) {
    totals.nan_count = __reduce_add_sync(kAllLanes, sums.nans);
    totals.inf_count = __reduce_add_sync(kAllLanes, sums.infs);
    const std::uint32_t nonzero = __reduce_add_sync(kAllLanes, sums.nonzero);
    // For fp16 and fp8 with a histogram, the bins count the non-zeros; see `LaneSums::nonzero`.
    totals.zero_count = nonzero != 0 ? nonzero : __reduce_add_sync(kAllLanes, bin);
    const std::uint32_t largest =
        __reduce_max_sync(kAllLanes, static_cast<std::uint32_t>(sums.largest));
    totals.moments.abs_max = item.tensor.dtype == Dtype::kFloat64
                                 ? bit_cast<double>(sums.largest)
                                 : widen_exactly(__uint_as_float(largest));
    totals.moments.sum2 = sum_lanes(sums.sum2);
    totals.moments.sum4 = sum_lanes(sums.sum4);
  }

  ScanResult& result = storage.record.result;
  if (lane() == 0) {
    *reinterpret_cast<std::uint64_t*>(&result) = 0;  // The padding after `parts`.
    result.totals = totals;
  }
  __syncwarp();
  if (lane() % WarpSketch::kLanesPerEntry == 0)
    result.totals.moments.sketch[lane() / WarpSketch::kLanesPerEntry] = entry;
  result.histogram[lane()] = bin;
}

}  // namespace sdcwatch::detail
