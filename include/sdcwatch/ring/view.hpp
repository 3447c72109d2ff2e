#pragma once

// The layout of a ring in memory, for the host and the GPU alike.

#include <sdcwatch/ring/record.hpp>

namespace sdcwatch::detail {

inline constexpr std::size_t kCacheLine = 64;

struct alignas(kCacheLine) Slot {
  /// One more than the position of the record, stored last and with release order. It differs on
  /// every lap, so the reader never has to clear a slot.
  std::uint64_t stamp;
  Record record;
};

struct RingCounters {
  alignas(kCacheLine) std::uint64_t tail;     ///< Written by the reader alone.
  alignas(kCacheLine) std::uint64_t dropped;  ///< Written by the writers alone.
};

/// The memory that the reader and the writers share. It starts as zeros.
struct RingView {
  Slot* slots;
  RingCounters* counters;
  std::uint64_t capacity;

  [[nodiscard]] SDCWATCH_HOST_DEVICE Slot& slot(std::uint64_t position) const noexcept {
    return slots[position & (capacity - 1)];
  }
};

}  // namespace sdcwatch::detail
