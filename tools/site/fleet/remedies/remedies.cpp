// A remedy is a task that moves through three stages:
//
// "": requeue the job that hung, if there is one.
// "vacate": wait for the node's jobs to end; for ECC errors, then reset the GPU or reboot.
// "test": run the acceptance test, and release the card.
//
// The next stage is stored before a command runs, so after a crash only the test is repeated.

#include "remedies.hpp"

#include "site/fleet/clock.hpp"
#include "site/fleet/diagnostics/programs.hpp"
#include "site/fleet/inventory/inventory.hpp"
#include "site/fleet/ledger/incidents.hpp"
#include "site/fleet/ledger/tasks.hpp"
#include "site/fleet/policy/remedy_rules.hpp"

namespace sdcwatch::fleet {
namespace {

/// Advances one remedy. Each stage's function returns whether the next stage may start now.
class RemedyRunner {
 public:
  RemedyRunner(Database& ledger, const Settings& settings, Task task,
               std::vector<JournalEntry>& entries)
      : ledger_(ledger),
        settings_(settings),
        task_(std::move(task)),
        entries_(entries),
        scheduler_(make_scheduler(settings)) {}

  void run() {
    while (!cli::is_interrupted && may_continue()) {
      const bool has_moved = task_.stage.empty()       ? requeue()
                             : task_.stage == "vacate" ? vacate()
                                                       : test();
      if (!has_moved || task_.due_at == 0 || task_.due_at > now()) return;
    }
  }

  /// Raises one alert for an error that may pass. The remedy stays queued.
  void report_failure(const std::string& why) {
    JournalEntry entry = entry_of("postponed", why);
    entry.occasion = "postponed " + task_.key;
    entry.is_alert = true;
    commit_entry(ledger_, entry, now());
  }

 private:
  [[nodiscard]] const std::string& remedy() const noexcept { return task_.run; }

  /// Whether the policy still wants this remedy, and the scheduler holds the node back. New
  /// evidence or a guard may come between any two stages. Ends the remedy if it is no longer
  /// wanted.
  bool may_continue() {
    node_ = load_node(ledger_, task_.node);
    const Card card = load_card(ledger_, task_.card);
    Plan plan = preview_policy(ledger_, settings_.rules, now());
    if (plan.remedies[task_.card] != task_.key) {
      const bool is_stranded =
          plan.remedies[task_.card].empty() && is_out(card.state) && card.state < State::kInRepair;
      return end(is_stranded ? "escalated" : "dropped",
                 "the card's evidence or its state has changed");
    }
    if (load_breaker(ledger_).tripped_at != 0 || !plan.trip.empty() || node_.state < card.state ||
        node_.state == State::kInRepair || node_.removed_at == 0 || !is_host_name(node_.id))
      return false;
    scheduler_->read_nodes({node_.id});
    return scheduler_->has_own_hold(node_.id) ||
           wait("the scheduler does not hold the node back for sdcwatch alone");
  }

  /// Raises one alert for each cause of a wait, once the node has been out for `wait_minutes`.
  /// Returns false, so that a stage can return its result.
  bool wait(const std::string& why) {
    if (now() - node_.since < hours(settings_.wait_minutes / 60)) return false;
    JournalEntry entry = entry_of("postponed", "it is still waiting, since " + why);
    entry.occasion = fmt::format("waiting {} {}", task_.key, why);
    entry.is_alert = true;
    commit_entry(ledger_, entry, now());
    return false;
  }

  /// The job whose hang took the card out within the last day, or "".
  std::string hung_job() {
    return settings_.rules.remedies_timeout ? last_hung_job(ledger_, task_.card, now() - kDay) : "";
  }

  bool requeue() {
    enter_stage("vacate");
    const std::string job = hung_job();
    if (job.empty() || settings_.requeue.empty()) return true;
    const SiteCommandResult result =
        run_site_command(settings_, settings_.requeue, task_.node, task_.card, job);
    if (result.status != 0)
      return end("escalated", fmt::format("cannot requeue job {}: {}", job, result.summary));
    log_step("requeued", "job " + job);
    return true;
  }

  bool vacate() {
    const bool is_vacant = scheduler_->is_vacant(task_.node);
    if (const std::string job = hung_job(); !job.empty() && settings_.requeue.empty()) {
      for (const SchedulerStep& step : scheduler_->steps_to_requeue(task_.node, job)) {
        if (step.words.empty()) continue;
        static_cast<void>(scheduler_->execute(step));
        log_step("requeued", "job " + job);
      }
    }
    if (!is_vacant) return wait("work is left on the node");
    if (was_remedied_recently())
      return end("escalated",
                 fmt::format("it had a remedy within {:g} days, so a person should look",
                             settings_.repeat_days));
    if (remedy() == "ecc") return restart();
    enter_stage("test", remedy() == "throttling" ? settings_.cool_minutes : 0);
    log_step("vacated", "no job is left on the node");
    return true;
  }

  bool was_remedied_recently() {
    const Time since = now() - days(settings_.repeat_days);
    return std::ranges::any_of(incidents_of(ledger_, task_.card), [&](const Incident& earlier) {
      return earlier.outcome == "remediated" && earlier.closed_at > since && earlier.is_failure();
    });
  }

  /// Why resetting the one GPU will not do, or "" if it will.
  std::string reboot_reason() {
    if (task_.card.ends_with('/')) return "the GPU is not known";
    for (const auto& [check, site, detail] : findings_since_reset(ledger_, task_.card)) {
      if (is_recovery_advice(check, site) &&
          cli::lower_case(detail).find("reboot") != std::string::npos)
        return "the driver asks for a reboot";
    }
    const std::string generation = generation_of(model_of(ledger_, task_.node, task_.card));
    if (cli::is_among(generation, {"Pascal", "Volta", "Turing"}))
      return generation + " GPUs reset only with their NVLink peers";
    return settings_.reset.empty() ? "remedies.reset is not set" : "";
  }

  /// Resets the GPU, and reboots the node if a reset will not do or has failed.
  bool restart() {
    std::string why = reboot_reason();
    for (const bool reboots : {false, true}) {
      if (!reboots && !why.empty()) continue;
      if (reboots && settings_.reboot.empty())
        return end("escalated", why + ", and remedies.reboot is not set");
      enter_stage("test", reboots ? settings_.reboot_minutes : 0);
      const SiteCommandResult result = run_site_command(
          settings_, reboots ? settings_.reboot : settings_.reset, task_.node, task_.card);
      if (result.status == cli::kTryAgain) {
        enter_stage("vacate");
        return wait("its command asks to be run later");
      }
      if (result.status == 0) {
        log_step(reboots ? "rebooted" : "reset", reboots ? why : result.summary);
        return true;
      }
      if (cli::is_interrupted) return false;
      why = fmt::format("the {} has failed: {}", reboots ? "reboot" : "reset", result.summary);
    }
    return end("escalated", why);
  }

  bool test() {
    constexpr std::int64_t kMostTries = 30;
    if (settings_.acceptance.empty())
      return end("escalated", "tests.acceptance is not set, so a person must test and release it");
    // Wait for the node's other cards to be reset, since their errors would fail the test.
    if (has_pending_reset(ledger_, task_.node))
      return wait("another card of the node awaits its reset");
    const Time began = now();
    const SiteCommandResult result =
        run_site_command(settings_, settings_.acceptance, task_.node, task_.card);
    if (cli::is_interrupted) return false;
    // Only the statuses 0 and 1 are verdicts. A node that is still booting gives another.
    if (result.status != 0 && result.status != 1 && ++task_.attempts < kMostTries) {
      enter_stage("test", 6 * settings_.interval_seconds / 60);
      return false;
    }
    commit_entry(ledger_,
                 {.kind = "test",
                  .subject = task_.card,
                  .node = task_.node,
                  .outcome = result.status == 0 ? "passed" : "failed",
                  .reason = cli::without_secrets(result.summary),
                  .actor = std::string(kRemedyActor)},
                 began);
    if (result.status != 0) return end("escalated", "it has failed its test: " + result.summary);
    if (!may_continue()) return false;
    try {
      release(ledger_, {task_.card, {}, std::string(kRemedyActor), now(), true, remedy()});
    } catch (const LedgerError& refusal) {
      return end("escalated", refusal.what());
    }
    return end("released", "it has passed its test");
  }

  void enter_stage(const std::string& stage, double pause_minutes = 0) {
    task_.stage = stage;
    task_.due_at = now() + hours(pause_minutes / 60);
    update_task(ledger_, task_);
  }

  [[nodiscard]] JournalEntry entry_of(const std::string& outcome, const std::string& reason) const {
    return {.kind = "remedy",
            .subject = task_.card,
            .node = task_.node,
            .outcome = outcome,
            .reason = cli::without_secrets(reason),
            .evidence = {remedy()},
            .at = now(),
            .is_alert = outcome == "escalated"};
  }

  void log_step(const std::string& outcome, const std::string& reason) {
    commit_entry(ledger_, entries_.emplace_back(entry_of(outcome, reason)), now());
  }

  /// Ends the remedy. Returns false, so that a stage can return its result.
  bool end(const std::string& outcome, const std::string& reason) {
    task_.due_at = 0;
    update_task(ledger_, task_, entries_.emplace_back(entry_of(outcome, reason)), now());
    return false;
  }

  Database& ledger_;
  const Settings& settings_;
  Task task_;
  std::vector<JournalEntry>& entries_;
  std::unique_ptr<Scheduler> scheduler_;
  Node node_;
};

}  // namespace

std::vector<JournalEntry> run_remedies(Database& ledger, const Settings& settings) {
  std::vector<JournalEntry> entries;
  if (settings.scheduler == "none" || !ledger.try_lock("remedies")) return entries;
  for (Task& task : load_due_tasks(ledger, /*remedies=*/true, now())) {
    RemedyRunner runner(ledger, settings, std::move(task), entries);
    try {
      runner.run();
    } catch (const SchedulerError& error) {
      runner.report_failure(error.what());
    }
  }
  return entries;
}

}  // namespace sdcwatch::fleet
