#pragma once

// Prometheus' text format. docs/fleet.md lists the metrics.

#include "common/text.hpp"
#include "site/fleet/clock.hpp"
#include "site/fleet/ledger/incidents.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

class Metrics {
 public:
  using Labels = std::vector<std::pair<std::string_view, std::string_view>>;

  void gauge(std::string_view name, std::string_view help) {
    name_ = fmt::format("sdcwatch_fleet_{}", name);
    page_ += fmt::format("# HELP {0} {1}\n# TYPE {0} gauge\n", name_, help);
  }

  void gauge(std::string_view name, std::string_view help, std::int64_t value) {
    gauge(name, help);
    sample({}, value);
  }

  void sample(const Labels& labels, std::int64_t value) {
    page_ += name_;
    char separator = '{';
    for (const auto& [label, text] : labels) {
      page_ += fmt::format("{}{}={}", std::exchange(separator, ','), label, cli::in_quotes(text));
    }
    page_ += fmt::format("{} {}\n", labels.empty() ? "" : "}", value);
  }

  /// Call it within a transaction.
  void add_ledger(Database& ledger, const Settings& settings, const Plan& plan) {
    add_states(ledger, "nodes", "nodes", "Nodes, by state.");
    add_states(ledger, "gpus", "cards WHERE id NOT LIKE '%/'", "GPUs, by state.");
    gauge("node_out", "1 for each node that should take no new work.");
    for (const Node& node : load_nodes(ledger, "state IN ('derated', 'quarantined', 'in_repair')"))
      sample({{"node", node.id},
              {"state", name_of(node.state)},
              {"runbook", mode_of_node(ledger, node.id)}},
             1);
    const Time stale = now() - days(settings.rules.stale_days);
    gauge("silent_nodes", "Nodes without recent evidence, of whose health nothing is known.",
          ledger.number("SELECT COUNT(*) FROM nodes WHERE id NOT IN (SELECT node FROM cards WHERE "
                        "last_seen > ? AND exposure > 0)",
                        {stale}));
    gauge("breaker_tripped", "1 while the breaker waits for a person.",
          load_breaker(ledger).tripped_at != 0 ? 1 : 0);
    add_notices("refusals", "What the policy declines to act on, by guard.", plan.refusals);
    add_notices("warnings", "What a person should look at, by cause.", plan.warnings);
    gauge("queued_tasks", "Replays, diagnostics and remedies that wait.",
          ledger.number("SELECT COUNT(*) FROM tasks WHERE due_at > 0"));
    gauge(
        "unsent_alerts", "Alerts that the webhook has yet to take.",
        settings.webhook.empty()
            ? 0
            : ledger.number("SELECT COUNT(*) FROM journal WHERE alert_at > 0 AND at > ?", {stale}));
  }

  [[nodiscard]] const std::string& page() const noexcept { return page_; }

 private:
  void add_states(Database& ledger, std::string_view name, const std::string& table,
                  std::string_view help) {
    std::map<std::string, std::int64_t, std::less<>> counts;
    ledger.run("SELECT state, COUNT(*) FROM " + table + " GROUP BY state", {}, [&](Row& row) {
      std::int64_t& count = counts[row.text()];
      count = row.number();
    });
    gauge(name, help);
    for (const std::string_view state : kStateNames)
      sample({{"state", state}}, counts[std::string(state)]);
  }

  void add_notices(std::string_view name, std::string_view help,
                   const std::vector<Notice>& notices) {
    std::map<std::pair<std::string_view, bool>, std::int64_t> counts;
    for (const Notice& notice : notices) ++counts[{notice.guard, notice.is_urgent}];
    gauge(name, help);
    for (const auto& [key, count] : counts)
      sample({{"guard", key.first}, {"urgent", key.second ? "true" : "false"}}, count);
  }

  std::string name_;
  std::string page_;
};

}  // namespace sdcwatch::fleet
