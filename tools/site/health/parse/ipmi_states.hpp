#pragma once

// What the states of IPMI's discrete sensors and events mean. The texts are those of the generic
// and the sensor-specific event types in ipmitool 1.8.19, in lower case.

#include "input.hpp"

namespace sdcwatch::health {

/// The status of one state, or nothing if the table lacks it. The entry that is the state's longest
/// prefix decides, since BMCs append details.
inline std::optional<Status> status_of_state(std::string_view state) {
  constexpr std::string_view kDegraded =
      // Thresholds, and generic states.
      "lower critical going low|lower non-recoverable going low|upper critical going high|"
      "upper non-recoverable going high|predictive failure|transition to critical|"
      "transition to non-recoverable|transition to degraded|redundancy lost|redundancy degraded|"
      "non-redundant|"
      // Processors and buses.
      "ierr|thermal trip|frb|sm bios uncorrectable|uncorrectable|machine check exception|pci perr|"
      "pci serr|bus uncorrectable|bus fatal|bus degraded|fatal nmi|undetermined system hardware|"
      "fault status|fru failure|"
      // Power, memory, drives and firmware.
      "failure detected|power supply ac lost|ac lost|ac out-of-range|parity|memory scrub failed|"
      "memory device disabled|correctable ecc logging limit|critical overtemperature|drive fault|"
      "in critical array|in failed array|rebuild aborted|no system memory|no usable system memory|"
      "bios corruption|cpu voltage mismatch|cpu speed mismatch|unrecoverable system-board";
  constexpr std::string_view kNoticed =
      "correctable|lower non-critical going low|upper non-critical going high|240va power down|"
      "transition to non-critical|unrecoverable|unknown error|unknown hang|power supply inactive|"
      "error during system startup|run-time critical stop|heartbeat lost|log full|log almost full";
  constexpr std::string_view kHarmless =
      "lower non-critical going high|lower critical going high|lower non-recoverable going high|"
      "upper non-critical going low|upper critical going low|upper non-recoverable going low|"
      "state deasserted|predictive failure deasserted|limit not exceeded|performance met|"
      "transition to ok|transition to idle|transition to active|transition to busy|"
      "transition to running|transition to in test|transition to on line|transition to power|"
      "transition to m|monitor|informational|device present|device absent|device enabled|"
      "device installed|fully redundant|d0 power|d1 power|d2 power|d3 power|"
      "presence detected|terminator presence|present|absent|but present|connected|drive present|"
      "hot spare|spare|parity check in progress|identify status|ready for device|heartbeat|active|"
      "power off/down|power cycle|power button|sleep button|reset button|log area reset|"
      "system reconfigured|oem system boot|entry added|pef action|timestamp clock sync|"
      "s0/g0|s4/s5|s5|g3|legacy on|legacy off|"
      "dynamic mc|static mc|logical fru|physical fru|generic device|event-only";
  static const std::pair<StringViews, Status> table[] = {{split(kDegraded, "|"), Status::kDegraded},
                                                         {split(kNoticed, "|"), Status::kNoticed},
                                                         {split(kHarmless, "|"), Status::kPassed}};
  std::pair<std::size_t, std::optional<Status>> best;
  for (const auto& [starts, status] : table) {
    for (const std::string_view start : starts) {
      if (state.starts_with(start) && start.size() > best.first) best = {start.size(), status};
    }
  }
  return best.second;
}

/// The worst status among comma-separated states. A number is a reading and no state. A state that
/// the table lacks gets `if_unknown`.
inline Status status_of_states(std::string_view states, Status if_unknown = Status::kNoticed) {
  const std::string lower = lower_case(states.substr(0, states.find(" (")));
  Status worst = Status::kPassed;
  for (const std::string_view state : split(lower, ",")) {
    const bool is_reading = state.find_first_of("-0123456789") == 0;
    worst =
        std::max(worst, status_of_state(state).value_or(is_reading ? Status::kPassed : if_unknown));
  }
  return worst;
}

/// Whether events of the sensor's type tell of a boot, an update or a login, and so are harmless
/// unless the table above says otherwise. The event log puts the type before the sensor's name.
inline bool is_routine(std::string_view sensor) {
  const std::string lower = lower_case(sensor);
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{
          "system firmware", "system boot", "os boot", "base os boot", "os critical stop",
          "os stop", "system acpi", "version change", "session audit", "platform alert", "button"},
      [&](std::string_view type) { return lower.starts_with(type); });
}

}  // namespace sdcwatch::health
