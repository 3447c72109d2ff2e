// The one place where the program instantiates the judge, and the loop that follows a live job.

#include "judging.hpp"

#include <sdcwatch/judge/detail/analysis.hpp>

#include "common/terminal.hpp"

namespace sdcwatch::cli {

detail::JudgedJob judge_job(const std::string& folder, const std::string& job, unsigned threads) {
  detail::Analysis analysis(folder, job, threads);
  analysis.refresh();
  detail::JudgedJob judged = [&] {
    Progress progress("judging");
    return analysis.finish([&](detail::Step step) {
      if (step % 16 == 0) progress.set(fmt::format("judging step {}", step));
    });
  }();
  if (!judged.other_jobs.empty()) {
    fmt::print(stderr,
               "sdcwatch: this is the newest of {} unrelated jobs; the others have {} findings; "
               "for one, add --job {}\n",
               judged.other_jobs.size() + 1, judged.other_findings.size(),
               *judged.other_jobs.rbegin());
  }
  return judged;
}

Follower::Follower(const std::string& folder, const std::string& job, unsigned threads,
                   double patience_seconds, Listener listener)
    : analysis_(std::make_unique<detail::Analysis>(folder, job, threads)),
      patience_(patience_seconds),
      listener_(std::move(listener)) {
  refresh();
}

Follower::~Follower() = default;

Follower::State Follower::advance() {
  const Clock::time_point began = Clock::now();
  if (analysis_->all_ended() || !analysis_->has_all_ranks() || began - listed_ >= patience_)
    refresh();
  const bool has_timed_out = began - moved_ >= patience_;
  if (has_timed_out && began - level_ >= patience_) analysis_->stop_waiting();
  bool is_behind = false;
  if (has_started_ || has_timed_out || analysis_->has_all_ranks()) {
    while (!is_behind && analysis_->advance()) {
      has_started_ = true;
      moved_ = Clock::now();
      is_behind = moved_ - began >= std::chrono::seconds(1);
    }
    announce();
  }
  if (!analysis_->is_held_up()) level_ = Clock::now();
  if (is_behind) return State::kBehind;
  if (!analysis_->all_ended()) return State::kWaiting;
  if (refresh()) return State::kBehind;
  return has_timed_out || analysis_->has_all_ranks() ? State::kEnded : State::kWaiting;
}

bool Follower::refresh() {
  listed_ = Clock::now();
  if (!analysis_->refresh()) return false;
  has_started_ = false;
  moved_ = listed_;
  return true;
}

void Follower::keep_waiting() { moved_ = level_ = Clock::now(); }

void Follower::announce() {
  bool is_due =
      Clock::now() - stored_ >= std::min<decltype(patience_)>(patience_, std::chrono::seconds(30));
  for (const auto& [finding, logs, is_live] : analysis_->findings()) {
    if (!announced_.insert(finding.id).second) continue;
    if (listener_) listener_(finding, *logs, is_live);
    is_due = true;
  }
  if (!is_due) return;
  stored_ = Clock::now();
  const std::string trouble = analysis_->store();
  if (!trouble.empty() && !std::exchange(has_warned_, true))
    say("warning: " + trouble + "; steps that the size cap removes will count as not judged");
}

void Follower::choose(const std::string& job) { analysis_->choose(job); }
const detail::Attempt* Follower::latest() const { return analysis_->latest(); }
const detail::Attempt* Follower::attempt_of(std::uint64_t run) const {
  return analysis_->attempt_of(run);
}
detail::AttemptStart Follower::start_of(const detail::Attempt& logs) {
  return analysis_->start_of(logs);
}
std::vector<Finding> Follower::findings_before(const detail::Attempt& logs) {
  return analysis_->findings_before(logs);
}
detail::JudgedJob Follower::so_far() { return analysis_->so_far(); }
detail::JudgedJob Follower::finish() { return analysis_->finish(); }

// The read buffers are small, since the fleet keeps those of all running jobs.
AttemptJudge::AttemptJudge(const detail::Attempt& logs, detail::Workers& workers)
    : file_(std::make_unique<detail::FileJudge>(logs, workers, 32 << 10)) {}
AttemptJudge::~AttemptJudge() = default;
bool AttemptJudge::advance(bool live) { return file_->judge().advance(live); }
void AttemptJudge::stop_waiting() { file_->judge().stop_waiting(); }
void AttemptJudge::store() { file_->store(); }
detail::AttemptVerdict AttemptJudge::finish() { return file_->finish(); }
bool AttemptJudge::all_ended() const { return file_->judge().all_ended(); }
detail::Step AttemptJudge::step() const { return file_->judge().step(); }
std::vector<Finding> AttemptJudge::findings() const { return file_->findings(); }
std::span<const detail::RankCursor> AttemptJudge::cursors() const {
  return file_->judge().cursors();
}
std::uint64_t AttemptJudge::unix_ms_at(std::uint64_t step) const {
  return file_->judge().unix_ms_at(step);
}

}  // namespace sdcwatch::cli
