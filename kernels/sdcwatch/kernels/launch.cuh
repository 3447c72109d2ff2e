#pragma once

// The arguments of the kernels that scan and record.

#include <sdcwatch/evidence/overhead.hpp>
#include <sdcwatch/kernels/ring.cuh>
#include <sdcwatch/scan/detail/sample.hpp>
#include <sdcwatch/scan/summary.hpp>

namespace sdcwatch::detail {

/// One tensor of a launch. The work is counted in *units*: its tiles, and then some that stand for
/// the cost of finishing it, so that blocks get equal shares of any mix of sizes.
struct ScanItem {
  static constexpr std::uint64_t kFinishUnits = 16;

  Tensor tensor;
  std::uint64_t first_unit;
  Label label;
  double factor;
  const void* device_factor;
  Parts parts;
  std::uint16_t stride;  ///< Of its `TileSample`.

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t position() const {
    return tensor.offset * size_of(tensor.dtype);
  }
  /// How many are read.
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t tiles() const {
    const std::uint64_t all = ceil_div(position() % kTileBytes + tensor.size_bytes(), kTileBytes);
    return stride == 1 ? all : all / stride;
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t end_unit() const {
    return first_unit + tiles() + kFinishUnits;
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
};
static_assert(sizeof(ScanLaunch) <= 4096, "the limit on a kernel's arguments before CUDA 12.1");

}  // namespace sdcwatch::detail
