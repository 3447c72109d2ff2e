#pragma once

// Judges the job in a folder: one attempt after another, and then all of them together.

#include <sdcwatch/evidence/reader.hpp>
#include <sdcwatch/judge/detail/judge.hpp>
#include <sdcwatch/judge/detail/verdict/diagnoses.hpp>

namespace sdcwatch::detail {

/// Joins the verdicts on a job's attempts, oldest first.
inline Verdict combine(const std::vector<AttemptVerdict>& attempts, bool has_peers = true) {
  Verdict verdict;
  std::map<Check, Tally> tallies;
  const Step clean = attempts.empty() ? kNever : cleared_by_attempt(attempts).back();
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
  if (clean != kNever) verdict.last_clean_step = static_cast<std::uint64_t>(clean);
  if (last_step != kNever) verdict.steps = static_cast<std::uint64_t>(last_step - first_step + 1);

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
    if (check != Check::kRecompute && !has_peers && tallies.contains(Check::kRecompute)) continue;
    if (check == Check::kRecompute) {
      add_gap(
          "next to nothing could be recomputed: the operations run in CUDA graphs, need more "
          "than verify_bytes, or are of kinds that are out of reach");
    } else {
      add_gap(
          fmt::format("the {} check found next to nothing to compare: ranks must record the same "
                      "names in the same groups",
                      to_string(check)));
    }
  }
  if (!any_checked) {
    add_gap(fmt::format(
        "nothing was checked: that takes a verifier, or two ranks with replicas, collectives, or "
        "over {} steps of statistics",
        OutlierDetector::kWarmUp));
  }
  return verdict;
}

class Analysis {
 public:
  Analysis(const std::filesystem::path& path, std::string job_id, unsigned threads)
      : folder_(path, std::move(job_id)), workers_(threads) {}

  /// Lists the folder. If a log has appeared, its attempt and those after it are judged afresh,
  /// and the result is true.
  bool refresh() {
    if (!folder_.refresh()) return false;
    std::vector<Attempt> attempts = folder_.attempts();
    const auto same = static_cast<std::size_t>(
        std::mismatch(attempts.begin(), attempts.end(), attempts_.begin(), attempts_.end()).first -
        attempts.begin());
    // Only the last attempt can be live, so one that has been superseded is simply finished.
    if (same <= done_.size()) judge_.reset();
    done_.resize(std::min(same, done_.size()));
    attempts_ = std::move(attempts);
    return true;
  }

  /// Judges one more step, if there is one. The last attempt is taken to be still running.
  bool advance() {
    if (attempts_.empty()) return false;
    const bool last = done_.size() + 1 == attempts_.size();
    if (judge().advance(last)) return true;
    if (!last) finish_attempt();
    return !last;
  }

  [[nodiscard]] bool is_held_up() const { return judge_ && judge_->is_held_up(); }

  void stop_waiting() {
    if (judge_) judge_->stop_waiting();
  }

  [[nodiscard]] bool has_all_ranks() const noexcept {
    return !attempts_.empty() &&
           attempts_.back().size() == attempts_.back()[0]->identity.world_size;
  }
  [[nodiscard]] int last_attempt() const noexcept { return static_cast<int>(attempts_.size()) - 1; }
  /// Every log found so far has been closed and read.
  [[nodiscard]] bool all_ended() const {
    return judge_ && done_.size() + 1 == attempts_.size() && judge_->all_ended();
  }

  [[nodiscard]] std::vector<Finding> findings() const {
    std::vector<AttemptVerdict> so_far = done_;
    if (judge_) so_far.emplace_back().findings = judge_->findings();
    return combine(so_far).findings;
  }

  /// Judges all that is left. Call it once. Throws if the folder does not hold exactly one job.
  Verdict finish(const std::function<void(Step)>& on_step = {}) {
    if (attempts_.empty()) attempts_ = folder_.attempts();
    while (done_.size() < attempts_.size()) {
      while (on_step && judge().advance(false)) on_step(judge().step());
      finish_attempt();
    }
    for (std::size_t i = 0; i < done_.size(); ++i)
      add_diagnoses(done_[i], attempts_[i], folder_.diagnoses());
    carry_onsets_back();
    Verdict verdict = combine(done_, attempts_.back()[0]->identity.world_size > 1);
    const Identity& latest = attempts_.back()[0]->identity;
    verdict.job_id = latest.job_id;
    verdict.ranks = static_cast<int>(latest.world_size);
    if (const std::set<std::string>& files = folder_.unreadable(); !files.empty()) {
      const std::string more =
          files.size() > 1 ? fmt::format(" (and {} more)", files.size() - 1) : "";
      verdict.gaps.push_back(
          {"unreadable_file", {}, {}, {}, verdict.attempts - 1, *files.begin() + more});
    }
    return verdict;
  }

  // These are for after `finish`.

  [[nodiscard]] const std::map<std::string, Diagnosis>& diagnoses() const noexcept {
    return folder_.diagnoses();
  }
  [[nodiscard]] const std::vector<Attempt>& attempts() const noexcept { return attempts_; }

  [[nodiscard]] const std::vector<AttemptVerdict>& verdicts() const noexcept { return done_; }

  /// The newest first.
  [[nodiscard]] std::vector<Checkpoint> checkpoints() const {
    std::vector<SavedByAttempt> saved;
    const std::vector<Step> cleared = cleared_by_attempt(done_);
    for (std::size_t i = 0; i < done_.size(); ++i) {
      // The steps that an earlier attempt cleared are not this one's, if it resumed from a later.
      const bool is_rooted = i == 0 || done_[i].resumed_at <= done_[0].resumed_at ||
                             done_[i].resumed_at <= cleared[i - 1] + 1;
      saved.push_back({done_[i].saved, is_rooted ? cleared[i] : kNever});
    }
    return list_checkpoints(saved);
  }

 private:
  Judge& judge() {
    if (judge_) return *judge_;
    const Attempt& attempt = attempts_[done_.size()];
    // Larger buffers mean fewer opens. All of them together take 256 MiB at most.
    const std::size_t buffer_bytes = std::min<std::size_t>((256 << 20) / attempt.size(), 256 << 10);
    std::vector<RankLog> sources;
    for (const auto& log : attempt)
      sources.push_back({log->identity, std::make_unique<LogReader>(log, buffer_bytes)});
    judge_ = std::make_unique<Judge>(std::move(sources), workers_);
    return *judge_;
  }

  /// A restart on the same card does not make its fault any younger.
  void carry_onsets_back() {
    std::map<std::string, Step> later;
    for (std::size_t i = done_.size(); i-- > 0;) {
      AttemptVerdict& verdict = done_[i];
      for (const auto& log : attempts_[i]) {
        if (const auto onset = later.find(device_of(log->identity)); onset != later.end())
          verdict.last_clean = std::min(verdict.last_clean, onset->second);
      }
      if (verdict.last_clean < verdict.first_step) verdict.last_clean = kNever;
      for (const auto& [device, step] : verdict.onsets) {
        if (step >= verdict.resumed_at) continue;  // It began after all earlier work.
        Step& known = later.try_emplace(device, step).first->second;
        known = std::min(known, step);
      }
    }
  }

  void finish_attempt() {
    AttemptVerdict verdict = judge().finish();
    done_.push_back(std::move(verdict));
    judge_.reset();
  }

  EvidenceFolder folder_;
  Workers workers_;
  std::vector<Attempt> attempts_;
  std::vector<AttemptVerdict> done_;
  std::unique_ptr<Judge> judge_;
};

}  // namespace sdcwatch::detail
