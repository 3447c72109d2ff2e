#pragma once

#include <sys/stat.h>

#include <atomic>
#include <mutex>
#include <sdcwatch/detail/clock.hpp>
#include <sdcwatch/evidence/control.hpp>
#include <sdcwatch/monitor/config.hpp>
#include <sdcwatch/monitor/detail/control/capture_trigger.hpp>
#include <sdcwatch/monitor/detail/control/folder_check.hpp>
#include <sdcwatch/monitor/detail/control/run_marker.hpp>
#include <sdcwatch/monitor/detail/control/step_pace.hpp>
#include <thread>
#include <vector>

namespace sdcwatch::detail {

/// What is known of an attempt's right to train. A judge refuses one that starts on a proven card,
/// or from weights that a proof taints.
enum class Admission : std::uint8_t {
  kUnknown,  ///< The folder has not been read yet.
  kPending,  ///< It may hold earlier attempts, and no judge has answered.
  kAdmitted,
  kRefused,
};

/// A rank's side of the control file, which is the only way back into a running job. The drain
/// thread polls the file, and the job's threads read the outcome from atomics. Thread-safe.
class Control {
 public:
  using Clock = std::chrono::steady_clock;

  Control(const Config& config, const Identity& who)
      : file_(config.out, who),
        folder_(config.out, who),
        captures_(who.rank, config.loss_scaling),
        rank_(who.rank),
        attempt_key_(who.attempt_key()),
        first_step_(config.first_step),
        stops_(config.on_fault == OnFault::kStop),
        has_judge_(!environment(kRunVariable).empty()),
        // A large job opens the file a thousand times a second in all.
        delay_(std::max<std::uint32_t>(file_.is_relayed() ? 1000 : 250, who.world_size)) {}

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
    return stops_ && (has_own_proof_ || (started_ && is_condemning(file_.read())));
  }

  /// Whether this rank has a proof, or has been told of one.
  [[nodiscard]] bool has_proof() const noexcept {
    return has_printed_proof_ || proofs_in_job_ != 0;
  }

  [[nodiscard]] Admission admission() const noexcept { return admission_; }
  /// How long a line may take to reach all ranks.
  [[nodiscard]] std::chrono::milliseconds notice() const noexcept {
    return StepPace::kPollsOfNotice * delay_;
  }
  /// How many proofs and suspicions the job has been told of, on any rank.
  [[nodiscard]] std::uint32_t proofs_in_job() const noexcept { return proofs_in_job_; }
  [[nodiscard]] std::uint32_t suspicions_in_job() const noexcept { return suspicions_; }

  void note_step(Clock::duration length) noexcept { pace_.note(length); }

  [[nodiscard]] std::vector<Proof> take_proofs() {
    const std::lock_guard lock(mutex_);
    return std::exchange(proofs_, {});
  }

  [[nodiscard]] bool has_judge() const noexcept { return has_judge_; }
  [[nodiscard]] CaptureTrigger& captures() noexcept { return captures_; }

  // For a thread that may wait for the disk.

  [[nodiscard]] CaptureQuota quota() const {
    if (!started_) return {};
    return (has_given_up_on_store_ ? file_.read_with_outbox() : file_.read()).quota;
  }

  /// Appends a claim, unless a peer has, and reads back whether it is granted. Throws
  /// `std::system_error`. If a store does not answer, the quota is kept for this node alone.
  [[nodiscard]] std::optional<CaptureGrant> claim(const CaptureClaim& wanted) {
    if (const CaptureQuota before = quota(); !before.find(wanted.step, wanted.group)) {
      if (!started_ || !before.admits(wanted.reason, wanted.step)) return std::nullopt;
      file_.append("claim", wanted.step, wanted.group, wanted.reason, wanted.bytes, wanted.room,
                   wanted.token);
      if (file_.is_relayed()) has_given_up_on_store_ = !is_answered_soon(wanted);
    }
    return quota().find(wanted.step, wanted.group);
  }

  // For the drain thread.

  /// Call it before the log is made, since a judge that has seen the log may answer at once.
  void start() {
    std::error_code ignored;
    create_directories(file_.path().parent_path(), ignored);
    file_.start();
    folder_.start();
    // The courier relays the file for as long as this one is touched, and at the pace that it says.
    if (file_.is_relayed())
      std::ofstream(pace_file()) << delay_.count() << ' ' << unix_ms() << '\n';
    started_ = true;
  }

  /// Acts on a proof of this rank: asks for a capture, prints the first, and stops the job if the
  /// settings say so and no judge is there to do it.
  void add(Proof proof) {
    captures_.ask(CaptureReason::kFinding, proof.step);
    if (!has_printed_proof_.exchange(true)) {
      std::fprintf(stderr, "sdcwatch: rank %u has confirmed a mismatch at step %llu, in %s: %s\n",
                   rank_, static_cast<unsigned long long>(proof.step), proof.site.c_str(),
                   proof.detail.c_str());
      stop_on_own_proof();
      polled_ = {};
    }
    const std::lock_guard lock(mutex_);
    if (proofs_.size() < kMaxProofs) proofs_.push_back(std::move(proof));
  }

  /// Reads the file if that is due, and appends what this rank has to say.
  void poll(std::uint64_t step) {
    if (Clock::now() - polled_ < (file_.is_relayed() ? kSpoolInterval : delay_)) return;
    polled_ = Clock::now();
    if (file_.is_relayed()) ::utimensat(AT_FDCWD, pace_file().c_str(), nullptr, 0);
    folder_.poll(step > first_step_);
    if (has_printed_proof_) stop_on_own_proof();
    ControlState state = file_.read();
    admission_ = admission_in(state);
    proofs_in_job_ = state.proofs;
    asked_verify_ = state.verify.value_or(0);
    if (state.suspicions > suspicions_.exchange(state.suspicions))
      alert_until_ = step + kAlertSteps;
    if (state.scans > std::exchange(scans_, state.scans)) scan_until_ = step + kScanSteps;

    const std::optional<std::uint64_t> agreed_step = step_that_all_will_see(step);
    if (const std::optional<ScheduledCapture> scheduled = captures_.poll(state, step, agreed_step))
      append("book", scheduled->step, scheduled->group, scheduled->reason);

    const bool is_ours_to_stop =
        has_own_proof_ || (rank_ == 0 && (state.halt || (stops_ && is_condemning(state))));
    if (is_ours_to_stop && !state.stop_after && agreed_step && step >= stop_asked_for_) {
      append("stop", stop_asked_for_ = *agreed_step);
      state = file_.read();  // Another rank may have been first.
    }
    if (state.stop_after) stop_after_ = *state.stop_after;
  }

 private:
  static constexpr double kAlertFactor = 10;
  static constexpr std::uint64_t kAlertSteps = 100;
  static constexpr std::uint64_t kScanSteps = 1000;
  static constexpr std::size_t kMaxProofs = 64;
  static constexpr std::chrono::milliseconds kSpoolInterval{100};
  static constexpr std::chrono::seconds kClaimPatience{4};

  [[nodiscard]] std::string pace_file() const { return file_.path().native() + ".pace"; }

  [[nodiscard]] Admission admission_in(const ControlState& state) const {
    if (const auto answer = state.is_admitted.find(attempt_key_); answer != state.is_admitted.end())
      return answer->second ? Admission::kAdmitted : Admission::kRefused;
    const std::optional<bool> has_earlier = folder_.has_earlier_attempts();
    return !has_earlier   ? Admission::kUnknown
           : *has_earlier ? Admission::kPending
                          : Admission::kAdmitted;
  }

  [[nodiscard]] bool is_condemning(const ControlState& state) const {
    const auto answer = state.is_admitted.find(attempt_key_);
    return state.proofs != 0 || (answer != state.is_admitted.end() && !answer->second);
  }

  /// A judge sees all ranks, so it decides on a stop, unless it cannot see this one.
  void stop_on_own_proof() {
    if (stops_ && (!has_judge_ || folder_.is_apart()) && !has_own_proof_.exchange(true))
      append("proof");
  }

  /// Waits until a claim has come back from the store, or others have used up the quota.
  [[nodiscard]] bool is_answered_soon(const CaptureClaim& claim) const {
    for (const auto end = Clock::now() + kClaimPatience; Clock::now() < end;) {
      const CaptureQuota now = file_.read().quota;
      if (now.find(claim.step, claim.group) || !now.admits(claim.reason, claim.step)) return true;
      std::this_thread::sleep_for(kSpoolInterval);
    }
    return false;
  }

  /// A step so far ahead that every rank will have polled the file before it. Empty until the job's
  /// pace is known.
  [[nodiscard]] std::optional<std::uint64_t> step_that_all_will_see(std::uint64_t step) const {
    const std::optional<std::uint64_t> ahead = pace_.steps();
    return ahead ? std::optional(step + 2 + *ahead) : std::nullopt;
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
  FolderCheck folder_;
  CaptureTrigger captures_;
  const std::uint32_t rank_;
  const std::uint64_t attempt_key_;
  const std::uint64_t first_step_;
  const bool stops_;
  const bool has_judge_;                   ///< The job runs under `sdcwatch run`.
  const std::chrono::milliseconds delay_;  ///< Between two reads of the shared file, or the store.
  StepPace pace_{delay_};

  std::atomic<double> asked_verify_ = 0;
  std::atomic<std::uint64_t> alert_until_ = 0;
  std::atomic<std::uint64_t> scan_until_ = 0;
  std::atomic<std::uint64_t> stop_after_ = ~std::uint64_t{0};
  std::atomic<bool> started_ = false;
  std::atomic<bool> has_own_proof_ = false;
  std::atomic<bool> has_printed_proof_ = false;
  std::atomic<bool> has_given_up_on_store_ = false;
  std::atomic<Admission> admission_ = Admission::kUnknown;
  std::atomic<std::uint32_t> proofs_in_job_ = 0;
  std::atomic<std::uint32_t> suspicions_ = 0;
  std::mutex mutex_;
  std::vector<Proof> proofs_;

  Clock::time_point polled_{};
  std::uint64_t stop_asked_for_ = 0;
  std::uint32_t scans_ = 0;
  bool warned_ = false;
};

}  // namespace sdcwatch::detail
