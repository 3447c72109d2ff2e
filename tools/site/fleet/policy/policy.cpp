// Runs the policy's stages in order.

#include "policy.hpp"

#include "limits.hpp"
#include "reputation.hpp"
#include "storms.hpp"

namespace sdcwatch::fleet {
namespace {

/// Sorts by the time of the last event. It sorts pointers, since a finding is costly to move.
std::vector<CardFinding> in_order_of_time(std::vector<CardFinding> findings) {
  std::vector<CardFinding*> order(findings.size());
  std::ranges::transform(findings, order.begin(), [](CardFinding& finding) { return &finding; });
  std::ranges::sort(order, {}, [](const CardFinding* finding) {
    return std::tie(finding->last_at, finding->id, finding->card);
  });
  std::vector<CardFinding> sorted;
  sorted.reserve(findings.size());
  for (CardFinding* finding : order) sorted.push_back(std::move(*finding));
  return sorted;
}

/// Suppresses the findings of one kind that are part of a storm, and trips the breaker for a new
/// fleet-wide storm of proofs. The suppressions go into the plan to be stored, so that they still
/// hold when the storm is too old to be found again.
void suppress_storms(FleetState& fleet_state, const Rules& rules, std::string_view kind, Time now,
                     Plan& plan) {
  const FindingIndex index(fleet_state, rules, kind);
  const Storms storms(fleet_state, index, rules);
  const auto reason_of = [&](const Storms::Storm& storm) {
    return storm.reason + rules.parts.describe(storm.nodes);
  };
  std::set<const Storms::Storm*> growing;
  const Storms::Storm* tripping = nullptr;
  for (CardFinding& finding : fleet_state.findings) {
    if (finding.kind != kind) continue;
    const Storms::Storm* storm = storms.containing(finding);
    // An old storm leaves the horizon piece by piece, so its last cards would seem to stand out.
    if (storm == nullptr && finding.suppressed_events != 0 && storms.stands_out(finding) &&
        !rules.is_stale(finding, now)) {
      plan.suppressions.push_back({finding.id, finding.card, 0, ""});
      finding.suppressed_events = 0;
    }
    if (storm == nullptr || finding.live_events() == 0) continue;
    plan.suppressions.push_back({finding.id, finding.card, finding.events, storm->guard});
    finding.suppressed_events = finding.events;
    growing.insert(storm);
    const bool is_new =
        finding.last_at > std::max(fleet_state.breaker.reset_at, now - days(rules.stale_days));
    if (storm->guard == "many_nodes" && finding.strength != Strength::kSuspicion && is_new &&
        fleet_state.breaker.tripped_at == 0) {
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

Plan decide(FleetState fleet_state, const Rules& rules, Time now) {
  Plan plan;
  fleet_state.findings = in_order_of_time(std::move(fleet_state.findings));
  for (const std::string_view kind : kKinds) suppress_storms(fleet_state, rules, kind, now, plan);
  Reputations(fleet_state, rules, now, plan).update();
  Limits(fleet_state, rules, now, plan).update();
  return plan;
}

}  // namespace sdcwatch::fleet
