#pragma once

// Measures the host time that sdcwatch's hooks take, for the budget. Hooks may nest.

#include <atomic>
#include <sdcwatch/detail/clock.hpp>

namespace sdcwatch::detail {

/// Adds the calling thread's time within a scope to an account, in nanoseconds. An inner stopwatch
/// pauses the outer one, so no time counts twice. A null account charges nobody, and marks the
/// job's own work inside a hook.
class Stopwatch {
 public:
  using Account = std::atomic<std::uint64_t>;

  /// Limits what the running stopwatch charges for a scope to `most_ns`. It is for calls that may
  /// block on the job's own work.
  class AtMost {
   public:
    explicit AtMost(std::uint64_t most_ns) noexcept
        : until_ns_(running().account != nullptr ? steady_ns() + most_ns : 0) {}
    AtMost(const AtMost&) = delete;
    AtMost& operator=(const AtMost&) = delete;
    ~AtMost() {
      if (until_ns_ == 0) return;
      if (const std::uint64_t now = steady_ns(); now > until_ns_)
        running().since_ns += now - until_ns_;
    }

   private:
    std::uint64_t until_ns_;
  };

  explicit Stopwatch(Account* account) noexcept : outer_(switch_to(account)) {}
  Stopwatch(const Stopwatch&) = delete;
  Stopwatch& operator=(const Stopwatch&) = delete;
  ~Stopwatch() { switch_to(outer_); }

  /// Starts charging `account`, and returns the previous one. It is for callers that have no C++
  /// scope, and they must switch back themselves.
  static Account* switch_to(Account* account) noexcept {
    Running& state = running();
    Account* const before = state.account;
    if (before == account) return before;
    const std::uint64_t now = steady_ns();
    if (before != nullptr) before->fetch_add(now - state.since_ns, std::memory_order_relaxed);
    state = {account, now};
    return before;
  }

 private:
  struct Running {
    Account* account;
    std::uint64_t since_ns;
  };

  static Running& running() noexcept {
    static thread_local Running state{};
    return state;
  }

  Account* outer_;
};

}  // namespace sdcwatch::detail
