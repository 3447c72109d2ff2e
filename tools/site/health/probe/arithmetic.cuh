#pragma once

// The probe's known-answer tests, for the arithmetic units and the tensor cores. They run on every
// SM, and each wrong answer is counted against the SM that gave it.

#include <cuda_fp16.h>
#include <mma.h>

#include <cmath>
#include <sdcwatch/detail/bits.hpp>

#include "support.cuh"

namespace sdcwatch::probe {

inline constexpr int kMaxSms = 1024;
inline constexpr int kUnits = 3;  ///< Integer, fp32 and fp64.

/// How many blocks ran on one SM, and how many wrong answers each of its units gave.
struct SmTally {
  unsigned blocks;
  unsigned wrong[kUnits];
};

__device__ inline SmTally& own_tally(SmTally* tallies) {
  unsigned sm = 0;
  asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
  return tallies[sm % kMaxSms];
}

struct Answers {
  std::uint64_t of[kUnits];
};

/// One thread's work, which the host repeats to get the expected answers. Operands have random
/// mantissas, and every intermediate result feeds the answer. A fused multiply-add is exactly
/// rounded, so host and device agree to the bit.
__host__ __device__ inline Answers compute(unsigned thread, int steps) {
  Answers answers{};
  std::uint64_t state = mix_bits(thread);
  for (int step = 0; step < steps; ++step) {
    state = mix_bits(state);
    answers.of[0] += state;
    const auto fp32 = [&](int shift) {
      return detail::bit_cast<float>((static_cast<std::uint32_t>(state >> shift) & 0x807f'ffffU) |
                                     0x3f80'0000U);
    };
    const auto fp64 = [&](std::uint64_t bits) {
      return detail::bit_cast<double>((bits & 0x800f'ffff'ffff'ffff) | 0x3ff0'0000'0000'0000);
    };
    answers.of[1] =
        3 * answers.of[1] + detail::bit_cast<std::uint32_t>(fmaf(fp32(0), fp32(16), fp32(32)));
    answers.of[2] = 3 * answers.of[2] + detail::bit_cast<std::uint64_t>(
                                            fma(fp64(state), fp64(state * 5), fp64(state * 9)));
  }
  return answers;
}

__global__ void known_answers(const Answers* expected, int steps, SmTally* tallies) {
  const Answers answers = compute(threadIdx.x, steps);
  SmTally& tally = own_tally(tallies);
  if (threadIdx.x == 0) atomicAdd(&tally.blocks, 1);
  for (int unit = 0; unit < kUnits; ++unit) {
    if (answers.of[unit] == expected[threadIdx.x].of[unit]) continue;
    atomicAdd(&tally.wrong[unit], 1);
    if (unit == 0) break;  // The floating-point operands came from the wrong integers.
  }
}

inline constexpr int kTile = 16 * 16;
inline constexpr int kTiles = 16;

/// Sums the products of `kTiles` pairs of tiles on the tensor cores. The operands are small
/// integers, so the fp32 sum is exact in any order and with any rounding.
__global__ void known_products(const __half* left, const __half* right, const float* expected,
                               int steps, SmTally* tallies) {
  namespace wmma = nvcuda::wmma;
  SmTally& tally = own_tally(tallies);
  if (threadIdx.x == 0) atomicAdd(&tally.blocks, 1);
  wmma::fragment<wmma::matrix_a, 16, 16, 16, __half, wmma::row_major> a;
  wmma::fragment<wmma::matrix_b, 16, 16, 16, __half, wmma::row_major> b;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sum;
  wmma::fragment<wmma::accumulator, 16, 16, 16, float> answer;
  wmma::load_matrix_sync(answer, expected, 16, wmma::mem_row_major);
  for (int step = 0; step < steps; ++step) {
    wmma::fill_fragment(sum, 0.0F);
    // The order changes, so that the compiler cannot reuse a product.
    for (int tile = 0; tile < kTiles; ++tile) {
      const std::ptrdiff_t offset = std::ptrdiff_t{(tile + step) % kTiles} * kTile;
      wmma::load_matrix_sync(a, left + offset, 16);
      wmma::load_matrix_sync(b, right + offset, 16);
      wmma::mma_sync(sum, a, b, sum);
    }
    for (int i = 0; i < decltype(sum)::num_elements; ++i) {
      if (sum.x[i] != answer.x[i]) atomicAdd(&tally.wrong[0], 1);
    }
  }
}

/// Calls `launch` for `rounds` rounds, and returns the tallies as JSON fields. A launch cannot
/// choose its SMs, so further rounds follow until every SM has run a block.
template <class Launch>
std::string on_every_sm(const GpuUnderTest& gpu, int rounds,
                        std::initializer_list<const char*> units, Launch&& launch) {
  constexpr int kMaxExtraRounds = 64;
  const DeviceArray<SmTally> tallies(std::vector<SmTally>(kMaxSms, SmTally{}));
  std::vector<SmTally> found;
  std::ptrdiff_t reached = 0;
  for (int round = 0; round < rounds || (reached < gpu.sms && round < rounds + kMaxExtraRounds);
       ++round) {
    launch(8 * static_cast<unsigned>(gpu.sms), tallies.get());
    found = tallies.read();
    reached =
        std::count_if(found.begin(), found.end(), [](const SmTally& sm) { return sm.blocks != 0; });
  }
  std::string wrong;
  for (std::size_t sm = 0; sm < found.size(); ++sm) {
    for (std::size_t unit = 0; unit < units.size(); ++unit) {
      if (found[sm].wrong[unit] == 0) continue;
      wrong += fmt::format(R"({}{{"sm":{},"unit":"{}","answers":{}}})", wrong.empty() ? "" : ",",
                           sm, units.begin()[unit], found[sm].wrong[unit]);
    }
  }
  return fmt::format(R"("sms":{},"reached":{},"wrong":[{}])", gpu.sms, reached, wrong);
}

inline std::string test_arithmetic(const GpuUnderTest& gpu, int steps, int rounds) {
  std::vector<Answers> answers(kThreads);
  for (unsigned thread = 0; thread < kThreads; ++thread) answers[thread] = compute(thread, steps);
  const DeviceArray<Answers> expected(answers);
  return on_every_sm(gpu, rounds, {"integers", "fp32", "fp64"},
                     [&](unsigned blocks, SmTally* tallies) {
                       known_answers<<<blocks, kThreads>>>(expected.get(), steps, tallies);
                     });
}

inline std::string test_tensor_cores(const GpuUnderTest& gpu, int steps, int rounds) {
  // 256 products of at most 511 by 15 stay under 2^21.
  const auto value = [](int index, int bound) {
    return static_cast<float>(static_cast<int>((mix_bits(index + bound) >> 32) % (2 * bound + 1)) -
                              bound);
  };
  std::vector<__half> left;
  std::vector<__half> right;
  std::vector<float> sums(kTile);
  for (int i = 0; i < kTiles * kTile; ++i) {
    left.push_back(__float2half(value(i, 511)));
    right.push_back(__float2half(value(i, 15)));
    const int tile = i / kTile * kTile;
    for (int k = 0; k < 16; ++k)
      sums[i % kTile] += value(i / 16 * 16 + k, 511) * value(tile + 16 * k + i % 16, 15);
  }
  const DeviceArray<__half> a(left);
  const DeviceArray<__half> b(right);
  const DeviceArray<float> expected(sums);
  return on_every_sm(gpu, rounds, {"the tensor cores"}, [&](unsigned blocks, SmTally* tallies) {
    known_products<<<blocks, kThreads>>>(a.get(), b.get(), expected.get(), steps / kTiles, tallies);
  });
}

}  // namespace sdcwatch::probe
