#pragma once

// Tells the drain when to log where the rank stands. While steps end as usual, it never does.

#include <chrono>
#include <sdcwatch/monitor/detail/observe/flight_recorder.hpp>

namespace sdcwatch::detail {

class Watchdog {
 public:
  explicit Watchdog(FlightRecorder& calls) noexcept : calls_(calls) {}

  void end_step() noexcept {
    constexpr double kUsualSteps = 3;
    constexpr int kStepsAfterAbort = 3;  // Those that were queued end too.
    const std::uint64_t took = since(std::exchange(stepped_at_, Clock::now()));
    // One long step, as the first or a checkpoint's, must not hide a hang in the next.
    const auto usual = static_cast<double>(std::min(took, std::exchange(last_took_, took)));
    due_ms_ = patience_ms_ =
        std::max(kLeastPatienceMs, static_cast<std::uint64_t>(kUsualSteps * usual));
    if (!failure_) return;
    due_ms_ = 0;  // A step's end outdates the last pulse.
    if (++steps_since_failure_ <= kStepsAfterAbort) return;
    calls_.recover();
    failure_.reset();
    due_ms_ = patience_ms_;
  }

  /// Call it in each pass.
  [[nodiscard]] std::optional<Heartbeat> look(std::uint64_t step, ExitCause ending) {
    const FlightRecorder::Mood mood = calls_.mood();
    if (std::exchange(changes_, mood.changes) != mood.changes) moved_at_ = Clock::now();
    Heartbeat heartbeat{step,   since(stepped_at_), patience_ms_, since(moved_at_),
                        ending, mood.has_failed};
    if (mood.has_failed && !failure_) {
      failure_ = heartbeat;
      steps_since_failure_ = 0;
    } else if (ending == ending_ && heartbeat.idle_ms < due_ms_) {
      return std::nullopt;
    }
    ending_ = ending;
    due_ms_ = std::max(patience_ms_, Heartbeat::next_after(heartbeat.idle_ms));
    if (failure_) heartbeat.step = failure_->step;
    calls_.describe(heartbeat);
    return heartbeat;
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::uint64_t kLeastPatienceMs = 2000;

  static std::uint64_t since(Clock::time_point moment) noexcept {
    return static_cast<std::uint64_t>((Clock::now() - moment) / std::chrono::milliseconds(1));
  }

  FlightRecorder& calls_;
  Clock::time_point stepped_at_ = Clock::now();
  Clock::time_point moved_at_ = stepped_at_;
  std::uint64_t last_took_ = 0;
  std::uint64_t patience_ms_ = kLeastPatienceMs;
  std::uint64_t due_ms_ = kLeastPatienceMs;
  std::uint64_t changes_ = 0;
  ExitCause ending_ = ExitCause::kNone;
  std::optional<Heartbeat> failure_;
  int steps_since_failure_ = 0;
};

}  // namespace sdcwatch::detail
