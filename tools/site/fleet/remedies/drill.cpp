// Sets up a drill, runs the policy and the remedy in a loop, and prints the steps from the journal.

#include "drill.hpp"

#include <thread>

#include "common/process.hpp"
#include "common/terminal.hpp"
#include "remedies.hpp"
#include "site/fleet/ledger/incidents.hpp"

namespace sdcwatch::fleet {
namespace {

/// Points the settings at a temporary ledger, a shell script for a scheduler, and commands that do
/// nothing. The files are removed on destruction.
class SimulatedSite {
 public:
  explicit SimulatedSite(Settings& settings)
      : folder_(std::filesystem::temp_directory_path() / "sdcwatch-drill-XXXXXX") {
    if (mkdtemp(folder_.data()) == nullptr) throw Error(fmt::format("cannot make {}", folder_));
    settings.ledger = folder_ + "/ledger.db";
    settings.scheduler = "hook";
    settings.hook = {
        "sh", "-c",
        R"sh(case $1 in set) echo "$3" >"$0" ;; get) cat "$0" || echo healthy ;; *) echo yes ;; esac)sh",
        folder_ + "/state"};
    settings.reset = settings.reboot = settings.requeue = settings.acceptance = {"true"};
    settings.cool_minutes = settings.reboot_minutes = 0;
    settings.act = true;
  }
  SimulatedSite(const SimulatedSite&) = delete;
  SimulatedSite& operator=(const SimulatedSite&) = delete;
  ~SimulatedSite() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

 private:
  std::string folder_;
};

bool& switch_of(Rules& rules, const std::string& remedy) {
  return remedy == "ecc"       ? rules.remedies_ecc
         : remedy == "timeout" ? rules.remedies_timeout
                               : rules.remedies_throttling;
}

/// Stores the finding that triggers the remedy, as a job's report whose id marks it as a drill.
void store_drill_finding(Database& ledger, const std::string& remedy, const std::string& node,
                         const std::string& card, Time at) {
  const std::string id = fmt::format("{}{} {}", kDrillAttempt, at, node);
  const bool is_hang = remedy == "timeout";
  store_report(ledger,
               AttemptReport{.job = "drill",
                             .family = "drill",
                             .runs = {{id, card, node, {}, 0, at, at}},
                             .findings = {{.id = id,
                                           .card = card,
                                           .strength = remedy == "ecc" ? Strength::kWarning
                                                                       : Strength::kSuspicion,
                                           .first_at = at,
                                           .last_at = at,
                                           .grade = "suspicion",
                                           .component = "gpu",
                                           .check = is_hang ? "progress" : remedy,
                                           .detail = "this is a drill",
                                           .kind = is_hang ? "hang" : "health"}}});
}

/// The node's first GPU. Throws `LedgerError` if anything counts against the node.
std::string card_to_drill(Database& ledger, const std::string& node) {
  const Target target = find_target(ledger, node);
  const auto is_sound = [](const Card& card) {
    return card.state <= State::kOnProbation || card.state == State::kRetired;
  };
  if (!target.is_node || target.node.state > State::kOnProbation ||
      !std::ranges::all_of(target.cards, is_sound))
    throw LedgerError(fmt::format("a drill needs a healthy node, and {} is not one", node));
  for (const Card& card : target.cards) {
    if (card.state != State::kRetired && !card.id.ends_with('/')) return card.id;
  }
  return node + '/';
}

/// Throws if a guard would hold the drill back, since its finding would then stay in the ledger.
void require_room(Database& ledger, const Rules& rules, const std::string& node) {
  FleetState fleet = load_fleet_state(ledger, rules, now());
  fleet.removed.erase(node);
  const auto out = std::ranges::count_if(
      fleet.nodes, [](const auto& each) { return is_out(each.second.state); });
  const char* guard = fleet.breaker.tripped_at != 0             ? "breaker"
                      : out >= rules.most_out(fleet.node_count) ? "max_out"
                      : std::ssize(fleet.removed) >= rules.most_per_hour(fleet.node_count)
                          ? "max_per_hour"
                          : nullptr;
  if (guard != nullptr)
    throw LedgerError(fmt::format("the guard {} leaves no room for a drill now", guard));
}

/// Runs passes until the remedy has ended, and returns whether the node is back at work. A service
/// on the same ledger may do some of the steps.
bool run_until_released(Database& ledger, const Settings& settings, const std::string& node,
                        std::int64_t last_entry, Time deadline) {
  const cli::Progress progress("the drill is under way");
  while (!cli::is_interrupted && now() < deadline) {
    const Plan plan = apply_policy(ledger, settings.rules, now());
    dispatch(ledger, settings);
    const bool has_moved = !run_remedies(ledger, settings).empty();
    std::string ending;
    for (const JournalEntry& entry : entries_after(ledger, last_entry)) {
      if (ending.empty() && entry.node == node && entry.kind == "remedy" &&
          cli::is_among(entry.outcome, {"released", "escalated", "dropped"}))
        ending = entry.outcome;
    }
    const Node current = load_node(ledger, node);
    if (!ending.empty() && ending != "released") return false;
    if (!ending.empty() && !is_out(current.state) && current.removed_at == 0) return true;
    if (ending.empty() && !is_out(current.state)) return false;  // A guard has refused.
    if (!has_moved) std::this_thread::sleep_for(std::chrono::seconds(1));
  }
  return false;
}

void add_steps(View& view, Database& ledger, const std::string& node, std::int64_t after,
               Time began) {
  view.json["steps"] = cli::Json::array();
  view.text += "   after     took\n";
  Time last = began;
  for (const JournalEntry& entry : entries_after(ledger, after)) {
    if (!entry.node.empty() && entry.node != node) continue;
    const double took = static_cast<double>(std::max<Time>(0, entry.at - last)) / 1000;
    last = std::max(last, entry.at);
    const double so_far = static_cast<double>(last - began) / 1000;
    view.json["steps"]
        .emplace_back(as_json(entry))
        .update({{"seconds", took}, {"seconds_so_far", so_far}});
    view.text += fmt::format("{:6.2f} s {:6.2f} s  {}\n", so_far, took, as_text(entry));
  }
}

}  // namespace

View drill(Settings settings, const std::string& remedy, const std::string& node,
           double timeout_seconds) {
  const bool is_real = !node.empty();
  const bool is_on = std::exchange(switch_of(settings.rules, remedy), true);
  if (is_real && !is_on)
    throw ConfigError(fmt::format("a drill on a node needs remedies.{} turned on", remedy));
  std::optional<SimulatedSite> simulated;
  if (!is_real) simulated.emplace(settings);
  const std::unique_ptr<Database> ledger = open_ledger(settings.ledger, !is_real);
  const std::string name = is_real ? node : "drill-1";
  const std::string card = is_real ? card_to_drill(*ledger, node) : "GPU-drill";
  if (is_real) require_room(*ledger, settings.rules, node);
  const std::int64_t last_entry = last_entry_id(*ledger);
  const Time began = now();
  store_drill_finding(*ledger, remedy, name, card, began);
  const bool has_passed =
      run_until_released(*ledger, settings, name, last_entry, began + seconds(timeout_seconds));
  const double total = static_cast<double>(now() - began) / 1000;

  View view;
  view.json.update({{"remedy", remedy},
                    {"node_id", name},
                    {"is_simulated", !is_real},
                    {"is_turned_on", is_on},
                    {"passed", has_passed},
                    {"seconds", total}});
  view.text = fmt::format("verdict: {} (the {} drill, in {:.2f} s)\n",
                          has_passed ? "passed" : "failed", remedy, total);
  add_steps(view, *ledger, name, last_entry, began);
  if (!is_real)
    view.text +=
        "the scheduler and the commands were stand-ins; to time yours, give --node and --act\n";
  if (!is_on) view.text += fmt::format("warning: remedies.{} is off in the settings\n", remedy);
  if (is_real && !has_passed)
    view.text += cli::for_terminal(
                     "the drill's finding still counts; to end it: sdcwatch fleet release "
                     "--act --override drill -- " +
                     cli::for_shell(node)) +
                 '\n';
  return view;
}

}  // namespace sdcwatch::fleet
