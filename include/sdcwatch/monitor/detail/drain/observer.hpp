#pragma once

#include <sdcwatch/evidence/writer.hpp>
#include <sdcwatch/monitor/detail/shared_state.hpp>

namespace sdcwatch::detail {

/// The rank's log as the drain thread sees it: the writer, the groups that it has defined, and when
/// its batch must go to the disk.
class DrainLog {
 public:
  explicit DrainLog(SharedState& shared)
      : shared_(shared),
        writer_(
            shared.config.out, shared.identity, shared.config.max_log_bytes,
            [&shared](std::uint32_t index) { return shared.names.name(index); },
            [&shared](const char* why) { shared.drops.warn_once(DropCause::kWriteFailed, why); }) {}

  [[nodiscard]] LogWriter& writer() noexcept { return writer_; }

  /// Logs the groups that the job has declared since the last call.
  void define_new_groups() {
    for (const GroupEntry& group : shared_.names.groups_from(groups_.size())) {
      writer_.add(group);
      groups_.push_back(group);
    }
  }

  [[nodiscard]] const GroupEntry& group(std::uint16_t index) {
    if (index >= groups_.size()) define_new_groups();
    return groups_.at(index);
  }

  /// Shortens the wait for the next flush, after a NaN or a mismatch.
  void flush_soon() noexcept { is_urgent_ = true; }
  /// Ends this round with a flush that waits for the disk, after a proof or a request.
  void flush_durably() noexcept { is_durable_ = true; }

  void end_step() {
    const auto now = std::chrono::steady_clock::now();
    const auto took = now - std::exchange(stepped_at_, now);
    pause_at_ =
        now + std::max<Duration>(kLeastPause, 2 * std::min(took, std::exchange(last_step_, took)));
    if (!writer_.is_quarter_full() || shared_.identity.rank != 0 || shared_.control.has_judge())
      return;
    if (shared_.needs_judge.exchange(true) || shared_.starts_own_judge) return;
    warn(
        "the log is a quarter of max_log_bytes; a step that the cap removes before it is judged "
        "cannot be cleared, so keep sdcwatch analyze --follow running");
  }

  /// Call it at the end of each round.
  void flush_if_due() {
    // A job that is all NaN, or all mismatches, must not turn every round into a write.
    const auto interval = shared_.config.flush_interval / (is_urgent_ ? 16 : 1);
    const auto now = std::chrono::steady_clock::now();
    // A job that pauses may be waiting for one rank's save, and may be killed after it.
    const bool has_paused = now >= pause_at_ && flushed_at_ < stepped_at_;
    if (!is_durable_ && !has_paused && now - flushed_at_ < interval) return;
    writer_.flush(is_durable_);
    flushed_at_ = now;
    is_urgent_ = is_durable_ = false;
  }

 private:
  using Duration = std::chrono::steady_clock::duration;
  static constexpr std::chrono::milliseconds kLeastPause{250};

  SharedState& shared_;
  LogWriter writer_;
  std::vector<GroupEntry> groups_;
  std::chrono::steady_clock::time_point flushed_at_ = std::chrono::steady_clock::now();
  std::chrono::steady_clock::time_point stepped_at_ = flushed_at_;
  std::chrono::steady_clock::time_point pause_at_ = flushed_at_;
  Duration last_step_ = Duration::max();
  bool is_urgent_ = false;
  bool is_durable_ = false;
};

/// Follows the records that the drain reads, and may add entries to the log. All calls are made on
/// the drain thread. `Drain::make_observers` lists the observers, in the order of their calls.
class Observer {
 public:
  Observer(SharedState& shared, DrainLog& log) noexcept : shared_(shared), log_(log) {}
  virtual ~Observer() = default;

  /// Gets every record but the marks of steps. Its loss scale has been divided out, and `time_ns`
  /// is 0 unless it is by the clock that ends the steps.
  virtual void observe(const Record& /*record*/) {}
  /// Gets the mark that ends a step, after that step's records.
  virtual void end_step(const Record& /*mark*/) {}
  /// Called after each reading of the rings, even if they were empty. `exit` is why the process or
  /// the log is about to end, if it is. The last call has `ExitCause::kClosed`.
  virtual void end_round(ExitCause /*exit*/) {}

 protected:
  SharedState& shared_;
  DrainLog& log_;
};

}  // namespace sdcwatch::detail
