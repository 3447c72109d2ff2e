#pragma once

// The judge of `sdcwatch run`. See Note [Supervisor and agent].

#include <sdcwatch/evidence/control.hpp>

#include "admission.hpp"
#include "agent.hpp"
#include "common/metrics_server.hpp"
#include "common/terminal.hpp"
#include "job/render.hpp"
#include "job/status/views.hpp"

namespace sdcwatch::cli {

/// The name of the file with a job's status. The other nodes of a job that restarts must know it.
inline std::string status_name(const RunSetup& setup, const std::string& job_key) {
  const std::string& known = setup.given_id.empty() ? setup.program : setup.given_id;
  return fmt::format("{:016x}", detail::hash_text(setup.restarts != 0 ? known : job_key));
}

/// Judges the attempts whose rank 0 runs under this `sdcwatch run`, tells them of findings, and
/// publishes the status. What it has judged in one launch serves the next.
class Leader {
 public:
  Leader(const RunSetup& setup, const std::string& job_key)
      : setup_(setup), mirror_(setup.evidence.follow(Fetch::kLogs)), job_key_(job_key) {
    make_follower();
    try {
      if (!setup.listen.empty()) server_.emplace(setup.listen);
    } catch (const std::system_error& error) {
      say(fmt::format("warning: no metrics are served: {}", error.what()));
    }
  }

  /// `before` is the status that the launch was made from.
  void begin_launch(JobStatus before) { launch_ = {std::move(before)}; }

  /// Takes on the attempt whose rank 0 has that run id.
  void add_attempt(const std::string& job_key, std::uint64_t run) {
    job_key_ = job_key;
    follower_->refresh();
    follower_->choose(job_key);
    launch_.runs.insert(run);
    launch_.applicants.emplace_back(run);
  }

  /// Admits, judges and publishes for about a second at most.
  Follower::State advance() {
    if (setup_.evidence.is_out()) follower_->keep_waiting();
    if (!launch_.applicants.empty()) follower_->refresh();
    std::erase_if(launch_.applicants, [&](Applicant& applicant) {
      const detail::Attempt* logs = applicant.ready_in(*follower_);
      if (logs != nullptr) admit(*logs);
      return logs != nullptr;
    });
    // Until its logs have come, an earlier attempt would pass for the live one.
    if (!has_logs()) return Follower::State::kWaiting;
    const Follower::State state = follower_->advance();
    if (state != Follower::State::kEnded) publish_if_due();
    return state;
  }

  [[nodiscard]] bool is_leading() const noexcept { return !launch_.runs.empty(); }
  /// Whether the launch has been told of a proof, or has been refused.
  [[nodiscard]] bool is_condemned() const noexcept { return !launch_.reason.empty(); }

  /// How long to wait for the logs to grow. Each look at them opens a file for each rank.
  [[nodiscard]] double pause_seconds() const {
    return std::min(2.0, (launch_.applicants.empty() ? 0.25 : 0.1) + ranks() / 500);
  }
  [[nodiscard]] double ranks() const {
    return follower_->latest() != nullptr ? (*follower_->latest())[0]->identity.world_size : 1;
  }

  /// Judges all that is left, prints the verdict, and publishes what is to become of the job.
  JobStatus end_launch(bool has_succeeded, bool may_restart) {
    follower_->refresh();
    for (const Applicant& applicant : std::exchange(launch_.applicants, {})) {
      if (const detail::Attempt* logs = follower_->attempt_of(applicant.run())) admit(*logs);
    }
    detail::JudgedJob job = follower_->finish();
    if (std::ranges::count(job.verdict.gaps, "fell_behind", &Gap::kind) != 0) {
      make_follower();  // A log that came late may be there by now.
      job = follower_->finish();
    }
    const auto first =
        std::ranges::find_if(job.attempts, [&](const auto& logs) { return is_ours(logs); });
    const Verdict verdict = verdict_since(
        job,
        first != job.attempts.end() ? static_cast<std::size_t>(first - job.attempts.begin()) : 0);
    print(verdict, job);
    for (const Finding& finding : verdict.findings) note(finding);

    JobStatus status = status_of(job);
    status.has_succeeded = has_succeeded;
    if (setup_.restarts != 0 && may_restart && is_condemned()) decide_on_restart(status);
    publish(status);
    return status;
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Launch {
    JobStatus before;
    std::set<std::uint64_t> runs{};
    std::vector<Applicant> applicants{};
    std::vector<Finding> earlier{};
    std::string reason{};       ///< Why it must end, if it must.
    bool wants_cleared = true;  ///< False if it is condemned for no proof.
    bool has_ignored_checkpoint = false;
    bool has_told_of_missing_ranks = false;
    std::size_t admitted = 0;
    std::optional<JobStatus> published{};
    Clock::time_point judged_at{};
    Clock::duration judging_time{};
  };

  [[nodiscard]] const std::string& folder() const { return setup_.evidence.path(); }
  [[nodiscard]] bool is_ours(const detail::Attempt& logs) const {
    return launch_.runs.contains(logs[0]->identity.run);
  }
  [[nodiscard]] bool has_logs() const {
    return std::ranges::all_of(
        launch_.runs, [&](std::uint64_t run) { return follower_->attempt_of(run) != nullptr; });
  }

  void make_follower() {
    // One node's way to a store may be down for minutes, and its evidence is not lost by that.
    follower_ = std::make_unique<Follower>(
        folder(), job_key_, 1, setup_.evidence.is_in_store() ? 600 : 30,
        [this](const Finding& finding, const detail::Attempt& logs, bool is_live) {
          if (!is_live && !is_ours(logs)) return;
          print_finding(finding, setup_.as_json);
          if (is_live) tell_job(finding, logs[0]->identity);
          note(finding);
        });
  }

  void note(const Finding& finding) {
    if (is_condemned() || !detail::proves_corruption(finding)) return;
    launch_.reason = fmt::format("a proof at step {}{}", finding.first_step,
                                 finding.rank ? fmt::format(" on rank {}", *finding.rank) : "");
  }

  /// Writes a finding to the job's control file. The job then raises its budget for a while, and
  /// has the rank capture a step. A proof stops the job, if it has asked for that. If transport may
  /// be the cause, or the fault could not be placed, the job scans every collective for a while.
  void tell_job(const Finding& finding, const detail::Identity& who) const {
    if (finding.kind != FindingKind::kNumeric || finding.component == Component::kSoftware) return;
    try {
      const detail::ControlFile file(folder(), who);
      file.append(finding.grade == Grade::kProof ? "proof" : "suspicion");
      if (finding.check == Check::kReplica || finding.check == Check::kConservation ||
          finding.component == Component::kUnplaced)
        file.append("scan");
      if (finding.rank && finding.component != Component::kPath)
        file.append("suspect", static_cast<std::uint64_t>(*finding.rank));
    } catch (const std::system_error& error) {
      say(fmt::format("warning: cannot tell the job: {}", error.what()));
    }
  }

  void admit(const detail::Attempt& logs) {
    Objections objections = objections_to(logs, *follower_, folder());
    const bool is_first = launch_.admitted++ == 0;
    if (!is_first && setup_.restarts != 0 && !is_condemned()) object_to_lost_steps(objections);
    answer(logs, objections, folder());
    launch_.earlier = std::move(objections.earlier);
    if (is_first && objections.is_tainted && launch_.before.restarts != 0)
      launch_.has_ignored_checkpoint = true;
    if (!is_condemned() && !objections.reasons.empty()) launch_.reason = "a start that was refused";
  }

  /// A launcher that restarts its workers after a crash gives them the checkpoint of the launch.
  void object_to_lost_steps(Objections& objections) {
    const detail::JudgedJob job = follower_->so_far();
    if (job.attempts.size() < 2) return;
    const auto has_died = [](const Gap& gap) {
      return gap.kind == "crashed" || gap.kind == "not_closed";
    };
    const ResumePoint newest = JobStatus::of(folder(), job).resume;
    if (newest.step > job.starts.back().step + 1 &&
        std::ranges::any_of(job.attempt_verdicts[job.attempts.size() - 2].gaps, has_died)) {
      objections.reasons.push_back(
          fmt::format("the launcher has restarted the job from step {}, though there is a "
                      "checkpoint of step {}",
                      job.starts.back().step, newest.step));
      launch_.wants_cleared = false;
    }
  }

  JobStatus status_of(const detail::JudgedJob& job) {
    JobStatus status =
        JobStatus::of(folder(), job, launch_.earlier, is_condemned() && launch_.wants_cleared);
    status.name = status_name(setup_, job_key_);
    status.given_id = setup_.given_id;
    status.program = setup_.program;
    status.restarts = launch_.before.restarts;
    status.bad_devices.insert(launch_.before.bad_devices.begin(), launch_.before.bad_devices.end());
    return status;
  }

  void decide_on_restart(JobStatus& status) const {
    status.state = JobState::kGivenUp;
    if (launch_.has_ignored_checkpoint) {
      status.reason = "the script does not resume from SDCWATCH_RESUME_FROM or {checkpoint}";
    } else if (status.restarts >= setup_.restarts) {
      status.reason =
          fmt::format("{}, and --restarts {} is used up", launch_.reason, setup_.restarts);
    } else if (!status.resume.refusal.empty()) {
      status.reason = fmt::format("{}, and {}", launch_.reason, status.resume.refusal);
    } else {
      status.state = JobState::kRestarting;
      status.reason = launch_.reason;
      ++status.restarts;
    }
  }

  /// Making a status reads all journals, so it takes at most a tenth of the time.
  void publish_if_due() {
    const Clock::time_point now = Clock::now();
    const auto interval = std::max<Clock::duration>(
        std::chrono::milliseconds(2000 + static_cast<int>(ranks())), 10 * launch_.judging_time);
    if (now - launch_.judged_at >= interval) {
      const detail::JudgedJob job = follower_->so_far();
      tell_of_missing_ranks(job.attempt_verdicts.back());
      JobStatus& status = launch_.published.emplace(status_of(job));
      status.state = JobState::kRunning;
      publish(status);
      launch_.judged_at = Clock::now();
      launch_.judging_time = launch_.judged_at - now;
    } else if (launch_.published && launch_.published->age() > JobStatus::kStaleAfter / 3) {
      publish(*launch_.published);
    }
  }

  void publish(JobStatus& status) {
    try {
      status.publish(folder());
    } catch (const std::system_error& error) {
      if (!std::exchange(has_warned_, true))
        say(fmt::format("warning: cannot publish the status: {}", error.what()));
    }
    if (server_) server_->publish(metrics_of({status}));
  }

  void tell_of_missing_ranks(const detail::AttemptVerdict& latest) {
    const auto gap = std::ranges::find(latest.gaps, "missing_rank", &Gap::kind);
    if (gap == latest.gaps.end() || !latest.has_ended_a_step || setup_.evidence.is_in_store() ||
        std::exchange(launch_.has_told_of_missing_ranks, true))
      return;
    say(
        fmt::format("warning: {} holds no log of {}: all nodes must share that folder, or else use "
                    "s3://BUCKET/PREFIX",
                    folder(), detail::describe(gap->ranks)));
  }

  void print(const Verdict& verdict, const detail::JudgedJob& job) {
    print_text(setup_.as_json ? serialise(as_json(verdict)) + '\n'
                              : as_text(verdict) + notes_on_attempts(job, verdict));
    std::fflush(stdout);
  }

  const RunSetup& setup_;
  const std::unique_ptr<Mirror> mirror_;
  std::string job_key_;
  std::unique_ptr<Follower> follower_;
  std::optional<MetricsServer> server_;
  Launch launch_;
  bool has_warned_ = false;
};

}  // namespace sdcwatch::cli
