#pragma once

// Chooses which captures `sdcwatch diagnose` replays, and on which devices. The evidence alone
// gives the pipeline stage and its tensor-parallel group. Replaying that group then gives the
// device.

#include <bit>
#include <sdcwatch/evidence/folder.hpp>
#include <sdcwatch/judge/detail/verdict/attempt_verdict.hpp>

#include "capture_info.hpp"
#include "replay_plan.hpp"

namespace sdcwatch::cli {

using detail::Attempt;
using detail::CaptureInfo;
using detail::Identity;

/// One thing to test: a capture, and the ranks whose devices are to run its members.
struct Candidate {
  const CaptureInfo* capture = nullptr;
  std::vector<Identity> owners;

  [[nodiscard]] DeviceSet device_set() const {
    DeviceSet device_set{owners.at(0).node_id, {}};
    for (const Identity& who : owners) device_set.devices.push_back(device_name(who));
    return device_set;
  }
};

/// Orders candidates by the verdict's findings, and picks healthy peers as references.
class CandidateRanker {
 public:
  CandidateRanker(const Verdict& verdict, const std::vector<Attempt>& attempts)
      : attempts_(attempts) {
    for (const Finding& finding : verdict.findings) {
      if (finding.kind != FindingKind::kNumeric || finding.component == Component::kSoftware ||
          finding.component == Component::kPath)
        continue;
      std::vector<int> ranks;
      // A tie, as between two replicas, leaves all sides in doubt.
      for (const std::vector<int>& side : finding.sides) {
        if (side.size() == finding.sides.back().size())
          ranks.insert(ranks.end(), side.begin(), side.end());
      }
      if (const std::optional<int> placed = finding.rank) ranks = {*placed};
      const Attempt& logs = attempts.at(static_cast<std::size_t>(finding.attempt));
      for (const int rank : ranks) {
        const auto log = std::ranges::lower_bound(logs, static_cast<std::uint32_t>(rank), {},
                                                  [](const auto& r) { return r->identity.rank; });
        if (log == logs.end() || static_cast<int>((*log)->identity.rank) != rank) continue;
        suspected_.insert(device_of((*log)->identity));
        if (ranks.size() <= 2) named_.push_back((*log)->identity);
      }
    }
  }

  /// The candidates for these captures, the likeliest to be faulty first.
  [[nodiscard]] std::vector<Candidate> rank_all(std::span<const CaptureInfo> captures) const {
    std::vector<const CaptureInfo*> sorted;
    for (const CaptureInfo& capture : captures) {
      if (!capture.members.empty()) sorted.push_back(&capture);
    }
    // A step comes before a single operation, since its replay also names the module. A forward
    // pass comes before the backward passes that it spoils.
    std::ranges::stable_sort(sorted, {}, [&](const CaptureInfo* c) {
      const bool is_suspected = std::ranges::any_of(c->members, [&](const auto& member) {
        return suspected_.contains(device_of(member.who));
      });
      const bool had_symptom = std::ranges::any_of(
          c->members, [](const auto& member) { return member.symptom.has_value(); });
      return std::tuple(c->is_downstream(), !is_suspected, c->is_operation, !had_symptom, c->step,
                        !c->has_symptom(detail::Kind::kActivation));
    });
    std::vector<Candidate> candidates;
    std::set<std::string> covered;
    for (const CaptureInfo* capture : sorted) {
      for (Candidate& candidate : on_own_devices(*capture)) {
        for (const Identity& who : candidate.owners) covered.insert(device_of(who));
        candidates.push_back(std::move(candidate));
      }
    }
    // A suspect without a capture runs another rank's, before any device that is not suspected.
    std::vector<Candidate> borrowed;
    for (const Identity& who : named_) {
      if (!sorted.empty() && covered.insert(device_of(who)).second)
        borrowed.push_back({sorted[0], {who}});
    }
    const auto is_named = [&](const Candidate& candidate) {
      return std::ranges::any_of(candidate.owners, [&](const Identity& who) {
        return suspected_.contains(device_of(who));
      });
    };
    candidates.insert(std::ranges::find_if_not(candidates, is_named), borrowed.begin(),
                      borrowed.end());
    return candidates;
  }

  /// The candidates that test the device of `who`. If it has no capture, it runs another rank's.
  [[nodiscard]] std::vector<Candidate> for_device(const Identity& who,
                                                  std::span<const CaptureInfo> captures) const {
    const std::vector<Candidate> all = rank_all(captures);
    std::vector<Candidate> own;
    std::ranges::copy_if(all, std::back_inserter(own), [&](const Candidate& candidate) {
      return std::ranges::count(candidate.owners, who.run, &Identity::run) != 0;
    });
    if (own.empty() && !all.empty()) own.push_back({all[0].capture, {who}});
    return own;
  }

  /// How many candidates are worth testing: about log2 of the ranks, and at least 4.
  [[nodiscard]] std::size_t max_candidates() const {
    const std::uint32_t ranks = attempts_.back()[0]->identity.world_size;
    return std::max<std::size_t>(4, static_cast<std::size_t>(std::bit_width(ranks)));
  }

  /// Up to `kVoters` references, made of the job's unsuspected devices, on as many nodes as
  /// possible.
  [[nodiscard]] std::vector<DeviceSet> peers_of(
      const Candidate& candidate,
      const std::function<bool(const std::string&)>& is_reachable) const {
    std::set<std::string> taken = suspected_;
    std::set<std::string> own;
    for (const Identity& who : candidate.owners) own.insert(device_of(who));
    taken.insert(own.begin(), own.end());
    std::map<std::string, std::vector<std::string>> free;
    for (const auto& log : attempts_.back()) {
      const Identity& who = log->identity;
      if (is_reachable(who.node_id) && taken.insert(device_of(who)).second)
        free[who.node_id].push_back(device_name(who));
    }
    // Halve the sets until there are two. A group may not fit on fewer GPUs, but a vote matters
    // more.
    std::vector<DeviceSet> device_sets;
    for (std::size_t size = own.size(); size != 0 && device_sets.size() < 2; size /= 2) {
      device_sets.clear();
      for (std::size_t first = 0, found = 1; found != 0; first += size) {
        found = 0;
        for (const auto& [node, devices] : free) {
          if (first + size > devices.size() || device_sets.size() == kVoters) continue;
          const auto part = std::span(devices).subspan(first, size);
          device_sets.push_back({node, {part.begin(), part.end()}});
          ++found;
        }
      }
    }
    return device_sets;
  }

 private:
  /// One candidate for each node of the capture. Members from other nodes run on that node's
  /// devices.
  static std::vector<Candidate> on_own_devices(const CaptureInfo& capture) {
    std::map<std::string, std::vector<Identity>> nodes;
    for (const auto& member : capture.members) nodes[member.who.node_id].push_back(member.who);
    std::vector<Candidate> candidates;
    for (const auto& [node, hosts] : nodes) {
      Candidate& candidate = candidates.emplace_back(Candidate{&capture, {}});
      for (const auto& member : capture.members) {
        const Identity& host = hosts[candidate.owners.size() % hosts.size()];
        candidate.owners.push_back(member.who.node_id == node ? member.who : host);
      }
    }
    return candidates;
  }

  const std::vector<Attempt>& attempts_;
  std::set<std::string> suspected_;  ///< Devices that some finding may be about.
  std::vector<Identity> named_;      ///< Ranks that a finding names alone, or as one of two.
};

/// Corrects a comparison with what only the capture knows. An anomalous loss is explained if every
/// device gives the job's own outputs. A stage that was sent a NaN or a spike explains nothing by
/// passing it on.
inline void adjust_for_capture(ReplayOutcome& outcome, const CaptureInfo& capture) {
  Comparison& found = outcome.comparison;
  const std::vector<MemberTrace>& members = outcome.suspect.members;
  const bool is_faithful = std::ranges::all_of(members, [&](const MemberTrace& member) {
    return member.matches_job == true && !member.shows_symptom && member.step == capture.step;
  });
  if (found.verdict == ReplayVerdict::kNotReproduced && is_faithful &&
      capture.has_symptom(detail::Kind::kLoss)) {
    found.verdict = ReplayVerdict::kDataOrSoftware;
    found.detail =
        "every device gives exactly the outputs from which the job computed its NaN or spike in "
        "the loss";
    found.notes.emplace_back("the loss function itself is outside the model, and was not replayed");
  }
  if (found.verdict == ReplayVerdict::kDataOrSoftware && capture.is_downstream()) {
    found.verdict = ReplayVerdict::kNotReproduced;
    found.detail = "the devices agree, and the NaN or spike came from another pipeline stage";
  }
}

struct CandidateOutcome {
  Candidate candidate;
  ReplayOutcome outcome;
};

/// Tests up to `most` candidates, until one shows a hardware fault. `replay_candidate` returns
/// nothing if it cannot replay. `conclude` is called with each outcome at once, so that it can be
/// saved.
inline std::vector<CandidateOutcome> test_candidates(
    std::span<const Candidate> candidates, std::size_t most,
    const std::function<std::optional<ReplayOutcome>(const Candidate&)>& replay_candidate,
    const std::function<void(const CandidateOutcome&)>& conclude) {
  std::vector<CandidateOutcome> all_tested;
  std::set<std::uint64_t> explained;
  for (const Candidate& candidate : candidates) {
    if (candidate.capture->is_downstream() && explained.contains(candidate.capture->step)) continue;
    if (most-- == 0) break;
    std::optional<ReplayOutcome> outcome = replay_candidate(candidate);
    if (!outcome) continue;
    CandidateOutcome& tested =
        all_tested.emplace_back(CandidateOutcome{candidate, std::move(*outcome)});
    adjust_for_capture(tested.outcome, *candidate.capture);
    conclude(tested);
    const ReplayVerdict verdict = tested.outcome.comparison.verdict;
    if (verdict == ReplayVerdict::kHardware) break;
    if (verdict == ReplayVerdict::kDataOrSoftware) explained.insert(candidate.capture->step);
  }
  return all_tested;
}

}  // namespace sdcwatch::cli
