#pragma once

#include <sdcwatch/monitor/detail/drain/drain.hpp>
#include <sdcwatch/monitor/detail/record/collective_recorder.hpp>
#include <sdcwatch/monitor/detail/record/lineage_recorder.hpp>

namespace sdcwatch::detail {

/// The verifier as the recorder sees it. It is an interface so that this folder needs no verifier.
class StepFollower {
 public:
  virtual ~StepFollower() = default;
  /// Adds the operations of the step that is ending, before the next one is planned.
  virtual void count_operations(Demand& demand) = 0;
  virtual void end_step(Stream stream) = 0;
  virtual void close() = 0;
};

/// What stands behind a `Monitor`, and what every hook holds. It starts and stops the drain, ends
/// the steps, and shields the job from errors; `tensors()`, `collectives()` and `lineage()` make
/// the records.
///
/// Thread-safe. Its calls throw, so hooks make them inside `guarded`.
class Recorder {
 public:
  /// `completed` has been through `with_environment`. `device` is null on a CPU.
  Recorder(const Config& completed, std::shared_ptr<Device> device, const CostModel& model)
      : shared_(std::make_shared<SharedState>(completed, std::move(device), model)),
        tensors_(*shared_),
        collectives_(*shared_, tensors_),
        lineage_(*shared_, tensors_) {
    Drain::start(shared_);
  }

  [[nodiscard]] TensorRecorder& tensors() noexcept { return tensors_; }
  [[nodiscard]] CollectiveRecorder& collectives() noexcept { return collectives_; }
  [[nodiscard]] LineageRecorder& lineage() noexcept { return lineage_; }
  [[nodiscard]] SharedState& shared() const noexcept { return *shared_; }
  /// It keeps the shared state alive, for a signal handler.
  [[nodiscard]] std::shared_ptr<DrainHandle> drain() const { return {shared_, &shared_->drain}; }

  [[nodiscard]] bool closed() const noexcept { return closed_; }
  /// Whether this process is a forked child of the one that made the recorder.
  [[nodiscard]] bool forked() const noexcept { return forks_ != generation_; }

  /// Throws if there is one already.
  void set_follower(const std::shared_ptr<StepFollower>& follower) {
    const std::lock_guard lock(mutex_);
    if (!follower_.expired()) throw ConfigError("a monitor may have one verifier");
    follower_ = follower;
  }
  [[nodiscard]] std::shared_ptr<StepFollower> follower() {
    const std::lock_guard lock(mutex_);
    return follower_.lock();
  }

  /// Runs a hook's work, and turns what it throws into a gap. It runs nothing once the monitor is
  /// closed, or in a forked child.
  template <class Work>
  void guarded(Work&& work) noexcept {
    if (closed_.load(std::memory_order_relaxed)) return;
    if (forked()) {
      return shared_->drops.add(
          DropCause::kForkedChild,
          "a forked child uses its parent's monitor, and needs one of its own");
    }
    try {
      work();
    } catch (const std::exception& error) {
      shared_->drops.add(DropCause::kNotRecorded, error.what());
    } catch (...) {  // The job's own callables run here too.
      shared_->drops.add(DropCause::kNotRecorded, "a callback has thrown");
    }
  }

  /// Has the verdict show a gap, with the first 255 bytes of `what` as its text.
  void note_unwatched(std::string_view what) {
    Record note{};
    note.label =
        tensors_.label(what.substr(0, kMaxTextBytes), Kind::kUnwatched, Dtype::kFloat32, {});
    shared_->ring.try_push(note);
  }

  /// Call it when a communicator is aborted. See `CollectiveRecorder::distrust_queued_scans`.
  void note_abort() noexcept {
    if (!forked()) collectives_.distrust_queued_scans();
  }

  /// Plans the next step, and marks the end of this one in the ring, in the order of `stream`.
  void end_step(Stream stream) {
    const Stopwatch timed(shared_->account(CostPart::kOther));
    const std::uint64_t step = end_step_on_host(stream);
    if (shared_->device) {
      shared_->device->end_step(step, stream);
      if (shared_->device->counts_steps() && shared_->device->is_capturing_graph(stream))
        ++captured_steps_;
      return;
    }
    Record mark{};
    mark.label.kind = Kind::kStep;
    mark.label.step = step;
    if (collectives_.has_peers()) mark.factor = static_cast<double>(starved_ns());
    mark.time_ns = steady_ns();
    shared_->ring.try_push(mark);
  }

  /// How many ends of steps CUDA graphs have captured.
  [[nodiscard]] std::uint64_t captured_steps() const noexcept { return captured_steps_; }

  /// The host's part of a step that a replay ends. That of the capture stands for the first replay.
  void end_replayed_step(Stream stream) {
    if (replayed_steps_ < captured_steps_) {
      ++replayed_steps_;
    } else {
      const Stopwatch timed(shared_->account(CostPart::kOther));
      end_step_on_host(stream);
    }
    report_proofs();
  }

  /// Calls `Config::on_proof`.
  void report_proofs() {
    if (!shared_->config.on_proof) return;
    for (const Proof& proof : shared_->control.take_proofs())
      guarded([&] { shared_->config.on_proof(proof); });
  }

  /// Closes the monitor and throws if the GPU was reset. After a `cudaDeviceReset`, a launch would
  /// write to memory that may now be the job's.
  void require_device() {
    if (!shared_->device || !shared_->device->was_reset()) return;
    constexpr const char* kWhy = "the GPU was reset, so its monitor has closed";
    shared_->drops.add(DropCause::kNotRecorded, kWhy);
    close();
    throw Error(kWhy);
  }

  /// Ends the log. It waits for the GPU and the disk, but no longer than `close_timeout` allows.
  void close() noexcept {
    if (forked()) return;
    guarded([&] {
      if (const auto verifier = follower()) verifier->close();
    });
    guarded([&] {
      collectives_.record_unscanned();
      const std::lock_guard lock(mutex_);
      if (const auto rest = host_overhead_.take()) shared_->check_log.add(*rest);
    });
    if (!closed_.exchange(true) && !shared_->drain.stop(shared_->config.close_timeout))
      shared_->drops.warn_once(DropCause::kWriteFailed, kDiskHangs);
  }

 private:
  static constexpr const char* kDiskHangs = "the evidence disk does not answer";

  std::uint64_t end_step_on_host(Stream stream) {
    const std::shared_ptr<StepFollower> verifier = follower();
    const Plan plan = plan_next_step(verifier.get());
    if (verifier) guarded([&] { verifier->end_step(stream); });
    collectives_.end_step(stream, plan);
    const std::uint64_t step = tensors_.end_step();
    time_step(step);
    return step;
  }

  Plan plan_next_step(StepFollower* verifier) {
    const double collective_ns = collectives_.demand_ns();
    shared_->budget.note([&](Demand& demand) {
      demand.collective_ns = collective_ns;
      demand.has_graphs = shared_->device && shared_->device->has_graphs();
      if (verifier != nullptr) verifier->count_operations(demand);
    });
    return shared_->budget.end_step(shared_->control.scans_all(shared_->step + 1));
  }

  /// Logs the host's overhead. It also warns if the drain has stalled, which the drain cannot do.
  void time_step(std::uint64_t step) {
    const std::lock_guard lock(mutex_);
    const auto now = std::chrono::steady_clock::now();
    shared_->control.note_step(now - std::exchange(step_began_, now));
    const std::uint64_t rounds = shared_->drain.rounds();
    if (std::exchange(drain_rounds_, rounds) != rounds) drain_seen_at_ = now;
    if (now - drain_seen_at_ > 3 * shared_->config.close_timeout)
      shared_->drops.warn_once(DropCause::kWriteFailed, kDiskHangs);

    PartTimes totals{};
    std::ranges::copy(shared_->host_ns, totals.begin());
    if (const auto entry = host_overhead_.end_step(step, steady_ns(), totals))
      shared_->check_log.add(*entry);
  }

  const std::shared_ptr<SharedState> shared_;
  TensorRecorder tensors_;
  CollectiveRecorder collectives_;
  LineageRecorder lineage_;
  const std::atomic<std::uint32_t>& forks_ = fork_generation();
  const std::uint32_t generation_ = forks_;
  std::atomic<bool> closed_ = false;
  std::atomic<std::uint64_t> captured_steps_ = 0;
  std::atomic<std::uint64_t> replayed_steps_ = 0;  ///< Up to that.

  std::mutex mutex_;  // It guards the rest.
  OverheadMeter host_overhead_{false};
  std::uint64_t drain_rounds_ = 0;
  std::chrono::steady_clock::time_point drain_seen_at_ = std::chrono::steady_clock::now();
  std::chrono::steady_clock::time_point step_began_ = drain_seen_at_;
  std::weak_ptr<StepFollower> follower_;
};

}  // namespace sdcwatch::detail
