#pragma once

// Checks the InfiniBand ports through sysfs: their error counters, rate and downtime.
//
// A port may flap a hundred times and harm no job, or drop once and end one. So ports are judged by
// how long they are down, against the time for which NCCL waits, and not by the number of flaps.
//
// Only a port that this process has seen up can drop. One that is down from the start may still be
// training after a boot, and has a grace. One whose adapter a container has taken is out of sight,
// and not down.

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
      if (is_out_of_sight(history, name)) {
        seen_up_.erase(name);
        history.exchange("port " + name + " is down", 0);
        continue;
      }
      const double elapsed = now - history.exchange("port " + name + " polled", now).value_or(now);
      const bool was_down =
          history.exchange("port " + name + " is down", is_up ? 0 : 1).value_or(0) != 0;
      if (is_up || !was_down) history.exchange("port " + name + " up at", now);
      const bool can_drop = seen_up_.contains(name) && !history.is_booting();
      if (is_up) seen_up_.insert(name);
      if (!can_drop) continue;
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
      const bool is_hidden = is_out_of_sight(history, name);
      const bool was_hidden =
          history.exchange("port " + name + " is hidden", is_hidden ? 1 : 0).value_or(0) != 0;
      if (is_hidden) {
        report_hidden(history, name, was_hidden, results);
      } else {
        check_errors(history, name, results);
        results.push_back(check_downtime(history, name, timeout_seconds));
      }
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

  static std::string adapter_of(const std::string& port) { return port.substr(0, port.rfind(':')); }

  /// Whether the port's adapter was seen on the PCI bus, and is now gone or has no driver.
  static bool has_left_the_bus(const History& history, const std::string& port) {
    const auto known = history.adapters.find(adapter_of(port));
    std::error_code ignored;
    return known != history.adapters.end() &&
           !std::filesystem::exists(known->second + "/driver", ignored);
  }

  [[nodiscard]] bool is_out_of_sight(const History& history, const std::string& port) const {
    std::error_code ignored;
    return !exists(root_ / adapter_of(port), ignored) && !has_left_the_bus(history, port);
  }

  /// Reports a port that sysfs does not show, although nothing says that its adapter has failed.
  static void report_hidden(const History& history, const std::string& name, bool was_hidden,
                            Results& results) {
    if (history.adapters.contains(adapter_of(name)))
      return results.push_back(skipped(
          "ib_downtime", "the adapter is on the bus, but in another network namespace", true));
    results.push_back(
        skipped("ib_downtime", "sysfs does not show the port; a container may have taken it"));
    if (!was_hidden && history.ports.contains(name))
      results.push_back({.check = "ib_downtime",
                         .status = Status::kNoticed,
                         .detail = "the port has vanished",
                         .event_key = std::to_string(history.now())});
  }

  void find_ports(History& history) {
    namespace fs = std::filesystem;
    ports_ = expected_;
    std::error_code ignored;
    for (const fs::directory_entry& device : fs::directory_iterator(root_, ignored)) {
      // A virtual function comes and goes as the site wishes, so only a physical one can be missed.
      const fs::path on_bus = fs::canonical(device.path() / "device", ignored);
      if (!on_bus.empty() && !exists(on_bus / "physfn", ignored))
        history.adapters[device.path().filename()] = on_bus;
      for (const fs::directory_entry& port :
           fs::directory_iterator(device.path() / "ports", ignored)) {
        const std::string name =
            device.path().filename().string() + ':' + port.path().filename().string();
        if (read(name, "state").starts_with("4:")) history.ports.insert(name);
      }
    }
    if (ports_.empty()) ports_.assign(history.ports.begin(), history.ports.end());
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
    const double up_at = std::max(history.running_max("port " + name + " up at", 0),
                                  static_cast<double>(history.booted_at));
    const double down_for = (static_cast<double>(history.now()) - up_at) / 1000;
    const bool is_down = history.running_max("port " + name + " is down", 0) != 0;
    const bool is_coming_up = is_down && !seen_up_.contains(name);
    if (is_coming_up && 1000 * down_for < History::kBootGrace)
      return skipped("ib_downtime", "the port is not up yet, and has 10 minutes for that");
    if (is_down && down_for >= kDeadSeconds)
      return {"ib_downtime", Status::kFailed,
              fmt::format("the port has been down for {:.0f} s", down_for)};
    const double seconds = history.in_hour(key);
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
  std::set<std::string> seen_up_;
  std::map<std::string, double> seen_drops_;  ///< By port: those seen since the last check.
};

}  // namespace sdcwatch::health
