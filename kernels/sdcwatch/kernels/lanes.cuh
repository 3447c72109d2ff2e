#pragma once

// How a GPU's threads share a unit of a pass. See verify/detail/passes/pass.hpp.

#include <sdcwatch/verify/detail/passes/sweep.hpp>

namespace sdcwatch::detail {

/// The elements of one 16-byte access.
template <class Word>
struct Pack {
  static constexpr std::uint32_t kCount = sizeof(uint4) / sizeof(Word);

  Word words[kCount];

  /// How many elements lie before the first that may start a pack.
  __device__ static std::uint32_t skew(const Word* address) {
    return (0 - reinterpret_cast<std::uintptr_t>(address)) % sizeof(uint4) / sizeof(Word);
  }

  __device__ static Pack load(const Word* aligned) {
    return bit_cast<Pack>(*reinterpret_cast<const uint4*>(aligned));
  }
  __device__ void store(Word* aligned) const {
    *reinterpret_cast<uint4*>(aligned) = bit_cast<uint4>(*this);
  }

  /// From element `from` of a line that wraps round after `period`, at any alignment.
  __device__ static Pack gather(const Word* line, std::uint64_t from, std::uint64_t period) {
    const Word* next = line + from;
    const Word* const end = line + period;
    if (from + kCount <= period && skew(next) == 0) return load(next);
    Pack pack;
#pragma unroll
    for (Word& word : pack.words) {
      word = *next;
      if (++next == end) next = line;
    }
    return pack;
  }
};

/// One warp. Where elements are adjacent, each lane takes a pack at a time.
struct WarpLanes {
  static constexpr std::uint32_t kCount = 32;

  __device__ static std::uint64_t count() { return kCount; }
  __device__ static std::uint64_t index() { return threadIdx.x % kCount; }
  __device__ static bool any(bool value) { return __any_sync(~0U, value) != 0; }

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

  template <class Word, class Own, class Other, class Visit>
  __device__ static void run(const Sweep& s, Words<Word> words, Own* own, Other other,
                             Visit& visit) {
    constexpr std::uint32_t kEach = Pack<Word>::kCount;
    auto* const line =
        static_cast<std::conditional_t<std::is_const_v<Own>, const Word, Word>*>(own) + s.own_start;
    const auto length = static_cast<std::uint32_t>(s.end - s.first);
    const std::uint32_t head = s.step == 1 ? min(Pack<Word>::skew(line + s.first), length) : length;
    const std::uint32_t packed = (length - head) / kEach * kEach;
    for (std::uint32_t at = index() * kEach; at < packed; at += kCount * kEach)
      visit_pack(s, s.first + head + at, line, other, visit);
    for (std::uint32_t at = index(); at < length - packed; at += kCount) {
      const std::uint64_t i = s.first + (at < head ? at : at + packed);
      Sweep::visit_one(words, own, s.own_start + i * s.step, other,
                       s.other_start + s.counterpart(i) * s.step, i, visit);
    }
  }

 private:
  /// As `Sweep::visit_one`, for the pack that starts with element `i` of `line`.
  template <class Own, class Other, class Visit>
  __device__ static void visit_pack(const Sweep& s, std::uint64_t i, Own* line, Other other,
                                    Visit& visit) {
    using Word = std::remove_const_t<Own>;
    Pack<Word> own{};
    Pack<Word> counterparts{};
    if constexpr (std::is_const_v<Own>) own = Pack<Word>::load(line + i);
    if constexpr (!std::is_null_pointer_v<Other>) {
      counterparts = Pack<Word>::gather(static_cast<const Word*>(other) + s.other_start,
                                        s.counterpart(i), s.period);
    }
#pragma unroll
    for (std::uint32_t k = 0; k < Pack<Word>::kCount; ++k) {
      if constexpr (std::is_const_v<Own>) {
        visit(own.words[k], counterparts.words[k], i + k);
      } else {
        own.words[k] = visit(counterparts.words[k], i + k);
      }
    }
    if constexpr (!std::is_const_v<Own>) own.store(line + i);
  }
};

/// One block of whole warps.
struct BlockLanes {
  static constexpr std::uint32_t kMost = 1024;

  __device__ static std::uint64_t count() { return blockDim.x; }
  __device__ static std::uint64_t index() { return threadIdx.x; }

  __device__ static double sum(double value) {
    __shared__ double of_warps[kMost / WarpLanes::kCount];
    const std::uint64_t lane = WarpLanes::index();
    value = WarpLanes::sum(value);
    __syncthreads();  // The last sum may still be reading.
    if (lane == 0) of_warps[threadIdx.x / WarpLanes::kCount] = value;
    __syncthreads();
    return WarpLanes::sum(lane < blockDim.x / WarpLanes::kCount ? of_warps[lane] : 0);
  }
};

}  // namespace sdcwatch::detail
