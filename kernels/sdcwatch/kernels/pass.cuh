#pragma once

// Runs the passes of verification, a warp for each unit.

#include <sdcwatch/kernels/ring.cuh>
#include <sdcwatch/verify/detail/check/check_result.hpp>

namespace sdcwatch::detail {

struct WarpLanes {
  static constexpr std::uint64_t kCount = 32;

  __device__ static std::uint64_t index() { return threadIdx.x % kCount; }

  /// Every lane gets the result.
  template <class Value, class Merge>
  __device__ static Value reduce(Value value, Merge merge) {
    for (int distance = kCount / 2; distance != 0; distance /= 2)
      value = merge(value, __shfl_xor_sync(~0U, value, distance));
    return value;
  }

  __device__ static double sum(double value) {
    return reduce(value, [](double a, double b) { return a + b; });
  }
};

inline constexpr int kPassThreads = 256;

template <class Pass>
__global__ void __launch_bounds__(kPassThreads)
    pass_kernel(Pass pass, CheckResult* board, int field, bool only_if_saving) {
  if (only_if_saving && board->saving == 0) return;
  constexpr std::uint64_t kWarps = kPassThreads / WarpLanes::kCount;
  PassResult mine{};
  const std::uint64_t units = pass.units();
  for (std::uint64_t unit = blockIdx.x * kWarps + threadIdx.x / WarpLanes::kCount; unit < units;
       unit += gridDim.x * kWarps) {
    pass.run(unit, WarpLanes{}, mine);
  }

  using Word = unsigned long long;
  const auto larger = [](Word a, Word b) { return a > b ? a : b; };
  const Word sum = WarpLanes::reduce<Word>(mine.sum, [](Word a, Word b) { return a + b; });
  const Word bits = WarpLanes::reduce<Word>(mine.bits, [](Word a, Word b) { return a | b; });
  const Word largest = WarpLanes::reduce<Word>(mine.largest, larger);
  const Word least = WarpLanes::reduce<Word>(mine.least, larger);
  if (WarpLanes::index() != 0) return;
  PassResult& all = board->results[field];
  if (sum != 0) atomicAdd(reinterpret_cast<Word*>(&all.sum), sum);
  if (bits != 0) atomicOr(reinterpret_cast<Word*>(&all.bits), bits);
  if (largest != 0) atomicMax(reinterpret_cast<Word*>(&all.largest), largest);
  if (least != 0) atomicMax(reinterpret_cast<Word*>(&all.least), least);
}

/// A board in mapped memory. It is whole once `number` is that of its experiment.
struct PublishedBoard {
  CheckResult board;
  std::uint64_t number;
};

struct BoardLaunch {
  enum Action : std::uint8_t { kOpen, kToggleClock, kClaimVault, kPublish };

  Action action;
  CheckResult* board;
  std::uint64_t value;  ///< The tenancy to claim, or the number to publish.
  unsigned long long* tenancy;
  PublishedBoard* published;
};

/// One thread.
template <int kThreads = 1>
__global__ void __launch_bounds__(kThreads) board_kernel(BoardLaunch launch) {
  CheckResult& board = *launch.board;
  if (launch.action == BoardLaunch::kClaimVault) {
    if (board.has_mismatch() && atomicMax(launch.tenancy, launch.value) < launch.value)
      board.saving = 1;
    return;
  }
  if (launch.action == BoardLaunch::kOpen) board = {};
  std::uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  board.nanoseconds = now - board.nanoseconds;
  if (launch.action != BoardLaunch::kPublish) return;
  launch.published->board = board;
  on_system(launch.published->number).store(launch.value, ::cuda::memory_order_release);
}

}  // namespace sdcwatch::detail
