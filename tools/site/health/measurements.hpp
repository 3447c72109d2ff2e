#pragma once

#include <map>
#include <optional>
#include <set>

#include "results.hpp"

namespace sdcwatch::health {

enum class Metric : std::uint8_t {
  kEccOn,
  kCorrected,  ///< These two start again when the driver is loaded.
  kUncorrected,
  kSramOverThreshold,
  kRemapPending,
  kRemapFailed,
  kBanksLow,
  kBanksExhausted,
  kPagesRetired,
  kPagesPending,
  kClockEvents,
  kCelsius,
  kSlowdownCelsius,
  kPowerLimit,
  kDefaultPowerLimit,
  kUtilisation,
  kPcieGeneration,
  kMaxPcieGeneration,
  kPcieWidth,
  kMaxPcieWidth,
  kPcieReplays,
  kNvlinksUp,
  kNvlinkErrors,
  kNvlinkRecoveries,
  kFabricState,
  kFabricStatus,
  kRecoveryAction,
  kLastXid,
};

/// What NVML or DCGM says of one GPU at one moment.
struct GpuSample {
  std::string uuid{};  ///< Empty if it was lost before it could be asked.
  std::string pci{};
  std::string lost{};  ///< Why it does not answer.
  std::map<Metric, double> values{};
  std::map<Metric, std::string> missing{};  ///< Why.
  std::vector<unsigned> processes{};
  Strings nvlink_peers{};
  std::string model{};

  [[nodiscard]] std::optional<double> operator[](Metric metric) const {
    const auto found = values.find(metric);
    return found != values.end() ? std::optional(found->second) : std::nullopt;
  }
};

/// One collective at many sizes, on some nodes.
struct SweepResult {
  std::set<std::string> nodes;
  int ranks = 0;
  std::string kind{};  ///< Sweeps are compared only within one kind.
  std::map<std::uint64_t, double> microseconds{};
  std::set<std::uint64_t> wrong_sizes{};
  std::set<std::string> wrong_gpus{};  ///< Those that received wrong data, if that is known.
  std::string error{};
  bool is_checked = true;
};

}  // namespace sdcwatch::health
