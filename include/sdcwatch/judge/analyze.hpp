#pragma once

// The judge's public entry: reads a job's evidence folder, and returns the verdict that `sdcwatch
// analyze` prints. docs/judge.md explains the checks.

#include <sdcwatch/judge/detail/analysis.hpp>
#include <sdcwatch/judge/verdict.hpp>

namespace sdcwatch {

struct AnalyzeOptions {
  /// Needed only if the folder holds several jobs.
  std::string job_id{};
  /// 0 means one per core. The verdict is the same for any number.
  unsigned threads = 0;
};

/// Judges the evidence in a folder. Throws `EvidenceError` if it does not hold exactly one job.
[[nodiscard]] inline Verdict analyze(const std::filesystem::path& folder,
                                     const AnalyzeOptions& options = {}) {
  detail::Analysis analysis(folder, options.job_id, options.threads);
  analysis.refresh();
  return analysis.finish().verdict;
}

}  // namespace sdcwatch
