#pragma once

// The policy decides each card's and each node's state, in three stages:
//
// 1. `Storms` finds findings that came in crowds, which are then suppressed. A suppressed
//    finding only keeps its card on watch.
// 2. `Reputations` gives each card the state that its remaining findings call for.
// 3. `Limits` gives each node the state of its worst card, as far as the guards allow.
//
// docs/reputation.md has the rules.

#include "rules.hpp"

namespace sdcwatch::fleet {

/// Returns what should change. It is a pure function, and the order of the findings does not
/// matter.
Plan decide(FleetState fleet_state, const Rules& rules, Time now);

}  // namespace sdcwatch::fleet
