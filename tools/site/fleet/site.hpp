#pragma once

// Set-up that all commands with a ledger share: the settings, the inventory and the user's name.

#include "settings.hpp"
#include "site/commands.hpp"
#include "site/fleet/inventory/inventory.hpp"

namespace sdcwatch::cli {

/// Loads the settings. An option overrides the environment, which overrides the file. Throws
/// `ConfigError` if `needs_ledger` and no ledger is named.
fleet::Settings settings_of(const SiteArguments& arguments, bool needs_ledger = true);

/// Loads the inventory, and stores its shared parts in `settings.rules`. Unless `is_needed`, an
/// unreadable inventory only prints a warning, because it must not keep a bad node in service.
fleet::Inventory load_inventory(fleet::Settings& settings, bool is_needed = false);

/// The user who runs the command, as `name@host`, for the journal.
std::string actor();

}  // namespace sdcwatch::cli
