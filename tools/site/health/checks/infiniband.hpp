#pragma once

// Checks the InfiniBand ports through sysfs: their error counters, rate and downtime.
//
// A port may flap a hundred times and harm no job, or drop once and end one. So ports are judged by
// how long they are down, against the time for which NCCL waits, and not by the number of flaps.

#include "history.hpp"

namespace sdcwatch::health {

class InfinibandChecks {
 public:
  /// `root` is normally /sys/class/infiniband. `expected` lists ports as in `mlx5_0:1`. If it is
  /// empty, every port that has ever been up is checked.
  InfinibandChecks(std::filesystem::path root, Strings expected)
      : root_(std::move(root)), expected_(std::move(expected)) {
    for (std::string& name : expected_) name += contains(name, ":") ? "" : ":1";
  }

  /// Reads each port's state, and adds to its downtime. Call it about once a second: a state is
  /// cheap to read, unlike a counter.
  void poll(History& history) {
    const auto now = static_cast<double>(history.now());
    for (const std::string& name : ports_) {
      const bool is_up = read(name, "state").starts_with("4:");
      const double elapsed = now - history.exchange("port " + name + " polled", now).value_or(now);
      const bool was_down =
          history.exchange("port " + name + " is down", is_up ? 0 : 1).value_or(0) != 0;
      if (is_up || !was_down) history.exchange("port " + name + " up at", now);
      // A change of state is assumed to have come halfway between the two polls.
      const double share = ((is_up ? 0 : 1) + (was_down ? 1 : 0)) / 2.0;
      history.add("port " + name + " downtime",
                  share * std::min(elapsed, is_up == was_down ? 2000.0 : 1.0 * kHour) / 1000);
      if (!is_up && !was_down) ++seen_drops_[name];
    }
  }

  /// Runs all checks on all ports. `timeout_seconds` is how long NCCL waits for a silent link.
  Results check(History& history, double timeout_seconds) {
    find_ports(history);
    poll(history);
    if (ports_.empty())
      return {
          skipped("infiniband", fmt::format("no port under {} has been up", root_.string()), true)};
    Results results;
    for (const std::string& name : ports_) {
      const std::size_t first = results.size();
      check_errors(history, name, results);
      results.push_back(check_downtime(history, name, timeout_seconds));
      const std::string rate = read(name, "rate");
      const std::optional<double> speed =
          parse_number(std::string_view(rate).substr(0, rate.find(' ')));
      if (speed && read(name, "state").starts_with("4:")) {
        const double best = history.running_max("port " + name + " rate", *speed);
        results.push_back(
            {"ib_rate", *speed < best ? Status::kDegraded : Status::kPassed,
             fmt::format("the port runs at {:g} Gb/s, and has run at {:g}", *speed, best)});
      }
      for (std::size_t i = first; i < results.size(); ++i) results[i].site.insert(0, name);
    }
    return results;
  }

 private:
  /// The content of one of the port's sysfs files, or an empty string if it cannot be read.
  [[nodiscard]] std::string read(const std::string& port, const std::string& file) const {
    const std::size_t colon = port.rfind(':');
    try {
      return std::string(trimmed(
          read_text(root_ / port.substr(0, colon) / "ports" / port.substr(colon + 1) / file)));
    } catch (const InputError&) {
      return {};
    }
  }

  void find_ports(History& history) {
    namespace fs = std::filesystem;
    ports_ = expected_;
    if (!ports_.empty()) return;
    std::error_code ignored;
    for (const fs::directory_entry& device : fs::directory_iterator(root_, ignored)) {
      for (const fs::directory_entry& port :
           fs::directory_iterator(device.path() / "ports", ignored)) {
        const std::string name =
            device.path().filename().string() + ':' + port.path().filename().string();
        if (read(name, "state").starts_with("4:")) history.ports.insert(name);
      }
    }
    ports_.assign(history.ports.begin(), history.ports.end());
  }

  /// Judges the trend of each error counter. A counter saturates at its largest value, and is then
  /// skipped.
  void check_errors(History& history, const std::string& name, Results& results) const {
    for (const auto& [counter, largest, limit] :
         {std::tuple("symbol_error", 65535, 120), std::tuple("port_rcv_errors", 65535, 120),
          std::tuple("link_error_recovery", 255, 10),
          std::tuple("local_link_integrity_errors", 15, 10)}) {
      const std::string key = fmt::format("port {} {}", name, counter);
      const std::optional<double> value =
          parse_number(read(name, std::string("counters/") + counter));
      if (value) history.add_counter(key, *value);
      const auto [status, text] = history.trend(key, limit, "errors");
      results.push_back(status != Status::kPassed || (value && *value != largest)
                            ? Result{"ib_errors", status, text}
                            : skipped("ib_errors",
                                      value ? "the counter is full; clear it with perfquery -R"
                                            : "the port has no such counter",
                                      !value));
      results.back().site = std::string(" ") + counter;
    }
  }

  Result check_downtime(History& history, const std::string& name, double timeout_seconds) {
    constexpr double kDeadSeconds = 240;
    constexpr double kUnseenDropSeconds = 0.5;  // For a drop that fell between two polls.
    const std::string key = "port " + name + " downtime";
    if (const std::optional<double> drops = parse_number(read(name, "counters/link_downed"))) {
      const double unseen = history.add_counter("port " + name + " drops", *drops) -
                            std::exchange(seen_drops_[name], 0);
      history.add(key, kUnseenDropSeconds * unseen);
    }
    const double down_for =
        (static_cast<double>(history.now()) - history.running_max("port " + name + " up at", 0)) /
        1000;
    if (down_for >= kDeadSeconds)
      return {"ib_downtime", Status::kFailed,
              fmt::format("the port has been down for {:.0f} s", down_for)};
    const double seconds = history.in_hour(key);
    const bool is_down = history.running_max("port " + name + " is down", 0) != 0;
    return {
        "ib_downtime",
        seconds >= timeout_seconds                  ? Status::kDegraded
        : 2 * seconds >= timeout_seconds || is_down ? Status::kNoticed
                                                    : Status::kPassed,
        fmt::format("the port {} down for {:.1f} s of the last hour; NCCL gives up after {:.1f} s",
                    is_down ? "is down, and was" : "was", seconds, timeout_seconds)};
  }

  std::filesystem::path root_;
  Strings expected_;
  Strings ports_;
  std::map<std::string, double> seen_drops_;  ///< By port: those seen since the last check.
};

}  // namespace sdcwatch::health
