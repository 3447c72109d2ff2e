#pragma once

#include <c10/core/Event.h>

#include <sdcwatch/monitor/detail/record/recorder.hpp>

#include "tensors.hpp"

namespace sdcwatch::pytorch {

/// Keeps a tensor's memory from being reused, and tells whether the job has written it since. It
/// holds no tensor: autograd would copy a gradient that has another owner. Making or dropping one
/// may take the GIL.
class HeldMemory {
 public:
  enum class State : std::uint8_t { kNotYetWritten, kIntact, kOverwritten };

  /// `local` has the elements of `outer`, which may be a DTensor. If it `is_ahead`, its
  /// content counts only after the next write.
  HeldMemory(const at::Tensor& outer, const at::Tensor& local, bool is_ahead)
      : awaits_a_write(is_ahead),
        storage_(local.storage()),
        version_(outer.unsafeGetTensorImpl()->version_counter()),
        wanted_(version() + (is_ahead ? 1 : 0)),
        base_(storage_.data()),
        bytes_(storage_.nbytes()) {}

  [[nodiscard]] State state() const noexcept {
    try {
      if (storage_.data() != base_ || storage_.nbytes() < bytes_) return State::kOverwritten;
    } catch (const c10::Error&) {
      return State::kOverwritten;  // Inductor has given a CUDA graph's output to the next run.
    }
    if (version() == wanted_) return State::kIntact;
    return awaits_a_write && version() + 1 == wanted_ ? State::kNotYetWritten : State::kOverwritten;
  }

  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_; }
  /// Whether the memory would be free without this.
  [[nodiscard]] bool is_last_owner() const noexcept { return storage_.use_count() == 1; }

  bool awaits_a_write;

 private:
  [[nodiscard]] std::uint32_t version() const noexcept {
    return version_.enabled() ? version_.current_version() : 0;
  }

  c10::Storage storage_;
  c10::VariableVersion version_;
  std::uint32_t wanted_;
  const void* base_;
  std::size_t bytes_;
};

/// Whether it is safe to defer the scans of one site, which it is if the job leaves its tensors
/// alone.
enum class Deferral : std::uint8_t {
  kUnknown,  ///< The tensor is scanned at once, and held as well to find out.
  kSafe,
  kUnsafe,  ///< The job overwrites it, as with an in-place ReLU.
};
using SiteDeferral = std::shared_ptr<std::atomic<Deferral>>;

/// Defers the scans of gradients, activations and losses, so that up to 32 share one launch. It
/// holds their memory meanwhile, and skips a tensor that the job has overwritten.
///
/// Thread-safe. Its calls throw what a scan throws.
class ScanQueue {
 public:
  enum class Due : std::uint8_t { kEndOfPass, kEndOfStep };

  struct Item {
    detail::Request request;  ///< Its label is from `TensorRecorder::named_label`.
    HeldMemory memory;
    SiteDeferral deferral;
    at::Tensor scale{};  ///< It owns `request.device_factor`.
    Due due = Due::kEndOfPass;
    bool is_scanned = false;
  };

  ScanQueue(detail::Recorder& recorder, c10::Device device)
      : recorder_(recorder),
        device_(device),
        // Reading this much takes nine launches' time: about 128 MiB.
        most_held_(9 * recorder.shared().budget.model().launch_ns *
                   recorder.shared().budget.model().bytes_per_ns) {}

  /// Queues a scan. The item is on the queue's device, and ready in the current stream. A CPU has
  /// no launches to save, so there only what awaits a write need come here.
  void add(Item item) {
    const c10::Stream stream = current();
    if (must_flush_before(stream)) launch(false);
    recorder_.tensors().number({&item.request, 1});
    const bool can_be_read = !item.memory.awaits_a_write;
    const Deferral deferral = *item.deferral;
    const bool is_large = static_cast<double>(item.memory.bytes()) > most_held_;
    // The time of a step's first record tells where the model's work began.
    const bool is_first = !has_begun_.exchange(true);
    if (can_be_read && deferral == Deferral::kUnknown && !is_large && !is_first) {
      recorder_.tensors().submit({&item.request, 1}, device_.is_cuda(), handle_of(stream));
      item.is_scanned = true;
    }
    const bool is_urgent = is_large || is_first || deferral == Deferral::kUnsafe;
    if (can_be_read && is_urgent)
      item.deferral = nullptr;  // It will not wait, so it shows nothing.
    push(std::move(item), stream);
    if (can_be_read && is_urgent) launch(false);
  }

  /// Scans all that waits, and puts the current stream behind that.
  void flush() { launch(true); }

  /// The same, unless all can wait for the end of the step.
  void end_pass() {
    flush_if([](const Item& item) { return item.due == Due::kEndOfPass; });
  }

  /// Flushes if `is_due(item)` for any item. That function must not take the GIL.
  template <class IsDue>
  void flush_if(IsDue&& is_due) {
    std::unique_lock lock(mutex_);
    const bool wanted = std::ranges::any_of(items_, is_due);
    lock.unlock();
    if (wanted) flush();
  }

  /// Scans early if the queue alone keeps much memory alive. FSDP lets go of all of a block's
  /// gradients at once, just before it reduces them.
  void release_memory() {
    std::unique_lock lock(mutex_);
    const bool wanted = holds_too_much();
    lock.unlock();
    if (wanted) launch(false);
  }

  void end_step() {
    has_begun_ = false;
    flush();
    drop();  // What is left awaits a write that never came.
  }

  /// Lets go of all that waits.
  void drop() noexcept {
    std::vector<Item> dropped;
    const std::lock_guard lock(mutex_);
    dropped.swap(items_);
  }

  /// The launches since the last call that were for this kind of record.
  [[nodiscard]] double take_launches(detail::Kind kind) noexcept {
    return launches_[kind == detail::Kind::kGradient ? 0 : 1].exchange(0);
  }

 private:
  [[nodiscard]] c10::Stream current() const {
    return device_.is_cuda() ? c10::impl::VirtualGuardImpl(c10::kCUDA).getStream(device_)
                             : c10::Stream(c10::Stream::DEFAULT, device_);
  }

  [[nodiscard]] Stream handle_of(c10::Stream stream) const {
    return device_.is_cuda() ? static_cast<Stream>(stream.native_handle()) : nullptr;
  }

  [[nodiscard]] bool is_capturing(c10::Stream stream) const {
    return device_.is_cuda() && recorder_.shared().device->is_capturing_graph(handle_of(stream));
  }

  /// The caller holds the lock.
  [[nodiscard]] bool holds_too_much() const noexcept {
    double held = 0;
    for (const Item& item : items_)
      held += item.memory.is_last_owner() ? static_cast<double>(item.memory.bytes()) : 0;
    return held > most_held_;
  }

  bool must_flush_before(c10::Stream stream) {
    const std::lock_guard lock(mutex_);
    return !items_.empty() && (!device_.is_cuda() || stream != stream_ || holds_too_much() ||
                               items_.size() >= detail::kTensorsPerLaunch);
  }

  void push(Item item, c10::Stream stream) {
    const std::lock_guard lock(mutex_);
    if (items_.empty()) {
      stream_ = stream;
      was_capturing_ = is_capturing(stream);
      items_.reserve(detail::kTensorsPerLaunch);
    }
    // Another thread may have started a batch in its own stream just now.
    if (stream == stream_) items_.push_back(std::move(item));
  }

  /// Scans the items that are ready. The scans run in the stream that made the tensors, where their
  /// memory is reused in order.
  void launch(bool orders_current_stream) {
    std::vector<Item> items;
    std::unique_lock lock(mutex_);
    if (items_.empty()) return;
    items.swap(items_);
    const c10::Stream stream = stream_;
    const bool was_capturing = was_capturing_;
    lock.unlock();
    const detail::Kind kind = items.back().request.label.kind;
    const detail::Stopwatch timed(recorder_.shared().account(detail::cost_part_of(kind)));
    // A graph must not read memory from outside it, which is gone by the time of a replay.
    if (is_capturing(stream) != was_capturing) return;

    c10::SmallVector<detail::Request, detail::kTensorsPerLaunch> requests;
    for (Item& item : items) {
      const HeldMemory::State state = item.memory.state();
      if (state == HeldMemory::State::kNotYetWritten) {
        push(std::move(item), stream);
      } else if (state == HeldMemory::State::kOverwritten) {
        if (item.deferral) *item.deferral = Deferral::kUnsafe;
      } else {
        if (item.deferral && *item.deferral == Deferral::kUnknown) *item.deferral = Deferral::kSafe;
        if (!item.is_scanned) requests.push_back(item.request);
      }
    }
    if (requests.empty()) return;
    ++launches_[kind == detail::Kind::kGradient ? 0 : 1];
    recorder_.tensors().submit({requests.data(), requests.size()}, device_.is_cuda(),
                               handle_of(stream));
    const c10::Stream waiting = orders_current_stream ? current() : stream;
    if (waiting == stream || is_capturing(waiting) != was_capturing) return;
    c10::Event scanned(c10::kCUDA);
    scanned.record(stream);
    scanned.block(waiting);
  }

  detail::Recorder& recorder_;
  const c10::Device device_;
  const double most_held_;
  std::atomic<bool> has_begun_ = false;
  std::atomic<std::uint32_t> launches_[2] = {};

  std::mutex mutex_;
  std::vector<Item> items_;
  c10::Stream stream_{c10::Stream::DEFAULT, device_};
  bool was_capturing_ = false;
};

}  // namespace sdcwatch::pytorch
