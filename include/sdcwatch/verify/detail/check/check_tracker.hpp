#pragma once

#include <sdcwatch/verify/detail/check/check_queue.hpp>
#include <sdcwatch/verify/detail/check/classify.hpp>
#include <sdcwatch/verify/detail/check/operand_file.hpp>
#include <sdcwatch/verify/detail/check/twins.hpp>
#include <sdcwatch/verify/detail/sms/sm_sweep.hpp>

namespace sdcwatch::detail {

/// The second chance of a mismatch that proves nothing by itself. The next calls like it are all
/// checked, each with its reruns queued at once, until one of them has a mismatch too.
class RetryWindow {
 public:
  [[nodiscard]] bool is_open() const noexcept { return calls_left_ != 0; }

  /// Null unless it is open.
  [[nodiscard]] const KernelKind* kind() const noexcept { return is_open() ? kind_ : nullptr; }

  void open(const OpCall& like) noexcept {
    kind_ = like.kind;
    input_signature_ = like.input_signature();
    calls_left_ = kCalls;
    steps_ = 0;
  }
  void close() noexcept { calls_left_ = 0; }

  /// Whether this call is one to check.
  bool takes(const OpCall& call) noexcept {
    if (!is_open() || call.input_signature() != input_signature_) return false;
    --calls_left_;
    return true;
  }

  void end_step() noexcept {
    if (++steps_ > kSteps) close();
  }

 private:
  static constexpr int kCalls = 32;
  static constexpr std::uint64_t kSteps = 32;

  const KernelKind* kind_ = nullptr;
  std::uint64_t input_signature_ = 0;
  int calls_left_ = 0;
  std::uint64_t steps_ = 0;
};

/// Takes each check through its states, as Note [The life of a check] draws them, and logs its
/// outcome. Nothing here waits for the device. Not thread-safe.
class CheckTracker {
 public:
  CheckTracker(SharedState& shared, std::unique_ptr<Executor> executor)
      : queue(shared, std::move(executor)), twins(shared), shared_(shared), files_(shared) {}

  /// Starts a check as kQueued. The device will save its operands if it has a mismatch.
  void submit(CheckQueue::Builder& builder, OpCheck check) {
    const auto snapshot = queue.arena().snapshot_for(check.call);
    if (snapshot && check.call.share_of(check.loose) < 1)
      builder.save_on_mismatch(check.call, *snapshot, snapshot_epoch_);
    builder.attach(std::move(check));
  }

  /// Starts a check as kQueuedWithReruns, for the retry window.
  static void submit_with_reruns(CheckQueue::Builder& builder, OpCheck check, Rerun& rerun) {
    builder.rerun_at_once(check.call, rerun, check.entry.transform);
    check.state = State::kQueuedWithReruns;
    builder.attach(std::move(check));
  }

  /// Moves on all checks whose results have arrived.
  void collect() {
    bool has_lost = false;
    queue.collect(
        [&](std::uint64_t number, std::optional<OpCheck> check, const CheckResult* result) {
          if (result != nullptr) stats.nanoseconds += result->nanoseconds;
          if (sweep_ && sweep_->takes(number, result)) return;
          if (is_open(State::kConfirming) && number == open_->reruns_number) return close(result);
          if (check && result != nullptr) return read(std::move(*check), *result);
          // The result is lost, or the check was cut short. It ends here, and counts as not
          // checked.
          if (check && check->entry.method == CheckMethod::kProbe) check->profile->end_probe();
          has_lost = has_lost || result == nullptr;
          if (result != nullptr && has_snapshot(*result)) ++snapshot_epoch_;
        });
    if (has_lost && !holds_snapshot())
      ++snapshot_epoch_;  // A lost check may have claimed the snapshot buffer.
  }

  /// Queues the reruns of the open mismatch with the job's current call, if that is identical.
  void confirm_with(const OpCall& call, std::uint64_t signature, Rerun& rerun) {
    collect();
    if (is_open(State::kMismatched) && open_->check.signature == signature &&
        open_->check.call.identity == call.identity)
      queue_reruns(rerun, call.stream);
  }

  /// Queues them with the mismatch's own copy of its call, if it has one.
  void confirm_with_copy(Stream stream) {
    collect();
    if (!is_open(State::kMismatched)) return;
    if (const std::shared_ptr<Rerun> rerun = open_->check.rerun) {
      queue_reruns(*rerun, stream);
      rerun->release();
    }
  }

  /// The kinds of which the verifier must see every call: that of a mismatch which waits for an
  /// identical one, and that of the retry window. Either may be null.
  [[nodiscard]] std::array<const KernelKind*, 2> awaited() const noexcept {
    return {is_open(State::kMismatched) ? open_->check.call.kind : nullptr, retry_window.kind()};
  }

  /// A mismatch that has no copy of its call is given up after two whole steps.
  void end_step(Stream stream) {
    confirm_with_copy(stream);
    queue.resynchronise(stream);
    // The job may never use a stream again, and so never show what became of its checks.
    doubtful_steps_ = queue.has_doubtful_checks() ? doubtful_steps_ + 1 : 0;
    if (doubtful_steps_ == kMaxDoubtfulSteps && !holds_snapshot()) ++snapshot_epoch_;
    if (doubtful_steps_ == kMaxDoubtfulSteps && is_open(State::kConfirming)) give_up();
    if (doubtful_steps_ == kMaxDoubtfulSteps) end_sweep("no SM is named, since the ring was full");
    retry_window.end_step();
    advance_sweep();
    if (is_open(State::kMismatched) && !open_->check.rerun && ++open_->steps_waited > 2) give_up();
  }

  /// Whether the snapshot buffer is in use.
  [[nodiscard]] bool holds_snapshot() const noexcept { return open_ || sweep_; }

  /// Returns whether a sweep is still under way.
  bool advance_sweep() {
    const std::optional<std::string> outcome = sweep_ ? sweep_->advance(queue) : std::nullopt;
    if (outcome) end_sweep(*outcome);
    return sweep_ != nullptr;
  }

  void end_sweep(const std::string& outcome) {
    if (!sweep_) return;
    shared_.check_log.add(SmEntry{sweep_->step(), outcome.substr(0, kMaxTextBytes)});
    sweep_->abandon();
    sweep_.reset();
    ++snapshot_epoch_;
  }

  /// Logs the open mismatch, if there is one, as unconfirmed.
  void give_up() { close(nullptr); }

  CheckQueue queue;
  TwinTable twins;
  RetryWindow retry_window;
  VerifyStats stats;  ///< Since the verifier last logged them.

 private:
  using State = OpCheck::State;

  static constexpr std::uint64_t kMaxDoubtfulSteps = 16;
  static constexpr int kMaxSweeps = 2;
  static constexpr std::string_view kLeftToReplay =
      "no SM is named yet, since this kernel may need the whole GPU at once: run sdcwatch diagnose";

  /// The mismatch that holds the snapshot buffer.
  struct OpenMismatch {
    OpCheck check;
    CheckResult result;
    int steps_waited = 0;
    std::uint64_t reruns_number = 0;    ///< In the queue, once it is kConfirming.
    std::string arguments{};            ///< From `Rerun::arguments`.
    std::shared_ptr<Rerun> detached{};  ///< For a sweep.
  };

  [[nodiscard]] bool is_open(State state) const noexcept {
    return open_ && open_->check.state == state;
  }

  [[nodiscard]] bool has_snapshot(const CheckResult& result) const noexcept {
    return result.snapshot_epoch == snapshot_epoch_;
  }

  [[nodiscard]] Addresses snapshot_of(const OpCheck& check) const {
    return queue.arena().snapshot_for(check.call).value_or(Addresses{});
  }

  /// From kQueued or kQueuedWithReruns, to kClassified or kMismatched.
  void read(OpCheck check, const CheckResult& result) {
    if (check.twin_number) twins.add(check, *check.twin_number, result);
    if (!check.has_second_run) return;
    if (!check.entry.is_synthetic()) ++stats.checked;
    const PassResult& loose = result.pass(CheckResult::kLooseDeviation);
    if (check.measures)
      check.profile->note_differing(loose.bits | result.pass(CheckResult::kDeviation).bits);
    const double loose_share = check.call.share_of(check.loose);
    if (!check.entry.is_synthetic()) check.call.kind->meter.note_checked(loose_share);
    if (loose_share > 0) shared_.check_log.add(tolerance_entry(check, loose));
    if (loose_share == 1) return;
    if (!result.has_mismatch()) return finish(check, true);
    note_mismatch(check, result);
    if (check.state == State::kQueuedWithReruns) {
      retry_window.close();
      const bool is_evidence = classify(check, result, result);
      // Peers have not been retried, so a kernel that only reorders its sums must not count here.
      if (check.entry.outcome == CheckOutcome::kScattered && is_within_rounding(check, result))
        check.entry.may_be_rounding = true;
      return finish(check, is_evidence);
    }
    if (!has_snapshot(result)) return finish(check, true);
    check.state = State::kMismatched;
    open_ = std::make_unique<OpenMismatch>(OpenMismatch{std::move(check), result});
  }

  /// From kMismatched to kConfirming, or to kClassified if the reruns fail.
  void queue_reruns(Rerun& rerun, Stream stream) {
    if (!open_ || !queue.has_room()) return;
    OpCheck& check = open_->check;
    try {
      CheckQueue::Builder builder(queue, stream);
      builder.rerun(check.call, snapshot_of(check), rerun, check.entry.transform, check.loose);
      open_->arguments = rerun.arguments();
      if (may_sweep(check.call)) open_->detached = rerun.detach(check.call);
      open_->reruns_number = builder.handle().number;
      check.state = State::kConfirming;
    } catch (const std::exception&) {
      give_up();  // The reruns that are queued only read the snapshot, and nobody reads them.
    }
    collect();
  }

  /// From kMismatched or kConfirming to kClassified. `reruns` is null if there are none to read.
  void close(const CheckResult* reruns) {
    const std::unique_ptr<OpenMismatch> closed = std::move(open_);
    if (!closed) return;
    ++snapshot_epoch_;
    OpCheck& check = closed->check;
    const bool is_evidence = reruns == nullptr || classify(check, closed->result, *reruns);
    finish(check, is_evidence);
    if (!is_evidence || check.entry.may_be_rounding ||
        (check.entry.outcome != CheckOutcome::kTransient && !check.entry.is_conclusive))
      return;
    const Addresses snapshot = snapshot_of(check);
    files_.save(check, closed->arguments, snapshot, queue.executor());
    if (closed->detached) {
      --snapshot_epoch_;  // The sweep holds the buffer now.
      ++sweeps_;
      check.rerun = closed->detached;
      sweep_ = std::make_unique<SmSweep>(std::move(check), snapshot);
    } else if (queue.executor().is_on_gpu() && sweeps_ == 0 &&
               !std::exchange(has_declined_, true)) {
      shared_.check_log.add(SmEntry{check.entry.step, std::string(kLeftToReplay)});
    }
  }

  [[nodiscard]] bool may_sweep(const OpCall& call) const noexcept {
    return call.has_independent_blocks && sweeps_ < kMaxSweeps && queue.executor().is_on_gpu();
  }

  /// Enters kClassified. The profile always learns from the outcome, and the log only if it says
  /// something about the hardware.
  void finish(OpCheck& check, bool is_evidence) {
    check.state = State::kClassified;
    const CheckEntry& entry = check.entry;
    // What may be rounding is judged by counts, and so must be sampled no more than on the peers.
    const bool needs_more = entry.outcome == CheckOutcome::kUnconfirmed ||
                            (entry.outcome == CheckOutcome::kScattered && !check.call.gemm);
    if (needs_more && !entry.may_be_rounding && !retry_window.is_open() &&
        check.profile->take_retry_window())
      retry_window.open(check.call);
    check.profile->learn(entry);
    if (!check.call.gemm) check.profile->rules->learn(entry, check.differing);
    if (entry.method == CheckMethod::kProbe) check.profile->end_probe();
    if (!is_evidence || (entry.may_be_rounding && check.call.order == SumOrder::kTuned)) return;
    shared_.check_log.add(entry);
    KernelKind* kind = check.call.kind;
    if (kind == nullptr || entry.is_synthetic()) return;
    if (entry.outcome == CheckOutcome::kAgreed || entry.may_be_rounding)
      return kind->onset.add_agreement();
    kind->onset.add_mismatch(entry, kind->meter.checks_per_step());
    if (entry.outcome != CheckOutcome::kScattered) kind->suspect();
  }

  SharedState& shared_;
  OperandFiles files_;
  std::unique_ptr<OpenMismatch> open_;
  std::unique_ptr<SmSweep> sweep_;
  int sweeps_ = 0;
  bool has_declined_ = false;
  /// The device gives the snapshot buffer to the first mismatch of each epoch. The host frees the
  /// buffer by starting the next epoch, which needs no launch.
  std::uint64_t snapshot_epoch_ = 1;
  std::uint64_t doubtful_steps_ = 0;
};

}  // namespace sdcwatch::detail
