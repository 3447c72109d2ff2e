#include "on_call_options.hpp"

#include "common/failure_modes.hpp"
#include "common/text_file.hpp"

namespace sdcwatch::cli {

OnCallCommands::OnCallCommands(CLI::App& app) : app_(app) {
  add_report();
  add_runbook();
  add_incidents();
  add_cost();
}

void OnCallCommands::add_report() {
  CLI::App* command =
      app_.add_subcommand("report", "Write one HTML page on a job, or on the fleet");
  CLI::Option* folder =
      command->add_option("DIR", report_.folder, "A job's evidence folder; without it, the fleet");
  command->add_option("-o,--out", report_.out, "The file to write")
      ->type_name("FILE")
      ->capture_default_str();
  command->add_option("--job", report_.job, "The job, if DIR holds several")->needs(folder);
  command->add_option("--rank", report_.ranks, "A rank to chart beside the suspects")
      ->check(CLI::Range(0, 1 << 20))
      ->allow_extra_args(false)
      ->needs(folder);
  add_site_options(*command, report_.site);
  for (const char* name : {"--ledger", "--config", "--inventory", "--dates"})
    folder->excludes(name);
  command->add_flag("--json", report_.json, "Print JSON");
  command->footer(
      "Example: sdcwatch report evidence -o report.html\nExample: sdcwatch report --ledger "
      "fleet.db -o "
      "fleet.html\nExit status: 0 written, 2 not written.");
}

void OnCallCommands::add_runbook() {
  CLI::App* command = app_.add_subcommand("runbook", "Print what to do about a kind of finding");
  CLI::Option* name = command->add_option("NAME", runbook_.name,
                                          "As a finding names it; without it, all are listed");
  command
      ->add_option("--folder", runbook_.folder,
                   "A site's own runbooks (default: SDCWATCH_RUNBOOKS)")
      ->type_name("DIR");
  CLI::Option* check =
      command
          ->add_flag("--check", runbook_.check,
                     "List those overdue for review, and kinds of finding that have none")
          ->excludes(name);
  command->add_flag("--site-only", runbook_.site_only, "Do not count the built-in ones")
      ->needs(check);
  command->add_option("--days", runbook_.days, "How long a review holds")
      ->check(CLI::Range(1, 36500))
      ->needs(check)
      ->capture_default_str();
  command->add_option("--today", runbook_.today, "Check as of another day")
      ->type_name("DATE")
      ->needs(check);
  command->add_flag("--json", runbook_.json, "Print JSON");
  command->footer(
      "Example: sdcwatch runbook silent-corruption\nExit status: 0 printed, 1 --check has listed "
      "some, 2 cannot read.");
}

void OnCallCommands::add_incidents() {
  CLI::App* group = app_.add_subcommand(
      "incidents", "Search the fleet's incidents, and write tickets and reviews");
  group->require_subcommand(1);
  group->footer("Example: sdcwatch incidents list --open --ledger fleet.db");
  const auto add = [&](const std::string& name, const char* purpose, const std::string& example) {
    CLI::App* command = group->add_subcommand(name, purpose);
    if (name != "list")
      command->add_option("ID", incidents_.id, "The incident's number")
          ->transform([](const std::string& text) {
            return text.substr(
                std::min(text.size() - 1, text.find_first_not_of("#0")));  // Not octal.
          })
          ->required();
    add_site_options(*command, incidents_.site);
    CLI::Option* json = command->add_flag("--json", incidents_.json, "Print JSON");
    if (name == "list" || name == "ticket")
      command->add_flag("--csv", incidents_.csv, "Print CSV")->excludes(json);
    command->footer("Example: sdcwatch incidents " + name + ' ' + example +
                    "\nExit status: 0 done, 2 refused or cannot read.");
    return command;
  };
  CLI::App* list = add("list", "Print those that match, the newest first",
                       "'Xid 48' --generation hopper --ledger fleet.db");
  list->add_option_function<std::vector<std::string>>(
      "WORDS",
      [this](const auto& words) {
        for (const std::string& word : words) incidents_.text += word + ' ';
      },
      "Each must be in its fields or its notes");
  list->add_option("--generation", incidents_.generation,
                   "The GPU's generation or model, such as hopper or h100");
  list->add_option("--software", incidents_.software, "A part of the software's version");
  list->add_option("--mode", incidents_.mode,
                   "A failure mode, as sdcwatch runbook lists them, or a part of one")
      ->check([](const std::string& part) {
        const auto has_it = [&](std::string_view mode) {
          return mode.find(lower_case(part)) != std::string::npos;
        };
        return std::ranges::any_of(kModes, has_it)
                   ? ""
                   : "no failure mode is named so; sdcwatch runbook lists them";
      });
  list->add_option("--node", incidents_.node, "A node, or a GPU's UUID");
  list->add_flag("--open", incidents_.only_open, "Leave out the closed ones");
  add("show", "Print one, with its timeline", "7 --ledger fleet.db");
  add("ticket", "Write its repair ticket", "7 --ledger fleet.db --inventory servers.csv");
  add("review", "Write its post-incident review, in Markdown", "7 --ledger fleet.db > review.md");
  add("note", "Add to its timeline", "7 'the fan was unplugged' --ledger fleet.db")
      ->add_option("TEXT", incidents_.text, "What to add")
      ->check(not_blank)
      ->required();
  add("close", "Close it, and leave the card's state as it is",
      "7 --reason 'a duplicate' --ledger fleet.db")
      ->add_option("--reason", incidents_.text, "Why")
      ->check(not_blank)
      ->required();
}

void OnCallCommands::add_cost() {
  CLI::App* command =
      app_.add_subcommand("cost", "Work out what failures cost, and what would save the most");
  const auto add = [&](const char* name, auto& value, const char* help, double least = 0) {
    return command->add_option(name, value, help)->check(within(least, 1e9))->type_name("NUMBER");
  };
  add("--gpus", cost_.gpus, "In the fleet", 1);
  add("--job-gpus", cost_.job_gpus, "In a job that a failure stops (default: all)", 1);
  add("--gpus-per-node", cost_.gpus_per_node, "(default: 8)", 1);
  add("--gpu-hour-price", cost_.gpu_hour_price, "In any currency");
  CLI::Option* monthly =
      add("--failures-per-month", cost_.failures_per_month, "In the whole fleet");
  command
      ->add_option("--annual-failure-rate", cost_.annual_failure_rate,
                   "Or, of one GPU, as 0.01 or 1%")
      ->transform([](const std::string& text) {
        char* end = nullptr;
        const double value = std::strtod(text.c_str(), &end);
        if (*end == '%' && end != text.c_str() && end[1] == '\0')
          return fmt::format("{}", value / 100);
        if (value >= 1)
          throw CLI::ValidationError(
              fmt::format("{0} may mean {0}% or {1}%; add the % sign", text, 100 * value));
        return text;
      })
      ->check(within(0, 100))
      ->type_name("SHARE")
      ->excludes(monthly);
  add("--job-days", cost_.job_days, "For the chance that a job meets a failure")
      ->capture_default_str();
  add("--checkpoint-minutes", cost_.checkpoint_minutes, "Between checkpoints (default: 60)", 0.01);
  add("--checkpoint-seconds", cost_.checkpoint_seconds, "For which a save stops the job");
  add("--restart-minutes", cost_.restart_minutes,
      "From a failure until training goes on (default: 15)");
  add("--repair-days", cost_.repair_days, "For which the node is out (default: 5)");
  add("--labour-hours,--labor-hours", cost_.labour_hours, "For each failure");
  add("--labour-hour-price,--labor-hour-price", cost_.labour_hour_price, "What one of those costs");
  add("--parts", cost_.parts, "Their price, for each failure");
  command->add_option("--hot-spares", cost_.hot_spares, "Idle nodes that stand in at once")
      ->check(CLI::Range(0, 100'000));
  add("--spare-gpu-hour-price", cost_.spare_gpu_hour_price, "Of those (default: the same)");
  add("--replacement-minutes", cost_.replacement_minutes,
      "That a job waits for a node when no spare is free");
  add_site_options(*command, cost_.site, false);
  command
      ->add_option("--month", cost_.month,
                   "Report on this month of the ledger (default, with a ledger: the present)")
      ->type_name("YYYY-MM");
  command->add_flag("--json", cost_.json, "Print JSON");
  command->footer(
      "Example: sdcwatch cost --gpus 1024 --gpu-hour-price 2 --failures-per-month 10\nExample: "
      "sdcwatch cost "
      "--ledger fleet.db --gpu-hour-price 2\nExit status: 0 printed, 2 cannot work it out.");
}

std::optional<int> OnCallCommands::run() {
  if (app_.got_subcommand("report")) return report_command(report_);
  if (app_.got_subcommand("runbook")) return runbook_command(runbook_);
  if (app_.got_subcommand("cost")) return cost_command(cost_);
  if (!app_.got_subcommand("incidents")) return std::nullopt;
  incidents_.command = app_.get_subcommand("incidents")->get_subcommands().at(0)->get_name();
  return incidents_command(incidents_);
}

}  // namespace sdcwatch::cli
