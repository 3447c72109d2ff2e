#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <sdcwatch/version.hpp>

#include "common/text.hpp"
#include "completion.hpp"
#include "fleet_options.hpp"
#include "health_options.hpp"
#include "on_call_options.hpp"
#include "replay_options.hpp"

namespace sdcwatch::cli {
namespace {

/// The parser would report a mistyped command as a missing one.
std::string complaint(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<std::string> odd = app.remaining(true);
  if (odd.empty()) return error.what();
  const CLI::App* last = &app;
  while (!last->get_subcommands().empty()) last = last->get_subcommands().front();
  std::vector<std::string> commands;
  for (const CLI::App* each : last->get_subcommands({})) {
    if (!each->get_name().empty() && !each->get_group().empty())
      commands.push_back(each->get_name());
  }
  if (commands.empty()) return fmt::format("'{}' is not expected here", odd[0]);
  return fmt::format("'{}' is not expected here, but one of: {}", odd[0],
                     fmt::join(commands, ", "));
}

int run(int argc, char** argv) {
  CLI::App app("Finds the GPU that silently corrupts a training job.", "sdcwatch");
  app.set_version_flag("--version", "sdcwatch " + std::string(kVersion));
  app.require_subcommand(0, 1);
  app.footer(
      "Example: sdcwatch run -- torchrun --nproc-per-node 8 train.py\nExit status: see each "
      "command's --help. An error goes to stderr, with status 2.");

  RunArguments job;
  CLI::App* start = app.add_subcommand("run", "Watch an unchanged PyTorch job, and judge it live");
  start->add_option("--out", job.out, "The evidence folder (default: SDCWATCH_OUT, or evidence)");
  start->add_flag("--json", job.json, "Have the judge print JSON Lines, to stderr");
  start->allow_extras();
  start->footer(
      "The job's command follows --, as in: run [--out DIR] -- COMMAND...\nExample: sdcwatch run "
      "--out evidence -- torchrun "
      "--nproc-per-node 8 train.py\nExit status: "
      "the command's.");

  UnwatchedArguments unwatched;
  CLI::App* excuse = app.add_subcommand("_unwatched")->group("");  // For the Python package.
  excuse->add_option("--why", unwatched.why)->required();
  excuse->add_option("--rank", unwatched.rank);
  excuse->add_option("--world-size", unwatched.world_size);

  AnalyzeArguments analyze;
  CLI::App* judge = app.add_subcommand("analyze", "Judge a job's evidence");
  judge->add_option("DIR", analyze.folder, "The evidence folder")->required();
  judge->add_flag("--json", analyze.json, "Print JSON; with --follow, JSON Lines");
  judge->add_option("--job", analyze.job, "The job to judge, if DIR holds several");
  judge->add_option("--threads", analyze.threads, "Threads to use (default: one per core)")
      ->check(CLI::Range(1, 1024));
  CLI::Option* follow = judge->add_flag(
      "--follow", analyze.follow, "Print findings as they arise, until the job ends or Ctrl-C");
  judge->add_option("--interval", analyze.interval_seconds, "Seconds between looks at the logs")
      ->check(seconds_in_a_day())
      ->needs(follow)
      ->capture_default_str();
  judge
      ->add_option("--patience", analyze.patience_seconds,
                   "Seconds to wait for a silent rank before going on without it")
      ->check(seconds_in_a_day())
      ->needs(follow)
      ->capture_default_str();
  judge->footer(
      "Example: sdcwatch analyze evidence --json\nExit status: 0 clean, 1 findings, 2 cannot "
      "judge.");

  DumpArguments dump;
  CLI::App* print = app.add_subcommand("dump", "Print the entries of evidence logs");
  print->add_option("DIR", dump.folder, "The evidence folder, or one file of it")->required();
  CLI::Option* format = print->add_option("--format", dump.format, "The output format")
                            ->check(CLI::IsMember({"jsonl", "csv"}))
                            ->capture_default_str();
  print->add_flag("--json")->description("The same as --format jsonl")->excludes(format);
  print->add_option("--job", dump.job, "The job to print, if DIR holds several");
  print->add_option("--rank", dump.rank, "Print this rank alone")->check(CLI::Range(0, 1 << 20));
  print->footer(
      "Example: sdcwatch dump evidence --rank 2 --format csv > rank2.csv\nExit status: 0 printed, "
      "2 cannot read.");

  ControlArguments control;
  CLI::App* ask = app.add_subcommand("control", "Have a running job verify more, capture or stop");
  ask->add_option("DIR", control.folder, "The evidence folder")->required();
  ask->add_option("--job", control.job, "The job to ask, if DIR holds several");
  ask->add_flag("--json", control.json, "Print JSON");
  CLI::Option_group* orders = ask->add_option_group("orders", "What to ask for");
  orders->add_option("--verify", control.verify, "The share of operations to run again")
      ->check(within(0, 1));
  orders->add_option("--capture", control.capture, "Capture a step of this rank and its group")
      ->type_name("RANK");
  orders->add_flag("--stop", control.stop, "End all ranks after the same step");
  orders->require_option(1, 3);
  ask->footer(
      "Example: sdcwatch control evidence --verify 0.05\nExit status: 0 asked, 2 cannot ask.");

  ReplayCommands replays(app);
  FleetCommands fleet(app);
  HealthCommands health(app);
  OnCallCommands on_call(app);
  CompletionCommand completion(app);
  if (completion.answer({argv + 1, argv + argc})) return kClean;

  // The job's own arguments never reach the parser, which would rewrite some, such as "[a,b]".
  char** const end = argv + argc;
  const bool runs = argc > 1 && std::string_view(argv[1]) == "run";
  char** const dashes = runs ? std::find(argv, end, std::string_view("--")) : end;
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    throw std::runtime_error(complaint(app, error) + "; see --help");
  }
  if (*start) {
    if (dashes + 1 >= end || !start->remaining().empty()) {
      throw std::runtime_error("run takes --out DIR, and then -- and the job's command");
    }
    job.command.assign(dashes + 1, end);
    return run_command(job);
  }
  if (*excuse) return unwatched_command(unwatched);
  if (*judge) return analyze_command(analyze);
  if (*ask) return control_command(control);
  if (*print) return dump_command(dump);
  if (const std::optional<int> status = replays.run()) return *status;
  if (const std::optional<int> status = fleet.run()) return *status;
  if (const std::optional<int> status = health.run()) return *status;
  if (const std::optional<int> status = on_call.run()) return *status;
  if (const std::optional<int> status = completion.run()) return *status;
  std::fputs(app.help().c_str(), stderr);
  return kCannotJudge;
}

}  // namespace
}  // namespace sdcwatch::cli

int main(int argc, char** argv) {
  using namespace sdcwatch::cli;
  try {
    const int status = run(argc, argv);
    if (std::fflush(stdout) != 0 || std::ferror(stdout) != 0)
      throw std::runtime_error("cannot write the output");
    return status;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sdcwatch: %s\n", for_terminal(without_secrets(error.what())).c_str());
    return kCannotJudge;
  }
}
