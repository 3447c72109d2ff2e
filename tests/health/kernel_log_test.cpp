// Reading the kernel log. The lines have the shapes that the driver and each tool print, with
// made-up values.

#include <fstream>
#include <site/health/checks/kernel_log.hpp>
#include <site/health/checks/withdrawals.hpp>

#include "support.hpp"

namespace test {

constexpr const char* kLost = "NVRM: Xid (PCI:0000:1b:00): 79, pid=0, GPU has fallen off the bus.";
constexpr const char* kLostResult = "failed xid Xid 79 at 0000:1b:00";
constexpr Time kJanuary6 = 1'767'700'000'000;  // Of 2026.

/// The results of reading `text` once, on the node n1.
Results read_log(const std::string& text) {
  const TempFolder folder;
  write_file(folder.path / "log", text);
  History history;
  history.advance_to(kJanuary6);
  return KernelLogCheck({folder.path / "log"}, "n1").read(history, true);
}

TEST_CASE(
    "Each shape of a driver's line gives its device and code, and a program's own gives nothing") {
  History history;
  history.uuids["0000:1c:00"] = "GPU-1";
  const Results kmsg = KernelLogCheck({"kmsg.txt"}).read(history, true);
  REQUIRE(unpassed(kmsg) ==
          Strings{"noticed xid Xid 45 at 0000:1c:00", "degraded xid Xid 48 at 0000:1c:00"});
  CHECK(kmsg[1].gpu == "GPU-1");

  CHECK(unpassed(KernelLogCheck({"syslog.txt"}).read(history, true)) ==
        Strings{"noticed xid Xid 63 at 0000:3b:00", "noticed xid Xid 94 at 0000:4c:00",
                "failed xid Xid 79 at 0000:5d:00", "failed xid Xid 79 at 0000:5e:00",
                "failed xid SXid 20034 at 0000:86:00", "noticed xid SXid 12028 at 0000:87:00",
                "noticed xid Xid 145 at 0018:01:00", "failed xid Xid 149 at 0018:01:00"});
}

TEST_CASE("An Xid is found behind whatever a tool puts before it") {
  const std::string prefix =
      GENERATE("", "[  9.5] ", "<4>[  9.5][ T412] ", "kern  :warn  : [9.5] ", "n1: [9.5] ",
               "n1: ", " 3: [9.5] ",
               "n1: Dec  5 03:11:09 n1 kernel: ", "Dec 05 03:11:09 other-name kernel[0]: ",
               "kernel: ", "[pod/shell-x7/main] 2026-01-05T10:00:00.123456789Z [9.5] ",
               "[1,0]<stdout>:[9.5] ", "Dec  5 03:11:09 n1 kern.warn kernel: [9.5] ",
               "n1: kern: warning: [2026-01-05T10:00:00.1Z]: ",
               "<4>1 2026-01-05T10:00:00+00:00 n1 kernel - - - [9.5] ",
               "[9.5] nvidia 0000:1b:00.0: ", "/var/log/kern.log.1:Dec  5 03:11:09 n1 kernel: ",
               "\033[32m[  9.5] \033[0m\033[1;33m", "MESSAGE=");
  CAPTURE(prefix);
  CHECK(unpassed(read_log(prefix + kLost)) == Strings{kLostResult});
}

TEST_CASE("A line in which a process writes or quotes an Xid gives nothing") {
  const std::string prefix =
      GENERATE("6,900,1000,-;a.out[77]: segfault at 0 in ", "6,900,1000,-;x=", "12,900,1000,-;",
               "Dec  5 03:11:09 n1 bob: ", "Dec  5 03:11:09 n1 bob: kernel: [9.5] ",
               "n1: Dec  5 03:11:09 n1 agent[71]: ", "2026-01-05T10:00:00+0000 n1 bob: 4,1,1,-;",
               "Dec  5 03:11:09 n1 bob: hello\n                        ",
               "Dec  5 03:11:09 n1 kernel: [9.5] a.out[7]: segfault in kernel: ",
               "[9.5] audit: name=[9.6] ");
  CAPTURE(prefix);
  CHECK(unpassed(read_log("[1.0] Linux version 6.8\n" + prefix + kLost)).empty());
}

TEST_CASE("The journal's JSON is read by its fields") {
  const auto entry = [](const char* transport, const Json& message) {
    return Json{{"__REALTIME_TIMESTAMP", "1767607200500000"},
                {"_HOSTNAME", "n1"},
                {"_TRANSPORT", transport},
                {"SYSLOG_IDENTIFIER", "kernel"},
                {"MESSAGE", message}};
  };
  const std::string lost = kLost;
  for (const std::string& text :
       {entry("kernel", lost).dump(), "n1: " + entry("kernel", lost).dump(),
        entry("kernel", lost).dump(1, '\t'),
        entry("kernel", std::vector<int>(lost.begin(), lost.end())).dump()}) {
    CAPTURE(text);
    const Results results = read_log(text);
    REQUIRE(unpassed(results) == Strings{kLostResult});
    CHECK(results[0].first_at == 1'767'607'200'000);
  }
  CHECK(unpassed(read_log(entry("kernel", "booting").dump() + '\n' + entry("syslog", lost).dump()))
            .empty());
}

TEST_CASE("A GPU that is lost or does not start is found without an Xid, also across lines") {
  for (const char* between :
       {"\n[9.5] ", "\n               ", "\\x0a", "#012", "\n[9.5] usb 1-1: reset\n[9.6] "}) {
    CAPTURE(between);
    CHECK(
        unpassed(read_log(fmt::format(
            "[9.5] NVRM: The NVIDIA GPU 0000:1b:00.0{0}NVRM: (PCI ID: 10de:2901) installed in this "
            "system has{0}NVRM: fallen off the bus and is not responding to commands.\n",
            between))) == Strings{kLostResult});
  }
  CHECK(unpassed(read_log("[9.5] NVRM: GPU 0000:2c:00.0: RmInitAdapter failed! (0x62:0x40:2015)\n"
                          "[9.6] NVRM: RmInitAdapter failed! (0x26:0xffff:1200)\n")) ==
        Strings{"degraded xid RmInitAdapter at an unknown address",
                "degraded xid RmInitAdapter at 0000:2c:00"});
}

TEST_CASE("A job that an earlier Xid has ended is noticed, unless that was its own") {
  const std::string line = "kernel: NVRM: Xid (PCI:0000:1b:00): 45, pid=7, caused by previous Xid ";
  CHECK(unpassed(read_log(line + "149\n")) == Strings{"noticed xid Xid 45 at 0000:1b:00"});
  CHECK(unpassed(read_log(line + "31\n")).empty());
}

TEST_CASE("Only a kernel log passes") {
  const std::string text =
      GENERATE("dmesg: read kernel buffer failed: Operation not permitted\n", "<html>403</html>",
               "-- No entries --\n", "Dec  5 03:11:09 n1 sshd[7]: Accepted\n",
               "[9.5] NVRM: Xid (PCI:0000:1b:00): 7", "[9.5] NVRM: Xid (PCI:00", "\x1f\x8b broken");
  CAPTURE(text);
  CHECK(unpassed(read_log(text)) == Strings{"skipped xid"});
  CHECK(read_log("").at(0).status == Status::kSkipped);
  CHECK(read_log("[1.0] Linux version 6.8\n").at(0).status == Status::kPassed);
}

TEST_CASE("In the log of several hosts, each has its own findings") {
  for (const char* form : {"{0}: [9.5] {1}\n", "Dec  5 03:11:09 {0}.site kernel: {1}\n"}) {
    const auto line = [&](const char* host, const char* text) {
      return fmt::format(fmt::runtime(form), host, text);
    };
    const Results results = read_log(line("n1", "NVRM: loading") + line("n2", kLost));
    REQUIRE(results.size() == 1);
    CHECK(results[0].node.starts_with("n2"));
  }
}

TEST_CASE("Rotation and compression lose no line") {
  const TempFolder folder;
  const std::filesystem::path path = folder.path / "kern.log";
  const std::filesystem::path old = folder.path / "kern.log.1";
  History history;
  write_file(path, "[1.0] Linux\n");
  KernelLogCheck log({path});
  CHECK(unpassed(log.read(history, false)).empty());
  write_file(path, fmt::format("[1.0] Linux\n[9.5] {}\n", kLost));
  rename(path, old);
  write_file(path, "");
  CHECK(unpassed(log.read(history, false)) == Strings{kLostResult});

  REQUIRE(sdcwatch::cli::execute({{"gzip", old}}).status == 0);
  History fresh;
  CHECK(unpassed(KernelLogCheck({path, old.string() + ".gz"}).read(fresh, true)) ==
        Strings{kLostResult});
}

TEST_CASE("A log that was truncated, and is already longer again, is read from its start") {
  const TempFolder folder;
  const std::filesystem::path path = folder.path / "log";
  std::ofstream(path) << "[1.0] Linux version 6.8\n";
  History history;
  KernelLogCheck check({path}, "n1");
  REQUIRE(unpassed(check.read(history, false)).empty());

  std::ofstream(path) << "[9.5] " << kLost << '\n';

  CHECK(unpassed(check.read(history, false)) == Strings{kLostResult});
}

TEST_CASE("A line counts from when it was written") {
  const auto written = [](const char* line) {
    return written_at(line, kJanuary6 / 1000).value_or(0);
  };
  for (const char* prefix :
       {"2026-01-05T10:00:00+0000 gpu-1 kernel:", "2026-01-05T12:00:00.25+02:00 gpu-1",
        "kern  :err   : 2026-01-05T10:00:00,120044+00:00 ", "Mon 2026-01-05 10:00:00 UTC gpu-1",
        "1767607200.500000 gpu-1", "2026-01-06T00:00:00Z gpu-1: [2026-01-05T10:00:00.1Z]: "}) {
    CAPTURE(prefix);
    CHECK(written(prefix) == 1'767'607'200);
  }
  CHECK(written("Jan  5 10:00:00 gpu-1") == written("2026-01-05T10:00:00 gpu-1"));
  CHECK(written("Dec  5 03:11:09 gpu-1") == written("2025-12-05T03:11:09"));
  CHECK(written("0: [Thu Dec  5 03:11:09 2024] ") == written("2024-12-05T03:11:09"));
  CHECK(written("[  812.100211] ") == 0);
  CHECK(parse_prefix("kern  :err   : [  812.5] ").uptime_us == 812.5e6);
}

TEST_CASE(
    "Each code for which NVIDIA's catalog asks for a reset takes the node out, and no program's "
    "own does") {
  for (const int code : {46, 62, 64, 79, 95, 109, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158})
    CHECK(meaning_of({"", code}).first >= Status::kDegraded);
  for (const int code : {11, 13, 25, 31, 32, 37, 69, 80, 137})
    CHECK(meaning_of({"", code}).first == Status::kPassed);
  CHECK(meaning_of({"", 999}).first == Status::kNoticed);
}

TEST_CASE("A recovery action counts until the driver withdraws it") {
  const auto change = [](int second, int from, int to) {
    return fmt::format(
        "[{}.0] NVRM: Xid (PCI:0000:1b:00): 154, GPU recovery action changed from {:#x} (A) to "
        "{:#x} (B)\n",
        second, from, to);
  };
  CHECK(unpassed(read_log(change(1, 0, 1) + change(2, 1, 0))).empty());
  CHECK(unpassed(read_log(change(1, 0, 5))) == Strings{"noticed xid Xid 154 at 0000:1b:00"});

  const TempFolder folder;
  History history;
  std::string text;
  const auto withdrawn_after =
      [&](const std::string& more) {  // Each pass reads the whole log again.
        write_file(folder.path / "log", text += more);
        Results results = KernelLogCheck({folder.path / "log"}).read(history, true);
        for (Result& result : results) result.id = result.event_key;
        return withdrawn_by(results, history).size();
      };
  CHECK(withdrawn_after(change(1, 0, 1)) == 0);
  CHECK(withdrawn_after(change(2, 1, 0) + change(3, 0, 2)) == 1);
  CHECK(withdrawn_after("") == 0);
  CHECK(withdrawn_after(change(4, 2, 0)) == 1);
}

TEST_CASE(
    "A line is raised once, whether the log grows, is read again, or starts anew after a reboot") {
  const TempFolder folder;
  const std::filesystem::path path = folder.path / "kmsg";
  const std::string line =
      "4,70,9000,-;NVRM: Xid (PCI:0000:1b:00): 79, GPU has fallen off the bus.\n";
  History history;
  KernelLogCheck log({path});
  write_file(path, line.substr(0, 40));
  CHECK(unpassed(log.read(history, false)).empty());
  write_file(path, line);
  CHECK(unpassed(log.read(history, false)) == Strings{"failed xid Xid 79 at 0000:1b:00"});
  CHECK(unpassed(log.read(history, false)).empty());

  History restored = Json(history);
  CHECK(unpassed(KernelLogCheck({path}).read(restored, true)).empty());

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
  CHECK(unpassed(KernelLogCheck({folder.path / "kmsg"}).read(history, true)) ==
        Strings{"failed xid Xid 79 at 0000:1b:00"});
}

}  // namespace test
