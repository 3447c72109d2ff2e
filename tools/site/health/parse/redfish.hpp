#pragma once

// Reads the health of power supplies, fans, disks and DIMMs from a Redfish service. Their paths
// differ by vendor, so the service is walked from its root.

#include <deque>
#include <functional>
#include <set>

#include "input.hpp"

namespace sdcwatch::health {

/// Walks the service breadth first on construction, and leaves a result for each part in `results`.
class RedfishWalker {
 public:
  /// Returns the body at a path. An `InputError` skips that resource, and any other exception ends
  /// the walk.
  using Fetch = std::function<std::string(const std::string& path)>;

  explicit RedfishWalker(const Fetch& fetch) {
    for (follow(Json{{"@odata.id", kRoot}}); !next_.empty(); next_.pop_front()) {
      const std::string& path = next_.front();
      try {
        visit(path, parse_json(fetch(path)));
      } catch (const InputError& error) {
        results.push_back(
            skipped("redfish", fmt::format("cannot read {}: {}", path, error.what())));
      }
    }
    if (results.empty())
      results.push_back(skipped("redfish", "the service shows no power supply, fan, disk or DIMM"));
  }

  Results results;

 private:
  static constexpr const char* kRoot = "/redfish/v1";
  static constexpr std::size_t kMaxResources = 1024;

  /// Queues a link's target. Each request carries the password, so links that could lead out of the
  /// service are ignored.
  void follow(const Json& link) {
    std::string path = text_at(link, {"@odata.id"});
    const bool is_plain =
        std::ranges::all_of(path, [](char c) { return c > ' ' && c < 127 && c != '#'; });
    if (!path.starts_with(kRoot) || !is_plain || contains(path, "..")) return;
    if (seen_.size() == kMaxResources) {
      if (!std::exchange(is_truncated_, true))
        results.push_back(skipped("redfish", "the service has over 1,024 resources"));
    } else if (seen_.insert(path).second) {
      next_.push_back(std::move(path));
    }
  }

  /// Checks the parts that a resource describes, and queues its links to further parts.
  void visit(const std::string& path, const Json& resource) {
    const std::string type = text_at(resource, {"@odata.type"});
    for (const auto& [prefix, check] :
         {std::pair("#PowerSupply.", "power_supply"), std::pair("#Fan.", "fan"),
          std::pair("#Drive.", "disk"), std::pair("#Memory.", "dimm")}) {
      if (type.starts_with(prefix)) check_part(check, path, resource);
    }
    if (type.starts_with("#Memory.") && text_at(resource, {"Status", "State"}) != "Absent")
      follow(at(resource, {"Metrics"}));
    if (at(resource, {"HealthData", "AlarmTrips", "UncorrectableECCError"}) == true)
      results.push_back({"dimm", Status::kDegraded, "an uncorrectable ECC error", {}, path});

    // Older services list the parts within one resource.
    const char* redundant = type.starts_with("#Thermal") ? "fan" : "power_supply";
    const bool has_redundancy = type.starts_with("#Thermal") || type.starts_with("#Power.");
    for (const auto& [key, check] :
         {std::pair("PowerSupplies", "power_supply"), std::pair("Fans", "fan"),
          std::pair("Devices", "disk"), std::pair("PowerSupplyRedundancy", "power_supply"),
          std::pair("FanRedundancy", "fan"),
          std::pair(has_redundancy ? "Redundancy" : "", redundant)}) {
      const Json& parts = at(resource, {key});
      for (std::size_t i = 0; parts.is_array() && i < parts.size(); ++i)
        check_part(check, fmt::format("{}#/{}/{}", path, key, i), parts[i]);
    }
    // A long collection comes in pages.
    const std::string next_page = text_at(resource, {"Members@odata.nextLink"});
    follow(Json{{"@odata.id", next_page}});
    if (!next_page.empty() && !seen_.contains(next_page))
      results.push_back(
          skipped("redfish", fmt::format("the next page of {} is not within the service", path)));
    for (const char* key :
         {"Chassis", "Systems", "Members", "Power", "PowerSubsystem", "PowerSupplies", "Thermal",
          "ThermalSubsystem", "Fans", "Memory", "Storage", "SimpleStorage", "Drives"}) {
      // A service with both `Power` and `PowerSubsystem`, say, describes the same parts twice.
      if (resource.contains(key + std::string("Subsystem"))) continue;
      const Json& links = at(resource, {key});
      if (!links.is_array()) follow(links);
      for (std::size_t i = 0; links.is_array() && i < links.size(); ++i) follow(links[i]);
    }
  }

  void check_part(const char* check, const std::string& path, const Json& part) {
    const std::string health = text_at(part, {"Status", "Health"});
    if (health.empty() || text_at(part, {"Status", "State"}) == "Absent") return;
    const std::string name = text_at(part, {"Name"});
    Result result{check,
                  Status::kPassed,
                  fmt::format("{}{}its health is {}", name, name.empty() ? "" : ": ", health),
                  {},
                  path};
    if (health != "OK")
      result.status = health == "Warning" && !contains(path, "Redundancy") ? Status::kNoticed
                                                                           : Status::kDegraded;
    const std::string line = text_at(part, {"LineInputStatus"});
    const std::optional<double> reading = number_at(part, {"Reading"});
    for (const auto& [holds, why] :
         {std::pair(at(part, {"FailurePredicted"}) == true, "its failure is predicted"),
          std::pair(number_at(part, {"PredictedMediaLifeLeftPercent"}).value_or(100) < 5,
                    "it is nearly worn out"),
          std::pair(line == "LossOfInput" || line == "OutOfRange",
                    "its input is lost or out of range"),
          std::pair(reading && reading < number_at(part, {"LowerThresholdCritical"}),
                    "it turns too slowly")}) {
      if (!holds) continue;
      result.status = Status::kDegraded;
      result.detail += fmt::format("; {}", why);
    }
    results.push_back(std::move(result));
  }

  std::set<std::string> seen_;
  std::deque<std::string> next_;
  bool is_truncated_ = false;
};

}  // namespace sdcwatch::health
