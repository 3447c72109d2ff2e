#pragma once

// What the checks of a node find. docs/health.md lists them.

#include <algorithm>
#include <cstdint>
#include <sdcwatch/detail/fmt.hpp>
#include <string>
#include <vector>

namespace sdcwatch::health {

using Strings = std::vector<std::string>;

/// Milliseconds, or a moment in milliseconds since the Unix epoch.
using Time = std::int64_t;
inline constexpr Time kMinute = 60'000;
inline constexpr Time kHour = 60 * kMinute;

/// From the best to the worst. The names are stored.
enum class Status : std::uint8_t {
  kPassed,
  kSkipped,
  kNoticed,   ///< It is worth remembering.
  kDegraded,  ///< The node should finish its work, and be repaired.
  kFailed,    ///< It is unfit now.
};
inline constexpr std::string_view kStatusNames[] = {"passed", "skipped", "noticed", "degraded",
                                                    "failed"};

constexpr std::string_view name_of(Status status) noexcept {
  return kStatusNames[static_cast<int>(status)];
}

struct Result {
  std::string check;
  Status status = Status::kPassed;
  std::string detail{};
  std::string gpu{};  ///< Empty for the node.
  std::string site{};
  bool is_proof = false;     ///< Data came out wrong.
  bool is_optional = false;  ///< Of a skip: nobody asked for it, or the hardware lacks the part.
  std::string event_key{};   ///< Tells an event from others like it. A lasting state has none.
  std::int64_t events = 1;
  Time first_at = 0;
  Time last_at = 0;
  std::string node{};
  std::string id{};

  [[nodiscard]] bool is_finding() const noexcept { return status >= Status::kNoticed; }
};

using Results = std::vector<Result>;

inline Result skipped(std::string check, std::string why, bool is_optional = false,
                      std::string gpu = {}) {
  return {std::move(check), Status::kSkipped, std::move(why), std::move(gpu), {}, false,
          is_optional};
}

inline void append(Results& results, const Results& more) {
  results.insert(results.end(), more.begin(), more.end());
}

struct Report {
  std::string layer;
  std::string level{};
  std::string node{};
  Time at = 0;  ///< When the checks began.
  Strings gpus{};
  Results results{};
  std::map<std::string, std::string> models{};  ///< By UUID.

  [[nodiscard]] std::string_view verdict() const {
    const auto is_bad = [](const Result& result) { return result.status >= Status::kDegraded; };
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
