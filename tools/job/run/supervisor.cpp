// The supervisor's side of Note [Supervisor and agent]. It takes its signals by waiting for them.

#include "supervisor.hpp"

#include <fcntl.h>
#include <sys/resource.h>

#include <cstring>
#include <thread>

#include "common/terminal.hpp"

namespace sdcwatch::cli {

using namespace std::chrono_literals;

void exec_command(const std::vector<std::string>& command, int failure_pipe) {
  const std::vector<char*> words = pointers_to(command);
  execvp(words[0], words.data());
  const int error = errno;
  say(fmt::format("cannot run {}: {}", command[0], std::strerror(error)));
  std::ignore = write(failure_pipe, "!", 1);
  _exit(error == ENOENT ? 127 : 126);
}

int exit_like(int wait_status) {
  if (WIFEXITED(wait_status)) return WEXITSTATUS(wait_status);
  const int number = WTERMSIG(wait_status);
  const rlimit no_core{};  // Ours could overwrite the job's.
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(number, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  sigprocmask(SIG_UNBLOCK, &only, nullptr);
  raise(number);
  return 128 + number;
}

Supervisor::Supervisor(const RunSetup& setup) : setup_(setup) {
  sigemptyset(&handled_);
  for (const int number : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM,
                           SIGXCPU, SIGURG, SIGPIPE}) {
    sigaddset(&handled_, number);
  }
  sigprocmask(SIG_BLOCK, &handled_, &inherited_);
  on_child_ = std::signal(SIGCHLD, SIG_DFL);  // If it is ignored, a child's status is lost.
  int ends[2] = {-1, -1};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends) == 0) agent_ = fork_tied_to_parent();
  if (agent_ == 0) {
    close(ends[0]);
    run_agent(setup, ends[1]);
  }
  close(ends[1]);
  channel_ = std::make_unique<Channel>(ends[0]);
  if (agent_ < 0) say("warning: cannot start a judge; judge the evidence with sdcwatch analyze");
}

Supervisor::~Supervisor() {
  try {
    channel_->send({{"finish", true}});
    await_reply(setup_.evidence.is_in_store() ? 60min : 10s);
  } catch (const std::exception& error) {
    std::fprintf(stderr, "sdcwatch: warning: %s\n", error.what());
  }
}

/// Returns 0 if none has come, or only that of a child's end.
int Supervisor::next_signal(std::chrono::milliseconds wait) {
  const timespec time{0, std::chrono::nanoseconds(wait).count()};
  const int number = sigtimedwait(&handled_, nullptr, &time);
  if (number == SIGINT || number == SIGTERM || number == SIGHUP || number == SIGQUIT)
    interruption_ = number;
  return number <= 0 || number == SIGCHLD ? 0 : number;
}

/// Null if the agent has gone. A first SIGINT or SIGTERM asks it to hurry, and a second ends it.
Json Supervisor::await_reply(Clock::duration patience) {
  const Clock::time_point deadline = Clock::now() + patience;
  for (bool has_hurried = false; agent_ > 0 && !channel_->is_closed();) {
    if (Json reply = channel_->receive(0.05); reply.contains("status")) {
      nodes_ = reply["nodes"].get<std::set<std::string>>();
      return reply;
    }
    const int number = next_signal(0ms);
    const bool is_impatient = number == SIGINT || number == SIGTERM;
    if (Clock::now() >= deadline || (is_impatient && has_hurried)) {
      kill(std::exchange(agent_, -1), SIGKILL);
      say("the judge has not finished; judge the evidence with sdcwatch analyze");
    } else if (is_impatient) {
      has_hurried = true;
      channel_->send({{"hurry", true}});
    }
  }
  return {};
}

std::optional<JobStatus> Supervisor::prepare() {
  channel_->send({{"prepare", true}});
  const Json reply = await_reply(std::chrono::years(1));
  if (interruption_ == 0 && (reply.is_null() || reply.contains("error")))
    throw Error("cannot tell where the job is to resume: " +
                (reply.is_null() ? "the judge has died" : text_of(reply["error"])));
  return reply.is_null() ? std::nullopt : JobStatus::from(reply["status"]);
}

void Supervisor::give_up(JobStatus status, const std::string& reason) {
  status.state = JobState::kGivenUp;
  status.reason = reason;
  channel_->send({{"give_up", status.as_json(true)}});
  await_reply(60s);
}

/// Forwards signals until the job ends. `early_reply` gets what an agent that has failed says.
int Supervisor::await_job(pid_t job, SignalProbe& probe, Json& early_reply) {
  constexpr auto kKillAfter = 30s;
  Clock::time_point deadline = Clock::time_point::max();
  int wait_status = 0;
  for (int last_word = SIGTERM; waitpid(job, &wait_status, WNOHANG) == 0;) {
    if (const int number = next_signal(100ms); number != 0) {
      std::this_thread::sleep_for(50ms);
      if (!probe.has_received(number)) kill(job, number);
    }
    if (const Json message = channel_->receive(0); message.contains("stop")) {
      deadline = Clock::now() +
                 std::chrono::milliseconds(std::lround(1000 * message["stop"].get<double>()));
    } else if (message.contains("error")) {
      early_reply = message;
      say(fmt::format("warning: the judge has stopped ({}); the job goes on",
                      text_of(message["error"])));
    }
    if (Clock::now() >= deadline) {
      kill(job, std::exchange(last_word, SIGKILL));
      deadline = Clock::now() + kKillAfter;
    }
  }
  return wait_status;
}

Supervisor::Outcome Supervisor::run(const Launch& launch, const std::optional<JobStatus>& before) {
  SignalProbe probe;
  int failure_pipe[2] = {-1, -1};
  std::ignore = pipe2(failure_pipe, O_CLOEXEC | O_NONBLOCK);
  const pid_t job = fork_tied_to_parent();
  if (job <= 0) {
    for (const auto& [name, value] : launch.variables) setenv(name.c_str(), value.c_str(), 1);
    std::signal(SIGCHLD, on_child_);
    sigprocmask(SIG_SETMASK, &inherited_, nullptr);
    exec_command(launch.command, failure_pipe[1]);
  }
  close(failure_pipe[1]);
  char byte = 0;
  pollfd exec_done{failure_pipe[0], POLLIN, 0};
  const bool has_started = poll(&exec_done, 1, -1) != 1 || read(failure_pipe[0], &byte, 1) != 1;
  close(failure_pipe[0]);
  if (has_started) channel_->send({{"launch", before ? before->as_json(true) : Json()}});

  Json reply;
  Outcome outcome{await_job(job, probe, reply)};
  if (!has_started || !reply.is_null()) return outcome;
  channel_->send({{"exited", true},
                  {"has_succeeded", outcome.wait_status == 0},
                  {"may_restart", interruption_ == 0}});
  // A restart depends on the verdict, and a store may be out for a while.
  reply = await_reply(setup_.restarts != 0 || setup_.evidence.is_in_store() ? 35min : 70s);
  if (reply.contains("error"))
    say(fmt::format("warning: the judge has stopped ({})", text_of(reply["error"])));
  if (!reply.is_null()) outcome.status = JobStatus::from(reply["status"]);
  return outcome;
}

}  // namespace sdcwatch::cli
