#pragma once

#include <c10/core/Event.h>

#include "../core/torch_monitor.hpp"
#include "side_stream.hpp"
#include "transfers.hpp"

namespace sdcwatch::pytorch {

/// The transfers of one c10d call, between the scans of their inputs and of their outputs.
///
/// Whenever it is in doubt whether an output still holds what was received, the call is left
/// unscanned. That lowers the coverage, where a wrong scan would blame a healthy path. Thread-safe.
class CollectiveCall {
 public:
  CollectiveCall(std::shared_ptr<TorchMonitor> monitor, Transfers transfers, c10::Device device,
                 std::shared_ptr<SideStream> side_stream, bool is_async)
      : monitor_(std::move(monitor)),
        transfers_(std::move(transfers)),
        device_(device),
        side_stream_(std::move(side_stream)),
        is_async_(is_async),
        is_in_graph_(device.is_cuda() && monitor_->is_capturing_graph()) {}
  CollectiveCall(const CollectiveCall&) = delete;
  CollectiveCall& operator=(const CollectiveCall&) = delete;
  ~CollectiveCall() { abandon(); }

  /// Scans the inputs, in the stream that the collective is about to wait for.
  void scan_inputs() noexcept {
    const std::lock_guard lock(mutex_);
    if (is_settled_) return;
    monitor_->guarded([&] {
      for (Transfer& transfer : transfers_) scan(transfer, Kind::kInput);
    });
  }

  /// Records the time at which the job begins to wait, since the time until then was the model's.
  /// False if nothing was recorded.
  bool await() noexcept {
    const std::lock_guard lock(mutex_);
    bool is_noted = false;
    monitor_->guarded([&] {
      if (is_settled_ || !is_async_) return;
      for (const Transfer& transfer : transfers_)
        is_noted = is_noted || monitor_->recorder().collectives().await(transfer.pending,
                                                                        current_stream(device_));
    });
    return is_noted;
  }

  /// Scans the outputs. The current stream, or for the CPU this thread, is ordered after the
  /// collective. Later calls wait for the first one's scans, and do nothing.
  void finish(bool is_background = false) noexcept {
    if (order_after_scans()) return;
    const std::lock_guard lock(mutex_);
    finished_ = true;
    const auto timing = monitor_->timed(CostPart::kCollectives);
    const bool scans =
        !is_settled_ && std::ranges::any_of(transfers_, [](const Transfer& transfer) {
          return detail::CollectiveRecorder::is_sampled(transfer.pending);
        });
    scan_outputs(is_background);
    // The job may wait again, in another stream.
    monitor_->guarded([&] {
      if (scans && is_async_ && device_.is_cuda() && !monitor_->is_capturing_graph())
        scanned_.emplace(c10::kCUDA).record(torch_stream());
    });
  }

  /// The same, in a stream that the job does not know of.
  void finish_in_background() noexcept {
    if (!device_.is_cuda()) return finish(true);
    const std::lock_guard lock(mutex_);
    if (is_settled_) return;
    scan_outputs(true);
    monitor_->guarded([&] { scanned_.emplace(c10::kCUDA).record(torch_stream()); });
  }

  /// If the outputs were scanned in some stream, puts the current stream behind that, and returns
  /// true.
  bool order_after_scans() noexcept {
    const std::lock_guard lock(mutex_);
    if (!scanned_) return false;
    monitor_->guarded([&] {
      if (is_in_graph_ == monitor_->is_capturing_graph()) scanned_->block(torch_stream());
    });
    return finished_ = true;
  }

  /// The collective is being cut short, so the scans that are queued behind it would read garbage.
  void interrupt() noexcept {
    monitor_->guarded([&] { monitor_->recorder().shared().flight_recorder.fail(); });
    abandon();
    if (device_.is_cuda()) monitor_->recorder().note_abort();
  }

  /// Leaves the outputs unscanned.
  void abandon() noexcept {
    const std::lock_guard lock(mutex_);
    if (std::exchange(is_settled_, true)) return;
    monitor_->guarded([&] {
      for (Transfer& transfer : transfers_) withdraw(transfer);
    });
  }

  /// Whether the job has waited for the call. One that was only abandoned may still be running.
  [[nodiscard]] bool finished() const noexcept { return finished_; }
  [[nodiscard]] bool is_on_gpu() const noexcept { return device_.is_cuda(); }
  [[nodiscard]] bool is_in_graph() const noexcept { return is_in_graph_; }

  [[nodiscard]] bool is_capturing_still() const noexcept {
    bool is_capturing = false;
    monitor_->guarded([&] { is_capturing = monitor_->is_capturing_graph(); });
    return is_capturing;
  }

  /// The stream for background scans. Empty for the CPU, and for messages, which may wait on each
  /// other in any order.
  [[nodiscard]] std::optional<c10::Stream> side_stream() const noexcept {
    std::optional<c10::Stream> stream;
    if (device_.is_cuda() && !detail::is_point_to_point(transfers_[0].operation))
      monitor_->guarded([&] { stream = side_stream_->on(device_); });
    return stream;
  }

  /// Whether `other` reads or writes memory that this call writes.
  [[nodiscard]] bool feeds(const CollectiveCall& other) const noexcept {
    const auto is_written = [&](const Region& region) {
      return std::ranges::any_of(transfers_, [&](const Transfer& transfer) {
        return std::ranges::any_of(transfer.outputs,
                                   [&](const Region& output) { return output.overlaps(region); });
      });
    };
    return std::ranges::any_of(other.transfers_, [&](const Transfer& transfer) {
      return std::ranges::any_of(transfer.inputs, is_written) ||
             std::ranges::any_of(transfer.outputs, is_written);
    });
  }

 private:
  [[nodiscard]] c10::Stream torch_stream() const {
    return c10::impl::VirtualGuardImpl(device_.type()).getStream(device_);
  }

  void scan_outputs(bool is_background) noexcept {
    if (std::exchange(is_settled_, true)) return;
    monitor_->guarded([&] {
      const bool in_order = is_in_graph_ == (device_.is_cuda() && monitor_->is_capturing_graph());
      for (Transfer& transfer : transfers_)
        in_order ? scan(transfer, Kind::kOutput, is_background) : withdraw(transfer);
    });
  }

  void scan(Transfer& transfer, Kind side, bool is_background = false) {
    std::vector<c10::intrusive_ptr<c10::StorageImpl>> pinned;
    std::vector<Tensor> pieces;
    for (const Region& region : transfer.side(side)) {
      if (!pinned.emplace_back(region.pin())) return withdraw(transfer);
      if (detail::is_piecewise(transfer.operation)) pieces.push_back(region.view);
    }
    monitor_->recorder().collectives().scan(transfer.pending, side, current_stream(device_), pieces,
                                            is_background);
  }

  void withdraw(Transfer& transfer) {
    if (is_settled_) monitor_->recorder().collectives().stop_tracking(transfer.pending);
    if (transfer.outputs.empty()) return;  // It received nothing.
    monitor_->recorder().collectives().withdraw(transfer.pending, current_stream(device_));
  }

  const std::shared_ptr<TorchMonitor> monitor_;
  Transfers transfers_;
  const c10::Device device_;
  const std::shared_ptr<SideStream> side_stream_;
  const bool is_async_;
  const bool is_in_graph_;
  std::mutex mutex_;
  bool is_settled_ = false;  ///< Its outputs are scanned, or never will be.
  std::atomic<bool> finished_ = false;
  std::optional<c10::Event> scanned_;
};

using Calls = std::vector<std::shared_ptr<CollectiveCall>>;

}  // namespace sdcwatch::pytorch
