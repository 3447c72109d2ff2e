#pragma once

// The fused scan of a list of tensors, in one launch.
//
// The tensors' units lie end to end, and each block takes an equal stretch. A tensor within one
// stretch is finished by that block. For any other, each block leaves a partial result, and the
// last to arrive merges them in the order of the blocks: no floating-point atomics, and no waiting.

#include <sdcwatch/kernels/block.cuh>
#include <sdcwatch/kernels/launch.cuh>
#include <sdcwatch/kernels/tile.cuh>

namespace sdcwatch::detail {

struct ScanPolicy {
  static constexpr int kThreads = 256;
  static constexpr int kBlocksPerSm = 2;  // 64 KiB of loads in flight on each SM.
};

template <class Policy>
class BlockScanner {
 public:
  struct Storage {
    RowCounters rows;
    typename BlockTotals<Policy::kThreads>::Storage reduce;
    Record record;
    bool is_last;
  };

  __device__ BlockScanner(const ScanLaunch& launch, Storage& shared) : launch_(launch), shared_(shared) {}

  __device__ void run() {
    // Bin 0 is found by subtraction, so its rows are never read and need no clearing.
    for (std::uint32_t row = kFirstRow + 1 + warp(); row < kHistogramRows; row += kWarps) {
      shared_.rows[row][lane()] = 0;
    }
    const std::uint64_t begin = blockIdx.x * launch_.units_per_block;
    const std::uint64_t end = begin + launch_.units_per_block;
    for (std::uint32_t i = find(begin); i < launch_.item_count && items()[i].first_unit < end; ++i) {
      __syncthreads();
      const ScanItem& item = items()[i];
      const std::uint64_t first = begin > item.first_unit ? begin - item.first_unit : 0;
      const Totals mine = scan_tiles(item, first, min(end - item.first_unit, item.tiles()));
      BlockTotals<Policy::kThreads>::merge(mine, shared_.reduce, result().totals);
      __syncthreads();
      collect_histogram(has(item.parts, Parts::kHistogram));
      __syncthreads();
      if ((item.first_unit >= begin && item.end_unit() <= end) || merge_partials(item)) publish(item, i);
    }
    __syncthreads();
    if (threadIdx.x == 0) leave();
  }

 private:
  static constexpr std::uint32_t kWarps = Policy::kThreads / kTileLanes;

  __device__ static std::uint32_t warp() { return threadIdx.x / kTileLanes; }
  __device__ static std::uint32_t lane() { return threadIdx.x % kTileLanes; }
  [[nodiscard]] __device__ ScanResult& result() const { return shared_.record.result; }
  [[nodiscard]] __device__ const ScanItem* items() const {
    return launch_.table != nullptr ? launch_.table : launch_.inline_items;
  }

  /// The item that holds `unit`.
  [[nodiscard]] __device__ std::uint32_t find(std::uint64_t unit) const {
    std::uint32_t low = 0;
    for (std::uint32_t high = launch_.item_count; high - low > 1;) {
      const std::uint32_t middle = low + (high - low) / 2;
      (items()[middle].first_unit <= unit ? low : high) = middle;
    }
    return low;
  }

  [[nodiscard]] __device__ Totals scan_tiles(const ScanItem& item, std::uint64_t first, std::uint64_t last) const {
    const auto* data = static_cast<const std::byte*>(item.tensor.data);
    const auto size = static_cast<std::int64_t>(item.tensor.size_bytes());
    const std::uint64_t position = item.position();
    const Dtype dtype = item.tensor.dtype;
    const Parts parts = item.parts;
    const std::uint32_t own_key = lane_key(lane());
    const float own_weight = lane_weight(lane());
    RowCounters* rows = has(parts, Parts::kHistogram) ? &shared_.rows : nullptr;

    Totals totals{};
    for (std::uint64_t index = first + warp(); index < last; index += kWarps) {
      LaneTile tile;
      tile.load(data, size, static_cast<std::int64_t>(index * kTileBytes - position % kTileBytes));
      const TileKeys keys(position / kTileBytes + index);
      if (has(parts, Parts::kDigest)) totals.digest += tile.digest(own_key) * keys.digest_key();
      if (!has(parts, Parts::kMoments)) continue;
      dispatch(dtype, [&](auto tag) {
        LaneValues<decltype(tag)::kValue>(tile).add_to(totals, keys, own_weight, rows);
      });
    }
    return totals;
  }

  /// Moves the row counters into the result's bins, and leaves them zero.
  __device__ void collect_histogram(bool wanted) const {
    for (std::uint32_t bin = warp(); bin < kHistogramBins; bin += kWarps) {
      std::uint32_t count = 0;
      const std::uint32_t end = bin + 1 == kHistogramBins ? kHistogramRows : kFirstRow + bin + 1;
      for (std::uint32_t row = kFirstRow + bin; wanted && bin != 0 && row < end; ++row) {
        count += shared_.rows[row][lane()];
        shared_.rows[row][lane()] = 0;
      }
      count = __reduce_add_sync(~0U, count);
      if (lane() == 0) result().histogram[bin] = count;
    }
  }

  /// Leaves this block's part of a tensor. True in the last block to do so, which then has it all.
  [[nodiscard]] __device__ bool merge_partials(const ScanItem& item) const {
    const auto first = static_cast<std::uint32_t>(item.first_unit / launch_.units_per_block);
    const auto last = static_cast<std::uint32_t>((item.end_unit() - 1) / launch_.units_per_block);
    const auto partial = [&](std::uint32_t block) -> ScanResult& {
      return launch_.workspace.partials[2 * block + (block == first ? 1 : 0)];
    };
    if (warp() == 0) {
      copy_by_warp(partial(blockIdx.x), result());
      __syncwarp();
      if (lane() == 0) shared_.is_last = arrive(launch_.workspace.arrivals[first], last - first + 1);
    }
    __syncthreads();
    if (!shared_.is_last) return false;

    Totals mine{};
    for (std::uint32_t block = first + threadIdx.x; block <= last; block += Policy::kThreads) {
      mine.merge(partial(block).totals);
    }
    BlockTotals<Policy::kThreads>::merge(mine, shared_.reduce, result().totals);
    if (has(item.parts, Parts::kHistogram)) {
      static_assert(kHistogramBins == kTileLanes);
      unsigned long long count = 0;
#pragma unroll 8
      for (std::uint32_t block = first + warp(); block <= last; block += kWarps) {
        if (block != blockIdx.x) count += partial(block).histogram[lane()];
      }
      atomicAdd(reinterpret_cast<unsigned long long*>(&result().histogram[lane()]), count);
    }
    __syncthreads();
    return true;
  }

  /// True for the last of `expected` arrivals, which sees what the others wrote before theirs.
  __device__ static bool arrive(std::uint32_t& counter, std::uint32_t expected) {
    if (on_device(counter).fetch_add(1, ::cuda::memory_order_acq_rel) + 1 != expected) return false;
    on_device(counter).store(0, ::cuda::memory_order_relaxed);
    return true;
  }

  __device__ void publish(const ScanItem& item, std::uint32_t index) const {
    if (warp() != 0) return;
    if (lane() == 0) {
      result().finish(item.tensor.count, item.parts);
      if (launch_.results == nullptr) label(item);
    }
    __syncwarp();
    if (launch_.results != nullptr) return copy_by_warp(launch_.results[index], result());
    launch_.ring.push_by_warp(shared_.record);
  }

  __device__ void label(const ScanItem& item) const {
    Label& label = shared_.record.label = item.label;
    if (launch_.table != nullptr) {
      label.step = launch_.first.step;
      label.sequence = launch_.first.sequence;
      label.order += launch_.first.order;
    }
    if (launch_.step != nullptr) label.step = *launch_.step;
    if (launch_.replays != nullptr) {
      label.replay = *launch_.replays;
      label.flags |= kCaptured;
    }
    shared_.record.factor = item.device_factor == nullptr ? item.factor : value_at(item.device_factor, item.tensor.dtype);
  }

  __device__ void leave() const {
    if (!arrive(*launch_.workspace.exits, gridDim.x)) return;
    if (launch_.replays != nullptr) {
      ++*launch_.replays;
    } else {
      launch_.workspace.count_launch();
    }
  }

  const ScanLaunch& launch_;
  Storage& shared_;
};

template <class Policy>
__global__ void __launch_bounds__(Policy::kThreads, Policy::kBlocksPerSm)
    scan_kernel(const __grid_constant__ ScanLaunch launch) {
  __shared__ typename BlockScanner<Policy>::Storage shared;
  BlockScanner<Policy>(launch, shared).run();
}

}  // namespace sdcwatch::detail
