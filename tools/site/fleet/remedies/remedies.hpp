#pragma once

#include "site/fleet/ledger/journal.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// Takes each remedy that the policy has queued as far as it can go now, unless another instance
/// does. It returns the journal's notes on the steps taken.
std::vector<JournalEntry> run_remedies(Database& ledger, const Settings& settings);

}  // namespace sdcwatch::fleet
