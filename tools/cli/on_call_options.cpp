// The options of report, runbook, incidents and cost.

#include "common/failure_modes.hpp"
#include "common/text_file.hpp"
#include "options.hpp"
#include "report/report.hpp"
#include "runbooks/runbooks.hpp"

namespace sdcwatch::cli {
namespace {

void add_report(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command = add_command(app, "report", "Write one HTML page on a job, or on the fleet",
                                  "sdcwatch report evidence -o report.html\n"
                                  "Example: sdcwatch report --ledger fleet.db -o fleet.html",
                                  "0 written, 2 not written");
  ReportArguments& arguments = dispatcher.bind(command, report_command);
  CLI::Option* folder = command->add_option(
      "DIR", arguments.folder, "A job's evidence folder (default: report on the fleet)");
  command->add_option("-o,--out", arguments.out, "The file to write")
      ->type_name("FILE")
      ->capture_default_str();
  command->add_option("--job", arguments.job, "The job, if DIR holds several")->needs(folder);
  command->add_option("--rank", arguments.ranks, "A rank to chart beside the suspects")
      ->check(CLI::Range(0, 1 << 20))
      ->allow_extra_args(false)
      ->needs(folder);
  add_site_options(*command, arguments.site);
  for (const char* name : {"--ledger", "--config", "--inventory", "--dates"})
    folder->excludes(name);
  command->add_flag("--json", arguments.json, "Print JSON");
}

void add_runbook(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command = add_command(app, "runbook", "Print what to do about a kind of finding",
                                  "sdcwatch runbook silent-corruption",
                                  "0 printed, 1 --check found a problem, 2 cannot read");
  RunbookArguments& arguments = dispatcher.bind(command, runbook_command);
  CLI::Option* name = command->add_option(
      "NAME", arguments.name, "The runbook that a finding names (default: list them all)");
  command
      ->add_option("--folder", arguments.folder,
                   "A site's own runbooks (default: SDCWATCH_RUNBOOKS)")
      ->type_name("DIR");
  CLI::Option* check =
      command
          ->add_flag("--check", arguments.check,
                     "List runbooks that are overdue for review, flawed or missing")
          ->excludes(name);
  command->add_flag("--site-only", arguments.site_only, "Do not count the built-in runbooks")
      ->needs(check);
  command->add_option("--days", arguments.days, "Days after which a review is overdue")
      ->check(CLI::Range(1, 36500))
      ->needs(check)
      ->capture_default_str();
  command->add_option("--today", arguments.today, "Check as of another day")
      ->type_name("DATE")
      ->needs(check);
  command->add_flag("--json", arguments.json, "Print JSON");
}

void add_incidents(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* group = app.add_subcommand(
      "incidents", "Search the fleet's incidents, and write tickets and reviews");
  IncidentArguments& arguments = dispatcher.bind(group, incidents_command);
  require_command(group, arguments.command, "sdcwatch incidents list --open --ledger fleet.db");
  const auto add = [&](const std::string& name, const char* purpose, const char* example) {
    CLI::App* command =
        add_command(*group, name, purpose, fmt::format("sdcwatch incidents {} {}", name, example),
                    "0 done, 2 refused or cannot read");
    if (name != "list")
      command->add_option("ID", arguments.id, "The incident's number")
          ->transform([](const std::string& text) {
            // Leading zeros would make it octal.
            return text.substr(std::min(text.size() - 1, text.find_first_not_of("#0")));
          })
          ->required();
    add_site_options(*command, arguments.site);
    CLI::Option* json = command->add_flag("--json", arguments.json, "Print JSON");
    if (name == "list" || name == "ticket")
      command->add_flag("--csv", arguments.csv, "Print CSV")->excludes(json);

    return command;
  };
  CLI::App* list = add("list", "Print the incidents that match, the newest first",
                       "'Xid 48' --generation hopper --ledger fleet.db");
  list->add_option_function<std::vector<std::string>>(
      "WORDS",
      [&arguments](const auto& words) {
        for (const std::string& word : words) arguments.text += word + ' ';
      },
      "Words that must all be in an incident's fields or notes");
  list->add_option("--generation", arguments.generation,
                   "The GPU's generation or model, such as hopper or h100");
  list->add_option("--software", arguments.software, "A part of the software's version");
  list->add_option("--mode", arguments.mode,
                   "A failure mode, as sdcwatch runbook lists them, or a part of one")
      ->check([](const std::string& part) {
        const auto has_it = [&](std::string_view mode) {
          return mode.find(lower_case(part)) != std::string::npos;
        };
        return std::ranges::any_of(kFailureModes, has_it)
                   ? ""
                   : "no failure mode is named so; sdcwatch runbook lists them";
      });
  list->add_option("--node", arguments.node, "A node, or a GPU's UUID");
  list->add_flag("--open", arguments.only_open, "List only open incidents");
  add("show", "Print an incident, with its timeline", "7 --ledger fleet.db");
  add("ticket", "Write an incident's repair ticket", "7 --ledger fleet.db --inventory servers.csv");
  add("review", "Write a post-incident review, in Markdown", "7 --ledger fleet.db > review.md");
  add("note", "Add a note to an incident's timeline", "7 'the fan was unplugged' --ledger fleet.db")
      ->add_option("TEXT", arguments.text, "The note")
      ->check(not_blank)
      ->required();
  add("close", "Close an incident, and leave the GPU's state as it is",
      "7 --reason 'a duplicate' --ledger fleet.db")
      ->add_option("--reason", arguments.text, "The reason, for the timeline")
      ->check(not_blank)
      ->required();
}

void add_cost(CLI::App& app, Dispatcher& dispatcher) {
  CLI::App* command =
      add_command(app, "cost", "Work out what failures cost, and what would save the most",
                  "sdcwatch cost --gpus 1024 --gpu-hour-price 2 --failures-per-month 10\n"
                  "Example: sdcwatch cost --ledger fleet.db --gpu-hour-price 2",
                  "0 printed, 2 cannot work it out");
  CostArguments& arguments = dispatcher.bind(command, cost_command);
  const auto add = [&](const char* name, auto& value, const char* help, double least = 0) {
    return command->add_option(name, value, help)->check(within(least, 1e9))->type_name("NUMBER");
  };
  add("--gpus", arguments.gpus, "GPUs in the fleet", 1);
  add("--job-gpus", arguments.job_gpus, "GPUs in a job that a failure stops (default: all)", 1);
  add("--gpus-per-node", arguments.gpus_per_node, "GPUs in a node (default: 8)", 1);
  add("--gpu-hour-price", arguments.gpu_hour_price, "The price of a GPU-hour, in any currency");
  CLI::Option* monthly = add("--failures-per-month", arguments.failures_per_month,
                             "Failures a month in the whole fleet");
  command
      ->add_option("--annual-failure-rate", arguments.annual_failure_rate,
                   "Instead: one GPU's failures a year, as 0.01 or 1%")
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
  add("--job-days", arguments.job_days, "A job's length, for the chance that it meets a failure")
      ->capture_default_str();
  add("--checkpoint-minutes", arguments.checkpoint_minutes,
      "Minutes between checkpoints (default: 60)", 0.01);
  add("--checkpoint-seconds", arguments.checkpoint_seconds,
      "Seconds for which a save stops the job");
  add("--restart-minutes", arguments.restart_minutes,
      "Minutes from a failure until training goes on (default: 15)");
  add("--repair-days", arguments.repair_days, "Days for which a failed node is out (default: 5)");
  add("--labour-hours,--labor-hours", arguments.labour_hours, "Hours of work for each failure");
  add("--labour-hour-price,--labor-hour-price", arguments.labour_hour_price,
      "The price of an hour of work");
  add("--parts", arguments.parts, "The price of the parts for each failure");
  command
      ->add_option("--hot-spares", arguments.hot_spares,
                   "Idle nodes that can replace a failed one at once")
      ->check(CLI::Range(0, 100'000));
  add("--spare-gpu-hour-price", arguments.spare_gpu_hour_price,
      "The price of a spare's GPU-hour (default: --gpu-hour-price)");
  add("--replacement-minutes", arguments.replacement_minutes,
      "Minutes that a job waits for a node when no spare is free");
  add_site_options(*command, arguments.site, false);
  command
      ->add_option("--month", arguments.month,
                   "Report on this month of the ledger (default: the current month)")
      ->type_name("YYYY-MM");
  command->add_flag("--json", arguments.json, "Print JSON");
}

}  // namespace

void add_on_call_commands(CLI::App& app, Dispatcher& dispatcher) {
  add_report(app, dispatcher);
  add_runbook(app, dispatcher);
  add_incidents(app, dispatcher);
  add_cost(app, dispatcher);
}

}  // namespace sdcwatch::cli
