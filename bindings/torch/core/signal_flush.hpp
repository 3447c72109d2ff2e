#pragma once

// When one rank dies, its launcher sends SIGTERM to the rest, and watchdogs abort. Left to the
// default, all logs would end alike, and nothing would tell who went first.

#include <unistd.h>

#include <csignal>
#include <ctime>
#include <sdcwatch/monitor/detail/shared_state.hpp>

namespace sdcwatch::pytorch {

class SignalFlush {
 public:
  /// It takes only signals that would end the process anyway, and they still do.
  static void install(const std::shared_ptr<detail::SharedState>& channel) {
    if (channel->identity.world_size == 1) return;
    static auto* kept =
        new std::shared_ptr<detail::SharedState>[2];  // A handler may be using the last.
    kept[1] = std::exchange(kept[0], channel);
    process = getpid();
    current = channel.get();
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
    constexpr int kMostPauses = 60;
    constexpr timespec kPause{0, 5'000'000};
    const int saved = errno;
    struct sigaction action{};
    // A later handler that passes the signal on has taken over the decision.
    if (sigaction(number, nullptr, &action) != 0 || action.sa_handler != handle) return;
    if (getpid() == process) {
      detail::SharedState& channel = *current;
      channel.ending =
          number == SIGTERM ? detail::ExitCause::kTerminated : detail::ExitCause::kAborted;
      for (int i = 0; i < kMostPauses && !channel.has_last_words; ++i) nanosleep(&kPause, nullptr);
    }
    sigaction(number, &former(number), nullptr);
    raise(number);
    errno = saved;
  }

  static inline std::atomic<detail::SharedState*> current = nullptr;
  static inline std::atomic<pid_t> process = 0;
};

}  // namespace sdcwatch::pytorch
