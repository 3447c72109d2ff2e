// The options of doctor, and of the commands under `sdcwatch health`.

#include "options.hpp"
#include "site/health/commands/commands.hpp"

namespace sdcwatch::cli {
namespace {

/// Adds a command under `health`, with the options that they share.
CLI::App* add_health_command(CLI::App& group, health::Options& options, const std::string& name,
                             const char* purpose, const char* example) {
  CLI::App* command =
      add_command(group, name, purpose, fmt::format("sdcwatch health {} {}", name, example),
                  "0 passed, 1 failed, 2 a check could not run");
  command
      ->add_option("--out", options.out,
                   "An evidence folder to write the report to, for fleet ingest")
      ->type_name("DIR");
  command->add_option("--node", options.node,
                      "This node's name (default: SDCWATCH_NODE_ID, Slurm's, or the host's)");
  command->add_option("--ignore", options.ignored, "Checks whose results are ignored")
      ->delimiter(',')
      ->type_name("CHECK,...");
  command->add_flag("--json", options.json, "Print JSON");
  if (name != "fabric") {
    command->add_option("--gpus", options.gpus, "How many GPUs the node should have")
        ->check(CLI::Range(1, 1024));
    command
        ->add_option("--nvlinks", options.nvlinks,
                     "How many NVLinks each GPU should have up (default: the most that any has)")
        ->check(CLI::Range(0, 64));
  }
  if (name != "watch") {
    command->add_option("--probe", options.probe,
                        "The path of sdcwatch-probe (default: beside this program)");
    command
        ->add_option("--timeout", options.timeout_seconds,
                     "Seconds that each run of sdcwatch-probe may take")
        ->check(seconds_in_a_day());
  }

  return command;
}

void add_bootstrap(CLI::App& group, health::Options& options) {
  CLI::App* command =
      add_health_command(group, options, "bootstrap",
                         "Test an idle node's GPUs, before it takes work and after a repair",
                         "--gpus 8 --level full --out /shared/sdcwatch/nodes");
  add_choice(*command, "--level", options.level,
             "quick ends within 30 seconds; fleet release needs full", {"quick", "full"})
      ->capture_default_str();
  command
      ->add_option("--mib", options.mib,
                   "MiB of GPU memory to test, at most (default: 90% of what is free)")
      ->check(CLI::Range(1, 1 << 20));
  command
      ->add_option("--require", options.required_gpu,
                   "The UUID of a GPU that must be there, and be tested")
      ->expected(0, 1)
      ->type_name("GPU");
  CLI::Option* captures = command
                              ->add_option("--captures", options.captures,
                                           "A folder of captures that each GPU must pass")
                              ->check(CLI::ExistingPath);
  command->add_option("--factory", options.factory, "The function that builds the captures' model")
      ->needs(captures);
  command->add_option("--reference", options.references, "A trusted device to compare with")
      ->needs(captures);
}

void add_watch(CLI::App& group, health::Options& options) {
  const auto is_url = [](const std::string& text) {
    return text.starts_with("http://") || text.starts_with("https://")
               ? ""
               : "must start with https:// or http://";
  };
  CLI::App* command =
      add_health_command(group, options, "watch",
                         "Follow NVML, the kernel log, InfiniBand and the BMC, beside the jobs",
                         "--state /var/lib/sdcwatch/health.json --out /shared/sdcwatch/nodes");
  command->add_flag("--once", options.once, "Check once, and print all results");
  add_seconds(*command, "--interval", options.interval_seconds, "Seconds between checks");
  command->add_option("--state", options.state,
                      "A file that keeps trends and raised findings across restarts");
  command
      ->add_option("--textfile", options.textfile,
                   "A file for the node exporter's textfile collector")
      ->type_name("FILE.prom");
  command
      ->add_option("--kernel-log", options.kernel_logs,
                   "The kernel log, or files from dmesg, syslog or the journal, compressed or not")
      ->capture_default_str();
  command
      ->add_option("--infiniband", options.infiniband,
                   "The sysfs folder of the InfiniBand adapters")
      ->capture_default_str();
  command
      ->add_option("--ports", options.ports,
                   "Ports that should be up (default: those that were seen up before)")
      ->delimiter(',')
      ->type_name("mlx5_0:1,...");
  command
      ->add_option("--ib-timeout", options.ib_timeout,
                   "The jobs' NCCL_IB_TIMEOUT (default: that of the processes on the GPUs, or 20)")
      ->check(CLI::Range(0, 32));
  command->add_option("--dcgm", options.dcgm, "The DCGM exporter's URL, or a file of its metrics");
  command->add_option("--ipmi", options.ipmi, "The command that reaches the BMC, such as ipmitool")
      ->type_name("COMMAND");
  CLI::Option* redfish = command
                             ->add_option("--redfish", options.redfish,
                                          "The BMC's URL; SDCWATCH_REDFISH_LOGIN has USER:PASSWORD")
                             ->check(is_url);
  command->add_flag("--insecure", options.is_insecure, "Do not check the BMC's certificate")
      ->needs(redfish);
  add_seconds(*command, "--bmc-interval", options.bmc_interval_seconds,
              "Seconds between reads of the BMC");
}

void add_fabric(CLI::App& group, health::Options& options) {
  CLI::App* command = add_health_command(
      group, options, "fabric", "Test NCCL on idle nodes, and find a node that is wrong or slow",
      "--nodes gpu-1,gpu-2,gpu-3,gpu-4 --launcher 'ssh {node}' --out /shared/sdcwatch/nodes");
  CLI::Option* nodes =
      command->add_option("--nodes", options.nodes, "The nodes (default: this one)")
          ->delimiter(',')
          ->expected(1, 4096)
          ->type_name("NODE,...");
  command->add_option("--launcher", options.launcher, "How to run a command on {node}")
      ->type_name("TEMPLATE");
  command->add_option("--mib", options.mib, "The largest message, in MiB (default: 2048)")
      ->check(CLI::Range(1, 1 << 16));
  command
      ->add_option("--tolerance", options.tolerance,
                   "The share by which a node may be slower than its peers; twice that under 1 MiB")
      ->check([](const std::string& text) {
        return std::strtod(text.c_str(), nullptr) > 0 ? "" : "must be over 0";
      })
      ->capture_default_str();
  command->add_option("--nccl-tests", options.nccl_tests, "Judge the output of nccl-tests instead")
      ->type_name("FILE")
      ->excludes(nodes);
}

}  // namespace

void add_health_commands(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* group = app.add_subcommand("health", "Check a node's hardware");
  health::Options& options = dispatcher.bind(group, health::run_health_command);
  require_command(group, options.command, "sdcwatch health watch --once");
  add_bootstrap(*group, options);
  add_watch(*group, options);
  add_fabric(*group, options);

  CLI::App* command = add_command(
      app, "doctor", "Say what is installed and usable, and which settings are risky",
      "NCCL_IB_TIMEOUT=18 sdcwatch doctor", "0 nothing is risky, 1 something is, 2 cannot tell");
  health::Options& doctor = dispatcher.bind(command, health::run_health_command);
  doctor.command = "doctor";
  command->add_flag("--json", doctor.json, "Print JSON");
  command->add_option("--out", doctor.out,
                      "The evidence folder to check (default: SDCWATCH_OUT, or ./evidence)");
  command->add_option("--python", doctor.python,
                      "The jobs' interpreter (default: the one beside this program, or python3)");
  add_seconds(*command, "--watchdog", doctor.watchdog_seconds,
              "The framework's timeout for a collective, in seconds");
}

}  // namespace sdcwatch::cli
