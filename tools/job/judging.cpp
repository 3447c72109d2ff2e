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
    for (const Finding& finding : analysis_.findings()) {
      if (!announced_.insert(finding.id).second) continue;
      on_finding_(finding, arguments_.supervised && job_exited == 0 &&
                               finding.attempt == analysis_.last_attempt());
    }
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
};

}  // namespace

detail::JudgedJob judge_job(const std::string& folder, const std::string& job, unsigned threads) {
  detail::Analysis analysis(folder, job, threads);
  analysis.refresh();
  Progress progress("judging");
  return analysis.finish([&](detail::Step step) {
    if (step % 16 == 0) progress.set(fmt::format("judging step {}", step));
  });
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
    : judge_(std::make_unique<detail::Judge>(open_logs(logs, 32 << 10), workers)) {}
AttemptJudge::~AttemptJudge() = default;
bool AttemptJudge::advance(bool live) { return judge_->advance(live); }
void AttemptJudge::stop_waiting() { judge_->stop_waiting(); }
detail::AttemptVerdict AttemptJudge::finish() { return judge_->finish(); }
bool AttemptJudge::all_ended() const { return judge_->all_ended(); }
detail::Step AttemptJudge::step() const { return judge_->step(); }
std::vector<Finding> AttemptJudge::findings() const { return judge_->findings(); }
std::span<const detail::RankCursor> AttemptJudge::cursors() const { return judge_->cursors(); }
std::uint64_t AttemptJudge::unix_ms_at(std::uint64_t step) const {
  return judge_->unix_ms_at(step);
}

}  // namespace sdcwatch::cli
