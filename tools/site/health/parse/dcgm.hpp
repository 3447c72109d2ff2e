#pragma once

// Parses the metrics page of NVIDIA's DCGM exporter, which is in Prometheus' text format.

#include "input.hpp"
#include "site/health/measurements.hpp"

namespace sdcwatch::health {

/// Removes `{name="value",...}` from the front of `rest`, and returns the labels by lower-case
/// name.
inline std::map<std::string, std::string> take_labels(std::string_view& rest) {
  std::map<std::string, std::string> labels;
  for (std::size_t open = 0; (open = rest.find_first_of("\"}")) != std::string_view::npos;) {
    const bool is_end = rest[open] == '}';
    const StringViews name = split(rest.substr(0, open), "{,=");
    rest.remove_prefix(open + 1);
    if (is_end || name.empty()) break;
    std::string& value = labels[lower_case(name[0])];
    for (; !rest.empty() && rest[0] != '"'; rest.remove_prefix(1)) {
      if (rest[0] == '\\' && rest.size() > 1) rest.remove_prefix(1);
      value += rest[0];
    }
    rest.remove_prefix(std::min<std::size_t>(1, rest.size()));
  }
  return labels;
}

/// Returns one sample for each GPU. Throws `InputError` if the page is cut short, or has no metric
/// that is used here.
inline std::vector<GpuSample> parse_dcgm(std::string_view page) {
  constexpr std::string_view kPrefix = "DCGM_FI_DEV_";
  using enum Metric;
  // From dcgm_fields.h of DCGM 4.6.0: each field's name there, and then its older names.
  static const std::map<std::string_view, Metric> metrics{
      {"ECC_MODE", kEccOn},
      {"ECC_CURRENT", kEccOn},
      {"ECC_SBE_VOL_TOTAL", kCorrected},
      {"ECC_DBE_VOL_TOTAL", kUncorrected},
      {"SRAM_EXCEEDED", kSramOverThreshold},
      {"THRESHOLD_SRM", kSramOverThreshold},
      {"ROW_REMAP_PENDING", kRemapPending},
      {"ROW_REMAP_FAILED", kRemapFailed},
      {"ROW_REMAP_FAILURE", kRemapFailed},
      {"ROW_REMAP_UNCORRECTABLE_TOTAL", kRemappedRows},
      {"UNCORRECTABLE_REMAPPED_ROWS", kRemappedRows},
      {"PAGE_RETIRED_SBE_TOTAL", kPagesRetiredForSingleBits},
      {"RETIRED_SBE", kPagesRetiredForSingleBits},
      {"PAGE_RETIRED_DBE_TOTAL", kPagesRetiredForDoubleBits},
      {"RETIRED_DBE", kPagesRetiredForDoubleBits},
      {"PAGE_RETIRED_PENDING", kPagesPending},
      {"RETIRED_PENDING", kPagesPending},
      {"CLOCKS_EVENT_REASONS", kClockEvents},
      {"CLOCK_THROTTLE_REASONS", kClockEvents},
      {"GPU_TEMP_CELSIUS", kCelsius},
      {"GPU_TEMP", kCelsius},
      {"GPU_TEMP_SLOWDOWN_CELSIUS", kSlowdownCelsius},
      {"SLOWDOWN_TEMP", kSlowdownCelsius},
      {"GPU_UTIL_RATIO", kUtilisation},
      {"GPU_UTIL", kUtilisation},  // In percent, under both names.
      {"PCIE_REPLAY_TOTAL", kPcieReplays},
      {"PCIE_REPLAY_COUNTER", kPcieReplays},
      {"NVLINK_CRC_FLIT_ERROR_TOTAL", kNvlinkErrors},
      {"NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", kNvlinkErrors},
      {"NVLINK_EFFECTIVE_ERROR_TOTAL", kNvlinkEffectiveErrors},
      {"NVLINK_COUNT_EFFECTIVE_ERRORS", kNvlinkEffectiveErrors},
      {"NVLINK_RECOVERY_ERROR_TOTAL", kNvlinkRecoveries},
      {"NVLINK_RECOVERY_ERROR_COUNT_TOTAL", kNvlinkRecoveries},
      {"NVLINK_RECOVERY_EVENT_TOTAL", kNvlinkRecoveries},
      {"NVLINK_COUNT_LINK_RECOVERY_EVENTS", kNvlinkRecoveries},
      {"FABRIC_HEALTH_MASK", kFabricHealth},
      {"GPU_RECOVERY_ACTION", kRecoveryAction},
      {"GET_GPU_RECOVERY_ACTION", kRecoveryAction},
      {"XID_ERROR", kLastXid},
      {"XID_ERRORS", kLastXid}};
  if (contains(page, kPrefix) && !page.ends_with('\n'))
    throw InputError("the page's last line has no end, so the page may be cut short");
  std::map<std::string, GpuSample> by_uuid;
  for (std::string_view line : lines_of(page)) {
    const std::size_t brace = line.find('{');
    if (!line.starts_with(kPrefix) || brace == std::string_view::npos) continue;
    const auto metric = metrics.find(trimmed(line.substr(kPrefix.size(), brace - kPrefix.size())));
    if (metric == metrics.end()) continue;
    line.remove_prefix(brace);
    std::map<std::string, std::string> labels = take_labels(line);
    const StringViews words = split(line, " \t");
    const std::optional<double> value = words.empty() ? std::nullopt : parse_number(words[0]);
    if (!value || labels["uuid"].empty()) continue;
    GpuSample& gpu = by_uuid[labels["uuid"]];
    gpu.uuid = labels["uuid"];
    gpu.model = labels["modelname"];
    gpu.pci = canonical_pci(labels["pci_bus_id"]);
    if (!labels["gpu_i_id"].empty()) gpu.values[kMigOn] = 1;
    if (!is_possible(metric->second, *value)) {
      gpu.missing[metric->second] = fmt::format("DCGM's reading {:.0f} cannot be true", *value);
      continue;
    }
    // The exporter repeats a GPU's value for each MIG instance and each pod.
    gpu.values[metric->second] = std::max(gpu.values[metric->second], *value);
  }
  if (by_uuid.empty()) throw InputError("the page has none of DCGM's health metrics");
  std::vector<GpuSample> gpus;
  gpus.reserve(by_uuid.size());
  for (auto& [uuid, gpu] : by_uuid) gpus.push_back(std::move(gpu));
  return gpus;
}

}  // namespace sdcwatch::health
