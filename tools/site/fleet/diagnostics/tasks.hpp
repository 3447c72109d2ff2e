#pragma once

// Runs the replays and diagnostics that the policy has queued.

#include "site/fleet/ledger/journal.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// Runs the tasks that are due, unless another instance is doing so, and stores their verdicts.
/// Returns the journal's entries on the tasks that have ended.
std::vector<JournalEntry> run_tasks(Database& ledger, const Settings& settings);

}  // namespace sdcwatch::fleet
