// The agent's side of Note [Supervisor and agent].

#include "agent.hpp"

#include <csignal>
#include <sdcwatch/evidence/stamp.hpp>
#include <sdcwatch/monitor/detail/control/run_marker.hpp>

#include "common/process.hpp"
#include "leader.hpp"

namespace sdcwatch::cli {
namespace {

class Agent {
 public:
  Agent(const RunSetup& setup, int socket) : setup_(setup), channel_(socket) {}

  void serve() {
    std::error_code ignored;
    if (evidence_.is_in_store() && create_directories(markers_, ignored))
      detail::make_file(markers_ / ".local");
    while (!channel_.is_closed()) {
      const Json order = channel_.receive(60);
      if (order.contains("finish")) return finish();
      if (!order.contains("prepare") && !order.contains("launch") && !order.contains("give_up"))
        continue;
      Json reply = {{"status", nullptr}};
      try {
        if (const std::optional<JobStatus> status = carry_out(order))
          reply["status"] = status->as_json(true);
      } catch (const std::exception& error) {
        reply["error"] = error.what();
      }
      reply["nodes"] = nodes_;
      channel_.send(reply);
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  using Seconds = std::chrono::duration<double>;

  /// For how long an outage of the store is waited out, before and after the job.
  static constexpr std::chrono::minutes kOutagePatience{5};
  /// A job that was told to stop has this long to do so, and to capture a step meanwhile.
  static constexpr double kStopSeconds = 30;

  /// What the supervisor has said about the present launch.
  struct Ending {
    std::optional<Clock::time_point> exited_at;
    bool has_succeeded = false;
    bool may_restart = false;
    bool is_hurried = false;
    bool has_asked_to_stop = false;

    [[nodiscard]] Seconds since_exit() const {
      return Clock::now() - exited_at.value_or(Clock::now());
    }
  };

  std::optional<JobStatus> carry_out(const Json& order) {
    ending_ = {};
    if (order.contains("prepare")) return prepare();
    const JobStatus given = JobStatus::from(order.front()).value_or(JobStatus());
    if (order.contains("launch")) return watch(given);
    JobStatus status = given;
    status.name = status_name(setup_, "");
    status.publish(folder_);
    return status;
  }

  void listen(double seconds) {
    const Json message = channel_.receive(seconds);
    if (message.contains("exited")) {
      ending_.exited_at = Clock::now();
      ending_.has_succeeded = message["has_succeeded"];
      ending_.may_restart = message["may_restart"];
    }
    ending_.is_hurried = ending_.is_hurried || message.contains("hurry") || channel_.is_closed();
  }

  void ask_to_stop(double seconds) {
    if (!std::exchange(ending_.has_asked_to_stop, true)) channel_.send({{"stop", seconds}});
  }

  /// Waits out an outage, and throws if it lasts.
  void sync(Fetch what, const std::string& run_id = {}) {
    const Clock::time_point began = Clock::now();
    for (bool is_first = true;; is_first = false) {
      try {
        return evidence_.sync(what, run_id);
      } catch (const StoreOutage& outage) {
        if (ending_.is_hurried || Clock::now() - began > kOutagePatience) throw;
        if (is_first)
          say(fmt::format("waiting for the store, for up to 5 minutes: {}", outage.what()));
      }
      listen(1);
    }
  }

  [[nodiscard]] std::optional<JobStatus> own_status() const {
    const std::vector<JobStatus> all = JobStatus::all_in(folder_);
    for (const JobStatus& each : all) {
      if (!setup_.given_id.empty() && each.given_id == setup_.given_id) return each;
    }
    for (const JobStatus& each : all) {
      // One that runs under another id is another job, such as the next of a sweep.
      if (setup_.may_match_program && each.program == setup_.program &&
          (each.given_id == setup_.given_id || !each.is_live()))
        return each;
    }
    return std::nullopt;
  }

  /// All nodes must resume from one checkpoint, and that of a running job keeps changing. So a node
  /// that comes late stands by.
  std::optional<JobStatus> await_turn() {
    sync(Fetch::kRulings);
    std::optional<JobStatus> status = own_status();
    if (!status || !status->is_live()) return status;
    say("the job is running; this node stands by until it ends, or restarts");
    const auto mirror = evidence_.follow(Fetch::kRulings, setup_.run_id);
    for (; status && status->is_live() && !ending_.is_hurried; status = own_status()) listen(1);
    if (status && status->state == JobState::kEnded && status->has_succeeded)
      status->reason = "it has finished";
    return status;
  }

  std::optional<JobStatus> prepare() {
    std::optional<JobStatus> last = await_turn();
    if (!last) {
      // The job may have been watched without `sdcwatch run`.
      detail::EvidenceFolder files(folder_, setup_.given_id);
      if (setup_.given_id.empty() || evidence_.is_in_store()) return std::nullopt;
      files.refresh();
      const auto is_own = [&](const detail::Attempt& logs) {
        return detail::is_of_job(logs, setup_.given_id);
      };
      if (std::ranges::none_of(files.all_attempts(), is_own)) return std::nullopt;
      return JobStatus::of(folder_, judge_job(folder_, setup_.given_id));
    }
    const std::string& path = last->resume.path;
    const bool is_gone = !path.empty() && !detail::is_url(path) && !detail::size_and_time_of(path);
    JobStatus status = *last;
    if (last->state == JobState::kGivenUp || is_gone ||
        last->rulings != JobStatus::rulings_in(folder_)) {
      sync(Fetch::kLogs);
      status = JobStatus::of(folder_, judge_job(folder_, last->job_key));
      status.bad_devices.merge(last->bad_devices);
      status.restarts = last->restarts;
      status.updated_ms = last->updated_ms;
    }
    const bool is_new_submission =
        last->state == JobState::kGivenUp || last->given_id != setup_.given_id ||
        (setup_.given_id.empty() && last->state != JobState::kRestarting);
    if (is_new_submission) status.restarts = 0;
    return status;
  }

  /// Hands new attempts to the leader, and notes the nodes that the job has run on.
  void read_markers(const JobStatus& before) {
    std::error_code error;
    std::multimap<std::filesystem::file_time_type, std::filesystem::path> fresh;
    for (std::filesystem::directory_iterator at(markers_, error), end; !error && at != end;
         at.increment(error)) {
      const std::string name = at->path().filename();
      if (!name.starts_with('.') && seen_.insert(name).second)
        fresh.emplace(at->last_write_time(error), *at);
    }
    for (const auto& [time, path] : fresh) {
      const std::string name = path.filename();
      std::string text;
      std::getline(std::ifstream(path), text, '\0');
      if (name.starts_with("node-")) nodes_.insert(text);
      if (!name.starts_with("job-")) continue;
      if (!leader_) leader_.emplace(setup_, text).begin_launch(before);
      leader_->add_attempt(text, std::stoull(name.substr(4), nullptr, 16));
    }
  }

  std::optional<JobStatus> watch(const JobStatus& before) {
    if (leader_) leader_->begin_launch(before);
    std::unique_ptr<Mirror> mirror =
        leader_ ? nullptr : evidence_.follow(Fetch::kRulings, setup_.run_id);
    std::optional<Clock::time_point> ranks_seen_at;
    for (bool has_synced = false;; listen(ending_.exited_at ? 0.1 : pause_seconds())) {
      // Rank 0 may have run elsewhere, and its marker may not have come yet.
      if (ending_.exited_at && nodes_.empty() && !std::exchange(has_synced, true))
        sync(Fetch::kRulings, setup_.run_id);
      read_markers(before);
      if (leader_ && leader_->is_leading()) {
        mirror.reset();
        return lead(*leader_, before);
      }
      if (setup_.restarts != 0) {
        if (const std::optional<std::optional<JobStatus>> outcome = follow_status(before))
          return *outcome;
      } else if (ending_.exited_at) {
        return end_unjudged();
      } else if (!nodes_.empty()) {
        // Only a rank 0 on another host could still need this agent, and it would have said so.
        const Clock::time_point since = ranks_seen_at.value_or(Clock::now());
        ranks_seen_at = since;
        if (Clock::now() - since > std::chrono::minutes(2)) mirror.reset();
      }
    }
  }

  /// Once its own ranks run, a node that does not lead has little to hurry for.
  [[nodiscard]] double pause_seconds() const { return nodes_.empty() ? 0.2 : 1; }

  std::optional<JobStatus> end_unjudged() {
    if (nodes_.empty()) {
      say(
          fmt::format("no evidence reached {}: the command made no torch optimizer, cannot write "
                      "there, or uses a Python in which sdcwatch is not installed",
                      folder_));
    }
    return std::nullopt;
  }

  /// For a node that does not lead. Gives the outcome of the launch once there is one.
  std::optional<std::optional<JobStatus>> follow_status(const JobStatus& before) {
    std::optional<JobStatus> status =
        JobStatus::read(JobStatus::file_of(folder_, status_name(setup_, "")));
    if (status && status->updated_ms == before.updated_ms) status.reset();
    const bool is_over =
        status && (status->state == JobState::kGivenUp || status->restarts > before.restarts);
    if (is_over) ask_to_stop(0);
    if (!ending_.exited_at) return std::nullopt;
    if (status && is_over && status->is_live() && ending_.may_restart) return await_turn();
    if (is_over || (status && status->state == JobState::kEnded)) return status;
    // A crash must not go unreported for long, but a proof is worth the wait for its verdict.
    const bool has_proof = status && status->is_live() && status->verdict.at("proofs") != 0;
    const double patience = nodes_.empty() ? 0 : !status ? 20 : has_proof ? 1800 : 90;
    if (ending_.may_restart && !ending_.is_hurried && ending_.since_exit().count() < patience)
      return std::nullopt;
    return end_unjudged();
  }

  JobStatus lead(Leader& leader, const JobStatus& before) {
    for (bool has_synced = false;; read_markers(before)) {
      if (ending_.exited_at && !std::exchange(has_synced, true)) {
        try {
          sync(Fetch::kLogs);
        } catch (const EvidenceError& error) {
          say(fmt::format("warning: the verdict lacks what other nodes have not delivered: {}",
                          error.what()));
        }
        ending_.exited_at = Clock::now();
      }
      const Follower::State state = leader.advance();
      if (leader.is_condemned() && setup_.restarts != 0)
        ask_to_stop(kStopSeconds + leader.ranks() / 250);
      // Ranks on other nodes may still be closing their logs, or uploading them.
      const double grace = (ending_.has_succeeded ? 10 : 1) +
                           (evidence_.is_in_store() ? 10 + leader.ranks() / 250 : 0);
      const bool is_late =
          state == Follower::State::kWaiting && ending_.since_exit().count() > grace;
      if (has_synced && (state == Follower::State::kEnded || is_late || ending_.is_hurried)) break;
      listen(state == Follower::State::kBehind ? 0
             : ending_.exited_at               ? 0.1
                                               : leader.pause_seconds());
    }
    return leader.end_launch(ending_.has_succeeded, ending_.may_restart);
  }

  void finish() {
    ending_ = {};
    leader_.reset();
    std::error_code ignored;
    remove_all(markers_, ignored);
    try {
      sync(Fetch::kNothing);
    } catch (const EvidenceError& error) {
      say(fmt::format(
          "warning: evidence is not uploaded yet ({}); this node keeps trying for a day, from {}",
          error.what(), detail::spool_root().native()));
    }
  }

  const RunSetup& setup_;
  const Evidence& evidence_ = setup_.evidence;
  const std::string& folder_ = evidence_.path();
  const std::filesystem::path markers_ = detail::marker_folder(folder_, setup_.run_id);
  Channel channel_;
  Ending ending_;
  std::set<std::string> seen_;   ///< The markers that have been read.
  std::set<std::string> nodes_;  ///< Those on which ranks have run under this `sdcwatch run`.
  std::optional<Leader> leader_;
};

}  // namespace

void run_agent(const RunSetup& setup, int socket) {
  setpgid(0, 0);  // Out of reach of Ctrl-C, which is meant for the job.
  std::signal(SIGTTOU, SIG_IGN);
  dup2(STDERR_FILENO, STDOUT_FILENO);  // The standard output is the job's.
  // The supervisor's signals stay blocked, since Slurm sends them to every process of the job.
  try {
    Agent(setup, socket).serve();
  } catch (const std::exception& error) {
    say(fmt::format("warning: the judge has stopped ({}); the job goes on", error.what()));
  }
  std::fflush(stdout);
  _exit(0);
}

}  // namespace sdcwatch::cli
