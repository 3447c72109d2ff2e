#pragma once

#include <map>
#include <sdcwatch/verify/detail/graphs/graph_driver.hpp>
#include <sdcwatch/verify/detail/op/op_call.hpp>

namespace sdcwatch::detail {

/// One operation of a CUDA graph.
struct GraphSite {
  KernelKind* kind;
  CallWork work{{1}};
  Obstacle obstacle = Obstacle::kGraph;  ///< `kNone` once it has all that follows.
  std::unique_ptr<OpCall> call{};        ///< At the addresses that each replay uses.
  std::shared_ptr<Rerun> rerun{};
  NodeChain chain{};
  CapturePoint before{};
};

/// Collects the operations of graphs while they are captured. Thread-safe.
class GraphCaptures {
 public:
  struct Capture {
    void* graph = nullptr;
    bool is_followed = false;  ///< It will be taken.
    std::vector<GraphSite> sites{};
  };

  /// Says that the capture will be taken, even if a step ends before that.
  void follow(const CapturePoint& point) {
    const std::lock_guard lock(mutex_);
    open_.try_emplace(point.id, Capture{point.graph}).first->second.is_followed = true;
  }

  [[nodiscard]] bool is_followed(std::uint64_t id) {
    const std::lock_guard lock(mutex_);
    const auto found = open_.find(id);
    return found != open_.end() && found->second.is_followed;
  }

  void add(GraphSite site) {
    const std::lock_guard lock(mutex_);
    const CapturePoint point = std::exchange(site.before, {});
    open_.try_emplace(point.id, Capture{point.graph})
        .first->second.sites.push_back(std::move(site));
  }

  Capture take(std::uint64_t id) {
    const std::lock_guard lock(mutex_);
    auto found = open_.extract(id);
    return found ? std::move(found.mapped()) : Capture{};
  }

  /// Call it as a step ends. It gives up the captures that were over without being taken. The job
  /// launches those by itself, so each is taken to run once a step. It may capture its graphs anew,
  /// so those of different steps do not add up: this returns the largest work of any step.
  OpWork unfollowed() {
    std::vector<Capture> dropped;  // They go after the lock: that may take Python's GIL.
    const std::lock_guard lock(mutex_);
    OpWork sum;
    for (auto next = open_.begin(); next != open_.end();) {
      const auto each = next++;
      if (each->second.is_followed) continue;
      for (const GraphSite& site : each->second.sites) sum += site.work.work;
      dropped.push_back(std::move(open_.extract(each).mapped()));
    }
    if (sum.ops > largest_.ops) largest_ = sum;
    return largest_;
  }

 private:
  std::mutex mutex_;
  std::map<std::uint64_t, Capture> open_;
  OpWork largest_;
};

}  // namespace sdcwatch::detail
