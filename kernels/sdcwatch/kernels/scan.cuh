#pragma once

// The fused scan of a list of tensors, in one launch.
//
// The tensors' units lie end to end, and each block takes an equal stretch. A tensor within one
// stretch is finished by that block. For any other, each block leaves a partial result, and the
// last to arrive merges them in the order of the blocks: no floating-point atomics, and no waiting.

#include <sdcwatch/kernels/block.cuh>
#include <sdcwatch/kernels/lane_values.cuh>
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
  __device__ explicit BlockScanner(const ScanLaunch& launch) : launch_(launch) {}

  __device__ void run() {
    // Bin 0 is found by subtraction, so its rows are never read and need no clearing.
    for (std::uint32_t row = kFirstRow + 1 + warp(); row < kHistogramRows; row += kWarps) {
      shared().rows[row][lane()] = 0;
    }
    if (threadIdx.x == 0) {
      shared().item = find(begin());
      if (blockIdx.x == 0) *launch_.workspace.began_ns = device_ns();
    }
    __syncthreads();
    while (index() < launch_.item_count &&
           items()[index()].first_unit < begin() + launch_.units_per_block) {
      scan_item(items()[index()]);
      __syncthreads();
      collect_histogram(has(items()[index()].parts, Parts::kHistogram));
      __syncthreads();
      if (merge_partials(items()[index()])) publish(items()[index()], index());
      __syncthreads();
      if (threadIdx.x == 0) ++shared().item;
      __syncthreads();
    }
    if (threadIdx.x == 0) leave();
  }

 private:
  struct Storage {
    RowCounters rows;
    ThreadMoments<Policy::kThreads> moments;
    typename BlockTotals<Policy::kThreads>::Storage reduce;
    Record record;
    std::uint32_t item;  // Here, and not in a register, for the sake of the hot loop.
    bool is_last;
  };

  static constexpr std::uint32_t kWarps = Policy::kThreads / kTileLanes;

  __device__ static Storage& shared() {
    __shared__ Storage storage;
    return storage;
  }
  __device__ static std::uint32_t warp() { return threadIdx.x / kTileLanes; }
  __device__ static std::uint32_t lane() { return threadIdx.x % kTileLanes; }
  __device__ static ScanResult& result() { return shared().record.result; }
  [[nodiscard]] __device__ const ScanItem* items() const {
    return launch_.table != nullptr ? launch_.table : launch_.inline_items;
  }

  __device__ static std::uint32_t index() { return shared().item; }
  [[nodiscard]] __device__ std::uint64_t begin() const {
    return blockIdx.x * launch_.units_per_block;
  }

  /// Leaves the totals of this block's part of a tensor in the result.
  __device__ void scan_item(const ScanItem& item) const {
    const std::uint64_t first = begin() > item.first_unit ? begin() - item.first_unit : 0;
    const std::uint64_t last =
        min(begin() + launch_.units_per_block - item.first_unit, item.tiles());
    const std::uint64_t skipped = sample_of(item).first_tile;
    const Counts counts = dispatch(item.tensor.dtype, [&](auto tag) {
      return scan_tiles<decltype(tag)::kValue>(item, skipped + (first + warp()) * item.stride,
                                               skipped + last * item.stride);
    });
    const Totals mine{0,           counts.digest,  counts.nans,
                      counts.infs, counts.nonzero, shared().moments.load()};
    BlockTotals<Policy::kThreads>::merge(mine, shared().reduce, result().totals);
  }

  [[nodiscard]] __device__ std::uint64_t step_of(const ScanItem& item) const {
    if (launch_.step != nullptr) return *launch_.step;
    return launch_.table != nullptr ? launch_.first.step : item.label.step;
  }

  [[nodiscard]] __device__ TileSample sample_of(const ScanItem& item) const {
    return {item.tensor, item.stride, item.stride == 1 ? 0 : step_of(item)};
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

  template <Dtype kDtype>
  __device__ static Counts scan_tiles(const ScanItem& item, std::uint64_t first,
                                      std::uint64_t last) {
    const Parts parts = item.parts;
    const std::uint32_t own_key = lane_key(lane());
    const float own_weight = lane_weight(lane());

    Counts counts{};
    shared().moments.store({});
    for (WarpWalk walk(item, first, last, kWarps * item.stride); walk.has_tile(); walk.advance()) {
      LaneTile tile;
      walk.load(tile);
      const TileKeys keys = walk.keys();
      if (has(parts, Parts::kDigest)) counts.digest += tile.digest(own_key) * keys.digest_key();
      if (!has(parts, Parts::kMoments)) continue;
      LaneValues<kDtype>(tile).add_to(counts, shared().moments, keys, own_weight,
                                      has(parts, Parts::kHistogram), shared().rows);
    }
    LaneValues<kDtype>::finish(counts, shared().moments);
    return counts;
  }

  /// Moves the row counters into the result's bins, and leaves them zero.
  __device__ void collect_histogram(bool wanted) const {
    for (std::uint32_t bin = warp(); bin < kHistogramBins; bin += kWarps) {
      std::uint32_t count = 0;
      const std::uint32_t end = bin + 1 == kHistogramBins ? kHistogramRows : kFirstRow + bin + 1;
      for (std::uint32_t row = kFirstRow + bin; wanted && bin != 0 && row < end; ++row) {
        count += shared().rows[row][lane()];
        shared().rows[row][lane()] = 0;
      }
      count = __reduce_add_sync(~0U, count);
      if (lane() == 0) result().histogram[bin] = count;
    }
  }

  /// Leaves this block's part of a tensor. True in the last block to do so, which then has it all.
  [[nodiscard]] __device__ bool merge_partials(const ScanItem& item) const {
    const auto first = static_cast<std::uint32_t>(item.first_unit / launch_.units_per_block);
    const auto last = static_cast<std::uint32_t>((item.end_unit() - 1) / launch_.units_per_block);
    if (first == last) return true;
    const auto partial = [&](std::uint32_t block) -> ScanResult& {
      return launch_.workspace.partials[2 * block + (block == first ? 1 : 0)];
    };
    if (warp() == 0) {
      copy_by_warp(partial(blockIdx.x), result());
      __syncwarp();
      if (lane() == 0)
        shared().is_last = arrive(launch_.workspace.arrivals[first], last - first + 1);
    }
    __syncthreads();
    if (!shared().is_last) return false;

    Totals mine{};
    for (std::uint32_t block = first + threadIdx.x; block <= last; block += Policy::kThreads) {
      mine.merge(partial(block).totals);
    }
    BlockTotals<Policy::kThreads>::merge(mine, shared().reduce, result().totals);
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
      result().finish(sample_of(item).elements, item.parts);
      extrapolate(result(), item.tensor.count);
      if (launch_.ring.claims != nullptr) {
        label(item);
        note_non_finite(shared().record);
      }
    }
    __syncwarp();
    if (launch_.results != nullptr) copy_by_warp(launch_.results[index], result());
    if (launch_.ring.claims != nullptr) launch_.ring.push_by_warp(shared().record);
  }

  __device__ void label(const ScanItem& item) const {
    Label& label = shared().record.label = item.label;
    if (launch_.table != nullptr) {
      label.sequence = launch_.first.sequence;
      label.order += launch_.first.order;
    }
    label.step = step_of(item);
    if (launch_.replays != nullptr) {
      label.replay = *launch_.replays;
      label.flags |= kCaptured;
    }
    shared().record.time_ns = device_ns();
    const Dtype factor_type = label.kind == Kind::kGradient ? Dtype::kFloat32 : item.tensor.dtype;
    shared().record.factor =
        item.device_factor == nullptr ? item.factor : value_at(item.device_factor, factor_type);
  }

  /// Inf in an activation may be a mask's.
  __device__ void note_non_finite(const Record& record) const {
    const Label& label = record.label;
    const Totals& totals = record.result.totals;
    if ((label.kind > Kind::kActivation && label.kind != Kind::kLoss) ||
        (label.flags & kScaled) != 0)
      return;
    if (totals.nan_count != 0 || (totals.inf_count != 0 && label.kind != Kind::kActivation))
      on_device(launch_.notes->non_finite_step).store(label.step + 1, ::cuda::memory_order_relaxed);
  }

  __device__ void leave() const {
    if (!arrive(*launch_.workspace.exits, gridDim.x)) return;
    if (launch_.notes != nullptr) {
      on_device(launch_.notes->busy_ns[static_cast<int>(launch_.cost_part)])
          .fetch_add(device_ns() - *launch_.workspace.began_ns, ::cuda::memory_order_relaxed);
    }
    if (launch_.replays != nullptr) {
      ++*launch_.replays;
    } else {
      launch_.workspace.count_launch();
    }
  }

  const ScanLaunch& launch_;
};

template <class Policy>
__global__ void __launch_bounds__(Policy::kThreads, Policy::kBlocksPerSm)
    scan_kernel(const __grid_constant__ ScanLaunch launch) {
  BlockScanner<Policy>(launch).run();
}

}  // namespace sdcwatch::detail
