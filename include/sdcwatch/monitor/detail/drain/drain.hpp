#pragma once

// The background thread that moves records from the rings to the log. It does all the file I/O,
// so a stalled disk stalls nothing else, and it makes no CUDA call, which could break a capture.

#include <csignal>
#include <future>
#include <sdcwatch/detail/clock.hpp>
#include <sdcwatch/evidence/writer.hpp>
#include <sdcwatch/monitor/detail/control/run_marker.hpp>
#include <sdcwatch/monitor/detail/drain/aggregator.hpp>
#include <sdcwatch/monitor/detail/observe/forward_comparator.hpp>
#include <sdcwatch/monitor/detail/observe/overhead_meter.hpp>
#include <sdcwatch/monitor/detail/observe/sampling_hint.hpp>
#include <sdcwatch/monitor/detail/observe/step_timer.hpp>
#include <sdcwatch/monitor/detail/observe/watchdog.hpp>
#include <sdcwatch/monitor/detail/shared_state.hpp>
#include <thread>

namespace sdcwatch::detail {

class Drain {
 public:
  static void start(const std::shared_ptr<SharedState>& channel) {
    // The job's signal handlers must not run here, nor a file size limit kill the process.
    sigset_t all;
    sigset_t saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    try {
      std::thread([channel] { serve(*channel); }).detach();
    } catch (const std::system_error& error) {
      died(*channel, error.what());
    }
    pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  }

  /// Waits for the log to be closed, but no longer than the configured time.
  static void stop(SharedState& channel) {
    std::unique_lock lock(channel.mutex);
    channel.closing = true;
    channel.changed.notify_all();
    if (!channel.changed.wait_for(lock, channel.config.close_timeout,
                                  [&] { return channel.finished; })) {
      channel.drops.warn_once(DropCause::kWriteFailed, "the evidence disk does not answer");
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kShortestSleep{1};
  static constexpr std::chrono::milliseconds kTrickleSleep{16};
  static constexpr std::chrono::milliseconds kLongestSleep{32};
  static constexpr std::chrono::milliseconds kHostSleep{64};

  explicit Drain(SharedState& channel)
      : channel_(channel),
        host_(channel.ring.view()),
        folding_(channel.catalog, channel.config.log_bytes_per_step),
        writer_(
            channel.config.out, channel.identity, channel.config.max_log_bytes,
            [&channel](std::uint32_t index) { return channel.catalog.name(index); },
            [&channel](const char* why) { channel.drops.warn_once(DropCause::kWriteFailed, why); }),
        twins_(channel.catalog, channel.trials),
        pacer_(channel.catalog),
        vigil_(channel.calls),
        step_(channel.config.first_step) {
    if (channel.device) device_.emplace(channel.device->ring());
  }

  static void serve(SharedState& channel) noexcept {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "sdcwatch-drain");
#endif
    try {
      Drain(channel).run();
    } catch (const std::exception& error) {
      return died(channel, error.what());
    }
    finish(channel);
  }

  static void died(SharedState& channel, const char* why) noexcept {
    char line[512];
    std::snprintf(line, sizeof(line), "the thread that writes evidence has stopped (%s)", why);
    channel.drops.warn_once(DropCause::kWriteFailed, line);
    finish(channel);
  }

  static void finish(SharedState& channel) noexcept {
    const std::lock_guard lock(channel.mutex);
    channel.finished = true;
    channel.has_last_words = true;
    channel.changed.notify_all();
  }

  void run() {
    learn_groups();
    writer_.flush();  // A rank that hangs in its first step has still said who it is.
    channel_.control.start();
    announce_to_run(channel_.config.out, channel_.identity);
    Clock::time_point flushed = Clock::now();
    for (auto sleep = kShortestSleep; !closing_within(sleep);) {
      const bool asked = channel_.flush_wanted.exchange(false);
      const ExitCause ending = channel_.ending;
      const std::uint64_t records = pass();
      if (take_pulse(ending)) writer_.flush();
      if (ending != ExitCause::kNone) channel_.has_last_words = true;
      channel_.control.poll(std::max(channel_.step.load(), step_));
      const Clock::time_point now = Clock::now();
      // A job that is all NaN, or all mismatches, must not turn every pass into a write.
      const bool alarming = unusual_ && now - flushed >= channel_.config.flush_interval / 16;
      if (asked || proof_ || alarming || now - flushed >= channel_.config.flush_interval) {
        writer_.flush(asked || proof_);
        flushed = now;
        proof_ = unusual_ = false;
      }
      sleep = next_sleep(sleep, records);
    }
    await_device();
    pass();
    folding_.flush(kMaxStep, [this](const Record& record) { writer_.add(record); });
    if (const auto rest = device_overhead_.take()) writer_.add(*rest);
    take_pulse(ExitCause::kClosed);
    writer_.add(Timestamp{step_, unix_ms()});
    writer_.close();
    for (const std::future<void>& chore : chores_) chore.wait();
  }

  bool take_pulse(ExitCause ending) {
    if (channel_.identity.world_size == 1) return false;
    const std::optional<Heartbeat> heartbeat = vigil_.look(step_, ending);
    if (!heartbeat) return false;
    learn_groups();
    writer_.add(*heartbeat);
    return true;
  }

  /// Each wake-up takes a core from the job, so a trickle of records is left to gather.
  [[nodiscard]] std::chrono::milliseconds next_sleep(std::chrono::milliseconds last,
                                                     std::uint64_t records) const noexcept {
    const std::uint64_t capacity = channel_.config.ring_records;
    if (records > capacity / 8) return std::chrono::milliseconds(0);
    // Only through this thread does the host hear of a GPU's NaN, in time for a capture.
    if (!device_ && records <= capacity / 32)
      return std::clamp(2 * last, kShortestSleep, kHostSleep);
    if (records > capacity / 128) return kShortestSleep;
    return std::clamp(2 * last, kShortestSleep, records != 0 ? kTrickleSleep : kLongestSleep);
  }

  bool closing_within(std::chrono::milliseconds time) {
    std::unique_lock lock(channel_.mutex);
    return channel_.changed.wait_for(lock, time, [this] { return channel_.closing; });
  }

  /// The streams may be stuck behind a collective, so this waits for half the time to close.
  void await_device() {
    const Clock::time_point deadline = Clock::now() + channel_.config.close_timeout / 2;
    while (channel_.device && channel_.device->unfinished() != 0) {
      if (Clock::now() >= deadline) {
        return channel_.drops.add(DropCause::kNotRecorded,
                                  "scans were still queued on the GPU at close",
                                  channel_.device->unfinished());
      }
      pass();
      std::this_thread::sleep_for(kShortestSleep);
    }
  }

  std::uint64_t pass() {
    ++channel_.passes;
    report_losses();
    const auto take = [this](const Record& record) { accept(record, !device_); };
    std::uint64_t records = host_.read(take);
    if (device_) {
      records += device_->read([&](const Record& record) {
        if (record.label.kind == Kind::kStep) host_.read(take);  // They belong before the mark.
        if (record.label.step >= channel_.void_before) channel_.control.cues().observe(record);
        accept(record, true);
      });
    }
    write_trials();
    report_losses();
    do_chores();
    return records;
  }

  void write_trials() {
    for (const CheckLog::Item& item : channel_.trials.take()) {
      std::visit([this](const auto& entry) { writer_.add(entry); }, item);
      const auto* trial = std::get_if<CheckEntry>(&item);
      unusual_ = unusual_ || (trial != nullptr && trial->outcome != CheckOutcome::kAgreed);
      if (const auto* effort = std::get_if<VerifyStats>(&item))
        verifying_ns_ += effort->nanoseconds;
    }
  }

  /// At a step's end, so that a mismatch is weighed along with the trials around it.
  void act_on_proofs() {
    for (Proof& proof : channel_.trials.take_proofs()) {
      writer_.note_proof(proof.step);
      channel_.control.add(std::move(proof));
    }
  }

  void do_chores() {
    std::unique_lock lock(channel_.mutex);
    const auto chores = std::exchange(channel_.chores, {});
    const auto checkpoints = std::exchange(channel_.checkpoints, {});
    lock.unlock();
    for (const CheckpointEntry& checkpoint : checkpoints) writer_.add(checkpoint);
    if (!checkpoints.empty()) writer_.flush();
    // Each on a thread, since this one must not be late in reading of a stop.
    for (const auto& chore : chores) chores_.push_back(std::async(chore));
  }

  /// `is_timed` if it was made by the clock that steps are.
  void follow(const Record& record, bool is_timed) {
    const Label& label = record.label;
    if (is_timed) pacer_.observe(record);
    if (label.kind == Kind::kUnscanned)
      pacer_.note_untimed(label.group, record.result.totals.count);
    if (!device_) return;  // The hooks know how far the host is.
    if (label.kind == Kind::kInput || label.kind == Kind::kReach)
      channel_.calls.move(label, CollectiveStage::kInside);
    if (label.kind == Kind::kOutput || label.kind == Kind::kLeave)
      channel_.calls.move(label, CollectiveStage::kLeft);
  }

  void accept(const Record& record, bool is_timed) {
    const Label& label = record.label;
    follow(record, is_timed);
    if (label.kind >= Kind::kReach) return;
    if ((label.kind <= Kind::kOutput || label.kind == Kind::kForwardDigest) &&
        label.step < channel_.void_before) {
      return channel_.drops.add(DropCause::kNotRecorded,
                                "a communicator was aborted with scans queued");
    }
    if (label.kind == Kind::kForwardDigest) {
      if (dropped() != reported_[static_cast<int>(DropCause::kRingFull)]) report_losses();
      if (label.step < channel_.twins_whole_from) twins_.distrust(label.step);
      return twins_.add(record);
    }
    if (label.group >= groups_.size() || label.kind == Kind::kStep) learn_groups();
    if (label.kind == Kind::kStep) {
      step_ = label.step + 1;
      twins_.end_step(label.step);
      write_trials();
      act_on_proofs();
      note_moment(label.step);
      vigil_.end_step();
      if (const auto pace = pacer_.end_step(record, static_cast<std::uint64_t>(record.factor)))
        writer_.add(*pace);
      if (device_) log_overhead(record);
      channel_.drained_steps = step_;
    }
    proof_ = proof_ || (label.kind == Kind::kDistance && record.result.totals.count != 0);
    unusual_ = unusual_ || record.result.totals.nan_count != 0;
    if ((label.flags & kScaled) == 0) return keep(record);
    Record unscaled;
    std::memcpy(&unscaled, &record, record.bytes_in_use());
    unscaled.result.totals.moments.divide(record.factor);
    keep(unscaled);
  }

  void log_overhead(const Record& mark) {
    PartTimes totals{};
    std::copy_n(mark.result.histogram, kCostParts, totals.begin());
    totals[static_cast<std::size_t>(CostPart::kVerifying)] += verifying_ns_;
    if (const auto entry = device_overhead_.end_step(mark.label.step, mark.time_ns, totals))
      writer_.add(*entry);
  }

  void note_moment(std::uint64_t step) {
    const Clock::time_point now = Clock::now();
    if (now < next_moment_) return;
    next_moment_ = now + std::chrono::minutes(1);
    writer_.add(Timestamp{step, unix_ms()});
  }

  void keep(const Record& record) {
    if (const auto order = scent_.observe(record)) channel_.scent = *order + 1;
    folding_.add(record, groups_.at(record.label.group),
                 [this](const Record& kept) { writer_.add(kept); });
  }

  void learn_groups() {
    for (const GroupEntry& group : channel_.catalog.groups_from(groups_.size())) {
      writer_.add(group);
      groups_.push_back(group);
    }
  }

  [[nodiscard]] std::uint64_t dropped() const {
    return host_.dropped() + channel_.trials.dropped() + (device_ ? device_->dropped() : 0);
  }

  /// What is new happened after the last look, and by the step that the host has now reached.
  void report_losses() {
    const std::uint64_t host_step = channel_.step;
    for (const DropCause cause :
         {DropCause::kRingFull, DropCause::kNotRecorded, DropCause::kForkedChild}) {
      const std::uint64_t total =
          cause == DropCause::kRingFull ? dropped() : channel_.drops.count(cause);
      std::uint64_t& reported = reported_[static_cast<int>(cause)];
      if (total <= reported) continue;
      if (cause == DropCause::kRingFull) {
        channel_.drops.warn_once(cause,
                                 "the ring is full, so records are dropped (see ring_records)");
      }
      // Where graphs count the steps, the host's count lags.
      const std::uint64_t last = std::max(channel_.step.load(), step_);
      writer_.add(Drop{cause, total - reported, std::min(looked_at_, step_), last});
      if (cause == DropCause::kRingFull) twins_.distrust(last);
      reported = total;
    }
    looked_at_ = std::max(host_step, step_);
  }

  SharedState& channel_;
  RingReader host_;
  std::optional<RingReader> device_;
  Aggregator folding_;
  LogWriter writer_;
  std::vector<std::future<void>> chores_;
  ForwardComparator twins_;
  StepTimer pacer_;
  Watchdog vigil_;
  SamplingHint scent_;
  OverheadMeter device_overhead_{true};
  std::uint64_t verifying_ns_ = 0;
  std::vector<GroupEntry> groups_;
  std::uint64_t reported_[DropCounters::kCauses] = {};
  std::uint64_t step_;
  std::uint64_t looked_at_ = step_;
  Clock::time_point next_moment_;
  bool proof_ = false;
  bool unusual_ = false;
};

}  // namespace sdcwatch::detail
