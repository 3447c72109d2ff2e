#pragma once

#include "rules.hpp"

namespace sdcwatch::fleet {

/// What should change. It has no clock, file or network, and the flags' order does not matter.
Plan decide(FleetState fleet_state, const Rules& rules, Time now);

}  // namespace sdcwatch::fleet
