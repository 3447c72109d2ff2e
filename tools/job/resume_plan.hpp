#pragma once

// The resume plan: which checkpoint to resume from, and which devices to leave out. It is the JSON
// of `sdcwatch checkpoint --json`, which docs/resume.md specifies.

#include "common/text.hpp"

namespace sdcwatch::detail {
struct Checkpoint;
struct JudgedJob;
}  // namespace sdcwatch::detail

namespace sdcwatch::cli {

/// The checkpoint that is at an absolute `path`, or of which that is a copy. Null if there is none.
/// Throws `ConfigError` if its save has not ended.
const detail::Checkpoint* checkpoint_at(const detail::JudgedJob& job, const std::string& path);

/// The plan for a job that has been judged. `folder` is its evidence folder.
Json resume_plan(const std::string& folder, const detail::JudgedJob& job);

}  // namespace sdcwatch::cli
