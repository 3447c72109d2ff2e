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
#include <sdcwatch/verify/detail/op/op_sampler.hpp>
#include <sdcwatch/verify/detail/op/reentry_guard.hpp>
#include <sdcwatch/verify/detail/op/unreached_work.hpp>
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
  [[nodiscard]] const std::shared_ptr<OpSampler>& sampler() const noexcept { return sampler_; }
  [[nodiscard]] UnreachedWork& unreached() noexcept { return unreached_; }
  /// Call it when the job may have begun to recompute inside compiled code. See Note [Twins].
  void seek_twins() { tracker_.twins.seek(); }
  /// False while the share is 0.
  [[nodiscard]] bool is_active() const noexcept { return is_active_; }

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
    const Pick picked = pick(is_gemm ? gemms_ : others_, stream);
    OpWork work{1};
    const auto describe_and_measure = [&](OpCall& call) {
      if (!describe(call)) return false;
      work = call.work();
      if (picked.task == Pick::kCheck) picked.kind->meter.measure({work});
      return true;
    };
    run(picked, stream, rerun, describe_and_measure, first);
    if (picked.is_in_graph) graph_work_.add(is_gemm, work);
  }

  // The three parts of `watch`, for a hook that has kinds of its own, and meters them. Such a hook
  // holds a `ReentryGuard`.

  /// Decides what to do with an operation. It counts it, unless the hook has its `number` already.
  Pick pick(KernelKind& kind, Stream stream, std::optional<std::uint64_t> number = {}) noexcept {
    Pick pick{&kind};
    recorder_->guarded([&] {
      if (executor().is_capturing_graph(stream)) {
        pick = {&kind, kind.is_gemm && is_active_ ? Pick::kObserve : Pick::kNothing, 0, true};
        return;
      }
      pick.number = number ? *number : sampler_->count(kind);
      if (sampler_->is_picked(kind, pick.number, recorder_->tensors().order()) && has_arena_) {
        pick.task = Pick::kCheck;
        ++picked_;
      } else if (sampler_->is_awaited(kind)) {
        pick.task = Pick::kObserve;
      }
      pick.has_twin =
          has_arena_ && tracker_.twins.wants(kind, pick.number, pick.task == Pick::kCheck);
      if (pick.has_twin && !pick) pick.task = Pick::kObserve;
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
    call.kind = picked.kind;
    bool is_described = false;
    recorder_->guarded([&] { is_described = describe(call); });
    if (is_described) return verify(picked, call, rerun, [&] { return jobs_own(&call); });
    if (picked.task == Pick::kCheck) picked.kind->meter.note_failed(call.obstacle);
    jobs_own(nullptr);
  }

  /// Meters the operation, if this is a step for that. Only then is `work()` called.
  template <class Work>
  void measure(Pick picked, Work&& work) {
    if (picked.is_in_graph) return graph_work_.add(picked.kind->is_gemm, work().work);
    if (picked.kind->is_metered()) picked.kind->meter.measure(work());
  }

  void count_operations(Demand& demand) override {
    const OpSampler::Totals step = count_step(is_active_);
    demand.operations += static_cast<double>(step.calls);
    demand.operations_ns += step.work_ns;
    demand.forward_digests += tracker_.twins.work();
  }

  void end_step(Stream stream) override {
    const ReentryGuard reentry;
    const TryLock lock(is_busy_);
    if (!lock) return;
    const std::uint64_t step = shared_.step;
    const Stopwatch timed(shared_.account(CostPart::kVerifying));
    const bool was_active = is_active_;
    begin_step(step + 1);
    if (!was_active) return sampler_->take_entries([](const KernelEntry& /*unwatched*/) {});
    ++steps_ended_;
    if (executor().is_capturing_graph(stream)) return;
    // An optimizer's state is made in the first step, so a later one has the peak.
    if (!has_allocated_ && (!is_on_gpu() || steps_ended_ >= 3)) allocate();
    executor().on_own_device([&] {
      if (has_arena_) test_graph_shapes(step, stream);
      tracker_.end_step(stream);
    });
    tracker_.twins.begin_step(step + 1, has_arena_ && steps_ended_ >= 3);
    sampler_->watch_twins([&](const KernelKind& kind) { return tracker_.twins.watches(kind); });
    sampler_->await(tracker_.awaited());
    if (picked_ != 0 || tracker_.stats.nanoseconds != 0 || step % 64 == 0) log_stats(step);
    if (steps_ended_ == 8 || steps_ended_ == 32 || steps_ended_ % 256 == 0) log_kernels(step);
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
    count_step(true);
    tracker_.twins.begin_step(0, false);
    sampler_->begin_step(0, {}, {});
    const std::uint64_t step = std::max(shared_.step.load(), shared_.config.first_step + 1) - 1;
    log_stats(step);
    log_kernels(step);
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
    bool is_due = false;
    const auto before_first_run = [&] {
      is_in_graph = executor().is_capturing_graph(call.stream);
      if (is_in_graph) return;
      tracker_.collect();
      if (!tracker_.queue.has_room()) tracker_.queue.resynchronise(call.stream);
      is_retry = tracker_.retry_window.takes(call);
      picked_ += is_retry && pick.task == Pick::kObserve ? 1 : 0;
      is_due = is_retry || pick.task == Pick::kCheck;
      if ((!is_due && !pick.has_twin) || !tracker_.queue.has_room()) return;
      if (!call.is_separable()) return note_failed(call);
      builder.emplace(tracker_.queue, call.stream);
      is_due ? builder->preserve(call) : builder->digest_operands(call);
      builder->toggle_clock();
    };
    const auto after_first_run = [&] {
      if (is_in_graph) return graph_shapes_.add(call, rerun);
      std::optional<OpCheck> gemm;
      if (builder && !call.is_separable()) {
        note_failed(call);
      } else if (builder) {
        builder->toggle_clock();
        if (is_due) gemm = checker_.check_again(*builder, call, rerun, pick, is_retry);
        if (!is_due) checker_.digest_alone(*builder, call, rerun, pick);
      }
      builder.reset();
      // Without `Rerun::keep`, reruns can be queued only during an identical call. So try after
      // each check.
      const auto confirm = [&, signature = checker_.signature_of(call)] {
        tracker_.confirm_with(call, signature, rerun);
      };
      confirm();
      call.kind = nullptr;  // The job's call is checked, whatever becomes of the tests after it.
      if (gemm && checker_.run_probe(*gemm, rerun)) confirm();
      if (gemm && checker_.is_known_answer_due() && checker_.run_known_answer(*gemm, rerun))
        confirm();
    };
    const bool is_ready = lock && attempt(call, before_first_run);
    const bool is_complete = first();
    if (!is_complete && builder) note_failed(call);
    if (!is_complete || !is_ready) return;
    attempt(call, after_first_run);
    sampler_->await(tracker_.awaited());
  }

  static void note_failed(const OpCall& call) { call.kind->meter.note_failed(call.obstacle); }

  /// Runs a part of a check, and returns false if it was cut short. The first check that
  /// is skipped for memory is warned of; any other error is a gap.
  template <class Work>
  bool attempt(const OpCall& call, Work&& work) noexcept {
    bool is_done = false;
    recorder_->guarded([&] {
      try {
        work();
        is_done = true;
      } catch (const CheckSkipped& why) {
        if (call.kind != nullptr) call.kind->meter.note_failed(why.obstacle);
        if (why.obstacle != Obstacle::kMemory || std::exchange(has_warned_, true)) return;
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

  /// Takes the counts of the step that is ending, and returns its work.
  OpSampler::Totals count_step(bool is_logged) {
    const CostModel& model = shared_.budget.model();
    const OpSampler::Totals hooked = sampler_->end_step(model);
    const GraphWork::Work graphs = graph_work_.end_step();
    const double graphs_ns = model.time_of(graphs.gemms) + model.time_of(graphs.others);
    if (is_logged) {
      seen_ += hooked.calls + graphs.calls();
      graphed_ += graphs.calls();
      unreached_.end_step(hooked.work_ns, graphs_ns);
    }
    return {hooked.calls + graphs.calls(), hooked.work_ns + graphs_ns};
  }

  void begin_step(std::uint64_t step) {
    const Allowance allowance{given_verify(shared_.config), shared_.budget.plan().verify_ns,
                              shared_.config.budget / 10,
                              [&](double own) { return shared_.control.verify(step, own); }};
    if (allowance.raise(allowance.given.value_or(allowance.blind)) > 0 && !recorder_->closed())
      is_active_ = true;
    const CostModel& model = shared_.budget.model();
    const GraphWork::Work captured = graph_work_.end_step();
    const OpWork& gemms = captured.gemms;
    std::optional<KindDemand> graphs;
    if (gemms.ops > 0) graphs = {model.time_of(gemms), model.time_to_verify(gemms, true)};
    const double share =
        sampler_->begin_step(step, allowance, shared_.inbox.take_anomaly(), graphs);
    // A test runs its GEMM twice, and so costs as much as two planned checks.
    graph_rate_ =
        allowance.given ? OpSampler::rate_of(captured.calls(), share) : share * gemms.ops / 2;
  }

  /// Spends the share of the GEMMs in graphs on tests of their shapes.
  void test_graph_shapes(std::uint64_t step, Stream stream) {
    if (graph_shapes_.empty()) return;
    for (auto due = OpSampler::due_of(graph_rate_, step); due != 0 && tracker_.queue.has_room();
         --due) {
      const OpCheck model = graph_shapes_.next(step, stream);
      attempt(model.call, [&] { graph_shapes_.test(model); });
      tracker_.confirm_with_copy(stream);
      model.rerun->release();
    }
  }

  void log_kernels(std::uint64_t step) {
    const auto log = [&](KernelEntry entry) {
      entry.step = step;
      shared_.check_log.add(std::move(entry));
    };
    sampler_->take_entries(log);
    unreached_.take_entries(log);
  }

  void log_stats(std::uint64_t step) {
    tracker_.stats.step = step;
    tracker_.stats.seen = seen_.exchange(0);
    tracker_.stats.graphed = graphed_.exchange(0);
    tracker_.stats.picked = picked_.exchange(0);
    shared_.check_log.add(std::exchange(tracker_.stats, {}));
  }

  const std::shared_ptr<Recorder> recorder_;
  SharedState& shared_;
  const Allocation allocation_;
  const std::shared_ptr<OpSampler> sampler_ = std::make_shared<OpSampler>();
  /// For hooks that learn of an operation only when it is due.
  KernelKind gemms_{"GEMMs", true, KernelKind::Metering::kOnChecks};
  KernelKind others_{"other operations", false, KernelKind::Metering::kOnChecks};
  GraphWork graph_work_;
  UnreachedWork unreached_;
  std::atomic<std::uint64_t> seen_ = 0;
  std::atomic<std::uint64_t> graphed_ = 0;
  std::atomic<bool> is_active_ = false;
  std::atomic<bool> has_arena_ = false;
  std::atomic<std::uint64_t> picked_ = 0;

  std::atomic<bool> is_busy_ = false;  // It guards the rest.
  CheckTracker tracker_;
  OpChecker checker_{shared_, tracker_};
  GraphShapes graph_shapes_{checker_};
  bool has_allocated_ = false;
  std::uint64_t steps_ended_ = 0;
  double graph_rate_ = 0;  ///< Tests of the graphs' shapes in a step.
  bool has_warned_ = false;
};

}  // namespace sdcwatch::detail
