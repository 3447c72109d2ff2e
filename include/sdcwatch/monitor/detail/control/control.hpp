#pragma once

#include <atomic>
#include <cmath>
#include <mutex>
#include <sdcwatch/evidence/control.hpp>
#include <sdcwatch/monitor/config.hpp>
#include <sdcwatch/monitor/detail/control/capture_trigger.hpp>
#include <sdcwatch/monitor/detail/control/run_marker.hpp>
#include <sdcwatch/monitor/detail/drain/drop_counters.hpp>
#include <vector>

namespace sdcwatch::detail {

/// A rank's side of the control file, which is the only way back into a running job. The drain
/// thread polls the file, and the job's threads read the outcome from atomics. Thread-safe.
class Control {
 public:
  using Clock = std::chrono::steady_clock;

  Control(const Config& config, const Identity& who)
      : file_(config.out, who.job_key()),
        captures_(who.rank, config.loss_scaling),
        rank_(who.rank),
        stops_(config.on_fault == OnFault::kStop),
        has_judge_(!environment(kRunVariable).empty()),
        // A large job opens the file a thousand times a second in all.
        interval_(std::max<std::uint32_t>(250, who.world_size)) {}

  // For the job's threads.

  /// The share of operations to verify in `step`: the job's `own`, raised for a while after a
  /// suspicion, or as far as an operator has asked.
  [[nodiscard]] double verify(std::uint64_t step, double own) const noexcept {
    return std::max(asked_verify_.load(),
                    step < alert_until_ ? std::min(kAlertFactor * own, 1.0) : own);
  }

  /// Whether a judge has found a fault that only whole scans could place, should it recur.
  [[nodiscard]] bool scans_all(std::uint64_t step) const noexcept { return step < scan_until_; }

  [[nodiscard]] bool stops_after(std::uint64_t step) const noexcept { return step >= stop_after_; }

  /// Whether a fault is proven that the job is to stop for. It reads the file, and so may wait.
  [[nodiscard]] bool has_proven_fault() const {
    return stops_ && (has_own_proof_ || (started_ && file_.read().proof));
  }

  /// Estimates the length of a step, from which a stop is placed far enough ahead.
  void note_step(Clock::duration length) noexcept {
    // The estimate falls fast and rises slowly: too short a one only makes a stop later, but too
    // long a one could make a rank miss it.
    const double seconds = std::chrono::duration<double>(length).count();
    const double before = step_seconds_;
    if (before < 0) {
      step_seconds_ = 0;  // The first step is no guide to the others.
    } else {
      step_seconds_ = before == 0 ? seconds : std::clamp(seconds, 0.5 * before, 1.1 * before);
    }
  }

  [[nodiscard]] std::vector<Proof> take_proofs() {
    const std::lock_guard lock(mutex_);
    return std::exchange(proofs_, {});
  }

  [[nodiscard]] bool has_judge() const noexcept { return has_judge_; }
  [[nodiscard]] CaptureTrigger& captures() noexcept { return captures_; }

  // For a thread that may wait for the disk.

  [[nodiscard]] CaptureQuota quota() const {
    return started_ ? file_.read().quota : CaptureQuota();
  }

  /// Appends a claim, unless a peer has, and reads back whether it is granted. Throws
  /// `std::system_error`.
  [[nodiscard]] std::optional<CaptureGrant> claim(const CaptureClaim& wanted) const {
    if (const CaptureQuota before = quota(); !before.find(wanted.step, wanted.group)) {
      if (!started_ || !before.admits(wanted.reason, wanted.step)) return std::nullopt;
      file_.append("claim", wanted.step, wanted.group, wanted.reason, wanted.bytes, wanted.room,
                   wanted.token);
    }
    return quota().find(wanted.step, wanted.group);
  }

  // For the drain thread.

  void start() noexcept {
    file_.start();
    started_ = true;
  }

  /// Acts on a proof of this rank: asks for a capture, prints the first, and stops the job if the
  /// settings say so and no judge is there to do it.
  void add(Proof proof) {
    captures_.ask(CaptureReason::kFinding, proof.step);
    if (!std::exchange(has_printed_proof_, true)) {
      std::fprintf(stderr, "sdcwatch: rank %u has confirmed a mismatch at step %llu, in %s: %s\n",
                   rank_, static_cast<unsigned long long>(proof.step), proof.site.c_str(),
                   proof.detail.c_str());
      has_own_proof_ = stops_ && !has_judge_;
      if (has_own_proof_) append("proof");
      polled_ = {};
    }
    const std::lock_guard lock(mutex_);
    if (proofs_.size() < kMaxProofs) proofs_.push_back(std::move(proof));
  }

  /// Reads the file if that is due, and appends what this rank has to say.
  void poll(std::uint64_t step) {
    if (Clock::now() - polled_ < interval_) return;
    polled_ = Clock::now();
    ControlState state = file_.read();
    asked_verify_ = state.verify.value_or(0);
    if (state.suspicions > std::exchange(suspicions_, state.suspicions))
      alert_until_ = step + kAlertSteps;
    if (state.scans > std::exchange(scans_, state.scans)) scan_until_ = step + kScanSteps;

    const std::optional<std::uint64_t> agreed_step = step_that_all_will_see(step);
    if (const std::optional<ScheduledCapture> scheduled = captures_.poll(state, step, agreed_step))
      append("book", scheduled->step, scheduled->group, scheduled->reason);

    const bool is_ours_to_stop =
        has_own_proof_ || (rank_ == 0 && (state.halt || (stops_ && state.proof)));
    if (is_ours_to_stop && !state.stop_after && agreed_step) {
      append("stop", *agreed_step);
      state = file_.read();  // Another rank may have been first.
    }
    if (state.stop_after) stop_after_ = *state.stop_after;
  }

 private:
  static constexpr double kAlertFactor = 10;
  static constexpr std::uint64_t kAlertSteps = 100;
  static constexpr std::uint64_t kScanSteps = 1000;
  static constexpr std::size_t kMaxProofs = 64;

  /// A step so far ahead that every rank will have polled the file before it. Empty until the
  /// length of a step is known.
  [[nodiscard]] std::optional<std::uint64_t> step_that_all_will_see(std::uint64_t step) const {
    if (step_seconds_ <= 0) return std::nullopt;
    const double notice = std::chrono::duration<double>(4 * interval_).count();
    const double ahead = std::ceil(notice / std::max(step_seconds_.load(), 1e-6));
    return step + 2 + static_cast<std::uint64_t>(ahead);
  }

  template <class... Numbers>
  void append(std::string_view what, Numbers... numbers) {
    try {
      file_.append(what, numbers...);
    } catch (const std::system_error& error) {
      if (!std::exchange(warned_, true))
        warn(fmt::format("rank {} cannot tell the job to stop or to capture: {}", rank_,
                         error.what()));
    }
  }

  ControlFile file_;
  CaptureTrigger captures_;
  const std::uint32_t rank_;
  const bool stops_;
  const bool has_judge_;  ///< `sdcwatch run` sees all ranks, so it decides on a stop.
  const std::chrono::milliseconds interval_;

  std::atomic<double> asked_verify_ = 0;
  std::atomic<std::uint64_t> alert_until_ = 0;
  std::atomic<std::uint64_t> scan_until_ = 0;
  std::atomic<std::uint64_t> stop_after_ = ~std::uint64_t{0};
  std::atomic<double> step_seconds_ = -1;
  std::atomic<bool> started_ = false;
  std::atomic<bool> has_own_proof_ = false;
  std::mutex mutex_;
  std::vector<Proof> proofs_;

  Clock::time_point polled_{};
  std::uint32_t suspicions_ = 0;
  std::uint32_t scans_ = 0;
  bool has_printed_proof_ = false;
  bool warned_ = false;
};

}  // namespace sdcwatch::detail
