// The options of run, status, analyze, dump and control.

#include "job/commands.hpp"
#include "options.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::cli {
namespace {

void add_run(CLI::App& app, Dispatcher& dispatcher, std::vector<std::string> job_command) {
  CLI::App* command =
      app.add_subcommand("run", "Watch an unchanged PyTorch job, and judge it live");
  RunArguments& arguments = dispatcher.bind(command, run_command);
  arguments.command = std::move(job_command);
  command->add_option(
      "--out", arguments.out,
      "The evidence folder, or s3://BUCKET/PREFIX (default: SDCWATCH_OUT, or ./evidence)");
  command
      ->add_option("--restarts", arguments.restarts,
                   "After a proof, start the job again from a cleared checkpoint and without the "
                   "bad card, up to N times")
      ->type_name("N")
      ->check(CLI::Range(0, 1000));
  command->add_option("--listen", arguments.listen, "Serve the job's Prometheus metrics there")
      ->type_name("ADDRESS:PORT");
  command->add_flag("--json", arguments.json, "Print the findings as JSON Lines, on stderr");
  command->allow_extras()->callback([command, &arguments] {
    if (arguments.command.empty() || !command->remaining().empty())
      throw std::runtime_error("run takes --out DIR, and then -- and the job's command");
  });
  command->footer(
      "The job's command follows --, as in: run [--out DIR] -- COMMAND...\n"
      "With --restarts, {checkpoint} in it stands for the checkpoint to resume from, and {gpus} "
      "for the number of usable GPUs.\n"
      "Example: sdcwatch run --out evidence -- torchrun --nproc-per-node 8 train.py\n"
      "Exit status: that of the job's command; with --restarts also 69 if it cannot go on, and 75 "
      "if it needs another node.");
}

void add_status(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command = add_command(
      app, "status", "Show how a running job is doing", "sdcwatch status evidence --watch",
      "0 sound so far, 1 findings, 2 evidence is missing or cannot be read");
  StatusArguments& arguments = dispatcher.bind(command, status_command);
  command->add_option("DIR", arguments.folder, "The evidence folder")->required();
  command->add_option("--job", arguments.job, "The job to show, if DIR holds several");
  command->add_flag("--json", arguments.json, "Print JSON; with --watch, JSON Lines");
  command->add_flag("--watch", arguments.watch,
                    "Show it again and again, until the job ends or Ctrl-C");
}

/// The hidden commands, which the Python package runs.
void add_helpers(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command = app.add_subcommand("_unwatched")->group("");
  UnwatchedArguments& arguments = dispatcher.bind(command, unwatched_command);
  command->add_option("--why", arguments.why)->required();
  command->add_option("--rank", arguments.rank);
  command->add_option("--world-size", arguments.world_size);

  command = app.add_subcommand("_admit")->group("");
  AdmitArguments& admit = dispatcher.bind(command, admit_command);
  command->add_option("--out", admit.folder)->required();
  command->add_option("--job", admit.job)->required();
  command->add_option("--run", admit.run)->required();

  command = app.add_subcommand("_store")->group("");
  StoreArguments& store = dispatcher.bind(command, store_command);
  command->add_option("VERB", store.verb)->required();
  command->add_option("URL", store.url)->required();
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
  command->add_option("--parent", arguments.parent)->group("");
}

void add_dump(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command = add_command(app, "dump", "Print the entries of evidence logs",
                                  "sdcwatch dump evidence --rank 2 --format csv > rank2.csv",
                                  "0 printed, 2 cannot read");
  DumpArguments& arguments =
      dispatcher.bind(command, on_evidence<dump_command, Fetch::kLogs, false, DumpArguments>);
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
  ControlArguments& arguments =
      dispatcher.bind(command, on_evidence<control_command, Fetch::kLogs, true, ControlArguments>);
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
  add_status(app, dispatcher);
  add_helpers(app, dispatcher);
  add_analyze(app, dispatcher);
  add_dump(app, dispatcher);
  add_control(app, dispatcher);
}

}  // namespace sdcwatch::cli
