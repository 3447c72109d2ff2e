#pragma once

// The failures, repairs and downtime that the ledger has seen in one calendar month, in UTC.

#include <optional>

#include "site/fleet/ledger/ledger.hpp"

namespace sdcwatch::cost {

struct Month {
  std::string name;
  double days = 0;  ///< The part of the month between the ledger's first evidence and now.
  std::int64_t gpus = 0;
  std::int64_t nodes = 0;
  std::int64_t failures = 0;
  std::map<std::string, std::int64_t> by_mode{};
  std::int64_t warned = 0;
  std::int64_t remediated = 0;
  std::vector<double> hours_to_detect{};
  std::vector<double> hours_to_repair{};  ///< Of closed incidents that took a card out.
  double node_hours_out = 0;
  std::int64_t jobs_hit = 0;
  std::int64_t job_gpus_hit = 0;
};

/// `name` is like 2026-01, or "" for the present month. Throws if the ledger has no evidence from
/// that month.
Month month_of(fleet::Database& ledger, const std::string& name, fleet::Time now);

}  // namespace sdcwatch::cost
