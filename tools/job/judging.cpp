// The one place where the program instantiates the judge, and the loop that follows a live job.

#include "judging.hpp"

#include <csignal>
#include <sdcwatch/judge/detail/analysis.hpp>

#include "common/terminal.hpp"

namespace sdcwatch::cli {
namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

volatile std::sig_atomic_t interrupted = 0;
volatile std::sig_atomic_t job_exited = 0;

/// The first signal asks for the verdict so far. A second one ends the program as usual.
void on_signal(int number) {
  interrupted = 1;
  std::signal(number, SIG_DFL);
}

/// Advances the analysis of a running job, and announces new findings. In the steady state it lists
/// the folder once per `patience`, and reads only the ends of the logs that the next step waits
/// for.
class Follower {
 public:
  Follower(detail::Analysis& analysis, const AnalyzeArguments& arguments,
           const FindingHandler& on_finding)
      : analysis_(analysis), arguments_(arguments), on_finding_(on_finding) {}

  void run() {
    std::signal(SIGINT, on_signal);
    std::signal(SIGTERM, on_signal);
    if (arguments_.supervised) accept_supervision();
    const Seconds patience(arguments_.patience_seconds);
    Clock::time_point moved = Clock::now();  // When a step was last judged.
    Clock::time_point listed = moved;        // When the folder was last listed.
    Clock::time_point level = moved;         // When no rank was last ahead, as during a long step.
    bool started = false;
    while (interrupted == 0) {
      const bool timed_out = Clock::now() - moved >= patience;
      if (timed_out && Clock::now() - level >= patience) analysis_.stop_waiting();
      if ((started || timed_out || analysis_.has_all_ranks()) && catch_up()) {
        started = true;
        moved = Clock::now();
      }
      if (!analysis_.is_held_up()) level = Clock::now();
      // A supervised job whose logs are all closed may yet restart.
      const bool over = analysis_.all_ended() && (timed_out || analysis_.has_all_ranks()) &&
                        (!arguments_.supervised || job_exited != 0);
      if (!over) pause();
      if (analysis_.all_ended() || !analysis_.has_all_ranks() ||
          Clock::now() - listed >= patience) {
        listed = Clock::now();
        if (analysis_.refresh()) {
          started = false;
          moved = listed;
        } else if (over) {
          return;
        }
      }
    }
    analysis_.refresh();
  }

 private:
  /// `sdcwatch run` starts the judge with signals blocked, so that none arrives before its handler.
  static void accept_supervision() {
    std::signal(kJobExitedSignal, [](int /*number*/) { job_exited = 1; });
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
  }

  /// Judges all steps that are ready. False if there was none.
  bool catch_up() {
    std::uint64_t steps = 0;
    while (interrupted == 0 && analysis_.advance()) {
      if (++steps % 256 == 0) announce();
    }
    announce();
    return steps != 0;
  }

  void announce() {
    bool is_due = Clock::now() - stored_ >= Seconds(arguments_.patience_seconds);
    for (const auto& [finding, is_live] : analysis_.findings()) {
      if (!announced_.insert(finding.id).second) continue;
      on_finding_(finding, arguments_.supervised && job_exited == 0 && is_live);
      is_due = true;
    }
    if (!is_due) return;
    stored_ = Clock::now();
    if (const std::string trouble = analysis_.store();
        !trouble.empty() && !std::exchange(has_warned_, true))
      fmt::print(
          stderr,
          "sdcwatch: warning: {}; steps that the size cap removes will count as not judged\n",
          for_terminal(trouble));
  }

  /// Sleeps for the interval, or until a signal changes the state.
  void pause() const {
    const std::sig_atomic_t exited = job_exited;
    const auto until = Clock::now() + Seconds(exited != 0 ? 0.1 : arguments_.interval_seconds);
    while (interrupted == 0 && job_exited == exited && Clock::now() < until) {
      std::this_thread::sleep_for(std::min<Seconds>(until - Clock::now(), Seconds(0.1)));
    }
  }

  detail::Analysis& analysis_;
  const AnalyzeArguments& arguments_;
  const FindingHandler& on_finding_;
  std::set<std::string> announced_;
  Clock::time_point stored_;  ///< When the judgements were last stored.
  bool has_warned_ = false;
};

}  // namespace

detail::JudgedJob judge_job(const std::string& folder, const std::string& job, unsigned threads) {
  detail::Analysis analysis(folder, job, threads);
  analysis.refresh();
  detail::JudgedJob judged = [&] {
    Progress progress("judging");
    return analysis.finish([&](detail::Step step) {
      if (step % 16 == 0) progress.set(fmt::format("judging step {}", step));
    });
  }();
  if (!judged.other_jobs.empty()) {
    fmt::print(stderr,
               "sdcwatch: this is the newest of {} unrelated jobs; the others have {} findings; "
               "for one, add --job {}\n",
               judged.other_jobs.size() + 1, judged.other_findings.size(),
               *judged.other_jobs.rbegin());
  }
  return judged;
}

Verdict follow_job(const AnalyzeArguments& arguments, const FindingHandler& on_finding) {
  detail::Analysis analysis(arguments.folder, arguments.job, arguments.threads);
  if (!analysis.refresh())
    fmt::print(stderr, "sdcwatch: waiting for evidence in {}\n", for_terminal(arguments.folder));
  Follower(analysis, arguments, on_finding).run();
  return analysis.finish().verdict;
}

// The read buffers are small, since the fleet keeps those of all running jobs.
AttemptJudge::AttemptJudge(const detail::Attempt& logs, detail::Workers& workers)
    : file_(std::make_unique<detail::FileJudge>(logs, workers, 32 << 10)) {}
AttemptJudge::~AttemptJudge() = default;
bool AttemptJudge::advance(bool live) { return file_->judge().advance(live); }
void AttemptJudge::stop_waiting() { file_->judge().stop_waiting(); }
void AttemptJudge::store() { file_->store(); }
detail::AttemptVerdict AttemptJudge::finish() { return file_->finish(); }
bool AttemptJudge::all_ended() const { return file_->judge().all_ended(); }
detail::Step AttemptJudge::step() const { return file_->judge().step(); }
std::vector<Finding> AttemptJudge::findings() const { return file_->findings(); }
std::span<const detail::RankCursor> AttemptJudge::cursors() const {
  return file_->judge().cursors();
}
std::uint64_t AttemptJudge::unix_ms_at(std::uint64_t step) const {
  return file_->judge().unix_ms_at(step);
}

}  // namespace sdcwatch::cli
