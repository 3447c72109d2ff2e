#pragma once

// Picks a job's attempts from a folder, and makes a `JudgedJob` of them and their ancestors.

#include <numeric>
#include <sdcwatch/judge/detail/lineage/clearing.hpp>
#include <sdcwatch/judge/detail/verdict/job_verdict.hpp>

namespace sdcwatch::detail {

/// The attempts that are linked with the newest one, by their job or by their weights.
inline std::vector<std::size_t> newest_family(Origins& origins) {
  const std::size_t count = origins.size();
  std::vector<std::size_t> family(count);
  std::iota(family.begin(), family.end(), std::size_t{0});
  const auto join = [&](std::size_t a, std::size_t b) {
    std::ranges::replace(family, std::size_t{family[a]}, std::size_t{family[b]});
  };
  std::map<std::string, std::size_t> by_job;
  for (std::size_t i = 0; i < count; ++i)
    join(i, by_job.try_emplace(origins.who(i).job_key(), i).first->second);
  for (std::size_t i = 0; i < count && by_job.size() > 1; ++i) {
    const Origin& origin = origins.of(i);
    for (const Node& parent : origin.parents) join(i, parent.attempt);
    const auto is_same = [&](std::size_t other) {
      return is_same_job(origins.who(other), origins.who(i));
    };
    const auto latest = std::find_if(origin.possible.rbegin(), origin.possible.rend(), is_same);
    // An attempt that died before it had any weights says nothing of being another job.
    const bool has_no_start = origins.who(i).is_anonymous && origins.history(i).starts().empty();
    if ((origin.basis == Origin::Basis::kUnknown || has_no_start) &&
        latest != origin.possible.rend())
      join(i, *latest);
  }
  std::vector<std::size_t> members;
  for (std::size_t i = 0; i < count; ++i) {
    if (family[i] == family.back()) members.push_back(i);
  }
  return members;
}

/// Builds the verdict on some attempts, and the list of the checkpoints that they could resume
/// from.
class JobBuilder {
 public:
  /// `is_alone` says that the user has named no job, and so takes the folder for one job's. Then
  /// all of it is judged.
  JobBuilder(Origins& origins, std::vector<std::size_t> own, bool is_alone)
      : origins_(origins), own_(std::move(own)), is_alone_(is_alone), clearing_(origins, own_) {}

  JudgedJob build() {
    JudgedJob job;
    // Another job's findings are this one's only where it has inherited them.
    std::set<std::size_t> counted(own_.begin(), own_.end());
    for (const std::size_t attempt : own_) {
      for (const Reason& reason :
           clearing_.at({attempt, origins_.verdict(attempt).last_step + 1}).reasons)
        counted.insert(reason.attempt);
    }
    std::vector<const AttemptVerdict*> verdicts;
    job.attempt_verdicts.reserve(members_.size());
    for (const std::size_t attempt : members_) {
      job.attempts.push_back(origins_.logs(attempt));
      AttemptVerdict& verdict = job.attempt_verdicts.emplace_back(origins_.verdict(attempt));
      const AttemptStart& start = job.starts.emplace_back(start_of(attempt));
      if (may_hold_unwatched_steps(attempt)) verdict.add_gap("unknown_start", start.text);
      verdicts.push_back(counted.contains(attempt) ? &verdict : nullptr);
    }
    job.verdict = combine(verdicts, origins_.who(own_.back()));
    const auto trained = std::find_if(own_.rbegin(), own_.rend(), [&](std::size_t attempt) {
      return origins_.verdict(attempt).last_step != kNever;
    });
    if (const auto clean = trained != own_.rend() ? clearing_.last_clean(*trained) : std::nullopt) {
      job.verdict.last_clean_step = static_cast<std::uint64_t>(clean->step);
      job.last_clean_step =
          static_cast<std::uint64_t>(clean->step + clearing_.offset(clean->attempt));
    }
    job.checkpoints = list_checkpoints();
    std::set<std::size_t> others = clearing_.relatives();
    for (std::size_t other = 0; is_alone_ && other < origins_.size(); ++other) {
      if (std::ranges::binary_search(members_, other)) continue;
      others.insert(other);
      job.other_jobs.insert(origins_.who(other).job_key());
    }
    for (const std::size_t other : others)
      std::ranges::copy(origins_.verdict(other).findings, std::back_inserter(job.other_findings));
    return job;
  }

 private:
  [[nodiscard]] int number_of(std::size_t attempt) const {
    return static_cast<int>(std::ranges::lower_bound(members_, attempt) - members_.begin());
  }

  [[nodiscard]] std::string name_of_attempt(std::size_t attempt) const {
    const std::string& job = origins_.who(attempt).job_id;
    return fmt::format(
        "attempt {}{}", number_of(attempt),
        job == origins_.who(own_.back()).job_id ? "" : fmt::format(" (job {})", job));
  }

  [[nodiscard]] bool may_hold_unwatched_steps(std::size_t attempt) {
    const Origin& origin = origins_.of(attempt);
    const auto is_same = [&](std::size_t other) {
      return is_same_job(origins_.who(other), origins_.who(attempt));
    };
    return origin.basis == Origin::Basis::kUnknown &&
           (clearing_.proven_before(attempt) || std::ranges::any_of(origin.possible, is_same));
  }

  /// Why weights from nowhere may be tainted, though nothing suggests it. Empty if they cannot be.
  /// Other jobs are not judged for this, since the folder may be a whole site's.
  [[nodiscard]] std::string risk_of_unmatched(std::size_t attempt) const {
    bool has_others = false;
    for (std::size_t other = 0; other < attempt; ++other) {
      if (!is_alone_ && !std::ranges::binary_search(members_, other)) {
        has_others = true;
      } else if (has_proof(origins_.verdict(other))) {
        return "; an earlier attempt has a proof, so if they came from there, they may be tainted";
      }
    }
    return has_others ? "; the folder's earlier jobs were not judged, so if they came from one of "
                        "those, they may be tainted"
                      : "";
  }

  /// A file that the attempt has loaded in the middle of training, and that nobody is known to have
  /// saved.
  std::string unmatched_reload(std::size_t attempt) {
    for (const auto& [step, start] : origins_.history(attempt).starts()) {
      if (step == origins_.first_step(attempt) || start.loaded.empty() ||
          !origins_.match(attempt, start).parents.empty())
        continue;
      const auto is_own = [&](const auto& file) {
        return origins_.has_saved(attempt, file.first, file.second);
      };
      if (std::ranges::none_of(start.loaded, is_own)) return start.loaded.begin()->first;
    }
    return {};
  }

  AttemptStart start_of(std::size_t attempt) {
    using Basis = Origin::Basis;
    const Origin& origin = origins_.of(attempt);
    const Step offset = clearing_.offset(attempt);
    AttemptStart start{name_of(origin.basis),
                       {},
                       static_cast<std::uint64_t>(origins_.first_step(attempt) + offset),
                       origin.path};
    const std::string own = name_of_attempt(attempt);
    if (!origin.parents.empty()) {
      const Node parent = *origin.parents.rbegin();
      start.parent = number_of(parent.attempt);
      start.text = fmt::format(
          "{} starts from the weights of {} before step {}, going by {}", own,
          name_of_attempt(parent.attempt), parent.step + clearing_.offset(parent.attempt),
          origin.basis == Basis::kContent ? "their content"
          : origin.basis == Basis::kFile
              ? "the file " + origin.path
              : "its first step alone, since its logs have no fingerprint of its weights");
      if (offset != 0)
        start.text +=
            fmt::format("; its own logs count steps from {}", origins_.first_step(attempt));
      const std::vector<Reason> unseen = clearing_.at(parent).reasons;
      const bool is_unfinished = !unseen.empty() && clearing_.at_start(attempt).reasons.empty();
      if (is_unfinished)
        start.text += "; those were not fully checked: " + explain(unseen[0], parent.attempt);
      start.is_warning = is_unfinished || origin.basis == Basis::kStep;
    } else if (origin.basis == Basis::kAccepted) {
      start.text =
          fmt::format("{} starts from {}, which an operator has accepted", own, origin.path);
    } else {
      start.text = origins_.history(attempt).starts().empty()
                       ? fmt::format("the logs of {} do not say which weights it starts from", own)
                       : fmt::format("{} starts from weights that match no known checkpoint", own);
      if (!origin.path.empty()) start.text += fmt::format(", and has loaded {}", origin.path);
      start.is_warning = may_hold_unwatched_steps(attempt);
      const std::string risk = start.is_warning ? "; they may hold steps that nobody watched"
                                                : risk_of_unmatched(attempt);
      start.text += risk;
      start.is_warning = !risk.empty();
    }
    const std::vector<Reason>& reasons = clearing_.at_start(attempt).reasons;
    start.inherits_doubts = !reasons.empty();
    for (const Reason& reason : reasons) {
      if (start.taint.empty() && is_from_proof(reason)) start.taint = explain(reason, attempt);
    }
    if (const std::string path = unmatched_reload(attempt); !path.empty()) {
      const std::string risk = risk_of_unmatched(attempt);
      start.text += fmt::format(
          "; later it has loaded weights from {}, which is no known checkpoint{}", path, risk);
      start.is_warning = start.is_warning || !risk.empty();
    }
    return start;
  }

  /// Whether a proof against hardware stands behind a reason: its own, or one that came before a
  /// start from unknown weights.
  bool is_from_proof(const Reason& reason) {
    const auto has = [&](std::size_t attempt, const auto& fits) {
      return std::ranges::any_of(origins_.verdict(attempt).findings, [&](const Finding& finding) {
        return proves_corruption(finding) && fits(finding);
      });
    };
    if (reason.doubt.id == clearing_.id_of_unknown_start(reason.attempt)) {
      const std::optional<std::size_t> proven = clearing_.proven_before(reason.attempt);
      return proven && has(*proven, [](const Finding& /*any*/) { return true; });
    }
    const std::string id = fmt::format("{:016x}", reason.doubt.id);
    const auto is_there = [&](std::size_t attempt) {
      return has(attempt, [&](const Finding& finding) { return finding.id == id; });
    };
    return std::ranges::any_of(members_, is_there) ||
           std::ranges::any_of(clearing_.relatives(), is_there);
  }

  /// A reason in words, for weights of `attempt`.
  std::string explain(const Reason& reason, std::size_t attempt) {
    const Doubt& doubt = reason.doubt;
    const Step offset = clearing_.offset(reason.attempt);
    const Step from = std::max(doubt.last_clean + 1, origins_.first_step(reason.attempt));
    std::string text = doubt.what;
    if (doubt.kind != Doubt::Kind::kFault) {
      if (doubt.seen_at != kNever) text += fmt::format(", from step {}", doubt.seen_at + offset);
    } else {
      if (doubt.seen_at != kNever) text += fmt::format(" at step {}", doubt.seen_at + offset);
      if (reason.steps > 0 && !reason.is_seen)
        text += fmt::format(", whose fault may go back to step {}", from + offset);
      if (reason.steps == 0 && doubt.seen_at != kNever)
        text += ", whose fault may have come before the save";
    }
    return reason.attempt == attempt
               ? text
               : fmt::format("inherited from {}: {}", name_of_attempt(reason.attempt), text);
  }

  Checkpoint checkpoint_at(const Node& node) {
    Checkpoint checkpoint{number_of(node.attempt), static_cast<std::uint64_t>(node.step),
                          clearing_.offset(node.attempt)};
    const Clearance clearance = clearing_.at(node);
    if (clearance.decision != nullptr) checkpoint.decision = *clearance.decision;
    auto& [is_seen, is_faulty, steps] = checkpoint.risk;
    for (const Reason& reason : clearance.reasons) {
      checkpoint.doubts.push_back(reason.doubt.id);
      checkpoint.is_tainted = checkpoint.is_tainted || is_from_proof(reason);
      is_seen = is_seen || reason.is_seen;
      is_faulty = is_faulty || reason.doubt.kind == Doubt::Kind::kFault;
      steps = std::max(steps, reason.steps);
    }
    const auto& boundaries = origins_.history(node.attempt).boundaries();
    if (!clearance.reasons.empty()) {
      checkpoint.why = explain(clearance.reasons[0], node.attempt);
    } else if (clearance.decision != nullptr) {
      checkpoint.why = fmt::format("{} has accepted {}: {}", clearance.decision->user,
                                   clearance.decision->path, clearance.decision->reason);
    } else if (!boundaries.contains(node.step) ||
               std::ranges::none_of(boundaries.at(node.step).versions,
                                    &SavedVersion::has_weights)) {
      checkpoint.why =
          "no check doubts its steps, though its logs do not tell of the weights at the save";
    } else {
      checkpoint.why = "no check doubts its steps, or the weights at the save";
    }
    return checkpoint;
  }

  /// For each attempt, the last step whose checkpoint this job could resume from. What an ancestor
  /// of another job saved after the two had parted is not this job's.
  std::map<std::size_t, Step> reach_of_members() {
    std::map<std::size_t, Step> reach;
    for (auto at = members_.rbegin(); at != members_.rend(); ++at) {
      const bool is_own = std::ranges::count(own_, *at) != 0;
      const bool is_reached = reach.contains(*at);
      if (is_own || (!is_reached && is_same_job(origins_.who(*at), origins_.who(own_.back()))))
        reach[*at] = kForever;
      if (!reach.contains(*at)) continue;
      for (const Node& parent : origins_.of(*at).parents)
        reach[parent.attempt] = std::max(reach[parent.attempt], parent.step);
    }
    return reach;
  }

  /// The checkpoints of which some part has not been overwritten, the newest first.
  std::vector<Checkpoint> list_checkpoints() {
    std::vector<Checkpoint> list;
    std::set<std::string> later;
    const std::map<std::size_t, Step> reach = reach_of_members();
    for (auto at = reach.rbegin(); at != reach.rend(); ++at) {
      const std::vector<SavedPart>& parts = origins_.parts(at->first);
      for (auto end = parts.end(); end != parts.begin();) {
        const std::uint64_t step = std::prev(end)->last.step;
        std::map<int, std::vector<SavedPart>> versions;
        std::vector<std::string> overwritten;
        for (; end != parts.begin() && std::prev(end)->last.step == step; --end) {
          const SavedPart& part = *std::prev(end);
          if (later.insert(part.last.path).second) {
            versions[part.version].push_back(part);
          } else {
            overwritten.push_back(part.last.path);
          }
        }
        if (static_cast<Step>(step) > at->second) continue;
        // The first version comes first, since what follows a checkpoint is mostly an export.
        for (auto& [version, kept] : versions) {
          Checkpoint& checkpoint =
              list.emplace_back(checkpoint_at({at->first, static_cast<Step>(step), version}));
          checkpoint.parts = std::move(kept);
          checkpoint.overwritten = overwritten;
        }
      }
    }
    return list;
  }

  Origins& origins_;
  std::vector<std::size_t> own_;
  bool is_alone_;
  Clearing clearing_;
  std::vector<std::size_t> members_ = clearing_.members();
};

}  // namespace sdcwatch::detail
