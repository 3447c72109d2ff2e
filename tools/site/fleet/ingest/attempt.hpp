#pragma once

// Judges one attempt of a job and stores the result, either at once or piece by piece while the job
// runs.

#include "attribution.hpp"
#include "common/process.hpp"
#include "site/fleet/clock.hpp"

namespace sdcwatch::fleet {

/// One attempt's logs, with the judge that reads them for as long as the job is running.
class FollowedAttempt {
 public:
  FollowedAttempt(std::string folder, detail::Attempt runs, detail::Workers& workers, Trust& trust)
      : folder_(std::move(folder)), runs_(std::move(runs)), workers_(workers), trust_(trust) {}

  [[nodiscard]] const detail::Attempt& runs() const noexcept { return runs_; }
  [[nodiscard]] bool is_live() const noexcept { return judge_ != nullptr; }
  /// Whether the last `follow` ran out of time with records left to judge.
  [[nodiscard]] bool is_behind() const noexcept { return is_behind_; }

  /// Why some or all of it is kept out of the ledger, or "".
  [[nodiscard]] const std::string& refusal() const noexcept { return admission_.problem; }

  void set_diagnoses(Diagnoses diagnoses) {
    if (diagnoses.size() != diagnoses_.size()) checked_at_ = 0;
    diagnoses_ = std::move(diagnoses);
  }

  /// Judges the logs to their present ends, and stores the report. Returns nothing if the ledger
  /// already has exactly these files, or if all of them are refused.
  std::optional<detail::AttemptVerdict> judge_to_end(Database& ledger) {
    // Taken before the last read, so that anything written after that read shows as a change.
    const std::string files = fingerprint();
    std::optional<detail::AttemptVerdict> verdict;
    std::unique_ptr<cli::AttemptJudge> judge = std::move(judge_);
    checked_at_ = 0;
    if (const std::optional<std::string> admitted = admit_if_new(ledger, files)) {
      if (!judge) judge = std::make_unique<cli::AttemptJudge>(runs_, workers_);
      verdict = judge->finish();
      AttemptReport report = report_of(*judge, *verdict, admission_);
      report.extent += 1;
      report.fingerprint = *admitted;
      store_report(ledger, report);
    }
    checked_at_ = now();
    return verdict;
  }

  /// Judges and stores the new records. After `patience` without progress it stops waiting for
  /// silent ranks, and if the files have not changed either, it takes the job for dead.
  void follow(Database& ledger, Time patience) {
    if (!judge_ && !start_if_changed(ledger, patience)) return;
    const Time began = now();
    bool has_moved = false;
    is_behind_ = false;
    while (!is_behind_ && !cli::is_interrupted && judge_->advance(true)) {
      has_moved = true;
      is_behind_ = now() - began > kTimeSlice;
    }
    if (has_moved) checked_at_ = now();
    bool is_over = !is_behind_ && !cli::is_interrupted && judge_->all_ended();
    if (!is_over && now() - checked_at_ >= patience) {
      const std::string files = fingerprint();
      is_over = std::exchange(last_fingerprint_, files) == files;
      checked_at_ = now();
      judge_->stop_waiting();
    }
    if (is_over) {
      judge_to_end(ledger);
    } else {
      report_so_far(ledger);
    }
  }

 private:
  /// The longest that one `follow` judges, so that one job's backlog does not delay the others.
  static constexpr Time kTimeSlice = 5000;
  /// Findings in this many of the latest steps are not stored yet, since an abort may still explain
  /// them.
  static constexpr std::uint64_t kUnsettledSteps = 3;

  /// Starts a judge if the ledger lacks the present files, and returns whether it did. It looks
  /// once in `patience`, and waits that long for missing ranks.
  bool start_if_changed(Database& ledger, Time patience) {
    const bool lacks_ranks = runs_.size() < runs_[0]->identity.world_size;
    if (now() - checked_at_ < patience || (lacks_ranks && now() - found_at_ < patience))
      return false;
    last_fingerprint_ = fingerprint();
    if (admit_if_new(ledger, last_fingerprint_))
      judge_ = std::make_unique<cli::AttemptJudge>(runs_, workers_);
    checked_at_ = now();
    return is_live();
  }

  [[nodiscard]] bool has_admitted_run() const {
    return admission_.refused_runs.size() < runs_.size();
  }

  /// The fingerprint under which to store the admitted part of `files`, unless there is none or the
  /// ledger has it. A part has a fingerprint of its own, so that the rest can still follow.
  std::optional<std::string> admit_if_new(Database& ledger, std::string files) {
    admission_ = {};
    if (has_fingerprint(ledger, files)) return std::nullopt;
    admission_ = trust_.admit(ledger, folder_, runs_, diagnoses_);
    if (!has_admitted_run()) return std::nullopt;
    if (admission_.problem.empty()) return files;
    std::uint64_t hash = 0;
    for (const std::string& run : admission_.refused_runs)
      hash = detail::mix(hash, detail::hash_text(run));
    for (const auto& [name, diagnosis] : admission_.diagnoses)
      hash = detail::mix(hash, diagnosis.verdict);
    files += fmt::format("-{:016x}", hash);
    return has_fingerprint(ledger, files) ? std::nullopt : std::optional(files);
  }

  /// A hash of the folder, the logs' sizes and the diagnoses, which changes whenever there is more
  /// to judge.
  [[nodiscard]] std::string fingerprint() const {
    std::uint64_t hash = detail::hash_text(cli::with_urls(folder_));
    std::error_code ignored;
    for (const auto& run : runs_) {
      for (const auto& [number, path] : run->segments)
        hash = detail::mix(hash, run->identity.run, number, file_size(path, ignored));
    }
    for (const auto& [name, diagnosis] : diagnoses_)
      hash = detail::mix(hash, detail::hash_text(name), diagnosis.unix_ms);
    return fmt::format("{:016x}", hash);
  }

  [[nodiscard]] AttemptReport report_of(const cli::AttemptJudge& judge,
                                        const detail::AttemptVerdict& verdict,
                                        const Admission& admission) const {
    AttemptReport report = Attribution(judge, runs_, admission, now()).report(verdict);
    report.folder = cli::as_utf8(cli::with_urls(folder_));
    return report;
  }

  void report_so_far(Database& ledger) {
    detail::AttemptVerdict verdict;
    verdict.findings = judge_->findings();
    std::erase_if(verdict.findings, [&](const Finding& finding) {
      return finding.first_step + kUnsettledSteps >= static_cast<std::uint64_t>(judge_->step());
    });
    const AttemptReport report = report_of(*judge_, verdict, {diagnoses_});
    std::uint64_t findings = 0;
    for (const AttemptReport::Finding& finding : report.findings)
      findings = detail::mix(findings, detail::hash_text(finding.id), finding.events);
    // Write only if a finding has changed, or another minute of exposure has passed.
    const std::uint64_t digest = detail::mix(
        findings, std::ranges::max(report.runs, {}, &AttemptReport::Run::ended).ended / 60'000);
    if (digest == reported_digest_) return;
    // Checking opens every file, which exposure alone is not worth.
    if (findings != admitted_findings_ || !refusal().empty()) {
      admission_ = trust_.admit(ledger, folder_, runs_, diagnoses_);
      admitted_findings_ = findings;
    }
    if (has_admitted_run()) store_report(ledger, report_of(*judge_, verdict, admission_));
    judge_->store();
    reported_digest_ = digest;
  }

  std::string folder_;
  detail::Attempt runs_;
  detail::Workers& workers_;
  Trust& trust_;
  Diagnoses diagnoses_;
  Admission admission_;
  std::unique_ptr<cli::AttemptJudge> judge_;
  std::string last_fingerprint_;
  std::uint64_t reported_digest_ = 0;
  std::uint64_t admitted_findings_ = 0;  ///< The digest of the findings at the last check.
  Time found_at_ = now();
  Time checked_at_ = 0;  ///< When the judge last advanced, or the files were last checked.
  bool is_behind_ = false;
};

}  // namespace sdcwatch::fleet
