#pragma once

// The pseudo-random keys and weights through which the digest and the sketch depend on an element's
// position. Stored evidence depends on every constant here. docs/formats.md has the definitions.
//
// A tensor is cut into *tiles* of 4 KiB by logical position. A tile is what one warp loads: 8
// *rows* of 32 *lanes* of 16 bytes. Each key is the product of a key for the tile and a key for the
// place within the tile, so no element needs a hash of its own. The CPU reads the inner keys from a
// table in L1. A GPU thread sees the same places in every tile, and has them as immediates.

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

/// The lane and slot of the `index`-th item of a tile, for items of `item_bytes` each.
struct Place {
  std::uint32_t lane;
  std::uint32_t slot;  ///< The item's number among those of its lane, over all rows.

  SDCWATCH_HOST_DEVICE constexpr Place(std::uint32_t index, std::uint32_t item_bytes) noexcept
      : lane(index * item_bytes / kLaneBytes % kTileLanes),
        slot(index * item_bytes / kRowBytes * (kLaneBytes / item_bytes) +
             index % (kLaneBytes / item_bytes)) {}
};

// Digest keys are odd, so that multiplying a word by a key loses none of the word's bits.
SDCWATCH_HOST_DEVICE constexpr std::uint32_t lane_key(std::uint32_t lane) noexcept {
  return static_cast<std::uint32_t>(mix(0x1000 + lane)) | 1;
}
SDCWATCH_HOST_DEVICE constexpr std::uint32_t slot_key(std::uint32_t slot) noexcept {
  return static_cast<std::uint32_t>(mix(0x2000 + slot)) | 1;
}

// Sketch weights have a mean square of 1. They vary in size as well as in sign: with weights of
// only 1 and -1, two equal errors would cancel half of the time.
SDCWATCH_HOST_DEVICE constexpr float lane_weight(std::uint32_t lane) noexcept {
  return (mix(0x3000 + lane) & 1) != 0 ? -1.0F : 1.0F;
}
SDCWATCH_HOST_DEVICE constexpr float slot_weight(std::uint32_t slot) noexcept {
  const std::uint64_t hash = mix(0x4000 + slot);
  const auto size = static_cast<float>(492 + static_cast<int>((hash >> 8) % 984)) / 1024;
  return (hash & 1) != 0 ? -size : size;
}

/// The sketch entry for the element at `index` in a tile, before `TileKeys::bucket_xor` is applied.
/// It is the XOR of the index's octal digits, which spreads elements at any power-of-two stride
/// over different entries. Real faults have such strides.
SDCWATCH_HOST_DEVICE constexpr std::uint32_t bucket_of(std::uint32_t index) noexcept {
  index ^= index >> 6;
  return (index ^ (index >> 3)) % kSketchSize;
}

/// The keys of one tile, which all come from one hash of the tile's number.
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
  /// The factor on all of the tile's sketch weights: a random sign times a size in [0.75, 1.25).
  [[nodiscard]] SDCWATCH_HOST_DEVICE float weight() const noexcept {
    const auto bits = static_cast<std::uint32_t>(hash_);
    const float size = bit_cast<float>(0x3f800000 | (bits & 0x003fff00)) - 0.25F;
    return bit_cast<float>(bit_cast<std::uint32_t>(size) | (bits & 0x80000000));
  }

 private:
  std::uint64_t hash_;
};

}  // namespace sdcwatch::detail
