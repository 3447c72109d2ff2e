#pragma once

// The arguments of the scan kernel. scan.cuh explains how a launch divides its work.

#include <sdcwatch/evidence/overhead.hpp>
#include <sdcwatch/kernels/ring.cuh>
#include <sdcwatch/scan/detail/sample.hpp>
#include <sdcwatch/scan/summary.hpp>

namespace sdcwatch::detail {

inline constexpr std::uint32_t kScanWarps = 8;  ///< The warps in a block.

/// One tensor of a launch.
///
/// Work is measured in *units*, so that blocks get equal shares of any mix of sizes. A unit is the
/// time in which a block reads one tile with each of its warps.
///
/// A *small* tensor is never split among blocks. It takes one warp for every `kWarpTiles` tiles,
/// and shares a *round* of the block with the neighbouring items that have the same `first_unit`.
struct ScanItem {
  static constexpr std::uint32_t kWarpTiles = 4;
  static constexpr std::uint32_t kRoundUnits = 4;   ///< The cost of a round of small tensors.
  static constexpr std::uint32_t kFinishUnits = 2;  ///< The cost of finishing a large tensor.

  Tensor tensor;
  std::uint64_t tiles;  ///< How many tiles are read.
  std::uint64_t first_unit;
  Label label;
  double factor;              ///< For `Record::factor`.
  const void* device_factor;  ///< If not null, the factor is read from here instead.
  Parts parts;
  std::uint8_t element_bytes;  ///< Stored, since `size_of` costs a GPU several branches.
  std::uint8_t first_warp;     ///< The first of the block's warps that scan this tensor.
  std::uint16_t stride;        ///< Every `stride`-th tile is read; see `TileSample`.

  /// The byte offset of this shard in the whole tensor.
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
  /// The last unit in which a block reads part of this tensor.
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t last_unit() const {
    return first_unit + (is_small() ? 0 : (tiles - 1) / kScanWarps);
  }
};

/// Scratch memory, which launches share if they run one after another. Its counters start at zero.
struct Workspace {
  ScanResult* partials;     ///< Two per block: for the first and the last tensor that it reads.
  std::uint32_t* arrivals;  ///< Per block: for the last tensor that starts in it.
  std::uint32_t* exits;     ///< How many blocks of the running launch have finished.
  std::uint64_t* launches;  ///< Finished launches, not counting those of graphs.
  std::uint64_t* launches_on_host;  ///< A copy of `launches` in mapped host memory.
  std::uint64_t* began_ns;          ///< When the running launch started.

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

/// The kernel's one argument. A short list of tensors is passed inline, and a long one as a table.
struct ScanLaunch {
  static constexpr std::uint32_t kInlineItems = 32;

  const ScanItem* table;  ///< In device memory. Null if the items are inline.
  std::uint32_t item_count;
  std::uint64_t units_per_block;
  Workspace workspace;

  Summary* results;  ///< One for each item, or null.
  DeviceRing ring;   ///< Receives a record for each item, unless `claims` is null.
  ScanNotes* notes;  ///< Set along with the ring.
  CostPart cost_part;
  Label first;  ///< With a table: all items' step and sequence, and the base of their order.

  // A CUDA graph repeats its arguments, so what changes between its launches is in device memory.
  const std::uint64_t* step;  ///< Null if the step is in the label.
  std::uint32_t* replays;     ///< Counts the graph's launches. Null outside graphs.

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
