#pragma once

// Narrows a job down to a device. The evidence gives the pipeline stage and its tensor-parallel
// group, with no replay; one examination of that group gives the device.

#include <bit>
#include <sdcwatch/evidence/capture_quota.hpp>
#include <sdcwatch/evidence/folder.hpp>
#include <sdcwatch/judge/verdict.hpp>

#include "replay_plan.hpp"

namespace sdcwatch::detail {

/// What a capture's headers say.
struct CaptureInfo {
  struct Member {
    std::string path;
    Identity who;
    std::optional<Kind> symptom;
    bool is_downstream = false;  ///< What another stage sent it was odd already.
  };

  std::string path{};
  bool is_operation = false;
  std::uint64_t step = 0;
  CaptureReason reason = CaptureReason::kFinding;
  std::vector<Member> members{};  ///< Those that can be replayed, by rank.
  bool has_other_stages = false;
  double failure_rate = 0;  ///< At which it once exposed a device.
  std::string missing{};    ///< Why it has no members, and what to do.

  [[nodiscard]] bool is_downstream() const noexcept {
    return std::ranges::any_of(members, &Member::is_downstream);
  }
  [[nodiscard]] bool has_symptom(Kind kind) const noexcept {
    return std::ranges::count(members, kind, &Member::symptom) != 0;
  }
};

/// As a replay knows the device. A label that a job gave its GPU is none that CUDA knows.
inline std::string device_name(const Identity& who) {
  const bool is_uuid = who.gpu_uuid.starts_with("GPU-") || who.gpu_uuid.starts_with("MIG-");
  if (!is_uuid && !who.pci_address.empty()) return who.pci_address;
  return who.gpu_uuid.empty() ? "cpu" : who.gpu_uuid;
}

/// A capture, and the ranks whose devices are to run its members.
struct Candidate {
  const CaptureInfo* capture = nullptr;
  std::vector<Identity> owners;

  [[nodiscard]] DeviceSet stand() const {
    DeviceSet stand{owners.at(0).node_id, {}};
    for (const Identity& who : owners) stand.devices.push_back(device_name(who));
    return stand;
  }
};

class Candidates {
 public:
  Candidates(const Verdict& verdict, const std::vector<Attempt>& attempts) : attempts_(attempts) {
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
      const Attempt& runs = attempts.at(static_cast<std::size_t>(finding.attempt));
      for (const int rank : ranks) {
        const auto run = std::ranges::lower_bound(runs, static_cast<std::uint32_t>(rank), {},
                                                  [](const auto& r) { return r->identity.rank; });
        if (run == runs.end() || static_cast<int>((*run)->identity.rank) != rank) continue;
        doubted_.insert(key_of((*run)->identity));
        if (ranks.size() <= 2) named_.push_back((*run)->identity);
      }
    }
  }

  /// The likeliest first.
  [[nodiscard]] std::vector<Candidate> of(std::span<const CaptureInfo> captures) const {
    std::vector<const CaptureInfo*> sorted;
    for (const CaptureInfo& capture : captures) {
      if (!capture.members.empty()) sorted.push_back(&capture);
    }
    // A step names the module. A forward pass comes before the backward passes that it spoils.
    std::ranges::stable_sort(sorted, {}, [&](const CaptureInfo* c) {
      const bool is_doubted = std::ranges::any_of(
          c->members, [&](const auto& member) { return doubted_.contains(key_of(member.who)); });
      const bool was_odd = std::ranges::any_of(
          c->members, [](const auto& member) { return member.symptom.has_value(); });
      return std::tuple(c->is_downstream(), !is_doubted, c->is_operation, !was_odd, c->step,
                        !c->has_symptom(Kind::kActivation));
    });
    std::vector<Candidate> leads;
    std::set<std::string> seated;
    for (const CaptureInfo* capture : sorted) {
      for (Candidate& lead : on_own_devices(*capture)) {
        for (const Identity& who : lead.owners) seated.insert(key_of(who));
        leads.push_back(std::move(lead));
      }
    }
    // A suspect that left no capture can run another's, and is the better lead.
    std::vector<Candidate> borrowed;
    for (const Identity& who : named_) {
      if (!sorted.empty() && seated.insert(key_of(who)).second)
        borrowed.push_back({sorted[0], {who}});
    }
    const auto is_named = [&](const Candidate& lead) {
      return std::ranges::any_of(
          lead.owners, [&](const Identity& who) { return doubted_.contains(key_of(who)); });
    };
    leads.insert(std::ranges::find_if_not(leads, is_named), borrowed.begin(), borrowed.end());
    return leads;
  }

  /// Those that test one device. Without a capture of its own, it runs another's.
  [[nodiscard]] std::vector<Candidate> on(const Identity& who,
                                          std::span<const CaptureInfo> captures) const {
    const std::vector<Candidate> all = of(captures);
    std::vector<Candidate> own;
    std::ranges::copy_if(all, std::back_inserter(own), [&](const Candidate& lead) {
      return std::ranges::count(lead.owners, who.run, &Identity::run) != 0;
    });
    if (own.empty() && !all.empty()) own.push_back({all[0].capture, {who}});
    return own;
  }

  /// How many leads are worth following.
  [[nodiscard]] std::size_t most() const {
    const std::uint32_t ranks = attempts_.back()[0]->identity.world_size;
    return std::max<std::size_t>(4, static_cast<std::size_t>(std::bit_width(ranks)));
  }

  /// Devices of the job that nothing speaks against, on as many nodes as can be.
  [[nodiscard]] std::vector<DeviceSet> peers_of(
      const Candidate& lead, const std::function<bool(const std::string&)>& is_reachable) const {
    std::set<std::string> taken = doubted_;
    std::set<std::string> own;
    for (const Identity& who : lead.owners) own.insert(key_of(who));
    taken.insert(own.begin(), own.end());
    std::map<std::string, std::vector<std::string>> free;
    for (const auto& run : attempts_.back()) {
      const Identity& who = run->identity;
      if (is_reachable(who.node_id) && taken.insert(key_of(who)).second)
        free[who.node_id].push_back(device_name(who));
    }
    // A group may not fit on fewer devices than it had, but a vote matters more.
    std::vector<DeviceSet> stands;
    for (std::size_t size = own.size(); size != 0 && stands.size() < 2; size /= 2) {
      stands.clear();
      for (std::size_t first = 0, found = 1; found != 0; first += size) {
        found = 0;
        for (const auto& [node, devices] : free) {
          if (first + size > devices.size() || stands.size() == kVoters) continue;
          const auto part = std::span(devices).subspan(first, size);
          stands.push_back({node, {part.begin(), part.end()}});
          ++found;
        }
      }
    }
    return stands;
  }

 private:
  static std::string key_of(const Identity& who) {
    return who.gpu_uuid.empty() ? who.node_id + '/' : who.gpu_uuid;
  }

  /// A group that spans nodes is replayed on each, with the others' members as guests.
  static std::vector<Candidate> on_own_devices(const CaptureInfo& capture) {
    std::map<std::string, std::vector<Identity>> nodes;
    for (const auto& member : capture.members) nodes[member.who.node_id].push_back(member.who);
    std::vector<Candidate> leads;
    for (const auto& [node, hosts] : nodes) {
      Candidate& lead = leads.emplace_back(Candidate{&capture, {}});
      for (const auto& member : capture.members) {
        const Identity& host = hosts[lead.owners.size() % hosts.size()];
        lead.owners.push_back(member.who.node_id == node ? member.who : host);
      }
    }
    return leads;
  }

  const std::vector<Attempt>& attempts_;
  std::set<std::string> doubted_;
  std::vector<Identity> named_;
};

/// What a capture adds to a comparison. A stage that was sent odd numbers proves nothing by passing
/// them on. A loss is computed outside the model, from outputs that the replay can check.
inline void weigh(ReplayPlan& examination, const CaptureInfo& capture) {
  Comparison& found = examination.comparison;
  const std::vector<MemberTrace>& members = examination.suspect.members;
  const bool is_faithful = std::ranges::all_of(members, [&](const MemberTrace& member) {
    return member.matches_job == true && !member.shows_symptom && member.step == capture.step;
  });
  if (found.verdict == ReplayVerdict::kNotReproduced && is_faithful &&
      capture.has_symptom(Kind::kLoss)) {
    found.verdict = ReplayVerdict::kDataOrSoftware;
    found.detail = "every device gives the very outputs from which the job got its odd loss";
    found.notes.emplace_back("the loss function itself is outside the model, and was not replayed");
  }
  if (found.verdict == ReplayVerdict::kDataOrSoftware && capture.is_downstream()) {
    found.verdict = ReplayVerdict::kNotReproduced;
    found.detail = "the devices agree, and the NaN or spike came from another pipeline stage";
  }
}

struct ReplayResult {
  Candidate lead;
  ReplayPlan examination;
};

/// Follows leads until one names a device. `conclude` hears of each result as soon as it stands.
/// `examine_lead` gives nothing for a lead that could not be replayed.
inline std::vector<ReplayResult> follow(
    std::span<const Candidate> leads, std::size_t most,
    const std::function<std::optional<ReplayPlan>(const Candidate&)>& examine_lead,
    const std::function<void(const ReplayResult&)>& conclude) {
  std::vector<ReplayResult> inquiries;
  std::set<std::uint64_t> explained;
  for (const Candidate& lead : leads) {
    if (lead.capture->is_downstream() && explained.contains(lead.capture->step)) continue;
    if (most-- == 0) break;
    std::optional<ReplayPlan> examination = examine_lead(lead);
    if (!examination) continue;
    ReplayResult& inquiry = inquiries.emplace_back(ReplayResult{lead, std::move(*examination)});
    weigh(inquiry.examination, *lead.capture);
    conclude(inquiry);
    const ReplayVerdict verdict = inquiry.examination.comparison.verdict;
    if (verdict == ReplayVerdict::kHardware) break;
    if (verdict == ReplayVerdict::kDataOrSoftware) explained.insert(lead.capture->step);
  }
  return inquiries;
}

}  // namespace sdcwatch::detail
