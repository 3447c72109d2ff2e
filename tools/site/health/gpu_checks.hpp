#pragma once

// Judges what NVML and DCGM say of the GPUs. docs/health.md gives the source of each limit.

#include "gpu.hpp"
#include "history.hpp"

namespace sdcwatch::health {

/// What a node should have. Where it is silent, its other GPUs and its past say.
struct Expected {
  std::optional<int> gpus;
  std::optional<int> nvlinks;
};

class GpuChecks {
 public:
  /// Without a `history`, trends are left out.
  GpuChecks(const std::vector<GpuSample>& gpus, const Expected& expected, History* history)
      : history_(history), nvlinks_(expected.nvlinks.value_or(0)) {
    count(gpus, expected);
    for (const GpuSample& gpu : gpus) {
      if (!expected.nvlinks) nvlinks_ = std::max(nvlinks_, gpu[Gauge::kNvlinksUp].value_or(0));
      power_limit_ = std::max(power_limit_, share_of_power(gpu).value_or(0));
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

  [[nodiscard]] double value(Gauge gauge) const { return (*gpu_)[gauge].value_or(0); }

  static std::optional<double> share_of_power(const GpuSample& gpu) {
    const std::optional<double> limit = gpu[Gauge::kPowerLimit];
    const double usual = gpu[Gauge::kDefaultPowerLimit].value_or(0);
    return limit && usual > 0 ? std::optional(*limit / usual) : std::nullopt;
  }

  /// Otherwise the check is skipped. One that only some models have is optional if this one lacks
  /// it.
  bool knows(const char* check, std::initializer_list<Gauge> gauges, bool is_rare = false) {
    for (const Gauge gauge : gauges) {
      if ((*gpu_)[gauge]) continue;
      const auto why = gpu_->missing.find(gauge);
      const std::string reason =
          why != gpu_->missing.end() ? why->second : "no source has the value";
      results.push_back(skipped(check, reason, is_rare, gpu_->uuid));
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

  void count(const std::vector<GpuSample>& gpus, const Expected& expected) {
    const auto found = static_cast<double>(gpus.size());
    const double due = expected.gpus         ? *expected.gpus
                       : history_ != nullptr ? history_->most("gpus", found)
                                             : -1;
    if (due < 0)
      return results.push_back(
          skipped("gpu_count", "--gpus does not say how many to expect", found > 0));
    results.push_back({"gpu_count", found < due ? Status::kFailed : Status::kPassed,
                       fmt::format("{:.0f} of {:.0f} GPUs are there", found, due)});
  }

  void check_memory() {
    if (knows("ecc", {Gauge::kUncorrected}, (*gpu_)[Gauge::kEccOn] == 0)) {
      add("ecc", Status::kDegraded, value(Gauge::kUncorrected) > 0,
          fmt::format("{:.0f} uncorrectable errors since the last reset",
                      value(Gauge::kUncorrected)));
    }
    if (knows("ecc_mode", {Gauge::kEccOn}))
      add("ecc_mode", Status::kDegraded, value(Gauge::kEccOn) == 0,
          value(Gauge::kEccOn) == 0 ? "ECC is off" : "ECC is on");
    if (knows("sram", {Gauge::kSramWornOut}, true)) {
      const bool is_worn = value(Gauge::kSramWornOut) > 0;
      add("sram", Status::kFailed, is_worn, is_worn ? "its errors have passed NVIDIA's limit" : "");
    }
    if (knows("recovery", {Gauge::kRecoveryAction}, true)) {
      constexpr const char* kActions[] = {"nothing", "a reset", "a reboot",
                                          "a drain of peer traffic", "a drain and a reset"};
      const double action = value(Gauge::kRecoveryAction);
      add("recovery", Status::kDegraded, action > 0,
          fmt::format("the driver asks for {}", kActions[static_cast<int>(std::min(action, 4.0))]));
    }
  }

  /// Before the A100, pages were retired instead.
  void check_spare_rows() {
    constexpr double kMostRetired = 63;
    const bool has_pages = !(*gpu_)[Gauge::kRemapFailed] && (*gpu_)[Gauge::kPagesPending];
    if (!has_pages && !knows("row_remap", {Gauge::kRemapFailed})) return;
    if (value(Gauge::kRemapFailed) > 0)
      return add("row_remap", {Status::kFailed, "a row could not be remapped"});
    if (value(Gauge::kPagesRetired) >= kMostRetired)
      return add("row_remap", {Status::kFailed, fmt::format("{:.0f} pages are retired",
                                                            value(Gauge::kPagesRetired))});
    if (value(Gauge::kRemapPending) + value(Gauge::kPagesPending) > 0)
      return add("row_remap",
                 {Status::kDegraded, "bad memory stays in use until the GPU is reset"});
    add("row_remap", {Status::kPassed, ""});
    if (has_pages || !knows("spare_rows", {Gauge::kBanksLow, Gauge::kBanksFull}, true)) return;
    const double full = value(Gauge::kBanksFull);
    add("spare_rows", full > 0 ? Status::kDegraded : Status::kNoticed,
        full + value(Gauge::kBanksLow) > 0,
        fmt::format("{:.0f} banks have no spare row, and {:.0f} have few", full,
                    value(Gauge::kBanksLow)));
  }

  void check_pcie() {
    constexpr double kBusyPercent = 30;
    if (!knows("pcie",
               {Gauge::kPcieGeneration, Gauge::kMaxPcieGeneration, Gauge::kPcieWidth,
                Gauge::kMaxPcieWidth},
               history_ != nullptr))
      return;
    const bool is_reduced = value(Gauge::kPcieGeneration) < value(Gauge::kMaxPcieGeneration) ||
                            value(Gauge::kPcieWidth) < value(Gauge::kMaxPcieWidth);
    const std::string text = fmt::format(
        "generation {:.0f} of {:.0f}, and {:.0f} lanes of {:.0f}", value(Gauge::kPcieGeneration),
        value(Gauge::kMaxPcieGeneration), value(Gauge::kPcieWidth), value(Gauge::kMaxPcieWidth));
    if (is_reduced && value(Gauge::kUtilisation) < kBusyPercent)
      return results.push_back(skipped("pcie", text + ", but an idle GPU may save power so",
                                       history_ != nullptr, gpu_->uuid));
    add("pcie", Status::kDegraded, is_reduced, text);
  }

  void check_nvlink() {
    constexpr double kRegistered = 3;
    if (knows("nvlink", {Gauge::kNvlinksUp}, nvlinks_ == 0)) {
      const double up = value(Gauge::kNvlinksUp);
      const double due = history_ != nullptr
                             ? std::max(nvlinks_, history_->most(gpu_->uuid + " nvlinks", up))
                             : nvlinks_;
      if (due == 0) {
        results.push_back(skipped("nvlink", "no GPU has a link up, and --nvlinks expects none",
                                  true, gpu_->uuid));
      } else {
        add("nvlink", Status::kDegraded, up < due,
            fmt::format("{:.0f} of {:.0f} links are up", up, due));
      }
    }
    if (!knows("nvswitch", {Gauge::kFabricState}, true)) return;
    if (value(Gauge::kFabricStatus) != 0 && value(Gauge::kFabricState) == kRegistered)
      return add("nvswitch", {Status::kFailed,
                              fmt::format("joining the fabric has failed, with NVML's error {:.0f}",
                                          value(Gauge::kFabricStatus))});
    if (value(Gauge::kFabricState) == kRegistered) return add("nvswitch", {Status::kPassed, ""});
    // That is so for a while after each boot.
    results.push_back(skipped("nvswitch",
                              "it has not yet joined the fabric; is the fabric manager running?",
                              false, gpu_->uuid));
  }

  void check_heat_and_power() {
    constexpr double kMarginCelsius = 3;
    constexpr double kLeastShare = 0.9;
    if (knows("temperature", {Gauge::kCelsius, Gauge::kSlowdownCelsius}, true)) {
      add("temperature", Status::kNoticed,
          value(Gauge::kCelsius) + kMarginCelsius >= value(Gauge::kSlowdownCelsius),
          fmt::format("it is at {:.0f} C, and slows down at {:.0f}", value(Gauge::kCelsius),
                      value(Gauge::kSlowdownCelsius)));
    }
    // Sites lower the limit for all GPUs on purpose.
    if (knows("power", {Gauge::kPowerLimit, Gauge::kDefaultPowerLimit}, true)) {
      add("power", Status::kNoticed, share_of_power(*gpu_) < kLeastShare * power_limit_,
          fmt::format("its limit is {:.0f} W, of {:.0f} by default",
                      value(Gauge::kPowerLimit) / 1000, value(Gauge::kDefaultPowerLimit) / 1000));
    }
  }

  void check_trends() {
    constexpr double kGigatransfers[] = {2.5, 5, 8, 16, 32, 64};
    const double generation = std::clamp((*gpu_)[Gauge::kMaxPcieGeneration].value_or(5), 1.0, 6.0);
    const double lanes = std::max(1.0, (*gpu_)[Gauge::kMaxPcieWidth].value_or(16));
    const double replays =
        60 * std::ceil(0.06 * kGigatransfers[static_cast<int>(generation) - 1] * lanes);
    for (const auto& [check, gauge, limit, what] :
         {std::tuple("ecc_trend", Gauge::kCorrected, 1000.0, "corrected errors"),
          std::tuple("pcie_replays", Gauge::kPcieReplays, replays, "replays"),
          std::tuple("nvlink_errors", Gauge::kNvlinkErrors, 100 * 3600.0, "damaged packets"),
          std::tuple("nvlink_recoveries", Gauge::kNvlinkRecoveries, 3.0, "recoveries")}) {
      if (!knows(check, {gauge}, gauge != Gauge::kCorrected)) continue;
      const std::string key = fmt::format("{} {}", gpu_->uuid, check);
      history_->count(key, value(gauge));
      add(check, history_->trend(key, limit, what));
    }
    if (knows("throttling", {Gauge::kClockEvents})) check_throttling();
  }

  /// The power cap is left out, since a busy GPU runs against it.
  void check_throttling() {
    constexpr std::uint64_t kByHardware = 0x8 | 0x40 | 0x80;
    constexpr std::uint64_t kByHeat = 0x20;
    constexpr double kMostSeconds = 300;
    const auto events = static_cast<std::uint64_t>(value(Gauge::kClockEvents));
    const std::string key = gpu_->uuid + " throttling";
    const auto now = static_cast<double>(history_->now());
    const double pause = (now - history_->exchange(key, now).value_or(now)) / 1000;
    if ((events & (kByHardware | kByHeat)) != 0)
      history_->add(key, std::min(pause, kMostSeconds / 3));
    const double seconds = history_->in_hour(key);
    add("throttling", seconds >= kMostSeconds ? Status::kDegraded : Status::kNoticed,
        seconds >= kMostSeconds || (events & kByHardware) != 0,
        fmt::format(
            "heat or a power brake slowed it for {:.0f} s of the last hour (reasons now: {:#x})",
            seconds, events));
  }

  History* history_;
  const GpuSample* gpu_ = nullptr;
  double nvlinks_;
  double power_limit_ = 0;
};

}  // namespace sdcwatch::health
