#pragma once

// A job's verdict in one sentence, and what to do about it.

#include <sdcwatch/judge/detail/input/global_record.hpp>
#include <sdcwatch/judge/verdict.hpp>

#include "report.hpp"

namespace sdcwatch::report {

class NextSteps {
 public:
  /// `lead` is the gravest finding, or null. `advice` is that of `sdcwatch checkpoint`.
  NextSteps(const Subject& subject, const Verdict& verdict, const Finding* lead,
            const cli::Json& advice)
      : job_(cli::for_shell((subject.folder.starts_with('-') ? "./" : "") + subject.folder) +
             (subject.job.empty() ? "" : " --job=" + cli::for_shell(subject.job))),
        advice_(advice) {
    if (lead == nullptr) {
      on_no_finding(verdict);
    } else if (lead->kind != FindingKind::kNumeric) {
      on_progress(*lead);
    } else if (lead->component == Component::kSoftware) {
      headline = "The job's software or data is at fault, and no hardware";
      add("Take no node out. Read the finding below, and mend the script or the data.");
      add_resuming();
    } else if (lead->grade == Grade::kProof) {
      on_proof(*lead);
    } else {
      headline = fmt::format("The numbers of {} are odd from step {}, but nothing is proven",
                             who(*lead), lead->first_step);
      add("Leave the node in. If the job runs, have it verify more.",
          command("control", " --verify 0.05" +
                                 (lead->rank ? fmt::format(" --capture {}", *lead->rank) : "")));
      add_diagnosing("Replay the captured step, to tell hardware from data.");
    }
  }

  std::string headline;
  cli::Json steps = cli::Json::array();

 private:
  static std::string who(const Finding& finding) {
    if (finding.rank) return fmt::format("rank {} on {}", *finding.rank, finding.node_id);
    return finding.sides.size() == 1 ? detail::describe(finding.sides[0]) : "some ranks";
  }
  [[nodiscard]] std::string command(std::string_view name, std::string_view options = {}) const {
    return fmt::format("sdcwatch {} {}{}", name, job_, options);
  }
  void add(const std::string& text, const std::string& line = {}) {
    steps.push_back(next_step(text, line));
  }
  void add_diagnosing(const std::string& text) {
    add(text + " A whole step needs --factory.", command("diagnose"));
  }

  void add_resuming() {
    if (advice_["resume_from"].is_null()) {
      add(advice_["last_clean_step"].is_null()
              ? "The evidence clears no step. Resume from a checkpoint that is older than this job."
              : fmt::format("Resume from a checkpoint that holds no step after {}.",
                            cli::text_of(advice_["last_clean_step"])));
    } else {
      add("Resume from the last clean checkpoint, which this prints.", command("checkpoint"));
    }
  }

  void on_no_finding(const Verdict& verdict) {
    if (verdict.gaps.empty()) {
      headline = "No fault was found in what was checked";
      return add("Nothing. The coverage below says how much that was.");
    }
    headline = "No fault was found, but evidence is missing";
    add("Do not take the job for healthy. Read the gaps below; a job that still runs has one.");
    add("Check the set-up where the job runs.", "sdcwatch doctor");
  }

  void on_progress(const Finding& lead) {
    const bool is_hang = lead.kind == FindingKind::kHang;
    headline = lead.rank ? fmt::format("The job {} {} from step {}",
                                       is_hang ? "waits in vain for" : "is held up by", who(lead),
                                       lead.first_step)
                         : fmt::format("The job {} from step {}", is_hang ? "hangs" : "is slow",
                                       lead.first_step);
    if (lead.component == Component::kSoftware) {
      add("Take no node out. The finding below says which calls do not match.");
    } else if (lead.rank) {
      add(fmt::format("On {}, look for the cause.", lead.node_id), "sdcwatch health watch --once");
    } else {
      add("When the nodes are idle, find the bad link.",
          "sdcwatch health fabric --nodes NODE,... --launcher 'ssh {node}'");
    }
    if (is_hang) add_resuming();
  }

  void on_proof(const Finding& lead) {
    headline = lead.component == Component::kGpu
                   ? fmt::format("The device of {} computes wrongly", who(lead))
               : lead.component == Component::kPath
                   ? fmt::format("Data is damaged on its way to {}", who(lead))
                   : "Results are wrong, but the evidence names no device";
    add("If the job still runs, stop it.", command("control", " --stop"));
    for (std::size_t i = 0; i < std::min<std::size_t>(2, advice_["commands"].size()); ++i)
      add(i == 0 ? "Leave the node out, with Slurm" : "or with Kubernetes.",
          advice_["commands"][i]);
    if (steps.size() == 3) steps[2]["is_alternative"] = true;
    add_resuming();
    if (lead.component == Component::kPath) {
      add("When the nodes are idle, find the bad link.",
          "sdcwatch health fabric --nodes NODE,... --launcher 'ssh {node}'");
    } else if (lead.check != Check::kReplay) {
      add_diagnosing("Confirm it by a replay, which names the operation.");
    }
  }

  std::string job_;  ///< As the commands take it.
  const cli::Json& advice_;
};

}  // namespace sdcwatch::report
