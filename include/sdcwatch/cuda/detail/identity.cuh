#pragma once

// Names a GPU in the way that NVML and the fleet's ledger do.

#include <cuda_runtime.h>

#include <sdcwatch/detail/fmt.hpp>

namespace sdcwatch::detail {

/// The GPU's UUID as nvidia-smi prints it, starting with `GPU-`.
inline std::string uuid_of(const cudaDeviceProp& properties) {
  std::string uuid = "GPU";
  for (int i = 0; i < 16; ++i) {
    const bool dash = i == 0 || i == 4 || i == 6 || i == 8 || i == 10;
    uuid += fmt::format("{}{:02x}", dash ? "-" : "",
                        static_cast<unsigned char>(properties.uuid.bytes[i]));
  }
  return uuid;
}

}  // namespace sdcwatch::detail
