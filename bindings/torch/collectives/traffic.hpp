#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include <map>

#include "transfers.hpp"

namespace sdcwatch::pytorch {

/// The floating-point elements that a step has moved. They tell which ranks average the gradients
/// of a model under no wrapper.
struct Traffic {
  using ByGroup = std::map<std::string, std::uint64_t>;  ///< By the group's name in torch.

  std::uint64_t moved = 0;
  std::uint64_t messages = 0;  ///< Received, as from another stage of a pipeline.
  ByGroup all_reduced_in_backward;
  ByGroup all_reduced_after;  ///< Outside a backward pass, since the last gradient.

  /// `gradients` counts those that the process has recorded.
  void add(const std::string& group, const Transfer& transfer, std::uint64_t gradients) {
    catch_up(gradients);
    const Region& region = transfer.first_region();
    if (!detail::is_float(region.view.dtype)) return;
    moved += region.view.count;
    messages += transfer.operation == Operation::kReceive ? 1 : 0;
    if (transfer.operation != Operation::kAllReduce) return;
    const bool in_backward = torch::autograd::get_current_graph_task_id() != -1;
    (in_backward ? all_reduced_in_backward : all_reduced_after)[group] += region.view.count;
  }

  /// Forgets the all-reduces that came before the latest gradient.
  void catch_up(std::uint64_t gradients) {
    if (std::exchange(gradients_, gradients) != gradients) all_reduced_after.clear();
  }

 private:
  std::uint64_t gradients_ = 0;
};

}  // namespace sdcwatch::pytorch
