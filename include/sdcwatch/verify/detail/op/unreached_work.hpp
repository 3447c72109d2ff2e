#pragma once

#include <algorithm>
#include <mutex>
#include <optional>
#include <sdcwatch/evidence/kernel_entry.hpp>
#include <utility>
#include <vector>

namespace sdcwatch::detail {

/// A kernel that no hook counts, as a census has found it.
struct UnseenKernel {
  std::string name;
  Obstacle obstacle;
  double share;  ///< Its time, over that of all the kernels that hooks do count.
};

/// Adds up the work that belongs to no `KernelKind`: that of CUDA graphs which the job launches by
/// itself, and what the latest census has found. Thread-safe.
class UnreachedWork {
 public:
  /// The first census also stands for the steps before it.
  void set_census(std::vector<UnseenKernel> kernels) {
    const std::lock_guard lock(mutex_);
    // What an earlier one found, and this one has not, may have moved into a graph.
    for (const UnseenKernel& earlier :
         has_graphs_&& census_ ? *census_ : std::vector<UnseenKernel>()) {
      if (std::ranges::count(kernels, earlier.name, &UnseenKernel::name) == 0)
        kernels.push_back(earlier);
    }
    census_ = std::move(kernels);
  }

  void note_graph() {
    const std::lock_guard lock(mutex_);
    has_graphs_ = true;
  }

  void end_step(double counted_ns, double graphs_ns) {
    const std::lock_guard lock(mutex_);
    last_step_ns_ = counted_ns;
    counted_ns_ += counted_ns;
    graphs_ns_ += graphs_ns;
  }

  /// The modelled time of the last step's kernels that hooks have counted.
  double last_step_ns() {
    const std::lock_guard lock(mutex_);
    return last_step_ns_;
  }

  /// Calls `log(KernelEntry)` for the work since the last call.
  template <class Log>
  void take_entries(Log&& log) {
    const std::lock_guard lock(mutex_);
    const auto add = [&](const std::string& name, Obstacle obstacle, double time) {
      const auto ns = static_cast<std::uint64_t>(std::min(time, 0x1p61));
      if (ns != 0)
        log(KernelEntry{.name = name, .obstacle = obstacle, .work_ns = ns, .barred_ns = ns});
    };
    add("CUDA graphs", Obstacle::kGraph, std::exchange(graphs_ns_, 0));
    if (!census_) return;
    for (const UnseenKernel& kernel : *census_)
      add(kernel.name, kernel.obstacle, kernel.share * counted_ns_);
    counted_ns_ = 0;
  }

 private:
  std::mutex mutex_;
  std::optional<std::vector<UnseenKernel>> census_;
  double last_step_ns_ = 0;
  double counted_ns_ = 0;
  double graphs_ns_ = 0;
  bool has_graphs_ = false;
};

}  // namespace sdcwatch::detail
