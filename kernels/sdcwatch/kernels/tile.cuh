#pragma once

// How a warp reads its tiles. Each lane holds 16 bytes of each row in registers.

#include <sdcwatch/kernels/launch.cuh>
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

  /// The tile starts at byte `at` of a tensor of `size` bytes. What lies outside reads as zeros.
  __device__ void load(const std::byte* data, std::int64_t size, std::int64_t at) {
    const std::int64_t mine = at + threadIdx.x % kTileLanes * kLaneBytes;
    const std::byte* address = data + mine;
    const bool aligned = reinterpret_cast<std::uintptr_t>(address) % kLaneBytes == 0;
    if (at >= 4 && at + kTileBytes + 4 <= size) {
#pragma unroll
      for (std::uint32_t row = 0; row < kTileRows; ++row) load_shifted(row, address);
    } else {
      // Both ends, relative to this lane's first byte.
      const auto near = [](std::int64_t x) {
        return static_cast<int>(x < 0 ? 0 : x > kTileBytes ? kTileBytes : x);
      };
#pragma unroll
      for (std::uint32_t row = 0; row < kTileRows; ++row) {
        load_edge(row, address, near(-mine), near(size - mine), aligned);
      }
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

  __device__ void load_shifted(std::uint32_t row, const std::byte* address) {
    const auto skew = static_cast<std::uint32_t>(reinterpret_cast<std::uintptr_t>(address) % 4);
    const auto* from = reinterpret_cast<const std::uint32_t*>(address - skew) + row * kRowBytes / 4;
    std::uint32_t loaded[5];
#pragma unroll
    for (std::uint32_t i = 0; i < 5; ++i) loaded[i] = __ldg(from + i);
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      words[4 * row + i] = __funnelshift_r(loaded[i], loaded[i + 1], skew * 8);
    }
  }

  __device__ void load_edge(std::uint32_t row, const std::byte* address, int begin, int end,
                            bool aligned) {
    const auto first = static_cast<int>(row * kRowBytes);
    const auto last = static_cast<int>(first + kLaneBytes);
    if (aligned && first >= begin && last <= end) return load_aligned(row, address);
    std::uint64_t halves[2] = {};
#pragma unroll 1
    for (int at = max(first, begin); at < min(last, end); ++at) {
      const std::uint64_t byte = __ldg(reinterpret_cast<const unsigned char*>(address) + at);
      halves[0] |= at % 16 < 8 ? byte << (at % 8 * 8) : 0;
      halves[1] |= at % 16 < 8 ? 0 : byte << (at % 8 * 8);
    }
#pragma unroll
    for (std::uint32_t i = 0; i < 4; ++i) {
      words[4 * row + i] = static_cast<std::uint32_t>(halves[i / 2] >> (i % 2 * 32));
    }
  }
};

/// Every `stride`-th tile of a tensor, from `first` up to `last`. All lanes of a warp walk
/// together.
class WarpWalk {
 public:
  __device__ WarpWalk(const ScanItem& item, std::uint64_t first, std::uint64_t last,
                      std::uint32_t stride)
      : item_(item),
        first_(first),
        stride_(stride),
        turns_(turns_before(last)),
        address_(data() + start() + threadIdx.x % kTileLanes * kLaneBytes) {
    if (reinterpret_cast<std::uintptr_t>(address_) % kLaneBytes != 0) return;
    whole_begin_ = start() < 0 ? 1 : 0;
    whole_end_ =
        turns_before((item.position() % kTileBytes + item.tensor.size_bytes()) / kTileBytes);
  }

  [[nodiscard]] __device__ bool has_tile() const { return turn_ < turns_; }
  __device__ void advance() { ++turn_; }

  __device__ void load(LaneTile& tile) const {
    const std::uint64_t offset = std::uint64_t{turn_} * stride_ * kTileBytes;
    if (turn_ >= whole_begin_ && turn_ < whole_end_) return tile.load_whole(address_ + offset);
    tile.load(data(), static_cast<std::int64_t>(item_.tensor.size_bytes()),
              start() + static_cast<std::int64_t>(offset));
  }

  /// Call it for each tile. The lanes hash the next 32 tiles' numbers at once, and pass them round.
  [[nodiscard]] __device__ TileKeys keys() {
    if (turn_ % kTileLanes == 0) {
      const std::uint64_t turn = turn_ + threadIdx.x % kTileLanes;
      ahead_ = TileKeys(item_.position() / kTileBytes + first_ + turn * stride_);
    }
    const auto bits =
        __shfl_sync(~0U, bit_cast<unsigned long long>(ahead_), static_cast<int>(turn_));
    return bit_cast<TileKeys>(bits);
  }

 private:
  [[nodiscard]] __device__ const std::byte* data() const {
    return static_cast<const std::byte*>(item_.tensor.data);
  }

  /// The first tile's first byte in the tensor. A shard may begin within a tile.
  [[nodiscard]] __device__ std::int64_t start() const {
    return static_cast<std::int64_t>(first_ * kTileBytes - item_.position() % kTileBytes);
  }

  [[nodiscard]] __device__ std::uint32_t turns_before(std::uint64_t tile) const {
    return tile > first_ ? static_cast<std::uint32_t>(ceil_div(tile - first_, stride_)) : 0;
  }

  const ScanItem& item_;
  std::uint64_t first_;
  std::uint32_t stride_;
  std::uint32_t turns_;
  const std::byte* address_;
  std::uint32_t turn_ = 0;
  std::uint32_t whole_begin_ = 0;  ///< The turns whose tiles are aligned, and within the tensor.
  std::uint32_t whole_end_ = 0;
  TileKeys ahead_{};
};

}  // namespace sdcwatch::detail
