#pragma once

// Finds what would leave a job unwatched, before the job has taken any time.

#include "job/commands.hpp"

namespace sdcwatch::cli {

/// Throws `ConfigError` for a bad option or variable, or a Python that cannot load sdcwatch.
void check_before_start(const RunArguments& arguments);

}  // namespace sdcwatch::cli
