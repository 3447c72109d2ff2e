#pragma once

// Indexes findings by card, and ranks the suspects of each unplaced proof.

#include <unordered_map>

#include "rules.hpp"

namespace sdcwatch::fleet {

using Findings = std::vector<const CardFinding*>;

/// The number of independent events among one card's proofs. An unplaced proof is one event.
///
/// Two checks may see one fault, so each run counts only the proof with the most events. A script
/// may do the same thing each time it runs, so the same holds for proofs that began at the same
/// site and step.
inline std::int64_t independent_events(const Findings& proofs) {
  const auto events_of = [](const CardFinding* proof) {
    return proof->is_placed ? proof->live_events()
                            : std::min<std::int64_t>(proof->live_events(), 1);
  };
  Findings heaviest_first = proofs;
  std::ranges::stable_sort(heaviest_first, std::greater{}, events_of);
  std::set<std::string_view> runs;
  std::set<std::pair<std::string_view, std::int64_t>> places;
  std::int64_t total = 0;
  for (const CardFinding* proof : heaviest_first) {
    const bool is_new_run = runs.insert(proof->run).second;
    const bool is_new_place =
        proof->site.empty() || places.emplace(proof->site, proof->step).second;
    total += is_new_run && is_new_place ? events_of(proof) : 0;
  }
  return total;
}

/// The findings of one kind, by card.
///
/// An unplaced proof shows that one of several cards is wrong, as when two replicas differ. The
/// index ranks those suspects by the other evidence against each.
class FindingIndex {
 public:
  /// Keeps pointers into `fleet_state`, whose findings must be in order of time.
  FindingIndex(const FleetState& fleet_state, const Rules& rules, std::string_view kind)
      : fleet_state_(fleet_state), rules_(rules), kind_(kind), nodes_(fleet_state.findings.size()) {
    for (const CardFinding& finding : fleet_state.findings) {
      if (finding.kind != kind) continue;
      if (all_.empty()) by_card_.reserve(fleet_state.cards.size());
      all_.push_back(&finding);
      by_card_[finding.card].push_back(&finding);
      if (!finding.is_placed) suspects_[finding.id].push_back(&finding);
    }
    for (auto& [id, suspects] : suspects_) {
      std::ranges::stable_sort(suspects, std::greater{}, [&](const CardFinding* finding) {
        return suspect_weight(finding->card);
      });
    }
  }

  [[nodiscard]] std::string_view kind() const noexcept { return kind_; }
  [[nodiscard]] const std::vector<const CardFinding*>& all() const noexcept { return all_; }

  /// The card's findings, the oldest first.
  [[nodiscard]] const std::vector<const CardFinding*>& of(const std::string& card) const {
    static const std::vector<const CardFinding*> none;
    const auto found = by_card_.find(card);
    return found != by_card_.end() ? found->second : none;
  }

  /// The same finding on its likeliest suspect. A placed finding is its own answer.
  [[nodiscard]] const CardFinding& likeliest(const CardFinding& finding) const {
    return finding.is_placed ? finding : *suspects_.at(finding.id)[0];
  }

  /// For an unplaced finding, whether its card ranks strictly above all the other suspects.
  [[nodiscard]] bool stands_out(const CardFinding& finding) const {
    const std::vector<const CardFinding*>& suspects = suspects_.at(finding.id);
    return suspects[0] == &finding &&
           (suspects.size() == 1 ||
            suspect_weight(finding.card) > suspect_weight(suspects[1]->card));
  }

  /// Whether another suspect of the finding is known to be bad, which clears this card.
  [[nodiscard]] bool is_explained(const CardFinding& finding) const {
    const CardFinding& first = likeliest(finding);
    if (&first == &finding) return false;
    const auto [is_confirmed, runs] = suspect_weight(first.card);
    return (is_confirmed || runs >= rules_.unplaced_proofs) && stands_out(first);
  }

  /// Whether a replay has shown the card to be bad.
  [[nodiscard]] bool has_failed_replay(const std::string& card) const {
    return std::ranges::any_of(of(card), [](const CardFinding* finding) {
      return finding->strength == Strength::kReplay && finding->live_events() != 0;
    });
  }

  /// Whether a replay, or enough unplaced proofs, have ever shown the card to be bad.
  [[nodiscard]] bool was_convicted(const std::string& card) const {
    Findings unplaced = proofs_on(card, /*are_placed=*/false);
    std::erase_if(unplaced, [&](const CardFinding* proof) { return !stands_out(*proof); });
    return has_failed_replay(card) || independent_events(unplaced) >= rules_.unplaced_proofs;
  }

  /// The card's placed, or else its unplaced, proofs that are not suppressed, the oldest first.
  [[nodiscard]] Findings proofs_on(const std::string& card, bool are_placed = true) const {
    Findings proofs = of(card);
    std::erase_if(proofs, [&](const CardFinding* finding) {
      return finding->strength != Strength::kProof || finding->is_placed != are_placed ||
             finding->live_events() == 0;
    });
    return proofs;
  }

  /// The node that the finding's card is in now.
  [[nodiscard]] const std::string& node_of(const CardFinding& finding) const {
    const std::string*& node =
        nodes_[static_cast<std::size_t>(&finding - fleet_state_.findings.data())];
    if (node == nullptr) {
      const auto card = fleet_state_.cards.find(finding.card);
      node = card != fleet_state_.cards.end() ? &card->second.node : &finding.node;
    }
    return *node;
  }

 private:
  /// The key by which suspects are ranked: whether other evidence shows the card to be bad, and of
  /// how many independent unplaced proofs it was a suspect.
  [[nodiscard]] std::pair<bool, std::int64_t> suspect_weight(const std::string& card) const {
    return {has_failed_replay(card) || independent_events(proofs_on(card)) >= rules_.proofs,
            independent_events(proofs_on(card, /*are_placed=*/false))};
  }

  const FleetState& fleet_state_;
  const Rules& rules_;
  std::string_view kind_;
  std::vector<const CardFinding*> all_;
  mutable std::vector<const std::string*> nodes_;  ///< The cache of `node_of`.
  std::unordered_map<std::string_view, std::vector<const CardFinding*>> by_card_;
  /// By the finding's id.
  std::unordered_map<std::string_view, std::vector<const CardFinding*>> suspects_;
};

}  // namespace sdcwatch::fleet
