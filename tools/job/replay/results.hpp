#pragma once

// What an examination has shown, for people and for programs.

#include "common/text.hpp"
#include "replay_plan.hpp"

namespace sdcwatch::cli {

Json as_json(const ReplayOutcome& outcome);
std::string as_text(const ReplayOutcome& outcome);
int status_of(ReplayVerdict verdict);

/// The one that says most: hardware, then a doubt, then data or software.
ReplayVerdict more_severe(ReplayVerdict one, ReplayVerdict other);

/// Copies the operation that a device has failed into `folder`. Empty if none was kept.
std::optional<std::filesystem::path> keep_operation(const ReplayOutcome& outcome,
                                                    const std::filesystem::path& folder);

}  // namespace sdcwatch::cli
