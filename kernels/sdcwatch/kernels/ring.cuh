#pragma once

// The GPU's end of a ring in mapped host memory. Slots are claimed from counters in device memory,
// and every mapped word gets plain stores alone: over PCIe, nothing else is atomic.

#include <cuda/atomic>
#include <sdcwatch/ring/record.hpp>
#include <sdcwatch/ring/view.hpp>

namespace sdcwatch::detail {

template <class T>
__device__ auto on_device(T& word) {
  return ::cuda::atomic_ref<T, ::cuda::thread_scope_device>(word);
}
template <class T>
__device__ auto on_system(T& word) {
  return ::cuda::atomic_ref<T, ::cuda::thread_scope_system>(word);
}

/// One clock for all of the GPU's SMs.
__device__ inline std::uint64_t device_ns() {
  std::uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

/// Copies the first `bytes` of `from`. All 32 lanes of a warp call it.
template <class To, class From>
__device__ void copy_by_warp(To& to, const From& from, std::size_t bytes = sizeof(From)) {
  static_assert(sizeof(To) == sizeof(From) && alignof(To) == 8 && alignof(From) == 8);
  for (std::size_t word = threadIdx.x % 32; word < bytes / 8; word += 32) {
    reinterpret_cast<std::uint64_t*>(&to)[word] =
        reinterpret_cast<const std::uint64_t*>(&from)[word];
  }
}

/// The writers' counters, in device memory. They start as zeros.
struct RingClaims {
  std::uint64_t reserved;  ///< Positions handed out, plus writers that are about to be refused.
  std::uint64_t head;
  std::uint64_t cached_tail;
  std::uint64_t dropped;
};

/// The handle through which kernels write to a ring.
struct DeviceRing {
  RingView view;
  RingClaims* claims;

  /// All 32 lanes of a warp call it with the same record. It never waits for the reader.
  __device__ void push_by_warp(const Record& record) const {
    const bool leader = threadIdx.x % 32 == 0;
    const std::uint64_t position = __shfl_sync(~0U, leader ? claim() : 0, 0);
    if (position == kRefused) return;
    __syncwarp();  // Orders the leader's view of the tail before the other lanes' stores.
    Slot& slot = view.slot(position);
    copy_by_warp(slot.record, record, record.bytes_in_use());
    __syncwarp();  // And their stores before the leader's release, which is cumulative.
    if (leader) on_system(slot.stamp).store(position + 1, ::cuda::memory_order_release);
  }

 private:
  static constexpr std::uint64_t kRefused = ~std::uint64_t{0};

  /// Room is reserved first and a position taken second, so that a refusal leaves no hole and
  /// hundreds of blocks need no compare-and-swap loop. The position may be higher than the
  /// reservation, but then a later reservation has vouched for it.
  __device__ std::uint64_t claim() const {
    const std::uint64_t ahead =
        on_device(claims->reserved).fetch_add(1, ::cuda::memory_order_relaxed);
    std::uint64_t tail = on_device(claims->cached_tail).load(::cuda::memory_order_acquire);
    if (ahead >= tail + view.capacity) {
      tail = on_system(view.counters->tail).load(::cuda::memory_order_acquire);
      on_device(claims->cached_tail).store(tail, ::cuda::memory_order_release);
    }
    if (ahead < tail + view.capacity) {
      return on_device(claims->head).fetch_add(1, ::cuda::memory_order_acq_rel);
    }
    on_device(claims->reserved).fetch_sub(1, ::cuda::memory_order_relaxed);
    count_drop();
    return kRefused;
  }

  /// Stores to the host may overtake each other, so each writer repeats its own until it is
  /// current.
  __device__ void count_drop() const {
    std::uint64_t count = on_device(claims->dropped).fetch_add(1) + 1;
    for (std::uint64_t stored = 0; stored != count; count = on_device(claims->dropped).load()) {
      on_system(view.counters->dropped).store(stored = count);
    }
  }
};

}  // namespace sdcwatch::detail
