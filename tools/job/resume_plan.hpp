#pragma once

// Which checkpoint to resume from, and which devices to leave out. docs/resume.md has the JSON.

#include <sdcwatch/judge/verdict.hpp>

#include "common/text.hpp"

namespace sdcwatch::detail {
class Analysis;
}

namespace sdcwatch::cli {

/// Judges the job first. Throws `EvidenceError`.
Json advice_on(const std::string& folder, const std::string& job);
/// `verdict` is what `analysis` has finished with.
Json resume_plan(const std::string& folder, const detail::Analysis& analysis,
                 const Verdict& verdict);

}  // namespace sdcwatch::cli
