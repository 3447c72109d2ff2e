#pragma once

// The outcome of a replay as text, as JSON and as an exit status.

#include "common/text.hpp"
#include "replay_plan.hpp"

namespace sdcwatch::cli {

Json as_json(const ReplayOutcome& outcome);
std::string as_text(const ReplayOutcome& outcome);
int status_of(ReplayVerdict verdict);

/// The order is: hardware, not comparable, data or software, not reproduced.
ReplayVerdict more_severe(ReplayVerdict one, ReplayVerdict other);

/// Copies the operation that a device has failed into `folder`. Empty if none was kept.
std::optional<std::filesystem::path> keep_operation(const ReplayOutcome& outcome,
                                                    const std::filesystem::path& folder);

}  // namespace sdcwatch::cli
