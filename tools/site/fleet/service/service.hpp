#pragma once

// `sdcwatch fleet serve`, the long-running form of `ingest` and `apply`.

#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// Follows all evidence, applies the policy, tells the scheduler, runs tasks and posts alerts,
/// until a signal ends it. Of several instances on one ledger, one leads and the others stand by.
void serve(const Settings& settings, bool logs_json);

}  // namespace sdcwatch::fleet
