#pragma once

#include <string>
#include <vector>

namespace sdcwatch::cli {

/// A GPU that a job started from here could use.
struct VisibleGpu {
  std::string entry;  ///< What stands for it in `CUDA_VISIBLE_DEVICES`.
  std::string uuid{};
  std::string pci_address{};
};

/// In CUDA's order. Entries of `CUDA_VISIBLE_DEVICES` that the driver does not know are listed
/// without a UUID, so a drill on CPUs can use them as labels.
std::vector<VisibleGpu> visible_gpus();

}  // namespace sdcwatch::cli
