#pragma once

// Parses the sensors and the event log, as `ipmitool sdr elist` and `ipmitool sel elist` print
// them.

#include "common/failure_modes.hpp"
#include "ipmi_states.hpp"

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

/// Whether a threshold sensor's reading is a temperature that no working part has. BMCs give such
/// values, as 255 or -128, when a sensor does not answer.
inline bool is_impossible(std::string_view reading) {
  const double value = std::strtod(std::string(reading).c_str(), nullptr);
  return reading.ends_with("degrees C") && (value > 200 || value <= -127);
}

/// Returns a result for each readable sensor. A discrete sensor says `ok` whenever it can be read,
/// so its states decide. Throws `InputError` if no sensor is readable.
inline Results parse_sensors(std::string_view text) {
  Results results;
  Results skips;
  for (const std::string_view line : lines_of(text)) {
    const StringViews cells = split(line, "|", true);
    if (cells.size() != 3 && cells.size() != 5) {
      if (cells.size() > 1)
        skips = {skipped("ipmi", fmt::format("a line is not understood: {:.100}",
                                             cli::as_utf8(std::string(line))))};
      continue;
    }
    const bool is_short_form = cells.size() == 3;
    const std::string_view reading = cells[is_short_form ? 1 : 4];
    const std::string_view level = cells[2];
    if (level == "ns" || (is_short_form && reading.starts_with("0x"))) continue;
    const Status status = is_impossible(reading)                           ? Status::kSkipped
                          : level.ends_with("cr") || level.ends_with("nr") ? Status::kDegraded
                          : level == "ok" ? status_of_states(reading)
                                          : Status::kNoticed;
    results.push_back(
        {check_name_of(cells[0], is_short_form ? "" : cells[3]),
         status,
         fmt::format("{} ({}){}", reading, level,
                     status == Status::kSkipped ? " cannot be true" : ""),
         {},
         is_short_form ? std::string(cells[0]) : fmt::format("{} {}", cells[0], cells[1])});
  }
  if (results.empty()) throw InputError("ipmitool lists no sensor that can be read");
  append(results, skips);
  return results;
}

/// Returns the bad events. Their dates are ignored, because the format depends on the locale.
/// Throws `InputError` if the text is no event log.
inline Results parse_event_log(std::string_view text) {
  Results results;
  bool is_log = trimmed(text).empty() || contains(text, "SEL has no entries");
  for (const std::string_view line : lines_of(text)) {
    const StringViews cells = split(line, "|", true);
    is_log = is_log || cells.size() >= 3;
    if (cells.size() < 6 || cells[3].starts_with("OEM record"))
      continue;  // Only its vendor can read that.
    const Status if_unknown = is_routine(cells[3]) ? Status::kPassed : Status::kNoticed;
    const Status status = cells[4].empty() ? if_unknown : status_of_states(cells[4], if_unknown);
    if (status == Status::kPassed) continue;
    Result event{
        check_name_of(cells[3], ""), status, std::string(cells[4]), {}, std::string(cells[3])};
    event.event_key = fmt::format("{}|{}|{}", cells[0], cells[3], cells[4]);
    if (lower_case(cells[5]) != "deasserted") {
      results.push_back(std::move(event));
      continue;
    }
    // A supply, a fan or a reading can recover. A processor's or a DIMM's error is deasserted by
    // the reboot that it has caused, and is still worth knowing.
    const bool has_recovered = cli::is_among(event.check, {"power_supply", "fan", "disk"}) ||
                               contains(event.detail, " going ");
    for (Result& earlier : results) {
      if (earlier.site == event.site && earlier.detail == event.detail)
        earlier.status =
            std::min(earlier.status, has_recovered ? Status::kPassed : Status::kNoticed);
    }
  }
  if (!is_log) throw InputError("ipmitool's event log is not understood");
  std::erase_if(results, [](const Result& event) { return !event.is_finding(); });
  return results;
}

}  // namespace sdcwatch::health
