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

/// Returns one sample for each GPU. Throws `InputError` if the page has no metric that is used
/// here.
inline std::vector<GpuSample> parse_dcgm(std::string_view page) {
  constexpr std::string_view kPrefix = "DCGM_FI_DEV_";
  constexpr double kFirstBlank32 = 0x7ffffff0;  // DCGM's first 32-bit marker for "no value".
  static const std::map<std::string_view, Metric> metrics{
      {"ECC_CURRENT", Metric::kEccOn},
      {"ECC_SBE_VOL_TOTAL", Metric::kCorrected},
      {"ECC_DBE_VOL_TOTAL", Metric::kUncorrected},
      {"ROW_REMAP_PENDING", Metric::kRemapPending},
      {"ROW_REMAP_FAILURE", Metric::kRemapFailed},
      {"RETIRED_PENDING", Metric::kPagesPending},
      {"CLOCKS_EVENT_REASONS", Metric::kClockEvents},
      {"CLOCK_THROTTLE_REASONS", Metric::kClockEvents},
      {"GPU_TEMP", Metric::kCelsius},
      {"SLOWDOWN_TEMP", Metric::kSlowdownCelsius},
      {"GPU_UTIL", Metric::kUtilisation},
      {"PCIE_REPLAY_COUNTER", Metric::kPcieReplays},
      {"NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", Metric::kNvlinkErrors},
      {"NVLINK_RECOVERY_ERROR_COUNT_TOTAL", Metric::kNvlinkRecoveries},
      {"XID_ERRORS", Metric::kLastXid}};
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
    if (!value || labels["uuid"].empty() || (*value >= kFirstBlank32 && *value < 0x1p31)) continue;
    GpuSample& gpu = by_uuid[labels["uuid"]];
    gpu.uuid = labels["uuid"];
    gpu.model = labels["modelname"];
    gpu.pci = canonical_pci(labels["pci_bus_id"]);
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
