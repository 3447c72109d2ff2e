#pragma once

// The acceptance test, which a card or a node must pass before its release.

#include "site/fleet/ledger/journal.hpp"
#include "site/fleet/ledger/repairs.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// Tests each card or node that keeps the request's target out, and journals and returns the
/// results. A card that fails goes into repair. `suite` is a folder of further captures, or "".
std::vector<JournalEntry> test_for_release(Database& ledger, const Settings& settings,
                                           const Request& request, const std::string& suite);

}  // namespace sdcwatch::fleet
