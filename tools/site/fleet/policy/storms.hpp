#pragma once

// Finds flags that come in crowds. Cards fail one at a time, so a crowd has another cause.

#include <functional>
#include <utility>

#include "finding_index.hpp"

namespace sdcwatch::fleet {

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

  Storms(const FleetState& snapshot, const FindingIndex& docket, const Rules& rules)
      : snapshot_(snapshot), docket_(docket), rules_(rules) {
    if (docket.kind() == "health") {
      search_checks();
      return;
    }
    for (const Strength strength : {Strength::kSuspicion, Strength::kProof, Strength::kReplay})
      search(strength);
  }

  [[nodiscard]] const std::vector<Storm>& all() const noexcept { return storms_; }

  /// The one that the flag is part of, or null.
  [[nodiscard]] const Storm* around(const Flag& flag) const {
    const auto found = members_.find(&docket_.likeliest(flag));
    return found != members_.end() ? &storms_[found->second] : nullptr;
  }

 private:
  using Flags = std::vector<const Flag*>;
  /// How many nodes make a storm, among flags from one time to another.
  using Threshold = std::function<double(const Flag& first, const Flag& last)>;

  void search(Strength strength) {
    strength_ = strength;
    Flags flags;
    constexpr const char* kWhat[] = {"suspicions", "proofs", "failed replays"};
    what_ = docket_.kind() == "numeric" ? kWhat[static_cast<int>(strength)]
            : docket_.kind() == "slow"  ? "slowdowns"
                                        : "hangs";
    for (const Flag* flag : docket_.all()) {
      if (flag->strength != strength || flag->is_drill() || &docket_.likeliest(*flag) != flag)
        continue;
      if (strength == Strength::kReplay || !docket_.has_failed_replay(flag->card))
        flags.push_back(flag);
    }
    const double share =
        strength == Strength::kSuspicion ? rules_.suspicion_storm_share : rules_.storm_share;
    const auto among = [&](std::int64_t nodes) {
      return std::max(static_cast<double>(rules_.storm_nodes), share * static_cast<double>(nodes));
    };
    const Time window = hours(rules_.storm_hours);
    const auto search_fleet = [&] {
      sweep(flags, window, "many_nodes", "across the fleet",
            [&](const Flag&, const Flag&) { return among(snapshot_.node_count); });
    };
    // A replay has ruled the job and the software out, but its reference may be the bad card.
    if (strength != Strength::kSuspicion) search_fleet();
    if (strength == Strength::kReplay) return;

    for (const auto& [family, group] : split(flags, &Flag::family)) {
      sweep(group, window, "follows_job", fmt::format("in job {}", family),
            [&](const Flag& first, const Flag&) { return among(first.job_nodes); });
      for (const auto& [rank, seated] : split(group, &Flag::rank)) {
        if (seated.size() < 2 || seated[0]->job_ranks == 1) continue;
        sweep(seated, days(rules_.stale_days), "follows_rank",
              fmt::format("as rank {} of job {}", rank, family),
              [&](const Flag&, const Flag&) { return among(0) - 1; });
      }
    }
    // Noisy jobs are routine, and add up to no storm.
    if (strength == Strength::kSuspicion)
      std::erase_if(flags, [&](const Flag* flag) { return members_.contains(flag); });
    search_ranks(flags, window);
    if (strength == Strength::kSuspicion) search_fleet();
    for (const auto& [name, group] : split(flags, &Flag::software)) {
      const auto known = snapshot_.software.find(name);
      if (known == snapshot_.software.end()) continue;
      sweep(group, window, "follows_software", fmt::format("under {}", name),
            [&](const Flag&, const Flag&) { return among(known->second.nodes); });
    }
  }

  /// Parts fail daily in a large fleet, so only a large share is a storm, as when the cooling
  /// fails.
  void search_checks() {
    const double threshold =
        std::max(static_cast<double>(rules_.storm_nodes),
                 rules_.suspicion_storm_share * static_cast<double>(snapshot_.node_count));
    what_ = "findings";
    for (const bool is_grave : {false, true}) {
      strength_ = is_grave ? Strength::kProof : Strength::kSuspicion;
      Flags flags = docket_.all();
      std::erase_if(flags, [&](const Flag* flag) {
        return flag->is_drill() || (flag->strength != Strength::kSuspicion) != is_grave;
      });
      for (const auto& [check, group] : split(flags, &Flag::family)) {
        sweep(group, hours(rules_.storm_hours), "many_nodes", fmt::format("of the check {}", check),
              [&](const Flag&, const Flag&) { return threshold; });
      }
    }
  }

  /// Small jobs meet in low ranks by chance, so it takes twice as many as chance would give.
  void search_ranks(const Flags& flags, Time window) {
    std::unordered_map<const Flag*, double> chance_so_far;
    double sum = 0;
    for (const Flag* flag : flags) chance_so_far[flag] = sum += chance_of(*flag);
    for (const auto& [rank, group] : split(flags, &Flag::rank)) {
      sweep(group, window, "follows_rank", fmt::format("as rank {}", rank),
            [&](const Flag& first, const Flag& last) {
              const double chance = chance_so_far[&last] - chance_so_far[&first] + chance_of(first);
              return std::max(static_cast<double>(rules_.storm_nodes), 2 * chance - 1e-6);
            });
    }
  }

  static double chance_of(const Flag& flag) noexcept {
    return 1 / static_cast<double>(std::max<std::int64_t>(1, flag.job_ranks));
  }

  template <class Key>
  static std::map<Key, Flags> split(const Flags& flags, Key Flag::* key) {
    std::map<Key, Flags> groups;
    for (const Flag* flag : flags) groups[flag->*key].push_back(flag);
    return groups;
  }

  /// Takes in every flag that lies in a window with too many nodes. `flags` are in order of time.
  void sweep(const Flags& flags, Time window, const char* guard, const std::string& where,
             const Threshold& threshold) {
    std::unordered_map<std::string_view, int> nodes;
    std::size_t end = 0;
    std::size_t taken = 0;
    std::size_t most = 0;
    for (std::size_t first = 0; first < flags.size() && flags.size() > 1; ++first) {
      for (; end < flags.size() && flags[end]->last_at - flags[first]->last_at <= window; ++end)
        ++nodes[docket_.node_of(*flags[end])];
      if (nodes.size() > 1 &&
          static_cast<double>(nodes.size()) >= threshold(*flags[first], *flags[end - 1])) {
        if (first >= taken) {
          storms_.push_back({guard, {}, strength_, flags[first]->last_at});
          most = 0;
        }
        for (taken = std::max(taken, first); taken < end; ++taken) {
          members_.try_emplace(flags[taken], storms_.size() - 1);
          storms_.back().nodes.insert(docket_.node_of(*flags[taken]));
        }
        storms_.back().last_at = flags[end - 1]->last_at;
        if (std::exchange(most, std::max(most, nodes.size())) < nodes.size()) {
          storms_.back().reason =
              fmt::format("{} nodes had {} {} within {:g} hours; these are set aside", most, what_,
                          where, static_cast<double>(window) / kHour);
        }
      }
      const std::string& leaving = docket_.node_of(*flags[first]);
      if (--nodes[leaving] == 0) nodes.erase(leaving);
    }
  }

  const FleetState& snapshot_;
  const FindingIndex& docket_;
  const Rules& rules_;
  Strength strength_ = Strength::kSuspicion;
  std::string_view what_;
  std::vector<Storm> storms_;
  std::unordered_map<const Flag*, std::size_t> members_;
};

}  // namespace sdcwatch::fleet
