#pragma once

// Gives each node the state of its worst card, as far as the limits and the breaker allow.

#include "rules.hpp"

namespace sdcwatch::fleet {

class Limits {
 public:
  Limits(FleetState& snapshot, const Rules& rules, Time now, Plan& plan)
      : snapshot_(snapshot), rules_(rules), now_(now), plan_(plan) {}

  void update() {
    std::vector<Decision> wishes = find_wishes();
    // Returns make room, and the worst nodes get it.
    std::ranges::stable_sort(wishes, {}, [](const Decision& wish) {
      return std::pair(wish.to > wish.from, -static_cast<int>(wish.to));
    });
    out_ = std::ranges::count_if(snapshot_.nodes,
                                 [](const auto& node) { return is_out(node.second.state); });
    remark_ = remark_on(wishes);
    for (const Flag& flag : snapshot_.flags) {
      if (now_ - flag.last_at > kHour || !flag.is_drill()) continue;
      drilled_.insert(flag.node);
      snapshot_.removed.erase(flag.node);
    }
    for (Decision& wish : wishes) {
      if (!is_allowed(wish)) continue;
      out_ += (is_out(wish.to) ? 1 : 0) - (is_out(wish.from) ? 1 : 0);
      // Diagnostics would hold the GPUs that a remedy is to reset.
      if (wish.to == State::kQuarantined && !plan_.remedies.contains(wish.evidence.at(0))) {
        plan_.tasks.push_back({fmt::format("diagnostics {} {}", now_, wish.node), "diagnostics",
                               wish.evidence.at(0), wish.node});
      }
      plan_.decisions.push_back(std::move(wish));
    }
  }

 private:
  std::vector<Decision> find_wishes() {
    std::map<std::string, Decision> wishes;
    const auto wish_for = [&](const std::string& node) -> Decision& {
      const auto known = snapshot_.nodes.find(node);
      const State from = known != snapshot_.nodes.end() ? known->second.state : State::kHealthy;
      return wishes
          .try_emplace(node,
                       Decision{true, node, node, from, State::kHealthy, "its cards are healthy"})
          .first->second;
    };
    const auto raise = [&](const std::string& node, State state, const Card& card,
                           std::string_view why) {
      Decision& wish = wish_for(node);
      if (state <= wish.to) return;
      wish.to = state;
      wish.reason = card.id == node + '/' ? std::string(why) : fmt::format("{}: {}", card.id, why);
      wish.evidence = {card.id};
    };
    for (const auto& [id, card] : snapshot_.cards) {
      if (card.state != State::kRetired) {
        raise(card.node, card.state, card, card.reason);
      } else if (card.last_seen > card.since) {
        const std::string why = "it was retired, but has been seen since";
        plan_.warnings.push_back({"retired_card", id, card.node, why, card.since, true});
        raise(card.node, State::kQuarantined, card, why);
      }
    }
    for (const auto& [id, node] : snapshot_.nodes) {
      wish_for(id);
      const auto cause = snapshot_.cards.find(node.cause);
      if (node.state < State::kQuarantined || cause == snapshot_.cards.end()) continue;
      const Card& card = cause->second;
      if (card.node != id || (card.state == State::kRetired && card.last_seen <= card.since))
        raise(id, State::kInRepair, card, "it has been taken out, and the node awaits its release");
    }
    std::vector<Decision> changes;
    for (auto& [node, wish] : wishes) {
      if (wish.to != wish.from) {
        changes.push_back(std::move(wish));
      } else if (!wish.evidence.empty() && has_lost_its_cause(snapshot_.nodes.at(node))) {
        plan_.new_causes.push_back(std::move(wish));
      }
    }
    return changes;
  }

  [[nodiscard]] bool has_lost_its_cause(const Node& node) const {
    const auto cause = snapshot_.cards.find(node.cause);
    return cause == snapshot_.cards.end() ||
           (cause->second.node == node.id && cause->second.state < node.state);
  }

  /// On the nodes that would leave, or have just left.
  [[nodiscard]] std::string remark_on(const std::vector<Decision>& wishes) const {
    std::set<std::string> nodes;
    for (const Decision& wish : wishes) {
      if (is_out(wish.to) && !is_out(wish.from)) nodes.insert(wish.node);
    }
    for (const auto& [id, node] : snapshot_.nodes) {
      if (is_out(node.state) && now_ - node.since < hours(rules_.storm_hours)) nodes.insert(id);
    }
    return rules_.parts.remark_on(nodes);
  }

  bool is_allowed(const Decision& wish) {
    // Only a person puts a node in repair.
    if (wish.to < wish.from || !is_out(wish.to) || wish.to == State::kInRepair) return true;
    const auto refuse = [&](const char* guard, const std::string& why) {
      plan_.refusals.push_back(
          {guard, wish.node, wish.node,
           fmt::format("it would be {}, but {}{}", name_of(wish.to), why, remark_),
           snapshot_.cards.at(wish.evidence.at(0)).since, true});
      return false;
    };
    if (snapshot_.breaker.tripped_at != 0 || !plan_.trip.empty())
      return refuse("breaker", "the breaker has tripped");
    if (is_out(wish.from)) return true;
    if (const std::int64_t most = rules_.most_out(snapshot_.node_count); out_ >= most) {
      return refuse("max_out", fmt::format("the limit is {} out of {}", count_of(most, "node"),
                                           snapshot_.node_count));
    }
    if (drilled_.contains(wish.node)) return true;
    // One node that fails again after its release is no storm.
    if (const std::int64_t most = rules_.most_per_hour(snapshot_.node_count);
        !snapshot_.removed.contains(wish.node) && std::ssize(snapshot_.removed) >= most) {
      const std::string why =
          fmt::format("over {} would be taken out in an hour", count_of(most, "node"));
      plan_.trip = why + remark_;
      return refuse("max_per_hour", why);
    }
    snapshot_.removed.insert(wish.node);
    return true;
  }

  FleetState& snapshot_;
  const Rules& rules_;
  Time now_;
  Plan& plan_;
  std::int64_t out_ = 0;
  std::string remark_;
  std::set<std::string> drilled_;  ///< In the last hour. They must not trip the breaker.
};

}  // namespace sdcwatch::fleet
