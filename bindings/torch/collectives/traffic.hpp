#pragma once

#include <map>

#include "transfers.hpp"

namespace sdcwatch::pytorch {

/// The floating-point elements that a step has moved.
struct Traffic {
  std::uint64_t moved = 0;
  std::uint64_t messages = 0;  ///< Received, as from another stage of a pipeline.
  std::map<std::string, std::uint64_t> all_reduced;  ///< By the group's name in torch.

  void add(const std::string& group, const Transfer& transfer) {
    const Region& region = transfer.first_region();
    if (!detail::is_float(region.view.dtype)) return;
    moved += region.view.count;
    messages += transfer.operation == Operation::kReceive ? 1 : 0;
    if (transfer.operation == Operation::kAllReduce) all_reduced[group] += region.view.count;
  }
};

}  // namespace sdcwatch::pytorch
