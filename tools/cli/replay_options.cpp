#include "replay_options.hpp"

namespace sdcwatch::cli {
namespace {

constexpr const char* kDeviceSet = "[NODE/]DEVICE[,DEVICE...]";
constexpr const char* kReplayStatus =
    "\nExit status: 0 the device agrees, 1 hardware, 2 not comparable or cannot replay.";

void add_replay_options(CLI::App& command, ReplayOptions& options) {
  command.add_option("--factory", options.factory, "The function that builds the model")
      ->type_name("FILE.py:FUNCTION");
  command
      .add_option("--reference", options.references,
                  "A trusted device. If given several times, they vote (default: peers vote)")
      ->type_name(kDeviceSet)
      ->allow_extra_args(false);
  command.add_option("--launcher", options.launcher,
                     "What runs a command on a node, as in 'srun -N1 -w {node} --gpus-per-node 8'");
  command.add_option("--python", options.python, "The Python that has torch and sdcwatch");
  command
      .add_option("--runs", options.runs,
                  "Runs on each device (default: 10, or 100 of an operation)")
      ->check(CLI::Range(2, 1'000'000));
  command.add_option("--timeout", options.timeout_seconds, "Seconds that one replay may take")
      ->check(seconds_in_a_day())
      ->capture_default_str();
  command.add_flag("--json", options.json, "Print JSON");
}

void add_capture_options(CLI::App& command, ReplayArguments& arguments) {
  command
      .add_option(
          "--device", arguments.device,
          "The suspect: cuda:N, a UUID, a PCI address, cpu or a label (default: the capture's own)")
      ->type_name(kDeviceSet);
  command.add_option("--step", arguments.options.step, "Another of the steps that it holds");
  add_replay_options(command, arguments.options);
}

}  // namespace

ReplayCommands::ReplayCommands(CLI::App& app) : app_(app) {
  CLI::App* diagnose =
      app.add_subcommand("diagnose", "Replay a job's captures, and name the device and operation");
  diagnose->add_option("DIR", diagnose_.folder, "The evidence folder")->required();
  diagnose->add_option("--job", diagnose_.job, "The job, if DIR holds several");
  diagnose
      ->add_option("--suspect", diagnose_.suspect,
                   "Test only the device that wrote the log with this run id")
      ->type_name("RUN");
  add_replay_options(*diagnose, diagnose_.options);
  diagnose->footer(
      std::string("Example: sdcwatch diagnose evidence --factory model.py:build --launcher 'srun "
                  "-N1 -w {node} --gpus-per-node 8'") +
      kReplayStatus);

  CLI::App* checkpoint =
      app.add_subcommand("checkpoint", "Print the newest checkpoint that the evidence clears");
  checkpoint->add_option("DIR", checkpoint_.folder, "The evidence folder")->required();
  checkpoint->add_option("--job", checkpoint_.job, "The job, if DIR holds several");
  CLI::Option* json = checkpoint->add_flag("--json", checkpoint_.json, "Print JSON");
  checkpoint
      ->add_flag("--bad-nodes", checkpoint_.bad_nodes, "Print the nodes to leave out, with commas")
      ->excludes(json);
  checkpoint->footer(
      "Example: python train.py --resume \"$(sdcwatch checkpoint evidence)\"\nExit status: 0 "
      "printed, 1 none is cleared, 2 cannot judge.");

  CLI::App* replay = app.add_subcommand("replay", "Run captures on a device and on a reference");
  replay->add_option("CAPTURE", replay_.capture, "A capture, or a folder of them")->required();
  add_capture_options(*replay, replay_);
  CLI::Option* keep =
      replay->add_option("--keep", replay_.keep, "A folder to keep a failing operation in");
  CLI::Option* trace =
      replay
          ->add_option("--trace", replay_.trace, "Only write a trace, to this folder, for compare")
          ->excludes(keep)
          ->excludes("--reference");
  replay
      ->add_option("--like", replay_.like, "A trace; the new one keeps what first differs from it")
      ->needs(trace);
  replay->footer(
      std::string("Example: sdcwatch replay evidence/captures/NAME --factory model.py:build "
                  "--device cuda:2 --reference cuda:0") +
      kReplayStatus);

  CLI::App* compare = app.add_subcommand("compare", "Judge traces that were made apart");
  compare->add_option("SUSPECT", compare_.suspect, "The suspect's trace")->required();
  compare->add_option("REFERENCE", compare_.references, "A trusted device's, or several to vote")
      ->required();
  compare->add_flag("--json", compare_.json, "Print JSON");
  compare->footer(std::string("Example: sdcwatch compare suspect-trace golden-trace") +
                  kReplayStatus);

  CLI::App* bundle =
      app.add_subcommand("export", "Cut a failing product down to a bundle for the vendor");
  bundle->add_option("CAPTURE", replay_.capture, "A capture that the device fails")->required();
  bundle->add_option("-o,--out", replay_.bundle, "The folder to write")->required();
  add_capture_options(*bundle, replay_);
  bundle->footer(
      "Example: sdcwatch export CAPTURE -o bundle --device cuda:2 --reference cuda:0\nExit status: "
      "0 written, 2 not written.");
}

std::optional<int> ReplayCommands::run() const {
  if (app_.got_subcommand("diagnose")) return diagnose_command(diagnose_);
  if (app_.got_subcommand("checkpoint")) return checkpoint_command(checkpoint_);
  if (app_.got_subcommand("replay")) return replay_command(replay_);
  if (app_.got_subcommand("compare")) return compare_command(compare_);
  if (app_.got_subcommand("export")) return export_command(replay_);
  return std::nullopt;
}

}  // namespace sdcwatch::cli
