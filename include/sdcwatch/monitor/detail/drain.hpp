#pragma once

// The background thread that moves records from the rings to the log. It does all the file I/O,
// so a stalled disk stalls nothing else, and it makes no CUDA call, which could break a capture.

#include <condition_variable>
#include <csignal>
#include <sdcwatch/evidence/writer.hpp>
#include <sdcwatch/monitor/detail/device.hpp>
#include <sdcwatch/monitor/detail/folding.hpp>
#include <sdcwatch/monitor/detail/losses.hpp>
#include <sdcwatch/monitor/detail/run_marker.hpp>
#include <thread>

namespace sdcwatch::detail {

/// What the hooks and the drain share. The drain keeps it alive if closing gives up on the disk.
struct Channel {
  Channel(Config settings, std::shared_ptr<Device> gpu)
      : ring(settings.ring_records),
        config(std::move(settings)),
        device(std::move(gpu)),
        identity(
            identify(config, device ? device->uuid() : "", device ? device->pci_address() : "")),
        losses(identity.rank),
        step(config.first_step) {}

  HostRing ring;
  const Config config;
  const std::shared_ptr<Device> device;
  const Identity identity;
  Catalog catalog;
  Losses losses;
  std::atomic<std::uint64_t> step;
  std::atomic<std::uint64_t> passes = 0;  ///< Stands still while the drain is stalled or dead.
  std::atomic<bool> flush_wanted = false;
  std::atomic<std::uint64_t> void_before =
      0;  ///< Scans of earlier steps are no evidence from now on.

  std::mutex mutex;
  std::condition_variable changed;
  bool closing = false;
  bool finished = false;
};

class Drain {
 public:
  static void start(const std::shared_ptr<Channel>& channel) {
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
  static void stop(Channel& channel) {
    std::unique_lock lock(channel.mutex);
    channel.closing = true;
    channel.changed.notify_all();
    if (!channel.changed.wait_for(lock, channel.config.close_timeout,
                                  [&] { return channel.finished; })) {
      channel.losses.warn_once(LossCause::kWriteFailed, "the evidence disk does not answer");
    }
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kShortestSleep{1};
  static constexpr std::chrono::milliseconds kLongestSleep{32};

  explicit Drain(Channel& channel)
      : channel_(channel),
        host_(channel.ring.view()),
        folding_(channel.catalog, channel.config.log_bytes_per_step),
        writer_(
            channel.config.out, channel.identity, channel.config.max_log_bytes,
            [&channel](std::uint32_t index) { return channel.catalog.name(index); },
            [&channel](const char* why) {
              channel.losses.warn_once(LossCause::kWriteFailed, why);
            }),
        step_(channel.config.first_step) {
    if (channel.device) device_.emplace(channel.device->ring());
  }

  static void serve(Channel& channel) noexcept {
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

  static void died(Channel& channel, const char* why) noexcept {
    char line[512];
    std::snprintf(line, sizeof(line), "the thread that writes evidence has stopped (%s)", why);
    channel.losses.warn_once(LossCause::kWriteFailed, line);
    finish(channel);
  }

  static void finish(Channel& channel) noexcept {
    const std::lock_guard lock(channel.mutex);
    channel.finished = true;
    channel.changed.notify_all();
  }

  void run() {
    learn_groups();
    writer_.flush();  // A rank that hangs in its first step has still said who it is.
    announce_to_run(channel_.config.out, channel_.identity);
    Clock::time_point flushed = Clock::now();
    for (auto sleep = kShortestSleep; !closing_within(sleep);) {
      const bool asked = channel_.flush_wanted.exchange(false);
      const std::uint64_t records = pass();
      const Clock::time_point now = Clock::now();
      // A job that is all NaN must not turn every pass into a write.
      const bool alarming = non_finite_ && now - flushed >= channel_.config.flush_interval / 16;
      if (asked || proof_ || alarming || now - flushed >= channel_.config.flush_interval) {
        writer_.flush(asked || proof_);
        flushed = now;
        proof_ = non_finite_ = false;
      }
      const bool busy = records > channel_.config.ring_records / 8;
      sleep = busy           ? std::chrono::milliseconds(0)
              : records != 0 ? kShortestSleep
                             : std::clamp(2 * sleep, kShortestSleep, kLongestSleep);
    }
    await_device();
    pass();
    folding_.flush(kMaxStep, [this](const Record& record) { writer_.add(record); });
    writer_.close();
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
        return channel_.losses.add(LossCause::kNotRecorded,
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
    const auto take = [this](const Record& record) { accept(record); };
    std::uint64_t records = host_.read(take);
    if (device_) {
      records += device_->read([&](const Record& record) {
        if (record.label.kind == Kind::kStep) host_.read(take);  // They belong before the mark.
        accept(record);
      });
    }
    report_losses();
    return records;
  }

  void accept(const Record& record) {
    const Label& label = record.label;
    if (label.kind <= Kind::kOutput && label.step < channel_.void_before) {
      return channel_.losses.add(LossCause::kNotRecorded,
                                 "a communicator was aborted with scans queued");
    }
    if (label.group >= groups_.size() || label.kind == Kind::kStep) learn_groups();
    if (label.kind == Kind::kStep) step_ = label.step + 1;
    proof_ = proof_ || (label.kind == Kind::kDistance && record.result.totals.count != 0);
    non_finite_ = non_finite_ || record.result.totals.nan_count != 0;
    const auto write = [this](const Record& kept) { writer_.add(kept); };
    if ((label.flags & kScaled) == 0) return folding_.add(record, groups_.at(label.group), write);
    Record unscaled;
    std::memcpy(&unscaled, &record, record.bytes_in_use());
    unscaled.result.totals.moments.divide(record.factor);
    folding_.add(unscaled, groups_.at(label.group), write);
  }

  void learn_groups() {
    for (const GroupEntry& group : channel_.catalog.groups_from(groups_.size())) {
      writer_.add(group);
      groups_.push_back(group);
    }
  }

  /// What is new happened after the last look, and by the step that the host has now reached.
  void report_losses() {
    const std::uint64_t host_step = channel_.step;
    for (const LossCause cause :
         {LossCause::kRingFull, LossCause::kNotRecorded, LossCause::kForkedChild}) {
      const std::uint64_t total = cause == LossCause::kRingFull
                                      ? host_.dropped() + (device_ ? device_->dropped() : 0)
                                      : channel_.losses.count(cause);
      std::uint64_t& reported = reported_[static_cast<int>(cause)];
      if (total <= reported) continue;
      if (cause == LossCause::kRingFull) {
        channel_.losses.warn_once(cause,
                                  "the ring is full, so records are dropped (see ring_records)");
      }
      // Where graphs count the steps, the host's count lags.
      const std::uint64_t last = std::max(channel_.step.load(), step_);
      writer_.add(Loss{cause, total - reported, std::min(looked_at_, step_), last});
      reported = total;
    }
    looked_at_ = std::max(host_step, step_);
  }

  Channel& channel_;
  RingReader host_;
  std::optional<RingReader> device_;
  Folding folding_;
  LogWriter writer_;
  std::vector<GroupEntry> groups_;
  std::uint64_t reported_[Losses::kCauses] = {};
  std::uint64_t step_;
  std::uint64_t looked_at_ = step_;
  bool proof_ = false;
  bool non_finite_ = false;
};

}  // namespace sdcwatch::detail
