#pragma once

// The verifier runs a sample of the job's operations a second time, and compares the results on the
// device. docs/internals/walkthrough.md follows one operation through its parts:
//
//   op/       which operations are sampled, and what is known about each
//   check/    how a check is queued, and how its mismatch is confirmed and classified
//   passes/   the loops over matrices, which the CPU and the GPU share
//   graphs/   operations inside CUDA graphs
//   sms/      which of a GPU's SMs a confirmed mismatch comes from

#include <limits>
#include <sdcwatch/monitor/detail/record/recorder.hpp>
#include <sdcwatch/verify/detail/check/op_checker.hpp>
#include <sdcwatch/verify/detail/graphs/graph_captures.hpp>
#include <sdcwatch/verify/detail/op/op_sampler.hpp>
#include <sdcwatch/verify/detail/op/reentry_guard.hpp>
#include <sdcwatch/verify/detail/op/unreached_work.hpp>
#include <thread>

namespace sdcwatch::detail {

class GraphVerifier;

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
      if (picked.task == Pick::kCheck) picked.kind->meter.measure(CallWork{work});
      return true;
    };
    run(picked, stream, rerun, describe_and_measure, first);
    if (picked.site) recorder_->guarded([&] { measure(picked, [&] { return CallWork{work}; }); });
  }

  // The three parts of `watch`, for a hook that has kinds of its own, and meters them. Such a hook
  // holds a `ReentryGuard`.

  /// Decides what to do with an operation. It counts it, unless the hook has its `number` already.
  Pick pick(KernelKind& kind, Stream stream, std::optional<std::uint64_t> number = {}) noexcept {
    Pick pick{&kind};
    recorder_->guarded([&] {
      GraphDriver* graphs = executor().graphs();
      if (auto point = graphs != nullptr ? graphs->point_of(stream) : std::nullopt) {
        pick.task = Pick::kObserve;
        pick.site =
            std::make_shared<GraphSite>(GraphSite{.kind = &kind, .before = std::move(*point)});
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
  void run(const Pick& picked, Stream stream, Rerun& rerun, Describe&& describe, First&& first) {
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
    call.is_in_graph = picked.site != nullptr;
    bool is_described = false;
    recorder_->guarded([&] { is_described = describe(call); });
    if (picked.site) {
      const bool is_complete = jobs_own(is_described ? &call : nullptr) && is_described;
      picked.site->obstacle = call.obstacle;
      if (is_complete) recorder_->guarded([&] { complete(*picked.site, call, rerun); });
      return;
    }
    if (is_described) {
      const TryLock lock(is_busy_);
      verify(picked, call, rerun, [&] { return jobs_own(&call); }, static_cast<bool>(lock));
      return;
    }
    if (picked.task == Pick::kCheck) picked.kind->meter.note_failed(call.obstacle);
    jobs_own(nullptr);
  }

  /// Meters the operation, if this is a step for that. Only then is `work()` called. One that a
  /// graph captures must always be metered.
  template <class Work>
  void measure(const Pick& picked, Work&& work) {
    if (picked.site) {
      picked.site->work = work();
      captures_.add(std::move(*picked.site));
    } else if (picked.kind->is_metered()) {
      picked.kind->meter.measure(work());
    }
  }

  /// Gives the GPU its memory back until the step ends, unless a mismatch needs that. Call it
  /// before a graph is captured, where the job waits for the whole GPU anyway.
  void make_room() {
    const TryLock lock(is_busy_);
    if (!lock || !is_on_gpu() || tracker_.queue.arena().empty() || !free_arena()) return;
    ++tap_allocations_;
    if (GraphDriver* graphs = executor().graphs()) graphs->free_tap_memory();
  }

  /// From the end of this step, keeps the arena to half of the memory that the job does not need.
  /// `free_at_peak` is what would be free at the job's peak, beside the arena.
  void leave_room(double free_at_peak) noexcept { free_at_new_peak_ = free_at_peak; }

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
    fit_arena();
    // An optimizer's state is made in the first step, so a later one has the peak.
    if (!has_allocated_ && (!is_on_gpu() || steps_ended_ >= 3)) allocate();
    executor().on_own_device([&] { tracker_.end_step(stream); });
    tracker_.twins.begin_step(step + 1, has_arena_ && steps_ended_ >= 3);
    sampler_->watch_twins([&](const KernelKind& kind) { return tracker_.twins.watches(kind); });
    sampler_->await(tracker_.awaited());
    log_onsets(step);
    if (picked_ != 0 || tracker_.stats.nanoseconds != 0 || step % 64 == 0) log_stats(step);
    if (steps_ended_ == 8 || steps_ended_ == 32 || steps_ended_ % 256 == 0) log_kernels(step);
  }

  /// Waits a quarter of `close_timeout` at most for the checks that are queued, and for a sweep.
  /// If they end, the next verifier may have this one's memory.
  void close() override {
    const TryLock lock(is_busy_);
    if (!lock || !is_active_.exchange(false)) return;
    const ReentryGuard reentry;
    const auto deadline = std::chrono::steady_clock::now() + shared_.config.close_timeout / 4;
    do {
      await_checks(deadline);
    } while (std::chrono::steady_clock::now() < deadline && tracker_.advance_sweep());
    tracker_.end_sweep("no SM is named, since the job has ended first: run sdcwatch diagnose");
    tracker_.give_up();
    count_step(true);
    tracker_.twins.begin_step(0, false);
    sampler_->begin_step(0, {}, {});
    const std::uint64_t step = std::max(shared_.step.load(), shared_.config.first_step + 1) - 1;
    log_onsets(step);
    log_stats(step);
    log_kernels(step);
    if (!tracker_.queue.is_idle()) return;
    has_arena_ = is_arena_too_large_ = false;
    has_allocated_ = true;  // For good.
    tracker_.queue.release_memory();
  }

 private:
  friend GraphVerifier;

  static constexpr double kNoNewPeak = std::numeric_limits<double>::max();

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

  void await_checks(std::chrono::steady_clock::time_point deadline) {
    for (tracker_.collect();
         !tracker_.queue.is_idle() && std::chrono::steady_clock::now() < deadline;
         tracker_.collect())
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }

  /// Gives the site of a call that has just been captured all that its checks need.
  void complete(GraphSite& site, OpCall& call, Rerun& rerun) {
    if (!call.is_separable()) return;
    site.obstacle = Obstacle::kGraph;
    if (!captures_.is_followed(site.before.id)) return;
    const auto chain = executor().graphs()->chain_since(site.before, call.stream);
    if (chain) site.rerun = rerun.detach(call);
    if (!chain || !site.rerun || !call.is_portable) return;
    site.chain = *chain;
    site.call = std::make_unique<OpCall>(call);
    site.obstacle = Obstacle::kNone;
  }

  /// Runs `first()`, the job's own call, between the two halves of its check, which needs the lock.
  /// If it is `tapped`, a replay has made that call. Returns what has cut the check short.
  template <class First>
  Obstacle verify(const Pick& pick, OpCall& call, Rerun& rerun, First&& first, bool has_lock,
                  const TappedCall* tapped = nullptr) {
    std::optional<CheckQueue::Builder> builder;
    bool is_retry = false;
    bool is_due = false;
    const auto before_first_run = [&] {
      tracker_.collect();
      if (!tracker_.queue.has_room()) tracker_.queue.resynchronise(call.stream);
      is_retry = tracker_.retry_window.takes(call);
      picked_ += is_retry && pick.task == Pick::kObserve ? 1 : 0;
      is_due = is_retry || pick.task == Pick::kCheck;
      if ((!is_due && !pick.has_twin) || !tracker_.queue.has_room()) return;
      if (!call.is_separable()) return note_failed(call);
      builder.emplace(tracker_.queue, call.stream);
      if (tapped != nullptr) return builder->resume(*tapped);
      is_due ? builder->preserve(call) : builder->digest_operands(call);
      builder->toggle_clock();
    };
    const auto after_first_run = [&] {
      std::optional<OpCheck> gemm;
      if (builder && !call.is_separable()) {
        note_failed(call);
      } else if (builder) {
        if (builder->is_paused()) builder->toggle_clock();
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
    Obstacle obstacle = Obstacle::kNone;
    const bool is_ready = has_lock && attempt(call, before_first_run, obstacle);
    const bool is_complete = first();
    if (!is_complete && builder) note_failed(call);
    if (!is_complete || !is_ready) return obstacle;
    attempt(call, after_first_run, obstacle);
    sampler_->await(tracker_.awaited());
    return obstacle;
  }

  static void note_failed(const OpCall& call) { call.kind->meter.note_failed(call.obstacle); }

  /// Runs a part of a check, and returns false if it was cut short. The first check that
  /// is skipped for memory is warned of; any other error is a gap.
  template <class Work>
  bool attempt(const OpCall& call, Work&& work, Obstacle& obstacle) noexcept {
    bool is_done = false;
    recorder_->guarded([&] {
      try {
        work();
        is_done = true;
      } catch (const CheckSkipped& why) {
        if (call.kind != nullptr) call.kind->meter.note_failed(obstacle = why.obstacle);
        if (why.obstacle != Obstacle::kMemory || std::exchange(has_warned_, true)) return;
        warn(
            fmt::format("rank {}: a check of {} ({}) is skipped, since {}; the verdict's coverage "
                        "counts such cases",
                        shared_.identity.rank, call.name, call.shape(), why.what()));
      }
    });
    return is_done;
  }

  /// False if checks still use it after a short wait.
  bool free_arena() {
    await_checks(std::chrono::steady_clock::now() + std::chrono::milliseconds(100));
    if (!tracker_.queue.is_idle() || tracker_.holds_snapshot()) return false;
    has_arena_ = has_allocated_ = is_arena_too_large_ = false;
    tracker_.queue.free_arena();
    return true;
  }

  /// Frees the arena if the job's peak has come too near. `allocate` then makes a smaller one.
  void fit_arena() {
    if (const double free = free_at_new_peak_.exchange(kNoNewPeak); free != kNoNewPeak) {
      const auto held = static_cast<double>(tracker_.queue.arena().bytes());
      // The next arena gets less than half, so that a job that keeps growing seldom waits.
      const auto bytes = static_cast<std::uint64_t>(std::max(free + held, 0.0) * 3 / 8);
      most_bytes_ = bytes < kLeastSpareBytes ? 0 : bytes;
      is_arena_too_large_ = is_arena_too_large_ || held > std::max(free, 0.0);
    }
    if (is_arena_too_large_ && !free_arena() && !tracker_.holds_snapshot())
      has_arena_ = false;  // No check is added, so the next step can free it.
  }

  void allocate() {
    has_allocated_ = true;
    tracker_.queue.allocate(std::min(shared_.config.verify_bytes, most_bytes_),
                            allocation_ == Allocation::kAtOnce ? 16 : 2);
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
    const OpWork graphs = captures_.unfollowed();
    const auto graphed = static_cast<std::uint64_t>(graphs.ops);
    const double graphs_ns = model.time_of(graphs);
    if (is_logged) {
      seen_ += hooked.calls + graphed;
      graphed_ += graphed;
      unreached_.end_step(hooked.work_ns, graphs_ns);
    }
    return {hooked.calls + graphed, hooked.work_ns + graphs_ns};
  }

  void begin_step(std::uint64_t step) {
    const Allowance allowance{
        given_verify(shared_.config), shared_.budget.plan().verify_ns, shared_.config.budget / 10,
        [&](double own) { return shared_.control.verify(step, own); }, shared_.control.has_proof()};
    if (allowance.raise(allowance.given.value_or(allowance.blind)) > 0 && !recorder_->closed())
      is_active_ = true;
    sampler_->begin_step(step, allowance, shared_.inbox.take_anomaly());
  }

  void log_kernels(std::uint64_t step) {
    const auto log = [&](KernelEntry entry) {
      entry.step = step;
      shared_.check_log.add(std::move(entry));
    };
    sampler_->take_entries(log);
    unreached_.take_entries(log);
  }

  void log_onsets(std::uint64_t step) {
    sampler_->take_onsets(step, [&](const OnsetEntry& onset) { shared_.check_log.add(onset); });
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
  GraphCaptures captures_;
  UnreachedWork unreached_;
  std::atomic<std::uint64_t> seen_ = 0;
  std::atomic<std::uint64_t> graphed_ = 0;
  std::atomic<bool> is_active_ = false;
  std::atomic<bool> has_arena_ = false;
  std::atomic<double> free_at_new_peak_ = kNoNewPeak;
  std::atomic<std::uint64_t> picked_ = 0;

  std::atomic<bool> is_busy_ = false;  // It guards the rest.
  CheckTracker tracker_;
  OpChecker checker_{shared_, tracker_};
  bool has_allocated_ = false;
  bool is_arena_too_large_ = false;
  std::uint64_t most_bytes_ = UINT64_MAX;  ///< For the next arena.
  std::uint64_t steps_ended_ = 0;
  std::uint64_t tap_allocations_ = 1;
  std::uint64_t tap_stream_ = 0;  ///< The last whose replay had taps.
  bool has_warned_ = false;
  bool has_warned_of_graph_ = false;
};

}  // namespace sdcwatch::detail
