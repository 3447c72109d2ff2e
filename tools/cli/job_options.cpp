// The options of run, analyze, dump and control.

#include "job/commands.hpp"
#include "options.hpp"

namespace sdcwatch::cli {
namespace {

void add_run(CLI::App& app, Dispatcher& dispatcher, std::vector<std::string> job_command) {
  CLI::App* command =
      app.add_subcommand("run", "Watch an unchanged PyTorch job, and judge it live");
  RunArguments& arguments = dispatcher.bind(command, run_command);
  arguments.command = std::move(job_command);
  command->add_option("--out", arguments.out,
                      "The evidence folder (default: SDCWATCH_OUT, or ./evidence)");
  command->add_flag("--json", arguments.json, "Print the findings as JSON Lines, on stderr");
  command->allow_extras()->callback([command, &arguments] {
    if (arguments.command.empty() || !command->remaining().empty())
      throw std::runtime_error("run takes --out DIR, and then -- and the job's command");
  });
  command->footer(
      "The job's command follows --, as in: run [--out DIR] -- COMMAND...\n"
      "Example: sdcwatch run --out evidence -- torchrun --nproc-per-node 8 train.py\n"
      "Exit status: that of the job's command.");
}

/// A hidden command, which the Python package runs if its watcher cannot start.
void add_unwatched(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command = app.add_subcommand("_unwatched")->group("");
  UnwatchedArguments& arguments = dispatcher.bind(command, unwatched_command);
  command->add_option("--why", arguments.why)->required();
  command->add_option("--rank", arguments.rank);
  command->add_option("--world-size", arguments.world_size);
}

void add_analyze(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command = add_command(app, "analyze", "Judge a job's evidence, and print the findings",
                                  "sdcwatch analyze evidence --json",
                                  "0 clean, 1 findings, 2 evidence is missing or cannot be read");
  AnalyzeArguments& arguments = dispatcher.bind(command, analyze_command);
  command->add_option("DIR", arguments.folder, "The evidence folder")->required();
  command->add_flag("--json", arguments.json, "Print JSON; with --follow, JSON Lines");
  command->add_option("--job", arguments.job, "The job to judge, if DIR holds several");
  command->add_option("--threads", arguments.threads, "Threads to use (default: one per core)")
      ->check(CLI::Range(1, 1024));
  CLI::Option* follow = command->add_flag(
      "--follow", arguments.follow, "Print findings as they arise, until the job ends or Ctrl-C");
  add_seconds(*command, "--interval", arguments.interval_seconds,
              "Seconds between reads of the logs")
      ->needs(follow);
  add_seconds(*command, "--patience", arguments.patience_seconds,
              "Seconds to wait for a silent rank before going on without it")
      ->needs(follow);
}

void add_dump(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command = add_command(app, "dump", "Print the entries of evidence logs",
                                  "sdcwatch dump evidence --rank 2 --format csv > rank2.csv",
                                  "0 printed, 2 cannot read");
  DumpArguments& arguments = dispatcher.bind(command, dump_command);
  command->add_option("DIR", arguments.folder, "The evidence folder, or one log file")->required();
  CLI::Option* format =
      add_choice(*command, "--format", arguments.format, "The output format", {"jsonl", "csv"})
          ->capture_default_str();
  command->add_flag("--json")->description("The same as --format jsonl")->excludes(format);
  command->add_option("--job", arguments.job, "The job to print, if DIR holds several");
  command->add_option("--rank", arguments.rank, "Print only this rank")
      ->check(CLI::Range(0, 1 << 20));
}

void add_control(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command = add_command(
      app, "control", "Ask a running job to verify more, to capture a step, or to stop",
      "sdcwatch control evidence --verify 0.05", "0 the request was written, 2 it was not");
  ControlArguments& arguments = dispatcher.bind(command, control_command);
  command->add_option("DIR", arguments.folder, "The evidence folder")->required();
  command->add_option("--job", arguments.job, "The job to ask, if DIR holds several");
  command->add_flag("--json", arguments.json, "Print JSON");
  CLI::Option_group* requests = command->add_option_group("requests", "What to ask for");
  requests->add_option("--verify", arguments.verify, "The share of operations to run twice, 0 to 1")
      ->check(within(0, 1));
  requests
      ->add_option("--capture", arguments.capture,
                   "Capture a step of this rank and its tensor-parallel group")
      ->type_name("RANK");
  requests->add_flag("--stop", arguments.stop, "End all ranks after the same step");
  requests->require_option(1, 3);
}

}  // namespace

void add_job_commands(CLI::App& app, Dispatcher& dispatcher, std::vector<std::string> job_command) {
  add_run(app, dispatcher, std::move(job_command));
  add_unwatched(app, dispatcher);
  add_analyze(app, dispatcher);
  add_dump(app, dispatcher);
  add_control(app, dispatcher);
}

}  // namespace sdcwatch::cli
