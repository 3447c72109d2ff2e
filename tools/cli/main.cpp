// The program's entry: parses the command line, runs the command, and prints any error as one line.

#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <sdcwatch/version.hpp>

#include "common/terminal.hpp"
#include "options.hpp"

namespace sdcwatch::cli {
namespace {

/// Names the first word that was not understood. CLI11 would report a mistyped command as missing.
std::string describe_error(const CLI::App& app, const CLI::ParseError& error) {
  const std::vector<std::string> unknown = app.remaining(true);
  if (unknown.empty()) return error.what();
  const CLI::App* last = &app;
  while (!last->get_subcommands().empty()) last = last->get_subcommands().front();
  std::vector<std::string> commands;
  for (const CLI::App* each : last->get_subcommands({})) {
    if (!each->get_name().empty() && !each->get_group().empty())
      commands.push_back(each->get_name());
  }
  if (commands.empty()) return fmt::format("'{}' is not expected here", unknown[0]);
  return fmt::format("'{}' is not expected here, but one of: {}", unknown[0],
                     fmt::join(commands, ", "));
}

int run(int argc, char** argv) {
  CLI::App app("Finds the GPU that silently corrupts a training job.", "sdcwatch");
  app.set_version_flag("--version", "sdcwatch " + std::string(kVersion));
  app.require_subcommand(0, 1);
  app.footer(
      "Example: sdcwatch run -- torchrun --nproc-per-node 8 train.py\nExit status: see each "
      "command's --help. An error goes to stderr, with status 2.");

  // The job's own arguments never reach the parser, which would rewrite some, such as "[a,b]".
  char** const end = argv + argc;
  const std::string_view first = argc > 1 ? argv[1] : "";
  char** const dashes = first == "run" ? std::find(argv, end, std::string_view("--")) : end;

  Dispatcher dispatcher;
  add_job_commands(app, dispatcher, {dashes == end ? end : dashes + 1, end});
  add_replay_commands(app, dispatcher);
  add_fleet_commands(app, dispatcher);
  add_health_commands(app, dispatcher);
  add_on_call_commands(app, dispatcher);
  add_completion_command(app, dispatcher);
  if (first == "_complete") {
    print_completions(app, {argv + 2, end});
    return kClean;
  }
  try {
    app.parse(static_cast<int>(dashes - argv), argv);
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return app.exit(error);
    throw std::runtime_error(describe_error(app, error) + "; see --help");
  }
  if (const std::optional<int> status = dispatcher.run()) return *status;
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
    say(without_secrets(error.what()));
    return kCannotJudge;
  }
}
