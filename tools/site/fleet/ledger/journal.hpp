#pragma once

// All that was decided, refused and done, in order. It is the outbox for alerts too.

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
  bool is_alert = false;
  std::string occasion{};  ///< If it is set, a second note with the same is dropped.
  std::int64_t id = 0;
  Time at = 0;
};

inline JournalEntry entry_of(const Decision& decision, const std::string& actor) {
  return {decision.is_of_node ? "node" : "card",
          decision.subject,
          decision.node,
          std::string(name_of(decision.to)),
          decision.reason,
          std::string(name_of(decision.from)),
          decision.evidence,
          actor,
          decision.is_of_node && (is_out(decision.from) || is_out(decision.to))};
}

/// Call it within a writing transaction.
inline void append_entry(Database& ledger, const JournalEntry& entry, Time now) {
  const std::int64_t id = ledger.number("SELECT MAX(id) FROM journal") + 1;
  ledger.run(
      "INSERT INTO journal (id, occasion, at, kind, subject, node, was, outcome, reason, evidence, "
      "actor, alert_at) VALUES (?,?,?,?,?,?,?,?,?,?,?,?) ON CONFLICT (occasion) DO NOTHING",
      {id, entry.occasion.empty() ? std::to_string(id) : entry.occasion, now, entry.kind,
       entry.subject, entry.node, entry.was, entry.outcome, cli::as_utf8(entry.reason),
       cli::serialise(entry.evidence), cli::as_utf8(entry.actor), entry.is_alert ? now : 0});
}

/// The same, as a transaction of its own.
inline void commit_entry(Database& ledger, const JournalEntry& entry, Time now) {
  ledger.transact(Database::Access::kWrite, [&] { append_entry(ledger, entry, now); });
}

/// `rest` is what follows WHERE.
inline std::vector<JournalEntry> load_entries(Database& ledger, const std::string& rest,
                                              const Values& values = {}) {
  std::vector<JournalEntry> entries;
  ledger.run(
      "SELECT kind, subject, node, outcome, reason, was, evidence, actor, id, at FROM journal "
      "WHERE " +
          rest,
      values, [&](Row& row) {
        entries.push_back({row.text(),
                           row.text(),
                           row.text(),
                           row.text(),
                           row.text(),
                           row.text(),
                           cli::Json::parse(row.text()),
                           row.text(),
                           false,
                           {},
                           row.number(),
                           row.number()});
      });
  return entries;
}

// The names under which tools/report/fleet.cpp knows these two.
using Note = JournalEntry;
inline std::vector<Note> load_notes(Database& ledger, const std::string& rest,
                                    const Values& values = {}) {
  return load_entries(ledger, rest, values);
}

}  // namespace sdcwatch::fleet
