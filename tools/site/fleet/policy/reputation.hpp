#pragma once

// The state that each card has earned.

#include <optional>

#include "health_policy.hpp"

namespace sdcwatch::fleet {

class Reputations {
 public:
  Reputations(FleetState& snapshot, const Rules& rules, Time now, Plan& plan)
      : snapshot_(snapshot),
        rules_(rules),
        now_(now),
        plan_(plan),
        docket_(snapshot, rules, "numeric"),
        ailments_(snapshot, rules, now),
        scores_(snapshot, docket_, rules, now) {}

  /// Moves the snapshot's cards, and adds the decisions to the plan.
  void update() {
    for (auto& [id, card] : snapshot_.cards) {
      if (card.state >= State::kInRepair) continue;
      Case earned = judge(card);
      queue_replay(card, earned.state);
      Case ailing = ailments_.of(card);
      // No restart cures a card that may compute wrongly.
      const bool is_accused =
          is_out(earned.state) || std::ranges::any_of(current(card), [](const Flag* flag) {
            return flag->strength != Strength::kSuspicion;
          });
      const std::string_view remedy = is_accused ? "" : ailing.remedy;
      if (ailing.state > earned.state) earned = std::move(ailing);
      const State deserved = earned.state;
      if (deserved > card.state || (deserved < card.state && may_improve(card, earned)))
        move(card, std::move(earned));
      if (!remedy.empty() && card.state == deserved) queue_remedy(card, remedy);
    }
  }

 private:
  void move(Card& card, Case earned) {
    Decision decision{false, card.id, card.node, card.state, earned.state, earned.reason};
    for (const Flag* flag : docket_.of(card.id)) {
      if (flag->live_events() != 0) decision.evidence.push_back(flag->finding);
    }
    ailments_.add_evidence(card.id, decision.evidence);
    plan_.decisions.push_back(std::move(decision));
    card.state = earned.state;
    card.since = now_;
    card.reason = std::move(earned.reason);
  }

  void queue_remedy(const Card& card, std::string_view remedy) {
    const std::string& key = plan_.remedies[card.id] =
        fmt::format("remedy {} {} {}", remedy, card.id, card.since);
    if (snapshot_.tasks.insert(key).second)
      plan_.tasks.push_back({key, "remedy", card.id, card.node, std::string(remedy)});
  }

  /// The card's flags that count, and have come since its last release.
  [[nodiscard]] std::vector<const Flag*> current(const Card& card) const {
    std::vector<const Flag*> flags = docket_.of(card.id);
    std::erase_if(flags, [&](const Flag* flag) {
      return !is_current(*flag, card) || docket_.is_explained(*flag);
    });
    return flags;
  }

  [[nodiscard]] bool is_stale(const Flag& flag) const noexcept {
    return now_ - flag.last_at > days(rules_.stale_days);
  }

  Case judge(const Card& card) {
    const std::vector<const Flag*> flags = current(card);
    const Flag* proof = nullptr;
    for (const Flag* flag : flags) proof = flag->strength != Strength::kSuspicion ? flag : proof;
    if (const auto guilt = guilt_of(card, flags)) {
      if (card.state == State::kQuarantined || !is_refused(card, *guilt->second))
        return {State::kQuarantined, guilt->first};
    }
    const Score score = scores_.of(card);
    const std::string suspicions = fmt::format("suspicions in {} score {:.2f}",
                                               count_of(score.jobs, "unrelated job"), score.value);
    if (score.keeps_out(card, rules_) ||
        (score.derates(rules_) && !is_refused(card, *flags.back())))
      return {State::kDerated, suspicions};
    if (proof != nullptr) {
      return {State::kWatched, proof->is_placed ? "it has a proof against it"
                                                : "it is among the suspects of an unplaced proof"};
    }
    note_late_proofs(card);
    if (score.value >= rules_.watch_score) return {State::kWatched, suspicions};
    if (card.released_at == 0) return {State::kHealthy, "nothing counts against it any more"};
    if (card.exposure - card.exposure_at_release < hours(rules_.probation_hours))
      return {State::kOnProbation, "it has not yet worked long enough since its release"};
    return {State::kHealthy, "it has worked cleanly since its release"};
  }

  /// Why it should be quarantined, with the flag that decides.
  [[nodiscard]] std::optional<std::pair<std::string, const Flag*>> guilt_of(
      const Card& card, const std::vector<const Flag*>& flags) const {
    std::optional<std::pair<std::string, const Flag*>> guilt;
    std::set<std::string_view> ties;
    bool is_replayed = false;
    for (const Flag* flag : flags) {
      if (flag->strength == Strength::kReplay) {
        guilt = {"a replay has shown it to compute wrongly", flag};
        is_replayed = !is_stale(*flag);
      } else if (flag->strength != Strength::kProof || is_replayed) {
        continue;
      } else if (flag->is_placed) {
        if (const std::int64_t proofs = docket_.proofs_of(card.id); proofs >= rules_.proofs)
          guilt = {fmt::format("it has {} against it", count_of(proofs, "independent proof")),
                   flag};
        else if (docket_.was_convicted(card.id))
          guilt = {"it has a new proof against it, after an earlier conviction", flag};
      } else if (docket_.stands_out(*flag) && ties.insert(flag->run).second &&
                 std::ssize(ties) >= rules_.unplaced_proofs) {
        guilt = {fmt::format("it is the one card in all of {} unplaced proofs", ties.size()), flag};
      }
    }
    return guilt;
  }

  bool is_refused(const Card& card, const Flag& decisive) {
    const auto refuse = [&](const char* guard, std::string reason) {
      plan_.refusals.push_back({guard, card.id, card.node, std::move(reason), decisive.first_at});
      return true;
    };
    if (is_stale(decisive))
      return refuse("stale", fmt::format("its evidence is over {:g} days old", rules_.stale_days));
    if (decisive.strength != Strength::kReplay && is_untried(decisive.software)) {
      return refuse("new_software",
                    fmt::format("{} is under {:g} hours old, so it takes a replay to blame a card",
                                decisive.software, rules_.new_software_hours));
    }
    if (decisive.strength != Strength::kProof || snapshot_.node_count < rules_.grace_from_nodes)
      return false;
    // A storm's first minutes look like one bad card.
    if (now_ - decisive.first_at < hours(rules_.grace_minutes / 60)) {
      return refuse("grace", fmt::format("it waits {:g} minutes, to see if other nodes follow",
                                         rules_.grace_minutes));
    }
    if (const std::int64_t nodes = newly_proven_nodes(); nodes >= rules_.storm_nodes) {
      return refuse("grace",
                    fmt::format("it waits, since {} nodes have just had a first proof", nodes));
    }
    return false;
  }

  [[nodiscard]] std::int64_t newly_proven_nodes() const {
    constexpr double kGraces = 4;
    std::set<std::string_view> nodes;
    for (const Flag* each : docket_.all()) {
      const Flag& flag = *each;
      if (flag.strength == Strength::kProof && flag.live_events() != 0 &&
          now_ - flag.first_at < hours(kGraces * rules_.grace_minutes / 60) &&
          &docket_.likeliest(flag) == &flag) {
        nodes.insert(docket_.node_of(flag));
      }
    }
    return std::ssize(nodes);
  }

  /// A release that is rolled out job by job flags one card first, and shows as a storm only later.
  [[nodiscard]] bool is_untried(const std::string& software) const {
    const Time trial = hours(rules_.new_software_hours);
    const auto known = snapshot_.software.find(software);
    return known != snapshot_.software.end() && now_ - known->second.first_seen < trial &&
           std::ranges::any_of(
               snapshot_.software,
               [&](const auto& other) {
                 return other.second.first_seen <= known->second.first_seen - trial;
               });
  }

  /// Those that the policy had seen by then have queued a replay, and the release has covered them.
  void note_late_proofs(const Card& card) {
    for (const Flag* flag : docket_.of(card.id)) {
      if (flag->strength != Strength::kSuspicion && flag->live_events() != 0 &&
          flag->last_at <= card.repaired_at && !is_stale(*flag) &&
          !snapshot_.tasks.contains("replay " + flag->run)) {
        plan_.refusals.push_back({"before_repair", card.id, card.node,
                                  "its proofs are from before its release", card.repaired_at});
        return;
      }
    }
  }

  /// Once the scheduler has been told of a quarantine, only a release ends it.
  bool may_improve(const Card& card, Case& earned) {
    if (card.state != State::kQuarantined) return true;
    const auto node = snapshot_.nodes.find(card.node);
    if (node == snapshot_.nodes.end() || node->second.marked_at < card.since) {
      earned.reason = "the evidence for its quarantine has been withdrawn or set aside";
      return true;
    }
    plan_.warnings.push_back({"in_doubt", card.id, card.node,
                              "the evidence for its quarantine has been withdrawn or set aside; "
                              "test it, and release it if it passes",
                              card.since, true});
    return false;
  }

  void queue_replay(const Card& card, State state) {
    const std::vector<const Flag*> flags = current(card);
    const bool is_needless = std::ranges::count(flags, Strength::kReplay, &Flag::strength) != 0;
    for (const Flag* flag : flags) {
      const bool is_lasting = flag->last_at - flag->first_at >= hours(rules_.lasting_hours) ||
                              (state == State::kDerated && flag == flags.back());
      if (is_stale(*flag) || (flag->strength == Strength::kSuspicion && !is_lasting)) continue;
      if (std::string key = "replay " + flag->run; snapshot_.tasks.insert(key).second)
        (is_needless ? plan_.needless : plan_.tasks)
            .push_back({std::move(key), "replay", card.id, card.node, flag->run});
    }
  }

  FleetState& snapshot_;
  const Rules& rules_;
  Time now_;
  Plan& plan_;
  FindingIndex docket_;
  HealthPolicy ailments_;
  Scores scores_;
};

}  // namespace sdcwatch::fleet
