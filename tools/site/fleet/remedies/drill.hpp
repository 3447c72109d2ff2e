#pragma once

// `sdcwatch fleet drill`, which exercises a remedy with a made-up finding.

#include "site/fleet/views/views.hpp"

namespace sdcwatch::fleet {

/// Follows a made-up finding through the policy and its remedy, and times each step. Without a
/// `node`, the ledger, the scheduler and the commands are simulated. The result is in
/// `json["passed"]`.
View drill(Settings settings, const std::string& remedy, const std::string& node,
           double timeout_seconds);

}  // namespace sdcwatch::fleet
