#pragma once

// Brings the scheduler's nodes to the states in the ledger. Each call compares the two as they are
// now, so there is no queue, and a lost command is simply issued again.

#include "site/fleet/ledger/ledger.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// Something that was done to a node, or would be, for the user to read.
struct Action {
  std::string node;
  std::string what;
  std::string outcome;  ///< `planned`, `done`, `waiting`, `failed` or `remark`.
};

/// Runs the commands that are needed, or only lists them unless `settings.act`. Throws
/// `SchedulerError` if the scheduler cannot be read.
std::vector<Action> dispatch(Database& ledger, const Settings& settings);

/// Lists what `dispatch` would do once `plan` was stored.
std::vector<Action> preview(Database& ledger, const Settings& settings, const Plan& plan);

}  // namespace sdcwatch::fleet
