#pragma once

// The host side of the scan kernel: lays out a list of tensors as work for the blocks, and launches
// the kernel. kernels/launch.cuh defines items, units and rounds.

#include <sdcwatch/cuda/detail/workspaces.cuh>
#include <sdcwatch/kernels/scan.cuh>
#include <sdcwatch/monitor/detail/record/device.hpp>

namespace sdcwatch::detail {

static_assert(ScanLaunch::kInlineItems == kTensorsPerLaunch);

/// The item for one tensor, which `lay_out` has yet to place.
inline ScanItem item_for(const Request& request) noexcept {
  ScanItem item{.tensor = request.tensor,
                .tiles = 0,
                .first_unit = 0,
                .label = request.label,
                .factor = request.factor,
                .device_factor = request.device_factor,
                .parts = parts_for(request.tensor.dtype, request.parts),
                .element_bytes = static_cast<std::uint8_t>(size_of(request.tensor.dtype)),
                .first_warp = 0,
                .stride = request.stride};
  if (item.tensor.count == 0) return item;
  item.tiles = ceil_div(item.position() % kTileBytes + item.size_bytes(), kTileBytes);
  if (item.stride != 1) item.tiles /= item.stride;
  return item;
}

/// Fills `items` for `requests`, assigns each its units and warps, and returns the total number of
/// units. Small tensors share rounds only if there are more tensors than blocks, because a short
/// list finishes soonest when it is spread over the whole GPU.
inline std::uint64_t lay_out(std::span<const Request> requests, std::uint32_t max_blocks,
                             ScanItem* items) noexcept {
  const std::uint64_t most_in_round = ceil_div(requests.size(), max_blocks);
  std::uint64_t units = 0;
  std::uint32_t in_round = 0;
  std::uint32_t free_warps = 0;
  for (const Request& request : requests) {
    ScanItem& item = *items++ = item_for(request);
    if (item.warps() <= free_warps && in_round < most_in_round) {
      item.first_unit = units - ScanItem::kRoundUnits;
    } else {
      item.first_unit = units;
      units = item.is_small() ? units + ScanItem::kRoundUnits
                              : item.last_unit() + 1 + ScanItem::kFinishUnits;
      in_round = 0;
      free_warps = kScanWarps;
    }
    item.first_warp = static_cast<std::uint8_t>(kScanWarps - free_warps);
    free_warps -= item.warps();
    ++in_round;
  }
  return units;
}

/// A list that was laid out once and copied to the GPU, so that a launch needs only a pointer to
/// it.
struct ItemTable final : DeviceList {
  SetUp::Array<ScanItem> items;
  std::uint32_t count = 0;
  std::uint64_t units = 0;
  int device = 0;
  CostPart cost_part = CostPart::kOther;
};

/// Launches scans on one GPU. Thread-safe.
class Launcher {
 public:
  Launcher(const SetUp& set_up, int device)
      : device_(device),
        max_blocks_(resident_blocks(device)),
        workspaces_(set_up, max_blocks_),
        replays_(set_up.array<std::uint32_t>(kMaxCaptured)) {}

  [[nodiscard]] int device() const noexcept { return device_; }
  [[nodiscard]] bool has_captured() const noexcept { return captured_ != 0; }
  [[nodiscard]] Workspaces& workspaces() noexcept { return workspaces_; }
  [[nodiscard]] const Workspaces& workspaces() const noexcept { return workspaces_; }

  /// Lays out `requests` and copies them to the GPU. It allocates, and waits for the copy.
  [[nodiscard]] ItemTable upload(std::span<const Request> requests) const {
    if (requests.size() > kMaxItems) {
      throw ConfigError(
          fmt::format("a list may have {} tensors, but this has {}", kMaxItems, requests.size()));
    }
    std::vector<ScanItem> items(requests.size());
    ItemTable table;
    table.units = lay_out(requests, max_blocks_, items.data());
    table.count = static_cast<std::uint32_t>(items.size());
    table.device = device_;
    if (items.empty()) return table;
    table.items = SetUp(device_).array(items.size(), items.data());
    table.cost_part = cost_part_of(items[0].label.kind);
    return table;
  }

  /// Scans `requests`, with one launch for every `kInlineItems` of them. The caller has set in
  /// `launch` where the results go. If `stream` is being captured, `graph_step` is the device
  /// counter from which each launch of the graph reads its step.
  void scan(ScanLaunch& launch, std::span<const Request> requests, cudaStream_t stream,
            const std::uint64_t* graph_step = nullptr) {
    while (!requests.empty()) {
      const auto batch =
          requests.first(std::min<std::size_t>(requests.size(), ScanLaunch::kInlineItems));
      launch.item_count = static_cast<std::uint32_t>(batch.size());
      launch.cost_part = cost_part_of(batch.back().label.kind);
      run(launch, lay_out(batch, max_blocks_, launch.inline_items), stream, graph_step);
      requests = requests.subspan(batch.size());
      if (launch.results != nullptr) launch.results += batch.size();
    }
  }

  /// The same for an uploaded list, in one launch.
  void scan(ScanLaunch& launch, const ItemTable& table, cudaStream_t stream,
            const std::uint64_t* graph_step = nullptr) {
    if (table.device != device_) throw ConfigError("the list was prepared for another GPU");
    launch.table = table.items.get();
    launch.item_count = table.count;
    launch.cost_part = table.cost_part;
    run(launch, table.units, stream, graph_step);
  }

 private:
  static constexpr std::uint32_t kMaxItems = 1 << 20;
  static constexpr std::uint32_t kMaxCaptured = 1 << 18;

  /// How many blocks of the scan kernel the GPU runs at once. This also loads the kernel, since
  /// loading it lazily at the first launch could wait for all work in the context.
  static std::uint32_t resident_blocks(int device) {
    int sms = 0;
    int per_sm = 0;
    cudaFuncAttributes attributes{};
    checked("load the scan kernel",
            [&] { return cudaFuncGetAttributes(&attributes, scan_kernel<ScanPolicy>); });
    checked("query the GPU",
            [&] { return cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device); });
    checked("query the GPU", [&] {
      return cudaOccupancyMaxActiveBlocksPerMultiprocessor(&per_sm, scan_kernel<ScanPolicy>,
                                                           ScanPolicy::kThreads, 0);
    });
    return static_cast<std::uint32_t>(sms * std::clamp(per_sm, 1, int{ScanPolicy::kBlocksPerSm}));
  }

  void run(ScanLaunch& launch, std::uint64_t units, cudaStream_t stream,
           const std::uint64_t* graph_step) {
    if (launch.item_count == 0) return;
    const DeviceGuard guard(device_);
    const GraphCapture capture(stream);
    if (capture.active) {
      const std::uint64_t index = captured_++;
      // Only records for the ring use the counter's value, so other scans may share a counter.
      if (index >= kMaxCaptured && launch.ring.claims != nullptr) {
        throw Error(fmt::format("more than {} scans have been captured in graphs", kMaxCaptured));
      }
      launch.replays = replays_.get() + index % kMaxCaptured;
      launch.step = graph_step;
    }
    // A block gets at least one round, so that its work outweighs the cost of merging its results.
    launch.units_per_block =
        std::max<std::uint64_t>(ceil_div(units, max_blocks_), ScanItem::kRoundUnits);
    const auto blocks = static_cast<unsigned>(ceil_div(units, launch.units_per_block));
    workspaces_.lend(stream, capture, [&](const Workspace& workspace) {
      launch.workspace = workspace;
      void* arguments[] = {&launch};
      launch_kernel("launch the scan", scan_kernel<ScanPolicy>, blocks, ScanPolicy::kThreads,
                    arguments, stream);
    });
  }

  int device_;
  std::uint32_t max_blocks_;
  Workspaces workspaces_;
  SetUp::Array<std::uint32_t> replays_;  ///< For each captured scan, how often its graph has run.
  std::atomic<std::uint64_t> captured_ = 0;
};

}  // namespace sdcwatch::detail
