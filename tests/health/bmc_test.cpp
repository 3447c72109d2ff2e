// Reading a BMC. The states are worded as in ipmitool's tables, and the sensors are made up.

#include <site/health/checks/bmc.hpp>

#include "support.hpp"

namespace test {

TEST_CASE("A sensor that says ok may have failed, and an event counts until it is deasserted") {
  CHECK(unpassed(parse_sensors(read_text("sdr.txt"))) ==
        Strings{"degraded fan FAN1 41h", "noticed fan FAN2 42h",
                "degraded power_supply PS1 Status C8h", "degraded power_supply Status 86h",
                "degraded power_supply PS Redundancy 77h", "degraded disk Drive 0 A0h",
                "degraded dimm DIMM_A1 50h", "noticed dimm DIMM_A2 51h", "degraded fan Fan4"});
  CHECK(unpassed(parse_event_log(read_text("sel.txt"))) ==
        Strings{"degraded dimm Memory DIMM_A1", "noticed dimm Memory #0x02"});
  CHECK_THROWS_AS(parse_sensors(""), InputError);
}

TEST_CASE("Redfish is walked in its old and its new form, and never beyond the service") {
  const Json service = parse_json(read_text("redfish.json"));
  const RedfishWalker walked([&](const std::string& path) { return service.at(path).dump(); });

  CHECK(unpassed(walked.results) ==
        Strings{
            "degraded power_supply /redfish/v1/Chassis/new/PowerSubsystem#/PowerSupplyRedundancy/0",
            "degraded fan /redfish/v1/Chassis/old/Thermal#/Fans/0",
            "degraded power_supply /redfish/v1/supply2", "degraded dimm /redfish/v1/dimm1/metrics",
            "degraded disk /redfish/v1/drive1"});
}

TEST_CASE("A state passes only if it is known to be harmless") {
  const auto [states, status] = GENERATE(
      table<const char*, Status>({{"", Status::kPassed},
                                  {"Presence detected", Status::kPassed},
                                  {"120 Watts, Presence detected", Status::kPassed},
                                  {"Drive Present, Parity Check In Progress", Status::kPassed},
                                  {"Dynamic MC @ 20h", Status::kPassed},
                                  {"Presence Detected, Parity", Status::kDegraded},
                                  {"Presence detected, IERR", Status::kDegraded},
                                  {"AC out-of-range, but present", Status::kDegraded},
                                  {"Transition to Critical from less severe", Status::kDegraded},
                                  {"Bus Fatal Error", Status::kDegraded},
                                  {"Bus Correctable error", Status::kNoticed},
                                  {"Heartbeat Lost", Status::kNoticed},
                                  {"State Asserted", Status::kNoticed},
                                  {"A vendor's own state", Status::kNoticed}}));
  CAPTURE(states);
  CHECK(parse_sensors(fmt::format("Part | 60h | ok | 3.1 | {}\n", states)).at(0).status == status);
}

TEST_CASE("What a BMC cannot mean is skipped") {
  CHECK(unpassed(parse_sensors("GPU Temp | 01h | unr | 3.1 | 255 degrees C\nFAN1 | 41")) ==
        Strings{"skipped sensor GPU Temp 01h", "skipped ipmi"});
  CHECK_THROWS_AS(parse_event_log("Password:"), InputError);
}

TEST_CASE("A boot's events are routine, and a processor's error outlasts the reboot") {
  CHECK(unpassed(parse_event_log(
            "1 | 01/02/26 | 10:00:00 | Processor #0x31 | Thermal Trip | Asserted\n"
            "2 | 01/02/26 | 10:00:09 | Processor #0x31 | Thermal Trip | Deasserted\n"
            "3 | 01/02/26 | 10:01:00 | System Firmware Progress #0x05 | Memory initialization | "
            "Asserted\n"
            "4 | 01/02/26 | 10:02:00 | OEM record df | 040020 | 0000aa000000\n"
            "5 | 01/02/26 | 10:03:00 | Unknown #0x77 |  | Asserted\n"
            "6 | 01/02/26 | 10:04:00 | Temperature Inlet | Upper Critical going high | Asserted | "
            "Reading 51 > Threshold 47 degrees C\n")) ==
        Strings{"noticed sensor Processor #0x31", "noticed sensor Unknown #0x77",
                "degraded sensor Temperature Inlet"});
}

TEST_CASE("A part that vanishes is noticed once, and one that was never there is not") {
  const std::string after =
      GENERATE("", "PS2 | 65h | ns | 10.2 | No Reading", "PS2 | 65h | ok | 10.2 |",
               "PS2 | 65h | ok | 10.2 | Device Absent");
  History history;
  const auto read = [&](const std::string& line) {
    return unpassed(
        check_ipmi({parse_sensors("PS3 | 66h | ok | 10.3 | Device Absent\n" + line)}, history));
  };
  CHECK(read("PS2 | 65h | ok | 10.2 | Presence detected").empty());
  CHECK(read(after) == Strings{"noticed power_supply PS2 65h"});
  CHECK(read(after).empty());
}

}  // namespace test
