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
      : fleet_state_(fleet_state), index_(index), rules_(rules), now_(now) {}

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
  /// This many times `proofs` are strong, however close together they came.
  static constexpr std::int64_t kBurstFactor = 4;

  /// The grounds that the card's placed proofs give, of which `decisive` is a current one.
  ///
  /// A bug in a job gives a burst of mismatches, or parts its replicas, while a bad card keeps
  /// getting reruns wrong. So a few proofs are weak unless they lie apart in time and no storm was
  /// near, and drift counts half toward that.
  [[nodiscard]] std::optional<Grounds> placed_grounds(const Card& card,
                                                      const CardFinding& decisive) const {
    const Findings proofs = index_.proofs_on(card.id);
    const std::int64_t count = independent_events(proofs);
    const bool was_convicted = index_.was_convicted(card.id);
    if (count < rules_.proofs && !was_convicted) return std::nullopt;
    Findings reruns = proofs;
    std::erase_if(reruns, std::mem_fn(&CardFinding::is_drift));
    const Time span =
        proofs.back()->last_at - std::ranges::min(proofs, {}, &CardFinding::first_at)->first_at;
    const bool is_strong = was_convicted || count >= kBurstFactor * rules_.proofs ||
                           (count + independent_events(reruns) >= 2 * rules_.proofs &&
                            span >= hours(rules_.lasting_hours) && !was_storm_near(decisive));
    return Grounds{count < rules_.proofs
                       ? "it has a new proof against it, after an earlier conviction"
                       : fmt::format("it has {} against it", count_of(count, "independent proof")),
                   &decisive, !is_strong, reruns.empty()};
  }

  /// Whether other nodes had proofs at about the time of this one, and one more node would have
  /// made that a storm. Cards that are already quarantined are left out.
  [[nodiscard]] bool was_storm_near(const CardFinding& proof) const {
    const Time window = hours(rules_.storm_hours);
    const Findings& all = index_.all();
    std::set<std::string_view> nodes{index_.node_of(proof)};
    for (auto at = std::ranges::lower_bound(all, proof.last_at - window, {}, &CardFinding::last_at);
         at != all.end() && (*at)->last_at <= proof.last_at + window; ++at) {
      const CardFinding& other = **at;
      const auto card = fleet_state_.cards.find(other.card);
      if (other.strength == Strength::kProof && &index_.likeliest(other) == &other &&
          card != fleet_state_.cards.end() && card->second.state < State::kQuarantined)
        nodes.insert(card->second.node);
    }
    return nodes.size() > 1 && static_cast<double>(nodes.size() + 1) >=
                                   rules_.storm_size(rules_.storm_share, fleet_state_.node_count);
  }

  const FleetState& fleet_state_;
  const FindingIndex& index_;
  const Rules& rules_;
  Time now_;
};

}  // namespace sdcwatch::fleet
