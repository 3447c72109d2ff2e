#pragma once

#include <sdcwatch/monitor/detail/drain/observer.hpp>

namespace sdcwatch::detail {

/// Logs a `Heartbeat`, which says what collectives the rank is in, when a step is overdue, when a
/// collective fails, and when the process ends. While steps end as usual it logs nothing.
class Watchdog final : public Observer {
 public:
  using Observer::Observer;

  /// On a GPU, only its records tell how far a collective is. On a CPU the hooks know.
  void observe(const Record& record) override {
    const Kind kind = record.label.kind;
    if (!shared_.device) return;
    if (kind == Kind::kInput || kind == Kind::kReach)
      flights().move(record.label, CollectiveStage::kInside);
    if (kind == Kind::kOutput || kind == Kind::kLeave)
      flights().move(record.label, CollectiveStage::kLeft);
  }

  void end_step(const Record& /*mark*/) override {
    constexpr double kPatienceInSteps = 3;
    constexpr int kStepsAfterAbort = 3;  // The steps that were queued end even after an abort.
    const std::uint64_t took_ms = ms_since(std::exchange(stepped_at_, Clock::now()));
    // One long step, as the first or a checkpoint's, must not hide a hang in the next.
    const auto usual = static_cast<double>(std::min(took_ms, std::exchange(last_ms_, took_ms)));
    due_ms_ = patience_ms_ =
        std::max(kLeastPatienceMs, static_cast<std::uint64_t>(kPatienceInSteps * usual));
    if (!failed_step_) return;
    due_ms_ = 0;  // The end of a step outdates the last heartbeat, so another follows at once.
    if (++steps_since_failure_ <= kStepsAfterAbort) return;
    flights().recover();
    failed_step_.reset();
    due_ms_ = patience_ms_;
  }

  void end_round(ExitCause exit) override {
    if (shared_.identity.world_size == 1) return;
    const FlightRecorder::Status status = flights().status();
    if (std::exchange(changes_, status.changes) != status.changes) moved_at_ = Clock::now();
    const std::uint64_t step = shared_.drain.first_unread_step();
    const std::uint64_t idle_ms = ms_since(stepped_at_);
    if (status.has_failed && !failed_step_) {
      failed_step_ = step;
      steps_since_failure_ = 0;
    } else if (exit == logged_exit_ && idle_ms < due_ms_) {
      return;
    }
    logged_exit_ = exit;
    due_ms_ = std::max(patience_ms_, Heartbeat::next_after(idle_ms));
    Heartbeat heartbeat{failed_step_.value_or(step), idle_ms, patience_ms_,
                        ms_since(moved_at_),         exit,    status.has_failed};
    flights().describe(heartbeat);
    log_.define_new_groups();
    log_.writer().add(heartbeat);
    log_.writer().flush();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::uint64_t kLeastPatienceMs = 2000;

  static std::uint64_t ms_since(Clock::time_point then) noexcept {
    return static_cast<std::uint64_t>((Clock::now() - then) / std::chrono::milliseconds(1));
  }

  FlightRecorder& flights() noexcept { return shared_.flight_recorder; }

  Clock::time_point stepped_at_ = Clock::now();
  Clock::time_point moved_at_ = stepped_at_;  ///< When a collective was last entered or left.
  std::uint64_t last_ms_ = 0;
  std::uint64_t patience_ms_ = kLeastPatienceMs;
  std::uint64_t due_ms_ = kLeastPatienceMs;  ///< The idle time at which the next heartbeat is due.
  std::uint64_t changes_ = 0;
  ExitCause logged_exit_ = ExitCause::kNone;
  std::optional<std::uint64_t> failed_step_;
  int steps_since_failure_ = 0;
};

}  // namespace sdcwatch::detail
