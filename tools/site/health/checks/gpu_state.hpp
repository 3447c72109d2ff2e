#pragma once

// Checks the GPUs' state as NVML and DCGM report it: memory, PCIe, NVLink, heat and power.
// docs/health.md gives the source of each limit. Those from DCGM are of release 4.6.0.

#include "common/failure_modes.hpp"
#include "history.hpp"
#include "site/health/measurements.hpp"

namespace sdcwatch::health {

/// What the command line says that the node has. Where a value is absent, the node's other GPUs and
/// its history supply it.
struct ExpectedHardware {
  std::optional<int> gpus;
  std::optional<int> nvlinks;
};

/// Runs all of these checks on construction, and leaves the outcome in `results`.
class GpuStateChecks {
 public:
  /// `history` may be null, which leaves out the checks of trends.
  GpuStateChecks(const std::vector<GpuSample>& gpus, const ExpectedHardware& expected,
                 History* history)
      : history_(history), expected_nvlinks_(expected.nvlinks.value_or(0)) {
    check_count(gpus, expected);
    for (const GpuSample& gpu : gpus) {
      if (!expected.nvlinks)
        expected_nvlinks_ = std::max(expected_nvlinks_, gpu[kNvlinksUp].value_or(0));
      highest_power_share_ = std::max(highest_power_share_, power_limit_share(gpu).value_or(0));
    }
    for (const GpuSample& gpu : gpus) {
      gpu_ = &gpu;
      if (!gpu.lost.empty()) {
        results.push_back({"gpu_lost", Status::kFailed, gpu.lost, gpu.uuid, gpu.pci});
        continue;
      }
      check_memory();
      check_spare_rows();
      check_pcie();
      check_nvlink();
      check_fabric();
      check_heat_and_power();
      if (history != nullptr) check_trends();
    }
  }

  Results results;

 private:
  using enum Metric;
  using Judgement = std::pair<Status, std::string>;

  [[nodiscard]] double value(Metric metric) const { return (*gpu_)[metric].value_or(0); }

  /// The GPU's power limit, as a fraction of its default limit.
  static std::optional<double> power_limit_share(const GpuSample& gpu) {
    const std::optional<double> limit = gpu[kPowerLimit];
    const double default_limit = gpu[kDefaultPowerLimit].value_or(0);
    return limit && default_limit > 0 ? std::optional(*limit / default_limit) : std::nullopt;
  }

  /// Whether the current GPU has all of `metrics`. If not, `check` is recorded as skipped, with the
  /// cause. `is_optional` is for checks that only some GPU models support.
  bool has_metrics(const char* check, std::initializer_list<Metric> metrics,
                   bool is_optional = false) {
    const auto* absent =
        std::ranges::find_if(metrics, [&](Metric metric) { return !(*gpu_)[metric]; });
    const bool has_all = absent == metrics.end();
    const bool had_all =
        history_ != nullptr &&
        history_->exchange(fmt::format("{} has {}", gpu_->uuid, check), has_all ? 1 : 0) == 1;
    if (has_all) return true;
    const auto known = gpu_->missing.find(*absent);
    const std::string why =
        known != gpu_->missing.end() ? known->second : "no source has the value";
    const bool is_hidden =
        value(kMigOn) > 0 && cli::is_among(*absent, {kCorrected, kUncorrected, kRemapFailed});
    skip(check, is_hidden ? why + " while MIG is on" : why, is_optional || is_hidden);
    if (had_all && !is_hidden && known == gpu_->missing.end()) {
      add(check, {Status::kNoticed, "its value was there at the last pass, and has vanished"});
      results.back().event_key = std::to_string(history_->now());
    }
    return false;
  }

  void skip(const char* check, const std::string& why, bool is_optional = false) {
    results.push_back(skipped(check, why, is_optional, gpu_->uuid));
  }

  void add(const char* check, const Judgement& judgement) {
    results.push_back({check, judgement.first, judgement.second, gpu_->uuid});
  }

  void add(const char* check, Status if_bad, bool is_bad, const std::string& text) {
    add(check, {is_bad ? if_bad : Status::kPassed, text});
  }

  void check_count(const std::vector<GpuSample>& gpus, const ExpectedHardware& expected) {
    const auto found = static_cast<double>(gpus.size());
    const double wanted = expected.gpus         ? *expected.gpus
                          : history_ != nullptr ? history_->running_max("gpus", found)
                                                : -1;
    if (wanted < 0)
      return results.push_back(
          skipped("gpu_count", "--gpus does not say how many to expect", found > 0));
    results.push_back({"gpu_count", found < wanted ? Status::kFailed : Status::kPassed,
                       fmt::format("{:.0f} of {:.0f} GPUs are there", found, wanted)});
  }

  void check_memory() {
    if (has_metrics("ecc", {kUncorrected}, (*gpu_)[kEccOn] == 0)) {
      add("ecc", Status::kDegraded, value(kUncorrected) > 0,
          fmt::format("{:.0f} uncorrectable errors since the last reset", value(kUncorrected)));
    }
    if (has_metrics("ecc_mode", {kEccOn}))
      add("ecc_mode", Status::kDegraded, value(kEccOn) == 0,
          value(kEccOn) == 0 ? "ECC is off" : "ECC is on");
    if (has_metrics("sram", {kSramOverThreshold}, true)) {
      const bool is_over = value(kSramOverThreshold) > 0;
      add("sram", Status::kFailed, is_over,
          is_over ? "SRAM errors have passed NVIDIA's limit" : "");
    }
    if (has_metrics("recovery", {kRecoveryAction}, true))
      add("recovery", meaning_of_recovery(static_cast<unsigned>(value(kRecoveryAction))));
  }

  /// Checks the remapping of bad memory rows or, on GPUs before the A100, the retiring of pages.
  void check_spare_rows() {
    constexpr double kMaxRetiredPages = 63;
    constexpr double kMaxRemappedRows = 512;
    const double retired = value(kPagesRetiredForSingleBits) + value(kPagesRetiredForDoubleBits);
    const bool has_pages = !(*gpu_)[kRemapFailed] && (*gpu_)[kPagesPending];
    if (!has_pages && !has_metrics("row_remap", {kRemapFailed})) return;
    if (value(kRemapFailed) > 0)
      return add("row_remap", {Status::kFailed, "a row could not be remapped"});
    if (value(kRemappedRows) >= kMaxRemappedRows)
      return add("row_remap",
                 {Status::kFailed, fmt::format("{:.0f} rows are remapped", value(kRemappedRows))});
    if (retired >= kMaxRetiredPages)
      return add("row_remap", {Status::kFailed, fmt::format("{:.0f} pages are retired", retired)});
    if (value(kRemapPending) + value(kPagesPending) > 0)
      return add("row_remap",
                 {Status::kDegraded, "bad memory stays in use until the GPU is reset"});
    add("row_remap", {Status::kPassed, ""});
    if (has_pages || !has_metrics("spare_rows", {kBanksLow, kBanksExhausted}, true)) return;
    const double full = value(kBanksExhausted);
    add("spare_rows", full > 0 ? Status::kDegraded : Status::kNoticed, full + value(kBanksLow) > 0,
        fmt::format("{:.0f} banks have no spare row, and {:.0f} have few", full, value(kBanksLow)));
  }

  /// An idle GPU may lower its link to save power, so only a busy GPU can fail. The skip is
  /// optional in `watch`, where idle GPUs are normal.
  void check_pcie() {
    constexpr double kBusyPercent = 30;
    if (!has_metrics("pcie", {kPcieGeneration, kMaxPcieGeneration, kPcieWidth, kMaxPcieWidth},
                     history_ != nullptr))
      return;
    const bool is_reduced = value(kPcieGeneration) < value(kMaxPcieGeneration) ||
                            value(kPcieWidth) < value(kMaxPcieWidth);
    const std::string text = fmt::format("generation {:.0f} of {:.0f}, and {:.0f} lanes of {:.0f}",
                                         value(kPcieGeneration), value(kMaxPcieGeneration),
                                         value(kPcieWidth), value(kMaxPcieWidth));
    if (is_reduced && value(kUtilisation) < kBusyPercent)
      return skip("pcie", text + ", but an idle GPU may be saving power", history_ != nullptr);
    add("pcie", Status::kDegraded, is_reduced, text);
  }

  void check_nvlink() {
    if (has_metrics("nvlink", {kNvlinksUp}, expected_nvlinks_ == 0)) {
      const double up = value(kNvlinksUp);
      const double wanted =
          history_ != nullptr
              ? std::max(expected_nvlinks_, history_->running_max(gpu_->uuid + " nvlinks", up))
              : expected_nvlinks_;
      if (wanted == 0) {
        skip("nvlink", "no GPU has a link up, and --nvlinks expects none", true);
      } else {
        add("nvlink", Status::kDegraded, up < wanted,
            fmt::format("{:.0f} of {:.0f} links are up", up, wanted));
      }
    }
  }

  /// Checks that the GPU has joined the NVSwitch fabric, and then the fabric's health mask.
  void check_fabric() {
    if (!has_metrics("nvswitch", {kFabricHealth}, true)) return;
    if ((*gpu_)[kFabricJoined] == 0)  // This is normal for a while after each boot.
      return skip("nvswitch", "the GPU has not yet joined the fabric; is Fabric Manager running?");
    if (const double error = value(kFabricError); error != 0)
      return add("nvswitch",
                 {Status::kFailed,
                  fmt::format("joining the fabric failed with NVML error {:.0f}", error)});
    // As in nvml.h of CUDA 13.2: a flag has two bits, and is set if they are 1. The configuration
    // has four, and is wrong if they are over 1.
    const auto mask = static_cast<std::uint64_t>(value(kFabricHealth));
    const auto is_set = [&](int shift) { return (mask >> shift & 3) == 1; };
    for (const auto& [holds, status, text] :
         {std::tuple(is_set(4), Status::kDegraded, "a route in the fabric is unhealthy"),
          std::tuple(is_set(0), Status::kDegraded, "the fabric's bandwidth is degraded"),
          std::tuple((mask >> 8 & 15) > 1, Status::kDegraded, "the fabric is configured wrongly"),
          std::tuple(is_set(2) || is_set(6), Status::kNoticed,
                     "the fabric is recovering from a bad route or a timeout")}) {
      if (holds)
        return add("nvswitch", {status, fmt::format("{} (health mask {:#x})", text, mask)});
    }
    add("nvswitch", {Status::kPassed, ""});
  }

  void check_heat_and_power() {
    constexpr double kMarginCelsius = 3;
    constexpr double kMinShare = 0.9;
    if (has_metrics("temperature", {kCelsius, kSlowdownCelsius}, true)) {
      add("temperature", Status::kNoticed,
          value(kCelsius) + kMarginCelsius >= value(kSlowdownCelsius),
          fmt::format("the GPU is at {:.0f} C, and slows down at {:.0f}", value(kCelsius),
                      value(kSlowdownCelsius)));
    }
    // A site may lower the limit of all its GPUs on purpose, so each is compared with the others.
    if (has_metrics("power", {kPowerLimit, kDefaultPowerLimit}, true)) {
      add("power", Status::kNoticed, power_limit_share(*gpu_) < kMinShare * highest_power_share_,
          fmt::format("the power limit is {:.0f} W, and the default is {:.0f}",
                      value(kPowerLimit) / 1000, value(kDefaultPowerLimit) / 1000));
    }
  }

  void check_trends() {
    constexpr double kGigatransfers[] = {2.5, 5, 8, 16, 32, 64};
    const double generation = std::clamp((*gpu_)[kMaxPcieGeneration].value_or(5), 1.0, 6.0);
    const double lanes = std::max(1.0, (*gpu_)[kMaxPcieWidth].value_or(16));
    // DCGM's limit for a minute, scaled to an hour.
    const double replays =
        60 * std::ceil(0.06 * kGigatransfers[static_cast<int>(generation) - 1] * lanes);
    const bool has_correction = (*gpu_)[kNvlinkEffectiveErrors].has_value();
    for (const auto& [check, metric, limit, what] :
         {std::tuple("ecc_trend", kCorrected, 1000.0, "corrected errors"),
          std::tuple("pcie_replays", kPcieReplays, replays, "replays"),
          has_correction
              ? std::tuple("nvlink_errors", kNvlinkEffectiveErrors, 1.0, "uncorrected errors")
              : std::tuple("nvlink_errors", kNvlinkErrors, 100 * 3600.0, "damaged packets"),
          std::tuple("nvlink_recoveries", kNvlinkRecoveries, 1.0, "recoveries")}) {
      if (!has_metrics(check, {metric}, metric != kCorrected)) continue;
      const std::string key = fmt::format("{} {}", gpu_->uuid, check);
      history_->add_counter(key, value(metric));
      add(check, history_->trend(key, limit, what));
    }
    if (has_metrics("throttling", {kClockEvents})) check_throttling();
  }

  /// Estimates from the samples how long heat or a power brake slowed the GPU. The power cap does
  /// not count, since a busy GPU always runs against it.
  void check_throttling() {
    constexpr double kMaxSeconds = 300;
    const auto events = static_cast<std::uint64_t>(value(kClockEvents));
    const std::string key = gpu_->uuid + " throttling";
    const auto now = static_cast<double>(history_->now());
    const double elapsed = (now - history_->exchange(key, now).value_or(now)) / 1000;
    if ((events & (kHardwareSlowdowns | kThermalSlowdown)) != 0)
      history_->add(key, std::min(elapsed, kMaxSeconds / 3));
    const double seconds = history_->in_hour(key);
    add("throttling", seconds >= kMaxSeconds ? Status::kDegraded : Status::kNoticed,
        seconds >= kMaxSeconds || (events & kHardwareSlowdowns) != 0,
        fmt::format("slowed by heat or a power brake for {:.0f} s in an hour (reasons now: {:#x})",
                    seconds, events));
  }

  History* history_;
  const GpuSample* gpu_ = nullptr;  ///< The GPU being checked.
  double expected_nvlinks_;
  double highest_power_share_ = 0;
};

}  // namespace sdcwatch::health
