#pragma once

// Carries out the automatic remedies that the policy has queued. docs/fleet.md describes them.

#include "site/fleet/ledger/journal.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// Advances each remedy that is due as far as it can go now, unless another instance is doing so.
/// Returns the journal's entries on the steps taken.
std::vector<JournalEntry> run_remedies(Database& ledger, const Settings& settings);

}  // namespace sdcwatch::fleet
