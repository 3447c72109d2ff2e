// Stores the nodes' health reports. Storing one again, or in another order, gives the same ledger.

#include <fmt/ranges.h>

#include "common/failure_modes.hpp"
#include "journal.hpp"
#include "ledger.hpp"

namespace sdcwatch::fleet {
namespace {

/// Makes sure that the node and the card exist. `last_seen` is the time of a card's last work, so a
/// health report updates it only if the card has changed nodes or was retired.
void record_sighting(Database& ledger, const std::string& card, const std::string& node, Time at) {
  ledger.run("INSERT INTO nodes (id) VALUES (?) ON CONFLICT DO NOTHING", {node});
  if (card.empty()) return;
  ledger.run(
      "INSERT INTO cards (id, node, first_seen, last_seen) VALUES (?,?,?,?) ON CONFLICT (id) DO "
      "UPDATE SET node = excluded.node, last_seen = excluded.last_seen WHERE excluded.last_seen > "
      "cards.last_seen AND (cards.node <> excluded.node OR cards.state = 'retired')",
      {card, node, at, at});
}

/// Journals, once a day, the checks that a node's watch cannot run. One fault in a deployment
/// blinds every node, so only the day's first node with those checks raises an alert.
void warn_of_skips(Database& ledger, const health::Report& report, Time at) {
  std::set<std::string> checks;
  for (const health::Result& result : report.results) {
    if (result.status == health::Status::kSkipped && !result.is_optional && result.check != "all")
      checks.insert(result.check);
  }
  if (checks.empty()) return;
  const std::string reason =
      fmt::format("its health watch cannot check {}", fmt::join(checks, ", "));
  const bool is_first =
      ledger.number(
          "SELECT COUNT(*) FROM journal WHERE at >= ? AND outcome = 'unchecked' AND reason = ?",
          {at - at % kDay, reason}) == 0;
  append_entry(ledger,
               {.kind = "warning",
                .subject = report.node,
                .node = report.node,
                .outcome = "unchecked",
                .reason = reason,
                .actor = "health",
                .is_alert = is_first,
                .occasion = fmt::format("unchecked {} {} {}", at / kDay, report.node, reason)},
               at);
}

}  // namespace

void store_report(Database& ledger, const health::Report& report, const std::string& folder,
                  Time now) {
  using health::Status;
  // Times are clamped to `now`, and a report from over an hour ahead updates no finding, so that a
  // node's wrong clock cannot keep evidence fresh.
  constexpr Time kSkew = kHour;
  const auto clamped = [&](Time at) { return std::clamp<Time>(at, 1, now); };
  const std::string attempt = fmt::format("health {} {}", report.layer, report.node);
  ledger.transact(Database::Access::kWrite, [&] {
    if (report.layer != "fabric") record_sighting(ledger, "", report.node, 0);
    for (const std::string& gpu : report.gpus)
      record_sighting(ledger, gpu, report.node, clamped(report.at));
    for (const health::Result& finding : report.results) {
      if (!finding.is_finding()) continue;
      const std::string card = finding.gpu.empty() ? finding.node + '/' : finding.gpu;
      const Strength strength = finding.status == Status::kFailed     ? Strength::kProof
                                : finding.status == Status::kDegraded ? Strength::kWarning
                                                                      : Strength::kSuspicion;
      record_sighting(ledger, card, finding.node, clamped(finding.first_at));
      ledger.run("INSERT INTO attempts VALUES (?,?,?,?,1,1,0,'') ON CONFLICT DO NOTHING",
                 {attempt, "health " + report.layer, attempt, folder});
      // Each hour of a lasting fault adds an event, so that a fault which outlasts a storm counts
      // again.
      const std::int64_t events = std::clamp<std::int64_t>(finding.events, 1, 1 << 30) +
                                  (clamped(finding.last_at) -
                                   std::min(clamped(finding.first_at), clamped(finding.last_at))) /
                                      kHour;
      ledger.run(
          "INSERT INTO flags (finding, card, node, run, attempt, software, rank, strength, "
          "is_placed, events, trials, first_at, last_at, kind, mode, grade, component, check_name, "
          "step, site, detail) VALUES (?,?,?,'',?,'',0,?,1,?,1,?,?,'health',?,?,?,?,0,?,?) ON "
          "CONFLICT (finding, card) DO UPDATE SET events = excluded.events, last_at = "
          "excluded.last_at, detail = excluded.detail WHERE excluded.last_at > flags.last_at AND ? "
          "= 1",
          {finding.id, card, finding.node, attempt, static_cast<std::int64_t>(strength), events,
           clamped(finding.first_at), clamped(finding.last_at),
           std::string(cli::mode_of("health", finding.check, finding.site)),
           finding.is_proof ? "proof" : "suspicion", finding.gpu.empty() ? "node" : "gpu",
           finding.check, finding.site, finding.detail,
           std::int64_t{finding.last_at <= now + kSkew ? 1 : 0}});
      if (finding.is_withdrawn && finding.is_withdrawable())
        ledger.run(
            "UPDATE flags SET is_withdrawn = 1 WHERE finding = ? AND node = ? AND kind = 'health' "
            "AND check_name = ? AND site = ?",
            {finding.id, finding.node, finding.check, finding.site});
    }
    for (const auto& [gpu, model] : report.models)
      ledger.run("UPDATE cards SET model = ? WHERE id = ?", {model, gpu});
    if (report.layer == "watch") warn_of_skips(ledger, report, clamped(report.at));
    if (report.layer != "bootstrap" || report.level != "full") return;
    std::set<std::string> skipped;
    for (const health::Result& result : report.results) {
      if (result.status == Status::kSkipped) skipped.insert(result.check);
    }
    skipped.erase("all");
    append_entry(
        ledger,
        {.kind = "bootstrap",
         .subject = report.node,
         .node = report.node,
         .outcome = std::string(report.verdict()),
         .reason = skipped.empty() ? "" : fmt::format("without {}", fmt::join(skipped, " ")),
         .evidence = report.gpus,
         .actor = "health",
         .occasion = fmt::format("bootstrap {} {}", report.at, report.node)},
        clamped(report.at));
  });
}

}  // namespace sdcwatch::fleet
