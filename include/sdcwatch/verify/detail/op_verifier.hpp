#pragma once

// The verifier runs a sample of the job's operations a second time, and compares the results on the
// device. docs/internals.md follows one operation through its parts:
//
//   op/       which operations are sampled, and what is known about each
//   check/    how a check is queued, and how its mismatch is confirmed and classified
//   passes/   the loops over matrices, which the CPU and the GPU share
//   graphs/   operations inside CUDA graphs

#include <sdcwatch/monitor/detail/record/recorder.hpp>
#include <sdcwatch/verify/detail/graphs/graph_ops.hpp>
#include <sdcwatch/verify/detail/op/op_gate.hpp>
#include <thread>

namespace sdcwatch::detail {

/// Samples a step's operations, and queues a check of each. Hooks call `watch` around an operation.
///
/// Thread-safe. No thread waits for another: one that finds the verifier busy skips its check.
class OpVerifier final : public StepFollower {
 public:
  /// When the arena is allocated. Once the job has had its peak, it may take more of what is free.
  enum class Allocation : std::uint8_t { kAtOnce, kAfterFirstSteps };

  /// Throws `ConfigError` if the recorder has a verifier already.
  static std::shared_ptr<OpVerifier> start(const std::shared_ptr<Recorder>& recorder,
                                           std::unique_ptr<Executor> executor,
                                           Allocation allocation) {
    std::shared_ptr<OpVerifier> verifier(new OpVerifier(recorder, std::move(executor), allocation));
    recorder->set_follower(verifier);
    const Config& config = recorder->shared().config;
    if (allocation == Allocation::kAtOnce && given_verify(config).value_or(config.budget) > 0)
      verifier->allocate();
    verifier->begin_step(recorder->shared().step);
    return verifier;
  }

  [[nodiscard]] Recorder& recorder() const noexcept { return *recorder_; }
  [[nodiscard]] bool is_on_gpu() const noexcept { return executor().is_on_gpu(); }
  [[nodiscard]] const std::shared_ptr<OpGate>& gate() const noexcept { return gate_; }

  /// Counts an operation, runs it, and checks it if it is due. Only then is `describe(OpCall&)`
  /// called, which returns false for an operation that cannot be checked.
  ///
  /// `first(OpCall*)` is the job's own run, and is called exactly once. Its exceptions pass
  /// through. Unless its argument is null, it may add the results that it allocates, and returns
  /// false if there is nothing to check after all.
  template <class Describe, class First>
  void watch(bool is_gemm, Stream stream, Rerun& rerun, Describe&& describe, First&& first) {
    const ReentryGuard reentry;
    if (!reentry.is_outermost || !is_active_.load(std::memory_order_relaxed)) {
      first(static_cast<OpCall*>(nullptr));
      return;
    }
    const Pick picked = pick(is_gemm, stream);
    MeanWork& mean = mean_work_[is_gemm ? 1 : 0];
    const auto describe_and_learn = [&](OpCall& call) {
      if (!describe(call)) return false;
      mean.learn(call);
      return true;
    };
    run(picked, stream, rerun, describe_and_learn, first);
    meter_for(picked).add(is_gemm ? OpMeter::kGemm : OpMeter::kOther, mean.of_one());
  }

  // The three parts of `watch`, for a hook that meters each operation's work itself. Such a hook
  // holds a `ReentryGuard`.

  /// Decides what to do with an operation. It counts it, unless the gate has given it a `number`.
  Pick pick(bool is_gemm, Stream stream, std::optional<std::uint64_t> number = {}) noexcept {
    Pick pick;
    recorder_->guarded([&] {
      if (executor().is_capturing_graph(stream)) {
        pick = {is_gemm && is_active_ ? Pick::kObserve : Pick::kNothing, 0, true};
        return;
      }
      OpSampler& sampler = gate_->sampler;
      pick.number = number ? *number : sampler.count(is_gemm);
      if (sampler.is_picked(is_gemm, pick.number, recorder_->tensors().order()) && has_arena_) {
        pick.task = Pick::kCheck;
        ++picked_;
      } else if (gate_->needs_next_calls) {
        pick.task = Pick::kObserve;
      }
    });
    return pick;
  }

  /// Runs the operation, and does what `pick` decided.
  template <class Describe, class First>
  void run(Pick picked, Stream stream, Rerun& rerun, Describe&& describe, First&& first) {
    if (!picked) {
      first(static_cast<OpCall*>(nullptr));
      return;
    }
    const Stopwatch timed(shared_.account(CostPart::kVerifying));
    const auto jobs_own = [&](OpCall* call) {
      const Stopwatch paused(nullptr);
      return first(call);
    };
    OpCall call;
    call.stream = stream;
    bool is_described = false;
    recorder_->guarded([&] { is_described = describe(call); });
    if (is_described) return verify(picked, call, rerun, [&] { return jobs_own(&call); });
    jobs_own(nullptr);
  }

  /// Where the operation's work is to be added.
  [[nodiscard]] OpMeter& meter_for(Pick picked) noexcept {
    return picked.is_in_graph ? graph_work_.captured : gate_->meter;
  }

  void count_operations(Demand& demand) override {
    for (const auto& work : {gate_->meter.take(), graph_work_.end_step()}) {
      demand.gemms += work[OpMeter::kGemm];
      demand.other_ops += work[OpMeter::kOther];
      demand.out_of_reach += work[OpMeter::kOutOfReach];
    }
  }

  void end_step(Stream stream) override {
    const ReentryGuard reentry;
    const TryLock lock(is_busy_);
    if (!lock) return;
    const std::uint64_t step = shared_.step;
    const Stopwatch timed(shared_.account(CostPart::kVerifying));
    const bool was_active = is_active_;
    const std::uint64_t seen = begin_step(step + 1);
    if (!was_active) return;
    tracker_.stats.seen += seen;
    if (executor().is_capturing_graph(stream)) return;
    // An optimizer's state is made in the first step, so a later one has the peak.
    if (!has_allocated_ && (!is_on_gpu() || ++steps_ended_ == 3)) allocate();
    executor().on_own_device([&] {
      if (has_arena_) test_graph_shapes(step, stream);
      tracker_.end_step(stream);
    });
    gate_->needs_next_calls = tracker_.needs_next_calls();
    count_graph_ops();
    if (picked_ != 0 || tracker_.stats.nanoseconds != 0 || step % 64 == 0) log_stats(step);
  }

  /// Queues nothing more, and waits a quarter of `close_timeout` at most for what is queued.
  void close() override {
    const TryLock lock(is_busy_);
    if (!lock || !is_active_.exchange(false)) return;
    const auto deadline = std::chrono::steady_clock::now() + shared_.config.close_timeout / 4;
    for (tracker_.collect();
         !tracker_.queue.is_idle() && std::chrono::steady_clock::now() < deadline;
         tracker_.collect())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
    tracker_.give_up();
    graph_shapes_.clear();
    tracker_.stats.seen += gate_->sampler.begin_step(0, {}, false, {});
    count_graph_ops();
    log_stats(std::max(shared_.step.load(), shared_.config.first_step + 1) - 1);
  }

 private:
  /// Holds a flag for a scope, unless another has it. Unlike with a mutex, a second try by the same
  /// thread fails safely.
  class TryLock {
   public:
    explicit TryLock(std::atomic<bool>& flag) noexcept
        : flag_(flag.exchange(true) ? nullptr : &flag) {}
    TryLock(const TryLock&) = delete;
    TryLock& operator=(const TryLock&) = delete;
    ~TryLock() {
      if (flag_ != nullptr) *flag_ = false;
    }
    explicit operator bool() const noexcept { return flag_ != nullptr; }

   private:
    std::atomic<bool>* flag_;
  };

  OpVerifier(std::shared_ptr<Recorder> recorder, std::unique_ptr<Executor> executor,
             Allocation allocation)
      : recorder_(std::move(recorder)),
        shared_(recorder_->shared()),
        allocation_(allocation),
        tracker_(shared_, std::move(executor)) {}

  [[nodiscard]] Executor& executor() const noexcept { return tracker_.queue.executor(); }

  /// Runs `first()`, the job's own call, between the two halves of its check.
  template <class First>
  void verify(Pick pick, OpCall& call, Rerun& rerun, First&& first) {
    const TryLock lock(is_busy_);
    std::optional<CheckQueue::Builder> builder;
    bool is_in_graph = false;
    bool is_retry = false;
    const auto before_first_run = [&] {
      is_in_graph = executor().is_capturing_graph(call.stream);
      if (is_in_graph) return;
      tracker_.collect();
      if (!tracker_.queue.has_room()) tracker_.queue.resynchronise(call.stream);
      is_retry = tracker_.retry_window.takes(call);
      picked_ += is_retry && pick.task == Pick::kObserve ? 1 : 0;
      const bool is_due = is_retry || pick.task == Pick::kCheck;
      if (!is_due || !call.is_separable() || !tracker_.queue.has_room()) return;
      builder.emplace(tracker_.queue, call.stream).preserve(call);
      builder->toggle_clock();
    };
    const auto after_first_run = [&] {
      if (is_in_graph) return graph_shapes_.add(call, rerun);
      std::optional<OpCheck> gemm;
      if (builder && call.is_separable()) {
        builder->toggle_clock();
        gemm = checker_.check_again(*builder, call, rerun, pick.number, is_retry);
      }
      builder.reset();
      // Without `Rerun::keep`, reruns can be queued only during an identical call. So try after
      // each check.
      const auto confirm = [&, signature = checker_.signature_of(call)] {
        tracker_.confirm_with(call, signature, rerun);
      };
      confirm();
      if (gemm && checker_.run_probe(*gemm, rerun)) confirm();
      if (gemm && checker_.is_known_answer_due() && checker_.run_known_answer(*gemm, rerun))
        confirm();
    };
    const bool is_ready = lock && attempt(call, before_first_run);
    if (!first() || !is_ready) return;
    attempt(call, after_first_run);
    gate_->needs_next_calls = tracker_.needs_next_calls();
  }

  /// Runs a part of a check, and returns false if it was cut short. The first skipped check is
  /// warned of; any other error is a gap.
  template <class Work>
  bool attempt(const OpCall& call, Work&& work) noexcept {
    bool is_done = false;
    recorder_->guarded([&] {
      try {
        work();
        is_done = true;
      } catch (const CheckSkipped& why) {
        if (std::exchange(has_warned_, true)) return;
        warn(
            fmt::format("rank {}: a check of {} ({}) is skipped, since {}; the verdict's coverage "
                        "counts such cases",
                        shared_.identity.rank, call.name, call.shape(), why.what()));
      }
    });
    return is_done;
  }

  void allocate() {
    has_allocated_ = true;
    tracker_.queue.allocate(allocation_ == Allocation::kAtOnce ? 16 : 2);
    has_arena_ = !tracker_.queue.arena().empty();
    if (has_arena_) return;
    constexpr std::string_view kWhy = "nothing is verified: the job leaves no memory for it";
    warn(fmt::format("rank {}: {}", shared_.identity.rank, kWhy));
    recorder_->note_unwatched(kWhy);
  }

  /// The user's shares or else the plan's, as far as the control file has raised them.
  [[nodiscard]] VerifyShares shares_in(std::uint64_t step) const {
    const VerifyShares planned = shared_.budget.plan().verify;
    const auto share = [&](double own) {
      return shared_.control.verify(step, given_verify(shared_.config).value_or(own));
    };
    return {share(planned.gemms), share(planned.others)};
  }

  /// Returns how many operations the last step had.
  std::uint64_t begin_step(std::uint64_t step) {
    const VerifyShares shares = shares_in(step);
    if (shares.gemms > 0 && !recorder_->closed()) is_active_ = true;
    return gate_->sampler.begin_step(step, shares, given_verify(shared_.config).has_value(),
                                     shared_.inbox.take_anomaly());
  }

  /// Spends the share of the GEMMs in graphs on tests of their shapes.
  void test_graph_shapes(std::uint64_t step, Stream stream) {
    if (graph_shapes_.empty()) return;
    const double share = shares_in(step).gemms;
    // A test runs its GEMM twice, and so costs as much as two planned checks.
    const double rate = given_verify(shared_.config) ? OpSampler::rate_of(graph_work_.ops(), share)
                                                     : share * graph_work_.gemms() / 2;
    for (auto due = OpSampler::due_of(rate, step); due != 0 && tracker_.queue.has_room(); --due) {
      const OpCheck model = graph_shapes_.next(step, stream);
      attempt(model.call, [&] { graph_shapes_.test(model); });
      tracker_.confirm_with_copy(stream);
      model.rerun->release();
    }
  }

  void count_graph_ops() noexcept {
    tracker_.stats.seen += graph_work_.ops();
    tracker_.stats.graphed += graph_work_.ops();
  }

  void log_stats(std::uint64_t step) {
    tracker_.stats.step = step;
    tracker_.stats.picked = picked_.exchange(0);
    shared_.check_log.add(std::exchange(tracker_.stats, {}));
  }

  const std::shared_ptr<Recorder> recorder_;
  SharedState& shared_;
  const Allocation allocation_;
  const std::shared_ptr<OpGate> gate_ = std::make_shared<OpGate>();
  GraphWork graph_work_;
  MeanWork mean_work_[2];  ///< Of other operations, and of GEMMs.
  std::atomic<bool> is_active_ = false;
  std::atomic<bool> has_arena_ = false;
  std::atomic<std::uint64_t> picked_ = 0;

  std::atomic<bool> is_busy_ = false;  // It guards the rest.
  CheckTracker tracker_;
  OpChecker checker_{shared_, tracker_};
  GraphShapes graph_shapes_{checker_};
  bool has_allocated_ = false;
  int steps_ended_ = 0;
  bool has_warned_ = false;
};

}  // namespace sdcwatch::detail
