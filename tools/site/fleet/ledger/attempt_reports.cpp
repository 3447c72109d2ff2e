// Stores the judge's reports on jobs. Storing one again changes nothing, and an earlier report
// undoes no later one.

#include "common/failure_modes.hpp"
#include "journal.hpp"
#include "ledger.hpp"

namespace sdcwatch::fleet {
namespace {

/// Merges one report into the tables, within the caller's transaction.
class ReportWriter {
 public:
  ReportWriter(Database& ledger, const AttemptReport& report) : ledger_(ledger), report_(report) {}

  void run() {
    if (!store_attempt()) return;
    add_runs();
    add_software();
    add_findings();
  }

 private:
  using FindingKeys = std::set<std::pair<std::string_view, std::string_view>>;  ///< Id and card.

  struct StoredFinding {
    std::string id, card, node, check;
    std::int64_t step;
    bool is_proof;  ///< Of wrong numbers.
    bool is_placed;
  };

  /// Creates or updates the attempt's row. Ranks' logs appear in any order, so the attempt is
  /// looked up by any of its runs. Returns false if the ledger already has a later report.
  bool store_attempt() {
    Values ids;
    for (const AttemptReport::Run& run : report_.runs) ids.emplace_back(run.id);
    ledger_.run_rows("SELECT id, attempt, ended FROM runs WHERE id IN (VALUES", 1, ids, ")",
                     [&](Row& row) {
                       const std::string id = row.text();
                       attempts_.insert(row.text());
                       ended_[id] = row.number();
                     });
    attempt_ = attempts_.empty() ? report_.runs.at(0).id : *attempts_.begin();
    if (ledger_.number("SELECT extent FROM attempts WHERE id = ?", {attempt_}) > report_.extent)
      return false;
    for (const AttemptReport::Run& run : report_.runs) nodes_.insert(run.node);
    ledger_.run(
        "INSERT INTO attempts VALUES (?,?,?,?,?,?,?,?) ON CONFLICT (id) DO UPDATE SET folder = "
        "excluded.folder, extent = excluded.extent, fingerprint = excluded.fingerprint, " +
            keep_extreme("attempts", "nodes", '>'),
        {attempt_, report_.job, report_.family, report_.folder, report_.ranks, std::ssize(nodes_),
         report_.extent, report_.fingerprint});
    return true;
  }

  /// Stores the runs that are new or have grown, and adds only the growth to their cards' exposure.
  void add_runs() {
    struct CardDelta {
      const AttemptReport::Run* run;
      Time first, last;
      Time exposure = 0;
      std::int64_t runs = 0;
    };
    std::map<std::string, CardDelta> cards;
    Values runs;
    for (const AttemptReport::Run& run : report_.runs) {
      const auto known = ended_.find(run.id);
      const bool is_new = known == ended_.end();
      if (!is_new && run.ended <= known->second) continue;
      runs.insert(runs.end(),
                  {run.id, attempt_, run.card, run.node, run.rank, run.started, run.ended});
      CardDelta& card =
          cards.try_emplace(run.card, CardDelta{&run, run.started, run.ended}).first->second;
      card.first = std::min(card.first, run.started);
      card.last = std::max(card.last, run.ended);
      card.exposure += run.ended - (is_new ? run.started : known->second);
      card.runs += is_new ? 1 : 0;
    }
    for (const AttemptReport::Finding& finding : report_.findings) {
      const AttemptReport::Run& run = report_.runs[finding.run];
      if (finding.card != run.card)
        cards.try_emplace(finding.card, CardDelta{&run, run.started, run.ended});
    }
    ledger_.run_rows("INSERT INTO runs VALUES", 7, runs,
                     "ON CONFLICT (id) DO UPDATE SET ended = excluded.ended");
    Values rows;
    for (const auto& [id, card] : cards)
      rows.insert(rows.end(), {id, card.run->node, card.first, card.last, card.exposure, card.runs,
                               id == card.run->card ? card.run->model : "", card.run->software});
    ledger_.run_rows(
        "INSERT INTO cards (id, node, first_seen, last_seen, exposure, runs, model, software) "
        "VALUES",
        8, rows,
        "ON CONFLICT (id) DO UPDATE SET exposure = cards.exposure + excluded.exposure, runs = "
        "cards.runs + excluded.runs, node = CASE WHEN excluded.last_seen > cards.last_seen THEN "
        "excluded.node ELSE cards.node END, model = CASE WHEN excluded.model <> '' THEN "
        "excluded.model ELSE cards.model END, software = CASE WHEN excluded.software <> '' AND "
        "(cards.software = '' OR excluded.last_seen > cards.last_seen) THEN excluded.software ELSE "
        "cards.software END, " +
            keep_extreme("cards", "last_seen", '>') + ", " +
            keep_extreme("cards", "first_seen", '<'));
    ledger_.run_rows("INSERT INTO nodes (id) VALUES", 1, Values(nodes_.begin(), nodes_.end()),
                     "ON CONFLICT DO NOTHING");
  }

  void add_software() {
    std::map<std::string, std::pair<Time, std::set<std::string>>> versions;
    for (const AttemptReport::Run& run : report_.runs) {
      if (run.software.empty() || ended_.contains(run.id)) continue;
      auto& [first, nodes] =
          versions.try_emplace(run.software, run.started, std::set<std::string>()).first->second;
      first = std::min(first, run.started);
      nodes.insert(run.node);
    }
    for (const auto& [name, seen] : versions) {
      Values rows;
      for (const std::string& node : seen.second) rows.insert(rows.end(), {name, node});
      std::int64_t added = 0;
      ledger_.run_rows("INSERT INTO installations VALUES", 2, rows,
                       "ON CONFLICT DO NOTHING RETURNING 1", [&](Row& /*row*/) { ++added; });
      ledger_.run(
          "INSERT INTO software VALUES (?,?,?) ON CONFLICT (name) DO UPDATE SET nodes = "
          "software.nodes + excluded.nodes, " +
              keep_extreme("software", "first_seen", '<'),
          {name, seen.first, added});
    }
  }

  /// Whether the ledger has runs of this attempt that the report lacks. The judge cannot find again
  /// what a missing log showed. Runs have no index by attempt, so they are counted only if the
  /// answer can matter.
  bool has_lost_a_log() {
    return std::ssize(report_.runs) < report_.ranks &&
           ledger_.number("SELECT COUNT(*) FROM flags WHERE attempt = ?", {attempt_}) != 0 &&
           ledger_.number("SELECT COUNT(*) FROM runs WHERE attempt = ?", {attempt_}) >
               std::ssize(report_.runs);
  }

  /// Whether the report accounts for the fault behind a proof that it lacks: it charges the fault
  /// to software or a path, has another proof of it on the same card, or has narrowed its suspects.
  [[nodiscard]] bool accounts_for(const StoredFinding& proof) const {
    const auto is_cause = [&](const AttemptReport::OtherCause& cause) {
      return (cause.check.empty() || cause.check == proof.check) &&
             cause.first_step <= proof.step && proof.step <= cause.last_step;
    };
    const auto is_successor = [&](const AttemptReport::Finding& finding) {
      return finding.strength == Strength::kProof && finding.check == proof.check &&
             finding.step == proof.step && (finding.card == proof.card || !proof.is_placed);
    };
    return std::ranges::any_of(report_.other_causes, is_cause) ||
           std::ranges::any_of(report_.findings, is_successor);
  }

  /// Withdraws the attempt's stored findings that the report lacks. A replay's verdict stands, even
  /// if its file is gone. So does a proof that the report does not account for: a judge that falls
  /// silent has not shown the card to be sound.
  void withdraw_missing(const std::string& attempt, const FindingKeys& listed) {
    const std::vector<StoredFinding> all = ledger_.rows(
        "SELECT finding, card, node, check_name, step, CASE WHEN kind = 'numeric' THEN strength "
        "ELSE 0 END, is_placed FROM flags WHERE attempt = ? AND strength < 2 AND is_withdrawn = 0",
        {attempt}, [](Row& row) {
          return StoredFinding{row.text(),   row.text(),        row.text(),       row.text(),
                               row.number(), row.number() != 0, row.number() != 0};
        });
    for (const StoredFinding& stored : all) {
      if (listed.contains({stored.id, stored.card})) continue;
      if (!stored.is_proof || accounts_for(stored)) {
        ledger_.run("UPDATE flags SET is_withdrawn = 1 WHERE finding = ? AND card = ?",
                    {stored.id, stored.card});
        continue;
      }
      append_entry(ledger_,
                   {.kind = "warning",
                    .subject = stored.card,
                    .node = stored.node,
                    .outcome = "in_doubt",
                    .reason = "a later judgement lacks this proof and names no other cause, so the "
                              "proof stands; test the card, and release it if it passes",
                    .evidence = {stored.id},
                    .is_alert = true,
                    .occasion = fmt::format("lacking {} {}", stored.id, stored.card)},
                   std::ranges::max(report_.runs, {}, &AttemptReport::Run::ended).ended);
    }
  }

  /// Stores the findings. If the report is whole, those that it lacks may be withdrawn.
  void add_findings() {
    FindingKeys listed;
    Values rows;
    for (const AttemptReport::Finding& finding : report_.findings) {
      if (!listed.emplace(finding.id, finding.card).second) continue;
      const AttemptReport::Run& run = report_.runs[finding.run];
      rows.insert(rows.end(), {finding.id,
                               finding.card,
                               run.node,
                               run.id,
                               attempt_,
                               run.software,
                               run.rank,
                               static_cast<std::int64_t>(finding.strength),
                               std::int64_t{finding.is_placed ? 1 : 0},
                               finding.events,
                               finding.trials,
                               finding.first_at,
                               finding.last_at,
                               finding.kind,
                               std::string(cli::mode_of(finding.kind, finding.check, finding.site)),
                               finding.grade,
                               finding.component,
                               finding.check,
                               finding.step,
                               finding.site,
                               finding.detail});
    }
    if (report_.is_whole && !has_lost_a_log()) {
      for (const std::string& attempt : attempts_) withdraw_missing(attempt, listed);
    }
    // The count of events never falls: a later judge may have lost records, as to the size cap.
    ledger_.run_rows(
        "INSERT INTO flags (finding, card, node, run, attempt, software, rank, strength, "
        "is_placed, events, trials, first_at, last_at, kind, mode, grade, component, check_name, "
        "step, site, detail) VALUES",
        21, rows,
        "ON CONFLICT (finding, card) DO UPDATE SET is_withdrawn = 0, detail = excluded.detail, "
        "trials = excluded.trials, " +
            keep_extreme("flags", "events", '>') + ", " + keep_extreme("flags", "last_at", '>') +
            ", " + keep_extreme("flags", "first_at", '<'));
  }

  /// The assignment, for an upsert, that keeps the larger ('>') or the smaller ('<') of the old and
  /// the new value. SQLite has no GREATEST, and PostgreSQL has no MAX of two values.
  static std::string keep_extreme(std::string_view table, std::string_view column, char direction) {
    return fmt::format(
        "{1} = CASE WHEN excluded.{1} {2} {0}.{1} THEN excluded.{1} ELSE {0}.{1} END", table,
        column, direction);
  }

  Database& ledger_;
  const AttemptReport& report_;
  std::string attempt_;
  std::set<std::string> attempts_;
  std::set<std::string> nodes_;
  std::map<std::string, Time> ended_;  ///< By run, the end that the ledger had stored.
};

}  // namespace

void store_report(Database& ledger, const AttemptReport& report) {
  ledger.transact(Database::Access::kWrite, [&] { ReportWriter(ledger, report).run(); });
}

bool has_fingerprint(Database& ledger, const std::string& fingerprint) {
  return ledger.number("SELECT COUNT(*) FROM attempts WHERE fingerprint = ?", {fingerprint}) != 0;
}

}  // namespace sdcwatch::fleet
