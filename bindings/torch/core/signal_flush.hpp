#pragma once

#include <unistd.h>

#include <csignal>
#include <sdcwatch/monitor/detail/record/recorder.hpp>

namespace sdcwatch::pytorch {

/// Has the log say that SIGTERM or SIGABRT ended the process. When one rank dies, its launcher
/// sends SIGTERM to the rest, and watchdogs abort. Otherwise all logs would just stop, and nothing
/// would tell which rank went first.
class SignalFlush {
 public:
  /// Handles only signals that would end the process anyway, and they still do.
  static void install(const detail::Recorder& recorder) {
    if (recorder.shared().identity.world_size == 1) return;
    // A handler may still be using the last one.
    static auto* kept = new std::shared_ptr<detail::DrainHandle>[2];
    kept[1] = std::exchange(kept[0], recorder.drain());
    process = getpid();
    current = kept[0].get();
    for (const int number : {SIGTERM, SIGABRT}) {
      struct sigaction action{};
      if (sigaction(number, nullptr, &action) != 0 || action.sa_handler == handle) continue;
      // A handler of SIGABRT only reports, as Python's faulthandler does, and gets its turn next.
      if (action.sa_handler == SIG_IGN || (number == SIGTERM && action.sa_handler != SIG_DFL))
        continue;
      former(number) = std::exchange(action, {});
      action.sa_handler = handle;
      action.sa_flags = SA_RESTART;
      sigaction(number, &action, nullptr);
    }
  }

 private:
  static struct sigaction& former(int number) noexcept {
    static struct sigaction actions[2];
    return actions[number == SIGTERM ? 0 : 1];
  }

  static void handle(int number) {
    const int saved = errno;
    struct sigaction action{};
    // A later handler that passes the signal on has taken over the decision.
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != handle) return;
    if (getpid() == process) {
      current.load()->flush_before_exit(number == SIGTERM ? detail::ExitCause::kTerminated
                                                          : detail::ExitCause::kAborted);
    }
    sigaction(number, &former(number), nullptr);
    raise(number);
    errno = saved;
  }

  static inline std::atomic<detail::DrainHandle*> current = nullptr;
  static inline std::atomic<pid_t> process = 0;
};

}  // namespace sdcwatch::pytorch
