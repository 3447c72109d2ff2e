#pragma once

// The policy's settings. docs/reputation.md explains each.

#include <cmath>

#include "shared_parts.hpp"

namespace sdcwatch::fleet {

struct Rules {
  double half_life_days = 14;
  double watch_score = 0.5;
  double derate_score = 2.5;
  std::int64_t derate_jobs = 3;
  double derate_hours = 24;
  double derate_chance = 1e-5;
  double lasting_hours = 1;
  std::int64_t proofs = 2;
  std::int64_t unplaced_proofs = 3;
  double probation_hours = 168;

  double storm_hours = 24;
  std::int64_t storm_nodes = 3;
  double storm_share = 0.005;
  double suspicion_storm_share = 0.05;
  double new_software_hours = 24;
  double grace_minutes = 15;
  std::int64_t grace_from_nodes = 128;
  double stale_days = 7;
  std::int64_t max_out = 32;
  double max_out_share = 0.1;
  std::int64_t max_per_hour = 8;
  double max_per_hour_share = 0.05;

  bool remedies_ecc = false;
  bool remedies_timeout = false;
  bool remedies_throttling = false;
  bool can_replay = false;  ///< The site has a launcher for replays.
  SharedParts parts;        ///< From the inventory.

  /// The time constant of a suspicion's decay, in milliseconds. Exposure is weighed over the same
  /// time.
  [[nodiscard]] double mean_life() const noexcept { return half_life_days * kDay / std::log(2.0); }

  /// How many nodes of a fleet of this size may be out at once.
  [[nodiscard]] std::int64_t most_out(std::int64_t nodes) const noexcept {
    return std::min(max_out, part(max_out_share, nodes));
  }
  /// How many may be taken out in an hour.
  [[nodiscard]] std::int64_t most_per_hour(std::int64_t nodes) const noexcept {
    return std::min(max_per_hour, part(max_per_hour_share, nodes));
  }
  /// A share of the nodes, rounded up so that even a small fleet may lose one.
  static std::int64_t part(double share, std::int64_t nodes) noexcept {
    return static_cast<std::int64_t>(std::ceil(share * static_cast<double>(nodes) - 1e-9));
  }

  /// How many of a group's nodes make a storm, given the share that applies.
  [[nodiscard]] double storm_size(double share, std::int64_t nodes) const noexcept {
    return std::max(static_cast<double>(storm_nodes), share * static_cast<double>(nodes));
  }

  /// Whether the finding is too old to act on.
  [[nodiscard]] bool is_stale(const CardFinding& finding, Time now) const noexcept {
    return now - finding.last_at > days(stale_days);
  }

  /// How far back the policy loads suspicions. Older ones would weigh under 2%.
  [[nodiscard]] Time horizon() const noexcept {
    return std::max(days(6 * half_life_days), days(2 * stale_days) + hours(storm_hours));
  }
};

}  // namespace sdcwatch::fleet
