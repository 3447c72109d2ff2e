#pragma once

// What a card has earned by slowdowns, hangs and health checks. None of it enters its numerical
// record.

#include "remedies.hpp"
#include "scores.hpp"

namespace sdcwatch::fleet {

struct Case {
  State state = State::kHealthy;
  std::string reason;
  std::string_view remedy{};  ///< Set only if it would cure all that keeps the card out.
};

class HealthPolicy {
 public:
  HealthPolicy(const FleetState& snapshot, const Rules& rules, Time now)
      : rules_(rules),
        now_(now),
        slow_(snapshot, rules, "slow", now),
        hang_(snapshot, rules, "hang", now),
        health_(snapshot, rules, "health", now) {}

  [[nodiscard]] Case of(const Card& card) const {
    std::vector<Case> cases = by_health(card);
    cases.push_back(by_score(card, slow_, "slowdowns"));
    cases.push_back(by_score(card, hang_, "hangs"));
    cases.push_back(by_timeout(card));
    Case worst = std::ranges::max(cases, {}, &Case::state);
    if (std::ranges::any_of(
            cases, [](const Case& each) { return is_out(each.state) && each.remedy.empty(); }))
      worst.remedy = {};
    return worst;
  }

  void add_evidence(const std::string& card, std::vector<std::string>& findings) const {
    for (const Record* record : {&slow_, &hang_, &health_}) {
      for (const Flag* flag : record->docket.of(card)) {
        if (flag->live_events() != 0) findings.push_back(flag->finding);
      }
    }
  }

 private:
  struct Record {
    Record(const FleetState& snapshot, const Rules& rules, std::string_view kind, Time now)
        : docket(snapshot, rules, kind), scores(snapshot, docket, rules, now) {}

    FindingIndex docket;
    Scores scores;
  };

  [[nodiscard]] bool is_stale(const Flag& flag) const noexcept {
    return now_ - flag.last_at > days(rules_.stale_days);
  }

  [[nodiscard]] Case by_score(const Card& card, const Record& record, std::string_view what) const {
    const Score score = record.scores.of(card);
    const bool is_out = score.keeps_out(card, rules_) ||
                        (score.derates(rules_) && !is_stale(*record.docket.of(card.id).back()));
    if (!is_out && score.value < rules_.watch_score) return {};
    return {is_out ? State::kDerated : State::kWatched,
            fmt::format("{} in {} score {:.2f}", what, count_of(score.jobs, "unrelated job"),
                        score.value)};
  }

  /// So that the job starts again without the node. That is of use only soon after.
  [[nodiscard]] Case by_timeout(const Card& card) const {
    constexpr Time kSoon = 6 * kHour;
    for (const Flag* flag : hang_.docket.of(card.id)) {
      if (is_current(*flag, card) && !remedy_for(*flag, rules_).empty() &&
          (now_ - flag->last_at < kSoon || card.state == State::kQuarantined))
        return {State::kQuarantined, "a job has hung on it", "timeout"};
    }
    return {};
  }

  /// A check has looked at the hardware itself, so one finding is enough. Only a failure outlasts
  /// its evidence. The newest is first.
  [[nodiscard]] std::vector<Case> by_health(const Card& card) const {
    const std::vector<const Flag*>& flags = health_.docket.of(card.id);
    const bool needs_reset = std::ranges::any_of(flags, [&](const Flag* flag) {
      return is_current(*flag, card) && remedy_for(*flag, rules_) == "ecc";
    });
    std::vector<Case> cases;
    for (auto newer = flags.rbegin(); newer != flags.rend(); ++newer) {
      const Flag& flag = **newer;
      const std::string_view remedy =
          needs_reset && is_advice(flag.family, flag.site) ? "ecc" : remedy_for(flag, rules_);
      const State state = flag.strength == Strength::kProof || remedy == "ecc" ? State::kQuarantined
                          : flag.strength == Strength::kWarning || !remedy.empty()
                              ? State::kDerated
                              : State::kWatched;
      const bool holds = !is_stale(flag) || (state == State::kQuarantined && card.state == state);
      if (!is_current(flag, card)) continue;
      const std::string found = fmt::format("the check {} found: {}", flag.family, flag.detail);
      if (holds) {
        cases.push_back({state, found, remedy});
      } else if (flag.strength == Strength::kProof) {
        cases.push_back(
            {State::kWatched, fmt::format("over {:g} days ago, {}", rules_.stale_days, found)});
      }
    }
    return cases;
  }

  const Rules& rules_;
  Time now_;
  Record slow_;
  Record hang_;
  Record health_;
};

}  // namespace sdcwatch::fleet
