#pragma once

#include <condition_variable>
#include <sdcwatch/detail/stopwatch.hpp>
#include <sdcwatch/monitor/detail/budget/budget.hpp>
#include <sdcwatch/monitor/detail/control/control.hpp>
#include <sdcwatch/monitor/detail/drain/check_log.hpp>
#include <sdcwatch/monitor/detail/observe/flight_recorder.hpp>
#include <sdcwatch/monitor/detail/record/device.hpp>
#include <sdcwatch/monitor/detail/record/name_table.hpp>

namespace sdcwatch::detail {

/// What the hooks and the drain share. The drain keeps it alive if closing gives up on the disk.
struct SharedState {
  SharedState(Config settings, std::shared_ptr<Device> gpu, const CostModel& model)
      : ring(settings.ring_records),
        config(std::move(settings)),
        device(std::move(gpu)),
        identity(device ? identify(config, device->uuid(), device->pci_address(), device->model())
                        : identify(config)),
        drops(identity.rank),
        control(config, identity),
        budget(config, model),
        step(config.first_step),
        drained_steps(config.first_step) {}

  [[nodiscard]] Stopwatch::Account* account(CostPart part) noexcept {
    return &host_ns[static_cast<std::size_t>(part)];
  }

  HostRing ring;
  const Config config;
  const std::shared_ptr<Device> device;
  const Identity identity;
  NameTable catalog;
  DropCounters drops;
  CheckLog trials;
  Control control;
  Budget budget;
  FlightRecorder calls;
  std::array<Stopwatch::Account, kCostParts> host_ns{};
  std::atomic<std::uint64_t> step;
  std::atomic<std::uint64_t> drained_steps;  ///< The first step whose end the drain has not seen.
  std::atomic<std::uint64_t> passes = 0;     ///< Stands still while the drain is stalled or dead.
  std::atomic<bool> flush_wanted = false;
  std::atomic<bool> pads_with_garbage = false;  ///< See `kPadded`.
  std::atomic<std::uint64_t> void_before =
      0;  ///< Scans of earlier steps are no evidence from now on.
  std::atomic<std::uint64_t> twins_whole_from = 0;  ///< Before it, a twin's scan has failed.
  /// One more than the `order` of a record that was odd. Whoever follows it up sets it to 0.
  std::atomic<std::uint32_t> scent = 0;

  std::atomic<ExitCause> ending = ExitCause::kNone;  ///< A signal is about to end the process.
  std::atomic<bool> has_last_words = false;          ///< The log says so, or is closed.

  std::mutex mutex;
  std::condition_variable changed;
  std::vector<std::function<void()>> chores;  ///< File I/O for the drain to do.
  std::vector<CheckpointEntry> checkpoints;   ///< For the drain to log at once.
  bool closing = false;
  bool finished = false;
};

}  // namespace sdcwatch::detail
