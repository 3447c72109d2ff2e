#pragma once

#include "site/fleet/ledger/journal.hpp"
#include "site/fleet/ledger/repairs.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// Tests all that keeps the target out, and records each result. `suite` is a folder of further
/// captures, or nothing.
std::vector<JournalEntry> test_for_release(Database& ledger, const Settings& settings,
                                           const Request& request, const std::string& suite);

}  // namespace sdcwatch::fleet
