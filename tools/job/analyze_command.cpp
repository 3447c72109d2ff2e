// `sdcwatch analyze`: prints a job's verdict, at once or when the job has ended.

#include "common/process.hpp"
#include "common/terminal.hpp"
#include "judging.hpp"
#include "render.hpp"
#include "status/job_status.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::cli {
namespace {

/// Prints findings as they arise, until all logs are closed or a signal asks for the verdict.
detail::JudgedJob follow_job(const AnalyzeArguments& arguments, const Evidence& evidence) {
  const auto mirror = evidence.follow(Fetch::kLogs);
  Follower follower(evidence.path(), arguments.job, arguments.threads, arguments.patience_seconds,
                    [&](const Finding& finding, const detail::Attempt& /*logs*/, bool /*is_live*/) {
                      print_finding(finding, arguments.json);
                    });
  if (follower.latest() == nullptr) say("waiting for evidence in " + arguments.folder);
  install_signal_handlers();
  const auto is_orphan = [&] { return arguments.parent != 0 && getppid() != arguments.parent; };
  for (auto state = Follower::State::kBehind;
       !is_interrupted && !is_orphan() && state != Follower::State::kEnded;) {
    if (state == Follower::State::kWaiting) sleep_unless_interrupted(arguments.interval_seconds);
    if (evidence.is_out()) follower.keep_waiting();
    state = follower.advance();
  }
  for (const int number : {SIGINT, SIGTERM, SIGHUP}) std::signal(number, SIG_DFL);
  follower.refresh();
  return follower.finish();
}

}  // namespace

int analyze_command(const AnalyzeArguments& arguments) {
  const Evidence evidence(arguments.folder);
  evidence.sync(Fetch::kLogs);
  const detail::JudgedJob job = arguments.follow
                                    ? follow_job(arguments, evidence)
                                    : judge_job(evidence.path(), arguments.job, arguments.threads);
  const Verdict& verdict = job.verdict;
  print_text(arguments.json ? serialise(as_json(verdict), arguments.follow ? -1 : 2) + '\n'
                            : as_text(verdict) + notes_on_attempts(job, verdict));
  if (!verdict.findings.empty()) return kFindings;
  return verdict.gaps.empty() ? kClean : kCannotJudge;
}

}  // namespace sdcwatch::cli
