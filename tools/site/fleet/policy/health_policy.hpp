#pragma once

// What a card has earned by slowdowns, hangs and health checks. None of it enters its numerical
// record.

#include "remedy_rules.hpp"
#include "scores.hpp"

namespace sdcwatch::fleet {

struct Assessment {
  State state = State::kHealthy;
  std::string reason;
  std::string_view remedy{};  ///< Set only if it would cure all that keeps the card out.
};

class HealthPolicy {
 public:
  HealthPolicy(const FleetState& fleet_state, const Rules& rules, Time now)
      : rules_(rules),
        now_(now),
        slow_(fleet_state, rules, "slow", now),
        hang_(fleet_state, rules, "hang", now),
        health_(fleet_state, rules, "health", now) {}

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

  [[nodiscard]] bool is_stale(const CardFinding& finding) const noexcept {
    return now_ - finding.last_at > days(rules_.stale_days);
  }

  [[nodiscard]] Assessment by_score(const Card& card, const ScoredFindings& scored,
                                    std::string_view what) const {
    const Score score = scored.scores.of(card);
    const bool is_out = score.keeps_out(card, rules_) ||
                        (score.derates(rules_) && !is_stale(*scored.index.of(card.id).back()));
    if (!is_out && score.value < rules_.watch_score) return {};
    return {is_out ? State::kDerated : State::kWatched,
            fmt::format("{} in {} score {:.2f}", what, count_of(score.jobs, "unrelated job"),
                        score.value)};
  }

  /// So that the job starts again without the node. That is of use only soon after.
  [[nodiscard]] Assessment by_timeout(const Card& card) const {
    constexpr Time kSoon = 6 * kHour;
    for (const CardFinding* finding : hang_.index.of(card.id)) {
      if (is_current(*finding, card) && !remedy_for(*finding, rules_).empty() &&
          (now_ - finding->last_at < kSoon || card.state == State::kQuarantined))
        return {State::kQuarantined, "a job has hung on it", "timeout"};
    }
    return {};
  }

  /// A check has looked at the hardware itself, so one finding is enough. Only a failure outlasts
  /// its evidence. The newest is first.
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
          !is_stale(finding) || (state == State::kQuarantined && card.state == state);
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
