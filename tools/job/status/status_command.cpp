// `sdcwatch status`: prints what the job's judge has published, or else judges the job itself.

#include <sdcwatch/detail/clock.hpp>
#include <sdcwatch/evidence/stamp.hpp>

#include "common/process.hpp"
#include "common/terminal.hpp"
#include "job/judging.hpp"
#include "store/evidence.hpp"
#include "views.hpp"

namespace sdcwatch::cli {
namespace {

class StatusReader {
 public:
  explicit StatusReader(const StatusArguments& arguments)
      : job_(arguments.job), evidence_(arguments.folder) {}

  JobStatus read() {
    evidence_.sync(Fetch::kRulings);
    std::vector<JobStatus> published = JobStatus::all_in(evidence_.path());
    std::erase_if(published, [&](const JobStatus& each) {
      return !job_.empty() && each.job_key != job_ && each.verdict.at("job_id") != job_;
    });
    const auto live = std::ranges::find_if(published, &JobStatus::is_live);
    if (std::ranges::count_if(published, &JobStatus::is_live) > 1 && job_.empty())
      throw EvidenceError(fmt::format("several jobs run in {}, such as '{}'; choose one with --job",
                                      evidence_.path(), live->job_key));
    if (live != published.end()) return *live;

    JobStatus status = judge();
    const auto last = std::ranges::find(published, status.job_key, &JobStatus::job_key);
    if (last != published.end()) {
      // Its judge has seen the job end, unless ranks have written since.
      if (last->state != JobState::kRunning && written_ms_ <= last->updated_ms) {
        if (status.state == JobState::kRunning)
          status = JobStatus::of(evidence_.path(), follower_->finish());
        status.state = last->state;
        status.reason = last->reason;
      }
      status.restarts = last->restarts;
      status.bad_devices.merge(last->bad_devices);
    }
    return status;
  }

 private:
  /// A job whose logs are open is taken to run for so long after its last write.
  static constexpr std::uint64_t kSilenceMs = 120'000;

  JobStatus judge() {
    evidence_.sync(Fetch::kLogs);
    if (!follower_) follower_ = std::make_unique<Follower>(evidence_.path(), job_, 0, 30);
    follower_->refresh();
    Follower::State state = Follower::State::kBehind;
    {
      const Progress progress("judging");
      while (state == Follower::State::kBehind && !is_interrupted) state = follower_->advance();
    }
    written_ms_ = 0;
    for (const auto& log :
         follower_->latest() != nullptr ? *follower_->latest() : detail::Attempt()) {
      if (const auto stamp = detail::size_and_time_of(log->segments.rbegin()->second))
        written_ms_ = std::max(written_ms_, stamp->modified_ns / 1'000'000);
    }
    const bool is_running =
        state != Follower::State::kEnded && written_ms_ + kSilenceMs > detail::unix_ms();
    JobStatus status =
        JobStatus::of(evidence_.path(), is_running ? follower_->so_far() : follower_->finish());
    status.state = is_running ? JobState::kRunning : JobState::kEnded;
    return status;
  }

  std::string job_;
  Evidence evidence_;
  std::unique_ptr<Follower> follower_;
  std::uint64_t written_ms_ = 0;
};

}  // namespace

int status_command(const StatusArguments& arguments) {
  constexpr double kIntervalSeconds = 2;
  if (arguments.watch) install_signal_handlers();
  StatusReader reader(arguments);
  const bool redraws = arguments.watch && !arguments.json && isatty(STDOUT_FILENO) != 0;
  for (;;) {
    const JobStatus status = reader.read();
    if (redraws) fmt::print("\033[H\033[2J");
    print_text(arguments.json ? serialise(status.as_json(), arguments.watch ? -1 : 2) + '\n'
                              : as_text(status));
    const bool goes_on = arguments.watch && (status.state == JobState::kRunning ||
                                             status.state == JobState::kRestarting);
    if (goes_on) {
      if (!redraws && !arguments.json) fmt::print("\n");
      std::fflush(stdout);
      sleep_unless_interrupted(kIntervalSeconds);
    }
    if (goes_on && !is_interrupted) continue;
    const Json& verdict = status.verdict.at("verdict");
    return verdict == "clean" ? kClean : verdict == "unknown" ? kCannotJudge : kFindings;
  }
}

}  // namespace sdcwatch::cli
