#pragma once

// The page of NVIDIA's DCGM exporter, in Prometheus' text format.

#include "input.hpp"
#include "site/health/gpu.hpp"

namespace sdcwatch::health {

/// Takes `{name="value",...}` off the front of `rest`.
inline std::map<std::string, std::string> take_labels(std::string_view& rest) {
  std::map<std::string, std::string> labels;
  for (std::size_t open = 0; (open = rest.find_first_of("\"}")) != std::string_view::npos;) {
    const bool is_end = rest[open] == '}';
    const Pieces name = split(rest.substr(0, open), "{,=");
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

inline std::vector<GpuSample> parse_dcgm(std::string_view page) {
  constexpr std::string_view kPrefix = "DCGM_FI_DEV_";
  constexpr double kFirstBlank32 = 0x7ffffff0;
  static const std::map<std::string_view, Gauge> gauges{
      {"ECC_CURRENT", Gauge::kEccOn},
      {"ECC_SBE_VOL_TOTAL", Gauge::kCorrected},
      {"ECC_DBE_VOL_TOTAL", Gauge::kUncorrected},
      {"ROW_REMAP_PENDING", Gauge::kRemapPending},
      {"ROW_REMAP_FAILURE", Gauge::kRemapFailed},
      {"RETIRED_PENDING", Gauge::kPagesPending},
      {"CLOCKS_EVENT_REASONS", Gauge::kClockEvents},
      {"CLOCK_THROTTLE_REASONS", Gauge::kClockEvents},
      {"GPU_TEMP", Gauge::kCelsius},
      {"SLOWDOWN_TEMP", Gauge::kSlowdownCelsius},
      {"GPU_UTIL", Gauge::kUtilisation},
      {"PCIE_REPLAY_COUNTER", Gauge::kPcieReplays},
      {"NVLINK_CRC_FLIT_ERROR_COUNT_TOTAL", Gauge::kNvlinkErrors},
      {"NVLINK_RECOVERY_ERROR_COUNT_TOTAL", Gauge::kNvlinkRecoveries},
      {"XID_ERRORS", Gauge::kLastXid}};
  std::map<std::string, GpuSample> by_uuid;
  for (std::string_view line : lines_of(page)) {
    const std::size_t brace = line.find('{');
    if (!line.starts_with(kPrefix) || brace == std::string_view::npos) continue;
    const auto gauge = gauges.find(trimmed(line.substr(kPrefix.size(), brace - kPrefix.size())));
    if (gauge == gauges.end()) continue;
    line.remove_prefix(brace);
    std::map<std::string, std::string> labels = take_labels(line);
    const Pieces words = split(line, " \t");
    const std::optional<double> value = words.empty() ? std::nullopt : number_in(words[0]);
    if (!value || labels["uuid"].empty() || (*value >= kFirstBlank32 && *value < 0x1p31)) continue;
    GpuSample& gpu = by_uuid[labels["uuid"]];
    gpu.uuid = labels["uuid"];
    gpu.model = labels["modelname"];
    gpu.pci = pci_of(labels["pci_bus_id"]);
    // Each MIG instance and each pod repeats its GPU's value.
    gpu.values[gauge->second] = std::max(gpu.values[gauge->second], *value);
  }
  if (by_uuid.empty()) throw InputError("it has none of DCGM's metrics of a GPU's health");
  std::vector<GpuSample> gpus;
  gpus.reserve(by_uuid.size());
  for (auto& [uuid, gpu] : by_uuid) gpus.push_back(std::move(gpu));
  return gpus;
}

}  // namespace sdcwatch::health
