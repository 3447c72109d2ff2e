#pragma once

// The state that `health watch` carries from one pass to the next, and through `--state` across
// restarts.

#include <ctime>
#include <deque>
#include <set>

#include "site/health/parse/input.hpp"

namespace sdcwatch::health {

/// How long the machine has run, by the clock of the kernel log's time stamps.
inline Time uptime() noexcept {
  timespec time{};
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1000;
}

/// Stores, under keys that the checks choose, the last value of each reading and the amounts
/// (errors, seconds) that accrued in each minute of the last three hours.
///
/// The data members' names, and the checks' keys, are the format of the state file.
class History {
 public:
  /// When a result that lasts over several passes first appeared, and when it was last saved.
  struct OngoingResult {
    Time began = 0;
    Time reported = 0;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(OngoingResult, began, reported)
  };

  /// A finding that the driver may take back, with all that makes up its id.
  struct Advice {
    std::string node, check, gpu, site, detail, id;
    Status status = Status::kNoticed;
    Time first_at = 0;
    NLOHMANN_DEFINE_TYPE_INTRUSIVE(Advice, node, check, gpu, site, detail, id, status, first_at)
  };

  /// How long after a boot links and GPUs may take to come up.
  static constexpr Time kBootGrace = 10 * kMinute;

  /// Notes the kernel's boot id, and when that boot began. Only a change of the id counts as a
  /// boot.
  void note_boot(const std::string& id, Time at) {
    if (!boot_id.empty() && id != boot_id) booted_at = at;
    boot_id = id;
  }

  [[nodiscard]] bool is_booting() const noexcept {
    return booted_at != 0 && now_ - booted_at < kBootGrace;
  }

  /// Sets the current time, and forgets amounts that are over three hours old.
  void advance_to(Time now) {
    now_ = now;
    for (auto& [key, minutes] : amounts_)
      minutes.erase(minutes.begin(), minutes.lower_bound(minute_of(now - 3 * kHour)));
    std::erase_if(amounts_, [](const auto& entry) { return entry.second.empty(); });
  }

  [[nodiscard]] Time now() const noexcept { return now_; }

  /// Stores `value`, and returns the key's previous value if it had one.
  std::optional<double> exchange(const std::string& key, double value) {
    const auto [found, is_new] = last_.try_emplace(key, value);
    return is_new ? std::nullopt : std::optional(std::exchange(found->second, value));
  }

  /// Returns the largest value that the key has had, including this one.
  double running_max(const std::string& key, double value) {
    return last_[key] = std::max(last_[key], value);
  }

  /// Takes a new reading of a cumulative counter, adds its increase to the key's amounts, and
  /// returns the increase. A counter that has fallen was reset, and has counted from 0 since. After
  /// over an hour without a reading the increase is dropped, since it cannot be dated. So is one
  /// during a boot, when links count errors as they train.
  double add_counter(const std::string& key, double value) {
    const double last = exchange(key, value).value_or(value);
    const auto now = static_cast<double>(now_);
    const bool is_recent = now - exchange(key + " at", now).value_or(now) <= kHour;
    const double gain = !is_recent || is_booting() ? 0 : value >= last ? value - last : value;
    add(key, gain);
    return gain;
  }

  /// Adds to the key's amount for the current minute.
  void add(const std::string& key, double amount) {
    if (amount > 0) amounts_[key][minute_of(now_)] += amount;
  }

  /// The key's total over the 60 minutes that ended `hours_ago` hours ago.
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

  /// Judges the key's errors, which the text calls `what`. The status is `kDegraded` if the last
  /// hour reached `limit`, or if the errors doubled two hours running and reached a tenth of it.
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

  std::map<std::string, OngoingResult> spells;  ///< By check, GPU, site and status.
  std::map<std::string, std::string> uuids;     ///< By PCI address, to identify a GPU that is lost.
  std::deque<std::uint64_t> log_lines;  ///< Hashes of the kernel log's lines that were reported.
  std::set<std::string> bmc_events;     ///< The keys of the BMC's events at the last reading.
  std::set<std::string> ports;          ///< The InfiniBand ports that have ever been up.
  /// By InfiniBand device, its folder on the PCI bus.
  std::map<std::string, std::string> adapters;
  /// By BMC protocol and site, the check of each part that it showed.
  std::map<std::string, std::map<std::string, std::string>> parts;
  std::vector<Advice> advice;  ///< What was raised, and is not withdrawn yet.
  std::string boot_id;
  Time booted_at = 0;
  int format = 1;

  NLOHMANN_DEFINE_TYPE_INTRUSIVE(History, format, spells, uuids, log_lines, bmc_events, ports,
                                 adapters, parts, advice, boot_id, booted_at, last_, amounts_)

 private:
  static Time minute_of(Time moment) noexcept { return moment / kMinute; }

  Time now_ = 0;
  std::map<std::string, double> last_;
  std::map<std::string, std::map<Time, double>> amounts_;
};

}  // namespace sdcwatch::health
