#pragma once

#include <csignal>
#include <future>
#include <sdcwatch/monitor/detail/drain/aggregator.hpp>
#include <sdcwatch/monitor/detail/drain/record_source.hpp>
#include <sdcwatch/monitor/detail/observe/forward_comparator.hpp>
#include <sdcwatch/monitor/detail/observe/loggers.hpp>
#include <sdcwatch/monitor/detail/observe/replica_sums.hpp>
#include <sdcwatch/monitor/detail/observe/sampling_hint.hpp>
#include <sdcwatch/monitor/detail/observe/watchdog.hpp>
#include <thread>

namespace sdcwatch::detail {

/// The background thread that moves records from the rings to the log. In each *round* it reads the
/// rings, hands the records to its observers, polls the control file and flushes if that is due.
///
/// It does all the file I/O, so a stalled disk stalls nothing else. It makes no CUDA call, since
/// one could break a graph capture in another thread. If it dies, the job goes on with a gap.
/// It never reads the environment, which the job may be changing.
class Drain {
 public:
  /// Starts the thread, which is detached. `DrainHandle::stop` ends it.
  static void start(const std::shared_ptr<SharedState>& shared) {
    // The job's signal handlers must not run here, nor a file size limit kill the process.
    sigset_t all;
    sigset_t saved;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &saved);
    try {
      std::thread([shared] { serve(*shared); }).detach();
    } catch (const std::system_error& error) {
      report_death(*shared, error.what());
    }
    pthread_sigmask(SIG_SETMASK, &saved, nullptr);
  }

 private:
  using Milliseconds = std::chrono::milliseconds;
  using Observers = std::vector<std::unique_ptr<Observer>>;

  static constexpr Milliseconds kShortestSleep{1};
  static constexpr Milliseconds kTrickleSleep{16};
  static constexpr Milliseconds kLongestSleep{32};
  static constexpr Milliseconds kHostSleep{64};

  explicit Drain(SharedState& shared)
      : shared_(shared), handle_(shared.drain), log_(shared), source_(shared, log_) {}

  /// The comparator adds to the check log, so it comes first. The aggregator writes the mark of a
  /// step, which must follow that step's entries, so it comes last.
  Observers make_observers() {
    return observers_of<ForwardComparator, CheckLogger, ClockLogger, Watchdog, StepTimingLogger,
                        DeviceOverheadLogger, SamplingHint, Aggregator>();
  }

  template <class... Types>
  Observers observers_of() {
    Observers observers;
    (observers.push_back(std::make_unique<Types>(shared_, log_)), ...);
    return observers;
  }

  static void serve(SharedState& shared) noexcept {
#ifdef __linux__
    pthread_setname_np(pthread_self(), "sdcwatch-drain");
#endif
    try {
      Drain(shared).run();
    } catch (const std::exception& error) {
      return report_death(shared, error.what());
    }
    shared.drain.finish();
  }

  static void report_death(SharedState& shared, const char* why) noexcept {
    char line[512];
    std::snprintf(line, sizeof(line), "the thread that writes evidence has stopped (%s)", why);
    shared.drops.warn_once(DropCause::kWriteFailed, line);
    shared.drain.finish();
  }

  void run() {
    shared_.control.start();
    log_.define_new_groups();
    log_.writer().flush();  // A rank that hangs in its first step has still said who it is.
    shared_.announcement.write();
    for (auto sleep = kShortestSleep; !handle_.is_stopped_within(sleep);) {
      if (handle_.is_flush_requested_.exchange(false)) log_.flush_durably();
      const ExitCause exit = handle_.exit_cause_;
      const std::uint64_t records = round(exit);
      if (exit != ExitCause::kNone) handle_.is_exit_logged_ = true;
      shared_.control.poll(source_.latest_step());
      log_.flush_if_due();
      sleep = next_sleep(sleep, records);
    }
    await_device();
    round(ExitCause::kClosed);
    log_.writer().close(handle_.has_crashed_);
    for (const std::future<void>& task : io_tasks_) task.wait();
  }

  /// Returns the number of records that it read.
  std::uint64_t round(ExitCause exit) {
    ++handle_.rounds_;
    DrainHandle::Work work = handle_.take_work();  // First, so that its entries follow their step.
    const std::uint64_t records = source_.read([this](const Record& record) {
      if (record.label.kind != Kind::kStep) {
        for (const auto& observer : observers_) observer->observe(record);
        replica_sums_.observe(record);
        return;
      }
      log_.define_new_groups();
      for (const auto& observer : observers_) observer->end_step(record);
      replica_sums_.end_step();
      log_.end_step();
      handle_.first_unread_step_ = record.label.step + 1;
    });
    for (const auto& observer : observers_) observer->end_round(exit);
    do_posted(work);
    return records;
  }

  void do_posted(DrainHandle::Work& work) {
    for (LineageEntry& entry : work.lineage) {
      if (auto* weights = std::get_if<WeightsEntry>(&entry)) replica_sums_.compare(*weights);
      std::visit([this](const auto& typed) { log_.writer().add(typed); }, entry);
    }
    if (!work.lineage.empty()) {
      log_.writer().flush();
      handle_.note_written(work.lineage.size());
    }
    // Each task has a thread of its own, since the drain must not be late in reading of a stop.
    for (const auto& task : work.io_tasks) io_tasks_.push_back(std::async(task));
  }

  /// Sleeps less as the ring fills. Each wake-up takes a core from the job, so a trickle of records
  /// is left to gather. A GPU's are read sooner, so that its NaN is seen in time for a capture.
  [[nodiscard]] Milliseconds next_sleep(Milliseconds last, std::uint64_t records) const noexcept {
    const std::uint64_t capacity = shared_.config.ring_records;
    if (records > capacity / 8) return Milliseconds(0);
    if (!shared_.device && records <= capacity / 32)
      return std::clamp(2 * last, kShortestSleep, kHostSleep);
    if (records > capacity / 128) return kShortestSleep;
    return std::clamp(2 * last, kShortestSleep, records != 0 ? kTrickleSleep : kLongestSleep);
  }

  /// Waits for the scans that are queued on the GPU. They may be stuck behind a collective, so it
  /// gives up after half of `close_timeout`.
  void await_device() {
    const auto deadline = std::chrono::steady_clock::now() + shared_.config.close_timeout / 2;
    while (shared_.device && shared_.device->unfinished() != 0) {
      if (std::chrono::steady_clock::now() >= deadline) {
        return shared_.drops.add(DropCause::kNotRecorded,
                                 "scans were still queued on the GPU at close",
                                 shared_.device->unfinished());
      }
      round(ExitCause::kNone);
      std::this_thread::sleep_for(kShortestSleep);
    }
  }

  SharedState& shared_;
  DrainHandle& handle_;
  DrainLog log_;
  RecordSource source_;
  ReplicaSums replica_sums_{log_};
  const Observers observers_ = make_observers();
  std::vector<std::future<void>> io_tasks_;
};

}  // namespace sdcwatch::detail
