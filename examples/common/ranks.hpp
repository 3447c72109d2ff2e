#pragma once

// A launcher for one machine: each rank is a child process.

#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <exception>
#include <new>
#include <vector>

namespace example {

/// Allocates zeroed memory that ranks started after this call will share.
template <class T>
T* shared_array(std::size_t count) {
  void* memory =
      mmap(nullptr, count * sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw std::bad_alloc();
  return static_cast<T*>(memory);
}

/// Runs `body(rank)` in `count` child processes, and waits for them. Returns 0, or 1 if a rank
/// failed, in which case the others are killed.
template <class Body>
int run_ranks(int count, Body&& body) {
  std::fflush(nullptr);
  std::vector<pid_t> running;
  bool failed = false;
  for (int rank = 0; rank < count && !failed; ++rank) {
    const pid_t child = fork();
    failed = child < 0;
    if (child > 0) running.push_back(child);
    if (child != 0) continue;
    try {
      body(rank);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "rank %d: %s\n", rank, error.what());
      std::exit(1);
    }
    std::exit(0);
  }
  for (int status = 0; !running.empty(); failed = failed || status != 0) {
    for (const pid_t child : running) {
      if (failed) kill(child, SIGKILL);
    }
    std::erase(running, wait(&status));
  }
  return failed ? 1 : 0;
}

}  // namespace example
