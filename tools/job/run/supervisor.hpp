#pragma once

// Stands in for the job: its signals are forwarded, and its exit status is kept. See Note
// [Supervisor and agent].

#include <chrono>
#include <csignal>

#include "agent.hpp"
#include "job/status/job_status.hpp"
#include "signal_probe.hpp"

namespace sdcwatch::cli {

/// Replaces this process with the command. If that fails, it writes a byte to `failure_pipe`, and
/// exits with 126 or 127 as a shell would.
[[noreturn]] void exec_command(const std::vector<std::string>& command, int failure_pipe = -1);

/// Returns the exit status in a status of `waitpid`, or raises the signal that ended that process.
int exit_like(int wait_status);

/// A command, and the variables to set for it.
struct Launch {
  std::vector<std::string> command;
  std::map<std::string, std::string> variables{};
};

/// Starts the agent, and then the job as often as it is asked to.
class Supervisor {
 public:
  struct Outcome {
    int wait_status = 0;
    std::optional<JobStatus> status{};  ///< Empty if no judge has had a say.
  };

  explicit Supervisor(const RunSetup& setup);
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;
  /// Lets the agent finish its uploads.
  ~Supervisor();

  /// The status that earlier launches of the job have left. Throws if it cannot be told.
  std::optional<JobStatus> prepare();
  /// Runs the job to its end, and waits for the verdict.
  Outcome run(const Launch& launch, const std::optional<JobStatus>& before);
  /// Tells the job's other nodes that it cannot go on.
  void give_up(JobStatus status, const std::string& reason);

  /// The signal that has asked this process to end, or 0.
  [[nodiscard]] int interruption() const noexcept { return interruption_; }
  /// The nodes on which ranks have run under this process.
  [[nodiscard]] const std::set<std::string>& nodes() const noexcept { return nodes_; }

 private:
  using Clock = std::chrono::steady_clock;

  int next_signal(std::chrono::milliseconds wait);
  Json await_reply(Clock::duration patience);
  int await_job(pid_t job, SignalProbe& probe, Json& early_reply);

  const RunSetup& setup_;
  sigset_t handled_{};
  sigset_t inherited_{};
  void (*on_child_)(int) = SIG_DFL;
  pid_t agent_ = -1;
  std::unique_ptr<Channel> channel_;
  std::set<std::string> nodes_;
  int interruption_ = 0;
};

}  // namespace sdcwatch::cli
