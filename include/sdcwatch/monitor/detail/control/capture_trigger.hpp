#pragma once

// Tells a rank when to capture a step. Whoever holds the model does the capturing.

#include <atomic>
#include <mutex>
#include <sdcwatch/evidence/control.hpp>
#include <sdcwatch/monitor/detail/observe/anomaly_detector.hpp>

namespace sdcwatch::detail {

struct CaptureRequest {
  CaptureReason reason = CaptureReason::kNan;
  std::uint64_t step = 0;
  std::optional<Anomaly> symptom{};  ///< Of this rank's own.
  bool only_joins = false;           ///< It counts only if another member of the group has claimed.
};

/// Thread-safe. It does nothing until it is enabled.
class CaptureTrigger {
 public:
  CaptureTrigger(std::uint32_t rank, bool loss_scaling) : rank_(rank), symptoms_(loss_scaling) {}

  /// `group` is the first of the ranks that are replayed together with this one.
  void enable(std::uint64_t group, bool is_alone) {
    const std::lock_guard lock(mutex_);
    group_ = group;
    is_alone_ = is_alone;
    enabled_ = true;
  }

  void observe(const Record& record) {
    if (!enabled_.load(std::memory_order_relaxed)) return;
    const std::lock_guard lock(mutex_);
    const std::optional<Anomaly> symptom = symptoms_.observe(record);
    if (!symptom) return;
    CaptureRequest cue{symptom->is_non_finite ? CaptureReason::kNan : CaptureReason::kSpike,
                       record.label.step, symptom->is_own ? symptom : std::nullopt,
                       !symptom->is_own};
    if (is_quiet(cue.reason, cue.step)) return;
    // A GPU's spike may still be waiting when the next step's NaN is heard of.
    const bool supersedes = now_ && now_->reason == CaptureReason::kSpike &&
                            now_->step < cue.step && cue.reason == CaptureReason::kNan &&
                            cue.symptom;
    if (supersedes) now_.reset();
    if (now_ && now_->symptom) {
      // The first symptom shows where it began, and the worst how much it matters.
      if (now_->step == cue.step) now_->reason = std::min(now_->reason, cue.reason);
    } else if (!now_ || (cue.symptom && cue.step <= now_->step)) {
      now_ = cue;
    }
  }

  /// For `step`, which is under way, or for an earlier one whose records have all been observed.
  /// `unobserved` is the first step of which some may be missing.
  [[nodiscard]] std::optional<CaptureRequest> take(std::uint64_t step, std::uint64_t unobserved) {
    const std::lock_guard lock(mutex_);
    if (!now_ || now_->step > step || (now_->step < step && now_->step >= unobserved))
      return std::nullopt;
    const CaptureRequest cue = *now_;
    now_.reset();
    hush(cue.reason, cue.step);
    if (cue.reason == CaptureReason::kNan) hush(CaptureReason::kSpike, cue.step);
    if (cue.only_joins && is_alone_) return std::nullopt;
    taken_ = std::max(taken_.value_or(0), cue.step);
    return cue;
  }

  /// For a step that is about to begin.
  [[nodiscard]] std::optional<CaptureReason> take_booking(std::uint64_t step) {
    const std::lock_guard lock(mutex_);
    if (!booked_ || booked_->step > step) return std::nullopt;
    const CaptureRequest cue = *booked_;
    booked_.reset();
    return is_alone_ || cue.step == step ? std::optional(cue.reason) : std::nullopt;
  }

  /// This rank has captured `step` for a reason of its own.
  void note_taken(std::uint64_t step) {
    const std::lock_guard lock(mutex_);
    taken_ = step;
  }

  /// Has the whole group capture a step to come.
  void ask(CaptureReason reason, std::uint64_t step) {
    const std::lock_guard lock(mutex_);
    if (!enabled_ || is_quiet(reason, step)) return;
    hush(reason, step);
    if (is_alone_) {
      booked_ = CaptureRequest{reason, step};
    } else {
      asked_ = reason;
    }
  }

  /// For the drain. Returns what to append to the control file, if anything. All members will have
  /// read that by step `agreeable`.
  std::optional<ScheduledCapture> heed(const ControlState& orders, std::uint64_t step,
                                       std::optional<std::uint64_t> agreeable) {
    if (!enabled_) return std::nullopt;
    for (; requests_ < orders.requests.size(); ++requests_) {
      const auto& [rank, reason] = orders.requests[requests_];
      if (rank == rank_) ask(reason, step);
    }
    const std::lock_guard lock(mutex_);
    claims_ = orders.claims;
    for (; bookings_ < orders.bookings.size(); ++bookings_) {
      const ScheduledCapture& booking = orders.bookings[bookings_];
      if (booking.group == group_ && !booked_)
        booked_ = CaptureRequest{booking.reason, booking.step};
    }
    const std::optional<CaptureGrant> grant = claims_.latest_of(group_);
    if (grant && !now_ && (!taken_ || *taken_ < grant->claim.step))
      now_ = CaptureRequest{grant->claim.reason, grant->claim.step, {}, true};
    if (!asked_ || !agreeable) return std::nullopt;
    const ScheduledCapture booking{*agreeable, group_, *asked_};
    asked_.reset();
    return booking;
  }

 private:
  [[nodiscard]] bool is_quiet(CaptureReason reason, std::uint64_t step) const noexcept {
    return step < quiet_until_[static_cast<std::size_t>(reason)] || !claims_.admits(reason, step);
  }

  /// The others' claims take a while to be heard of.
  void hush(CaptureReason reason, std::uint64_t step) noexcept {
    if (reason < CaptureReason::kCall)
      quiet_until_[static_cast<std::size_t>(reason)] = step + CaptureQuota::kQuietSteps;
  }

  const std::uint32_t rank_;
  std::atomic<bool> enabled_ = false;
  std::size_t requests_ = 0;
  std::size_t bookings_ = 0;

  std::mutex mutex_;
  std::uint64_t group_ = 0;
  bool is_alone_ = true;
  AnomalyDetector symptoms_;
  CaptureQuota claims_;
  std::optional<CaptureRequest> now_;
  std::optional<CaptureRequest> booked_;
  std::optional<CaptureReason> asked_;
  std::optional<std::uint64_t> taken_;
  std::array<std::uint64_t, static_cast<std::size_t>(CaptureReason::kRequest) + 1> quiet_until_{};
};

}  // namespace sdcwatch::detail
