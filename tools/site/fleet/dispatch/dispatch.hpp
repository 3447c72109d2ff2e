#pragma once

// Moves the scheduler towards the ledger. It works from what both say now, and keeps no queue.

#include "site/fleet/ledger/ledger.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

struct Action {
  std::string node;
  std::string what;
  std::string outcome;  ///< `planned`, `done`, `waiting`, `failed` or `remark`.
};

/// In a dry run it changes nothing. Throws `SchedulerError` if the scheduler cannot be read.
std::vector<Action> dispatch(Database& ledger, const Settings& settings);

/// What it would do, once the plan was kept.
std::vector<Action> preview(Database& ledger, const Settings& settings, const Plan& plan);

}  // namespace sdcwatch::fleet
