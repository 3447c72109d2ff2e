#pragma once

#include "site/fleet/views/views.hpp"

namespace sdcwatch::fleet {

/// Plays a made-up finding through the policy and its remedy, and times each step. With no `node`,
/// the ledger, the scheduler and the commands are stand-ins. `json["passed"]` tells how it went.
View drill(Settings settings, const std::string& remedy, const std::string& node,
           double timeout_seconds);

}  // namespace sdcwatch::fleet
