#pragma once

#include <atomic>
#include <mutex>
#include <sdcwatch/evidence/control.hpp>
#include <sdcwatch/monitor/detail/observe/anomaly_detector.hpp>

namespace sdcwatch::detail {

/// A step that this rank should capture.
struct CaptureRequest {
  CaptureReason reason = CaptureReason::kNan;
  std::uint64_t step = 0;
  std::optional<Anomaly> anomaly{};  ///< What this rank saw itself, if anything.
  bool only_joins = false;           ///< Capture only if a peer has claimed this step.
};

/// Decides when a rank should capture a step; the owner of the model does the capturing. An anomaly
/// asks for its own step. A proof or an operator asks for a later step, which the ranks of a
/// model-parallel group agree on through the control file. Thread-safe, and inert until enabled.
class CaptureTrigger {
 public:
  CaptureTrigger(std::uint32_t rank, bool loss_scaling) : rank_(rank), detector_(loss_scaling) {}

  /// `group` is the first of the ranks that are replayed together with this one.
  void enable(std::uint64_t group, bool is_alone) {
    const std::lock_guard lock(mutex_);
    group_ = group;
    is_alone_ = is_alone;
    enabled_ = true;
  }

  /// Looks for an anomaly in a record. It keeps one request, for the step's first anomaly.
  void observe(const Record& record) {
    if (!enabled_.load(std::memory_order_relaxed)) return;
    const std::lock_guard lock(mutex_);
    const std::optional<Anomaly> anomaly = detector_.observe(record);
    if (!anomaly) return;
    CaptureRequest request{anomaly->is_non_finite ? CaptureReason::kNan : CaptureReason::kSpike,
                           record.label.step, anomaly->is_own ? anomaly : std::nullopt,
                           !anomaly->is_own};
    if (is_cooling_down(request.reason, request.step)) return;
    // A GPU's spike may still be waiting when the next step's NaN is heard of.
    const bool supersedes = pending_ && pending_->reason == CaptureReason::kSpike &&
                            pending_->step < request.step &&
                            request.reason == CaptureReason::kNan && request.anomaly;
    if (supersedes) pending_.reset();
    if (pending_ && pending_->anomaly) {
      // The first anomaly shows where it began, and the worst how much it matters.
      if (pending_->step == request.step)
        pending_->reason = std::min(pending_->reason, request.reason);
    } else if (!pending_ || (request.anomaly && request.step <= pending_->step)) {
      pending_ = request;
    }
  }

  /// Takes the request for `step`, which is under way, or for an earlier step whose records have
  /// all been observed. `unobserved` is the first step of which some may be missing.
  [[nodiscard]] std::optional<CaptureRequest> take(std::uint64_t step, std::uint64_t unobserved) {
    const std::lock_guard lock(mutex_);
    if (!pending_ || pending_->step > step ||
        (pending_->step < step && pending_->step >= unobserved))
      return std::nullopt;
    const CaptureRequest request = *pending_;
    pending_.reset();
    cool_down(request.reason, request.step);
    if (request.reason == CaptureReason::kNan) cool_down(CaptureReason::kSpike, request.step);
    if (request.only_joins && is_alone_) return std::nullopt;
    last_captured_ = std::max(last_captured_.value_or(0), request.step);
    return request;
  }

  /// Takes the capture that is scheduled for a step which is about to begin.
  [[nodiscard]] std::optional<CaptureReason> take_scheduled(std::uint64_t step) {
    const std::lock_guard lock(mutex_);
    if (!scheduled_ || scheduled_->step > step) return std::nullopt;
    const CaptureRequest request = *scheduled_;
    scheduled_.reset();
    return is_alone_ || request.step == step ? std::optional(request.reason) : std::nullopt;
  }

  /// This rank has captured `step` for a reason of its own.
  void note_captured(std::uint64_t step) {
    const std::lock_guard lock(mutex_);
    last_captured_ = step;
  }

  /// Asks the whole group to capture a future step.
  void ask(CaptureReason reason, std::uint64_t step) {
    const std::lock_guard lock(mutex_);
    if (!enabled_ || is_cooling_down(reason, step)) return;
    cool_down(reason, step);
    if (is_alone_) {
      scheduled_ = CaptureRequest{reason, step};
    } else {
      asked_ = reason;
    }
  }

  /// Takes in the control file, on the drain thread. Returns a capture for the caller to append to
  /// the file, if one was asked for. It is of `agreed_step`, by which all members will have read
  /// it.
  std::optional<ScheduledCapture> poll(const ControlState& control, std::uint64_t step,
                                       std::optional<std::uint64_t> agreed_step) {
    if (!enabled_) return std::nullopt;
    for (; requests_read_ < control.requests.size(); ++requests_read_) {
      const auto& [rank, reason] = control.requests[requests_read_];
      if (rank == rank_) ask(reason, step);
    }
    const std::lock_guard lock(mutex_);
    quota_ = control.quota;
    for (; schedules_read_ < control.scheduled.size(); ++schedules_read_) {
      const ScheduledCapture& scheduled = control.scheduled[schedules_read_];
      if (scheduled.group == group_ && !scheduled_)
        scheduled_ = CaptureRequest{scheduled.reason, scheduled.step};
    }
    const std::optional<CaptureGrant> grant = quota_.latest_of(group_);
    if (grant && !pending_ && (!last_captured_ || *last_captured_ < grant->claim.step))
      pending_ = CaptureRequest{grant->claim.reason, grant->claim.step, {}, true};
    if (!asked_ || !agreed_step) return std::nullopt;
    const ScheduledCapture scheduled{*agreed_step, group_, *asked_};
    asked_.reset();
    return scheduled;
  }

 private:
  [[nodiscard]] bool is_cooling_down(CaptureReason reason, std::uint64_t step) const noexcept {
    return step < cool_until_[static_cast<std::size_t>(reason)] || !quota_.admits(reason, step);
  }

  /// Pauses automatic captures for this reason, since the peers' claims take a while to arrive.
  void cool_down(CaptureReason reason, std::uint64_t step) noexcept {
    if (is_rate_limited(reason))
      cool_until_[static_cast<std::size_t>(reason)] = step + CaptureQuota::kQuietSteps;
  }

  const std::uint32_t rank_;
  std::atomic<bool> enabled_ = false;
  std::size_t requests_read_ = 0;
  std::size_t schedules_read_ = 0;

  std::mutex mutex_;
  std::uint64_t group_ = 0;
  bool is_alone_ = true;
  AnomalyDetector detector_;
  CaptureQuota quota_;
  std::optional<CaptureRequest> pending_;
  std::optional<CaptureRequest> scheduled_;
  std::optional<CaptureReason> asked_;
  std::optional<std::uint64_t> last_captured_;
  std::array<std::uint64_t, static_cast<std::size_t>(CaptureReason::kRequest) + 1> cool_until_{};
};

}  // namespace sdcwatch::detail
