// One try at a queued task, and the schedule of further tries.

#include "tasks.hpp"

#include <sdcwatch/evidence/control.hpp>

#include "programs.hpp"
#include "site/fleet/ingest/ingest.hpp"
#include "site/fleet/ledger/tasks.hpp"

namespace sdcwatch::fleet {
namespace {

/// Tries one replay or diagnostics task.
class TaskRunner {
 public:
  TaskRunner(Database& ledger, const Settings& settings, Task task)
      : ledger_(ledger), settings_(settings), task_(std::move(task)) {}

  /// Returns the journal's entry if the task has ended with one.
  std::optional<JournalEntry> run() {
    if (task_.kind == "replay") {
      replay();
    } else {
      diagnose_node();
    }
    return entry_;
  }

 private:
  static constexpr std::int64_t kMaxTries = 8;

  void replay() {
    const RunSource source = source_of_run(ledger_, task_.run);
    const Card card = load_card(ledger_, task_.card);
    const Time last_finding_at = last_finding_in_run(ledger_, task_.card, task_.run);
    if (last_finding_at <= std::max(card.repaired_at, now() - days(settings_.rules.stale_days)) ||
        card.state >= State::kInRepair || card.node != task_.node)
      return end("dropped", "its evidence no longer counts, or the card has left");
    if (settings_.launcher.empty()) return;
    if (!begin()) return;
    const Replayed replayed = run_replays(
        settings_, {"diagnose", source.folder, "--job=" + source.job, "--suspect=" + task_.run},
        source.family);
    try {
      if (!replayed.verdict.empty()) {
        Ingested ignored;
        Trust trust(settings_, task_.run);
        ingest(ledger_, trust, source.folder, source.job, ignored);
        task_.stage = replayed.verdict;
        return end(replayed.verdict, replayed.detail, replayed.captures);
      }
      // There may have been no capture. Ask the job for one, in case it is still running.
      if (task_.attempts == 1 && !factory_for(settings_, source.family).empty()) {
        const cli::Evidence evidence(source.folder);
        detail::EvidenceFolder files(evidence.path(), source.job);
        files.refresh();
        detail::ControlFile(evidence.path(), files.attempts().back()[0]->identity)
            .append("suspect", static_cast<std::uint64_t>(source.rank));
        evidence.sync();
      }
    } catch (const LedgerError&) {
      throw;
    } catch (const std::runtime_error& error) {
      return try_later(error.what());
    }
    try_later(replayed.detail);
  }

  void diagnose_node() {
    const Node node = load_node(ledger_, task_.node);
    if (settings_.diagnostics.empty() || node.state != State::kQuarantined) return end({}, {});
    if (settings_.scheduler != "none" && node.marked_at < node.since) return;
    if (!begin()) return;
    const SiteCommandResult result =
        run_site_command(settings_, settings_.diagnostics, task_.node, task_.card);
    if (result.status == cli::kTryAgain || cli::is_interrupted) return try_later(result.summary);
    end(result.status == 0 ? "passed" : "failed", result.summary);
  }

  /// Counts a try, or ends the task and returns false if none is left. The count is stored before
  /// the task runs, so that a task which crashes the service is not tried for ever.
  bool begin() {
    if (task_.attempts >= kMaxTries) {
      end("failed", "it was interrupted on every try");
      return false;
    }
    ++task_.attempts;
    update_task(ledger_, task_);
    return true;
  }

  void try_later(const std::string& why) {
    if (cli::is_interrupted) return;
    if (task_.attempts == kMaxTries) return end("failed", why);
    // At the default interval, the tries span three days.
    const auto pause = static_cast<Time>(static_cast<double>(seconds(settings_.interval_seconds)) *
                                         std::pow(4, task_.attempts));
    JournalEntry entry = entry_of("postponed", why, {});
    entry.occasion = "postponed " + task_.key;
    task_.due_at = now() + pause;
    update_task(ledger_, task_, entry, now());
  }

  /// Ends the task. An empty `outcome` leaves no entry in the journal.
  void end(const std::string& outcome, const std::string& reason, const Words& evidence = {}) {
    if (!outcome.empty()) entry_ = entry_of(outcome, reason, evidence);
    task_.due_at = 0;
    update_task(ledger_, task_, entry_, now());
  }

  [[nodiscard]] JournalEntry entry_of(const std::string& outcome, const std::string& reason,
                                      const Words& evidence) const {
    return {.kind = task_.kind,
            .subject = task_.card,
            .node = task_.node,
            .outcome = outcome,
            .reason = cli::without_secrets(reason),
            .evidence = evidence,
            .is_alert = outcome == "failed"};
  }

  Database& ledger_;
  const Settings& settings_;
  Task task_;
  std::optional<JournalEntry> entry_;
};

}  // namespace

std::vector<JournalEntry> run_tasks(Database& ledger, const Settings& settings) {
  std::vector<JournalEntry> entries;
  if (!ledger.try_lock("tasks")) return entries;
  for (Task& task : load_due_tasks(ledger, /*remedies=*/false, now())) {
    if (cli::is_interrupted) break;
    if (std::optional<JournalEntry> entry = TaskRunner(ledger, settings, std::move(task)).run())
      entries.push_back(std::move(*entry));
  }
  return entries;
}

}  // namespace sdcwatch::fleet
