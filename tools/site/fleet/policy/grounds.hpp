#pragma once

// Weighs the proofs and failed replays against a card, before any guard has had its say.

#include <functional>
#include <optional>

#include "finding_index.hpp"

namespace sdcwatch::fleet {

/// Why a card should be quarantined.
struct Grounds {
  std::string reason;
  const CardFinding* decisive = nullptr;
  bool is_weak =
      false;  ///< A bug could have caused them, so they wait for a replay if one can run.
  bool has_only_drift = false;
};

/// Finds the grounds against the cards of one fleet, at one time.
class ProofWeigher {
 public:
  /// `index` holds the numerical findings.
  ProofWeigher(const FleetState& fleet_state, const FindingIndex& index, const Rules& rules,
               Time now)
      : index_(index), rules_(rules), now_(now) {
    std::set<std::string_view> nodes;
    for (const CardFinding* finding : index.all()) {
      if (finding->strength != Strength::kProof || finding->live_events() == 0 ||
          now - finding->last_at > hours(rules.storm_hours) ||
          &index.likeliest(*finding) != finding)
        continue;
      const auto card = fleet_state.cards.find(finding->card);
      if (card != fleet_state.cards.end() && card->second.state < State::kQuarantined)
        nodes.insert(card->second.node);
    }
    is_storm_near_ =
        nodes.size() > 1 && static_cast<double>(nodes.size() + 1) >=
                                rules.storm_size(rules.storm_share, fleet_state.node_count);
  }

  /// The grounds to quarantine the card, if there are any. `findings` are its current ones.
  [[nodiscard]] std::optional<Grounds> against(const Card& card, const Findings& findings) const {
    std::optional<Grounds> grounds;
    Findings unplaced;
    bool is_replayed = false;
    for (const CardFinding* finding : findings) {
      if (finding->strength == Strength::kReplay) {
        grounds = {"a replay has shown it to compute wrongly", finding};
        is_replayed = !rules_.is_stale(*finding, now_);
      } else if (finding->strength != Strength::kProof || is_replayed) {
        continue;
      } else if (finding->is_placed) {
        if (std::optional<Grounds> placed = placed_grounds(card, *finding)) grounds = placed;
      } else if (index_.stands_out(*finding)) {
        const std::int64_t before = independent_events(unplaced);
        unplaced.push_back(finding);
        if (const std::int64_t count = independent_events(unplaced);
            count > before && count >= rules_.unplaced_proofs) {
          grounds = {
              fmt::format("it is the only suspect that {} unplaced proofs have in common", count),
              finding, false, std::ranges::all_of(unplaced, &CardFinding::is_drift)};
        }
      }
    }
    return grounds;
  }

 private:
  /// The grounds that the card's placed proofs give, of which `decisive` is a current one.
  ///
  /// A bug in a job gives a burst of mismatches, or parts its replicas, while a bad card keeps
  /// getting reruns wrong. So a few proofs are weak, unless enough of them are reruns that lie
  /// apart in time. When one more node would make a storm, the same bug may have struck the card
  /// twice, and only the number of proofs counts.
  [[nodiscard]] std::optional<Grounds> placed_grounds(const Card& card,
                                                      const CardFinding& decisive) const {
    Findings reruns = index_.proofs_on(card.id);
    const std::int64_t count = independent_events(reruns);
    const bool was_convicted = index_.was_convicted(card.id);
    if (count < rules_.proofs && !was_convicted) return std::nullopt;
    std::erase_if(reruns, std::mem_fn(&CardFinding::is_drift));
    const bool keeps_erring =
        independent_events(reruns) >= rules_.proofs &&
        reruns.back()->last_at - std::ranges::min(reruns, {}, &CardFinding::first_at)->first_at >=
            hours(rules_.lasting_hours);
    const bool is_enough =
        is_storm_near_ ? count >= 4 * rules_.proofs : count >= 2 * rules_.proofs || keeps_erring;
    return Grounds{count < rules_.proofs
                       ? "it has a new proof against it, after an earlier conviction"
                       : fmt::format("it has {} against it", count_of(count, "independent proof")),
                   &decisive, !was_convicted && !is_enough, reruns.empty()};
  }

  const FindingIndex& index_;
  const Rules& rules_;
  Time now_;
  bool is_storm_near_ = false;  ///< Proofs on one more node in service would make a storm.
};

}  // namespace sdcwatch::fleet
