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
  kRemappedRows,    ///< For uncorrectable errors.
  kPagesRetiredForSingleBits,
  kPagesRetiredForDoubleBits,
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
  kNvlinkErrors,           ///< Packets with a bad CRC, which the link sends again.
  kNvlinkEffectiveErrors,  ///< From Blackwell on: errors that the link's correction could not mend.
  kNvlinkRecoveries,
  kFabricJoined,    ///< The GPU has finished registering with the NVSwitch fabric.
  kFabricError,     ///< NVML's status code for that registration.
  kFabricHealth,    ///< NVML's health mask.
  kRecoveryAction,  ///< See `meaning_of_recovery`.
  kLastXid,
  kMigOn,
};

/// The bits of `Metric::kClockEvents` for a slowdown by the hardware, and by the driver for heat.
inline constexpr std::uint64_t kHardwareSlowdowns = 0x8 | 0x40 | 0x80;
inline constexpr std::uint64_t kThermalSlowdown = 0x20;

/// What a recovery action means, by its number in driver 595, in NVML and in Xid 154.
inline std::pair<Status, std::string> meaning_of_recovery(unsigned action) {
  constexpr const char* kOfTheCard[] = {"nothing", "a reset", "a reboot", "a drain of peer traffic",
                                        "a drain and a reset"};
  constexpr unsigned kRecoverImexDomain = 5;
  if (action < std::size(kOfTheCard))
    return {action == 0 ? Status::kPassed : Status::kDegraded,
            fmt::format("the driver asks for {}", kOfTheCard[action])};
  return {Status::kNoticed,
          action == kRecoverImexDomain
              ? "the driver asks to recover the IMEX domain, which is no fault of the card"
              : fmt::format("the driver asks for action {}, which sdcwatch does not know", action)};
}

/// Whether a GPU can have this value. Drivers and exporters now and then give a stray number, or
/// their mark for "no value", as a reading.
constexpr bool is_possible(Metric metric, double value) noexcept {
  switch (metric) {
    using enum Metric;
    case kEccOn:
    case kSramOverThreshold:
    case kRemapPending:
    case kRemapFailed:
    case kPagesPending:
    case kMigOn:
      return value <= 1;
    case kCelsius:
    case kSlowdownCelsius:
      return value > 0 && value <= 150;
    case kUtilisation:
    case kPcieGeneration:
    case kMaxPcieGeneration:
    case kPcieWidth:
    case kMaxPcieWidth:
    case kRecoveryAction:
      return value <= 100;
    case kLastXid:
    case kRemappedRows:
    case kPagesRetiredForSingleBits:
    case kPagesRetiredForDoubleBits:
      return value <= 10'000;
    default:
      // DCGM's marks are the last 16 values of an int32, and anything from 2^47 on. NVML's is ~0U.
      return (value < 0x7ffffff0 || value >= 0x1p31) && value != 0xffffffff && value < 0x1p47;
  }
}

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

  /// Moves the values that cannot be true to `missing`.
  void drop_impossible() {
    std::erase_if(values, [&](const auto& entry) {
      if (is_possible(entry.first, entry.second)) return false;
      missing[entry.first] = fmt::format("the reading {:.0f} cannot be true", entry.second);
      return true;
    });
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
  /// Why the run cannot vouch for its nodes, although it shows no fault. Or empty.
  std::string flaw{};
  bool is_checked = true;  ///< Whether the data was compared with the right answer.
};

}  // namespace sdcwatch::health
