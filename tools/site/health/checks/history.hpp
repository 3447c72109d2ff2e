#pragma once

// What `health watch` remembers from pass to pass, and across restarts.

#include <deque>
#include <map>
#include <set>

#include "site/health/parse/input.hpp"

namespace sdcwatch::health {

class History {
 public:
  /// A finding that lasts.
  struct OngoingResult {
    Time began = 0;
    Time reported = 0;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(OngoingResult, began, reported)
  };

  /// Forgets the amounts that no longer matter.
  void advance_to(Time now) {
    now_ = now;
    for (auto& [key, minutes] : amounts_)
      minutes.erase(minutes.begin(), minutes.lower_bound(minute_of(now - 3 * kHour)));
    std::erase_if(amounts_, [](const auto& entry) { return entry.second.empty(); });
  }

  [[nodiscard]] Time now() const noexcept { return now_; }

  /// Returns the one before.
  std::optional<double> exchange(const std::string& key, double value) {
    const auto [found, is_new] = last_.try_emplace(key, value);
    return is_new ? std::nullopt : std::optional(std::exchange(found->second, value));
  }

  /// The most that it has ever been.
  double running_max(const std::string& key, double value) {
    return last_[key] = std::max(last_[key], value);
  }

  /// Adds what a counter has gained. One that has fallen was reset, and has counted from 0 since.
  /// After a pause, nothing says when it gained.
  double add_counter(const std::string& key, double value) {
    const double last = exchange(key, value).value_or(value);
    const auto now = static_cast<double>(now_);
    const bool is_recent = now - exchange(key + " at", now).value_or(now) <= kHour;
    const double gain = !is_recent ? 0 : value >= last ? value - last : value;
    add(key, gain);
    return gain;
  }

  void add(const std::string& key, double amount) {
    if (amount > 0) amounts_[key][minute_of(now_)] += amount;
  }

  /// In the last hour, or in one before it.
  [[nodiscard]] double in_hour(const std::string& key, int hours_ago = 0) const {
    const auto found = amounts_.find(key);
    double sum = 0;
    if (found == amounts_.end()) return sum;
    for (const auto& [minute, amount] : found->second) {
      if (minute > minute_of(now_ - (hours_ago + 1) * kHour) &&
          minute <= minute_of(now_ - hours_ago * kHour))
        sum += amount;
    }
    return sum;
  }

  /// Errors that pass a limit, or that double from hour to hour on their way to it.
  [[nodiscard]] std::pair<Status, std::string> trend(const std::string& key, double limit,
                                                     std::string_view what) const {
    const double hours[] = {in_hour(key, 2), in_hour(key, 1), in_hour(key)};
    if (hours[2] >= limit)
      return {Status::kDegraded,
              fmt::format("{:.0f} {} in an hour; the limit is {:.0f}", hours[2], what, limit)};
    if (hours[0] > 0 && hours[1] >= 2 * hours[0] &&
        hours[2] >= std::max(2 * hours[1], limit / 10)) {
      return {Status::kDegraded,
              fmt::format("{} are climbing: {:.0f}, {:.0f} and {:.0f} in the last three hours",
                          what, hours[0], hours[1], hours[2])};
    }
    return {Status::kPassed, fmt::format("{:.0f} {} in the last hour", hours[2], what)};
  }

  std::map<std::string, OngoingResult> spells;
  std::map<std::string, std::string> uuids;  ///< By PCI address, since a lost GPU cannot say.
  std::deque<std::uint64_t> log_lines;       ///< Hashes of those that were raised.
  std::set<std::string> bmc_events;
  std::set<std::string> ports;  ///< Those that have been up.
  int format = 1;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(History, format, spells, uuids, log_lines, bmc_events, ports,
                                 last_, amounts_)

 private:
  static Time minute_of(Time moment) noexcept { return moment / kMinute; }

  Time now_ = 0;
  std::map<std::string, double> last_;
  std::map<std::string, std::map<Time, double>> amounts_;
};

}  // namespace sdcwatch::health
