// `sdcwatch analyze`: prints a job's verdict. Under `sdcwatch run`, it also tells the job of
// findings.

#include <sdcwatch/evidence/control.hpp>

#include "common/terminal.hpp"
#include "judging.hpp"
#include "render.hpp"

namespace sdcwatch::cli {
namespace {

/// Writes a finding to the job's control file. The job then raises its budget for a while, and has
/// the rank capture a step. A proof stops the job, if it has asked for that. If transport may be
/// the cause, or the fault could not be placed, the job scans every collective for a while.
void tell_job(const AnalyzeArguments& arguments, const Finding& finding) {
  if (finding.kind != FindingKind::kNumeric || finding.component == Component::kSoftware) return;
  try {
    const detail::ControlFile file(arguments.folder, arguments.job);
    file.append(finding.grade == Grade::kProof ? "proof" : "suspicion");
    if (finding.check == Check::kReplica || finding.check == Check::kConservation ||
        finding.component == Component::kUnplaced)
      file.append("scan");
    if (finding.rank && finding.component != Component::kPath)
      file.append("suspect", static_cast<std::uint64_t>(*finding.rank));
  } catch (const std::system_error& error) {
    fmt::print(stderr, "sdcwatch: warning: cannot tell the job: {}\n", for_terminal(error.what()));
  }
}

}  // namespace

int analyze_command(const AnalyzeArguments& arguments) {
  const auto on_finding = [&](const Finding& finding, bool can_act) {
    print_text(arguments.json ? serialise({{"finding", as_json(finding)}}) + '\n'
                              : as_text(finding));
    std::fflush(stdout);
    if (can_act) tell_job(arguments, finding);
  };
  const Verdict verdict =
      arguments.follow ? follow_job(arguments, on_finding)
                       : judge_job(arguments.folder, arguments.job, arguments.threads).verdict;
  print_text(arguments.json ? serialise(as_json(verdict), arguments.follow ? -1 : 2) + '\n'
                            : as_text(verdict));
  if (!verdict.findings.empty()) return kFindings;
  return verdict.gaps.empty() ? kClean : kCannotJudge;
}

}  // namespace sdcwatch::cli
