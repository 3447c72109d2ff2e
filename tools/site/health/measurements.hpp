#pragma once

// What the sources and parsers measure, in a form that does not depend on which of them measured
// it.

#include <optional>
#include <set>

#include "results.hpp"

namespace sdcwatch::health {

/// A number that NVML or DCGM reports for a GPU. Flags are 0 or 1.
enum class Metric : std::uint8_t {
  kEccOn,
  kCorrected,  ///< ECC errors since the driver was loaded, as is the next.
  kUncorrected,
  kSramOverThreshold,
  kRemapPending,
  kRemapFailed,
  kBanksLow,        ///< Memory banks with few spare rows.
  kBanksExhausted,  ///< Memory banks with no spare row.
  kPagesRetired,
  kPagesPending,
  kClockEvents,  ///< NVML's bit mask of the reasons that the clocks are lowered.
  kCelsius,
  kSlowdownCelsius,
  kPowerLimit,  ///< In milliwatts, as is the next.
  kDefaultPowerLimit,
  kUtilisation,  ///< In percent.
  kPcieGeneration,
  kMaxPcieGeneration,
  kPcieWidth,
  kMaxPcieWidth,
  kPcieReplays,
  kNvlinksUp,
  kNvlinkErrors,
  kNvlinkRecoveries,
  kFabricJoined,    ///< The GPU has finished registering with the NVSwitch fabric.
  kFabricError,     ///< NVML's status code for that registration.
  kRecoveryAction,  ///< An index into `kRecoveryActions`.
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
  std::string uuid{};  ///< Empty if the GPU was lost before it could be identified.
  std::string pci{};
  std::string lost{};  ///< Why the GPU does not answer, or empty if it does.
  std::map<Metric, double> values{};
  std::map<Metric, std::string> missing{};  ///< Why a metric has no value.
  std::vector<unsigned> processes{};        ///< The ids of the compute processes on the GPU.
  Strings nvlink_peers{};                   ///< The UUIDs of the GPUs that it reaches over NVLink.
  std::string model{};

  [[nodiscard]] std::optional<double> operator[](Metric metric) const {
    const auto found = values.find(metric);
    return found != values.end() ? std::optional(found->second) : std::nullopt;
  }
};

/// The outcome of a sweep: one collective, run at many message sizes on a set of nodes.
struct SweepResult {
  std::set<std::string> nodes;
  int ranks = 0;
  std::string kind{};  ///< The GPU models, or the program and dtype. Only like kinds are compared.
  std::map<std::uint64_t, double> microseconds{};  ///< The time at each size in bytes.
  std::set<std::uint64_t> wrong_sizes{};
  std::set<std::string> wrong_gpus{};  ///< The GPUs that received wrong data, where that is known.
  std::string error{};
  bool is_checked = true;  ///< Whether the data was compared with the right answer.
};

}  // namespace sdcwatch::health
