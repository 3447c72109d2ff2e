#pragma once

#include <sdcwatch/cuda/detail/gpu_executor.cuh>
#include <sdcwatch/cuda/monitor.cuh>
#include <sdcwatch/verify/verifier.hpp>

namespace sdcwatch::cuda {

/// The verifier of operations on a monitor's GPU. The cuBLAS wrappers use it.
///
/// It takes `Config::verify_bytes` of the GPU's memory, or a sixteenth of what is free if that is
/// less, and keeps it until the process ends. With a `Graph` it takes as much again, or half of
/// what is free.
class Verifier : public sdcwatch::Verifier {
 public:
  /// Throws `ConfigError` if the monitor has one already, and `Error` if CUDA fails.
  explicit Verifier(Monitor& monitor)
      : sdcwatch::Verifier(monitor, std::make_unique<detail::GpuExecutor>(monitor.device_)) {}
};

}  // namespace sdcwatch::cuda
