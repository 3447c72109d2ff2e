#pragma once

#include <sdcwatch/kernels/launch.cuh>

namespace sdcwatch::detail {

struct StepLaunch {
  DeviceRing ring;
  Workspace workspace;  ///< Unused in a graph.
  ScanNotes* notes;
  std::uint64_t* step;
  std::uint64_t host_step;
  bool trust_host;
  bool captured;
};

/// Records the end of a step, and starts the next. One warp.
template <int kThreads = 32>
__global__ void __launch_bounds__(kThreads) step_kernel(StepLaunch launch) {
  __shared__ Record mark;
  if (threadIdx.x == 0) {
    mark = {};
    mark.label.kind = Kind::kStep;
    mark.time_ns = device_ns();
    mark.label.step = launch.trust_host ? launch.host_step : *launch.step;
    *launch.step = mark.label.step + 1;
    mark.result.parts = Parts::kHistogram;
    for (std::size_t part = 0; part < kCostParts; ++part) {
      mark.result.histogram[part] =
          on_device(launch.notes->busy_ns[part]).load(::cuda::memory_order_relaxed);
    }
  }
  __syncwarp();
  launch.ring.push_by_warp(mark);
  if (threadIdx.x == 0 && !launch.captured) launch.workspace.count_launch();
}

}  // namespace sdcwatch::detail
