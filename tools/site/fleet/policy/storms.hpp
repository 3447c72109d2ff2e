#pragma once

// The policy's first stage: finding storms. A storm is a crowd of findings on many nodes. Cards
// fail one at a time, so a crowd has another cause, such as a bug or a noisy job.

#include <functional>
#include <unordered_set>
#include <utility>

#include "finding_index.hpp"

namespace sdcwatch::fleet {

/// The storms among the findings of one kind. They are looked for across the fleet, and within each
/// job, rank number and software version.
class Storms {
 public:
  struct Storm {
    std::string guard;
    std::string reason;
    Strength strength = Strength::kSuspicion;
    Time began = 0;
    Time last_at = 0;
    std::set<std::string> nodes{};
  };

  Storms(const FleetState& fleet_state, const FindingIndex& index, const Rules& rules)
      : fleet_state_(fleet_state), index_(index), rules_(rules) {
    if (index.kind() == "health") {
      search_checks();
      return;
    }
    for (const Strength strength : {Strength::kSuspicion, Strength::kProof, Strength::kReplay})
      search(strength);
    // Reruns outrank drift: they add to a storm of drift, but only their own storm takes them in.
    if (std::ranges::any_of(index.all(), &CardFinding::is_drift))
      search(Strength::kProof, /*is_for_drift=*/true);
  }

  [[nodiscard]] const std::vector<Storm>& all() const noexcept { return storms_; }

  /// The storm that the finding is part of, or null.
  [[nodiscard]] const Storm* containing(const CardFinding& finding) const {
    const auto found = members_.find(&index_.likeliest(finding));
    return found != members_.end() ? &storms_[found->second] : nullptr;
  }

  /// Whether the finding came during a storm, but its card's evidence is unlike the storm's.
  [[nodiscard]] bool stands_out(const CardFinding& finding) const {
    return outliers_.contains(&index_.likeliest(finding));
  }

 private:
  /// A card stands out from a storm if it has this many times the events of the storm's others.
  static constexpr std::int64_t kOutlierFactor = 8;

  /// How many nodes make a storm, in the window between these two findings.
  using Threshold = std::function<double(const CardFinding& first, const CardFinding& last)>;

  /// Finds the storms among the findings of one strength. Drills are left out, and so are the
  /// lesser findings on cards that a replay has convicted.
  void search(Strength strength, bool is_for_drift = false) {
    strength_ = strength;
    is_for_drift_ = is_for_drift;
    Findings findings;
    constexpr const char* kNouns[] = {"suspicions", "proofs", "failed replays"};
    noun_ = index_.kind() == "numeric" ? kNouns[static_cast<int>(strength)]
            : index_.kind() == "slow"  ? "slowdowns"
                                       : "hangs";
    for (const CardFinding* finding : index_.all()) {
      if (finding->strength != strength || finding->is_drill() ||
          &index_.likeliest(*finding) != finding || (finding->is_drift() && !is_for_drift))
        continue;
      if (strength == Strength::kReplay || !index_.has_failed_replay(finding->card))
        findings.push_back(finding);
    }
    if (is_for_drift) take_out_scripts(findings);
    const double share =
        strength == Strength::kSuspicion ? rules_.suspicion_storm_share : rules_.storm_share;
    const auto threshold_for = [&](std::int64_t nodes) { return rules_.storm_size(share, nodes); };
    const Time window = hours(rules_.storm_hours);
    const auto search_fleet = [&] {
      sweep(findings, window, "many_nodes", "across the fleet",
            [&](const CardFinding&, const CardFinding&) {
              return threshold_for(fleet_state_.node_count);
            });
    };
    // A replay rules out the job and the software. Its reference may be the bad card, though, so
    // failed replays can still make a storm across the fleet.
    if (strength != Strength::kSuspicion) search_fleet();
    if (strength == Strength::kReplay) return;

    for (const auto& [family, group] : group_by(findings, &CardFinding::family)) {
      sweep(group, window, "follows_job", fmt::format("in job {}", family),
            [&](const CardFinding& first, const CardFinding&) {
              return threshold_for(first.job_nodes);
            });
      for (const auto& [rank, of_rank] : group_by(group, &CardFinding::rank)) {
        if (of_rank.size() < 2 || of_rank[0]->job_ranks == 1) continue;
        sweep(of_rank, days(rules_.stale_days), "follows_rank",
              fmt::format("as rank {} of job {}", rank, family),
              [&](const CardFinding&, const CardFinding&) { return threshold_for(0) - 1; });
      }
    }
    // Noisy jobs are routine, so their suspicions must not add up to a storm across the fleet.
    if (strength == Strength::kSuspicion)
      std::erase_if(findings,
                    [&](const CardFinding* finding) { return members_.contains(finding); });
    search_ranks(findings, window);
    if (strength == Strength::kSuspicion) search_fleet();
    for (const auto& [name, group] : group_by(findings, &CardFinding::software)) {
      const auto known = fleet_state_.software.find(name);
      if (known == fleet_state_.software.end()) continue;
      sweep(group, window, "follows_software", fmt::format("under {}", name),
            [&](const CardFinding&, const CardFinding&) {
              return threshold_for(known->second.nodes);
            });
    }
  }

  /// Finds drift that began at the same site and step on several nodes, as when one script is run
  /// again and again. It is removed from `findings`, so that it adds to no other storm.
  void take_out_scripts(Findings& findings) {
    std::map<std::pair<std::string_view, std::int64_t>, Findings> by_place;
    for (const CardFinding* finding : findings) {
      if (finding->is_drift()) by_place[{finding->site, finding->step}].push_back(finding);
    }
    for (const auto& [place, group] : by_place) {
      sweep(group, days(rules_.stale_days), "follows_job",
            fmt::format("from step {} at {}", place.second, place.first),
            [&](const CardFinding&, const CardFinding&) { return rules_.storm_nodes - 1; });
    }
    std::erase_if(findings, [&](const CardFinding* finding) {
      return finding->is_drift() && members_.contains(finding);
    });
  }

  /// Finds the storms among health findings, for each check. Parts fail daily in a large fleet, so
  /// only a large share of the nodes is a storm, as when the cooling fails.
  void search_checks() {
    const double threshold =
        rules_.storm_size(rules_.suspicion_storm_share, fleet_state_.node_count);
    noun_ = "findings";
    for (const bool is_severe : {false, true}) {
      strength_ = is_severe ? Strength::kProof : Strength::kSuspicion;
      Findings findings = index_.all();
      std::erase_if(findings, [&](const CardFinding* finding) {
        return finding->is_drill() || (finding->strength != Strength::kSuspicion) != is_severe;
      });
      for (const auto& [check, group] : group_by(findings, &CardFinding::family)) {
        sweep(group, hours(rules_.storm_hours), "many_nodes", fmt::format("of the check {}", check),
              [&](const CardFinding&, const CardFinding&) { return threshold; });
      }
    }
  }

  /// Finds storms that follow one rank number across jobs. In small jobs, findings fall on the same
  /// low rank by chance, so a storm takes twice as many nodes as chance would give.
  void search_ranks(const Findings& findings, Time window) {
    std::unordered_map<const CardFinding*, double> chance_so_far;
    double sum = 0;
    for (const CardFinding* finding : findings)
      chance_so_far[finding] = sum += finding->chance_of_rank();
    for (const auto& [rank, group] : group_by(findings, &CardFinding::rank)) {
      sweep(group, window, "follows_rank", fmt::format("as rank {}", rank),
            [&](const CardFinding& first, const CardFinding& last) {
              const double chance =
                  chance_so_far[&last] - chance_so_far[&first] + first.chance_of_rank();
              return std::max(static_cast<double>(rules_.storm_nodes), 2 * chance - 1e-6);
            });
    }
  }

  template <class Key>
  static std::map<Key, Findings> group_by(const Findings& findings, Key CardFinding::* key) {
    std::map<Key, Findings> groups;
    for (const CardFinding* finding : findings) groups[finding->*key].push_back(finding);
    return groups;
  }

  /// Slides a window over `findings`, which are in order of time. Each window whose nodes reach the
  /// threshold is a storm, and windows that overlap are one storm.
  void sweep(const Findings& findings, Time window, const char* guard, const std::string& where,
             const Threshold& threshold) {
    std::unordered_map<std::string_view, int> nodes;
    std::size_t end = 0;
    std::size_t taken = 0;
    std::vector<std::pair<Findings, std::size_t>> crowds;  // Each with its most nodes in a window.
    for (std::size_t first = 0; first < findings.size() && findings.size() > 1; ++first) {
      for (; end < findings.size() && findings[end]->last_at - findings[first]->last_at <= window;
           ++end)
        ++nodes[index_.node_of(*findings[end])];
      if (nodes.size() > 1 &&
          static_cast<double>(nodes.size()) >= threshold(*findings[first], *findings[end - 1])) {
        if (first >= taken) crowds.emplace_back();
        auto& [crowd, most_nodes] = crowds.back();
        for (taken = std::max(taken, first); taken < end; ++taken) crowd.push_back(findings[taken]);
        most_nodes = std::max(most_nodes, nodes.size());
      }
      const std::string& leaving = index_.node_of(*findings[first]);
      if (--nodes[leaving] == 0) nodes.erase(leaving);
    }
    for (const auto& [crowd, most_nodes] : crowds) {
      add_storm(crowd, window, guard,
                fmt::format("{} nodes had {} {} within {:g} hours; these are set aside", most_nodes,
                            noun_, where, static_cast<double>(window) / kHour));
    }
  }

  /// Makes a storm of the findings in `crowd`, and takes in those that do not stand out.
  void add_storm(const Findings& crowd, Time window, const char* guard, std::string reason) {
    if (is_for_drift_ && std::ranges::none_of(crowd, &CardFinding::is_drift)) return;
    const std::set<std::string_view> outlying = outlying_cards(crowd, window);
    Storm& storm = storms_.emplace_back(
        Storm{guard, std::move(reason), strength_, crowd.front()->last_at, crowd.back()->last_at});
    for (const CardFinding* finding : crowd) {
      storm.nodes.insert(index_.node_of(*finding));
      if (is_for_drift_ && !finding->is_drift()) continue;
      if (outlying.contains(finding->card)) {
        outliers_.insert(finding);
      } else {
        members_.try_emplace(finding, storms_.size() - 1);
      }
    }
  }

  /// The cards whose evidence a storm does not explain: those with far more events than its others,
  /// and one whose evidence began over a `window` before any other's.
  [[nodiscard]] std::set<std::string_view> outlying_cards(const Findings& crowd,
                                                          Time window) const {
    struct Evidence {
      std::string_view card;
      std::int64_t events = 0;
      Time first_at = 0;
    };
    std::vector<Evidence> cards;
    std::unordered_map<std::string_view, std::size_t> positions;
    for (const CardFinding* finding : crowd) {
      const auto [position, is_new] = positions.try_emplace(finding->card, cards.size());
      if (is_new) cards.push_back({finding->card, 0, finding->first_at});
      Evidence& evidence = cards[position->second];
      evidence.events += finding->events;
      evidence.first_at = std::min(evidence.first_at, finding->first_at);
    }
    std::set<std::string_view> outlying;
    std::ranges::sort(cards, {}, &Evidence::first_at);
    if (cards[1].first_at - cards[0].first_at > window) outlying.insert(cards[0].card);
    // Two bad cards must not hide each other, so the measure is the card in place `storm_nodes`, or
    // in a large storm the one a tenth of the way down.
    std::ranges::sort(cards, std::greater{}, &Evidence::events);
    const std::size_t place = std::min(
        cards.size(), std::max(cards.size() / 10, static_cast<std::size_t>(rules_.storm_nodes)));
    for (const Evidence& evidence : cards) {
      if (evidence.events >= kOutlierFactor * cards[place - 1].events)
        outlying.insert(evidence.card);
    }
    return outlying;
  }

  const FleetState& fleet_state_;
  const FindingIndex& index_;
  const Rules& rules_;
  Strength strength_ = Strength::kSuspicion;
  bool is_for_drift_ = false;
  std::string_view noun_;
  std::vector<Storm> storms_;
  std::unordered_map<const CardFinding*, std::size_t> members_;  ///< Indexes into `storms_`.
  std::unordered_set<const CardFinding*> outliers_;
};

}  // namespace sdcwatch::fleet
