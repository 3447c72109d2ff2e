// Combines options, environment and file into a command's settings.

#include "site.hpp"

#include <pwd.h>

#include <sdcwatch/monitor/detail/settings/environment.hpp>
#include <sdcwatch/monitor/detail/settings/identity.hpp>

#include "common/text_file.hpp"

namespace sdcwatch::cli {

fleet::Settings settings_of(const SiteArguments& arguments, bool needs_ledger) {
  using detail::environment;
  using detail::first_of;
  fleet::Settings settings =
      fleet::load_settings(first_of({arguments.config, environment("SDCWATCH_FLEET_CONFIG")}));
  settings.ledger = first_of({arguments.ledger, environment("SDCWATCH_LEDGER"), settings.ledger});
  settings.webhook = first_of({environment("SDCWATCH_WEBHOOK"), settings.webhook});
  settings.inventory = first_of({arguments.inventory, settings.inventory});
  settings.inventory_dates = first_of({arguments.dates, settings.inventory_dates});
  if (needs_ledger && settings.ledger.empty())
    throw ConfigError("name the ledger, with --ledger, SDCWATCH_LEDGER or the settings");
  return settings;
}

fleet::Inventory load_inventory(fleet::Settings& settings, bool is_needed) {
  try {
    if (settings.inventory.empty()) return {};
    fleet::Inventory inventory(settings.inventory, settings.inventory_dates);
    settings.rules.parts = inventory.parts();
    return inventory;
  } catch (const InputError& error) {
    if (is_needed) throw;
    fmt::print(stderr, "sdcwatch: warning: going on without the inventory: {}\n",
               for_terminal(error.what()));
    return {};
  }
}

std::string actor() {
  const passwd* user = getpwuid(getuid());
  const std::string name = user != nullptr ? user->pw_name : std::to_string(getuid());
  return detail::first_of({detail::environment("SUDO_USER"), name}) + '@' + detail::host_name();
}

}  // namespace sdcwatch::cli
