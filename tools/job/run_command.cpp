// `sdcwatch run`: starts a job with watching turned on, and acts as its proxy. Signals are
// forwarded to the job, and the job's exit status becomes this process's. The judge runs in a
// separate process, so that no crash or stall of the judge reaches the job.

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <chrono>
#include <cstring>
#include <sdcwatch/monitor/detail/control/run_marker.hpp>
#include <thread>

#include "commands.hpp"
#include "common/text.hpp"

namespace sdcwatch::cli {
namespace {

using Clock = std::chrono::steady_clock;
using namespace std::chrono_literals;

void print_message(const std::string& text) {
  std::fprintf(stderr, "sdcwatch: %s\n", for_terminal(text).c_str());
}

/// Replaces this process with the command. If that fails, it writes a byte to `failure_pipe`, and
/// exits with 126 or 127 as a shell would.
[[noreturn]] void exec_command(const std::vector<std::string>& command, int failure_pipe = -1) {
  std::vector<char*> words;
  words.reserve(command.size() + 1);
  for (const std::string& word : command) words.push_back(const_cast<char*>(word.c_str()));
  words.push_back(nullptr);
  execvp(words[0], words.data());
  const int error = errno;
  print_message(fmt::format("cannot run {}: {}", command[0], std::strerror(error)));
  std::ignore = write(failure_pipe, "!", 1);
  _exit(error == ENOENT ? 127 : 126);
}

/// Forks a child that is killed when this process dies, since SIGKILL cannot be forwarded.
pid_t fork_tied_to_parent() {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child == 0 && (prctl(PR_SET_PDEATHSIG, SIGKILL) != 0 || getppid() != parent)) _exit(1);
  return child;
}

/// The job's id, from the marker file. Empty until rank 0 has written all of it.
std::optional<std::string> announced_job(const detail::RunMarkers& markers) {
  std::ifstream file(markers.job);
  std::string id;
  return std::getline(file, id, '\0') && !file.eof() ? std::optional(id) : std::nullopt;
}

/// The judge's process. Only it reads the evidence folder, whose disk may stall.
[[noreturn]] void run_judge(const std::filesystem::path& out, const detail::RunMarkers& markers,
                            bool as_json) {
  setpgid(0, 0);  // Out of reach of Ctrl-C, which is meant for the job.
  std::signal(SIGTTOU, SIG_IGN);
  dup2(STDERR_FILENO, STDOUT_FILENO);  // The standard output is the job's.
  try {
    std::optional<std::string> job;
    for (bool last = false; !job && !last;) {
      sigset_t pending;
      sigpending(&pending);
      last = sigismember(&pending, kJobExitedSignal) == 1;
      job = announced_job(markers);
      if (!job && !last) std::this_thread::sleep_for(200ms);
    }
    std::error_code ignored;
    if (job) {
      AnalyzeArguments arguments{
          .folder = out.string(), .job = *job, .threads = 1, .json = as_json};
      arguments.follow = arguments.supervised = true;
      analyze_command(arguments);
    } else if (!exists(markers.rank, ignored)) {
      print_message(fmt::format(
          "no evidence reached {}: the command made no torch optimizer, cannot write there, or "
          "uses a Python in which sdcwatch is not installed",
          out.string()));
    }
    remove(markers.job, ignored);
    remove(markers.rank, ignored);
  } catch (const std::exception& error) {
    print_message(
        fmt::format("warning: the judge has stopped ({}); the job goes on", error.what()));
  }
  std::fflush(stdout);
  _exit(0);
}

/// Tells whether a signal went to the job too, so that it is not forwarded a second time. A
/// terminal, `timeout` and Slurm signal the whole group. The probe is an idle process in that
/// group, under another name. It blocks the signals, so /proc shows them as pending.
class SignalProbe {
 public:
  SignalProbe() { start(); }
  SignalProbe(const SignalProbe&) = delete;
  SignalProbe& operator=(const SignalProbe&) = delete;
  ~SignalProbe() { stop(); }

  /// Call it some time after the signal, since a sender may signal one process after another.
  bool has_received(int number) {
    std::ifstream status(fmt::format("/proc/{}/status", pid_));
    for (std::string field; status >> field && field != "ShdPnd:";) {
    }
    std::uint64_t pending = 0;
    if (status >> std::hex >> pending && pending != 0) {
      seen_ |= pending;
      stop();  // Only a new process has no pending signals.
      start();
    }
    const std::uint64_t bit = std::uint64_t{1} << (number - 1);
    return (std::exchange(seen_, seen_ & ~bit) & bit) != 0;
  }

 private:
  void start() {
    pid_ = fork_tied_to_parent();
    if (pid_ != 0) return;
    execlp("sleep", "sleep", "infinity", nullptr);
    for (;;) pause();
  }

  void stop() const {
    if (pid_ > 0 && kill(pid_, SIGKILL) == 0) waitpid(pid_, nullptr, 0);
  }

  pid_t pid_ = 0;
  std::uint64_t seen_ = 0;
};

/// Starts the job and the judge, and forwards signals until the job ends.
class Supervisor {
 public:
  Supervisor() {
    sigemptyset(&handled_);
    for (const int number : {SIGCHLD, SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM,
                             SIGXCPU, SIGURG, SIGPIPE}) {
      sigaddset(&handled_, number);
    }
    sigprocmask(SIG_BLOCK, &handled_, &inherited_);
    on_child_ = std::signal(SIGCHLD, SIG_DFL);  // If it is ignored, a child's status is lost.
  }

  /// Returns the job's status as `waitpid` gives it.
  int run(const RunArguments& arguments, const std::filesystem::path& out,
          const detail::RunMarkers& markers) {
    SignalProbe probe;
    int failure_pipe[2] = {-1, -1};
    std::ignore = pipe2(failure_pipe, O_CLOEXEC | O_NONBLOCK);
    const pid_t job = fork_tied_to_parent();
    if (job <= 0) {
      if (job < 0)
        print_message("warning: cannot start a judge; judge the evidence with sdcwatch analyze");
      std::signal(SIGCHLD, on_child_);
      sigprocmask(SIG_SETMASK, &inherited_, nullptr);
      exec_command(arguments.command, failure_pipe[1]);
    }
    const pid_t judge = fork_tied_to_parent();
    if (judge == 0) run_judge(out, markers, arguments.json);

    int status = 0;
    while (waitpid(job, &status, WNOHANG) == 0) {
      const int number = sigwaitinfo(&handled_, nullptr);
      if (number <= 0 || number == SIGCHLD) continue;
      std::this_thread::sleep_for(50ms);
      if (!probe.has_received(number)) kill(job, number);
    }
    char byte = 0;
    const bool has_started = read(failure_pipe[0], &byte, 1) != 1;
    if (judge > 0 && has_started) await_verdict(judge, status == 0 ? 10s : 1s);
    return status;
  }

 private:
  /// Lets the judge print its verdict. Ranks on other nodes get `grace` to close their logs. A
  /// judge that is stuck or far behind is killed after a minute, or on SIGINT or SIGTERM.
  void await_verdict(pid_t judge, std::chrono::seconds grace) {
    kill(judge, kJobExitedSignal);
    if (ends_within(judge, grace)) return;
    kill(judge, SIGTERM);
    if (ends_within(judge, 60s)) return;
    kill(judge, SIGKILL);
    print_message("the judge has not finished; judge the evidence with sdcwatch analyze");
  }

  /// False if the time runs out, or SIGINT or SIGTERM arrives, before the child ends.
  bool ends_within(pid_t child, std::chrono::seconds time) {
    const Clock::time_point deadline = Clock::now() + time;
    while (waitpid(child, nullptr, WNOHANG) == 0) {
      const timespec poll_interval{0, 100'000'000};
      const int number = sigtimedwait(&handled_, nullptr, &poll_interval);
      if (number == SIGINT || number == SIGTERM || Clock::now() >= deadline) return false;
    }
    return true;
  }

  sigset_t handled_{};
  sigset_t inherited_{};
  void (*on_child_)(int) = SIG_DFL;
};

/// Returns the job's exit status, or raises the signal that ended it. This process dumps no core,
/// which could overwrite the job's.
int exit_like(int status) {
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  const int number = WTERMSIG(status);
  const rlimit no_core{};
  setrlimit(RLIMIT_CORE, &no_core);
  std::signal(number, SIG_DFL);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, number);
  sigprocmask(SIG_UNBLOCK, &only, nullptr);
  raise(number);
  return 128 + number;
}

}  // namespace

int run_command(const RunArguments& arguments) {
  if (detail::is_disabled()) exec_command(arguments.command);
  const std::filesystem::path out = std::filesystem::absolute(detail::first_of(
      {arguments.out, detail::environment("SDCWATCH_OUT"), Config{}.out.string()}));
  std::random_device random;
  const std::string run_id = fmt::format("{:08x}{:08x}", random(), random());
  setenv("SDCWATCH_AUTO", "1", 1);
  setenv("SDCWATCH_OUT", out.c_str(), 1);
  setenv(detail::kRunVariable, run_id.c_str(), 1);
  return exit_like(Supervisor().run(arguments, out, detail::RunMarkers(out, run_id)));
}

}  // namespace sdcwatch::cli
