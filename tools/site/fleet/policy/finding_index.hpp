#pragma once

// Sorts one kind's flags by card, and settles whom each unplaced proof points at.

#include <unordered_map>

#include "rules.hpp"

namespace sdcwatch::fleet {

class FindingIndex {
 public:
  /// It keeps pointers into `snapshot`, whose flags are in order of time.
  FindingIndex(const FleetState& snapshot, const Rules& rules, std::string_view kind)
      : snapshot_(snapshot), rules_(rules), kind_(kind), nodes_(snapshot.flags.size()) {
    for (const Flag& flag : snapshot.flags) {
      if (flag.kind != kind) continue;
      if (all_.empty()) by_card_.reserve(snapshot.cards.size());
      all_.push_back(&flag);
      by_card_[flag.card].push_back(&flag);
      if (!flag.is_placed) ties_[flag.finding].push_back(&flag);
    }
    for (auto& [finding, suspects] : ties_) {
      std::ranges::stable_sort(suspects, std::greater{},
                               [&](const Flag* flag) { return standing(flag->card); });
    }
  }

  [[nodiscard]] std::string_view kind() const noexcept { return kind_; }
  [[nodiscard]] const std::vector<const Flag*>& all() const noexcept { return all_; }

  /// The oldest first.
  [[nodiscard]] const std::vector<const Flag*>& of(const std::string& card) const {
    static const std::vector<const Flag*> none;
    const auto found = by_card_.find(card);
    return found != by_card_.end() ? found->second : none;
  }

  /// The flag that stands for its whole finding.
  [[nodiscard]] const Flag& likeliest(const Flag& flag) const {
    return flag.is_placed ? flag : *ties_.at(flag.finding)[0];
  }

  /// Whether its card turns up in more unplaced proofs than any other of the finding.
  [[nodiscard]] bool stands_out(const Flag& flag) const {
    const std::vector<const Flag*>& suspects = ties_.at(flag.finding);
    return suspects[0] == &flag &&
           (suspects.size() == 1 || standing(flag.card) > standing(suspects[1]->card));
  }

  /// Whether another card of the finding is known to be bad.
  [[nodiscard]] bool is_explained(const Flag& flag) const {
    const Flag& first = likeliest(flag);
    if (&first == &flag) return false;
    const auto [is_confirmed, ties] = standing(first.card);
    return (is_confirmed || ties >= rules_.unplaced_proofs) && stands_out(first);
  }

  /// Whether a replay has shown the card to be bad.
  [[nodiscard]] bool has_failed_replay(const std::string& card) const {
    return std::ranges::any_of(of(card), [](const Flag* flag) {
      return flag->strength == Strength::kReplay && flag->live_events() != 0;
    });
  }

  /// By a replay, or by unplaced proofs.
  [[nodiscard]] bool was_convicted(const std::string& card) const {
    std::set<std::string_view> runs;
    for (const Flag* flag : of(card)) {
      if (!flag->is_placed && flag->live_events() != 0 && stands_out(*flag)) runs.insert(flag->run);
    }
    return has_failed_replay(card) || std::ssize(runs) >= rules_.unplaced_proofs;
  }

  /// Proofs that are placed on it. Two checks may see one fault, so a run counts its larger number.
  [[nodiscard]] std::int64_t proofs_of(const std::string& card) const {
    std::map<std::string_view, std::int64_t> by_run;
    for (const Flag* flag : of(card)) {
      if (flag->is_placed && flag->strength == Strength::kProof)
        by_run[flag->run] = std::max(by_run[flag->run], flag->live_events());
    }
    std::int64_t total = 0;
    for (const auto& [run, events] : by_run) total += events;
    return total;
  }

  [[nodiscard]] const std::string& node_of(const Flag& flag) const {
    const std::string*& node = nodes_[static_cast<std::size_t>(&flag - snapshot_.flags.data())];
    if (node == nullptr) {
      const auto card = snapshot_.cards.find(flag.card);
      node = card != snapshot_.cards.end() ? &card->second.node : &flag.node;
    }
    return *node;
  }

 private:
  /// Whether it is bad on other grounds, and in how many runs it was among the suspects.
  [[nodiscard]] std::pair<bool, std::int64_t> standing(const std::string& card) const {
    std::set<std::string_view> runs;
    for (const Flag* flag : of(card)) {
      if (!flag->is_placed && flag->live_events() != 0) runs.insert(flag->run);
    }
    return {has_failed_replay(card) || proofs_of(card) >= rules_.proofs, std::ssize(runs)};
  }

  const FleetState& snapshot_;
  const Rules& rules_;
  std::string_view kind_;
  std::vector<const Flag*> all_;
  mutable std::vector<const std::string*> nodes_;  ///< Where each flag's card is now, once asked.
  std::unordered_map<std::string_view, std::vector<const Flag*>> by_card_;
  std::unordered_map<std::string_view, std::vector<const Flag*>> ties_;
};

}  // namespace sdcwatch::fleet
