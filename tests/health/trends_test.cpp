// The checks that depend on history: error trends, throttling, and the downtime of InfiniBand
// ports.

#include <site/health/checks/gpu_state.hpp>
#include <site/health/checks/infiniband.hpp>
#include <site/health/parse/ib_timeout.hpp>

#include "support.hpp"

namespace test {

/// The status of `check` after a GPU has reported `values`, one every `pause`.
Status after_samples(const std::string& check, Metric metric, const std::vector<double>& values,
                     Time pause = 10 * kMinute) {
  History history;
  Results results;
  for (std::size_t i = 0; i < values.size(); ++i) {
    history.advance_to(1000 * kHour + static_cast<Time>(i) * pause);
    results =
        GpuStateChecks({{.uuid = "GPU-0", .values = {{metric, values[i]}}}}, {}, &history).results;
  }
  return std::ranges::find(results, check, &Result::check)->status;
}

TEST_CASE("Errors ask for a drain when they are many or climbing, and a reset is no gain") {
  const auto status = [](const std::vector<double>& values, Time pause = 10 * kMinute) {
    return after_samples("ecc_trend", Metric::kCorrected, values, pause);
  };
  CHECK(status({50'000, 50'001}) == Status::kPassed);
  CHECK(status({50'000, 51'000}) == Status::kDegraded);
  CHECK(status({50'000, 3, 10}) == Status::kPassed);
  CHECK(status({50'000, 50'600, 400}) == Status::kDegraded);
  CHECK(status({0, 20, 70, 200}, kHour) == Status::kDegraded);
  CHECK(status({0, 200, 400, 600}, kHour) == Status::kPassed);
  CHECK(status({0, 5000}, 100 * kHour) == Status::kPassed);
}

TEST_CASE("Heat that slows a GPU for minutes asks for a drain, and the power cap does not") {
  const auto status = [](double reasons, std::size_t samples) {
    return after_samples("throttling", Metric::kClockEvents, std::vector(samples, reasons),
                         kMinute / 2);
  };
  CHECK(status(0x4, 100) == Status::kPassed);
  CHECK(status(0x20, 5) == Status::kPassed);
  CHECK(status(0x80, 1) == Status::kNoticed);
  CHECK(status(0x20, 11) == Status::kDegraded);
}

/// A simulated InfiniBand port in sysfs, with a clock that the test advances.
class Port {
 public:
  Port() {
    create_directories(path_ / "counters");
    create_directories(folder_.path / "mlx5_9/ports/1");
    write_file(folder_.path / "mlx5_9/ports/1/state", "1: DOWN\n");  // It was never cabled.
    set("rate", "400 Gb/sec (4X NDR)");
    set("counters/symbol_error", "7");
    set("counters/port_rcv_errors", "N/A (no PMA)");
    set("counters/link_downed", "0");
    stay("4: ACTIVE", 0);
    check();
  }

  void set(const std::string& file, const std::string& text) const {
    write_file(path_ / file, text + '\n');
  }

  void stay(const std::string& state, int seconds) {
    set("state", state);
    wait(seconds);
  }

  void flap(int times, int seconds) {
    for (int time = 0; time < times; ++time) {
      set("counters/link_downed", std::to_string(++drops_));
      stay("1: DOWN", seconds);
      stay("4: ACTIVE", 5);
    }
  }

  /// Starts the watch anew, as after a reboot if `is_reboot`.
  void restart(bool is_reboot) {
    history_.note_boot("first", 0);
    if (is_reboot) history_.note_boot("second", now_);
    ports_ = {folder_.path, {}};
  }

  /// Gives the adapter a place on the PCI bus, which is returned.
  std::filesystem::path plug_in() {
    create_directories(folder_.path / "bus/driver");
    create_directory_symlink(folder_.path / "bus", folder_.path / "mlx5_0/device");
    check();
    return folder_.path / "bus";
  }

  void hide() const { remove_all(folder_.path / "mlx5_0"); }

  void wait(int seconds) {
    for (int second = 0; second < seconds; ++second) {
      history_.advance_to(now_ += 1000);
      ports_.poll(history_);
    }
  }

  Strings check(double timeout = 20) {
    history_.advance_to(now_);
    return unpassed(ports_.check(history_, IbTimeout{timeout}.seconds()));
  }

 private:
  TempFolder folder_;
  std::filesystem::path path_ = folder_.path / "mlx5_0/ports/1";
  InfinibandChecks ports_{folder_.path, {}};
  History history_;
  Time now_ = 1000 * kHour;
  int drops_ = 0;
};

TEST_CASE("A port is judged by its downtime against the job's timeout, and not by its flaps") {
  Port port;
  SECTION("many short flaps") {
    port.flap(20, 0);
    CHECK(port.check().empty());
    CHECK(port.check(18) == Strings{"degraded ib_downtime mlx5_0:1"});
  }
  SECTION("two long ones, which an hour later are forgotten") {
    port.flap(2, 16);
    CHECK(port.check() == Strings{"degraded ib_downtime mlx5_0:1"});
    CHECK(port.check(22).empty());
    port.stay("4: ACTIVE", 3700);
    CHECK(port.check().empty());
  }
  SECTION("one that does not end") {
    port.stay("1: DOWN", 250);
    CHECK(port.check() == Strings{"failed ib_downtime mlx5_0:1"});
  }
}

TEST_CASE("A port that is down when the watch starts has ten minutes to come up") {
  Port port;
  const bool is_reboot = GENERATE(false, true);
  port.stay("1: DOWN", 1);  // As the node shuts down.
  port.restart(is_reboot);
  port.check();
  port.wait(300);
  CHECK(port.check() == Strings{"skipped ib_downtime mlx5_0:1"});
  SECTION("it does") {
    if (is_reboot) port.set("counters/symbol_error", "500");
    port.stay("4: ACTIVE", 1);
    CHECK(port.check().empty());
  }
  SECTION("it does not") {
    port.wait(301);
    CHECK(port.check() == Strings{"failed ib_downtime mlx5_0:1"});
  }
}

TEST_CASE("A port that is out of sight is down only if its adapter has left the bus") {
  Port port;
  const std::string adapter = GENERATE("unknown", "in a container", "gone");
  const std::filesystem::path on_bus = adapter != "unknown" ? port.plug_in() : "";
  port.hide();
  if (adapter == "gone") remove_all(on_bus);
  port.wait(700);
  CHECK(port.check() == (adapter == "gone"      ? Strings{"failed ib_downtime mlx5_0:1"}
                         : adapter == "unknown" ? Strings{"skipped ib_downtime mlx5_0:1",
                                                          "noticed ib_downtime mlx5_0:1"}
                                                : Strings{}));
}

TEST_CASE("A port's errors count by their gain, and a full counter is unknown") {
  Port port;
  port.set("counters/symbol_error", "500");
  port.set("rate", "200 Gb/sec (2X NDR)");
  CHECK(port.check() ==
        Strings{"degraded ib_errors mlx5_0:1 symbol_error", "degraded ib_rate mlx5_0:1"});
  port.set("counters/link_error_recovery", "255");
  CHECK(port.check().at(1) == "skipped ib_errors mlx5_0:1 link_error_recovery");
}

TEST_CASE("NCCL's timeout is what its guide gives") {
  CHECK(std::abs(IbTimeout::default_of(13).seconds() - 0.47) < 0.01);
  CHECK(std::abs(IbTimeout::default_of(14).seconds() - 7.5) < 0.1);
  CHECK(std::abs(IbTimeout::default_of(23).seconds() - 30) < 0.1);
}

}  // namespace test
