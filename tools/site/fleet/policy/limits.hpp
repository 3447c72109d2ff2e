#pragma once

// The policy's last stage: the state of each node.

#include "rules.hpp"

namespace sdcwatch::fleet {

/// Gives each node the state of its worst card, unless the breaker or a limit on the number of
/// nodes that are out forbids it.
class Limits {
 public:
  Limits(FleetState& fleet_state, const Rules& rules, Time now, Plan& plan)
      : fleet_state_(fleet_state), rules_(rules), now_(now), plan_(plan) {}

  /// Adds the nodes' changes, the refusals and the diagnostics tasks to the plan.
  void update() {
    std::vector<Decision> wanted = wanted_changes();
    // Nodes that return come first, since they make room. Then the worst nodes get that room.
    std::ranges::stable_sort(wanted, {}, [&](const Decision& change) {
      return std::tuple(change.to > change.from, -static_cast<int>(change.to),
                        change.to == State::kQuarantined &&
                            fleet_state_.cards.at(change.evidence.at(0)).has_only_drift);
    });
    displaceable_ = displaceable_nodes(wanted);
    nodes_out_ = std::ranges::count_if(fleet_state_.nodes,
                                       [](const auto& node) { return is_out(node.second.state); });
    shared_parts_ = describe_shared_parts(wanted);
    for (const CardFinding& finding : fleet_state_.findings) {
      if (now_ - finding.last_at > kHour || !finding.is_drill()) continue;
      drilled_nodes_.insert(finding.node);
      fleet_state_.removed.erase(finding.node);
    }
    for (Decision& change : wanted) {
      if (!is_allowed(change)) continue;
      nodes_out_ += (is_out(change.to) ? 1 : 0) - (is_out(change.from) ? 1 : 0);
      // Diagnostics would hold the GPUs that a remedy is to reset.
      if (change.to == State::kQuarantined && !plan_.remedies.contains(change.evidence.at(0))) {
        plan_.tasks.push_back({fmt::format("diagnostics {} {}", now_, change.node), "diagnostics",
                               change.evidence.at(0), change.node});
      }
      plan_.decisions.push_back(std::move(change));
    }
  }

 private:
  /// The changes of state that the cards call for, before any limit applies. A node whose bad card
  /// has been taken out goes into repair, to wait for its release.
  std::vector<Decision> wanted_changes() {
    std::map<std::string, Decision> wanted;
    const auto change_for = [&](const std::string& node) -> Decision& {
      const auto known = fleet_state_.nodes.find(node);
      const State from = known != fleet_state_.nodes.end() ? known->second.state : State::kHealthy;
      return wanted
          .try_emplace(node,
                       Decision{true, node, node, from, State::kHealthy, "its cards are healthy"})
          .first->second;
    };
    const auto raise = [&](const std::string& node, State state, const Card& card,
                           std::string_view why) {
      Decision& change = change_for(node);
      if (state <= change.to) return;
      change.to = state;
      change.reason =
          card.id == node + '/' ? std::string(why) : fmt::format("{}: {}", card.id, why);
      change.evidence = {card.id};
    };
    for (const auto& [id, card] : fleet_state_.cards) {
      if (card.state != State::kRetired) {
        raise(card.node, card.state, card, card.reason);
      } else if (card.last_seen > card.since) {
        const std::string why = "it was retired, but has been seen since";
        plan_.warnings.push_back({"retired_card", id, card.node, why, card.since, true});
        raise(card.node, State::kQuarantined, card, why);
      }
    }
    for (const auto& [id, node] : fleet_state_.nodes) {
      change_for(id);
      const auto cause = fleet_state_.cards.find(node.cause);
      if (node.state < State::kQuarantined || cause == fleet_state_.cards.end()) continue;
      const Card& card = cause->second;
      if (card.node != id || (card.state == State::kRetired && card.last_seen <= card.since))
        raise(id, State::kInRepair, card, "it has been taken out, and the node awaits its release");
    }
    std::vector<Decision> changed;
    for (auto& [node, change] : wanted) {
      if (change.to != change.from) {
        changed.push_back(std::move(change));
      } else if (!change.evidence.empty() && has_lost_its_cause(fleet_state_.nodes.at(node))) {
        plan_.new_causes.push_back(std::move(change));
      }
    }
    return changed;
  }

  /// Whether the card that put the node in its state no longer justifies that state.
  [[nodiscard]] bool has_lost_its_cause(const Node& node) const {
    const auto cause = fleet_state_.cards.find(node.cause);
    return cause == fleet_state_.cards.end() ||
           (cause->second.node == node.id && cause->second.state < node.state);
  }

  /// The derated nodes that may give their places to a quarantine, in the order in which they were
  /// derated. Those that are about to change, or have a remedy under way, are left out.
  [[nodiscard]] std::vector<const Node*> displaceable_nodes(
      const std::vector<Decision>& wanted) const {
    std::vector<const Node*> nodes;
    for (const auto& [id, node] : fleet_state_.nodes) {
      if (node.state == State::kDerated && !plan_.remedies.contains(node.cause) &&
          std::ranges::count(wanted, id, &Decision::node) == 0)
        nodes.push_back(&node);
    }
    std::ranges::stable_sort(nodes, {}, &Node::since);
    return nodes;
  }

  /// Puts the last `count` displaceable nodes back to work. Their cards stay derated, so they leave
  /// again once there is room.
  void displace(std::int64_t count, const std::string& in_favour_of) {
    for (; count > 0; --count, --nodes_out_) {
      const Node& node = *displaceable_.back();
      displaceable_.pop_back();
      plan_.decisions.push_back(
          {true,
           node.id,
           node.id,
           node.state,
           State::kWatched,
           fmt::format("its derate gives way to the quarantine of {}", in_favour_of),
           {node.cause}});
      fleet_state_.removed.erase(node.id);
    }
  }

  /// Names the parts shared by the nodes that would leave, or have just left.
  [[nodiscard]] std::string describe_shared_parts(const std::vector<Decision>& wanted) const {
    std::set<std::string> nodes;
    for (const Decision& change : wanted) {
      if (is_out(change.to) && !is_out(change.from)) nodes.insert(change.node);
    }
    for (const auto& [id, node] : fleet_state_.nodes) {
      if (is_out(node.state) && now_ - node.since < hours(rules_.storm_hours)) nodes.insert(id);
    }
    return rules_.parts.describe(nodes);
  }

  /// Whether the guards allow the change. If not, it adds a refusal, and may trip the breaker. A
  /// quarantine that finds no room displaces derates.
  bool is_allowed(const Decision& change) {
    // No guard holds back a repair, since that follows from what a person did.
    if (change.to < change.from || !is_out(change.to) || change.to == State::kInRepair) return true;
    const auto refuse = [&](const char* guard, const std::string& why) {
      plan_.refusals.push_back(
          {guard, change.node, change.node,
           fmt::format("it would be {}, but {}{}", name_of(change.to), why, shared_parts_),
           fleet_state_.cards.at(change.evidence.at(0)).since, true});
      return false;
    };
    if (fleet_state_.breaker.tripped_at != 0 || !plan_.trip.empty())
      return refuse("breaker", "the breaker has tripped");
    if (is_out(change.from)) return true;
    const std::int64_t most_out = rules_.most_out(fleet_state_.node_count);
    const std::int64_t to_displace = std::max<std::int64_t>(0, nodes_out_ + 1 - most_out);
    if (to_displace > (change.to == State::kQuarantined ? std::ssize(displaceable_) : 0)) {
      return refuse("max_out", fmt::format("the limit is {} out of {}", count_of(most_out, "node"),
                                           fleet_state_.node_count));
    }
    // One node that fails again after its release is no storm. Nor is one that takes the place of a
    // node which left in this hour.
    const bool is_drilled = drilled_nodes_.contains(change.node);
    const bool adds_no_removal =
        is_drilled || fleet_state_.removed.contains(change.node) ||
        (to_displace != 0 && fleet_state_.removed.contains(displaceable_.back()->id));
    if (const std::int64_t most = rules_.most_per_hour(fleet_state_.node_count);
        !adds_no_removal && std::ssize(fleet_state_.removed) >= most) {
      const std::string why =
          fmt::format("over {} would be taken out in an hour", count_of(most, "node"));
      plan_.trip = why + shared_parts_;
      return refuse("max_per_hour", why);
    }
    displace(to_displace, change.node);
    if (!is_drilled) fleet_state_.removed.insert(change.node);
    return true;
  }

  FleetState& fleet_state_;
  const Rules& rules_;
  Time now_;
  Plan& plan_;
  std::int64_t nodes_out_ = 0;
  std::vector<const Node*> displaceable_;
  std::string shared_parts_;
  std::set<std::string> drilled_nodes_;  ///< In the last hour. They do not trip the breaker.
};

}  // namespace sdcwatch::fleet
