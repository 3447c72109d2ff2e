#pragma once

// The verifier's kernels: one that runs a pass, and one that opens, times and publishes a check.

#include <sdcwatch/kernels/lanes.cuh>
#include <sdcwatch/kernels/ring.cuh>

namespace sdcwatch::detail {

/// A pass of a few long sums. Each gets a block, since a warp would wait for memory term by term.
template <class Pass>
concept LongSums = requires(const Pass& pass) { pass.terms(); };

inline constexpr int kPassThreads = 256;

/// Runs a pass, and merges its result into a field of `check`. See `Executor::run`.
template <class Pass>
__global__ void __launch_bounds__(LongSums<Pass> ? BlockLanes::kMost : kPassThreads)
    pass_kernel(const __grid_constant__ Pass pass, CheckResult* check, int field,
                bool only_with_snapshot) {
  if (only_with_snapshot && check->snapshot_epoch == 0) return;
  using Lanes = std::conditional_t<LongSums<Pass>, BlockLanes, WarpLanes>;
  const std::uint32_t teams = LongSums<Pass> ? 1 : kPassThreads / WarpLanes::kCount;
  const std::uint32_t team = LongSums<Pass> ? 0 : threadIdx.x / WarpLanes::kCount;
  PassResult mine{};
  const std::uint64_t units = pass.units();
  for (std::uint64_t unit = blockIdx.x * teams + team; unit < units; unit += gridDim.x * teams)
    pass.run(unit, Lanes{}, mine);

  using Word = unsigned long long;
  const auto larger = [](Word a, Word b) { return a > b ? a : b; };
  const Word sum = WarpLanes::reduce<Word>(mine.sum, [](Word a, Word b) { return a + b; });
  const Word bits = WarpLanes::reduce<Word>(mine.bits, [](Word a, Word b) { return a | b; });
  const Word largest = WarpLanes::reduce<Word>(mine.largest, larger);
  const Word least = WarpLanes::reduce<Word>(mine.least, larger);
  if (WarpLanes::index() != 0 || field == CheckResult::kNone) return;
  if (field < CheckResult::kDigests) {
    atomicAdd(reinterpret_cast<Word*>(&check->digests[field]), sum);
    return;
  }
  PassResult& all = check->passes[field - CheckResult::kDigests];
  if (sum != 0) atomicAdd(reinterpret_cast<Word*>(&all.sum), sum);
  if (bits != 0) atomicOr(reinterpret_cast<Word*>(&all.bits), bits);
  if (largest != 0) atomicMax(reinterpret_cast<Word*>(&all.largest), largest);
  if (least != 0) atomicMax(reinterpret_cast<Word*>(&all.least), least);
}

struct CheckLaunch {
  enum Action : std::uint8_t { kOpen, kToggleClock, kClaimSnapshot, kPublish };

  Action action;
  CheckResult* check;
  std::uint64_t value;                ///< The epoch to claim, or the number to publish under.
  unsigned long long* claimed_epoch;  ///< The last epoch in which the snapshot buffer was claimed.
  DeviceRing ring;
};

/// Does one of the actions of `Executor` that are no pass. One warp.
template <int kThreads = 32>
__global__ void __launch_bounds__(kThreads) check_kernel(CheckLaunch launch) {
  __shared__ Record record;
  CheckResult& check = *launch.check;
  if (threadIdx.x == 0 && launch.action == CheckLaunch::kClaimSnapshot) {
    if (check.has_mismatch() && atomicMax(launch.claimed_epoch, launch.value) < launch.value)
      check.snapshot_epoch = launch.value;
  } else if (threadIdx.x == 0) {
    if (launch.action == CheckLaunch::kOpen) check = {};
    check.nanoseconds = device_ns() - check.nanoseconds;
  }
  if (launch.action != CheckLaunch::kPublish) return;
  if (threadIdx.x == 0) {
    record = {};
    record.label.kind = Kind::kCheckResult;
    record.label.sequence = launch.value;
    record.check = check;
  }
  __syncwarp();
  launch.ring.push_by_warp(record);
}

}  // namespace sdcwatch::detail
