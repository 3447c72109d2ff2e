// The options of the commands under `sdcwatch fleet`.

#include "options.hpp"

namespace sdcwatch::cli {

void add_fleet_commands(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* fleet =
      app.add_subcommand("fleet", "Keep each GPU's record across jobs, and take bad nodes out");
  FleetArguments& arguments = dispatcher.bind(fleet, fleet_command);
  require_command(fleet, arguments.command,
                  "sdcwatch fleet ingest evidence --ledger fleet.db && sdcwatch fleet status "
                  "--ledger fleet.db");
  const auto add = [&](const std::string& name, const char* purpose, const char* example,
                       const std::string& statuses) {
    CLI::App* command = add_command(*fleet, name, purpose,
                                    fmt::format("sdcwatch fleet {} {}", name, example), statuses);
    add_site_options(*command, arguments.site);
    command->add_flag("--json", arguments.json, name == "serve" ? "Log JSON Lines" : "Print JSON");
    return command;
  };
  const auto named = [&](CLI::App* command, const char* what = "A node, or a GPU's UUID") {
    command->add_option("NAME", arguments.name, what)->required();
    return command;
  };
  const auto acting = [&](CLI::App* command) {
    command->add_flag("--act,!--dry-run", arguments.act,
                      "Tell the scheduler, and run tests (default: dispatch.act, or a dry run)");
    return command;
  };
  const auto with_reason = [&](CLI::App* command, const char* option, const char* help) {
    return command->add_option(option, arguments.reason, help)->type_name("TEXT")->check(not_blank);
  };

  add("ingest", "Judge evidence, add it to the ledger, and update the states",
      "evidence --ledger fleet.db", "0 all was added, 2 some could not be read or trusted")
      ->add_option("DIR", arguments.folders,
                   "Evidence folders that you vouch for (default: from --config, checked)");
  add("status", "Print the nodes' states, and what the guards refuse", "--ledger fleet.db --json",
      "0 printed, 2 cannot read");
  named(add("explain", "Print the evidence and the decisions on a node or a GPU",
            "gpu-7 --ledger fleet.db", "0 printed, 2 cannot read"));
  add("plan", "Print what apply would do, and change nothing", "--config fleet.toml",
      "0 printed, 2 cannot read");
  acting(add("apply", "Update the nodes' states, and tell the scheduler",
             "--config fleet.toml --act",
             "0 done, 1 an action has failed or is pending, 2 cannot apply"));
  acting(add("serve", "Run ingest and apply continuously, with metrics and alerts",
             "--config fleet.toml --act", "0 ended by a signal, 2 cannot start"));
  named(add("test", "Run the acceptance test that a release needs", "gpu-7 --config fleet.toml",
            "0 passed, 1 failed, 2 cannot test"))
      ->add_option("--captures", arguments.captures, "A folder of further captures to pass")
      ->type_name("DIR");
  const std::string done = "0 recorded, 2 refused";
  with_reason(acting(named(add("release", "Put a node or a GPU back to work, on probation",
                               "gpu-7 --config fleet.toml", done))),
              "--override", "Release it without a passed test, for this reason");
  with_reason(acting(named(add("repair", "Hold a node or a GPU out until its release",
                               "gpu-7 --reason 'ticket 1234'", done))),
              "--reason", "The reason, for the ledger");
  with_reason(acting(named(add("retire", "Record that a GPU was replaced",
                               "GPU-1f0c --reason 'returned to the vendor'", done),
                           "A GPU's UUID")),
              "--reason", "The reason, for the ledger");
  with_reason(acting(add("reset-breaker", "Let the policy take nodes out again",
                         "--reason 'the driver was rolled back'", done)),
              "--reason", "Why resetting it is safe")
      ->required();
  add("inventory", "Print the inventory as sdcwatch understands it", "--inventory servers.csv",
      "0 printed, 2 cannot read");

  CLI::App* drill = add("drill", "Rehearse a remedy on a simulated incident, and time each step",
                        "ecc --config fleet.toml", "0 passed, 1 failed, 2 cannot start");
  add_choice(*drill, "REMEDY", arguments.remedy, "The remedy", {"ecc", "timeout", "throttling"})
      ->required();
  CLI::Option* node =
      drill
          ->add_option("--node", arguments.name,
                       "Really take this node out, and run the site's commands on it")
          ->check(not_blank);
  node->needs(drill->add_flag("--act", arguments.act, "Required with --node, as a confirmation")
                  ->needs(node)
                  ->disable_flag_override());
  add_seconds(*drill, "--timeout", arguments.timeout_seconds,
              "Seconds after which the drill fails");
}

}  // namespace sdcwatch::cli
