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
class Analysis;
class FileJudge;
}  // namespace sdcwatch::detail

namespace sdcwatch::cli {

/// Judges the job in a folder as it stands, and shows progress on a terminal. `job` may be empty if
/// the folder holds only one, and 0 `threads` means one per core. Throws `EvidenceError`.
detail::JudgedJob judge_job(const std::string& folder, const std::string& job,
                            unsigned threads = 0);

/// Judges a job while it runs. In the steady state it lists the folder once per `patience`, and
/// reads only the ends of the logs that the next step waits for. The members without a comment are
/// those of `detail::Analysis`.
class Follower {
 public:
  enum class State : std::uint8_t {
    kBehind,   ///< There is more to judge already.
    kWaiting,  ///< The logs must grow first.
    kEnded,    ///< All logs are closed, and read.
  };

  /// Hears of each finding once, with its attempt's logs, and whether that attempt is live.
  using Listener = std::function<void(const Finding&, const detail::Attempt&, bool is_live)>;

  /// After `patience_seconds`, the other ranks are judged without one that is silent.
  Follower(const std::string& folder, const std::string& job, unsigned threads,
           double patience_seconds, Listener listener = {});
  ~Follower();

  /// Judges the steps that are ready, for about a second at most.
  State advance();
  /// Lists the folder, and returns whether the job has a new log.
  bool refresh();
  /// Counts the patience from now on, as when no rank's log can arrive.
  void keep_waiting();

  void choose(const std::string& job);
  [[nodiscard]] const detail::Attempt* latest() const;
  [[nodiscard]] const detail::Attempt* attempt_of(std::uint64_t run) const;
  detail::AttemptStart start_of(const detail::Attempt& logs);
  std::vector<Finding> findings_before(const detail::Attempt& logs);
  detail::JudgedJob so_far();
  detail::JudgedJob finish();

 private:
  using Clock = std::chrono::steady_clock;

  void announce();

  std::unique_ptr<detail::Analysis> analysis_;
  std::chrono::duration<double> patience_;
  Listener listener_;
  Clock::time_point moved_ = Clock::now();  ///< When a step was last judged.
  Clock::time_point listed_ = moved_;       ///< When the folder was last listed.
  Clock::time_point level_ = moved_;        ///< When no rank was last ahead, as in a long step.
  Clock::time_point stored_;                ///< When the judgements were last stored.
  std::set<std::string> announced_;
  bool has_started_ = false;
  bool has_warned_ = false;
};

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
