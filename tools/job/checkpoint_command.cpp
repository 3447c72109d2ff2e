// `sdcwatch checkpoint`: prints the path to resume from on stdout, and the reasons on stderr.

#include <fmt/ranges.h>
#include <unistd.h>

#include "judging.hpp"
#include "resume_plan.hpp"

namespace sdcwatch::cli {
namespace {

void explain(const Json& plan) {
  const auto say = [](const std::string& line) { fmt::print(stderr, "{}\n", for_terminal(line)); };
  const Json& best = plan["resume_from"];
  say(fmt::format("verdict: {}; last clean step: {}", text_of(plan["verdict"]),
                  plan["last_clean_step"].is_null() ? "none" : text_of(plan["last_clean_step"])));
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
    say(fmt::format("{}: {}{}, saved before step {}", state, text_of(paths[0]),
                    paths.size() > 1 ? fmt::format(" and {} more", paths.size() - 1) : "",
                    text_of(each["step"])));
    if (each != best) continue;
    for (const Json& path : each["overwritten"])
      say(fmt::format("warning: {} belongs to this checkpoint, but a later save has overwritten it",
                      text_of(path)));
  }
  if (best.is_null())
    say(plan["checkpoints"].empty() ? "the job saved no checkpoint while watched"
                                    : "no checkpoint is cleared");
  if (!plan["commands"].empty()) say("to leave the faulty device out, use one of:");
  for (const Json& command : plan["commands"]) say("  " + text_of(command));
  for (const Json& warning : plan["warnings"]) say("warning: " + text_of(warning));
  if (const std::vector<std::uint64_t> steps = plan["undiagnosed_steps"]; !steps.empty())
    say(
        fmt::format("warning: spikes before this checkpoint have not been diagnosed, at step {}; "
                    "run sdcwatch diagnose",
                    fmt::join(steps, ", ")));
}

}  // namespace

int checkpoint_command(const CheckpointArguments& arguments) {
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
