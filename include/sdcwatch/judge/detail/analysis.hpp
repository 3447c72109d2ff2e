#pragma once

// Judges the job in a folder: one attempt after another, and then all of them together. This is the
// only part of the judge that reads files.

#include <sdcwatch/evidence/reader.hpp>
#include <sdcwatch/judge/detail/judge.hpp>
#include <sdcwatch/judge/detail/verdict/diagnoses.hpp>
#include <sdcwatch/judge/detail/verdict/job_verdict.hpp>

namespace sdcwatch::detail {

/// Opens an attempt's logs. Larger buffers mean fewer reads; together they take at most 256 MiB.
inline std::vector<RankLog> open_logs(const Attempt& attempt,
                                      std::size_t max_buffer_bytes = 256 << 10) {
  const std::size_t buffer_bytes = std::min((256 << 20) / attempt.size(), max_buffer_bytes);
  std::vector<RankLog> logs;
  for (const auto& log : attempt)
    logs.push_back({log->identity, std::make_unique<LogReader>(log, buffer_bytes)});
  return logs;
}

/// Runs a `Judge` on each attempt in a folder. To follow a live job, call `refresh` and `advance`
/// in turn. Then, or at once, call `finish`.
class Analysis {
 public:
  Analysis(const std::filesystem::path& path, std::string job_id, unsigned threads)
      : folder_(path, std::move(job_id)), workers_(threads) {}

  /// Lists the folder, and returns true if a new log has appeared. Its attempt and all later ones
  /// are then judged again from the start.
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

  /// Runs one more round, and returns false if there is none yet. The last attempt is taken to be
  /// live.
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

  /// Whether every rank of the last attempt has a log.
  [[nodiscard]] bool has_all_ranks() const noexcept {
    return !attempts_.empty() &&
           attempts_.back().size() == attempts_.back()[0]->identity.world_size;
  }
  [[nodiscard]] int last_attempt() const noexcept { return static_cast<int>(attempts_.size()) - 1; }
  /// Whether every log found so far has been closed and read.
  [[nodiscard]] bool all_ended() const {
    return judge_ && done_.size() + 1 == attempts_.size() && judge_->all_ended();
  }

  /// The findings so far, of all attempts.
  [[nodiscard]] std::vector<Finding> findings() const {
    std::vector<Finding> all;
    for (std::size_t i = 0; i < done_.size() + (judge_ ? 1 : 0); ++i) {
      for (const Finding& finding : i < done_.size() ? done_[i].findings : judge_->findings())
        all.emplace_back(finding).attempt = static_cast<int>(i);
    }
    return all;
  }

  /// Judges all that is left, and calls `on_step` after each round. Call it once, and last. Throws
  /// `EvidenceError` if the folder does not hold exactly one job.
  JudgedJob finish(const std::function<void(Step)>& on_step = {}) {
    if (attempts_.empty()) attempts_ = folder_.attempts();
    while (done_.size() < attempts_.size()) {
      while (on_step && judge().advance(false)) on_step(judge().step());
      finish_attempt();
    }
    for (std::size_t i = 0; i < done_.size(); ++i)
      add_diagnoses(done_[i], attempts_[i], folder_.diagnoses());
    carry_onsets_back();
    Verdict verdict = combine(done_, attempts_.back()[0]->identity);
    if (const std::set<std::string>& files = folder_.unreadable(); !files.empty()) {
      const std::string more =
          files.size() > 1 ? fmt::format(" (and {} more)", files.size() - 1) : "";
      verdict.gaps.push_back(
          {"unreadable_file", {}, {}, {}, verdict.attempts - 1, *files.begin() + more});
    }
    return {std::move(verdict), std::move(attempts_), std::move(done_), folder_.diagnoses()};
  }

 private:
  /// The judge of the first attempt that is not finished.
  Judge& judge() {
    if (!judge_) judge_ = std::make_unique<Judge>(open_logs(attempts_[done_.size()]), workers_);
    return *judge_;
  }

  /// If a fault may have begun before its attempt did, lowers the last clean step of the earlier
  /// attempts that used the same GPU.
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
    done_.push_back(judge().finish());
    judge_.reset();
  }

  EvidenceFolder folder_;
  Workers workers_;
  std::vector<Attempt> attempts_;
  std::vector<AttemptVerdict> done_;  ///< Of the attempts that are finished.
  std::unique_ptr<Judge> judge_;
};

}  // namespace sdcwatch::detail
