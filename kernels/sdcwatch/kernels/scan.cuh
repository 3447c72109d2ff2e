#pragma once

// The fused scan of a list of tensors, in one launch.
//
// The tensors' units lie end to end, and each block takes an equal stretch, a round at a time. A
// round is up to eight small tensors, or the block's part of a large one. Each warp scans its tiles
// alone, and the first warp of each tensor merges their sums and publishes them. Where a tensor
// spans several stretches, each block leaves a partial result, and the last to arrive merges them
// in a fixed order: no floating-point atomics, and no waiting.

#include <sdcwatch/kernels/launch.cuh>
#include <sdcwatch/kernels/merge.cuh>
#include <sdcwatch/kernels/publish.cuh>
#include <sdcwatch/kernels/warp_scan.cuh>

namespace sdcwatch::detail {

struct ScanPolicy {
  static constexpr int kThreads = kScanWarps * kTileLanes;
  static constexpr int kBlocksPerSm = 2;  // 64 KiB of loads in flight on each SM.
};

/// The work of one block of `scan_kernel`.
class BlockScanner {
 public:
  __device__ explicit BlockScanner(const ScanLaunch& launch) : launch_(launch) {}

  __device__ void run() const {
    if (threadIdx.x == 0 && blockIdx.x == 0) *launch_.workspace.began_ns = device_ns();
    std::uint32_t next = first_item();
    while (uniform(next < launch_.item_count && launch_.items()[next].first_unit < end())) {
      const std::uint32_t index = assign_item(next);
      const ScanItem& item = launch_.items()[index];
      const std::uint32_t member = warp() - item.first_warp;
      if (uniform(member < item.warps()))
        reduce_lanes(item, scan_tiles(item, tiles_of(item, member), own()), own());
      finish(launch_, index);
    }
    __syncthreads();
    if (threadIdx.x == 0) count_exit();
  }

 private:
  __device__ static WarpStorage& storage(std::uint32_t of_warp) {
    __shared__ WarpStorage all[kScanWarps];  // All of the 48 KiB that a kernel may declare.
    return all[of_warp];
  }
  __device__ static WarpStorage& own() { return storage(warp()); }

  [[nodiscard]] __device__ std::uint64_t begin() const {
    return blockIdx.x * launch_.units_per_block;
  }
  [[nodiscard]] __device__ std::uint64_t end() const { return begin() + launch_.units_per_block; }

  /// The first item that reaches this block's stretch. The lanes test 32 items at once, so each
  /// iteration narrows the search 32 times.
  [[nodiscard]] __device__ std::uint32_t first_item() const {
    if (blockIdx.x == 0) return 0;
    std::uint32_t passed = 0;
    const int highest = 31 - __clz(static_cast<int>((launch_.item_count - 1) | 1));
#pragma unroll 1
    for (int shift = highest / 5 * 5; shift >= 0; shift -= 5) {
      const std::uint32_t candidate = passed + ((lane() + 1) << shift) - 1;
      const bool is_before =
          candidate < launch_.item_count && launch_.items()[candidate].last_unit() < begin();
      passed += __popc(__ballot_sync(kAllLanes, is_before)) << shift;
    }
    return passed;
  }

  /// Returns this warp's item in the round that starts with item `next`, and advances `next` to the
  /// following round. A spare warp gets the round's last item.
  [[nodiscard]] __device__ std::uint32_t assign_item(std::uint32_t& next) const {
    const std::uint32_t first = next;
    std::uint32_t first_warp = 0;
    if (lane() < kScanWarps && first + lane() < launch_.item_count)
      first_warp = launch_.items()[first + lane()].first_warp;
    const std::uint32_t size =
        __ffs(static_cast<int>(__ballot_sync(kAllLanes, first_warp == 0) >> 1));
    next += size;
    return first + __popc(__ballot_sync(kAllLanes, lane() < size && first_warp <= warp())) - 1;
  }

  /// The tiles that the `member`-th of an item's warps reads. For a small tensor they depend only
  /// on its size, so its sums have the same bits in any launch.
  [[nodiscard]] __device__ TileRun tiles_of(const ScanItem& item, std::uint32_t member) const {
    const std::uint64_t skipped = launch_.sample_of(item).first_tile;
    if (item.is_small()) {
      const std::uint32_t first = member * ScanItem::kWarpTiles;
      return {skipped + first * item.stride, item.stride,
              min(static_cast<std::uint32_t>(item.tiles) - first, ScanItem::kWarpTiles)};
    }
    const std::uint64_t first = (max(begin(), item.first_unit) - item.first_unit) * kScanWarps;
    const std::uint64_t last = min((end() - item.first_unit) * kScanWarps, item.tiles);
    return {skipped + (first + member) * item.stride, kScanWarps * item.stride,
            static_cast<std::uint32_t>((last - first + kScanWarps - 1 - member) / kScanWarps)};
  }

  /// Merges and publishes the results of a round. All threads call it. It is not inlined, because
  /// the compiler would then compute its addresses early, and spill registers in the scan's loop.
  __device__ __noinline__ static void finish(const ScanLaunch& launch, std::uint32_t index) {
    const ScanItem& item = launch.items()[index];
    merge_warps(item);
    if (BlockScanner(launch).merge_blocks(item) && warp() == item.first_warp)
      publish(launch, index, own().record);
  }

  /// Merges the results of an item's warps into that of the first. All threads call it.
  __device__ static void merge_warps(const ScanItem& item) {
    __syncthreads();
    if (warp() == item.first_warp && item.warps() > 1) {
      const auto member = [](std::uint32_t i) -> const ScanResult& {
        return storage(warp() + i).record.result;
      };
      merge_by_warp<1>(item, item.warps(), member, own().record.result);
    }
    __syncthreads();
  }

  /// For a tensor that spans several blocks, stores this block's partial result, and in the last
  /// block to arrive merges them all. Returns whether this block now has the tensor's whole result.
  [[nodiscard]] __device__ bool merge_blocks(const ScanItem& item) const {
    if (item.is_small() || (item.first_unit >= begin() && item.last_unit() < end())) return true;
    const auto first = static_cast<std::uint32_t>(item.first_unit / launch_.units_per_block);
    const auto blocks =
        static_cast<std::uint32_t>(item.last_unit() / launch_.units_per_block) - first + 1;
    const auto partial = [&](std::uint32_t i) -> ScanResult& {
      return launch_.workspace.partials[2 * (first + i) + (i == 0 ? 1 : 0)];
    };
    bool is_last = false;
    if (warp() == 0) {
      copy_by_warp(partial(blockIdx.x - first), own().record.result);
      __syncwarp();
      if (lane() == 0) is_last = arrive(launch_.workspace.arrivals[first], blocks);
    }
    if (__syncthreads_or(is_last) == 0) return false;

    const auto share = [&](std::uint32_t i) -> const ScanResult& {
      return partial(i * kScanWarps + warp());
    };
    merge_by_warp<8>(item, (blocks + kScanWarps - 1 - warp()) / kScanWarps, share,
                     own().record.result);
    merge_warps(item);
    return true;
  }

  /// True for the last of `expected` arrivals, which sees what the others wrote before theirs.
  __device__ static bool arrive(std::uint32_t& counter, std::uint32_t expected) {
    if (on_device(counter).fetch_add(1, ::cuda::memory_order_acq_rel) + 1 != expected) return false;
    on_device(counter).store(0, ::cuda::memory_order_relaxed);
    return true;
  }

  /// Counts this block as finished. The last block records the launch's duration and its
  /// completion.
  __device__ void count_exit() const {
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
  BlockScanner(launch).run();
}

}  // namespace sdcwatch::detail
