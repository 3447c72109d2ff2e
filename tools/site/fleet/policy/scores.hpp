#pragma once

// Turns each card's suspicions into a score, and tests that score against the noise of the rest of
// the fleet.

#include "finding_index.hpp"
#include "remedy_rules.hpp"

namespace sdcwatch::fleet {

/// The weight of the suspicions against one card.
struct Score {
  double value = 0;       ///< A fresh suspicion that stands alone in its job adds 1.
  std::int64_t jobs = 0;  ///< How many job families have raised them.
  Time span = 0;          ///< From the first suspicion to the last.
  double chance = 1;      ///< That a healthy card with the same exposure would score as much.
  /// The `value` if all its suspicions as a noisy rank count as one job's. A rank number is noisy
  /// if other cards are often suspected under it too, as rank 0 is for its extra work.
  double value_past_ranks = 0;

  /// Whether the suspicions have recurred too often for chance, whatever their cause.
  [[nodiscard]] bool is_high(const Rules& rules) const noexcept {
    return value >= rules.derate_score && jobs >= rules.derate_jobs &&
           span >= hours(rules.derate_hours) && chance <= rules.derate_chance;
  }
  /// A card that keeps landing on a noisy rank needs twice the score.
  [[nodiscard]] bool derates(const Rules& rules) const noexcept {
    return is_high(rules) && std::max(value_past_ranks, value / 2) >= rules.derate_score;
  }
  /// Whether a derated card stays derated. The threshold is half of that for derating, so that the
  /// state does not flap.
  [[nodiscard]] bool keeps_out(const Card& card, const Rules& rules) const noexcept {
    return card.state == State::kDerated && value >= rules.derate_score / 2;
  }
};

/// The scores of all cards, for one kind of finding.
class Scores {
 public:
  Scores(const FleetState& fleet_state, const FindingIndex& index, const Rules& rules, Time now)
      : fleet_state_(fleet_state), rules_(rules) {
    for (const CardFinding* finding : index.all()) {
      if (finding->strength != Strength::kSuspicion) continue;
      times_[finding->family].push_back(finding->last_at);
      ++suspicions_by_rank_[finding->rank];
      chance_per_rank_ += finding->chance_of_rank();
    }
    for (const auto& [id, card] : fleet_state.cards) {
      if (index.of(id).empty()) continue;
      const Score score = weigh(card, index.of(id), now);
      total_ += score.value;
      scores_[id] = score;
    }
  }

  /// The card's score. Its `chance` comes from a Poisson model, at the rate of all other cards.
  [[nodiscard]] Score of(const Card& card) const {
    const auto found = scores_.find(card.id);
    if (found == scores_.end() || found->second.value == 0) return {};
    Score score = found->second;
    const auto own = static_cast<double>(card.recent_exposure);
    const double others = std::max(1.0, static_cast<double>(fleet_state_.recent_exposure) - own);
    const double expected = std::max(0.0, total_ - score.value) * own / others;
    score.chance = poisson_tail(static_cast<int>(std::ceil(score.value)), expected);
    return score;
  }

 private:
  /// A suspicion counts half if this share of its job's other ranks was suspected too.
  static constexpr double kCrowd = 0.01;

  /// Adds up the card's heaviest suspicion in each job family. A suspicion loses weight with age,
  /// and with the number of other suspicions in its job.
  [[nodiscard]] Score weigh(const Card& card, const std::vector<const CardFinding*>& findings,
                            Time now) const {
    std::map<std::string_view, double> by_family;
    std::map<std::string_view, double> by_family_on_quiet_ranks;
    double on_noisy_ranks = 0;
    Score score;
    Time first = 0;
    for (const CardFinding* finding : findings) {
      if (finding->strength != Strength::kSuspicion || !is_current(*finding, card)) continue;
      const auto age = static_cast<double>(std::max<Time>(0, now - finding->last_at));
      const double crowd =
          others_beside(*finding, findings) / static_cast<double>(finding->job_ranks);
      const double weight = std::exp(-age / rules_.mean_life()) / (1 + crowd / kCrowd);
      const auto raise = [&](double& heaviest) { heaviest = std::max(heaviest, weight); };
      raise(by_family[finding->family]);
      raise(is_noisy(finding->rank, findings) ? on_noisy_ranks
                                              : by_family_on_quiet_ranks[finding->family]);
      first = first == 0 ? finding->last_at : first;
      score.span = finding->last_at - first;
    }
    for (const auto& [family, weight] : by_family) score.value += weight;
    score.value_past_ranks = on_noisy_ranks;
    for (const auto& [family, weight] : by_family_on_quiet_ranks) score.value_past_ranks += weight;
    score.jobs = std::ssize(by_family);
    return score;
  }

  /// Whether other cards' suspicions, suppressed ones included, fall on this rank number twice as
  /// often as by chance. `own` are the findings of the card in question.
  [[nodiscard]] bool is_noisy(std::int64_t rank, const Findings& own) const {
    std::int64_t count = suspicions_by_rank_.at(rank);
    double by_chance = chance_per_rank_;
    for (const CardFinding* finding : own) {
      if (finding->strength != Strength::kSuspicion) continue;
      count -= finding->rank == rank ? 1 : 0;
      by_chance -= finding->chance_of_rank();
    }
    return count >= rules_.storm_nodes && static_cast<double>(count) >= 2 * by_chance;
  }

  /// How many suspicions on other cards the finding's job family had within `storm_hours` of it.
  [[nodiscard]] double others_beside(const CardFinding& finding,
                                     const std::vector<const CardFinding*>& own) const {
    const Time from = finding.last_at - hours(rules_.storm_hours);
    const Time to = finding.last_at + hours(rules_.storm_hours);
    const std::vector<Time>& times = times_.at(finding.family);
    const auto all = std::ranges::upper_bound(times, to) - std::ranges::lower_bound(times, from);
    return static_cast<double>(all - std::ranges::count_if(own, [&](const CardFinding* other) {
                                 return other->strength == Strength::kSuspicion &&
                                        other->family == finding.family && other->last_at >= from &&
                                        other->last_at <= to;
                               }));
  }

  /// The probability that a Poisson variable with this mean is `count` or more.
  static double poisson_tail(int count, double expected) noexcept {
    double term = std::exp(-expected);
    double below = 0;
    for (int k = 0; k < count; term *= expected / ++k) below += term;
    return std::max(0.0, 1 - below);
  }

  const FleetState& fleet_state_;
  const Rules& rules_;
  /// Of suspicions, by job family.
  std::unordered_map<std::string_view, std::vector<Time>> times_;
  std::unordered_map<std::string_view, Score> scores_;
  double total_ = 0;
  std::unordered_map<std::int64_t, std::int64_t> suspicions_by_rank_;
  double chance_per_rank_ = 0;  ///< How many suspicions chance alone would put on a low rank.
};

}  // namespace sdcwatch::fleet
