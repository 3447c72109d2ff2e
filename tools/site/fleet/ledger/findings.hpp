#pragma once

// The ledger's queries on findings, and on the jobs that they came from. The table is `flags`.

#include "common/text.hpp"
#include "database.hpp"
#include "site/fleet/clock.hpp"

namespace sdcwatch::fleet {

/// The findings that meet an SQL condition, as the `evidence` of docs/fleet.md, the oldest first.
inline cli::Json list_evidence(Database& ledger, const std::string& condition,
                               const Values& values) {
  return ledger.rows(
      "SELECT finding, card, node, job, folder, software, grade, component, check_name, site, "
      "detail, excuse, kind, mode, rank, step, events, excused_events, is_placed, is_withdrawn, "
      "first_at, last_at FROM flags f JOIN attempts a ON a.id = f.attempt WHERE " +
          condition + " ORDER BY last_at, finding",
      values, [](Row& row) {
        cli::Json finding;
        for (const char* key :
             {"id", "gpu", "node_id", "job_id", "folder", "software", "grade", "component", "check",
              "site", "detail", "set_aside_by", "kind", "runbook"})
          finding[key] = cli::or_null(row.text());
        for (const char* key : {"rank", "first_step", "events", "events_set_aside"})
          finding[key] = row.number();
        for (const char* key : {"is_placed", "is_withdrawn"}) finding[key] = row.number() != 0;
        for (const char* key : {"first_at", "last_at"}) finding[key] = date_of(row.number());
        return finding;
      });
}

/// The findings on a card, or on all cards of a node, in the form of `list_evidence`.
inline cli::Json evidence_on(Database& ledger, const std::string& name, bool is_node = false) {
  return list_evidence(
      ledger, is_node ? "card IN (SELECT id FROM cards WHERE node = ?)" : "card = ?", {name});
}

/// Where a run's evidence is.
struct RunSource {
  std::string run;
  std::string folder;
  std::string job;
  std::string family;
  std::int64_t rank = 0;
  std::int64_t trials_per_event = 0;  ///< Set only by `proven_runs`.
};

inline RunSource read_run_source(Row& row) {
  return {row.text(), row.text(), row.text(), row.text(), row.number(), row.number()};
}

/// All members are empty if the ledger has no such run.
inline RunSource source_of_run(Database& ledger, const std::string& run) {
  const auto found = ledger.rows(
      "SELECT r.id, folder, job, family, rank, 0 FROM runs r JOIN attempts a ON a.id = r.attempt "
      "WHERE r.id = ?",
      {run}, read_run_source);
  return found.empty() ? RunSource{} : found[0];
}

/// Where a run took place, and the folder from which it was last ingested.
struct RunPlace {
  std::string node;
  std::string card;
  std::string folder;

  friend bool operator==(const RunPlace&, const RunPlace&) = default;
};

/// By run. Runs that the ledger lacks are absent.
inline std::map<std::string, RunPlace> load_run_places(Database& ledger,
                                                       const std::vector<std::string>& ids) {
  std::map<std::string, RunPlace> places;
  ledger.run_rows(
      "SELECT r.id, node, card, folder FROM runs r JOIN attempts a ON a.id = r.attempt WHERE r.id "
      "IN (VALUES",
      1, Values(ids.begin(), ids.end()), ")",
      [&](Row& row) { places.insert({row.text(), {row.text(), row.text(), row.text()}}); });
  return places;
}

/// The run of each proof of wrong numbers that counts against the card, and was seen after `since`.
inline std::vector<RunSource> proven_runs(Database& ledger, const std::string& card,
                                          Time since = 0) {
  return ledger.rows(
      "SELECT run, folder, job, family, rank, trials / events FROM flags f JOIN attempts a ON a.id "
      "= f.attempt WHERE card = ? AND kind = 'numeric' AND strength > 0 AND is_withdrawn = 0 AND "
      "excused_events < events AND last_at > ?",
      {card, since}, read_run_source);
}

/// When the last finding that counts against the card in this run was seen, or 0.
inline Time last_finding_in_run(Database& ledger, const std::string& card, const std::string& run) {
  return ledger.number(
      "SELECT MAX(last_at) FROM flags WHERE card = ? AND run = ? AND is_withdrawn = 0 AND "
      "excused_events < events",
      {card, run});
}

/// The last job that hung on the card after both `since` and the card's release, or "". Drills do
/// not count.
inline std::string last_hung_job(Database& ledger, const std::string& card, Time since) {
  return ledger.text(
      "SELECT job FROM flags f JOIN attempts a ON a.id = f.attempt JOIN cards c ON c.id = f.card "
      "WHERE card = ? AND kind = 'hang' AND is_withdrawn = 0 AND last_at > released_at AND last_at "
      "> ? AND a.id NOT LIKE 'drill %' ORDER BY last_at",
      {card, since});
}

/// The check, the site and the detail of each finding on the card since its last reset.
inline auto findings_since_reset(Database& ledger, const std::string& card) {
  return ledger.rows(
      "SELECT check_name, site, detail FROM flags f JOIN cards c ON c.id = f.card WHERE card = ? "
      "AND last_at > reset_at AND is_withdrawn = 0",
      {card}, [](Row& row) { return std::array{row.text(), row.text(), row.text()}; });
}

/// The number of ranks of each attempt that had a hang or a proof begin in [from, to).
inline std::vector<std::int64_t> sizes_of_jobs_hit(Database& ledger, Time from, Time to) {
  return ledger.rows(
      "SELECT ranks FROM attempts WHERE id NOT LIKE 'drill %' AND id IN (SELECT attempt FROM flags "
      "WHERE (kind = 'hang' OR (kind = 'numeric' AND strength > 0)) AND is_withdrawn = 0 AND "
      "excused_events < events AND first_at >= ? AND first_at < ?)",
      {from, to}, std::mem_fn(&Row::number));
}

}  // namespace sdcwatch::fleet
