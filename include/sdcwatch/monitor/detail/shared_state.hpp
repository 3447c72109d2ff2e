#pragma once

// Note [The threads of a monitor]
//
// The job's threads run the hooks. They write records to a ring and never wait. One drain thread
// reads the rings and does all file I/O. `SharedState` is everything that both sides touch. Each
// member is constant, atomic, or guards itself with a lock that nobody holds across I/O.
// docs/internals/walkthrough.md has the table of who may touch what.

#include <sdcwatch/detail/stopwatch.hpp>
#include <sdcwatch/monitor/detail/budget/budget.hpp>
#include <sdcwatch/monitor/detail/control/control.hpp>
#include <sdcwatch/monitor/detail/drain/check_log.hpp>
#include <sdcwatch/monitor/detail/drain/drain_handle.hpp>
#include <sdcwatch/monitor/detail/drain/inbox.hpp>
#include <sdcwatch/monitor/detail/drain/rank_totals.hpp>
#include <sdcwatch/monitor/detail/observe/flight_recorder.hpp>
#include <sdcwatch/monitor/detail/record/device.hpp>
#include <sdcwatch/monitor/detail/record/name_table.hpp>

namespace sdcwatch::detail {

/// The first steps whose records can be trusted. Both only grow.
struct TrustedSteps {
  /// Earlier scans may have read garbage, such as the output of an aborted collective.
  std::atomic<std::uint64_t> scans = 0;
  /// In earlier steps a forward digest may be missing, so the rest could be paired wrongly.
  std::atomic<std::uint64_t> forward_digests = 0;

  void distrust_forward_digests(std::uint64_t up_to) noexcept {
    std::uint64_t seen = forward_digests;
    while (seen <= up_to && !forward_digests.compare_exchange_weak(seen, up_to + 1)) {
    }
  }
};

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
        drain(config.first_step),
        step(config.first_step) {}

  /// Where a `Stopwatch` adds up the host's time for one part of the overhead.
  [[nodiscard]] Stopwatch::Account* account(CostPart part) noexcept {
    return &host_ns[static_cast<std::size_t>(part)];
  }

  HostRing ring;
  const Config config;
  const std::shared_ptr<Device> device;  ///< Null on a CPU.
  const Identity identity;
  const RunAnnouncement announcement{config.out, identity};
  NameTable names;
  DropCounters drops;
  CheckLog check_log;  ///< From the verifier to the log.
  Inbox inbox;         ///< From the drain back to the verifier.
  RankTotals totals;
  Control control;
  Budget budget;
  FlightRecorder flight_recorder;
  DrainHandle drain;
  TrustedSteps trusted_from;
  std::array<Stopwatch::Account, kCostParts> host_ns{};
  /// Rank 0's log will reach its size cap, and `sdcwatch run` does not judge it.
  std::atomic<bool> needs_judge = false;
  std::atomic<bool> starts_own_judge = false;  ///< Then the user need not be asked for one.
  std::atomic<std::uint64_t> step;             ///< The step that the host is in.
};

}  // namespace sdcwatch::detail
