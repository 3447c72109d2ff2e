#pragma once

// The journal lists everything that was decided, refused or done, in order. It is also the queue of
// alerts for the webhook. docs/formats.md lists the kinds of entry.

#include "common/text.hpp"
#include "database.hpp"
#include "site/fleet/policy/records.hpp"

namespace sdcwatch::fleet {

struct JournalEntry {
  std::string kind;
  std::string subject;
  std::string node;
  std::string outcome;
  std::string reason;
  std::string was{};
  std::vector<std::string> evidence{};
  std::string actor = "policy";
  std::int64_t id = 0;
  Time at = 0;
  std::int64_t alert_tries = 0;  ///< How often the webhook has been sent it.
  bool is_alert = false;         ///< Whether to send it to the webhook. It is not read back.
  std::string occasion{};        ///< If set, a later entry with the same value is dropped.
};

inline JournalEntry entry_of(const Decision& decision, const std::string& actor) {
  return {.kind = decision.is_of_node ? "node" : "card",
          .subject = decision.subject,
          .node = decision.node,
          .outcome = std::string(name_of(decision.to)),
          .reason = decision.reason,
          .was = std::string(name_of(decision.from)),
          .evidence = decision.evidence,
          .actor = actor,
          .is_alert = decision.is_of_node && (is_out(decision.from) || is_out(decision.to))};
}

/// The id of the newest entry, or 0.
inline std::int64_t last_entry_id(Database& ledger) {
  return ledger.number("SELECT MAX(id) FROM journal");
}

/// Appends `entry`, dated `now`. Call it within a writing transaction.
inline void append_entry(Database& ledger, const JournalEntry& entry, Time now) {
  const std::int64_t id = last_entry_id(ledger) + 1;
  ledger.run(
      "INSERT INTO journal (id, occasion, at, kind, subject, node, was, outcome, reason, evidence, "
      "actor, alert_at) VALUES (?,?,?,?,?,?,?,?,?,?,?,?) ON CONFLICT (occasion) DO NOTHING",
      {id, entry.occasion.empty() ? std::to_string(id) : entry.occasion, now, entry.kind,
       entry.subject, entry.node, entry.was, entry.outcome, cli::as_utf8(entry.reason),
       cli::serialise(entry.evidence), cli::as_utf8(entry.actor), entry.is_alert ? now : 0});
}

/// Appends `entry` in a transaction of its own.
inline void commit_entry(Database& ledger, const JournalEntry& entry, Time now) {
  ledger.transact(Database::Access::kWrite, [&] { append_entry(ledger, entry, now); });
}

/// The entries that `rest`, the SQL after WHERE, selects.
inline std::vector<JournalEntry> load_entries(Database& ledger, const std::string& rest,
                                              const Values& values = {}) {
  return ledger.rows(
      "SELECT kind, subject, node, outcome, reason, was, evidence, actor, id, at, alert_tries FROM "
      "journal WHERE " +
          rest,
      values, [](Row& row) {
        return JournalEntry{row.text(),
                            row.text(),
                            row.text(),
                            row.text(),
                            row.text(),
                            row.text(),
                            cli::Json::parse(row.text()),
                            row.text(),
                            row.number(),
                            row.number(),
                            row.number()};
      });
}

/// The entries that follow the one with this id, in order.
inline std::vector<JournalEntry> entries_after(Database& ledger, std::int64_t id) {
  return load_entries(ledger, "id > ? ORDER BY id", {id});
}

/// The entries whose subject is this card or node, in order.
inline std::vector<JournalEntry> entries_about(Database& ledger, const std::string& subject) {
  return load_entries(ledger, "subject = ? ORDER BY id", {subject});
}

/// The entries about a node and its cards, or about a card and its node, in order.
inline std::vector<JournalEntry> history_of(Database& ledger, const std::string& name,
                                            bool is_node) {
  const std::string related =
      is_node ? "SELECT id FROM cards WHERE node = ?" : "SELECT node FROM cards WHERE id = ?";
  return load_entries(ledger,
                      "subject IN (SELECT CAST(? AS TEXT) UNION " + related + ") ORDER BY id",
                      {name, name});
}

/// The last 100 refusals and changes of the breaker, the newest first.
inline std::vector<JournalEntry> latest_refusals(Database& ledger) {
  return load_entries(ledger, "kind IN ('refusal', 'breaker') ORDER BY id DESC LIMIT 100");
}

/// Up to 100 unsent alerts that are due at `now` and were written after `since`, in order.
inline std::vector<JournalEntry> due_alerts(Database& ledger, Time since, Time now) {
  return load_entries(ledger, "alert_at > 0 AND alert_at <= ? AND at > ? ORDER BY id LIMIT 100",
                      {now, since});
}

inline std::int64_t count_unsent_alerts(Database& ledger, Time since) {
  return ledger.number("SELECT COUNT(*) FROM journal WHERE alert_at > 0 AND at > ?", {since});
}

/// Counts one try to post an alert. `retry_at` is when the next is due, or 0 if it was delivered.
inline void record_alert_try(Database& ledger, std::int64_t id, Time retry_at) {
  ledger.transact(Database::Access::kWrite, [&] {
    ledger.run("UPDATE journal SET alert_at = ?, alert_tries = alert_tries + 1 WHERE id = ?",
               {retry_at, id});
  });
}

/// The scheduler's actions on the node that have begun, and are not known to have ended.
inline std::vector<JournalEntry> unfinished_actions(Database& ledger, const std::string& node) {
  return load_entries(ledger, "subject = ? AND kind = 'action' AND outcome = 'begun'", {node});
}

/// Gives the node's unfinished action `what`, or without it all of them, their final outcome. Call
/// it within a writing transaction.
inline void finish_actions(Database& ledger, const std::string& node, const std::string& outcome,
                           const std::string& what = {}) {
  ledger.run(
      "UPDATE journal SET outcome = ? WHERE subject = ? AND kind = 'action' AND outcome = 'begun' "
      "AND ? IN (reason, '')",
      {outcome, node, what});
}

}  // namespace sdcwatch::fleet
