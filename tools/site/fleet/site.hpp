#pragma once

// What the commands that use a site's ledger have in common.

#include "settings.hpp"
#include "site/commands.hpp"
#include "site/fleet/inventory/inventory.hpp"

namespace sdcwatch::cli {

/// A flag goes before the environment, and that before the file. Throws if it needs a ledger and
/// none is named.
fleet::Settings settings_of(const SiteArguments& arguments, bool needs_ledger = true);

/// Also gives the policy its shared parts. Unless `is_needed`, one that cannot be read only costs a
/// warning, since it must not keep a bad node in service.
fleet::Inventory load_inventory(fleet::Settings& settings, bool is_needed = false);

/// Who gives the order, for the journal.
std::string actor();

}  // namespace sdcwatch::cli
