// Loads the policy's input from the ledger, and stores the policy's plan.

#include "ledger.hpp"

#include "incidents.hpp"
#include "schema.hpp"
#include "site/fleet/policy/policy.hpp"
#include "tasks.hpp"

namespace sdcwatch::fleet {
namespace {

/// A subquery for the columns {0} of the recent findings, and of all older ones that are stronger
/// than a suspicion and not suppressed. Both parameters are the time at which "recent" begins. It
/// is a union so that each half can use an index.
constexpr const char* kFindingsThatCount =
    "(SELECT {0} FROM flags WHERE last_at > ? AND is_withdrawn = 0 UNION ALL SELECT {0} FROM flags "
    "WHERE strength > 0 AND excused_events < events AND last_at <= ? AND is_withdrawn = 0)";

/// The SQL expression for a card's recent exposure: all of its exposure if the card is younger than
/// one mean life, and otherwise the share that falls in a mean life. It is computed in SQL because
/// reading every card of a large fleet, only to add them up, would slow each pass of the policy.
std::string recent_exposure_sql(const Rules& rules) {
  // The division by 1000 keeps the product within 64 bits.
  return fmt::format(
      "CASE WHEN last_seen - first_seen > {0} THEN exposure / 1000 * {0} / (last_seen - "
      "first_seen) * 1000 ELSE exposure END",
      static_cast<Time>(rules.mean_life()));
}

std::vector<CardFinding> load_findings(Database& ledger, Time since) {
  const std::string rows = fmt::format(
      fmt::runtime(kFindingsThatCount),
      "finding, card, node, run, attempt, software, rank, strength, is_placed, events, "
      "excused_events, first_at, last_at, kind, check_name, step, CASE WHEN kind = 'health' THEN "
      "detail ELSE '' END AS detail, CASE WHEN kind = 'health' OR strength = 1 THEN site ELSE '' "
      "END AS site");
  return ledger.rows(
      "SELECT finding, card, node, run, CASE WHEN kind = 'health' THEN check_name ELSE family END, "
      "software, rank, ranks, nodes, strength, is_placed, events, excused_events, first_at, "
      "last_at, kind, detail, site, CASE WHEN strength = 1 THEN check_name ELSE '' END, step "
      "FROM " +
          rows + " f JOIN attempts a ON a.id = f.attempt",
      {since, since}, [](Row& row) {
        return CardFinding{row.text(),        row.text(),
                           row.text(),        row.text(),
                           row.text(),        row.text(),
                           row.number(),      row.number(),
                           row.number(),      static_cast<Strength>(row.number()),
                           row.number() != 0, row.number(),
                           row.number(),      row.number(),
                           row.number(),      row.text(),
                           row.text(),        row.text(),
                           row.text(),        row.number()};
      });
}

/// Journals each notice once, however many passes of the policy repeat it.
void write_notices(Database& ledger, const char* kind, const std::vector<Notice>& notices,
                   Time now) {
  for (const Notice& notice : notices) {
    // A storm's start moves as evidence arrives, so storms are told apart only by their day.
    const Time since = notice.subject.empty() ? notice.since / kDay : notice.since;
    append_entry(ledger,
                 {.kind = kind,
                  .subject = notice.subject,
                  .node = notice.node,
                  .outcome = notice.guard,
                  .reason = notice.reason,
                  .is_alert = notice.is_urgent,
                  .occasion = fmt::format("{} {} {} {} {}", notice.guard, since, notice.is_urgent,
                                          notice.node, notice.subject)},
                 now);
  }
}

void write_tasks(Database& ledger, const std::vector<Task>& tasks, Time due_at) {
  for (const Task& task : tasks) {
    ledger.run(
        "INSERT INTO tasks (id, kind, card, node, run, due_at) VALUES (?,?,?,?,?,?) ON CONFLICT DO "
        "NOTHING",
        {task.key, task.kind, task.card, task.node, task.run, due_at});
  }
}

void trip_breaker(Database& ledger, const std::string& why, Time now) {
  ledger.run("UPDATE breaker SET tripped_at = ?, reason = ?", {now, cli::as_utf8(why)});
  append_entry(ledger,
               {.kind = "breaker",
                .subject = "",
                .node = "",
                .outcome = "tripped",
                .reason = why,
                .is_alert = true},
               now);
}

}  // namespace

std::unique_ptr<Database> open_ledger(const std::string& place, bool may_create) {
  const bool is_postgres = place.starts_with("postgresql://") || place.starts_with("postgres://");
  if (!is_postgres &&
      (place.find("://") != std::string::npos || place.find("password=") != std::string::npos))
    throw LedgerError("the ledger must be a path, or a URL that starts with postgresql://");
  auto ledger = is_postgres ? open_postgres(place) : open_sqlite(place, may_create);
  if (!may_create && !ledger->has_table("sdcwatch_ledger")) {
    throw LedgerError(fmt::format("{} holds no ledger; sdcwatch fleet ingest creates one",
                                  cli::without_secrets(place)));
  }
  migrate(*ledger);
  return ledger;
}

Breaker load_breaker(Database& ledger) {
  Breaker breaker;
  ledger.run("SELECT tripped_at, reset_at, reason FROM breaker", {},
             [&](Row& row) { breaker = {row.number(), row.number(), row.text()}; });
  return breaker;
}

FleetState load_fleet_state(Database& ledger, const Rules& rules, Time now) {
  const Time since = now - rules.horizon();
  FleetState fleet_state;
  fleet_state.findings = load_findings(ledger, since);
  const std::string recent = recent_exposure_sql(rules);
  const std::string flagged = fmt::format(fmt::runtime(kFindingsThatCount), "card");
  for (Card& card :
       load_cards(ledger, "state <> 'healthy' OR id IN " + flagged, {since, since}, recent)) {
    // The card `NODE/` has no exposure of its own. For its probation, count the time for which the
    // node's GPUs have given evidence since its release.
    if (card.id.ends_with('/') && card.exposure == 0 && card.released_at != 0) {
      card.exposure = std::max<Time>(
          0, ledger.number("SELECT MAX(last_seen) FROM cards WHERE node = ?", {card.node}) -
                 card.released_at);
      card.recent_exposure = ledger.number(
          "SELECT " + recent +
              " FROM (SELECT ? AS exposure, first_seen, last_seen FROM cards WHERE id = ?) c",
          {card.exposure, card.id});
    }
    fleet_state.cards.emplace_hint(fleet_state.cards.end(), card.id, std::move(card));
  }
  for (Node& node : load_affected_nodes(ledger))
    fleet_state.nodes.emplace_hint(fleet_state.nodes.end(), node.id, std::move(node));
  ledger.run("SELECT name, first_seen, nodes FROM software", {}, [&](Row& row) {
    Software& software = fleet_state.software[row.text()];
    software = {row.number(), row.number()};
  });
  ledger.run("SELECT id FROM tasks", {}, [&](Row& row) { fleet_state.tasks.insert(row.text()); });
  fleet_state.fruitless_replays = load_fruitless_replays(ledger);
  fleet_state.node_count = count_nodes(ledger);
  fleet_state.recent_exposure =
      ledger.number("SELECT SUM(" + recent + ") FROM cards WHERE last_seen > ?", {since});
  fleet_state.breaker = load_breaker(ledger);
  ledger.run(
      "SELECT node FROM journal WHERE at > ? AND kind = 'node' AND outcome IN ('derated', "
      "'quarantined') AND was IN ('healthy', 'on_probation', 'watched')",
      {std::max(now - kHour, fleet_state.breaker.reset_at - 1)},
      [&](Row& row) { fleet_state.removed.insert(row.text()); });
  return fleet_state;
}

void store_decision(Database& ledger, const Decision& decision, Time now,
                    const std::string& actor) {
  const std::string to(name_of(decision.to));
  const std::string reason = cli::as_utf8(decision.reason);
  if (decision.is_of_node) {
    ledger.run(
        "UPDATE nodes SET state = ?, since = ?, reason = ?, cause = ? WHERE id = ?",
        {to, now, reason, decision.evidence.empty() ? "" : decision.evidence[0], decision.subject});
  } else {
    ledger.run("UPDATE cards SET state = ?, since = ?, reason = ? WHERE id = ?",
               {to, now, reason, decision.subject});
  }
  append_entry(ledger, entry_of(decision, actor), now);
}

Plan preview_policy(Database& ledger, const Rules& rules, Time now) {
  FleetState fleet_state;
  ledger.transact(Database::Access::kRead,
                  [&] { fleet_state = load_fleet_state(ledger, rules, now); });
  return decide(std::move(fleet_state), rules, now);
}

Plan apply_policy(Database& ledger, const Rules& rules, Time now) {
  Plan plan;
  ledger.transact(Database::Access::kWrite, [&] {
    plan = decide(load_fleet_state(ledger, rules, now), rules, now);
    for (const Suppression& suppression : plan.suppressions) {
      ledger.run("UPDATE flags SET excused_events = ?, excuse = ? WHERE finding = ? AND card = ?",
                 {suppression.events, suppression.guard, suppression.finding_id, suppression.card});
    }
    for (const Decision& decision : plan.decisions) store_decision(ledger, decision, now, "policy");
    for (const Decision& each : plan.new_causes) {
      ledger.run("UPDATE nodes SET reason = ?, cause = ? WHERE id = ?",
                 {cli::as_utf8(each.reason), each.evidence[0], each.node});
    }
    write_notices(ledger, "refusal", plan.refusals, now);
    write_notices(ledger, "warning", plan.warnings, now);
    write_tasks(ledger, plan.tasks, now);
    write_tasks(ledger, plan.skipped_tasks, 0);
    if (!plan.trip.empty()) trip_breaker(ledger, plan.trip, now);
    update_incidents(ledger, rules, plan, now);
  });
  return plan;
}

}  // namespace sdcwatch::fleet
