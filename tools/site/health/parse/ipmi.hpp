#pragma once

// Parses the sensors and the event log, as `ipmitool sdr elist` and `ipmitool sel elist` print
// them.

#include "input.hpp"

namespace sdcwatch::health {

/// The check that a sensor belongs to, from the sensor's name or its IPMI entity id.
inline std::string check_name_of(std::string_view name, std::string_view entity) {
  const std::string lower = lower_case(name);
  const std::string_view type = entity.substr(0, entity.find('.'));
  if (lower.starts_with("ps") || contains(lower, "power") || type == "10" || type == "19")
    return "power_supply";
  if (contains(lower, "fan") || type == "29" || type == "30") return "fan";
  if (contains(lower, "drive") || contains(lower, "hdd") || contains(lower, "disk") ||
      type == "4" || type == "26")
    return "disk";
  if (contains(lower, "dimm") || contains(lower, "mem") || type == "32" || type == "8")
    return "dimm";
  return "sensor";
}

/// The worst status among a discrete sensor's comma-separated states.
inline Status status_of_states(std::string_view states) {
  constexpr std::string_view kDegrading[] = {
      "failure detected",       "predictive failure", "ac lost",           "redundancy lost",
      "redundancy degraded",    "non-redundant",      "uncorrectable ecc", "logging limit reached",
      "memory device disabled", "drive fault",        "in failed array",   "in critical array"};
  const std::string lower = lower_case(states);
  Status status = Status::kPassed;
  for (const std::string_view state : split(lower, ",")) {
    if (contains(state, "deasserted")) continue;
    if (std::ranges::any_of(kDegrading,
                            [&](std::string_view each) { return contains(state, each); }))
      return Status::kDegraded;
    if (contains(state, "correctable ecc")) status = Status::kNoticed;
  }
  return status;
}

/// Returns a result for each readable sensor. A discrete sensor says `ok` whenever it can be read,
/// so its states decide. Throws `InputError` if no sensor is readable.
inline Results parse_sensors(std::string_view text) {
  Results results;
  for (const std::string_view line : lines_of(text)) {
    const StringViews cells = split(line, "|", true);
    if (cells.size() != 3 && cells.size() != 5) continue;
    const bool is_short_form = cells.size() == 3;
    const std::string_view reading = cells[is_short_form ? 1 : 4];
    const std::string_view level = cells[2];
    if (level == "ns" || (is_short_form && reading.starts_with("0x"))) continue;
    const Status status = level.ends_with("cr") || level.ends_with("nr") ? Status::kDegraded
                          : level.ends_with("nc") ? Status::kNoticed
                                                  : status_of_states(reading);
    if (status == Status::kPassed && level != "ok") continue;
    results.push_back(
        {check_name_of(cells[0], is_short_form ? "" : cells[3]),
         status,
         fmt::format("{} ({})", reading, level),
         {},
         is_short_form ? std::string(cells[0]) : fmt::format("{} {}", cells[0], cells[1])});
  }
  if (results.empty()) throw InputError("ipmitool lists no sensor that can be read");
  return results;
}

/// Returns the bad events that have not been deasserted since. Their dates are ignored, because the
/// format depends on the locale.
inline Results parse_event_log(std::string_view text) {
  Results results;
  for (const std::string_view line : lines_of(text)) {
    const StringViews cells = split(line, "|", true);
    if (cells.size() < 6) continue;
    const Status status = status_of_states(cells[4]);
    if (status == Status::kPassed) continue;
    Result event{
        check_name_of(cells[3], ""), status, std::string(cells[4]), {}, std::string(cells[3])};
    event.event_key = fmt::format("{}|{}|{}", cells[0], cells[3], cells[4]);
    if (lower_case(cells[5]) != "deasserted") {
      results.push_back(std::move(event));
    } else {
      std::erase_if(results, [&](const Result& other) {
        return other.site == event.site && other.detail == event.detail;
      });
    }
  }
  return results;
}

}  // namespace sdcwatch::health
