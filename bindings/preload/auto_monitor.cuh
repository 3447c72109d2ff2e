#pragma once

// Starts monitors and ends steps on behalf of a program that runs under the preload shim.

#include <sdcwatch/cuda/monitor.cuh>
#include <sdcwatch/nccl/detail/hook.hpp>

#include "nccl_imports.hpp"

namespace sdcwatch::preload {

/// Starts a monitor for each GPU, and ends a step after every SDCWATCH_STEP_COLLECTIVES
/// collectives. Thread-safe.
class AutoMonitor final : public detail::AutoMonitor {
 public:
  /// The one instance. It is never destroyed, since other threads may be in NCCL during exit.
  static AutoMonitor& get() {
    static auto* instance = new AutoMonitor();
    return *instance;
  }

  /// Notes the rank and size of a new communicator. The first one on each GPU is assumed to span
  /// the job.
  void created(int device, detail::Placement placement) {
    const std::lock_guard lock(mutex_);
    ranks_.try_emplace(device, placement);
  }

  /// Starts the GPU's monitor. This waits for the first collective, so that the program can create
  /// a monitor of its own before.
  void start(const detail::Communicator::Place& place) override {
    const std::lock_guard lock(mutex_);
    Rank& rank =
        ranks_.try_emplace(place.device, detail::Placement{place.member, place.size}).first->second;
    if (std::exchange(rank.started, true) || detail::is_disabled()) return;
    try {
      detail::complete({detail::count_setting("step_collectives", rank.per_step, 1, 1 << 20)});
      // The launcher numbers processes, so its rank applies only if this process has one GPU.
      const std::optional<detail::Placement> launcher = detail::launcher_placement();
      const bool trusted =
          launcher && ranks_.size() == 1 && launcher->world_size >= rank.placement.world_size;
      const detail::Placement placement = trusted ? *launcher : rank.placement;
      Config config;
      config.rank = placement.rank;
      config.world_size = placement.world_size;
      rank.monitor = std::make_unique<cuda::Monitor>(config, place.device);
      // This is registered after CUDA's own exit handlers, and so runs before them.
      std::atexit([] { get().close(); });
    } catch (const std::exception& error) {
      detail::warn(fmt::format("{}; this rank is not watched, and the verdict will show a gap",
                               error.what()));
    }
  }

  /// Looks once, when the first collective has loaded all that it needs.
  [[nodiscard]] const char* blind_spot() const override {
    static const auto* why = [] {
      const std::string name = unknown_nccl_import();
      return new std::string(
          name.empty() ? ""
                       : fmt::format("the program uses {}, which the shim does not know", name));
    }();
    return why->empty() ? nullptr : why->c_str();
  }

  void after_collective(int device, cudaStream_t stream) override {
    std::unique_lock lock(mutex_);
    const auto found = ranks_.find(device);
    if (found == ranks_.end() || !found->second.monitor) return;
    Rank& rank = found->second;
    if (++rank.collectives % rank.per_step != 0) return;
    lock.unlock();
    rank.monitor->step(stream);
  }

 private:
  struct Rank {
    explicit Rank(detail::Placement where) : placement(where) {}

    detail::Placement placement;
    bool started = false;
    std::uint64_t per_step = 16;
    std::uint64_t collectives = 0;
    std::unique_ptr<cuda::Monitor> monitor;
  };

  void close() {
    if (getpid() != process_) return;  // In a forked child, the lock may never be released.
    const std::lock_guard lock(mutex_);
    for (auto& [device, rank] : ranks_) {
      if (rank.monitor) rank.monitor->close();
    }
  }

  std::mutex mutex_;
  std::map<int, Rank> ranks_;
  pid_t process_ = getpid();
};

}  // namespace sdcwatch::preload
