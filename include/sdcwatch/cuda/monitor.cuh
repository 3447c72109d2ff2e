#pragma once

// The monitor for a rank that runs on a GPU. docs/cpp.md is the manual.

#include <sdcwatch/cuda/detail/gpu.cuh>
#include <sdcwatch/detail/process_wide.hpp>
#include <sdcwatch/monitor/detail/record/registry.hpp>
#include <sdcwatch/monitor/monitor.hpp>

namespace sdcwatch::cuda {

class Verifier;

/// A `sdcwatch::Monitor` that scans device memory with kernels. The NCCL wrappers find it by its
/// GPU, and record into it.
///
/// Scans are ordered in the caller's stream, and can be captured in a CUDA graph; each launch of
/// the graph then records under its own step. The monitor's memory, about 28 MiB on the GPU and 7
/// MiB pinned, is kept until the process ends.
class Monitor : public sdcwatch::Monitor {
 public:
  /// Throws `ConfigError` for a bad setting or if the GPU already has an open monitor, and `Error`
  /// if CUDA fails.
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
