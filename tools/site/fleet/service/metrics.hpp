#pragma once

// The service's metrics, in Prometheus' text format. docs/fleet.md lists them.

#include "common/metrics_page.hpp"
#include "site/fleet/clock.hpp"
#include "site/fleet/ledger/incidents.hpp"
#include "site/fleet/ledger/tasks.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

class Metrics : public cli::MetricsPage {
 public:
  Metrics() : MetricsPage("sdcwatch_fleet_") {}

  /// Adds the gauges that describe the fleet. Call it within a transaction.
  void add_ledger(Database& ledger, const Settings& settings, const Plan& plan) {
    add_states("nodes", "Nodes, by state.", count_by_state(ledger, /*of_gpus=*/false));
    add_states("gpus", "GPUs, by state.", count_by_state(ledger, /*of_gpus=*/true));
    gauge("node_out", "1 for each node that should take no new work.");
    for (const Node& node : load_affected_nodes(ledger)) {
      if (!is_out(node.state)) continue;
      const std::string runbook = mode_of_node(ledger, node.id);
      sample({{"node", node.id}, {"state", name_of(node.state)}, {"runbook", runbook}}, 1);
    }
    const Time stale = now() - days(settings.rules.stale_days);
    gauge("silent_nodes", "Nodes without recent evidence, of whose health nothing is known.",
          count_silent_nodes(ledger, stale));
    gauge("breaker_tripped", "1 while the breaker waits for a person.",
          load_breaker(ledger).tripped_at != 0 ? 1 : 0);
    add_notices("refusals", "What the policy declines to act on, by guard.", plan.refusals);
    add_notices("warnings", "What a person should look at, by cause.", plan.warnings);
    gauge("queued_tasks", "Replays, diagnostics and remedies that wait.",
          count_queued_tasks(ledger));
    gauge("unsent_alerts", "Alerts that the webhook has not yet accepted.",
          settings.webhook.empty() ? 0 : count_unsent_alerts(ledger, stale));
  }

 private:
  void add_states(std::string_view name, std::string_view help,
                  std::map<State, std::int64_t> counts) {
    gauge(name, help);
    for (const std::string_view state : kStateNames)
      sample({{"state", state}}, counts[state_named(std::string(state))]);
  }

  void add_notices(std::string_view name, std::string_view help,
                   const std::vector<Notice>& notices) {
    std::map<std::pair<std::string_view, bool>, std::int64_t> counts;
    for (const Notice& notice : notices) ++counts[{notice.guard, notice.is_urgent}];
    gauge(name, help);
    for (const auto& [key, count] : counts)
      sample({{"guard", key.first}, {"urgent", key.second ? "true" : "false"}}, count);
  }
};

}  // namespace sdcwatch::fleet
