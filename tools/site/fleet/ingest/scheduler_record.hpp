#pragma once

// Asks the scheduler where an owner's jobs have run, and remembers the answers, since a scheduler
// soon forgets a job that has ended.

#include "site/fleet/clock.hpp"
#include "site/fleet/dispatch/scheduler.hpp"

namespace sdcwatch::fleet {

/// The scheduler's record of jobs and nodes. `trust.command`, if it is set, answers for the jobs.
class SchedulerRecord {
 public:
  /// Where one owner has had jobs within `stale_days`.
  struct Usage {
    std::map<std::string, Time> nodes;  ///< When the scheduler last listed each.
    std::set<std::string> denied;       ///< Nodes that were asked for, and not listed.
    Time asked_at = 0;
    std::string failure;  ///< Why the last question got no answer, or empty.
  };

  explicit SchedulerRecord(const Settings& settings) : settings_(settings) {}

  /// Asks the scheduler if one of the `claimed` nodes is new. It asks again for a node that was
  /// denied after `patience_seconds`, and for the others after an hour.
  const Usage& usage_of(const std::string& owner, const std::set<std::string>& claimed) {
    Usage& usage = usage_[owner];
    const Time age = now() - usage.asked_at;
    if (age >= seconds(settings_.patience_seconds)) usage.denied.clear();
    const auto is_in_question = [&](const std::string& node) {
      return usage.nodes.contains(node) ? age >= kHour : !usage.denied.contains(node);
    };
    if (std::ranges::none_of(claimed, is_in_question)) return usage;
    usage.asked_at = now();
    usage.failure.clear();
    try {
      for (const std::string& node : ask_for_nodes(owner)) usage.nodes[node] = usage.asked_at;
    } catch (const SchedulerError& error) {
      usage.failure = error.what();
    }
    std::erase_if(usage.nodes, [&](const auto& node) {
      return usage.asked_at - node.second > days(settings_.rules.stale_days);
    });
    for (const std::string& node : claimed) {
      if (!usage.nodes.contains(node)) usage.denied.insert(node);
    }
    return usage;
  }

  /// Whether the scheduler says that it has no such node. The answer holds for `patience_seconds`.
  bool is_gone(const std::string& node) {
    if (settings_.scheduler == "none" || !is_host_name(node)) return false;
    auto& [asked_at, is_unknown] = absences_[node];
    if (now() - asked_at < seconds(settings_.patience_seconds)) return is_unknown;
    asked_at = now();
    try {
      const std::unique_ptr<Scheduler> scheduler = make_scheduler(settings_);
      scheduler->read_nodes({node});
      is_unknown = !scheduler->steps_to({.id = node}, Mark::kNone);
    } catch (const SchedulerError&) {
      is_unknown = false;
    }
    return is_unknown;
  }

 private:
  /// Throws `SchedulerError`.
  [[nodiscard]] Words ask_for_nodes(const std::string& owner) const {
    if (!is_host_name(owner)) throw SchedulerError("that is not a plain name");
    const std::unique_ptr<Scheduler> scheduler = make_scheduler(settings_);
    if (settings_.trust_command.empty()) return scheduler->nodes_used_by(owner);
    return words_in(
        scheduler->execute({"run trust.command", settings_.trust_command + Words{owner}}));
  }

  const Settings& settings_;
  std::map<std::string, Usage> usage_;                     ///< By owner.
  std::map<std::string, std::pair<Time, bool>> absences_;  ///< By node: when asked, and the answer.
};

}  // namespace sdcwatch::fleet
