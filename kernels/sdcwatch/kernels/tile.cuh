#pragma once

// How a warp reads its tiles. Each lane holds 16 bytes of each row in registers.

#include <sdcwatch/kernels/launch.cuh>
#include <sdcwatch/kernels/warp.cuh>
#include <sdcwatch/scan/detail/totals.hpp>

namespace sdcwatch::detail {

inline constexpr std::uint32_t kLaneWords = kTileRows * kLaneBytes / 4;

struct LaneTile {
  std::uint32_t words[kLaneWords];

  /// `address` is that of this lane's first bytes, and is aligned to them.
  __device__ void load_whole(const std::byte* address) {
#pragma unroll
    for (std::uint32_t row = 0; row < kTileRows; ++row) load_aligned(row, address);
  }

  /// The tile starts at byte `at` of a tensor of `size` bytes. What lies outside reads as zeros,
  /// and is never touched.
  __device__ void load(const std::byte* data, std::int64_t size, std::int64_t at) {
    const auto skew = static_cast<int>(reinterpret_cast<std::uintptr_t>(data + at) % 4);
    const std::byte* base = data + at - skew;
    // The tensor's ends, counted from `base`.
    const int begin = at >= skew ? 0 : skew - static_cast<int>(at);
    const auto end = static_cast<int>(min(size - at + skew, std::int64_t{kTileBytes + 4}));
    if (skew == 0 && (reinterpret_cast<std::uintptr_t>(base) | begin) % kLaneBytes == 0 &&
        (end % kLaneBytes == 0 || end > kTileBytes)) {
      load_aligned_part(base, begin, end);
    } else if (begin == 0 && end >= kTileBytes + (skew == 0 ? 0 : 4)) {
      load_shifted(base, skew, [&](int offset, const std::uint32_t* word) {
        return skew == 0 && offset % kRowBytes == kLaneBytes ? 0 : __ldg(word);
      });
    } else {
      load_edge(base, skew, begin, end);
    }
  }

  /// Before the tile key.
  [[nodiscard]] __device__ std::uint64_t digest(std::uint32_t own_key) const {
    // Hides that the key is the same in every tile, or 32 products would be kept in registers.
    asm volatile("mov.b32 %0, %0;" : "+r"(own_key));
    std::uint64_t sums[2] = {};
#pragma unroll
    for (std::uint32_t i = 0; i < kLaneWords; ++i) {
      sums[i % 2] += std::uint64_t{words[i]} * (own_key * slot_key(i));
    }
    return sums[0] + sums[1];
  }

 private:
  __device__ void load_aligned(std::uint32_t row, const std::byte* address) {
    const uint4 loaded = __ldg(reinterpret_cast<const uint4*>(address) + row * kTileLanes);
    words[4 * row] = loaded.x;
    words[4 * row + 1] = loaded.y;
    words[4 * row + 2] = loaded.z;
    words[4 * row + 3] = loaded.w;
  }

  __device__ void load_aligned_part(const std::byte* base, int begin, int end) {
    const auto mine = static_cast<int>(lane() * kLaneBytes);
#pragma unroll
    for (std::uint32_t& word : words) word = 0;
#pragma unroll
    for (std::uint32_t row = 0; row < kTileRows; ++row) {
      const auto offset = static_cast<int>(row * kRowBytes);
      if (offset >= begin - mine && offset < end - mine) load_aligned(row, base + mine);
    }
  }

  /// The tile starts `skew` bytes after `base`. `read(offset, address)` gives the aligned word at
  /// an offset from this lane's first.
  template <class Read>
  __device__ void load_shifted(const std::byte* base, int skew, Read&& read) {
    const auto* mine = reinterpret_cast<const std::uint32_t*>(base + lane() * kLaneBytes);
#pragma unroll
    for (std::uint32_t row = 0; row < kTileRows; ++row) {
      std::uint32_t loaded[5];
#pragma unroll
      for (std::uint32_t i = 0; i < 5; ++i) {
        const auto offset = static_cast<int>(row * kRowBytes + 4 * i);
        loaded[i] = read(offset, mine + offset / 4);
      }
#pragma unroll
      for (std::uint32_t i = 0; i < 4; ++i) {
        words[4 * row + i] = __funnelshift_r(loaded[i], loaded[i + 1], skew * 8);
      }
    }
  }

  /// Each end of the tensor may cut an aligned word. Eight lanes fetch the bytes of those two.
  __device__ void load_edge(const std::byte* base, int skew, int begin, int end) {
    const int head = begin & ~3;
    const int tail = end & ~3;
    const int at = (lane() < 4 ? head : tail) + static_cast<int>(lane() % 4);
    std::uint32_t byte = 0;
    if (lane() < 8 && at >= begin && at < end)
      byte = std::uint32_t{__ldg(reinterpret_cast<const unsigned char*>(base) + at)} << at % 4 * 8;
    const std::uint32_t head_word = __reduce_or_sync(kAllLanes, lane() < 4 ? byte : 0);
    const std::uint32_t tail_word = __reduce_or_sync(kAllLanes, lane() < 4 ? 0 : byte);

    const auto mine = static_cast<int>(lane() * kLaneBytes);
    const int own_head = head - mine;
    const int own_tail = tail - mine;
    load_shifted(base, skew, [&](int offset, const std::uint32_t* address) {
      std::uint32_t word = offset == own_head ? head_word : offset == own_tail ? tail_word : 0;
      if (offset > own_head && offset < own_tail) word = __ldg(address);
      return word;
    });
  }
};

/// The tiles that one warp reads, by their numbers within the tensor.
struct TileRun {
  std::uint64_t first;
  std::uint32_t stride;
  std::uint32_t count;
};

/// All lanes of a warp walk together.
class WarpWalk {
 public:
  __device__ WarpWalk(const ScanItem& item, TileRun run)
      : item_(item),
        run_(run),
        start_(static_cast<std::int64_t>(run.first * kTileBytes - item.position() % kTileBytes)),
        address_(data() + start_ + lane() * kLaneBytes) {
    run_.count = uniform(run.count);
    const bool has_whole =
        reinterpret_cast<std::uintptr_t>(address_) % kLaneBytes == 0 && run.count != 0;
    const bool ends_early = start_ + offset(run.count - 1) + kTileBytes > size();
    whole_begin_ = uniform(start_ < 0 ? 1 : 0);
    whole_end_ = uniform(has_whole ? run.count - (ends_early ? 1 : 0) : 0);
  }

  /// Asks L2 for the next few tiles, so that a short walk waits for memory only once.
  __device__ void prefetch() const {
    const std::byte* line = address_ + lane() * (kTileBytes / kTileLanes - kLaneBytes);
#pragma unroll
    for (std::uint32_t index = 1; index < ScanItem::kWarpTiles; ++index) {
      if (index < whole_end_) asm volatile("prefetch.global.L2 [%0];" ::"l"(line + offset(index)));
    }
  }

  [[nodiscard]] __device__ bool has_tile() const { return index_ < run_.count; }
  __device__ void advance() {
    ++index_;
    asm("" : "+r"(index_));  // Or it is counted a second time, in 64 bits.
  }

  __device__ void load(LaneTile& tile) const {
    if (index_ >= whole_begin_ && index_ < whole_end_)
      return tile.load_whole(address_ + offset(index_));
    tile.load(data(), size(), start_ + offset(index_));
  }

  /// Call it for each tile, or for none. The lanes hash the next 32 tiles' numbers at once, and
  /// pass them round.
  [[nodiscard]] __device__ TileKeys keys() {
    if (index_ % kTileLanes == 0)
      ahead_ = TileKeys((item_.position() + start_ + offset(index_ + lane())) / kTileBytes);
    const auto bits =
        __shfl_sync(kAllLanes, bit_cast<unsigned long long>(ahead_), static_cast<int>(index_));
    return bit_cast<TileKeys>(bits);
  }

 private:
  [[nodiscard]] __device__ const std::byte* data() const {
    return static_cast<const std::byte*>(item_.tensor.data);
  }
  [[nodiscard]] __device__ std::int64_t size() const {
    return static_cast<std::int64_t>(item_.size_bytes());
  }
  /// The largest stride, 8 times 65,535 tiles, has fewer than 2^32 bytes.
  [[nodiscard]] __device__ std::int64_t offset(std::uint32_t index) const {
    return static_cast<std::int64_t>(std::uint64_t{index} * (run_.stride * kTileBytes));
  }

  const ScanItem& item_;
  TileRun run_;
  std::int64_t start_;  ///< The first tile's first byte in the tensor. A shard may begin after it.
  const std::byte* address_;
  std::uint32_t index_ = 0;
  std::uint32_t whole_begin_;  ///< The turns whose tiles are aligned, and within the tensor.
  std::uint32_t whole_end_;
  TileKeys ahead_{};
};

}  // namespace sdcwatch::detail
