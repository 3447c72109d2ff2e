#pragma once

// Indexes findings by card, and ranks the suspects of each unplaced proof.

#include <unordered_map>

#include "rules.hpp"

namespace sdcwatch::fleet {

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
            /// The key by which suspects are ranked: whether other evidence shows the card to be
            /// bad, and in how many runs it was a suspect of an unplaced proof.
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
    std::set<std::string_view> runs;
    for (const CardFinding* finding : of(card)) {
      if (!finding->is_placed && finding->live_events() != 0 && stands_out(*finding))
        runs.insert(finding->run);
    }
    return has_failed_replay(card) || std::ssize(runs) >= rules_.unplaced_proofs;
  }

  /// The number of independent proofs placed on the card. Two checks may see one fault, so each run
  /// counts only the events of the check that saw the most.
  [[nodiscard]] std::int64_t proofs_of(const std::string& card) const {
    std::map<std::string_view, std::int64_t> by_run;
    for (const CardFinding* finding : of(card)) {
      if (finding->is_placed && finding->strength == Strength::kProof)
        by_run[finding->run] = std::max(by_run[finding->run], finding->live_events());
    }
    std::int64_t total = 0;
    for (const auto& [run, events] : by_run) total += events;
    return total;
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
  /// Whether it is bad on other grounds, and in how many runs it was among the suspects.
  [[nodiscard]] std::pair<bool, std::int64_t> suspect_weight(const std::string& card) const {
    std::set<std::string_view> runs;
    for (const CardFinding* finding : of(card)) {
      if (!finding->is_placed && finding->live_events() != 0) runs.insert(finding->run);
    }
    return {has_failed_replay(card) || proofs_of(card) >= rules_.proofs, std::ssize(runs)};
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
