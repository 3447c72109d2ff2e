#pragma once

#include <list>
#include <sdcwatch/verify/detail/check/check.hpp>
#include <sdcwatch/verify/detail/check/check_builder.hpp>

namespace sdcwatch::detail {

/// The checks that are in flight on the device. It numbers them, gives them scratch memory, and
/// matches the results in the inbox with them. It does not look at a result. Not thread-safe.
class CheckQueue {
 public:
  /// A check while its kernels are being queued. The destructor always queues the one that
  /// publishes the result, since even a check that was cut short holds its memory until the device
  /// is done.
  class Builder : public CheckBuilder {
   public:
    /// Throws `CheckSkipped` if other streams have all the scratch memory.
    Builder(CheckQueue& queue, Stream stream)
        : Builder(queue, stream, queue.executor_->stream_id(stream)) {}
    Builder(const Builder&) = delete;
    Builder& operator=(const Builder&) = delete;
    ~Builder() {
      try {
        queue_.pending_.push_back({handle().number, stream_id_, used(), std::move(check_)});
        if (is_paused()) toggle_clock();
        queue_.executor_->publish(handle(), queue_.shared_);
      } catch (const std::exception& error) {
        queue_.shared_.drops.add(DropCause::kNotRecorded, error.what());
      }
    }

    /// `collect` will hand `check` back with the result.
    void attach(OpCheck check) { check_ = std::move(check); }

   private:
    Builder(CheckQueue& queue, Stream stream, std::uint64_t stream_id)
        : CheckBuilder(*queue.executor_, queue.shared_.inbox.next_number(), stream,
                       queue.scratch_for(stream_id)),
          queue_(queue),
          stream_id_(stream_id) {
      ++queue.queued_;
    }

    CheckQueue& queue_;
    std::uint64_t stream_id_;
    std::optional<OpCheck> check_;
  };

  CheckQueue(SharedState& shared, std::unique_ptr<Executor> executor)
      : shared_(shared), executor_(std::move(executor)) {}
  CheckQueue(const CheckQueue&) = delete;
  CheckQueue& operator=(const CheckQueue&) = delete;

  [[nodiscard]] Executor& executor() const noexcept { return *executor_; }
  [[nodiscard]] const Arena& arena() const noexcept { return arena_; }
  /// See `Executor::allocate`.
  void allocate(std::uint64_t bytes, std::uint64_t parts) {
    arena_ = bytes != 0 ? Arena(executor_->allocate(bytes, parts)) : Arena();
  }

  /// No check may be in flight.
  void free_arena() {
    arena_ = {};
    executor_->free_arena();
  }

  /// See `Executor::release_memory`. No check may be in flight.
  void release_memory() noexcept {
    arena_ = {};
    executor_->release_memory();
  }

  /// How many checks it has been given so far.
  [[nodiscard]] std::uint64_t queued() const noexcept { return queued_; }

  /// Queues an empty check, whose result shows that the stream's earlier work is done. False if
  /// other streams have all the scratch memory.
  bool fence(Stream stream) {
    try {
      const Builder empty(*this, stream);
    } catch (const CheckSkipped&) {
      return false;
    }
    return true;
  }

  /// Whether checks of this stream are in flight.
  [[nodiscard]] bool is_busy(std::uint64_t stream_id) const noexcept {
    return std::ranges::count(pending_, stream_id, &Pending::stream_id) != 0;
  }

  /// False while the host is too far ahead of the device to queue more.
  [[nodiscard]] bool has_room() const noexcept { return pending_.size() < kMaxPending; }
  [[nodiscard]] bool is_idle() const noexcept { return pending_.empty(); }

  /// Calls `finish(number, std::optional<OpCheck>, const CheckResult*)` for each check that the
  /// device has finished. The result is null if a full ring dropped it, which shows when a later
  /// check of the same stream arrives first.
  template <class Finish>
  void collect(Finish&& finish) {
    if (is_idle()) return;
    for (const auto& [number, result] : shared_.inbox.take_results()) {
      const auto arrived = std::ranges::find(pending_, number, &Pending::number);
      if (arrived == pending_.end()) continue;  // An earlier verifier queued it.
      std::list<Pending> finished;
      for (auto next = pending_.begin(); next != arrived;) {
        const auto earlier = next++;
        if (earlier->stream_id == arrived->stream_id)
          finished.splice(finished.end(), pending_, earlier);
      }
      finished.splice(finished.end(), pending_, arrived);
      for (Pending& each : finished)
        finish(each.number, std::move(each.check), each.number == number ? &result : nullptr);
    }
  }

  /// If the ring has overflowed while this stream had checks in flight, queues an empty check,
  /// whose result will show which of theirs were dropped. Otherwise those could fill the queue for
  /// good.
  void resynchronise(Stream stream) {
    if (shared_.inbox.take_ring_overflow()) {
      for (Pending& each : pending_) each.may_be_lost = true;
    }
    if (!has_doubtful_checks()) return;
    const std::uint64_t id = executor_->stream_id(stream);
    const auto is_ours = [&](const Pending& each) {
      return each.may_be_lost && each.stream_id == id;
    };
    if (std::ranges::none_of(pending_, is_ours) || !fence(stream)) return;
    for (Pending& each : pending_) each.may_be_lost = each.may_be_lost && !is_ours(each);
  }

  /// Whether some stream's results may have been dropped, and no empty check will show it.
  [[nodiscard]] bool has_doubtful_checks() const noexcept {
    return std::ranges::any_of(pending_, &Pending::may_be_lost);
  }

 private:
  static constexpr std::size_t kMaxPending = 1024;

  struct Pending {
    std::uint64_t number;
    std::uint64_t stream_id;
    std::span<std::byte> memory;
    std::optional<OpCheck> check;
    bool may_be_lost = false;
  };

  [[nodiscard]] BumpAllocator scratch_for(std::uint64_t stream_id) const noexcept {
    std::span<std::byte> taken;
    for (const Pending& other : pending_) {
      if (other.stream_id == stream_id) continue;
      const std::span<std::byte> more = other.memory;
      taken = taken.empty()
                  ? more
                  : std::span(std::min(taken.data(), more.data()),
                              std::max(taken.data() + taken.size(), more.data() + more.size()));
    }
    return arena_.scratch_beside(taken);
  }

  SharedState& shared_;
  std::unique_ptr<Executor> executor_;
  Arena arena_;
  std::list<Pending> pending_;  ///< In the order of their numbers.
  std::uint64_t queued_ = 0;
};

}  // namespace sdcwatch::detail
