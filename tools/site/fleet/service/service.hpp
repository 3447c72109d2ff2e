#pragma once

#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// Follows all evidence, decides, dispatches, tests and alerts, until a signal ends it. Of several
/// on one ledger, one leads and the others stand by.
void serve(const Settings& settings, bool logs_json);

}  // namespace sdcwatch::fleet
