#pragma once

// A job's verdict in one sentence, and what to do about it.

#include <sdcwatch/judge/detail/input/global_record.hpp>
#include <sdcwatch/judge/verdict.hpp>

#include "report.hpp"

namespace sdcwatch::report {

/// The headline and the list "What to do now" of a job's report. The constructor fills them.
class NextSteps {
 public:
  /// `worst` is the most severe finding, or null. `plan` is the job's resume plan.
  NextSteps(const cli::ReportArguments& arguments, const Verdict& verdict, const Finding* worst,
            const cli::Json& plan)
      : job_(cli::for_shell((arguments.folder.starts_with('-') ? "./" : "") + arguments.folder) +
             (arguments.job.empty() ? "" : " --job=" + cli::for_shell(arguments.job))),
        plan_(plan) {
    if (worst == nullptr) {
      on_no_finding(verdict);
    } else if (worst->kind != FindingKind::kNumeric) {
      on_progress(*worst);
    } else if (worst->component == Component::kSoftware) {
      headline = "The job's software or data is at fault, not its hardware";
      add("Take no node out. Read the finding below, and fix the script or the data.");
      add_resuming();
    } else if (worst->grade == Grade::kProof) {
      on_proof(*worst);
    } else {
      headline = fmt::format("The numbers of {} look wrong from step {}, but nothing is proven",
                             who(*worst), worst->first_step);
      add("Leave the node in. If the job runs, have it verify more.",
          command("control", " --verify 0.05" +
                                 (worst->rank ? fmt::format(" --capture {}", *worst->rank) : "")));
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

  void add_fabric_test() {
    add("When the nodes are idle, find the bad link.",
        "sdcwatch health fabric --nodes NODE,... --launcher 'ssh {node}'");
  }

  void add_resuming() {
    if (plan_["resume_from"].is_null()) {
      add(plan_["last_clean_step"].is_null()
              ? "The evidence clears no step. Resume from a checkpoint that is older than this job."
              : fmt::format("Resume from a checkpoint that holds no step after {}.",
                            cli::text_of(plan_["last_clean_step"])));
    } else {
      add("Resume from the last clean checkpoint, which this command prints.",
          command("checkpoint"));
    }
  }

  void on_no_finding(const Verdict& verdict) {
    if (verdict.gaps.empty()) {
      headline = "No fault was found in what was checked";
      return add("Nothing. The coverage below says how much was checked.");
    }
    headline = "No fault was found, but evidence is missing";
    add("Do not assume that the job is healthy. Read the gaps below. A job that is still running "
        "always has one.");
    add("Check the set-up where the job runs.", "sdcwatch doctor");
  }

  void on_progress(const Finding& worst) {
    const bool is_hang = worst.kind == FindingKind::kHang;
    headline = worst.rank ? fmt::format("The job {} {}, from step {}",
                                        is_hang ? "hangs, waiting for" : "is held up by",
                                        who(worst), worst.first_step)
                          : fmt::format("The job {} from step {}", is_hang ? "hangs" : "is slow",
                                        worst.first_step);
    if (worst.component == Component::kSoftware) {
      add("Take no node out. The finding below says which calls do not match.");
    } else if (worst.rank) {
      add(fmt::format("On {}, look for the cause.", worst.node_id), "sdcwatch health watch --once");
    } else {
      add_fabric_test();
    }
    if (is_hang) add_resuming();
  }

  void on_proof(const Finding& worst) {
    headline = worst.component == Component::kGpu
                   ? fmt::format("The device of {} computes wrongly", who(worst))
               : worst.component == Component::kPath
                   ? fmt::format("Data is damaged on its way to {}", who(worst))
                   : "Results are wrong, but the evidence names no device";
    add("If the job still runs, stop it.", command("control", " --stop"));
    for (std::size_t i = 0; i < std::min<std::size_t>(2, plan_["commands"].size()); ++i)
      add(i == 0 ? "Leave the node out, with Slurm" : "or with Kubernetes.", plan_["commands"][i]);
    if (steps.size() == 3) steps[2]["is_alternative"] = true;
    add_resuming();
    if (worst.component == Component::kPath) {
      add_fabric_test();
    } else if (worst.check != Check::kReplay) {
      add_diagnosing("Confirm it by a replay, which names the operation.");
    }
  }

  std::string job_;  ///< The folder and --job, as arguments for a shell.
  const cli::Json& plan_;
};

}  // namespace sdcwatch::report
