#pragma once

// Adds the results of `sdcwatch diagnose` to the verdict on an attempt.

#include <sdcwatch/evidence/folder.hpp>
#include <sdcwatch/judge/detail/verdict/last_clean.hpp>

namespace sdcwatch::detail {

inline Finding finding_of(const Diagnosis& diagnosis, Grade grade, Component component) {
  Finding finding;
  finding.id = fmt::format("{:016x}", mix(diagnosis.run, diagnosis.step, Check::kReplay, grade));
  finding.grade = grade;
  finding.component = component;
  finding.check = Check::kReplay;
  finding.site = diagnosis.site;
  finding.first_step = finding.last_step = diagnosis.step;
  finding.detail = diagnosis.detail;
  return finding;
}

/// Adds a proof against the GPU, and its doubt.
inline void add_hardware(AttemptVerdict& verdict, const Identity& who, const Diagnosis& diagnosis) {
  const auto rank = static_cast<int>(who.rank);
  const auto step = static_cast<Step>(diagnosis.step);
  const bool was_seen = std::ranges::any_of(verdict.findings, [&](const Finding& other) {
    return other.rank == rank && other.kind == FindingKind::kNumeric &&
           other.check != Check::kReplay;
  });
  // A fault that the job never showed may have been there from the start.
  const Step before = diagnosis.marks_onset || was_seen ? step - 1 : kLongAgo;
  Finding& finding =
      verdict.findings.emplace_back(finding_of(diagnosis, Grade::kProof, Component::kGpu));
  finding.rank = rank;
  name_device(finding, who);
  verdict.doubts.push_back(doubt_of(finding, before));
  verdict.doubts.back().gpu_of_rank = rank;
}

/// Adds a suspicion against the software, and moves the blame for that step's outlier on that rank
/// to the software too. Proofs are left as they are.
inline void add_data_or_software(AttemptVerdict& verdict, const Identity& who,
                                 const Diagnosis& diagnosis) {
  bool is_listed = false;
  for (Finding& other : verdict.findings) {
    if (other.first_step != diagnosis.step || other.grade != Grade::kSuspicion) continue;
    is_listed = is_listed || other.check == Check::kReplay;
    if (other.check == Check::kStatistics && other.rank == static_cast<int>(who.rank))
      blame_software(other, "a replay gave the same on another device");
  }
  if (!is_listed)
    verdict.findings.push_back(finding_of(diagnosis, Grade::kSuspicion, Component::kSoftware));
}

/// Applies those of `diagnoses` that are about one of the attempt's `logs`.
inline void add_diagnoses(AttemptVerdict& verdict, const Attempt& logs,
                          const std::map<std::string, Diagnosis>& diagnoses) {
  for (const auto& entry : diagnoses) {
    const Diagnosis& diagnosis = entry.second;
    const auto log = std::ranges::find_if(
        logs, [&](const auto& each) { return each->identity.run == diagnosis.run; });
    if (log == logs.end()) continue;
    if (diagnosis.verdict == ReplayVerdict::kHardware)
      add_hardware(verdict, (*log)->identity, diagnosis);
    if (diagnosis.verdict == ReplayVerdict::kDataOrSoftware)
      add_data_or_software(verdict, (*log)->identity, diagnosis);
  }
  std::ranges::stable_sort(verdict.findings, {}, &Finding::first_step);
}

}  // namespace sdcwatch::detail
