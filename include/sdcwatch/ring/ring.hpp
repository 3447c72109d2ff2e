#pragma once

// A bounded queue of records with many writers and one reader. Writers never wait: when it is
// full, they drop and count.
//
// Over PCIe, read-modify-write is not atomic between a GPU and the host, so they cannot claim
// slots from one counter. Each side has a ring of its own, and both are read by `RingReader`.
// kernels/ring.cuh has the writer for the GPU.

#include <atomic>
#include <bit>
#include <cstring>
#include <memory>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/error.hpp>
#include <sdcwatch/ring/view.hpp>

namespace sdcwatch::detail {

inline std::uint64_t checked_capacity(std::uint64_t capacity) {
  constexpr std::uint64_t kLargest = std::uint64_t{1} << 24;
  if (!std::has_single_bit(capacity) || capacity > kLargest) {
    throw ConfigError(fmt::format("ring_records must be a power of two up to {}, but is {}; try {}",
                                  kLargest, capacity, std::bit_ceil(std::min(capacity, kLargest))));
  }
  return capacity;
}

class alignas(kCacheLine) RingReader {
 public:
  explicit RingReader(RingView ring) noexcept : ring_(ring) {}

  /// Calls `consume(const Record&)` for the records that are ready, a ring's worth at most, and
  /// returns their number. Only the record's `bytes_in_use()` are meaningful.
  template <class Consumer>
  std::uint64_t read(Consumer&& consume) {
    const std::uint64_t start = tail_;
    while (tail_ - start < ring_.capacity) {
      Slot& slot = ring_.slot(tail_);
      if (std::atomic_ref(slot.stamp).load(std::memory_order_acquire) != tail_ + 1) break;
      consume(static_cast<const Record&>(slot.record));
      if (++tail_ % 64 == 0) release();
    }
    if (tail_ != start) release();
    return tail_ - start;
  }

  [[nodiscard]] std::uint64_t dropped() const noexcept {
    return std::atomic_ref(ring_.counters->dropped).load(std::memory_order_relaxed);
  }

 private:
  /// Release order keeps the reads of a slot ahead of its reuse.
  void release() const noexcept {
    std::atomic_ref(ring_.counters->tail).store(tail_, std::memory_order_release);
  }

  RingView ring_;
  std::uint64_t tail_ = 0;
};

/// The ring that host threads write.
class HostRing {
 public:
  explicit HostRing(std::uint64_t capacity)
      : slots_(std::make_unique<Slot[]>(checked_capacity(capacity))),
        view_{slots_.get(), &counters_, capacity} {}
  HostRing(const HostRing&) = delete;
  HostRing& operator=(const HostRing&) = delete;

  [[nodiscard]] RingView view() const noexcept { return view_; }

  bool try_push(const Record& record) noexcept {
    std::uint64_t position = head_.load(std::memory_order_relaxed);
    do {
      if (!has_room(position)) {
        std::atomic_ref(counters_.dropped).fetch_add(1, std::memory_order_relaxed);
        return false;
      }
    } while (!head_.compare_exchange_weak(position, position + 1, std::memory_order_relaxed));

    Slot& slot = view_.slot(position);
    constexpr std::size_t kAlways = sizeof(Record) - sizeof(record.result.histogram);
    std::memcpy(&slot.record, &record, kAlways);
    if (record.bytes_in_use() > kAlways) {
      std::memcpy(slot.record.result.histogram, record.result.histogram, sizeof(Record) - kAlways);
    }
    std::atomic_ref(slot.stamp).store(position + 1, std::memory_order_release);
    return true;
  }

 private:
  /// The cached tail spares writers the reader's cache line. It passes on the reader's release,
  /// and an old value only causes another look.
  bool has_room(std::uint64_t position) noexcept {
    if (position < cached_tail_.load(std::memory_order_acquire) + view_.capacity) return true;
    const std::uint64_t tail = std::atomic_ref(counters_.tail).load(std::memory_order_acquire);
    cached_tail_.store(tail, std::memory_order_release);
    return position < tail + view_.capacity;
  }

  RingCounters counters_{};
  alignas(kCacheLine) std::atomic<std::uint64_t> head_ = 0;
  std::atomic<std::uint64_t> cached_tail_ = 0;
  std::unique_ptr<Slot[]> slots_;
  RingView view_;
};

}  // namespace sdcwatch::detail
