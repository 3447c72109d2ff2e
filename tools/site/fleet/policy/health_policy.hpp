#pragma once

// Assesses a card's slowdowns, hangs and health checks. They are kept apart from its numerical
// findings.

#include "remedy_rules.hpp"
#include "scores.hpp"

namespace sdcwatch::fleet {

/// The state that some evidence calls for, and why.
struct Assessment {
  State state = State::kHealthy;
  std::string reason;
  std::string_view remedy{};  ///< Set only if it would fix everything that keeps the card out.
};

class HealthPolicy {
 public:
  HealthPolicy(const FleetState& fleet_state, const Rules& rules, Time now)
      : rules_(rules),
        now_(now),
        slow_(fleet_state, rules, "slow", now),
        hang_(fleet_state, rules, "hang", now),
        health_(fleet_state, rules, "health", now) {}

  /// The worst of the card's assessments.
  [[nodiscard]] Assessment of(const Card& card) const {
    std::vector<Assessment> assessments = by_health(card);
    assessments.push_back(by_score(card, slow_, "slowdowns"));
    assessments.push_back(by_score(card, hang_, "hangs"));
    assessments.push_back(by_timeout(card));
    Assessment worst = std::ranges::max(assessments, {}, &Assessment::state);
    if (std::ranges::any_of(assessments, [](const Assessment& each) {
          return is_out(each.state) && each.remedy.empty();
        }))
      worst.remedy = {};
    return worst;
  }

  /// Appends the ids of the card's findings that are not suppressed.
  void add_evidence(const std::string& card, std::vector<std::string>& ids) const {
    for (const ScoredFindings* scored : {&slow_, &hang_, &health_}) {
      for (const CardFinding* finding : scored->index.of(card)) {
        if (finding->live_events() != 0) ids.push_back(finding->id);
      }
    }
  }

 private:
  struct ScoredFindings {
    ScoredFindings(const FleetState& fleet_state, const Rules& rules, std::string_view kind,
                   Time now)
        : index(fleet_state, rules, kind), scores(fleet_state, index, rules, now) {}

    FindingIndex index;
    Scores scores;
  };

  [[nodiscard]] Assessment by_score(const Card& card, const ScoredFindings& scored,
                                    std::string_view what) const {
    const Score score = scored.scores.of(card);
    const bool is_out =
        score.keeps_out(card, rules_) ||
        (score.derates(rules_) && !rules_.is_stale(*scored.index.of(card.id).back(), now_));
    if (!is_out && score.value < rules_.watch_score) return {};
    return {is_out ? State::kDerated : State::kWatched,
            fmt::format("{} in {} score {:.2f}", what, count_of(score.jobs, "unrelated job"),
                        score.value)};
  }

  /// Quarantines the card of a recent hang, if that remedy is on, so that the job restarts without
  /// the node. Later than six hours after the hang, that would no longer help.
  [[nodiscard]] Assessment by_timeout(const Card& card) const {
    constexpr Time kSoon = 6 * kHour;
    for (const CardFinding* finding : hang_.index.of(card.id)) {
      if (is_current(*finding, card) && !remedy_for(*finding, rules_).empty() &&
          (now_ - finding->last_at < kSoon || card.state == State::kQuarantined))
        return {State::kQuarantined, "a job has hung on it", "timeout"};
    }
    return {};
  }

  /// One assessment for each health finding, the newest first. A check has looked at the hardware
  /// itself, so one finding is enough. A finding lapses when it is stale, unless it is a failure or
  /// has already quarantined the card.
  [[nodiscard]] std::vector<Assessment> by_health(const Card& card) const {
    const std::vector<const CardFinding*>& findings = health_.index.of(card.id);
    const bool needs_reset = std::ranges::any_of(findings, [&](const CardFinding* finding) {
      return is_current(*finding, card) && remedy_for(*finding, rules_) == "ecc";
    });
    std::vector<Assessment> assessments;
    for (auto newer = findings.rbegin(); newer != findings.rend(); ++newer) {
      const CardFinding& finding = **newer;
      const std::string_view remedy =
          needs_reset && is_recovery_advice(finding.family, finding.site)
              ? "ecc"
              : remedy_for(finding, rules_);
      const State state =
          finding.strength == Strength::kProof || remedy == "ecc"     ? State::kQuarantined
          : finding.strength == Strength::kWarning || !remedy.empty() ? State::kDerated
                                                                      : State::kWatched;
      const bool holds =
          !rules_.is_stale(finding, now_) || (state == State::kQuarantined && card.state == state);
      if (!is_current(finding, card)) continue;
      const std::string found =
          fmt::format("the check {} found: {}", finding.family, finding.detail);
      if (holds) {
        assessments.push_back({state, found, remedy});
      } else if (finding.strength == Strength::kProof) {
        assessments.push_back(
            {State::kWatched, fmt::format("over {:g} days ago, {}", rules_.stale_days, found)});
      }
    }
    return assessments;
  }

  const Rules& rules_;
  Time now_;
  ScoredFindings slow_;
  ScoredFindings hang_;
  ScoredFindings health_;
};

}  // namespace sdcwatch::fleet
