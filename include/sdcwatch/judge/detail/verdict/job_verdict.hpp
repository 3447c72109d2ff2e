#pragma once

// Joins the verdicts on a job's attempts: into one `Verdict`, and into the list of its checkpoints.

#include <sdcwatch/evidence/folder.hpp>
#include <sdcwatch/judge/detail/numeric/statistics.hpp>
#include <sdcwatch/judge/detail/verdict/attempt_verdict.hpp>

namespace sdcwatch::detail {

/// The job's last clean step, as it stood when each attempt ended. An attempt that resumed from a
/// step that was not cleared clears nothing. One that starts no later than the first attempt does
/// not depend on the earlier ones.
inline std::vector<Step> cleared_by_attempt(const std::vector<AttemptVerdict>& attempts) {
  std::vector<Step> cleared;
  Step clean = kNever;
  Step first_step = kForever;
  for (const AttemptVerdict& attempt : attempts) {
    if (attempt.last_step != kNever) {
      if (attempt.resumed_at <= first_step) {
        clean = attempt.last_clean;
      } else if (attempt.resumed_at <= clean + 1) {
        clean = std::max(attempt.last_clean, attempt.resumed_at - 1);
      }
      first_step = std::min(first_step, attempt.resumed_at);
    }
    cleared.push_back(clean);
  }
  return cleared;
}

/// Sets the coverage of each check, and adds a gap for each that had almost nothing to compare.
inline void add_coverage(Verdict& verdict, const std::map<Check, Tally>& tallies) {
  const auto add_gap = [&](std::string detail) {
    verdict.gaps.push_back({"unchecked", {}, {}, {}, verdict.attempts - 1, std::move(detail)});
  };
  bool any_checked = false;
  for (const auto& [check, tally] : tallies) {
    if (tally.seen == 0) continue;
    const auto seen = static_cast<double>(tally.seen);
    const Coverage coverage{static_cast<double>(tally.reachable) / seen,
                            static_cast<double>(tally.checked) / seen};
    verdict.coverage[check] = coverage;
    if (check == Check::kPace) continue;
    any_checked = any_checked || tally.checked != 0;
    if (coverage.reachable >= 0.01 || check == Check::kCheckpointing) continue;
    if (check == Check::kRecompute) {
      add_gap(
          "under 1% of the operations could be recomputed: the rest run in CUDA graphs, need more "
          "than verify_bytes, or are of kinds that cannot be verified");
    } else if (verdict.ranks > 1 || !tallies.contains(Check::kRecompute)) {
      add_gap(fmt::format(
          "the {} check could compare under 1% of its records: ranks must record the same "
          "names in the same groups",
          to_string(check)));
    }
  }
  if (!any_checked) {
    add_gap(
        fmt::format("nothing was checked: turn verification on, or have two or more ranks record "
                    "replicas, collectives, or over {} steps of statistics",
                    OutlierDetector::kWarmUp));
  }
}

/// Joins the verdicts on a job's attempts, which come oldest first. `latest` is a rank of the last.
inline Verdict combine(const std::vector<AttemptVerdict>& attempts, const Identity& latest) {
  Verdict verdict;
  verdict.job_id = latest.job_id;
  verdict.ranks = static_cast<int>(latest.world_size);
  std::map<Check, Tally> tallies;
  Step first_step = kForever;
  Step last_step = kNever;
  for (const AttemptVerdict& attempt : attempts) {
    for (const Finding& finding : attempt.findings)
      verdict.findings.emplace_back(finding).attempt = verdict.attempts;
    for (const Gap& gap : attempt.gaps) verdict.gaps.emplace_back(gap).attempt = verdict.attempts;
    for (const auto& [check, tally] : attempt.tallies) tallies[check].merge(tally);
    if (attempt.overhead) verdict.overhead = attempt.overhead;
    ++verdict.attempts;
    if (attempt.last_step == kNever) continue;
    first_step = std::min(first_step, attempt.first_step);
    last_step = std::max(last_step, attempt.last_step);
  }
  if (const Step clean = cleared_by_attempt(attempts).back(); clean != kNever)
    verdict.last_clean_step = static_cast<std::uint64_t>(clean);
  if (last_step != kNever) verdict.steps = static_cast<std::uint64_t>(last_step - first_step + 1);
  add_coverage(verdict, tallies);
  return verdict;
}

/// The files and folders that were saved between the same two steps.
struct Checkpoint {
  int attempt = 0;
  std::uint64_t step = 0;   ///< The step to resume with.
  bool is_cleared = false;  ///< All steps before it are clean.
  std::vector<SavedPart> parts{};
  std::vector<std::string> overwritten{};  ///< Its paths that a later save has replaced.
};

/// The checkpoints of which some part has not been overwritten, the newest first.
inline std::vector<Checkpoint> list_checkpoints(const std::vector<AttemptVerdict>& attempts) {
  const std::vector<Step> cleared = cleared_by_attempt(attempts);
  std::vector<Checkpoint> list;
  std::set<std::string> later;
  for (std::size_t i = attempts.size(); i-- > 0;) {
    const auto attempt = static_cast<int>(i);
    // If it resumed past the cleared steps, the steps that earlier attempts cleared are not its
    // own.
    const bool has_clean_start = i == 0 || attempts[i].resumed_at <= attempts[0].resumed_at ||
                                 attempts[i].resumed_at <= cleared[i - 1] + 1;
    const Step last_clean = has_clean_start ? cleared[i] : kNever;
    for (auto part = attempts[i].saved.rbegin(); part != attempts[i].saved.rend(); ++part) {
      const std::uint64_t step = part->last.step;
      if (list.empty() || list.back().attempt != attempt || list.back().step != step)
        list.push_back({attempt, step, static_cast<Step>(step) - 1 <= last_clean});
      if (later.insert(part->last.path).second) {
        list.back().parts.push_back(*part);
      } else {
        list.back().overwritten.push_back(part->last.path);
      }
    }
  }
  std::erase_if(list, [](const Checkpoint& checkpoint) { return checkpoint.parts.empty(); });
  return list;
}

/// A job's verdict, with the evidence that it was made from.
struct JudgedJob {
  Verdict verdict;
  std::vector<Attempt> attempts;                 ///< The logs of each attempt, the oldest first.
  std::vector<AttemptVerdict> attempt_verdicts;  ///< In the same order.
  std::map<std::string, Diagnosis> diagnoses;    ///< Of all jobs in the folder, by file name.

  /// The identity in each of its logs, by `Identity::run`.
  [[nodiscard]] std::map<std::uint64_t, const Identity*> identities_by_run_id() const {
    std::map<std::uint64_t, const Identity*> all;
    for (const Attempt& attempt : attempts) {
      for (const auto& log : attempt) all[log->identity.run] = &log->identity;
    }
    return all;
  }
};

}  // namespace sdcwatch::detail
