// A remedy's stages are: requeue, vacate, restart (for ECC errors), test. The stage is stored
// before each command runs, so a crash repeats none but the test.

#include "remedies.hpp"

#include "site/fleet/clock.hpp"
#include "site/fleet/diagnostics/programs.hpp"
#include "site/fleet/inventory/inventory.hpp"
#include "site/fleet/ledger/incidents.hpp"
#include "site/fleet/policy/remedies.hpp"

namespace sdcwatch::fleet {
namespace {

class Cure {
 public:
  Cure(Database& ledger, const Settings& settings, Task task, std::vector<Note>& notes)
      : ledger_(ledger),
        settings_(settings),
        task_(std::move(task)),
        notes_(notes),
        scheduler_(make_scheduler(settings)) {}

  void run() {
    while (!cli::is_interrupted && may_go_on()) {
      const bool has_moved = task_.stage.empty()       ? requeue()
                             : task_.stage == "vacate" ? vacate()
                                                       : test();
      if (!has_moved || due_at_ == 0 || due_at_ > now()) return;
    }
  }

  /// For an error that may pass.
  void complain(const std::string& why) {
    Note note = note_of("postponed", why);
    note.occasion = "postponed " + task_.key;
    note.is_alert = true;
    keep_note(ledger_, note, now());
  }

 private:
  static constexpr int kTryLater = 75;  // EX_TEMPFAIL

  [[nodiscard]] const std::string& remedy() const noexcept { return task_.run; }

  /// New evidence or a guard may come between any two stages.
  bool may_go_on() {
    node_ = load_nodes(ledger_, "id = ?", {task_.node}).at(0);
    const Card card = load_cards(ledger_, "id = ?", {task_.card}).at(0);
    Plan plan = foresee(ledger_, settings_.rules, now());
    if (plan.remedies[task_.card] != task_.key) {
      const bool is_stranded =
          plan.remedies[task_.card].empty() && is_out(card.state) && card.state < State::kInRepair;
      return end(is_stranded ? "escalated" : "dropped",
                 "the card's evidence or its state has changed");
    }
    if (load_breaker(ledger_).tripped_at != 0 || !plan.trip.empty() || node_.state < card.state ||
        node_.state == State::kInRepair || node_.removed_at == 0 || !is_host_name(node_.id))
      return false;
    scheduler_->survey({node_.id});
    const auto steps = scheduler_->steps_to(node_, Mark::kClosed);
    return steps && scheduler_->holds_back(node_.id);
  }

  /// Of the hang that the card was taken out for.
  std::string hung_job() {
    std::string job;
    if (!settings_.rules.remedies_timeout) return job;
    ledger_.run(
        "SELECT job FROM flags f JOIN attempts a ON a.id = f.attempt JOIN cards c ON c.id = f.card "
        "WHERE card = ? AND kind = "
        "'hang' AND is_withdrawn = 0 AND last_at > released_at AND last_at > ? AND a.id NOT LIKE "
        "'drill %' ORDER BY last_at",
        {task_.card, now() - kDay}, [&](Row& row) { job = row.text(); });
    return job;
  }

  bool requeue() {
    move_to("vacate");
    const std::string job = hung_job();
    if (job.empty() || settings_.requeue.empty()) return true;
    const SiteResult result =
        run_site_command(settings_, settings_.requeue, task_.node, task_.card, job);
    if (result.status != 0)
      return end("escalated", fmt::format("cannot requeue job {}: {}", job, result.said));
    tell("requeued", "job " + job);
    return true;
  }

  bool vacate() {
    const bool is_vacant = scheduler_->is_vacant(task_.node);
    if (const std::string job = hung_job(); !job.empty() && settings_.requeue.empty()) {
      for (const Step& step : scheduler_->steps_to_requeue(task_.node, job)) {
        static_cast<void>(scheduler_->take(step));
        tell("requeued", "job " + job);
      }
    }
    if (!is_vacant) return false;
    if (has_come_back())
      return end("escalated",
                 fmt::format("it had a remedy within {:g} days, so a person should look",
                             settings_.repeat_days));
    if (remedy() == "ecc") return restart();
    move_to("test", remedy() == "throttling" ? settings_.cool_minutes : 0);
    tell("vacated", "no job is left on the node");
    return true;
  }

  bool has_come_back() {
    const auto earlier =
        load_incidents(ledger_, "card = ? AND outcome = 'remediated' AND closed_at > ?",
                       {task_.card, now() - days(settings_.repeat_days)});
    return std::ranges::any_of(earlier, &Incident::is_failure);
  }

  /// Why a reset of the one GPU will not do, or nothing.
  std::string need_for_reboot() {
    std::string why;
    ledger_.run("SELECT model FROM cards WHERE id = ?", {task_.card}, [&](Row& row) {
      const std::string generation = generation_of(row.text());
      if (cli::is_among(generation, {"Pascal", "Volta", "Turing"}))
        why = generation + " GPUs reset only with their NVLink peers";
    });
    ledger_.run(
        "SELECT check_name, site, detail FROM flags f JOIN cards c ON c.id = f.card WHERE card = ? "
        "AND last_at > reset_at",
        {task_.card}, [&](Row& row) {
          const std::string check = row.text();
          const std::string site = row.text();
          if (is_advice(check, site) &&
              cli::lower_case(row.text()).find("reboot") != std::string::npos)
            why = "the driver asks for a reboot";
        });
    if (task_.card.ends_with('/')) why = "the GPU is not known";
    return settings_.reset.empty() && why.empty() ? "remedies.reset is not set" : why;
  }

  bool restart() {
    std::string why = need_for_reboot();
    for (const bool reboots : {false, true}) {
      if (!reboots && !why.empty()) continue;
      if (reboots && settings_.reboot.empty())
        return end("escalated", why + ", and remedies.reboot is not set");
      move_to("test", reboots ? settings_.reboot_minutes : 0);
      const SiteResult result = run_site_command(
          settings_, reboots ? settings_.reboot : settings_.reset, task_.node, task_.card);
      if (result.status == kTryLater) {
        move_to("vacate");
        return false;
      }
      if (result.status == 0) {
        tell(reboots ? "rebooted" : "reset", reboots ? why : result.said);
        return true;
      }
      if (cli::is_interrupted) return false;
      why = fmt::format("the {} has failed: {}", reboots ? "reboot" : "reset", result.said);
    }
    return end("escalated", why);
  }

  bool test() {
    constexpr std::int64_t kMostTries = 30;
    if (settings_.acceptance.empty())
      return end("escalated", "tests.acceptance is not set, so a person must test and release it");
    // Another card's errors would fail the node's test.
    if (ledger_.number("SELECT COUNT(*) FROM tasks WHERE kind = 'remedy' AND run = 'ecc' AND node "
                       "= ? AND due_at > 0 AND stage <> 'test'",
                       {task_.node}) != 0)
      return false;
    const Time began = now();
    const SiteResult result =
        run_site_command(settings_, settings_.acceptance, task_.node, task_.card);
    if (cli::is_interrupted) return false;
    // Only status 1 is a verdict. A node that boots does not answer.
    if (result.status != 0 && result.status != 1 && ++task_.attempts < kMostTries) {
      move_to("test", 6 * settings_.interval_seconds / 60);
      return false;
    }
    keep_note(ledger_,
              {.kind = "test",
               .subject = task_.card,
               .node = task_.node,
               .outcome = result.status == 0 ? "passed" : "failed",
               .reason = cli::without_secrets(result.said),
               .actor = std::string(kRemedyActor)},
              began);
    if (result.status != 0) return end("escalated", "it has failed its test: " + result.said);
    if (!may_go_on()) return false;
    try {
      release(ledger_, {task_.card, {}, std::string(kRemedyActor), now(), true, remedy()});
    } catch (const LedgerError& refusal) {
      return end("escalated", refusal.what());
    }
    return end("released", "it has passed its test");
  }

  void move_to(const std::string& stage, double pause_minutes = 0) {
    task_.stage = stage;
    due_at_ = now() + hours(pause_minutes / 60);
    ledger_.transact(Database::Access::kWrite, [&] {
      ledger_.run("UPDATE tasks SET stage = ?, due_at = ?, attempts = ? WHERE id = ?",
                  {stage, due_at_, task_.attempts, task_.key});
    });
  }

  [[nodiscard]] Note note_of(const std::string& outcome, const std::string& reason) const {
    return {.kind = "remedy",
            .subject = task_.card,
            .node = task_.node,
            .outcome = outcome,
            .reason = cli::without_secrets(reason),
            .evidence = {remedy()},
            .is_alert = outcome == "escalated",
            .at = now()};
  }

  void tell(const std::string& outcome, const std::string& reason) {
    keep_note(ledger_, notes_.emplace_back(note_of(outcome, reason)), now());
  }

  /// Always false, since nothing follows.
  bool end(const std::string& outcome, const std::string& reason) {
    due_at_ = 0;
    ledger_.transact(Database::Access::kWrite, [&] {
      ledger_.run("UPDATE tasks SET due_at = 0 WHERE id = ?", {task_.key});
      write_note(ledger_, notes_.emplace_back(note_of(outcome, reason)), now());
    });
    return false;
  }

  Database& ledger_;
  const Settings& settings_;
  Task task_;
  std::vector<Note>& notes_;
  std::unique_ptr<Scheduler> scheduler_;
  Node node_;
  Time due_at_ = 1;
};

}  // namespace

std::vector<Note> run_remedies(Database& ledger, const Settings& settings) {
  std::vector<Note> notes;
  if (settings.scheduler == "none" || !ledger.try_lock("remedies")) return notes;
  for (Task& task : load_tasks(ledger, "kind = 'remedy' AND due_at BETWEEN 1 AND ?", {now()})) {
    Cure cure(ledger, settings, std::move(task), notes);
    try {
      cure.run();
    } catch (const SchedulerError& error) {
      cure.complain(error.what());
    }
  }
  return notes;
}

}  // namespace sdcwatch::fleet
