// The subcommands of `sdcwatch fleet`.

#include "common/terminal.hpp"
#include "site.hpp"
#include "site/fleet/diagnostics/acceptance.hpp"
#include "site/fleet/diagnostics/tasks.hpp"
#include "site/fleet/dispatch/scheduler.hpp"
#include "site/fleet/ingest/ingest.hpp"
#include "site/fleet/policy/policy.hpp"
#include "site/fleet/remedies/drill.hpp"
#include "site/fleet/remedies/remedies.hpp"
#include "site/fleet/service/alerts.hpp"
#include "site/fleet/service/service.hpp"
#include "site/fleet/views/views.hpp"

namespace sdcwatch::cli {
namespace {

/// Runs one subcommand that opens the ledger once, collects its answer in a `View`, and prints it.
class FleetCommand {
 public:
  FleetCommand(const FleetArguments& arguments, const fleet::Settings& settings)
      : arguments_(arguments),
        settings_(settings),
        ledger_(fleet::open_ledger(settings.ledger, arguments.command == "ingest")) {}

  int run() {
    const std::map<std::string, void (*)(fleet::Database&, const fleet::Request&)> requests{
        {"release", fleet::release},
        {"repair", fleet::begin_repair},
        {"retire", fleet::retire},
        {"reset-breaker", fleet::reset_breaker}};
    const std::string& command = arguments_.command;
    if (command == "ingest") ingest();
    if (command == "status") view_ = status_of_fleet(*ledger_, settings_);
    if (command == "explain") view_ = explain(*ledger_, settings_, arguments_.name);
    if (command == "plan") plan();
    if (command == "apply") apply();
    if (command == "test") test();
    if (requests.contains(command)) run_request(requests.at(command));
    print_answer(arguments_.json, view_.json,
                 view_.text.empty() ? "nothing changes\n" : view_.text);
    return status_;
  }

 private:
  [[nodiscard]] fleet::Request request() const {
    return {arguments_.name, as_utf8(arguments_.reason), actor(), fleet::now(),
            !settings_.acceptance.empty()};
  }

  void fail(const std::string& why, int status) {
    fmt::print(stderr, "sdcwatch: {}\n", for_terminal(without_secrets(why)));
    status_ = std::max(status_, status);
  }

  /// Ingests each folder, and then applies the policy. An unreadable folder is reported, and the
  /// others are still ingested.
  void ingest() {
    const fleet::Words folders = arguments_.folders.empty()
                                     ? fleet::matching_folders(settings_.evidence)
                                     : arguments_.folders;
    if (folders.empty())
      throw ConfigError("name an evidence folder; none matches the setting evidence");
    // An operator vouches for the folders that they name, but not for all that jobs write to.
    fleet::Trust trust = arguments_.folders.empty() ? fleet::Trust(settings_) : fleet::Trust();
    fleet::Ingested total;
    for (const std::string& folder : folders) {
      try {
        const Progress progress("judging " + folder);
        fleet::ingest(*ledger_, trust, folder, {}, total);
      } catch (const EvidenceError& error) {
        total.problems.emplace_back(error.what());
      }
    }
    for (const std::string& problem : total.problems) fail(problem, kCannotJudge);
    view_.json.update({{"attempts", total.attempts},
                       {"known", total.known},
                       {"findings", total.findings},
                       {"gaps", total.gaps},
                       {"health_reports", total.health_reports},
                       {"problems", total.problems}});
    view_.text = fmt::format("ingested {}, with {} and {}; {} already in the ledger\n",
                             fleet::count_of(total.attempts - total.known, "job attempt"),
                             fleet::count_of(total.findings, "finding"),
                             fleet::count_of(total.gaps, "gap"), total.known);
    if (total.health_reports != 0)
      view_.text += fmt::format("and {}\n", fleet::count_of(total.health_reports, "health report"));
    view_.add(apply_policy(*ledger_, settings_.rules, fleet::now()));
  }

  void plan() {
    const fleet::Plan plan = preview_policy(*ledger_, settings_.rules, fleet::now());
    view_.add(plan);
    tell_scheduler(kCannotJudge, &plan);
    view_.add(actions_);
  }

  void apply() {
    install_signal_handlers();
    fleet::Plan plan = apply_policy(*ledger_, settings_.rules, fleet::now());
    tell_scheduler(kCannotJudge);
    std::vector<fleet::JournalEntry> tests;
    std::vector<fleet::JournalEntry> remedies;
    if (settings_.act) {
      const Progress progress("running the queued tests and remedies");
      tests = run_tasks(*ledger_, settings_);
      remedies = run_remedies(*ledger_, settings_);
    }
    if (!tests.empty() || !remedies.empty()) {  // What they have found counts at once.
      const std::vector<fleet::Decision> earlier =
          std::exchange(plan, apply_policy(*ledger_, settings_.rules, fleet::now())).decisions;
      plan.decisions.insert(plan.decisions.begin(), earlier.begin(), earlier.end());
      tell_scheduler(kCannotJudge);
    }
    view_.add("tests", tests);
    view_.add("remedies", remedies);
    if (std::ranges::count(remedies, "escalated", &fleet::JournalEntry::outcome) != 0)
      status_ = std::max(status_, kFindings);
    view_.add(plan);
    view_.add(actions_);
    const auto is_unfinished = [](const fleet::Action& action) {
      return action.outcome == "failed" || action.outcome == "waiting";
    };
    if (std::ranges::any_of(actions_, is_unfinished)) status_ = std::max(status_, kFindings);
    if (const std::string failure = send_alerts(*ledger_, settings_); !failure.empty())
      fail(failure, kFindings);
  }

  void test() {
    install_signal_handlers();
    const Progress progress("testing " + arguments_.name);
    const std::vector<fleet::JournalEntry> entries =
        test_for_release(*ledger_, settings_, request(), arguments_.captures);
    view_.add("tests", entries);
    if (std::ranges::count(entries, "failed", &fleet::JournalEntry::outcome) == 0) return;
    status_ = kFindings;
    view_.add(apply_policy(*ledger_, settings_.rules, fleet::now()));
  }

  /// Carries out a person's request, such as a release. The request succeeds even if the scheduler
  /// is unreachable, since a later pass will tell the scheduler.
  void run_request(void (*carry_out)(fleet::Database&, const fleet::Request&)) {
    const std::int64_t last = last_entry_id(*ledger_);
    carry_out(*ledger_, request());
    apply_policy(*ledger_, settings_.rules, fleet::now());
    view_.add("history", entries_after(*ledger_, last));
    tell_scheduler(kClean);
    view_.add(actions_);
  }

  /// Dispatches the nodes' states. Given a `plan` that has not been stored, it only previews the
  /// actions.
  void tell_scheduler(int status_if_away, const fleet::Plan* plan = nullptr) {
    std::erase_if(actions_, [](const fleet::Action& action) { return action.outcome != "done"; });
    try {
      std::ranges::move(
          plan != nullptr ? preview(*ledger_, settings_, *plan) : dispatch(*ledger_, settings_),
          std::back_inserter(actions_));
    } catch (const fleet::SchedulerError& error) {
      fail(error.what(), status_if_away);
    }
  }

  const FleetArguments& arguments_;
  const fleet::Settings& settings_;
  std::unique_ptr<fleet::Database> ledger_;
  fleet::View view_;
  std::vector<fleet::Action> actions_;
  int status_ = kClean;
};

}  // namespace

int fleet_command(const FleetArguments& arguments) {
  if (arguments.command == "inventory") return inventory_command(arguments);
  const bool is_drill = arguments.command == "drill";
  fleet::Settings settings = settings_of(arguments.site, !is_drill || !arguments.name.empty());
  settings.act = arguments.act.value_or(settings.act);
  load_inventory(settings);
  if (settings.act && settings.scheduler == "none" && arguments.act.has_value())
    fmt::print(stderr, "sdcwatch: warning: dispatch.scheduler is none, so --act drains no node\n");
  if (is_drill) {
    install_signal_handlers();
    const fleet::View view =
        drill(settings, arguments.remedy, arguments.name, arguments.timeout_seconds);
    print_answer(arguments.json, view.json, view.text);
    return view.json["passed"] == true ? kClean : kFindings;
  }
  if (arguments.command != "serve") return FleetCommand(arguments, settings).run();
  if (settings.evidence.empty())
    throw ConfigError("serve needs the setting evidence: the folders to follow");
  fleet::serve(settings, arguments.json);
  return kClean;
}

}  // namespace sdcwatch::cli
