// `sdcwatch fleet status`: the nodes that need attention, and what the guards hold back.

#include <fmt/ranges.h>

#include "site/fleet/ledger/tasks.hpp"
#include "site/fleet/policy/policy.hpp"
#include "state_view.hpp"
#include "views.hpp"

namespace sdcwatch::fleet {
namespace {

void add_nodes(View& view, Database& ledger, const Settings& settings) {
  constexpr std::size_t kMostWatchedShown = 20;
  auto usage = load_usage_by_node(ledger);
  std::vector<Node> nodes = load_nodes(ledger);
  const Time stale = now() - days(settings.rules.stale_days);
  std::map<State, std::int64_t> counts;
  std::int64_t silent = 0;
  cli::Json list = cli::Json::array();
  for (const Node& node : nodes) {
    const NodeUsage& used = usage[node.id];
    const bool is_silent = used.exposure == 0 || used.last_seen <= stale;
    ++counts[node.state];
    silent += is_silent ? 1 : 0;
    cli::Json& entry = list.emplace_back(as_json(node));
    entry["gpu_count"] = used.cards;
    entry["exposure_hours"] = in_hours(used.exposure);
    entry["last_seen"] = cli::or_null(date_of(used.last_seen));
    entry["is_silent"] = is_silent;
  }
  view.json["nodes"] = std::move(list);

  Words parts;
  for (const auto& [state, count] : counts)
    parts.push_back(fmt::format("{} {}", count, name_of(state)));
  view.text += fmt::format("{}{}{}\n", count_of(std::ssize(nodes), "node"),
                           parts.empty() ? "" : ": ", fmt::join(parts, ", "));
  if (silent != 0)
    view.text += fmt::format("gap: {} gave no evidence in the last {:g} days\n",
                             count_of(silent, "node"), settings.rules.stale_days);
  std::erase_if(nodes, [](const Node& node) {
    return node.state == State::kHealthy && node.removed_at == 0;
  });
  std::ranges::stable_sort(nodes, std::greater{}, &Node::state);
  std::size_t watched = 0;
  for (const Node& node : nodes) {
    if (is_out(node.state) || node.removed_at != 0 || ++watched <= kMostWatchedShown)
      view.text += as_text(node) + '\n';
  }
  if (watched > kMostWatchedShown)
    view.text += fmt::format("and {} more, which --json lists\n", watched - kMostWatchedShown);
}

}  // namespace

View status_of_fleet(Database& ledger, const Settings& settings) {
  View view;
  FleetState fleet_state;
  ledger.transact(Database::Access::kRead, [&] {
    add_nodes(view, ledger, settings);
    fleet_state = load_fleet_state(ledger, settings.rules, now());
    cli::Json cards = cli::Json::array();
    for (const auto& [id, card] : fleet_state.cards) {
      if (card.state != State::kHealthy) cards.push_back(as_json(card));
    }
    view.json["gpus"] = std::move(cards);
    const std::int64_t tasks = count_queued_tasks(ledger, "replay");
    view.json["queued_replays"] = tasks;
    if (tasks != 0) view.text += fmt::format("queued: {}\n", count_of(tasks, "replay"));
  });
  const Breaker breaker = fleet_state.breaker;
  view.json["breaker"] =
      breaker.tripped_at == 0
          ? cli::Json()
          : cli::Json{{"tripped_at", date_of(breaker.tripped_at)}, {"reason", breaker.reason}};
  if (breaker.tripped_at != 0) {
    view.text += fmt::format(
        "the breaker tripped at {}: {}\n  no node is taken out until: sdcwatch fleet reset-breaker "
        "--reason TEXT\n",
        date_of(breaker.tripped_at), cli::for_terminal(breaker.reason));
  }
  view.add_notices(decide(std::move(fleet_state), settings.rules, now()));
  return view;
}

}  // namespace sdcwatch::fleet
