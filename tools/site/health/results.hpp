#pragma once

// The outcome of a node's health checks: one `Result` for each check and part, gathered in a
// `Report`. docs/health.md lists the checks.
//
// Data flows through the folders in this order: `sources` and `parse` turn NVML, the probe and
// other tools' output into measurements; `checks` turns measurements into results; `commands` has
// the subcommands, which choose the checks; and report.hpp prints and stores the report. `probe` is
// the CUDA test program, which runs as a process of its own.

#include <algorithm>
#include <cstdint>
#include <map>
#include <sdcwatch/detail/fmt.hpp>
#include <string>
#include <vector>

namespace sdcwatch::health {

using Strings = std::vector<std::string>;

/// A duration in milliseconds, or a time in milliseconds since the Unix epoch.
using Time = std::int64_t;
inline constexpr Time kMinute = 60'000;
inline constexpr Time kHour = 60 * kMinute;

/// Ordered from the best to the worst. Reports store the names, and metrics the numbers.
enum class Status : std::uint8_t {
  kPassed,
  kSkipped,
  kNoticed,   ///< Worth recording, but the node stays in service.
  kDegraded,  ///< The node should finish its work, and be repaired.
  kFailed,    ///< The node is unfit for work now.
};
inline constexpr std::string_view kStatusNames[] = {"passed", "skipped", "noticed", "degraded",
                                                    "failed"};

constexpr std::string_view name_of(Status status) noexcept {
  return kStatusNames[static_cast<int>(status)];
}

/// The outcome of one check on one part of a node.
struct Result {
  std::string check;
  Status status = Status::kPassed;
  std::string detail{};
  std::string gpu{};         ///< The GPU's UUID, or empty if the result is about the whole node.
  std::string site{};        ///< Where on the GPU or the node, such as an SM, a port or a sensor.
  bool is_proof = false;     ///< Wrong data was observed.
  bool is_optional = false;  ///< For a skip: the check was not asked for, or the part is absent.
  std::string event_key{};  ///< Identifies an event, such as a log line. Empty for a lasting state.
  std::int64_t events = 1;  ///< How many events were merged into this result.
  Time first_at = 0;        ///< This field and those below are set by `finalise` if they are empty.
  Time last_at = 0;
  std::string node{};
  std::string id{};
  bool is_withdrawn = false;  ///< An earlier finding, saved again because the driver took it back.

  [[nodiscard]] bool is_finding() const noexcept { return status >= Status::kNoticed; }

  /// Whether this is a state that the driver declares, and may later declare to be over: its advice
  /// on recovery, or the health of the NVLink fabric.
  [[nodiscard]] bool is_withdrawable() const noexcept {
    return check == "recovery" || site.starts_with("Xid 154 ") ||
           (check == "nvswitch" && status != Status::kFailed);
  }
};

using Results = std::vector<Result>;

/// A result for a check that could not run. Unless it is optional, the verdict cannot be `passed`.
inline Result skipped(std::string check, std::string why, bool is_optional = false,
                      std::string gpu = {}) {
  return {std::move(check), Status::kSkipped, std::move(why), std::move(gpu), {}, false,
          is_optional};
}

inline void append(Results& results, const Results& more) {
  results.insert(results.end(), more.begin(), more.end());
}

/// The results of one run of a subcommand.
struct Report {
  std::string layer;    ///< The subcommand's name. The report's format calls it `layer`.
  std::string level{};  ///< The bootstrap's `--level`, and otherwise empty.
  std::string node{};
  Time at = 0;     ///< When the checks began.
  Strings gpus{};  ///< The UUIDs of the GPUs that were seen.
  Results results{};
  std::map<std::string, std::string> models{};  ///< By UUID.

  /// `failed` if any result is degraded or worse. Otherwise `incomplete` if a required check was
  /// skipped or none ran, and else `passed`.
  [[nodiscard]] std::string_view verdict() const {
    const auto is_bad = [](const Result& result) {
      return result.status >= Status::kDegraded && !result.is_withdrawn;
    };
    const auto is_missing = [](const Result& result) {
      return result.status == Status::kSkipped && !result.is_optional;
    };
    const auto has_run = [](const Result& result) { return result.status != Status::kSkipped; };
    if (std::ranges::any_of(results, is_bad)) return "failed";
    return std::ranges::any_of(results, is_missing) || std::ranges::none_of(results, has_run)
               ? "incomplete"
               : "passed";
  }
};

}  // namespace sdcwatch::health
