// The parsers of other tools' output. The samples in tests/data/health have the shapes that each
// tool's releases print, with made-up values.

#include <site/health/checks/kernel_log.hpp>
#include <site/health/parse/dcgm.hpp>
#include <site/health/parse/ipmi.hpp>
#include <site/health/parse/nccl_tests.hpp>
#include <site/health/parse/redfish.hpp>

#include "support.hpp"

namespace test {

TEST_CASE(
    "Each shape of a driver's line gives its device and code, and a program's own gives nothing") {
  History history;
  history.uuids["0000:1c:00"] = "GPU-1";
  const Results kmsg = KernelLogCheck("kmsg.txt").read(history, true);
  REQUIRE(unpassed(kmsg) == Strings{"degraded xid Xid 48 at 0000:1c:00"});
  CHECK(kmsg[0].gpu == "GPU-1");

  CHECK(unpassed(KernelLogCheck("syslog.txt").read(history, true)) ==
        Strings{"noticed xid Xid 63 at 0000:3b:00", "noticed xid Xid 94 at 0000:4c:00",
                "failed xid Xid 79 at 0000:5d:00", "failed xid Xid 79 at 0000:5e:00",
                "failed xid SXid 20034 at 0000:86:00", "noticed xid SXid 12028 at 0000:87:00",
                "noticed xid Xid 145 at 0018:01:00", "failed xid Xid 149 at 0018:01:00",
                "degraded xid Xid 154 at 0018:01:00"});
}

TEST_CASE("A line that merely mentions an Xid gives nothing") {
  const std::string xid = "NVRM: Xid (PCI:0000:1b:00): 79, lost";
  for (const char* start : {"6,900,1000,-;a.out[77]: segfault at 0 in ", "Dec  5 03:11:09 n1 bob: ",
                            "Dec  5 03:11:09 n1 kernel: [9.5] a.out[7]: segfault in kernel: "})
    CHECK_FALSE(parse_xid(start + xid).has_value());
  CHECK(parse_xid("kern  :warn  : [9.5] " + xid).has_value());
}

TEST_CASE("A line counts from when it was written") {
  const auto written = [](const char* line) { return written_at(line, 1'767'700'000).value_or(0); };
  CHECK(written("2026-01-05T10:00:00+0000 gpu-1 kernel:") == 1'767'607'200);
  CHECK(written("2026-01-05T12:00:00.25+02:00 gpu-1") == 1'767'607'200);
  CHECK(written("Jan  5 10:00:00 gpu-1") == written("2026-01-05T10:00:00 gpu-1"));
  CHECK(written("Dec  5 03:11:09 gpu-1") == written("[Fri Dec  5 03:11:09 2025] NVRM"));
  CHECK(written("Dec  5 03:11:09 gpu-1") == written("2025-12-05T03:11:09"));
  CHECK(written("[  812.100211] NVRM") == 0);
  CHECK(parse_xid("[  812.5] NVRM: Xid (0000:3b:00): 79, lost").value_or(Xid{}).uptime_us ==
        812.5e6);
}

TEST_CASE(
    "A line is raised once, whether the log grows, is read again, or starts anew after a reboot") {
  const TempFolder folder;
  const std::filesystem::path path = folder.path / "kmsg";
  const std::string line =
      "4,70,9000,-;NVRM: Xid (PCI:0000:1b:00): 79, GPU has fallen off the bus.\n";
  History history;
  KernelLogCheck log(path);
  write_file(path, line.substr(0, 40));
  CHECK(unpassed(log.read(history, false)).empty());
  write_file(path, line);
  CHECK(unpassed(log.read(history, false)) == Strings{"failed xid Xid 79 at 0000:1b:00"});
  CHECK(unpassed(log.read(history, false)).empty());

  History restored = Json(history);
  CHECK(unpassed(KernelLogCheck(path).read(restored, true)).empty());

  write_file(path, "4,70,9100,-;NVRM: Xid (PCI:0000:1b:00): 79, x\n");
  CHECK(unpassed(log.read(history, false)).size() == 1);
  std::filesystem::remove(path);
  CHECK(unpassed(log.read(history, false)) == Strings{"skipped xid"});
}

TEST_CASE("Bytes that are not UTF-8 hide neither their own line nor the next") {
  using namespace std::string_literals;
  const TempFolder folder;
  write_file(folder.path / "kmsg",
             "6,69,8000,-;usb 1-1: Product: \xff\xc3\0\n"
             "4,70,9000,-;NVRM: Xid (PCI:0000:1b:00): 79, name=caf\xe9, lost\n"s);
  History history;
  CHECK(unpassed(KernelLogCheck(folder.path / "kmsg").read(history, true)) ==
        Strings{"failed xid Xid 79 at 0000:1b:00"});
}

TEST_CASE("DCGM's page gives each GPU once, without its marks for no value") {
  const std::vector<GpuSample> gpus = parse_dcgm(read_text("dcgm.txt"));

  REQUIRE(gpus.size() == 2);
  CHECK(gpus[0].pci == "0000:1b:00");
  CHECK(gpus[0].values ==
        std::map<Metric, double>{{Metric::kUncorrected, 0}, {Metric::kCelsius, 41}});
  CHECK(gpus[1].values == std::map<Metric, double>{{Metric::kUncorrected, 2},
                                                   {Metric::kCelsius, 43},
                                                   {Metric::kLastXid, 0}});
  CHECK_THROWS_AS(parse_dcgm("<html>"), InputError);
}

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

TEST_CASE("The tables of nccl-tests are read by their headings") {
  const std::vector<SweepResult> sweeps =
      NcclTestsParser(read_text("nccl-tests-2.19.txt") + read_text("nccl-tests-2.11.txt")).sweeps;

  REQUIRE(sweeps.size() == 2);
  CHECK(sweeps[0].nodes == std::set<std::string>{"gpu-1", "gpu-2"});
  CHECK(sweeps[0].microseconds ==
        std::map<std::uint64_t, double>{{8, 20.25}, {1 << 20, 88}, {1 << 30, 23000}});
  CHECK(sweeps[0].wrong_sizes == std::set<std::uint64_t>{1 << 20});
  CHECK(sweeps[1].ranks == 2);
  CHECK(sweeps[1].microseconds == std::map<std::uint64_t, double>{{1024, 11.9}, {2048, 12.6}});
  CHECK(sweeps[1].wrong_sizes.empty());
  CHECK_THROWS_AS(NcclTestsParser("8 2 float sum -1 1 1 1 0"), InputError);
}

}  // namespace test
