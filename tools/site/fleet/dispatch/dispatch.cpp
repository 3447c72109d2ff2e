// Reconciles each node with the scheduler, and journals each command before it runs.

#include "dispatch.hpp"

#include "scheduler.hpp"
#include "site/fleet/clock.hpp"
#include "site/fleet/ledger/journal.hpp"

namespace sdcwatch::fleet {
namespace {

/// One pass over the nodes that need a mark in the scheduler, or still carry one.
class Dispatcher {
 public:
  Dispatcher(Database& ledger, const Settings& settings, bool act)
      : ledger_(ledger), settings_(settings), act_(act), scheduler_(make_scheduler(settings)) {}

  /// `unstored` holds decisions to treat as made, although the ledger lacks them.
  std::vector<Action> run(const Plan& unstored) {
    // A node that this ledger never marked is never touched, whatever marks it has.
    std::vector<Node> nodes = load_affected_nodes(ledger_);
    for (const Decision& decision : unstored.decisions) {
      if (!decision.is_of_node) continue;
      const auto known = std::ranges::find(nodes, decision.node, &Node::id);
      Node& node = known != nodes.end() ? *known : nodes.emplace_back(Node{decision.node});
      node.state = decision.to;
      node.reason = decision.reason;
    }
    std::erase_if(nodes, [&](const Node& node) {
      return mark_of(node) == Mark::kNone && node.marked_at == 0;
    });
    std::ranges::stable_sort(nodes, std::greater{}, &Node::state);
    Words names;
    for (const Node& node : nodes) {
      if (is_host_name(node.id)) names.push_back(node.id);
    }
    if (!names.empty()) scheduler_->read_nodes(names);
    read_limits(nodes);
    is_tripped_ = is_tripped_ || !unstored.trip.empty();
    for (const Node& node : nodes) {
      try {
        if (!cli::is_interrupted) reconcile(node);
      } catch (const SchedulerError& error) {
        report_failure(node, error.what());
      }
    }
    return std::move(actions_);
  }

 private:
  [[nodiscard]] Mark mark_of(const Node& node) const {
    if (is_out(node.state)) return node.state == State::kDerated ? Mark::kClosed : Mark::kEmptied;
    return node.state != State::kHealthy && settings_.avoid_watched ? Mark::kAvoided : Mark::kNone;
  }

  static bool is_removed_by_policy(const Node& node) {
    return is_out(node.state) && node.state != State::kInRepair;
  }

  /// Works out how many more nodes may be taken out in this hour. The policy has the same limit,
  /// but its decisions pile up in a dry run or while the scheduler is unreachable.
  void read_limits(const std::vector<Node>& nodes) {
    const Breaker breaker = load_breaker(ledger_);
    const Time since = std::max(now() - kHour, breaker.reset_at);
    is_tripped_ = breaker.tripped_at != 0;
    removals_left_ = settings_.rules.most_per_hour(count_nodes(ledger_)) -
                     std::ranges::count_if(nodes, [&](const Node& node) {
                       return is_removed_by_policy(node) && node.removed_at > since;
                     });
  }

  /// The steps that give the node its mark, or nothing if the scheduler has no such node. A node is
  /// closed even if its jobs cannot be listed.
  std::optional<std::vector<SchedulerStep>> steps_for(const Node& node, Mark mark) {
    auto steps = scheduler_->steps_to(node, mark);
    if (!steps || mark != Mark::kEmptied || nodes_with_unlisted_jobs_.contains(node.id))
      return steps;
    try {
      std::ranges::move(scheduler_->steps_to_empty(node.id), std::back_inserter(*steps));
    } catch (const SchedulerError& error) {
      nodes_with_unlisted_jobs_.insert(node.id);
      report_failure(node, error.what());
    }
    return steps;
  }

  void reconcile(const Node& node) {
    if (!is_host_name(node.id))
      throw SchedulerError("its name is not a valid host name, so it is not sent to the scheduler");
    const Mark mark = mark_of(node);
    const auto steps = steps_for(node, mark);
    if (!steps && mark != Mark::kNone)
      throw SchedulerError(
          "the scheduler has no such node; have jobs set SDCWATCH_NODE_ID to its name there");
    if (is_removed_by_policy(node) && node.removed_at == 0 &&
        (is_tripped_ || removals_left_-- <= 0)) {
      actions_.push_back(
          {node.id, is_tripped_ ? "the breaker has tripped" : "the limit for this hour is reached",
           "waiting"});
      return;
    }
    bool has_commands = false;
    for (const SchedulerStep& step : steps.value_or(std::vector<SchedulerStep>())) {
      has_commands = has_commands || !step.words.empty();
      if (step.words.empty() || !act_)
        actions_.push_back({node.id, step.what, step.words.empty() ? "remark" : "planned"});
      if (step.is_alert) raise_alert(node, step.what);
    }
    if (!act_ || !record_mark(node, mark) || (has_commands && !execute_steps(node, mark)) ||
        nodes_with_unlisted_jobs_.contains(node.id))
      return;
    // The node is as it should be. Close the actions that a process left unfinished when it died.
    if (mark != Mark::kNone && unfinished_actions(ledger_, node.id).empty()) return;
    ledger_.transact(Database::Access::kWrite, [&] {
      finish_actions(ledger_, node.id, "reached");
      if (mark == Mark::kNone) clear_mark(ledger_, node.id);
    });
  }

  /// Stores the mark before the scheduler is told, so that no mark can exist that the ledger does
  /// not know of. Returns false if the node's state has changed meanwhile.
  bool record_mark(const Node& node, Mark mark) {
    if (mark == Mark::kNone || node.marked_at >= node.since) return true;
    const Time at = std::max(now(), node.since);
    const Time removed_at = !is_out(node.state) ? 0 : node.removed_at != 0 ? node.removed_at : at;
    bool is_same = false;
    ledger_.transact(Database::Access::kWrite,
                     [&] { is_same = store_mark(ledger_, node, at, removed_at); });
    return is_same;
  }

  /// Reads the node again and runs its steps. Others change nodes too, so after a failure the steps
  /// are planned anew, up to three times. Returns whether they all succeeded.
  bool execute_steps(const Node& node, Mark mark) {
    constexpr int kTries = 3;
    Words failures;
    for (int tries = 0; tries < kTries && (tries == 0 || !failures.empty()); ++tries) {
      failures.clear();
      scheduler_->read_nodes({node.id});
      for (const SchedulerStep& step :
           steps_for(node, mark).value_or(std::vector<SchedulerStep>())) {
        try {
          if (!step.words.empty()) execute(node, step);
        } catch (const SchedulerError& error) {
          failures.emplace_back(error.what());
          // Move no job if the node could not be closed, since the job might land on it again.
          if (!step.moves_job) break;
        }
      }
    }
    for (const std::string& failure : failures) report_failure(node, failure);
    return failures.empty();
  }

  /// Journals a step, runs it, and marks it done. Writing first also proves that the connection,
  /// and so the dispatch lock, still holds.
  void execute(const Node& node, const SchedulerStep& step) {
    ledger_.transact(Database::Access::kWrite, [&] {
      if (std::ranges::count(unfinished_actions(ledger_, node.id), step.what,
                             &JournalEntry::reason) == 0)
        append_entry(ledger_,
                     {.kind = "action",
                      .subject = node.id,
                      .node = node.id,
                      .outcome = "begun",
                      .reason = step.what,
                      .actor = settings_.scheduler},
                     now());
    });
    static_cast<void>(scheduler_->execute(step));
    ledger_.transact(Database::Access::kWrite,
                     [&] { finish_actions(ledger_, node.id, "done", step.what); });
    actions_.push_back({node.id, step.what, "done"});
  }

  void report_failure(const Node& node, const std::string& why) {
    actions_.push_back({node.id, why, "failed"});
    raise_alert(node, why);
  }

  /// Raises one alert for each kind of trouble on the node, while its state lasts.
  void raise_alert(const Node& node, const std::string& why) {
    if (!act_ || cli::is_interrupted) return;
    commit_entry(ledger_,
                 {.kind = "warning",
                  .subject = node.id,
                  .node = node.id,
                  .outcome = "dispatch",
                  .reason = cli::without_secrets(why),
                  .actor = settings_.scheduler,
                  .is_alert = true,
                  .occasion = cli::as_utf8(fmt::format("dispatch {} {} {}", node.since, node.id,
                                                       why.substr(0, why.find(':'))))},
                 now());
  }

  Database& ledger_;
  const Settings& settings_;
  bool act_;
  std::unique_ptr<Scheduler> scheduler_;
  bool is_tripped_ = false;
  std::int64_t removals_left_ = 0;
  std::set<std::string> nodes_with_unlisted_jobs_;
  std::vector<Action> actions_;
};

}  // namespace

std::vector<Action> dispatch(Database& ledger, const Settings& settings) {
  if (settings.scheduler == "none") return {};
  if (settings.act && !ledger.try_lock("dispatch"))
    return {{"", "another instance is updating the scheduler", "waiting"}};
  return Dispatcher(ledger, settings, settings.act).run({});
}

std::vector<Action> preview(Database& ledger, const Settings& settings, const Plan& plan) {
  return settings.scheduler == "none" ? std::vector<Action>()
                                      : Dispatcher(ledger, settings, false).run(plan);
}

}  // namespace sdcwatch::fleet
