#pragma once

#include <sdcwatch/cuda/detail/gpu.cuh>
#include <sdcwatch/detail/process_wide.hpp>
#include <sdcwatch/monitor/detail/record/registry.hpp>
#include <sdcwatch/monitor/monitor.hpp>

namespace sdcwatch::cuda {

class Verifier;

/// The monitor of a rank that runs on a GPU. The NCCL wrappers record into it.
///
/// Its scans are stream-ordered and can be captured in graphs, whose replays each record under
/// their own step. Its memory, about 28 MiB on the GPU and 7 MiB pinned, stays until the process
/// ends.
class Monitor : public sdcwatch::Monitor {
 public:
  /// Throws `ConfigError` for a bad setting or a GPU that has an open monitor, and `Error` if CUDA
  /// fails.
  explicit Monitor(const Config& config = {}, int device = detail::current_device())
      : Monitor(device, detail::with_environment(config)) {}

 private:
  friend class Verifier;

  Monitor(int device, const Config& completed)
      : sdcwatch::Monitor(completed, open(device, completed)), device_(device) {
    detail::process_wide<detail::MonitorRegistry>().set(device, recorder_);
  }

  static std::shared_ptr<detail::Device> open(int device, const Config& config) {
    if (detail::process_wide<detail::MonitorRegistry>().find(device)) {
      throw ConfigError(fmt::format("GPU {} already has a monitor; close that one first", device));
    }
    return detail::Gpu::open(device, config.ring_records, config.first_step);
  }

  int device_;
};

}  // namespace sdcwatch::cuda
