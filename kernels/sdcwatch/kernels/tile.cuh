#pragma once

// How a warp loads its tiles into registers, at any alignment and without reading outside the
// tensor. Each lane holds 16 bytes of each of a tile's 8 rows.

#include <sdcwatch/kernels/launch.cuh>
#include <sdcwatch/kernels/warp.cuh>
#include <sdcwatch/scan/detail/totals.hpp>

namespace sdcwatch::detail {

inline constexpr std::uint32_t kLaneWords = kTileRows * kLaneBytes / 4;

/// One lane's 128 bytes of a tile.
struct LaneTile {
  std::uint32_t words[kLaneWords];

  /// The fast path, for a tile that lies wholly within the tensor. `address` points at this lane's
  /// first 16 bytes, and must be 16-byte aligned.
  __device__ void load_whole(const std::byte* address) {
#pragma unroll
    for (std::uint32_t row = 0; row < kTileRows; ++row) load_aligned(row, address);
  }

  /// The general path. The tile starts at byte `at`, which may be negative, of a tensor of `size`
  /// bytes. Bytes outside the tensor become zeros, and are never read.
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

  /// This lane's part of the tile's digest, before it is multiplied by the tile's key. `own_key` is
  /// the lane's key.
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

  /// For a partial tile whose ends, `begin` and `end`, are both 16-byte aligned.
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

  /// Loads a tile that starts `skew` bytes after the aligned `base`, by shifting pairs of aligned
  /// words. `read(offset, address)` returns the word at `offset` bytes from this lane's first.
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

  /// For an unaligned, partial tile. Each end of the tensor may cut through an aligned word, so
  /// eight lanes fetch those two words byte by byte.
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

/// Iterates over the tiles of a `TileRun`. All lanes of a warp use it together.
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
    asm("" : "+r"(index_));  // Otherwise the compiler keeps a second, 64-bit counter.
  }

  __device__ void load(LaneTile& tile) const {
    if (index_ >= whole_begin_ && index_ < whole_end_)
      return tile.load_whole(address_ + offset(index_));
    tile.load(data(), size(), start_ + offset(index_));
  }

  /// The current tile's keys. Call it for every tile or for none: on every 32nd tile the lanes hash
  /// the next 32 tiles' numbers, one each, and later calls fetch those by a shuffle.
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
  /// The distance in bytes from the run's first tile. The stride in bytes fits 32 bits, since it is
  /// at most 8 times 65,535 tiles.
  [[nodiscard]] __device__ std::int64_t offset(std::uint32_t index) const {
    return static_cast<std::int64_t>(std::uint64_t{index} * (run_.stride * kTileBytes));
  }

  const ScanItem& item_;
  TileRun run_;
  std::int64_t start_;  ///< The first tile's byte offset. Negative if a shard starts mid-tile.
  const std::byte* address_;
  std::uint32_t index_ = 0;
  std::uint32_t whole_begin_;  ///< The range of indices for which `load_whole` applies.
  std::uint32_t whole_end_;
  TileKeys ahead_{};
};

}  // namespace sdcwatch::detail
