#include <csignal>
#include <sdcwatch/evidence/control.hpp>
#include <sdcwatch/judge/detail/analysis.hpp>

#include "commands.hpp"
#include "common/terminal.hpp"
#include "judging.hpp"
#include "render.hpp"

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

/// Judges a running job. In the steady state it lists the folder once per `patience`, and reads
/// only the ends of the logs that the next step is waiting for.
class Follower {
 public:
  Follower(detail::Analysis& analysis, const AnalyzeArguments& arguments)
      : analysis_(analysis), arguments_(arguments) {}

  void run() {
    std::signal(SIGINT, on_signal);
    std::signal(SIGTERM, on_signal);
    if (arguments_.supervised) accept_supervision();
    const Seconds patience(arguments_.patience_seconds);
    Clock::time_point moved = Clock::now();
    Clock::time_point listed = moved;
    Clock::time_point level = moved;  // When no rank was ahead. A long step makes none late.
    bool started = false;
    while (interrupted == 0) {
      const bool tired = Clock::now() - moved >= patience;
      if (tired && Clock::now() - level >= patience) analysis_.stop_waiting();
      if ((started || tired || analysis_.has_all_ranks()) && catch_up()) {
        started = true;
        moved = Clock::now();
      }
      if (!analysis_.is_held_up()) level = Clock::now();
      // A supervised job whose logs are all closed may yet restart.
      const bool over = analysis_.all_ended() && (tired || analysis_.has_all_ranks()) &&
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
  /// The supervisor starts the judge with signals blocked, so that none comes before its handler.
  static void accept_supervision() {
    std::signal(kJobExitedSignal, [](int /*number*/) { job_exited = 1; });
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, nullptr);
  }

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
      print_text(arguments_.json ? serialise({{"finding", as_json(finding)}}) + '\n'
                                 : as_text(finding));
      std::fflush(stdout);
      if (arguments_.supervised && job_exited == 0) tell_job(finding);
    }
  }

  /// A finding raises the job's budget for a while, and has its rank capture a step. A proof stops
  /// the job, if it has asked for that. Where transport may be the cause, or the fault could not be
  /// placed, the job scans every collective for a while.
  void tell_job(const Finding& finding) const {
    // An earlier attempt's fault may have gone with its node.
    if (finding.kind != FindingKind::kNumeric || finding.component == Component::kSoftware ||
        finding.attempt != analysis_.last_attempt())
      return;
    try {
      const detail::ControlFile file(arguments_.folder, arguments_.job);
      file.append(finding.grade == Grade::kProof ? "proof" : "suspicion");
      if (finding.check == Check::kReplica || finding.check == Check::kConservation ||
          finding.component == Component::kUnplaced)
        file.append("scan");
      if (finding.rank && finding.component != Component::kPath)
        file.append("suspect", static_cast<std::uint64_t>(*finding.rank));
    } catch (const std::system_error& error) {
      fmt::print(stderr, "sdcwatch: warning: cannot tell the job: {}\n",
                 for_terminal(error.what()));
    }
  }

  void pause() const {
    const std::sig_atomic_t exited = job_exited;
    const auto until = Clock::now() + Seconds(exited != 0 ? 0.1 : arguments_.interval_seconds);
    while (interrupted == 0 && job_exited == exited && Clock::now() < until) {
      std::this_thread::sleep_for(std::min<Seconds>(until - Clock::now(), Seconds(0.1)));
    }
  }

  detail::Analysis& analysis_;
  const AnalyzeArguments& arguments_;
  std::set<std::string> announced_;
};

}  // namespace

int analyze_command(const AnalyzeArguments& arguments) {
  detail::Analysis analysis(arguments.folder, arguments.job, arguments.threads);
  const bool found = analysis.refresh();
  if (arguments.follow) {
    if (!found)
      fmt::print(stderr, "sdcwatch: waiting for evidence in {}\n", for_terminal(arguments.folder));
    Follower(analysis, arguments).run();
  }
  const Verdict verdict = arguments.follow ? analysis.finish() : finish_showing_progress(analysis);
  print_text(arguments.json ? serialise(as_json(verdict), arguments.follow ? -1 : 2) + '\n'
                            : as_text(verdict));
  if (!verdict.findings.empty()) return kFindings;
  return verdict.gaps.empty() ? kClean : kCannotJudge;
}

}  // namespace sdcwatch::cli
