#pragma once

// Reads the GPUs' state from NVIDIA's management library (NVML). The library is loaded at run time,
// so that the program starts on a machine without a driver.

#include "site/health/measurements.hpp"

namespace sdcwatch::health {

/// A session with NVML, which `sample` opens when needed.
class Nvml {
 public:
  Nvml() = default;
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() { close(); }

  /// Reads every GPU, and if `with_peers` also which GPUs NVLink joins. Throws `InputError` if the
  /// library or the driver is missing, or the program was built without nvml.h.
  std::vector<GpuSample> sample(bool with_peers = false);

  /// Ends the session. Call it between samples: a GPU cannot be reset while a process has it open.
  void close() noexcept;

 private:
  [[maybe_unused]] void* library_ = nullptr;  // A build without nvml.h uses neither.
  [[maybe_unused]] bool is_initialised_ = false;
};

}  // namespace sdcwatch::health
