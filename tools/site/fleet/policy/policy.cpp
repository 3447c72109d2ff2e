#include "policy.hpp"

#include "limits.hpp"
#include "reputation.hpp"
#include "storms.hpp"

namespace sdcwatch::fleet {
namespace {

/// It sorts pointers, since a flag is costly to move.
std::vector<Flag> in_order_of_time(std::vector<Flag> flags) {
  std::vector<Flag*> order(flags.size());
  std::ranges::transform(flags, order.begin(), [](Flag& flag) { return &flag; });
  std::ranges::sort(order, {}, [](const Flag* flag) {
    return std::tie(flag->last_at, flag->finding, flag->card);
  });
  std::vector<Flag> sorted;
  sorted.reserve(flags.size());
  for (Flag* flag : order) sorted.push_back(std::move(*flag));
  return sorted;
}

/// An excuse is stored, so that a storm's flags stay aside when the storm is long past.
void set_storms_aside(FleetState& snapshot, const Rules& rules, std::string_view kind, Time now,
                      Plan& plan) {
  const FindingIndex docket(snapshot, rules, kind);
  const Storms storms(snapshot, docket, rules);
  const auto reason_of = [&](const Storms::Storm& storm) {
    return storm.reason + rules.parts.remark_on(storm.nodes);
  };
  std::set<const Storms::Storm*> growing;
  const Storms::Storm* tripping = nullptr;
  for (Flag& flag : snapshot.flags) {
    if (flag.kind != kind) continue;
    const Storms::Storm* storm = storms.around(flag);
    if (storm == nullptr || flag.live_events() == 0) continue;
    plan.excuses.push_back({flag.finding, flag.card, flag.events, storm->guard});
    flag.excused_events = flag.events;
    growing.insert(storm);
    const bool is_news =
        flag.last_at > std::max(snapshot.breaker.reset_at, now - days(rules.stale_days));
    if (storm->guard == "many_nodes" && flag.strength != Strength::kSuspicion && is_news &&
        snapshot.breaker.tripped_at == 0) {
      tripping = storm;
    }
  }
  if (tripping != nullptr) plan.trip = reason_of(*tripping);
  for (const Storms::Storm& storm : storms.all()) {
    if (growing.contains(&storm) || now - storm.last_at <= hours(rules.storm_hours)) {
      plan.refusals.push_back({storm.guard, "", "", reason_of(storm), storm.began,
                               storm.strength != Strength::kSuspicion});
    }
  }
}

}  // namespace

Plan decide(FleetState snapshot, const Rules& rules, Time now) {
  Plan plan;
  snapshot.flags = in_order_of_time(std::move(snapshot.flags));
  for (const std::string_view kind : kKinds) set_storms_aside(snapshot, rules, kind, now, plan);
  Reputations(snapshot, rules, now, plan).update();
  Limits(snapshot, rules, now, plan).update();
  return plan;
}

}  // namespace sdcwatch::fleet
