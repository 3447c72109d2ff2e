#pragma once

#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <sdcwatch/detail/fmt.hpp>
#include <utility>

#include "common/process.hpp"

namespace sdcwatch::cli {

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

}  // namespace sdcwatch::cli
