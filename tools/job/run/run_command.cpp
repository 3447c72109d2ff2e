// `sdcwatch run`: starts a job with watching turned on, and with `--restarts`, starts it again
// after a proof. See Note [Supervisor and agent].

#include <sdcwatch/monitor/detail/control/run_marker.hpp>

#include "common/terminal.hpp"
#include "job/status/views.hpp"
#include "placement.hpp"
#include "preflight.hpp"
#include "slurm.hpp"

namespace sdcwatch::cli {
namespace {

/// What tells a job that has no id from others, and is the same on all its nodes and in all its
/// submissions: the script with its arguments, and the folder. The launcher's options are not.
std::string program_of(const std::vector<std::string>& command) {
  auto script = std::ranges::find_if(
      command, [](const std::string& word) { return word.ends_with(".py") || word == "-m"; });
  if (script != command.end() && *script == "-m" && std::next(script) != command.end() &&
      script[1].starts_with("torch.distributed."))
    script = std::find_if(script + 2, command.end(), [](const std::string& word) {
      return word.ends_with(".py") || word == "-m";
    });
  std::error_code ignored;
  std::uint64_t hash =
      detail::mix(detail::hash_text(std::filesystem::current_path(ignored).native()),
                  detail::hash_text(detail::environment("SLURM_ARRAY_TASK_ID")));
  for (auto word = script != command.end() ? script : command.begin(); word != command.end();
       ++word)
    hash = detail::mix(hash, detail::hash_text(*word));
  return fmt::format("{:016x}", hash);
}

/// Sets the job's variables, and checks them.
RunSetup set_up(const RunArguments& arguments, const std::string& out) {
  using detail::environment;
  std::random_device random;
  const std::string run_id = fmt::format("{:08x}{:08x}", random(), random());
  setenv("SDCWATCH_OUT", out.c_str(), 1);
  if (arguments.restarts != 0 && environment("SDCWATCH_ON_FAULT").empty())
    setenv("SDCWATCH_ON_FAULT", "stop", 1);
  check_before_start(arguments);
  const Evidence evidence(out);
  try {
    evidence.check();
  } catch (const StoreOutage& outage) {
    say(fmt::format("warning: evidence stays on this node until the store answers: {}",
                    outage.what()));
  }
  evidence.start_courier();
  setenv("SDCWATCH_AUTO", "1", 1);
  setenv(detail::kRunVariable, run_id.c_str(), 1);
  const std::string own_id = environment("SDCWATCH_JOB_ID");
  return {evidence,
          run_id,
          detail::first_of({own_id, environment("SLURM_JOB_ID")}),
          own_id.empty(),
          program_of(arguments.command),
          arguments.restarts,
          arguments.listen,
          arguments.json};
}

void announce(const JobStatus& status, const Placement& placement, int most_restarts) {
  const ResumePoint& resume = status.resume;
  const bool is_restart = status.state == JobState::kRestarting;
  if (!is_restart && resume.path.empty() && placement.note.empty()) return;
  say(fmt::format(
      "{} from {}{}",
      is_restart ? fmt::format("restart {} of {}, after {}:", status.restarts, most_restarts,
                               status.reason)
                 : "the job resumes",
      resume.path.empty() ? "the beginning" : fmt::format("{} (step {})", resume.path, resume.step),
      placement.note.empty()
          ? ""
          : fmt::format(", {}, without {}", placement.note, describe(status.bad_devices))));
  if (!resume.caveat.empty())
    say("warning: no proof taints that checkpoint, but it is not cleared: " + resume.caveat);
}

/// Launches a job until it ends without a proof, or cannot go on.
class Restarter {
 public:
  Restarter(const RunArguments& arguments, const RunSetup& setup)
      : arguments_(arguments), setup_(setup) {}

  /// Returns a status as `waitpid` gives it.
  int run() {
    std::optional<JobStatus> before = supervisor_.prepare();
    if (supervisor_.interruption() != 0) return supervisor_.interruption();
    for (;;) {
      const JobStatus status = before.value_or(JobStatus());
      if (status.state == JobState::kEnded && !status.reason.empty())
        return 0;  // It has stood by to the end.
      if (status.state == JobState::kGivenUp) return stop(status.reason);
      if (!status.resume.refusal.empty()) return stop(status.resume.refusal);
      Placement placement;
      try {
        placement = place(arguments_.command, status, supervisor_.nodes());
        if (placement.way != Placement::Way::kLaunch) return step_aside(status, placement);
      } catch (const Error& error) {
        return give_up(status, error.what());
      }
      announce(status, placement, setup_.restarts);
      // C++ ranks have no other way to tell two attempts of one job apart.
      if (status.restarts != 0)
        placement.launch.variables["SDCWATCH_ATTEMPT"] =
            fmt::format("{} restart {}", detail::environment("SDCWATCH_ATTEMPT"), status.restarts);
      const Supervisor::Outcome outcome = supervisor_.run(placement.launch, before);
      before = outcome.status;
      if (!before || before->state == JobState::kEnded || supervisor_.interruption() != 0)
        return outcome.wait_status;
    }
  }

 private:
  int stop(const std::string& reason) const {
    say(fmt::format("the job is not restarted: {}; see sdcwatch checkpoint {}", reason,
                    for_shell(setup_.evidence.path())));
    return W_EXITCODE(kNeedsOperator, 0);
  }

  int give_up(const JobStatus& status, const std::string& why) {
    const std::string reason =
        status.bad_devices.empty()
            ? why
            : fmt::format("it must leave out {}, but {}", describe(status.bad_devices), why);
    if (!status.verdict.empty()) supervisor_.give_up(status, reason);
    return stop(reason);
  }

  int step_aside(const JobStatus& status, const Placement& placement) {
    if (placement.way == Placement::Way::kNone) return give_up(status, placement.note);
    if (placement.way == Placement::Way::kLeave) {
      say(fmt::format("this node leaves the job, because of {}; {}", describe(status.bad_devices),
                      placement.note));
    } else {
      say("requeueing the job without " + describe(status.bad_devices));
      setup_.evidence.sync();  // Slurm is about to end the courier too.
      requeue_without(placement.bad_nodes);
    }
    return W_EXITCODE(kTryAgain, 0);
  }

  const RunArguments& arguments_;
  const RunSetup& setup_;
  Supervisor supervisor_{setup_};
};

}  // namespace

int run_command(const RunArguments& arguments) {
  if (detail::is_disabled())
    exec_command(arguments.restarts != 0 ? place(arguments.command, {}, {}).launch.command
                                         : arguments.command);
  std::string out =
      detail::first_of({arguments.out, detail::environment("SDCWATCH_OUT"), Config{}.out.string()});
  std::error_code error;
  if (!detail::is_url(out)) out = std::filesystem::absolute(out, error);
  if (error && arguments.restarts == 0) {
    say("warning: the job is not watched, since the current folder is gone; give --out an absolute "
        "path");
    exec_command(arguments.command);
  }
  if (error) throw ConfigError("the current folder is gone; give --out an absolute path");
  const RunSetup setup = set_up(arguments, out);
  const int wait_status =
      arguments.restarts != 0
          ? Restarter(arguments, setup).run()
          : Supervisor(setup).run({arguments.command}, std::nullopt).wait_status;
  return exit_like(wait_status);
}

}  // namespace sdcwatch::cli
