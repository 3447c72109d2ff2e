#pragma once

// The host's clocks.

#include <fcntl.h>
#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <cstdlib>

namespace sdcwatch::detail {

inline std::uint64_t unix_ms() noexcept {
  using namespace std::chrono;
  const auto now = duration_cast<milliseconds>(system_clock::now().time_since_epoch());
  return static_cast<std::uint64_t>(now.count());
}

inline std::uint64_t steady_ns() noexcept {
  using namespace std::chrono;
  return static_cast<std::uint64_t>(steady_clock::now().time_since_epoch() / nanoseconds(1));
}

/// The total time for which the calling thread has been runnable, but waiting for a core. Returns 0
/// if the kernel does not report it.
inline std::uint64_t starved_ns() noexcept {
  char text[96] = {};
  const int file = ::open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
  if (file < 0) return 0;
  char* second = text;
  if (::read(file, text, sizeof(text) - 1) > 0) std::strtoull(text, &second, 10);
  ::close(file);
  return std::strtoull(second, nullptr, 10);
}

}  // namespace sdcwatch::detail
