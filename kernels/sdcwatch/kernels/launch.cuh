#pragma once

// The arguments of the kernels that scan and record.

#include <sdcwatch/evidence/overhead.hpp>
#include <sdcwatch/kernels/ring.cuh>
#include <sdcwatch/scan/detail/sample.hpp>
#include <sdcwatch/scan/summary.hpp>

namespace sdcwatch::detail {

inline constexpr std::uint32_t kScanWarps = 8;  ///< In a block.

/// One tensor of a launch. The work is counted in *units*, each the time in which a block reads one
/// tile with every warp, so that blocks get equal shares of any mix of sizes.
///
/// A *small* tensor is never split among blocks. It takes one warp for every `kWarpTiles` tiles,
/// and shares a *round* of the block with the neighbours that have the same `first_unit`.
struct ScanItem {
  static constexpr std::uint32_t kWarpTiles = 4;
  static constexpr std::uint32_t kRoundUnits = 4;   ///< What a round of small tensors counts for.
  static constexpr std::uint32_t kFinishUnits = 2;  ///< What finishing a large one counts for.

  Tensor tensor;
  std::uint64_t tiles;  ///< How many are read.
  std::uint64_t first_unit;
  Label label;
  double factor;
  const void* device_factor;
  Parts parts;
  std::uint8_t element_bytes;  ///< `size_of` takes a GPU several branches.
  std::uint8_t first_warp;
  std::uint16_t stride;  ///< Of its `TileSample`.

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t position() const {
    return tensor.offset * element_bytes;
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t size_bytes() const {
    return tensor.count * element_bytes;
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE bool is_small() const {
    return tiles <= kScanWarps * kWarpTiles;
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint32_t warps() const {
    if (!is_small()) return kScanWarps;
    return tiles == 0 ? 1 : static_cast<std::uint32_t>(tiles + kWarpTiles - 1) / kWarpTiles;
  }
  /// The last unit in which a block reads some of it.
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t last_unit() const {
    return first_unit + (is_small() ? 0 : (tiles - 1) / kScanWarps);
  }
};

/// Scratch memory for launches that run one after another. Its counters start at zero.
struct Workspace {
  ScanResult* partials;     ///< Two for each block: for its first tensor and for its last.
  std::uint32_t* arrivals;  ///< One for each block: for the last tensor that starts in it.
  std::uint32_t* exits;     ///< Blocks of the running launch that are done.
  std::uint64_t* launches;  ///< Finished launches, not counting those of graphs.
  std::uint64_t* launches_on_host;
  std::uint64_t* began_ns;  ///< When the running launch started.

  /// Tells the host that one more launch is done with this workspace.
  __device__ void count_launch() const {
    on_system(*launches_on_host).store(++*launches, ::cuda::memory_order_release);
  }
};

/// What a monitor's scans leave in device memory for later kernels. It starts as zeros.
struct ScanNotes {
  /// One more than the last step in which a gradient or the loss was not finite, or an activation
  /// had a NaN. Gradients under a loss scaler do not count.
  std::uint64_t non_finite_step;
  std::uint64_t busy_ns[kCostParts];  ///< The running time of all finished launches.
};

struct ScanLaunch {
  static constexpr std::uint32_t kInlineItems = 32;

  const ScanItem* table;  ///< In device memory. Null if the items are inline.
  std::uint32_t item_count;
  std::uint64_t units_per_block;
  Workspace workspace;

  Summary* results;  ///< One for each item, or null.
  DeviceRing ring;   ///< Unused if it has no `claims`.
  ScanNotes* notes;  ///< Set along with the ring.
  CostPart cost_part;
  Label first;  ///< For a table: the step and sequence of all items, and the base of their order.

  // A graph repeats its arguments, so what changes between replays is in device memory.
  const std::uint64_t* step;  ///< Null if the label has it.
  std::uint32_t* replays;     ///< Null outside graphs.

  ScanItem inline_items[kInlineItems];

  [[nodiscard]] __device__ const ScanItem* items() const {
    return table != nullptr ? table : inline_items;
  }
  [[nodiscard]] __device__ std::uint64_t step_of(const ScanItem& item) const {
    if (step != nullptr) return *step;
    return table != nullptr ? first.step : item.label.step;
  }
  [[nodiscard]] __device__ TileSample sample_of(const ScanItem& item) const {
    return {item.tensor, item.stride, item.stride == 1 ? 0 : step_of(item)};
  }
};
static_assert(sizeof(ScanLaunch) <= 4096, "the limit on a kernel's arguments before CUDA 12.1");

}  // namespace sdcwatch::detail
