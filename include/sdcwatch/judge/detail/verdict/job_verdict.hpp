#pragma once

// Joins the verdicts on a job's attempts into one.

#include <sdcwatch/evidence/attempts.hpp>
#include <sdcwatch/evidence/decision.hpp>
#include <sdcwatch/evidence/diagnosis.hpp>
#include <sdcwatch/judge/detail/numeric/statistics.hpp>
#include <sdcwatch/judge/detail/verdict/attempt_verdict.hpp>

namespace sdcwatch::detail {

/// Sets the coverage of each check, and adds a gap for each that had too little to compare. Logs
/// that say nothing of `kernels` give recomputing's coverage by the count of operations.
inline void add_coverage(Verdict& verdict, const std::map<Check, Tally>& tallies,
                         const KernelTally& kernels) {
  const auto add_gap = [&](std::string detail) {
    verdict.gaps.push_back({"unchecked", {}, {}, {}, verdict.attempts - 1, std::move(detail)});
  };
  bool any_checked = false;
  for (const auto& [check, tally] : tallies) {
    if (tally.seen == 0) continue;
    const auto seen = static_cast<double>(tally.seen);
    const bool is_by_work = check == Check::kRecompute && !kernels.empty();
    const Coverage coverage = is_by_work ? kernels.coverage()
                                         : Coverage{static_cast<double>(tally.reachable) / seen,
                                                    static_cast<double>(tally.checked) / seen};
    verdict.coverage[check] = coverage;
    if (check == Check::kPace) continue;
    any_checked = any_checked || tally.checked != 0;
    if (coverage.reachable >= (is_by_work ? 0.5 : 0.01) || check == Check::kCheckpointing ||
        tally.peerless == tally.seen)
      continue;
    if (is_by_work) {
      add_gap(fmt::format("only {:.0f}% of the device's work could be recomputed",
                          std::floor(100 * coverage.reachable)));
    } else if (check == Check::kRecompute) {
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

/// Joins the verdicts on attempts, which come oldest first, but for the last clean step. Those that
/// are null only take up their numbers. `latest` is a rank of the last.
inline Verdict combine(const std::vector<const AttemptVerdict*>& attempts, const Identity& latest) {
  Verdict verdict;
  verdict.job_id = latest.job_id;
  verdict.ranks = static_cast<int>(latest.world_size);
  std::map<Check, Tally> tallies;
  KernelTally kernels;
  double interval = 0;
  Step first_step = kForever;
  Step last_step = kNever;
  for (const AttemptVerdict* attempt : attempts) {
    const int number = verdict.attempts++;
    if (attempt == nullptr) continue;
    for (const Finding& finding : attempt->findings)
      verdict.findings.emplace_back(finding).attempt = number;
    for (const Gap& gap : attempt->gaps) verdict.gaps.emplace_back(gap).attempt = number;
    for (const auto& [check, tally] : attempt->tallies) tallies[check].merge(tally);
    kernels.merge(attempt->kernels);
    if (!attempt->kernels.empty())
      interval = attempt->kernels.detectable_interval(attempt->seconds);
    if (attempt->overhead) verdict.overhead = attempt->overhead;
    if (attempt->last_step == kNever) continue;
    first_step = std::min(first_step, attempt->resumed_at);
    last_step = std::max(last_step, attempt->last_step);
  }
  if (last_step != kNever) verdict.steps = static_cast<std::uint64_t>(last_step - first_step + 1);
  add_coverage(verdict, tallies, kernels);
  if (!kernels.empty()) verdict.kernels = {kernels.exact(), kernels.unverified(), interval};
  return verdict;
}

/// The files and folders that were saved between the same two steps.
struct Checkpoint {
  int attempt = 0;
  std::uint64_t step = 0;  ///< The step to resume with, as its attempt counted.
  Step offset = 0;         ///< What that count lacks, where an attempt resumed and counted afresh.
  std::vector<SavedPart> parts{};
  std::vector<std::string> overwritten{};  ///< Its paths that a later save has replaced.
  std::vector<std::uint64_t> doubts{};     ///< Their ids. It is cleared if there are none.
  bool is_tainted = false;                 ///< One of them comes from a proof against hardware.
  std::string why{};                       ///< Why it is cleared, or the gravest reason why not.
  std::optional<Decision> decision{};      ///< One that it is cleared by, or that it inherits.
  /// Whether a fault had shown by then, whether one may reach back to it, and the steps in doubt.
  std::tuple<bool, bool, Step> risk{};
};

/// Where an attempt's weights came from.
struct AttemptStart {
  std::string_view basis;  ///< The name of an `Origin::Basis`.
  std::optional<int> parent{};
  std::uint64_t step = 0;  ///< Its first, with the offset.
  std::string path{};
  std::string text{};
  bool is_warning = false;
  bool inherits_doubts = false;
  std::string taint{};  ///< The proof that bears on those weights, in words, if there is one.
};

/// A job's verdict, with the evidence that it was made from.
struct JudgedJob {
  Verdict verdict;
  /// The logs of each attempt, the oldest first. Those of other jobs that it descends from count
  /// too.
  std::vector<Attempt> attempts;
  std::vector<AttemptVerdict> attempt_verdicts;    ///< In the same order.
  std::map<std::string, Diagnosis> diagnoses;      ///< Of all jobs in the folder, by file name.
  std::vector<AttemptStart> starts{};              ///< One for each attempt.
  std::vector<Checkpoint> checkpoints{};           ///< The newest first.
  std::optional<std::uint64_t> last_clean_step{};  ///< The verdict's, with its attempt's offset.
  std::vector<Finding> other_findings{};           ///< Of its relatives, and of `other_jobs`.
  std::set<std::string> other_jobs{};  ///< Unnamed ones that were passed over for the newest.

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
