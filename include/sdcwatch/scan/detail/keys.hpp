#pragma once

// How the digest and the sketch depend on an element's position. Stored evidence depends on every
// constant here; docs/scan.md has the definitions.
//
// A tensor is cut into tiles by logical position. Each key is the product of one for the tile and
// one for the place within it, so no element needs a hash of its own: the CPU reads the inner keys
// from a table in L1, and a GPU thread, which sees the same places in every tile, has them as
// immediates. A tile is what one warp loads: 8 rows of 32 lanes of 16 bytes.

#include <cstdint>
#include <sdcwatch/detail/bits.hpp>

namespace sdcwatch::detail {

inline constexpr std::uint32_t kLaneBytes = 16;
inline constexpr std::uint32_t kTileLanes = 32;
inline constexpr std::uint32_t kTileRows = 8;
inline constexpr std::uint32_t kRowBytes = kTileLanes * kLaneBytes;
inline constexpr std::uint32_t kTileBytes = kTileRows * kRowBytes;
inline constexpr std::uint32_t kTileWords = kTileBytes / 4;
inline constexpr std::uint32_t kSketchSize = 8;

/// Where the `index`-th item of a tile lies, for items of `item_bytes`.
struct Place {
  std::uint32_t lane;
  std::uint32_t slot;  ///< Its number among the items of that lane, over all rows.

  SDCWATCH_HOST_DEVICE constexpr Place(std::uint32_t index, std::uint32_t item_bytes) noexcept
      : lane(index * item_bytes / kLaneBytes % kTileLanes),
        slot(index * item_bytes / kRowBytes * (kLaneBytes / item_bytes) +
             index % (kLaneBytes / item_bytes)) {}
};

// Digest keys are odd, so that a product with one loses no bit.
SDCWATCH_HOST_DEVICE constexpr std::uint32_t lane_key(std::uint32_t lane) noexcept {
  return static_cast<std::uint32_t>(mix(0x1000 + lane)) | 1;
}
SDCWATCH_HOST_DEVICE constexpr std::uint32_t slot_key(std::uint32_t slot) noexcept {
  return static_cast<std::uint32_t>(mix(0x2000 + slot)) | 1;
}

// Sketch weights have a mean square of 1. They vary in size as well as sign, since equal errors
// would cancel under bare signs half of the time.
SDCWATCH_HOST_DEVICE constexpr float lane_weight(std::uint32_t lane) noexcept {
  return (mix(0x3000 + lane) & 1) != 0 ? -1.0F : 1.0F;
}
SDCWATCH_HOST_DEVICE constexpr float slot_weight(std::uint32_t slot) noexcept {
  const std::uint64_t hash = mix(0x4000 + slot);
  const auto size = static_cast<float>(492 + static_cast<int>((hash >> 8) % 984)) / 1024;
  return (hash & 1) != 0 ? -size : size;
}

/// The sketch entry for an element, before its tile's twist. XOR of the octal digits sends
/// elements at any power-of-two stride to different entries, and real faults have such strides.
SDCWATCH_HOST_DEVICE constexpr std::uint32_t bucket_of(std::uint32_t index) noexcept {
  index ^= index >> 6;
  return (index ^ (index >> 3)) % kSketchSize;
}

class TileKeys {
 public:
  TileKeys() = default;
  SDCWATCH_HOST_DEVICE constexpr explicit TileKeys(std::uint64_t tile) noexcept
      : hash_(mix(tile)) {}

  [[nodiscard]] SDCWATCH_HOST_DEVICE constexpr std::uint64_t digest_key() const noexcept {
    return hash_ | 1;
  }
  /// XORed into each element's bucket.
  [[nodiscard]] SDCWATCH_HOST_DEVICE constexpr std::uint32_t bucket_xor() const noexcept {
    return static_cast<std::uint32_t>(hash_ >> 32) % kSketchSize;
  }
  /// A random sign times a size in [0.75, 1.25).
  [[nodiscard]] SDCWATCH_HOST_DEVICE float weight() const noexcept {
    const auto bits = static_cast<std::uint32_t>(hash_);
    const float size = bit_cast<float>(0x3f800000 | (bits & 0x003fff00)) - 0.25F;
    return bit_cast<float>(bit_cast<std::uint32_t>(size) | (bits & 0x80000000));
  }

 private:
  std::uint64_t hash_;
};

}  // namespace sdcwatch::detail
