#pragma once

// The policy's first stage: finding storms. A storm is a crowd of findings on many nodes. Cards
// fail one at a time, so a crowd has another cause, such as a bug or a noisy job.

#include <functional>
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
  }

  [[nodiscard]] const std::vector<Storm>& all() const noexcept { return storms_; }

  /// The storm that the finding is part of, or null.
  [[nodiscard]] const Storm* containing(const CardFinding& finding) const {
    const auto found = members_.find(&index_.likeliest(finding));
    return found != members_.end() ? &storms_[found->second] : nullptr;
  }

 private:
  using Findings = std::vector<const CardFinding*>;
  /// How many nodes make a storm, in the window between these two findings.
  using Threshold = std::function<double(const CardFinding& first, const CardFinding& last)>;

  /// Finds the storms among the findings of one strength. Drills are left out, and so are the
  /// lesser findings on cards that a replay has convicted.
  void search(Strength strength) {
    strength_ = strength;
    Findings findings;
    constexpr const char* kNouns[] = {"suspicions", "proofs", "failed replays"};
    noun_ = index_.kind() == "numeric" ? kNouns[static_cast<int>(strength)]
            : index_.kind() == "slow"  ? "slowdowns"
                                       : "hangs";
    for (const CardFinding* finding : index_.all()) {
      if (finding->strength != strength || finding->is_drill() ||
          &index_.likeliest(*finding) != finding)
        continue;
      if (strength == Strength::kReplay || !index_.has_failed_replay(finding->card))
        findings.push_back(finding);
    }
    const double share =
        strength == Strength::kSuspicion ? rules_.suspicion_storm_share : rules_.storm_share;
    const auto threshold_for = [&](std::int64_t nodes) {
      return std::max(static_cast<double>(rules_.storm_nodes), share * static_cast<double>(nodes));
    };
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

  /// Finds the storms among health findings, for each check. Parts fail daily in a large fleet, so
  /// only a large share of the nodes is a storm, as when the cooling fails.
  void search_checks() {
    const double threshold =
        std::max(static_cast<double>(rules_.storm_nodes),
                 rules_.suspicion_storm_share * static_cast<double>(fleet_state_.node_count));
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
    for (const CardFinding* finding : findings) chance_so_far[finding] = sum += chance_of(*finding);
    for (const auto& [rank, group] : group_by(findings, &CardFinding::rank)) {
      sweep(group, window, "follows_rank", fmt::format("as rank {}", rank),
            [&](const CardFinding& first, const CardFinding& last) {
              const double chance = chance_so_far[&last] - chance_so_far[&first] + chance_of(first);
              return std::max(static_cast<double>(rules_.storm_nodes), 2 * chance - 1e-6);
            });
    }
  }

  /// The probability that the finding would fall on its rank by chance.
  static double chance_of(const CardFinding& finding) noexcept {
    return 1 / static_cast<double>(std::max<std::int64_t>(1, finding.job_ranks));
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
    std::size_t most = 0;
    for (std::size_t first = 0; first < findings.size() && findings.size() > 1; ++first) {
      for (; end < findings.size() && findings[end]->last_at - findings[first]->last_at <= window;
           ++end)
        ++nodes[index_.node_of(*findings[end])];
      if (nodes.size() > 1 &&
          static_cast<double>(nodes.size()) >= threshold(*findings[first], *findings[end - 1])) {
        if (first >= taken) {
          storms_.push_back({guard, {}, strength_, findings[first]->last_at});
          most = 0;
        }
        for (taken = std::max(taken, first); taken < end; ++taken) {
          members_.try_emplace(findings[taken], storms_.size() - 1);
          storms_.back().nodes.insert(index_.node_of(*findings[taken]));
        }
        storms_.back().last_at = findings[end - 1]->last_at;
        if (std::exchange(most, std::max(most, nodes.size())) < nodes.size()) {
          storms_.back().reason =
              fmt::format("{} nodes had {} {} within {:g} hours; these are set aside", most, noun_,
                          where, static_cast<double>(window) / kHour);
        }
      }
      const std::string& leaving = index_.node_of(*findings[first]);
      if (--nodes[leaving] == 0) nodes.erase(leaving);
    }
  }

  const FleetState& fleet_state_;
  const FindingIndex& index_;
  const Rules& rules_;
  Strength strength_ = Strength::kSuspicion;
  std::string_view noun_;
  std::vector<Storm> storms_;
  std::unordered_map<const CardFinding*, std::size_t> members_;  ///< Indexes into `storms_`.
};

}  // namespace sdcwatch::fleet
