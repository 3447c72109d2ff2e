#pragma once

#include <pthread.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <new>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/evidence/entry.hpp>

namespace sdcwatch::detail {

inline void warn(std::string_view message) noexcept {
  std::fprintf(stderr, "sdcwatch: warning: %.*s\n", static_cast<int>(message.size()),
               message.data());
}

/// A counter that changes in the child of a fork. Reading it costs no system call, as `getpid`
/// would.
inline const std::atomic<std::uint32_t>& fork_generation() noexcept {
  static std::atomic<std::uint32_t> generation = 0;
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ++generation; });
  return generation;
}

/// Counts what the hooks could not record, and warns once for each cause. The counts are in memory
/// that forked children share, so the parent's log reports theirs too.
class DropCounters {
 public:
  static constexpr int kCauses = static_cast<int>(DropCause::kWriteFailed) + 1;

  explicit DropCounters(std::uint32_t rank) : rank_(rank) {
    void* page =
        mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (page == MAP_FAILED) throw std::bad_alloc();
    shared_ = new (page) Shared{};
  }
  DropCounters(const DropCounters&) = delete;
  DropCounters& operator=(const DropCounters&) = delete;
  ~DropCounters() { munmap(shared_, sizeof(Shared)); }

  void add(DropCause cause, std::string_view why, std::uint64_t count = 1) noexcept {
    shared_->counts[static_cast<int>(cause)] += count;
    warn_once(cause, why);
  }

  void warn_once(DropCause cause, std::string_view why) noexcept {
    if (shared_->warned[static_cast<int>(cause)].exchange(true)) return;
    char line[1024];
    const int size = std::snprintf(
        line, sizeof(line), "rank %u: %.*s; training goes on, and the verdict will show a gap",
        rank_, static_cast<int>(why.size()), why.data());
    warn({line, std::min(static_cast<std::size_t>(size), sizeof(line) - 1)});
  }

  [[nodiscard]] std::uint64_t count(DropCause cause) const noexcept {
    return shared_->counts[static_cast<int>(cause)];
  }

 private:
  struct Shared {
    std::atomic<std::uint64_t> counts[kCauses];
    std::atomic<bool> warned[kCauses];
  };

  Shared* shared_;
  std::uint32_t rank_;
};

}  // namespace sdcwatch::detail
