#pragma once

// A small thread pool for parallel loops.

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <cstddef>
#include <exception>
#include <functional>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace sdcwatch::detail {

/// A pool of threads that run a loop's iterations together with the calling thread. Only one thread
/// may call `for_each` at a time.
class Workers {
 public:
  /// `threads` includes the caller, and 0 means one per core.
  explicit Workers(unsigned threads) {
    if (threads == 0) threads = std::thread::hardware_concurrency();
    threads_.reserve(threads);
    try {
      while (threads_.size() + 1 < threads) threads_.emplace_back([this] { serve(); });
    } catch (const std::system_error&) {
      return;  // Fewer threads give the same results.
    }
  }
  Workers(const Workers&) = delete;
  Workers& operator=(const Workers&) = delete;
  ~Workers() {
    {
      const std::lock_guard lock(mutex_);
      stopping_ = true;
    }
    started_.notify_all();
    for (std::thread& thread : threads_) thread.join();
  }

  /// Calls `body(i)` for each `i` below `count`, and waits for all calls. If any throws, one of the
  /// exceptions is rethrown. Waking the threads takes microseconds, so for little work pass `share
  /// = false`, which runs the loop on the caller alone.
  void for_each(std::size_t count, const std::function<void(std::size_t)>& body,
                bool share = true) {
    if (!share || threads_.empty()) {
      for (std::size_t i = 0; i < count; ++i) body(i);
      return;
    }
    std::unique_lock lock(mutex_);
    body_ = &body;
    count_ = count;
    next_ = 0;
    busy_ = threads_.size() + 1;
    ++round_;
    started_.notify_all();
    work(lock);
    finished_.wait(lock, [this] { return busy_ == 0; });
    if (error_) std::rethrow_exception(std::exchange(error_, nullptr));
  }

 private:
  void serve() {
    std::unique_lock lock(mutex_);
    for (std::size_t done = 0;; ++done) {
      started_.wait(lock, [&] { return stopping_ || round_ != done; });
      if (stopping_) return;
      work(lock);
    }
  }

  /// Runs iterations until none is left. `lock` is held on entry and on return, but not in between.
  void work(std::unique_lock<std::mutex>& lock) {
    lock.unlock();
    std::exception_ptr error;
    try {
      for (std::size_t i = next_++; i < count_; i = next_++) (*body_)(i);
    } catch (...) {
      error = std::current_exception();
    }
    lock.lock();
    if (error) error_ = error;
    if (--busy_ == 0) finished_.notify_one();
  }

  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable finished_;
  const std::function<void(std::size_t)>* body_ = nullptr;
  std::size_t count_ = 0;
  std::atomic<std::size_t> next_ = 0;
  std::size_t busy_ = 0;
  std::size_t round_ = 0;
  bool stopping_ = false;
  std::exception_ptr error_;
  std::vector<std::thread> threads_;
};

}  // namespace sdcwatch::detail
