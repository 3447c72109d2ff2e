// The options of diagnose, checkpoint, replay, compare and export.

#include "job/commands.hpp"
#include "options.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::cli {
namespace {

constexpr const char* kDeviceSet = "[NODE/]DEVICE[,DEVICE...]";
constexpr const char* kReplayStatus =
    "0 no hardware fault was shown, 1 a hardware fault, 2 cannot replay or compare";

/// Runs `command` on the local copy of `arguments.capture`.
template <auto command>
int on_capture(const ReplayArguments& arguments) {
  const Evidence evidence = Evidence::around(arguments.capture);
  evidence.transfer("get");
  ReplayArguments local = arguments;
  local.capture = evidence.path();
  return command(local);
}

void add_replay_options(CLI::App& command, ReplayOptions& options) {
  command.add_flag("--run-command", options.runs_command,
                   "Build the model by running the job's own command, which the capture names");
  command.add_option("--factory", options.factory, "A function that builds the model instead")
      ->type_name("FILE.py:FUNCTION");
  command
      .add_option("--import", options.imports,
                  "What defines a kept custom op, Triton kernel or function")
      ->type_name("MODULE|FILE.py")
      ->allow_extra_args(false);
  command.add_flag("--run-source", options.runs_source,
                   "Compile and run the source that is kept with a compiled kernel's operands");
  command
      .add_option("--reference", options.references,
                  "A trusted device to compare with. Several vote (default: three peers vote)")
      ->type_name(kDeviceSet)
      ->allow_extra_args(false);
  command.add_option(
      "--launcher", options.launcher,
      "How to run a command on another node, as in 'srun -N1 -w {node} --gpus-per-node 8'");
  command.add_option("--python", options.python, "The Python that has torch and sdcwatch");
  command
      .add_option("--runs", options.runs,
                  "Runs on each device (default: 10 for a step, 100 for an operation)")
      ->check(CLI::Range(2, 1'000'000));
  add_seconds(command, "--timeout", options.timeout_seconds, "Seconds that one replay may take");
  command.add_flag("--json", options.json, "Print JSON");
}

void add_capture_options(CLI::App& command, ReplayArguments& arguments) {
  command
      .add_option(
          "--device", arguments.device,
          "The suspect: cuda:N, a UUID, a PCI address, cpu or a label (default: the capture's own)")
      ->type_name(kDeviceSet);
  command.add_option("--step", arguments.options.step,
                     "The step to replay, if the capture holds several");
  add_replay_options(command, arguments.options);
}

}  // namespace

void add_replay_commands(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command = add_command(
      app, "diagnose", "Replay a job's captures, and name the faulty device and operation",
      "sdcwatch diagnose evidence --run-command --launcher 'srun -N1 -w {node} "
      "--gpus-per-node 8'",
      kReplayStatus);
  DiagnoseArguments& diagnose =
      dispatcher.bind(command, on_evidence<diagnose_command, Fetch::kAll, true, DiagnoseArguments>);
  command->add_option("DIR", diagnose.folder, "The evidence folder")->required();
  command->add_option("--job", diagnose.job, "The job, if DIR holds several");
  command
      ->add_option("--suspect", diagnose.suspect,
                   "Test only the device that wrote the log with this run id")
      ->type_name("RUN");
  add_replay_options(*command, diagnose.options);

  command =
      add_command(app, "checkpoint", "Print the newest checkpoint that is safe to resume from",
                  "python train.py --resume \"$(sdcwatch checkpoint evidence)\"",
                  "0 printed, 1 none is known to be safe, 2 cannot judge");
  CheckpointArguments& checkpoint = dispatcher.bind(
      command, on_evidence<checkpoint_command, Fetch::kLogs, true, CheckpointArguments>);
  command->add_option("DIR", checkpoint.folder, "The evidence folder")->required();
  command->add_option("--job", checkpoint.job, "The job, if DIR holds several");
  CLI::Option* json = command->add_flag("--json", checkpoint.json, "Print JSON");
  command
      ->add_flag("--bad-nodes", checkpoint.bad_nodes,
                 "Print the nodes to leave out instead, separated by commas")
      ->excludes(json);
  CLI::Option* accept =
      command
          ->add_option(
              "--accept", checkpoint.accept,
              "Overrule the doubts about this checkpoint, for it and for what is trained from it")
          ->type_name("PATH");
  command
      ->add_option("--reason", checkpoint.reason,
                   "Why it is accepted; this is kept with the evidence")
      ->needs(accept);
  accept->needs("--reason");

  command =
      add_command(app, "replay", "Run captures on a suspect device and on a reference, and compare",
                  "sdcwatch replay evidence/captures/NAME --run-command --device cuda:2 "
                  "--reference cuda:0",
                  kReplayStatus);
  ReplayArguments& replay = dispatcher.bind(command, on_capture<replay_command>);
  command->add_option("CAPTURE", replay.capture, "A capture, or a folder of them")->required();
  add_capture_options(*command, replay);
  CLI::Option* keep = command->add_option("--keep", replay.keep,
                                          "A folder in which to save an operation that fails");
  CLI::Option* trace = command
                           ->add_option("--trace", replay.trace,
                                        "Only write a trace to this folder, for sdcwatch compare")
                           ->excludes(keep)
                           ->excludes("--reference");
  command
      ->add_option("--like", replay.like,
                   "An earlier trace; the new one keeps the first result that differs from it")
      ->needs(trace);

  command = add_command(app, "compare", "Compare traces that were made with replay --trace",
                        "sdcwatch compare suspect-trace golden-trace", kReplayStatus);
  CompareArguments& compare = dispatcher.bind(command, compare_command);
  command->add_option("SUSPECT", compare.suspect, "The suspect's trace")->required();
  command->add_option("REFERENCE", compare.references, "A trusted device's trace. Several vote")
      ->required();
  command->add_flag("--json", compare.json, "Print JSON");

  command =
      add_command(app, "export", "Cut a failing matrix product down to a test case for the vendor",
                  "sdcwatch export CAPTURE -o bundle --device cuda:2 --reference cuda:0",
                  "0 written, 2 not written");
  ReplayArguments& bundle = dispatcher.bind(command, on_capture<export_command>);
  command->add_option("CAPTURE", bundle.capture, "A capture that the device fails")->required();
  command->add_option("-o,--out", bundle.bundle, "The folder to write")->required();
  add_capture_options(*command, bundle);
}

}  // namespace sdcwatch::cli
