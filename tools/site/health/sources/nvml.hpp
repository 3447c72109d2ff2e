#pragma once

// NVIDIA's management library is loaded at run time, so that the program starts, and builds,
// without it.

#include "site/health/measurements.hpp"

namespace sdcwatch::health {

class Nvml {
 public:
  Nvml() = default;
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() { close(); }

  /// Throws `InputError` if the library or the driver is not there.
  std::vector<GpuSample> sample(bool with_peers = false);

  /// A GPU cannot be reset while a process has it open.
  void close() noexcept;

 private:
  void* library_ = nullptr;
  bool is_initialised_ = false;
};

}  // namespace sdcwatch::health
