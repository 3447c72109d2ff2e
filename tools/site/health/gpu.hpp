#pragma once

#include <map>
#include <optional>

#include "results.hpp"

namespace sdcwatch::health {

enum class Gauge : std::uint8_t {
  kEccOn,
  kCorrected,  ///< These two start again when the driver is loaded.
  kUncorrected,
  kSramWornOut,
  kRemapPending,
  kRemapFailed,
  kBanksLow,
  kBanksFull,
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
  std::map<Gauge, double> values{};
  std::map<Gauge, std::string> missing{};  ///< Why.
  std::vector<unsigned> processes{};
  Words nvlink_peers{};
  std::string model{};

  [[nodiscard]] std::optional<double> operator[](Gauge gauge) const {
    const auto found = values.find(gauge);
    return found != values.end() ? std::optional(found->second) : std::nullopt;
  }
};

}  // namespace sdcwatch::health
