// Gathers the data of the fleet's report, which page/fleet.js shows.

#include "common/dates.hpp"
#include "common/failure_modes.hpp"
#include "report.hpp"
#include "site/fleet/inventory/inventory.hpp"
#include "site/fleet/settings.hpp"
#include "site/fleet/views/state_view.hpp"
#include "site/incidents/incident_view.hpp"

namespace sdcwatch::report {
namespace {

using cli::Json;
using fleet::Database;
using fleet::Time;

/// Adds the cards whose state has ever changed, with their histories. Those that are out come
/// first, and then the most recent.
void add_cards(Json& data, Database& ledger) {
  constexpr std::size_t kMaxCards = 300;
  constexpr std::ptrdiff_t kMaxEvents = 16;
  std::vector<fleet::Card> cards = load_changed_cards(ledger);
  std::ranges::stable_sort(cards, std::greater{}, [](const fleet::Card& card) {
    return std::pair(is_out(card.state) && card.state != fleet::State::kRetired, card.since);
  });
  if (cards.size() > kMaxCards) data["omitted"]["cards"] = cards.size() - kMaxCards;
  cards.resize(std::min(cards.size(), kMaxCards));
  data["cards"] = Json::array();
  for (const fleet::Card& card : cards) {
    std::multimap<std::string, std::string> events;
    Json json = as_json(card);
    json["states"] = Json::array({Json::array({card.first_seen, "healthy"})});
    for (const Json& finding : evidence_on(ledger, card.id))
      events.emplace(finding["first_at"], fleet::describe_evidence(finding));
    for (const fleet::JournalEntry& entry : entries_about(ledger, card.id)) {
      events.emplace(fleet::date_of(entry.at), as_text(entry));
      if (entry.kind == "card") json["states"].push_back({entry.at, entry.outcome});
    }
    json["events"] = Json::array();
    for (auto event = events.rbegin(); event != events.rend(); ++event)
      json["events"].push_back({event->first, event->second.substr(0, 400)});
    shorten(json, "events", kMaxEvents);
    data["cards"].push_back(std::move(json));
  }
}

/// Failures by the card's age, in half years. Each age also has the card-years spent at that age,
/// counted from when the ledger first saw each card.
Json faults_by_age(Database& ledger, const fleet::Inventory& inventory) {
  constexpr Time kHalfYear = 365 * fleet::kDay / 2;
  constexpr Time kOldest = 20;
  const auto birth_of = [&](const std::string& node,
                            const std::string& card) -> std::optional<Time> {
    const std::optional<cli::Date> date = cli::plain_date(inventory.of(node, card)["in_service"]);
    return date ? std::optional(cli::unix_ms_of(*date)) : std::nullopt;
  };
  std::map<Time, std::pair<std::int64_t, double>> ages;
  for (const fleet::Card& card :
       inventory.rows().empty() ? std::vector<fleet::Card>() : load_gpus(ledger)) {
    const std::optional<Time> birth = birth_of(card.node, card.id);
    const Time end = card.state == fleet::State::kRetired ? card.since : fleet::now();
    for (Time age = 0; birth && age <= kOldest; ++age) {
      const Time spent = std::min(end, age == kOldest ? end : *birth + (age + 1) * kHalfYear) -
                         std::max(card.first_seen, *birth + age * kHalfYear);
      if (spent > 0) ages[age].second += static_cast<double>(spent) / (2 * kHalfYear);
    }
  }
  for (const fleet::Incident& incident : load_incidents(ledger)) {
    if (!incident.is_failure() || incident.card == incident.node + '/') continue;
    if (const std::optional<Time> birth = birth_of(incident.node, incident.card))
      ++ages[std::clamp<Time>((incident.began_at - *birth) / kHalfYear, 0, kOldest)].first;
  }
  Json list = Json::array();
  for (const auto& [age, tally] : ages)
    list.push_back(
        {{"from_months", 6 * age}, {"faults", tally.first}, {"card_years", tally.second}});
  return list;
}

void add_history(Json& data, Database& ledger) {
  constexpr std::size_t kMaxPoints = 4000;
  auto counts = nodes_out_over_time(ledger);
  counts.erase(counts.begin(),
               counts.end() - static_cast<std::ptrdiff_t>(std::min(counts.size(), kMaxPoints)));
  data["nodes_out"] = counts;
  data["past_refusals"] = Json::array();
  for (const fleet::JournalEntry& entry : latest_refusals(ledger))
    data["past_refusals"].push_back(as_json(entry));
}

/// Adds the verdict, the headline and the next steps. `out` and `silent` count nodes.
void add_next_steps(Json& data, std::int64_t out, std::int64_t silent) {
  Json next = Json::array();
  Json runbooks = Json::array();
  const bool is_tripped = !data["breaker"].is_null();
  const auto is_urgent = [](const Json& notice) { return notice["is_urgent"] == true; };
  const bool is_held =
      is_tripped || std::any_of(data["refusals"].begin(), data["refusals"].end(), is_urgent);
  if (is_held)
    next.push_back(
        next_step("Find what the flagged nodes have in common.", "sdcwatch runbook storm-guard"));
  if (is_tripped)
    next.push_back(next_step("Once the cause has gone, let the policy act again.",
                             "sdcwatch fleet reset-breaker --reason TEXT"));
  if (!data["refusals"].empty() || !data["warnings"].empty() || is_tripped)
    runbooks.push_back("storm-guard");
  if (data["untold"] != 0)
    next.push_back(next_step("Tell the scheduler of the nodes that should be out.",
                             "sdcwatch fleet apply --act"));
  for (const Json& incident : data["incidents"]) {
    runbooks.push_back(incident["mode"]);
    if (incident["state"] == "open" && !incident["node_id"].is_null() && next.size() < 5)
      next.push_back(next_step("Look into " + fleet::headline_of(incident) + '.',
                               "sdcwatch incidents show " + cli::text_of(incident["id"])));
  }
  if (silent != 0)
    next.push_back(next_step(
        fmt::format("There is no recent evidence from {}. Run the jobs there under sdcwatch.",
                    fleet::count_of(silent, "node")),
        "sdcwatch runbook fleet-service"));
  const std::string nodes = fleet::count_of(std::ssize(data["nodes"]), "node");
  const bool is_open = std::any_of(data["incidents"].begin(), data["incidents"].end(),
                                   [](const Json& each) { return each["state"] == "open"; });
  data["verdict"] = is_held                                ? "refusing"
                    : out != 0 || is_open                  ? "degraded"
                    : silent != 0 || data["nodes"].empty() ? "unknown"
                                                           : "clean";
  data["headline"] =
      is_tripped ? "The breaker has tripped, so no node is taken out"
      : is_held  ? fmt::format("A guard is blocking an action, with {} of {} out", out, nodes)
      : out != 0 ? fmt::format("{} of {} should take no work", out, nodes)
                 : fmt::format("None of {} is out", nodes);
  if (next.empty()) next.push_back(next_step("Nothing."));
  data.update({{"next", std::move(next)}, {"runbooks", std::move(runbooks)}});
}

}  // namespace

Json fleet_data(const fleet::Settings& settings, const fleet::Inventory& inventory) {
  const std::unique_ptr<Database> ledger = fleet::open_ledger(settings.ledger, false);
  Json data = status_of_fleet(*ledger, settings).json;
  data.erase("gpus");
  std::int64_t out = 0;
  std::int64_t silent = 0;
  std::int64_t untold = 0;
  for (Json& node : data["nodes"]) {
    const bool is_out =
        cli::is_among(cli::text_of(node["state"]), {"derated", "quarantined", "in_repair"});
    const bool is_silent = node["is_silent"] == true && node["state"] == "healthy";
    out += is_out ? 1 : 0;
    silent += is_silent ? 1 : 0;
    untold += is_out && node["is_removed"] == false ? 1 : 0;
    node = Json::array({node["node_id"], is_silent ? Json("no_evidence") : node["state"],
                        is_out ? node["reason"] : Json()});
  }
  data.update({{"kind", "fleet"}, {"untold", untold}, {"now", fleet::now()}});
  ledger->transact(Database::Access::kRead, [&] {
    add_cards(data, *ledger);
    add_history(data, *ledger);
    data["ages"] = faults_by_age(*ledger, inventory);
    Json incidents = fleet::search_incidents(*ledger, inventory, {});
    auto& list = incidents.get_ref<Json::array_t&>();
    std::stable_partition(list.begin(), list.end(),
                          [](const Json& each) { return each["state"] == "open"; });
    data["incidents"] = std::move(incidents);
  });
  for (const char* list : {"incidents", "refusals", "warnings"}) shorten(data, list, 300);
  add_next_steps(data, out, silent);
  return data;
}

}  // namespace sdcwatch::report
