#pragma once

// Sorts one kind's flags by card, and settles whom each unplaced proof points at.

#include <unordered_map>

#include "rules.hpp"

namespace sdcwatch::fleet {

class FindingIndex {
 public:
  /// It keeps pointers into `snapshot`, whose flags are in order of time.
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

  /// The oldest first.
  [[nodiscard]] const std::vector<const CardFinding*>& of(const std::string& card) const {
    static const std::vector<const CardFinding*> none;
    const auto found = by_card_.find(card);
    return found != by_card_.end() ? found->second : none;
  }

  /// The flag that stands for its whole finding.
  [[nodiscard]] const CardFinding& likeliest(const CardFinding& finding) const {
    return finding.is_placed ? finding : *suspects_.at(finding.id)[0];
  }

  /// Whether its card turns up in more unplaced proofs than any other of the finding.
  [[nodiscard]] bool stands_out(const CardFinding& finding) const {
    const std::vector<const CardFinding*>& suspects = suspects_.at(finding.id);
    return suspects[0] == &finding &&
           (suspects.size() == 1 ||
            suspect_weight(finding.card) > suspect_weight(suspects[1]->card));
  }

  /// Whether another card of the finding is known to be bad.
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

  /// By a replay, or by unplaced proofs.
  [[nodiscard]] bool was_convicted(const std::string& card) const {
    std::set<std::string_view> runs;
    for (const CardFinding* finding : of(card)) {
      if (!finding->is_placed && finding->live_events() != 0 && stands_out(*finding))
        runs.insert(finding->run);
    }
    return has_failed_replay(card) || std::ssize(runs) >= rules_.unplaced_proofs;
  }

  /// Proofs that are placed on it. Two checks may see one fault, so a run counts its larger number.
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
  mutable std::vector<const std::string*> nodes_;  ///< Where each flag's card is now, once asked.
  std::unordered_map<std::string_view, std::vector<const CardFinding*>> by_card_;
  std::unordered_map<std::string_view, std::vector<const CardFinding*>> suspects_;
};

}  // namespace sdcwatch::fleet
