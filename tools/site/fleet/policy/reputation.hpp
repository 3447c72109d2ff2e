#pragma once

// The policy's second stage: the state of each card.

#include "grounds.hpp"
#include "health_policy.hpp"

namespace sdcwatch::fleet {

/// Assesses each card's numerical findings, and combines the result with that of `HealthPolicy`. It
/// also queues the replays and remedies that the findings call for.
class Reputations {
 public:
  Reputations(FleetState& fleet_state, const Rules& rules, Time now, Plan& plan)
      : fleet_state_(fleet_state),
        rules_(rules),
        now_(now),
        plan_(plan),
        index_(fleet_state, rules, "numeric"),
        health_policy_(fleet_state, rules, now),
        scores_(fleet_state, index_, rules, now),
        weigher_(fleet_state, index_, rules, now) {
    for (const CardFinding& finding : fleet_state.findings) {
      if (finding.live_events() != 0 || rules.is_stale(finding, now)) continue;
      const auto card = fleet_state.cards.find(finding.card);
      if (card != fleet_state.cards.end() && !is_cleared(finding, card->second))
        in_storms_.insert(finding.card);
    }
  }

  /// Changes the cards' states in the `FleetState`, and adds each change to the plan. Cards that
  /// are in repair or retired are left alone.
  void update() {
    for (auto& [id, card] : fleet_state_.cards) {
      if (card.state >= State::kInRepair) continue;
      Assessment assessment = assess_numeric(card);
      queue_replay(card, assessment.state);
      Assessment by_health = health_policy_.of(card);
      // A card that may compute wrongly gets no remedy, since no reset fixes that.
      const bool may_compute_wrongly =
          is_out(assessment.state) ||
          std::ranges::any_of(current(card), [](const CardFinding* finding) {
            return finding->strength != Strength::kSuspicion;
          });
      const std::string_view remedy = may_compute_wrongly ? "" : by_health.remedy;
      if (by_health.state > assessment.state) assessment = std::move(by_health);
      if (assessment.state < State::kWatched && in_storms_.contains(id))
        assessment = {State::kWatched, "it had findings in a storm"};
      const State assessed_state = assessment.state;
      if (assessed_state > card.state ||
          (assessed_state < card.state && may_improve(card, assessment)))
        change_state(card, std::move(assessment));
      if (!remedy.empty() && card.state == assessed_state) queue_remedy(card, remedy);
    }
  }

 private:
  void change_state(Card& card, Assessment assessment) {
    Decision decision{false, card.id, card.node, card.state, assessment.state, assessment.reason};
    for (const CardFinding* finding : index_.of(card.id)) {
      if (finding->live_events() != 0) decision.evidence.push_back(finding->id);
    }
    health_policy_.add_evidence(card.id, decision.evidence);
    plan_.decisions.push_back(std::move(decision));
    card.state = assessment.state;
    card.since = now_;
    card.reason = std::move(assessment.reason);
  }

  void queue_remedy(const Card& card, std::string_view remedy) {
    const std::string& key = plan_.remedies[card.id] =
        fmt::format("remedy {} {} {}", remedy, card.id, card.since);
    if (fleet_state_.tasks.insert(key).second)
      plan_.tasks.push_back({key, "remedy", card.id, card.node, std::string(remedy)});
  }

  /// The card's numerical findings that count: not suppressed, not ended by a release, and not
  /// explained by another card.
  [[nodiscard]] std::vector<const CardFinding*> current(const Card& card) const {
    std::vector<const CardFinding*> findings = index_.of(card.id);
    std::erase_if(findings, [&](const CardFinding* finding) {
      return !is_current(*finding, card) || index_.is_explained(*finding);
    });
    return findings;
  }

  /// The state that the card's numerical findings call for, once the guards have had their say.
  Assessment assess_numeric(Card& card) {
    const std::vector<const CardFinding*> findings = current(card);
    const CardFinding* proof = nullptr;
    for (const CardFinding* finding : findings)
      proof = finding->strength != Strength::kSuspicion ? finding : proof;
    if (const auto grounds = weigher_.against(card, findings)) {
      card.has_only_drift = grounds->has_only_drift;
      if (card.state == State::kQuarantined ||
          !is_refused(card, *grounds->decisive, grounds->is_weak))
        return {State::kQuarantined, grounds->reason};
    }
    const Score score = scores_.of(card);
    const std::string suspicions = fmt::format("suspicions in {} score {:.2f}",
                                               count_of(score.jobs, "unrelated job"), score.value);
    if (score.keeps_out(card, rules_) ||
        (score.derates(rules_) && !is_refused(card, *findings.back())))
      return {State::kDerated, suspicions};
    if (proof != nullptr) {
      return {State::kWatched, proof->is_placed ? "it has a proof against it"
                                                : "it is among the suspects of an unplaced proof"};
    }
    refuse_late_proofs(card);
    if (score.value >= rules_.watch_score) return {State::kWatched, suspicions};
    if (card.released_at == 0) return {State::kHealthy, "nothing counts against it any more"};
    if (card.exposure - card.exposure_at_release < hours(rules_.probation_hours))
      return {State::kOnProbation, "it has not yet worked long enough since its release"};
    return {State::kHealthy, "it has worked cleanly since its release"};
  }

  /// Whether a guard forbids taking the card out for this finding. If so, the refusal is added to
  /// the plan.
  bool is_refused(const Card& card, const CardFinding& decisive, bool is_weak = false) {
    const auto refuse = [&](const char* guard, std::string reason) {
      plan_.refusals.push_back({guard, card.id, card.node, std::move(reason), decisive.first_at});
      return true;
    };
    if (rules_.is_stale(decisive, now_))
      return refuse("stale", fmt::format("its evidence is over {:g} days old", rules_.stale_days));
    if (decisive.strength != Strength::kReplay && is_new_software(decisive.software)) {
      return refuse("new_software",
                    fmt::format("{} is under {:g} hours old, so it takes a replay to blame a card",
                                decisive.software, rules_.new_software_hours));
    }
    if (is_weak && rules_.can_replay &&
        !fleet_state_.fruitless_replays.contains(replay_key(decisive))) {
      return refuse("replay",
                    "a job could have caused its few proofs, so it takes a failed replay or more "
                    "proofs");
    }
    if (decisive.strength != Strength::kProof || fleet_state_.node_count < rules_.grace_from_nodes)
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

  /// How many nodes have a proof that began within the last four grace periods.
  [[nodiscard]] std::int64_t newly_proven_nodes() const {
    constexpr double kGraces = 4;
    std::set<std::string_view> nodes;
    for (const CardFinding* each : index_.all()) {
      const CardFinding& finding = *each;
      if (finding.strength == Strength::kProof && finding.live_events() != 0 &&
          now_ - finding.first_at < hours(kGraces * rules_.grace_minutes / 60) &&
          &index_.likeliest(finding) == &finding) {
        nodes.insert(index_.node_of(finding));
      }
    }
    return std::ssize(nodes);
  }

  /// Whether the software is under `new_software_hours` old, in a fleet that has run older
  /// software. A faulty version that is rolled out job by job hits one card first, and shows as a
  /// storm only later.
  [[nodiscard]] bool is_new_software(const std::string& software) const {
    const Time trial = hours(rules_.new_software_hours);
    const auto known = fleet_state_.software.find(software);
    return known != fleet_state_.software.end() && now_ - known->second.first_seen < trial &&
           std::ranges::any_of(
               fleet_state_.software,
               [&](const auto& other) {
                 return other.second.first_seen <= known->second.first_seen - trial;
               });
  }

  /// Adds a refusal if a proof from before the card's release has arrived only after it. A proof
  /// that was known before the release is recognised by the replay that it queued.
  void refuse_late_proofs(const Card& card) {
    for (const CardFinding* finding : index_.of(card.id)) {
      if (finding->strength != Strength::kSuspicion && finding->live_events() != 0 &&
          finding->last_at <= card.repaired_at && !rules_.is_stale(*finding, now_) &&
          !fleet_state_.tasks.contains(replay_key(*finding))) {
        plan_.refusals.push_back({"before_repair", card.id, card.node,
                                  "its proofs are from before its release", card.repaired_at});
        return;
      }
    }
  }

  /// Whether the card may move to a better state. Once the scheduler has been told of a quarantine,
  /// only a release ends it, so this adds a warning instead.
  bool may_improve(const Card& card, Assessment& assessment) {
    if (card.state != State::kQuarantined) return true;
    const auto node = fleet_state_.nodes.find(card.node);
    if (node == fleet_state_.nodes.end() || node->second.marked_at < card.since) {
      assessment.reason = "the evidence for its quarantine has been withdrawn or set aside";
      return true;
    }
    plan_.warnings.push_back({"in_doubt", card.id, card.node,
                              "the evidence for its quarantine has been withdrawn or set aside; "
                              "test it, and release it if it passes",
                              card.since, true});
    return false;
  }

  static std::string replay_key(const CardFinding& finding) { return "replay " + finding.run; }

  /// Queues one replay for each run with a proof or a lasting suspicion, and for the last run of a
  /// card with a high score, unless a replay has already convicted the card.
  void queue_replay(const Card& card, State state) {
    const std::vector<const CardFinding*> findings = current(card);
    const bool is_skipped =
        std::ranges::count(findings, Strength::kReplay, &CardFinding::strength) != 0;
    const bool scores_high = state == State::kDerated || scores_.of(card).is_high(rules_);
    for (const CardFinding* finding : findings) {
      const bool is_lasting = finding->last_at - finding->first_at >= hours(rules_.lasting_hours) ||
                              (scores_high && finding == findings.back());
      if (rules_.is_stale(*finding, now_) ||
          (finding->strength == Strength::kSuspicion && !is_lasting))
        continue;
      if (std::string key = replay_key(*finding); fleet_state_.tasks.insert(key).second)
        (is_skipped ? plan_.skipped_tasks : plan_.tasks)
            .push_back({std::move(key), "replay", card.id, card.node, finding->run});
    }
  }

  FleetState& fleet_state_;
  const Rules& rules_;
  Time now_;
  Plan& plan_;
  FindingIndex index_;
  HealthPolicy health_policy_;
  Scores scores_;
  ProofWeigher weigher_;
  std::set<std::string_view> in_storms_;  ///< The cards with a recent finding that is suppressed.
};

}  // namespace sdcwatch::fleet
