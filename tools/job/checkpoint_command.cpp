// `sdcwatch checkpoint`: prints the path to resume from on stdout, and the reasons on stderr.

#include <fmt/ranges.h>
#include <pwd.h>
#include <unistd.h>

#include <sdcwatch/detail/clock.hpp>
#include <sdcwatch/evidence/stamp.hpp>

#include "judging.hpp"
#include "render.hpp"
#include "resume_plan.hpp"

namespace sdcwatch::cli {
namespace {

void explain(const Json& plan) {
  const auto say = [](const std::string& line) { fmt::print(stderr, "{}\n", for_terminal(line)); };
  const Json& best = plan["resume_from"];
  say(fmt::format("verdict: {}; last clean step: {}", text_of(plan["verdict"]),
                  plan["last_clean_step"].is_null() ? "none" : text_of(plan["last_clean_step"])));
  for (const Json& start : plan["starts"]) {
    const Json& warnings = plan["warnings"];
    if (start["basis"] != "fresh" &&
        std::find(warnings.begin(), warnings.end(), start["text"]) == warnings.end())
      say(start["text"]);
  }
  bool has_named_cleared = false;
  for (const Json& each : plan["checkpoints"]) {
    std::string state = each["state"];
    // Scripts delete old checkpoints, so a missing one is listed only if it would have been chosen.
    if (state == "missing") {
      if (each["is_cleared"] == false || std::exchange(has_named_cleared, true)) continue;
    } else if (state == "cleared") {
      has_named_cleared = true;
      if (each != best) continue;
    }
    std::ranges::replace(state, '_', ' ');
    const Json& paths = each["paths"];
    say(fmt::format("{}: {}{}, saved before step {}: {}", state, text_of(paths[0]),
                    paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : "",
                    text_of(each["step"]), text_of(each["why"])));
    if (each != best) continue;
    for (const Json& path : each["overwritten"])
      say(fmt::format("warning: {} belongs to this checkpoint, but a later save has overwritten it",
                      text_of(path)));
  }
  if (best.is_null())
    say(plan["checkpoints"].empty() ? "the job saved no checkpoint while watched"
                                    : "no checkpoint is cleared");
  if (const Json& safest = plan["safest"]; !safest.is_null()) {
    const std::uint64_t steps = safest["steps_in_doubt"];
    say(fmt::format("the safest is {}{}; its risk: {}", text_of(safest["paths"][0]),
                    steps != 0 ? fmt::format(", with {} in doubt", count_of(steps, "step")) : "",
                    text_of(safest["why"])));
    say(fmt::format("to take that risk, add: --accept {} --reason TEXT",
                    for_shell(text_of(safest["paths"][0]))));
  }
  if (!plan["commands"].empty()) say("to leave the faulty device out, use one of:");
  for (const Json& command : plan["commands"]) say("  " + text_of(command));
  for (const Json& warning : plan["warnings"]) say("warning: " + text_of(warning));
  if (const std::vector<std::uint64_t> steps = plan["undiagnosed_steps"]; !steps.empty())
    say(
        fmt::format("warning: spikes before this checkpoint have not been diagnosed, at step {}; "
                    "run sdcwatch diagnose",
                    fmt::join(steps, ", ")));
}

/// Records the decision to resume from `arguments.accept`, despite the doubts that are known now.
void accept(const CheckpointArguments& arguments) {
  using namespace detail;
  if (arguments.reason.find_first_not_of(" \t\n") == std::string::npos ||
      arguments.reason.size() > kMaxReasonBytes)
    throw ConfigError(fmt::format("--reason takes a text of 1 to {} bytes", kMaxReasonBytes));
  const passwd* user = getpwuid(getuid());
  Decision decision{.unix_ms = unix_ms(),
                    .path = full_path_of(arguments.accept),
                    .user = user != nullptr ? user->pw_name : fmt::format("user {}", getuid()),
                    .reason = arguments.reason};
  if (decision.path.size() > kMaxPathBytes)
    throw ConfigError(fmt::format("--accept takes a path of up to {} bytes", kMaxPathBytes));
  if (!is_url(decision.path)) {
    if (!size_and_time_of(decision.path))
      throw ConfigError(fmt::format("cannot accept {}: it does not exist", decision.path));
    decision.stamp = stamp_of(decision.path);
  }
  const JudgedJob job = judge_job(arguments.folder, arguments.job);
  if (const Checkpoint* checkpoint = checkpoint_at(job, decision.path)) {
    decision.run = job.attempts[static_cast<std::size_t>(checkpoint->attempt)][0]->identity.run;
    decision.step = checkpoint->step;
    decision.overruled = checkpoint->doubts;
  } else {
    fmt::print(stderr,
               "{} is no checkpoint of this job; attempts that load it, and whose weights match no "
               "other, count as starting clean\n",
               for_terminal(decision.path));
  }
  write_decision(std::filesystem::path(arguments.folder) / "decisions", decision);
}

}  // namespace

int checkpoint_command(const CheckpointArguments& arguments) {
  if (!arguments.accept.empty() || !arguments.reason.empty()) accept(arguments);
  const Json plan = resume_plan(arguments.folder, judge_job(arguments.folder, arguments.job));
  if (arguments.bad_nodes) {
    const std::vector<std::string> nodes = plan["bad_nodes"];
    fmt::print("{}\n", for_terminal(fmt::format("{}", fmt::join(nodes, ","))));
    return kClean;
  }
  const Json& best = plan["resume_from"];
  if (arguments.json) {
    fmt::print("{}\n", serialise(plan, 2));
  } else {
    explain(plan);
    for (const Json& path : best.is_null() ? best : best["paths"])
      fmt::print("{}\n", isatty(STDOUT_FILENO) != 0 ? for_terminal(text_of(path)) : text_of(path));
  }
  return best.is_null() ? kFindings : kClean;
}

}  // namespace sdcwatch::cli
