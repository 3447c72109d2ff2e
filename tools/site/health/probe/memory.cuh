#pragma once

// The probe's tests of memory and of copies between GPUs. Each writes a pattern and reads it back.

#include <limits>

#include "support.cuh"

namespace sdcwatch::probe {

/// The word to store at each index. Words derived from the index expose faults in addressing, and
/// constant words expose weak cells.
struct Pattern {
  std::uint64_t seed;  ///< 0 for a constant.
  std::uint64_t mask;

  [[nodiscard]] __device__ std::uint64_t at(std::uint64_t index) const {
    return (seed == 0 ? 0 : mix_bits(index + (seed << 40))) ^ mask;
  }
};

/// The words that came back wrong: their number, the lowest index, and the union of the wrong bits.
struct Mismatches {
  unsigned long long words = 0;
  unsigned long long first = std::numeric_limits<unsigned long long>::max();
  unsigned long long bits = 0;
};

__global__ void write_pattern(std::uint64_t* words, std::uint64_t count, Pattern pattern) {
  for_each_index(count, [&](std::uint64_t i) { words[i] = pattern.at(i); });
}

__global__ void read_pattern(const std::uint64_t* words, std::uint64_t count, Pattern pattern,
                             Mismatches* mismatches) {
  for_each_index(count, [&](std::uint64_t i) {
    const std::uint64_t bits = words[i] ^ pattern.at(i);
    if (bits == 0) return;
    atomicAdd(&mismatches->words, 1);
    atomicMin(&mismatches->first, i);
    atomicOr(&mismatches->bits, bits);
  });
}

/// 90% of the current GPU's free memory. Throws `TestUnavailable` if a job seems to be using the
/// GPU.
inline std::uint64_t usable_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total));
  if (free < total / 2) throw TestUnavailable("over half of the GPU's memory is in use");
  return free / 10 * 9;
}

inline std::string test_memory(const GpuUnderTest& gpu, std::uint64_t max_bytes, int rounds) {
  constexpr std::uint64_t kStripes = 0x5555'5555'5555'5555;
  const std::uint64_t count = std::min(max_bytes, usable_bytes()) / 8;
  const DeviceArray<std::uint64_t> words(count);
  const DeviceArray<Mismatches> mismatches(std::vector<Mismatches>(1));
  for (std::uint64_t round = 1; round <= static_cast<std::uint64_t>(rounds); ++round) {
    for (const Pattern pattern :
         {Pattern{round, 0}, Pattern{round, ~0ULL}, Pattern{0, kStripes}, Pattern{0, ~kStripes}}) {
      write_pattern<<<blocks_for(count, gpu), kThreads>>>(words.get(), count, pattern);
      read_pattern<<<blocks_for(count, gpu), kThreads>>>(words.get(), count, pattern,
                                                         mismatches.get());
    }
  }
  const Mismatches found = mismatches.read()[0];
  return fmt::format(R"("bytes":{},"wrong":{},"first":{},"bits":"{:#x}")", 8 * count, found.words,
                     found.words == 0 ? 0 : 8 * found.first, found.bits);
}

/// Copies a pattern from the current GPU, `from`, to `to`, and measures the speed and the wrong
/// words.
inline std::string test_pair(const GpuUnderTest& from, const GpuUnderTest& to,
                             std::uint64_t max_bytes) {
  const std::uint64_t count = std::min<std::uint64_t>(max_bytes, 256 << 20) / 8;
  const Pattern pattern{1 + static_cast<std::uint64_t>(from.index), 0};
  int is_direct = 0;
  check(cudaDeviceCanAccessPeer(&is_direct, from.index, to.index));
  if (is_direct != 0) check(cudaDeviceEnablePeerAccess(to.index, 0));
  const DeviceArray<std::uint64_t> source(count);
  const EventTimer timer;
  write_pattern<<<blocks_for(count, from), kThreads>>>(source.get(), count, pattern);
  check(cudaSetDevice(to.index));
  const DeviceArray<std::uint64_t> target(count);
  const DeviceArray<Mismatches> mismatches(std::vector<Mismatches>(1));
  check(cudaSetDevice(from.index));
  double best_us = INFINITY;
  for (int copy = 0; copy < 3; ++copy) {
    timer.start();
    check(cudaMemcpyPeerAsync(target.get(), to.index, source.get(), from.index, 8 * count));
    timer.stop();
    best_us = std::min(best_us, timer.microseconds());
  }
  // A GPU may have only 8 peers at once.
  if (is_direct != 0) check(cudaDeviceDisablePeerAccess(to.index));
  check(cudaSetDevice(to.index));
  read_pattern<<<blocks_for(count, to), kThreads>>>(target.get(), count, pattern, mismatches.get());
  return fmt::format(R"("is_direct":{},"bytes":{},"gb_per_s":{:.1f},"wrong":{})", is_direct,
                     8 * count, 8e-3 * static_cast<double>(count) / std::max(best_us, 1e-3),
                     mismatches.read()[0].words);
}

}  // namespace sdcwatch::probe
