#pragma once

// Incidents in the ledger. An incident is one failure mode on one card, from its first finding
// until the card is back at work. docs/on-call.md says when one opens and closes.

#include "journal.hpp"
#include "repairs.hpp"

namespace sdcwatch::fleet {

struct Incident {
  std::int64_t id = 0;
  std::string mode;
  std::string card;  ///< A storm has none, and no node.
  std::string node;
  std::string attempt;
  std::string software;
  std::string summary;
  std::string outcome;  ///< Empty while it is open.
  Time began_at = 0;    ///< When the finding that opened it began.
  Time opened_at = 0;
  Time removed_at = 0;  ///< When the card was taken out, or 0.
  Time closed_at = 0;
  bool gave_warning = false;

  [[nodiscard]] bool is_drill() const { return attempt.starts_with(kDrillAttempt); }
  /// Whether it counts in the figures on failures. Storms, drills and suppressed findings do not.
  [[nodiscard]] bool is_failure() const {
    return !card.empty() && !is_drill() && outcome != "set_aside";
  }
  /// When it closed, or `now` while it is open.
  [[nodiscard]] Time end(Time now) const noexcept { return closed_at != 0 ? closed_at : now; }
  /// The subject of its entries in the journal.
  [[nodiscard]] std::string subject() const { return fmt::format("#{}", id); }
};

/// The incidents that meet an SQL condition, the oldest first. Without a condition, all of them.
std::vector<Incident> load_incidents(Database& ledger, const std::string& condition = "1 = 1",
                                     const Values& values = {});
/// Throws `LedgerError` if there is no incident with that id.
Incident find_incident(Database& ledger, std::int64_t id);

/// Closes the incidents that are over, and opens new ones. Call it in the transaction that has
/// stored `plan`.
void update_incidents(Database& ledger, const Rules& rules, const Plan& plan, Time now);

/// These two add `request.reason` to the incident's timeline, each in one transaction.
void comment_on_incident(Database& ledger, std::int64_t id, const Request& request);
void close_incident(Database& ledger, std::int64_t id, const Request& request);

/// The failure mode, and so the runbook, of the node's latest incident, or else of its latest
/// finding. An open incident is preferred to a closed one.
std::string mode_of_node(Database& ledger, const std::string& node);

/// Each time at which the number of nodes that are out changed, with the new number.
std::vector<std::pair<Time, std::int64_t>> nodes_out_over_time(Database& ledger);

/// The open incidents, the oldest first.
inline std::vector<Incident> open_incidents(Database& ledger) {
  return load_incidents(ledger, "closed_at = 0");
}

/// The incidents of a card, or of a node, the oldest first.
inline std::vector<Incident> incidents_of(Database& ledger, const std::string& name,
                                          bool is_node = false) {
  return load_incidents(ledger, is_node ? "node = ?" : "card = ?", {name});
}

/// The incidents that began in [from, to), the oldest first.
inline std::vector<Incident> incidents_between(Database& ledger, Time from, Time to) {
  return load_incidents(ledger, "began_at >= ? AND began_at < ?", {from, to});
}

/// The journal's entries on all incidents, people's notes among them.
inline std::vector<JournalEntry> all_incident_entries(Database& ledger) {
  return load_entries(ledger, "subject IN (SELECT '#' || id FROM incidents) AND kind = 'incident'");
}

/// The incident's own entries, and those on its card and its node from its opening until `until`.
inline std::vector<JournalEntry> entries_during(Database& ledger, const Incident& incident,
                                                Time until) {
  return load_entries(
      ledger,
      "(kind = 'incident' AND subject = ?) OR (kind <> 'incident' AND subject IN (?, ?) AND at "
      "BETWEEN ? AND ?) ORDER BY id",
      {incident.subject(), incident.card, incident.node, incident.opened_at, until});
}

/// The node's findings while the incident lasted, and the card's findings of the same failure mode
/// from the 30 days before, in the form of `list_evidence`.
inline cli::Json evidence_of(Database& ledger, const Incident& incident, Time now) {
  return list_evidence(ledger,
                       "card IN (SELECT id FROM cards WHERE node = ? OR id = ?) AND first_at <= ? "
                       "AND (last_at >= ? OR (card = ? AND mode = ? AND last_at >= ?))",
                       {incident.node, incident.card, incident.end(now), incident.began_at - kHour,
                        incident.card, incident.mode, incident.began_at - 30 * kDay});
}

/// When the scheduler stopped giving the incident's node work, or 0 if it did not.
inline Time drained_at(Database& ledger, const Incident& incident) {
  if (incident.closed_at == 0)
    return ledger.number("SELECT removed_at FROM nodes WHERE id = ?", {incident.node});
  if (incident.removed_at == 0) return 0;
  return ledger.number(
      "SELECT MIN(at) FROM journal WHERE subject = ? AND kind = 'action' AND outcome <> 'begun' "
      "AND at >= ? AND at < ?",
      {incident.node, incident.removed_at, incident.closed_at});
}

/// The nodes that failed in the same way within `window` of the incident's start. For a storm, the
/// nodes whose findings were suppressed then.
inline std::set<std::string> nodes_failing_alike(Database& ledger, const Incident& incident,
                                                 Time window) {
  const Time from = incident.began_at - window;
  const Time to = incident.began_at + window;
  const auto nodes = ledger.rows(
      "SELECT node FROM flags WHERE is_withdrawn = 0 AND strength > 0 AND last_at >= ? AND "
      "first_at <= ? AND (mode = ? OR (? = '' AND excused_events > 0)) UNION SELECT node FROM "
      "incidents WHERE mode = ? AND card <> '' AND began_at BETWEEN ? AND ?",
      {from, to, incident.mode, incident.card, incident.mode, from, to}, std::mem_fn(&Row::text));
  return {nodes.begin(), nodes.end()};
}

/// The job whose finding opened the incident, or "" if a health check or a storm did.
inline std::string job_of(Database& ledger, const Incident& incident) {
  return ledger.text("SELECT job FROM attempts WHERE id = ? AND id NOT LIKE 'health %'",
                     {incident.attempt});
}

/// The ids and evidence folders of up to 20 jobs that have a finding in the incident, or that were
/// on its node in the ten minutes before it began.
inline auto jobs_touched_by(Database& ledger, const Incident& incident, Time now) {
  return ledger.rows(
      "SELECT DISTINCT job, folder FROM attempts WHERE id NOT LIKE 'health %' AND id NOT LIKE "
      "'drill %' AND id IN (SELECT attempt FROM flags WHERE card = ? AND mode = ? AND last_at >= ? "
      "AND first_at <= ? UNION SELECT attempt FROM runs WHERE node = ? AND started <= ? AND ended "
      ">= ?) ORDER BY job LIMIT 20",
      {incident.card, incident.mode, incident.began_at, incident.end(now), incident.node,
       incident.began_at, incident.began_at - kHour / 6},
      [](Row& row) { return std::pair{row.text(), row.text()}; });
}

}  // namespace sdcwatch::fleet
