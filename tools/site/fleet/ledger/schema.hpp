#pragma once

// The ledger's tables, and their migrations. docs/formats.md describes the tables.

#include <sdcwatch/detail/fmt.hpp>

#include "database.hpp"

namespace sdcwatch::fleet {

/// Entry n holds the statements that take a ledger from format n to n + 1. Never change an entry
/// that has been released: add another.
inline constexpr std::string_view kMigrations[] = {R"(
CREATE TABLE cards (
  id TEXT PRIMARY KEY, node TEXT NOT NULL, first_seen BIGINT NOT NULL, last_seen BIGINT NOT NULL,
  exposure BIGINT NOT NULL DEFAULT 0, runs BIGINT NOT NULL DEFAULT 0,
  state TEXT NOT NULL DEFAULT 'healthy', since BIGINT NOT NULL DEFAULT 0,
  reason TEXT NOT NULL DEFAULT '', released_at BIGINT NOT NULL DEFAULT 0,
  repaired_at BIGINT NOT NULL DEFAULT 0, reset_at BIGINT NOT NULL DEFAULT 0,
  exposure_at_release BIGINT NOT NULL DEFAULT 0, model TEXT NOT NULL DEFAULT '',
  software TEXT NOT NULL DEFAULT '');
CREATE INDEX cards_by_node ON cards (node);
CREATE TABLE nodes (
  id TEXT PRIMARY KEY, state TEXT NOT NULL DEFAULT 'healthy', since BIGINT NOT NULL DEFAULT 0,
  reason TEXT NOT NULL DEFAULT '', cause TEXT NOT NULL DEFAULT '',
  marked_at BIGINT NOT NULL DEFAULT 0, removed_at BIGINT NOT NULL DEFAULT 0);
CREATE TABLE attempts (
  id TEXT PRIMARY KEY, job TEXT NOT NULL, family TEXT NOT NULL, folder TEXT NOT NULL,
  ranks BIGINT NOT NULL, nodes BIGINT NOT NULL, extent BIGINT NOT NULL, fingerprint TEXT NOT NULL);
CREATE INDEX attempts_by_fingerprint ON attempts (fingerprint);
CREATE TABLE runs (
  id TEXT PRIMARY KEY, attempt TEXT NOT NULL, card TEXT NOT NULL, node TEXT NOT NULL,
  rank BIGINT NOT NULL, started BIGINT NOT NULL, ended BIGINT NOT NULL);
CREATE TABLE flags (
  finding TEXT NOT NULL, card TEXT NOT NULL, node TEXT NOT NULL, run TEXT NOT NULL,
  attempt TEXT NOT NULL, software TEXT NOT NULL, rank BIGINT NOT NULL, strength BIGINT NOT NULL,
  is_placed BIGINT NOT NULL, events BIGINT NOT NULL, trials BIGINT NOT NULL,
  first_at BIGINT NOT NULL, last_at BIGINT NOT NULL, kind TEXT NOT NULL, mode TEXT NOT NULL,
  grade TEXT NOT NULL, component TEXT NOT NULL,
  check_name TEXT NOT NULL, step BIGINT NOT NULL, site TEXT NOT NULL, detail TEXT NOT NULL,
  excused_events BIGINT NOT NULL DEFAULT 0, excuse TEXT NOT NULL DEFAULT '',
  is_withdrawn BIGINT NOT NULL DEFAULT 0, PRIMARY KEY (finding, card));
CREATE INDEX flags_by_card ON flags (card);
CREATE INDEX flags_by_attempt ON flags (attempt);
CREATE INDEX flags_by_time ON flags (last_at);
CREATE INDEX lasting_flags ON flags (last_at) WHERE strength > 0 AND excused_events < events;
CREATE TABLE software (name TEXT PRIMARY KEY, first_seen BIGINT NOT NULL, nodes BIGINT NOT NULL);
CREATE TABLE installations (software TEXT NOT NULL, node TEXT NOT NULL, PRIMARY KEY (software, node));
CREATE TABLE journal (
  id BIGINT PRIMARY KEY, occasion TEXT NOT NULL UNIQUE, at BIGINT NOT NULL, kind TEXT NOT NULL,
  subject TEXT NOT NULL, node TEXT NOT NULL, was TEXT NOT NULL, outcome TEXT NOT NULL,
  reason TEXT NOT NULL, evidence TEXT NOT NULL, actor TEXT NOT NULL, alert_at BIGINT NOT NULL,
  alert_tries BIGINT NOT NULL DEFAULT 0);
CREATE INDEX journal_by_subject ON journal (subject);
CREATE INDEX journal_by_time ON journal (at);
CREATE INDEX unsent_alerts ON journal (id) WHERE alert_at > 0;
CREATE TABLE tasks (
  id TEXT PRIMARY KEY, kind TEXT NOT NULL, card TEXT NOT NULL, node TEXT NOT NULL,
  run TEXT NOT NULL, due_at BIGINT NOT NULL, attempts BIGINT NOT NULL DEFAULT 0,
  stage TEXT NOT NULL DEFAULT '');
CREATE TABLE incidents (
  id BIGINT PRIMARY KEY, mode TEXT NOT NULL, card TEXT NOT NULL, node TEXT NOT NULL,
  attempt TEXT NOT NULL, software TEXT NOT NULL, summary TEXT NOT NULL,
  outcome TEXT NOT NULL DEFAULT '', began_at BIGINT NOT NULL, opened_at BIGINT NOT NULL,
  removed_at BIGINT NOT NULL DEFAULT 0, closed_at BIGINT NOT NULL DEFAULT 0,
  gave_warning BIGINT NOT NULL);
CREATE INDEX incidents_by_card ON incidents (card);
CREATE INDEX incidents_by_node ON incidents (node);
CREATE TABLE breaker (tripped_at BIGINT NOT NULL, reset_at BIGINT NOT NULL, reason TEXT NOT NULL);
INSERT INTO breaker VALUES (0, 0, '');
)"};

/// Creates the tables, or brings them to the newest format, in one transaction. Throws
/// `LedgerError` if the ledger's format is newer than this program's.
inline void migrate(Database& database,
                    std::span<const std::string_view> migrations = kMigrations) {
  const auto format = [&] {
    if (!database.has_table("sdcwatch_ledger")) return std::int64_t{-1};
    const std::int64_t found = database.number("SELECT format FROM sdcwatch_ledger");
    if (found > std::ssize(migrations)) {
      throw LedgerError(fmt::format(
          "the ledger has format {}, but this sdcwatch reads formats up to {}; use a newer release",
          found, migrations.size()));
    }
    return found;
  };
  if (format() == std::ssize(migrations)) return;
  database.transact(Database::Access::kWrite, [&] {
    if (format() < 0) {
      database.run("CREATE TABLE sdcwatch_ledger (format BIGINT NOT NULL)");
      database.run("INSERT INTO sdcwatch_ledger VALUES (0)");
    }
    for (std::string_view rest : migrations.subspan(static_cast<std::size_t>(format()))) {
      for (std::size_t end = 0; (end = rest.find(';')) != std::string::npos;
           rest.remove_prefix(end + 1))
        database.run(std::string(rest.substr(0, end)));
    }
    database.run("UPDATE sdcwatch_ledger SET format = ?", {std::ssize(migrations)});
  });
}

}  // namespace sdcwatch::fleet
