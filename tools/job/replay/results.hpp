#pragma once

// What an examination has shown, for people and for programs.

#include "common/text.hpp"
#include "replay_plan.hpp"

namespace sdcwatch::cli {

Json as_json(const detail::ReplayOutcome& outcome);
std::string as_text(const detail::ReplayOutcome& outcome);
int status_of(detail::ReplayVerdict verdict);

/// The one that says most: hardware, then a doubt, then data or software.
detail::ReplayVerdict more_severe(detail::ReplayVerdict one, detail::ReplayVerdict other);

/// Copies the operation that a device has failed into `folder`. Empty if none was kept.
std::optional<std::filesystem::path> keep_operation(const detail::ReplayOutcome& outcome,
                                                    const std::filesystem::path& folder);

}  // namespace sdcwatch::cli
