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
  kFabricJoined,
  kFabricError,
  kRecoveryAction,
  kLastXid,
};

/// The bits of `Metric::kClockEvents` for a slowdown by the hardware, and by the driver for heat.
inline constexpr std::uint64_t kHardwareSlowdowns = 0x8 | 0x40 | 0x80;
inline constexpr std::uint64_t kThermalSlowdown = 0x20;

/// What each value of `Metric::kRecoveryAction` asks for.
inline constexpr const char* kRecoveryActions[] = {
    "nothing", "a reset", "a reboot", "a drain of peer traffic", "a drain and a reset"};

/// What NVML or DCGM reports for one GPU at one moment.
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
