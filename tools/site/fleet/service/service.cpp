// The service's threads. The main thread ingests, applies the policy, dispatches and publishes
// metrics. Tasks, remedies and alerts have a thread each. Every thread has its own connection to
// the ledger, and they communicate only through the ledger and `is_leader_`.

#include "service.hpp"

#include "alerts.hpp"
#include "common/metrics_server.hpp"
#include "job/status/views.hpp"
#include "metrics.hpp"
#include "site/fleet/diagnostics/tasks.hpp"
#include "site/fleet/dispatch/dispatch.hpp"
#include "site/fleet/ingest/ingest.hpp"
#include "site/fleet/remedies/remedies.hpp"

namespace sdcwatch::fleet {
namespace {

bool is_log_json = false;

void log_line(const std::string& text) {
  const std::string line = cli::without_secrets(text);
  fmt::print(stderr, "{}\n",
             is_log_json ? cli::serialise({{"format", 1}, {"at", date_of(now())}, {"text", line}})
                         : date_of(now()) + ' ' + cli::for_terminal(line));
}

/// Runs one thread's work again and again on its own connection, which it opens anew after any
/// failure.
class RepeatedWork {
 public:
  explicit RepeatedWork(const Settings& settings) : settings_(settings) {}

  /// Runs `work` once, and returns false if it has thrown. The lines that it returns, or its error,
  /// are logged unless the last run gave them too.
  bool run(const std::function<Words(Database&)>& work) {
    Words lines;
    try {
      if (!ledger_) ledger_ = open_ledger(settings_.ledger, true);
      lines = work(*ledger_);
    } catch (const std::exception& error) {
      lines = {error.what()};
      ledger_.reset();
    }
    for (const std::string& line : lines) {
      if (!logged_.contains(line) && !cli::is_interrupted) log_line(line);
    }
    logged_ = {lines.begin(), lines.end()};
    return ledger_ != nullptr;
  }

  /// Closes the connection, which frees its locks for another instance.
  void disconnect() { ledger_.reset(); }

  void sleep(const std::stop_token& stop = {}) const {
    using namespace std::chrono;
    const auto until = steady_clock::now() + duration<double>(settings_.interval_seconds);
    while (!cli::is_interrupted && !stop.stop_requested() && steady_clock::now() < until)
      std::this_thread::sleep_for(milliseconds(10));
  }

 private:
  const Settings& settings_;
  std::unique_ptr<Database> ledger_;
  std::set<std::string> logged_;
};

class Service {
 public:
  explicit Service(const Settings& settings) : settings_(settings), ingester_(settings) {
    if (settings.listen.empty()) return;
    server_.emplace(settings.listen);
    log_line(fmt::format("metrics are on port {}", server_->port()));
  }

  void run() {
    // Replays take minutes, and a webhook may hang. Neither may delay taking a bad node out.
    const std::jthread tasks = start_background([&](Database& ledger) {
      if (settings_.act) run_tasks(ledger, settings_);
      return Words();
    });
    const std::jthread remedies = start_background([&](Database& ledger) {
      if (settings_.act) run_remedies(ledger, settings_);
      return Words();
    });
    const std::jthread alerts = start_background([&](Database& ledger) {
      const std::string failure = send_alerts(ledger, settings_);
      return failure.empty() ? Words() : Words{failure};
    });
    for (RepeatedWork repeated(settings_); !cli::is_interrupted;) {
      Metrics metrics;
      pass_ = {};
      const bool is_up = repeated.run([&](Database& ledger) { return pass(ledger, metrics); });
      if (!is_up) {
        metrics = {};
        is_leader_ = false;
      }
      publish(metrics, is_up);
      if (!is_up || !pass_.progress.is_behind) repeated.sleep();
    }
  }

 private:
  struct Pass {
    Ingester::Progress progress;
    std::int64_t pending = 0;
    bool is_scheduler_up = true;
  };

  /// Starts a thread that repeats `work` while this instance leads.
  std::jthread start_background(const std::function<Words(Database&)>& work) {
    return std::jthread([this, work](const std::stop_token& stop) {
      for (RepeatedWork repeated(settings_); !cli::is_interrupted && !stop.stop_requested();
           repeated.sleep(stop)) {
        if (is_leader_) {
          repeated.run(work);
        } else {
          repeated.disconnect();
        }
      }
    });
  }

  /// One pass of the main thread. Returns the lines to log. A standby only collects metrics.
  Words pass(Database& ledger, Metrics& metrics) {
    is_leader_ = ledger.try_lock("serve");
    Words lines{!is_leader_     ? "another instance leads, so this one stands by"
                : settings_.act ? "this instance leads, and acts"
                                : "this instance leads, in a dry run"};
    if (!logged_entry_ || !is_leader_) logged_entry_ = last_entry_id(ledger);
    Plan plan;
    if (is_leader_) {
      pass_.progress = ingester_.follow(ledger);
      lines.insert(lines.end(), pass_.progress.problems.begin(), pass_.progress.problems.end());
      plan = apply_policy(ledger, settings_.rules, now());
      for (const JournalEntry& entry : entries_after(ledger, *logged_entry_)) {
        if (entry.kind != "action") log_line(as_text(entry));
        logged_entry_ = entry.id;
      }
      tell_scheduler(ledger, lines);
    } else {
      plan = preview_policy(ledger, settings_.rules, now());
    }
    ledger.transact(Database::Access::kRead, [&] { metrics.add_ledger(ledger, settings_, plan); });
    return lines;
  }

  void tell_scheduler(Database& ledger, Words& lines) {
    try {
      for (const Action& action : dispatch(ledger, settings_)) {
        lines.push_back(as_text(action));
        pass_.pending += action.outcome != "done" && action.outcome != "remark" ? 1 : 0;
      }
    } catch (const SchedulerError& error) {
      lines.emplace_back(error.what());
      pass_.is_scheduler_up = false;
    }
  }

  void publish(Metrics& metrics, bool is_ledger_up) {
    metrics.gauge("ledger_up", "1 if the last pass could use the ledger.", is_ledger_up ? 1 : 0);
    metrics.gauge("leader", "1 if this instance leads.", is_leader_ ? 1 : 0);
    metrics.gauge("acting", "0 in a dry run.", settings_.act ? 1 : 0);
    metrics.gauge("last_pass_timestamp_seconds", "When the last pass ended.", now() / 1000);
    if (is_leader_) {
      metrics.gauge("scheduler_up", "0 if the last pass could not read the scheduler.",
                    pass_.is_scheduler_up ? 1 : 0);
      metrics.gauge("pending_actions", "What the scheduler should have been told, and was not.",
                    pass_.pending);
      metrics.gauge("live_jobs", "Jobs whose evidence is being followed.", pass_.progress.live);
      metrics.gauge("unreadable_folders",
                    "Evidence folders that cannot be read, or trusted, in full.",
                    std::ssize(pass_.progress.problems));
    }
    if (server_) server_->publish(metrics.page() + cli::metrics_of(pass_.progress.jobs));
  }

  const Settings& settings_;
  Ingester ingester_;
  std::optional<cli::MetricsServer> server_;
  std::atomic<bool> is_leader_ = false;
  std::optional<std::int64_t> logged_entry_;
  Pass pass_;
};

}  // namespace

void serve(const Settings& settings, bool logs_json) {
  is_log_json = logs_json;
  cli::install_signal_handlers();
  Service(settings).run();
}

}  // namespace sdcwatch::fleet
