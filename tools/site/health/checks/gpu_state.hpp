#pragma once

// Checks the GPUs' state as NVML and DCGM report it: memory, PCIe, NVLink, heat and power.
// docs/health.md gives the source of each limit.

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
        expected_nvlinks_ = std::max(expected_nvlinks_, gpu[Metric::kNvlinksUp].value_or(0));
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
      check_heat_and_power();
      if (history != nullptr) check_trends();
    }
  }

  Results results;

 private:
  using Judgement = std::pair<Status, std::string>;

  [[nodiscard]] double value(Metric metric) const { return (*gpu_)[metric].value_or(0); }

  /// The GPU's power limit, as a fraction of its default limit.
  static std::optional<double> power_limit_share(const GpuSample& gpu) {
    const std::optional<double> limit = gpu[Metric::kPowerLimit];
    const double default_limit = gpu[Metric::kDefaultPowerLimit].value_or(0);
    return limit && default_limit > 0 ? std::optional(*limit / default_limit) : std::nullopt;
  }

  /// Whether the current GPU has all of `metrics`. If not, `check` is recorded as skipped, with the
  /// cause. `is_optional` is for checks that only some GPU models support.
  bool has_metrics(const char* check, std::initializer_list<Metric> metrics,
                   bool is_optional = false) {
    for (const Metric metric : metrics) {
      if ((*gpu_)[metric]) continue;
      const auto why = gpu_->missing.find(metric);
      const std::string reason =
          why != gpu_->missing.end() ? why->second : "no source has the value";
      results.push_back(skipped(check, reason, is_optional, gpu_->uuid));
      return false;
    }
    return true;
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
    if (has_metrics("ecc", {Metric::kUncorrected}, (*gpu_)[Metric::kEccOn] == 0)) {
      add("ecc", Status::kDegraded, value(Metric::kUncorrected) > 0,
          fmt::format("{:.0f} uncorrectable errors since the last reset",
                      value(Metric::kUncorrected)));
    }
    if (has_metrics("ecc_mode", {Metric::kEccOn}))
      add("ecc_mode", Status::kDegraded, value(Metric::kEccOn) == 0,
          value(Metric::kEccOn) == 0 ? "ECC is off" : "ECC is on");
    if (has_metrics("sram", {Metric::kSramOverThreshold}, true)) {
      const bool is_over = value(Metric::kSramOverThreshold) > 0;
      add("sram", Status::kFailed, is_over,
          is_over ? "SRAM errors have passed NVIDIA's limit" : "");
    }
    if (has_metrics("recovery", {Metric::kRecoveryAction}, true)) {
      const double action = value(Metric::kRecoveryAction);
      add("recovery", Status::kDegraded, action > 0,
          fmt::format("the driver asks for {}",
                      kRecoveryActions[static_cast<int>(std::min(action, 4.0))]));
    }
  }

  /// Checks the remapping of bad memory rows or, on GPUs before the A100, the retiring of pages.
  void check_spare_rows() {
    constexpr double kMaxRetiredPages = 63;
    const bool has_pages = !(*gpu_)[Metric::kRemapFailed] && (*gpu_)[Metric::kPagesPending];
    if (!has_pages && !has_metrics("row_remap", {Metric::kRemapFailed})) return;
    if (value(Metric::kRemapFailed) > 0)
      return add("row_remap", {Status::kFailed, "a row could not be remapped"});
    if (value(Metric::kPagesRetired) >= kMaxRetiredPages)
      return add("row_remap", {Status::kFailed, fmt::format("{:.0f} pages are retired",
                                                            value(Metric::kPagesRetired))});
    if (value(Metric::kRemapPending) + value(Metric::kPagesPending) > 0)
      return add("row_remap",
                 {Status::kDegraded, "bad memory stays in use until the GPU is reset"});
    add("row_remap", {Status::kPassed, ""});
    if (has_pages || !has_metrics("spare_rows", {Metric::kBanksLow, Metric::kBanksExhausted}, true))
      return;
    const double full = value(Metric::kBanksExhausted);
    add("spare_rows", full > 0 ? Status::kDegraded : Status::kNoticed,
        full + value(Metric::kBanksLow) > 0,
        fmt::format("{:.0f} banks have no spare row, and {:.0f} have few", full,
                    value(Metric::kBanksLow)));
  }

  /// An idle GPU may lower its link to save power, so only a busy GPU can fail. The skip is
  /// optional in `watch`, where idle GPUs are normal.
  void check_pcie() {
    constexpr double kBusyPercent = 30;
    if (!has_metrics("pcie",
                     {Metric::kPcieGeneration, Metric::kMaxPcieGeneration, Metric::kPcieWidth,
                      Metric::kMaxPcieWidth},
                     history_ != nullptr))
      return;
    const bool is_reduced = value(Metric::kPcieGeneration) < value(Metric::kMaxPcieGeneration) ||
                            value(Metric::kPcieWidth) < value(Metric::kMaxPcieWidth);
    const std::string text = fmt::format(
        "generation {:.0f} of {:.0f}, and {:.0f} lanes of {:.0f}", value(Metric::kPcieGeneration),
        value(Metric::kMaxPcieGeneration), value(Metric::kPcieWidth), value(Metric::kMaxPcieWidth));
    if (is_reduced && value(Metric::kUtilisation) < kBusyPercent)
      return results.push_back(skipped("pcie",
                                       text + ", but the GPU is idle and may be saving power",
                                       history_ != nullptr, gpu_->uuid));
    add("pcie", Status::kDegraded, is_reduced, text);
  }

  void check_nvlink() {
    if (has_metrics("nvlink", {Metric::kNvlinksUp}, expected_nvlinks_ == 0)) {
      const double up = value(Metric::kNvlinksUp);
      const double wanted =
          history_ != nullptr
              ? std::max(expected_nvlinks_, history_->running_max(gpu_->uuid + " nvlinks", up))
              : expected_nvlinks_;
      if (wanted == 0) {
        results.push_back(skipped("nvlink", "no GPU has a link up, and --nvlinks expects none",
                                  true, gpu_->uuid));
      } else {
        add("nvlink", Status::kDegraded, up < wanted,
            fmt::format("{:.0f} of {:.0f} links are up", up, wanted));
      }
    }
    if (!has_metrics("nvswitch", {Metric::kFabricJoined}, true)) return;
    if (value(Metric::kFabricJoined) != 0 && value(Metric::kFabricError) != 0)
      return add("nvswitch", {Status::kFailed,
                              fmt::format("joining the fabric has failed, with NVML's error {:.0f}",
                                          value(Metric::kFabricError))});
    if (value(Metric::kFabricJoined) != 0) return add("nvswitch", {Status::kPassed, ""});
    // This is normal for a while after each boot.
    results.push_back(
        skipped("nvswitch", "the GPU has not yet joined the fabric; is the fabric manager running?",
                false, gpu_->uuid));
  }

  void check_heat_and_power() {
    constexpr double kMarginCelsius = 3;
    constexpr double kMinShare = 0.9;
    if (has_metrics("temperature", {Metric::kCelsius, Metric::kSlowdownCelsius}, true)) {
      add("temperature", Status::kNoticed,
          value(Metric::kCelsius) + kMarginCelsius >= value(Metric::kSlowdownCelsius),
          fmt::format("the GPU is at {:.0f} C, and slows down at {:.0f}", value(Metric::kCelsius),
                      value(Metric::kSlowdownCelsius)));
    }
    // A site may lower the limit of all its GPUs on purpose, so each is compared with the others.
    if (has_metrics("power", {Metric::kPowerLimit, Metric::kDefaultPowerLimit}, true)) {
      add("power", Status::kNoticed, power_limit_share(*gpu_) < kMinShare * highest_power_share_,
          fmt::format("the power limit is {:.0f} W, and the default is {:.0f}",
                      value(Metric::kPowerLimit) / 1000, value(Metric::kDefaultPowerLimit) / 1000));
    }
  }

  void check_trends() {
    constexpr double kGigatransfers[] = {2.5, 5, 8, 16, 32, 64};
    const double generation = std::clamp((*gpu_)[Metric::kMaxPcieGeneration].value_or(5), 1.0, 6.0);
    const double lanes = std::max(1.0, (*gpu_)[Metric::kMaxPcieWidth].value_or(16));
    // DCGM's limit for a minute, scaled to an hour.
    const double replays =
        60 * std::ceil(0.06 * kGigatransfers[static_cast<int>(generation) - 1] * lanes);
    for (const auto& [check, metric, limit, what] :
         {std::tuple("ecc_trend", Metric::kCorrected, 1000.0, "corrected errors"),
          std::tuple("pcie_replays", Metric::kPcieReplays, replays, "replays"),
          std::tuple("nvlink_errors", Metric::kNvlinkErrors, 100 * 3600.0, "damaged packets"),
          std::tuple("nvlink_recoveries", Metric::kNvlinkRecoveries, 3.0, "recoveries")}) {
      if (!has_metrics(check, {metric}, metric != Metric::kCorrected)) continue;
      const std::string key = fmt::format("{} {}", gpu_->uuid, check);
      history_->add_counter(key, value(metric));
      add(check, history_->trend(key, limit, what));
    }
    if (has_metrics("throttling", {Metric::kClockEvents})) check_throttling();
  }

  /// Estimates from the samples how long heat or a power brake slowed the GPU. The power cap does
  /// not count, since a busy GPU always runs against it.
  void check_throttling() {
    constexpr double kMaxSeconds = 300;
    const auto events = static_cast<std::uint64_t>(value(Metric::kClockEvents));
    const std::string key = gpu_->uuid + " throttling";
    const auto now = static_cast<double>(history_->now());
    const double elapsed = (now - history_->exchange(key, now).value_or(now)) / 1000;
    if ((events & (kHardwareSlowdowns | kThermalSlowdown)) != 0)
      history_->add(key, std::min(elapsed, kMaxSeconds / 3));
    const double seconds = history_->in_hour(key);
    add("throttling", seconds >= kMaxSeconds ? Status::kDegraded : Status::kNoticed,
        seconds >= kMaxSeconds || (events & kHardwareSlowdowns) != 0,
        fmt::format("heat or a power brake slowed the GPU for {:.0f} s of the last hour (reasons "
                    "now: {:#x})",
                    seconds, events));
  }

  History* history_;
  const GpuSample* gpu_ = nullptr;  ///< The GPU being checked.
  double expected_nvlinks_;
  double highest_power_share_ = 0;
};

}  // namespace sdcwatch::health
