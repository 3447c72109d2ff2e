#pragma once

// The program's way in to the judge. The judge is header-only and slow to compile, so judging.cpp
// compiles it once, and the commands call these functions instead of including it.

#include <functional>
#include <sdcwatch/detail/parallel.hpp>
#include <sdcwatch/evidence/folder.hpp>
#include <sdcwatch/judge/detail/input/rank_cursor.hpp>
#include <sdcwatch/judge/detail/verdict/job_verdict.hpp>

#include "commands.hpp"

namespace sdcwatch::detail {
class FileJudge;
}

namespace sdcwatch::cli {

/// Judges the job in a folder as it stands, and shows progress on a terminal. `job` may be empty if
/// the folder holds only one, and 0 `threads` means one per core. Throws `EvidenceError`.
detail::JudgedJob judge_job(const std::string& folder, const std::string& job,
                            unsigned threads = 0);

/// Hears of each finding once. `can_act` is true if it is about a supervised job that still runs,
/// and about a live attempt of that job.
using FindingHandler = std::function<void(const Finding& finding, bool can_act)>;

/// Judges a job while it runs, until all its logs are closed or SIGINT or SIGTERM arrives.
Verdict follow_job(const AnalyzeArguments& arguments, const FindingHandler& on_finding);

/// Judges one attempt, for the fleet, which follows many at once. Each member is that of
/// `detail::FileJudge` or its `Judge`.
class AttemptJudge {
 public:
  AttemptJudge(const detail::Attempt& logs, detail::Workers& workers);
  ~AttemptJudge();

  bool advance(bool live);
  void stop_waiting();
  void store();
  detail::AttemptVerdict finish();
  [[nodiscard]] bool all_ended() const;
  [[nodiscard]] detail::Step step() const;
  [[nodiscard]] std::vector<Finding> findings() const;
  [[nodiscard]] std::span<const detail::RankCursor> cursors() const;
  [[nodiscard]] std::uint64_t unix_ms_at(std::uint64_t step) const;

 private:
  std::unique_ptr<detail::FileJudge> file_;
};

}  // namespace sdcwatch::cli
