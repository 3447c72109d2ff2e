#pragma once

// The outcome of a replay as text, as JSON and as an exit status.

#include "common/text.hpp"
#include "replay_plan.hpp"

namespace sdcwatch::cli {

Json as_json(const ReplayOutcome& outcome);
std::string as_text(const ReplayOutcome& outcome);
/// The same, with the paths of the capture and of the operation that was `kept`, which may be
/// empty.
Json as_json(const ReplayOutcome& outcome, const std::string& capture, const std::string& kept);
std::string as_text(const ReplayOutcome& outcome, const std::string& capture,
                    const std::string& kept);
/// One indented line of that text.
std::string labelled(std::string_view label, const std::string& value);

int status_of(ReplayVerdict verdict);

/// The order is: hardware, not comparable, data or software, not reproduced.
ReplayVerdict more_severe(ReplayVerdict one, ReplayVerdict other);

/// Copies the operation that a device has failed into `folder`. Returns the copy's path, or
/// nothing.
std::string keep_operation(const ReplayOutcome& outcome, const std::filesystem::path& folder);

}  // namespace sdcwatch::cli
