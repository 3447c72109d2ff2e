// Adds up one month of incidents and node states.

#include "month.hpp"

#include "common/dates.hpp"
#include "site/fleet/ledger/incidents.hpp"

namespace sdcwatch::cost {
namespace {

using fleet::Time;

double as_hours(Time span) { return static_cast<double>(span) / fleet::kHour; }

void add_incidents(Month& month, fleet::Database& ledger, Time from, Time to) {
  for (const fleet::Incident& incident : incidents_between(ledger, from, to)) {
    if (!incident.is_failure()) continue;
    ++month.failures;
    ++month.by_mode[incident.mode];
    month.warned += incident.gave_warning ? 1 : 0;
    month.remediated += incident.outcome == "remediated" ? 1 : 0;
    month.hours_to_detect.push_back(as_hours(incident.opened_at - incident.began_at));
    if (incident.removed_at != 0 && incident.closed_at != 0)
      month.hours_to_repair.push_back(as_hours(incident.closed_at - incident.removed_at));
  }
}

}  // namespace

Month month_of(fleet::Database& ledger, const std::string& name, Time now) {
  Month month{name.empty() ? cli::iso_date(cli::today()).substr(0, 7) : name};
  const std::optional<cli::Date> first = cli::plain_date(month.name + "-01");
  if (!first || cli::iso_date(*first) != month.name + "-01")
    throw ConfigError(fmt::format("--month takes a month like 2026-01, but got '{}'", name));
  const Time from = cli::unix_ms_of(*first);
  const Time to = std::min(
      now + 1, cli::unix_ms_of(std::chrono::year_month_day(*first) + std::chrono::months(1)));
  ledger.transact(fleet::Database::Access::kRead, [&] {
    const fleet::FleetSize size = fleet_size_at(ledger, to);
    month.nodes = size.nodes;
    month.gpus = std::max(size.nodes, size.gpus);
    if (month.nodes == 0 || to <= from)
      throw fleet::LedgerError(fmt::format("the ledger has no evidence from {}", month.name));
    month.days = as_hours(to - std::max(from, size.first_seen)) / 24;
    add_incidents(month, ledger, from, to);
    const std::vector<std::pair<Time, std::int64_t>> counts = nodes_out_over_time(ledger);
    for (std::size_t i = 0; i < counts.size(); ++i) {
      const Time end = std::min(to, i + 1 < counts.size() ? counts[i + 1].first : to);
      month.node_hours_out +=
          as_hours(std::max<Time>(0, end - std::max(from, counts[i].first)) * counts[i].second);
    }
    for (const std::int64_t ranks : sizes_of_jobs_hit(ledger, from, to)) {
      ++month.jobs_hit;
      month.job_gpus_hit += ranks;
    }
  });
  return month;
}

}  // namespace sdcwatch::cost
