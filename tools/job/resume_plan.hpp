#pragma once

// The resume plan: which checkpoint to resume from, and which devices to leave out. It is the JSON
// of `sdcwatch checkpoint --json`, which docs/resume.md specifies.

#include "common/text.hpp"

namespace sdcwatch::detail {
struct JudgedJob;
}

namespace sdcwatch::cli {

/// The plan for a job that has been judged. `folder` is its evidence folder.
Json resume_plan(const std::string& folder, const detail::JudgedJob& job);

}  // namespace sdcwatch::cli
