#pragma once

#include <atomic>
#include <condition_variable>
#include <ctime>
#include <functional>
#include <mutex>
#include <optional>
#include <sdcwatch/evidence/entry.hpp>
#include <vector>

namespace sdcwatch::detail {

using LineageEntry = std::variant<CheckpointEntry, WeightsEntry>;

/// How the job's threads give the drain work, stop it, and see how far it is. Thread-safe.
class DrainHandle {
 public:
  explicit DrainHandle(std::uint64_t first_step) noexcept : first_unread_step_(first_step) {}

  /// Has the log written soon. It does not wait.
  void request_flush() noexcept { is_flush_requested_ = true; }

  /// Has file I/O done away from the job's threads, and before the monitor closes.
  void post(std::function<void()> io_task) {
    const std::lock_guard lock(mutex_);
    work_.io_tasks.push_back(std::move(io_task));
  }

  /// Has an entry logged and flushed at once. False if too many are waiting for the disk.
  [[nodiscard]] bool post(LineageEntry entry) {
    const std::lock_guard lock(mutex_);
    if (work_.lineage.size() == kMaxWaitingEntries) return false;
    work_.lineage.push_back(std::move(entry));
    ++posted_;
    changed_.notify_all();
    return true;
  }

  /// Waits, for up to a second, until the file system has the posted entries and all records before
  /// them, so that they outlast a SIGKILL. A drain that has let one wait run out gets no other
  /// until it moves on.
  void await_posted() {
    std::unique_lock lock(mutex_);
    if (gave_up_at_ == written_) return;
    const auto is_written = [&, wanted = posted_] { return written_ >= wanted || has_finished_; };
    if (!changed_.wait_for(lock, std::chrono::seconds(1), is_written)) gave_up_at_ = written_;
  }

  /// Has the log say that a signal is ending the process, and waits up to 0.3 s for that. It is
  /// safe in a signal handler.
  void flush_before_exit(ExitCause cause) noexcept {
    constexpr timespec kPause{0, 5'000'000};
    exit_cause_ = cause;
    for (int pause = 0; pause < 60 && !is_exit_logged_; ++pause) nanosleep(&kPause, nullptr);
  }

  /// Has the log's end say that an exception has ended the job.
  void note_crash() noexcept { has_crashed_ = true; }

  /// Asks the drain to close the log, and waits for it. False if the time ran out.
  [[nodiscard]] bool stop(std::chrono::milliseconds timeout) {
    std::unique_lock lock(mutex_);
    is_stopping_ = true;
    changed_.notify_all();
    return changed_.wait_for(lock, timeout, [this] { return has_finished_; });
  }

  /// Stalls the drain, as a hung disk would, while the result lives.
  [[nodiscard]] std::unique_lock<std::mutex> stall() { return std::unique_lock(mutex_); }

  /// How often the drain has begun to read the rings. It stands still while the drain is stalled.
  [[nodiscard]] std::uint64_t rounds() const noexcept { return rounds_; }
  /// The first step whose end the drain has not read.
  [[nodiscard]] std::uint64_t first_unread_step() const noexcept { return first_unread_step_; }

 private:
  friend class Drain;

  static constexpr std::size_t kMaxWaitingEntries = 4096;

  struct Work {
    std::vector<std::function<void()>> io_tasks;
    std::vector<LineageEntry> lineage;
  };

  Work take_work() {
    const std::lock_guard lock(mutex_);
    return std::exchange(work_, {});
  }

  void note_written(std::size_t entries) {
    const std::lock_guard lock(mutex_);
    written_ += entries;
    changed_.notify_all();
  }

  /// Sleeps, unless an entry is waiting. True if the drain is to stop.
  bool is_stopped_within(std::chrono::milliseconds time) {
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, time, [this] { return is_stopping_ || !work_.lineage.empty(); });
    return is_stopping_;
  }

  void finish() noexcept {
    const std::lock_guard lock(mutex_);
    has_finished_ = is_exit_logged_ = true;
    changed_.notify_all();
  }

  std::atomic<std::uint64_t> first_unread_step_;
  std::atomic<std::uint64_t> rounds_ = 0;
  std::atomic<bool> is_flush_requested_ = false;
  std::atomic<ExitCause> exit_cause_ = ExitCause::kNone;
  std::atomic<bool> is_exit_logged_ = false;
  std::atomic<bool> has_crashed_ = false;

  std::mutex mutex_;
  std::condition_variable changed_;
  Work work_;
  std::uint64_t posted_ = 0;  ///< Lineage entries.
  std::uint64_t written_ = 0;
  std::optional<std::uint64_t> gave_up_at_;
  bool is_stopping_ = false;
  bool has_finished_ = false;
};

}  // namespace sdcwatch::detail
