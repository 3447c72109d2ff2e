#pragma once

#include "site/fleet/ledger/journal.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// Runs the replays and diagnostics that are due, unless another instance does. Verdicts go into
/// the ledger. It returns the journal's notes on those that have ended.
std::vector<JournalEntry> run_tasks(Database& ledger, const Settings& settings);

}  // namespace sdcwatch::fleet
