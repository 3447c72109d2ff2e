#pragma once

// What all CPU scanners share: the iteration over a tensor's tiles, and the tables of keys within a
// tile.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstring>
#include <sdcwatch/scan/detail/totals.hpp>

namespace sdcwatch::detail {

static_assert(std::endian::native == std::endian::little, "digests read little-endian words");

template <class T>
T load(const std::byte* from) noexcept {
  T value;
  std::memcpy(&value, from, sizeof(T));
  return value;
}

/// Iterates over every `stride`-th tile of a tensor. A partial tile at either end is copied and
/// padded with zeros, so that callers always get 4 KiB.
class TileWalk {
 public:
  TileWalk(const Tensor& tensor, std::uint32_t stride) noexcept
      : data_(static_cast<const std::byte*>(tensor.data)),
        position_(tensor.offset * size_of(tensor.dtype)),
        left_(tensor.size_bytes()),
        gap_(std::uint64_t{stride - 1} * kTileBytes) {}

  /// The next tile, which is valid until the following call, or null after the last.
  const std::byte* next() noexcept {
    if (left_ == 0) return nullptr;
    const std::uint64_t start = position_ % kTileBytes;
    const std::uint64_t size = std::min(kTileBytes - start, left_);
    const std::byte* tile = data_;
    if (size < kTileBytes) {
      std::memset(padded_, 0, kTileBytes);
      std::memcpy(padded_ + start, data_, size);
      tile = padded_;
    }
    index_ = position_ / kTileBytes;
    const std::uint64_t passed = std::min(size + gap_, left_);
    data_ += passed;
    position_ += passed;
    left_ -= passed;
    return tile;
  }

  [[nodiscard]] TileKeys keys() const noexcept { return TileKeys(index_); }

  /// A tile's worth of memory to prefetch while the current one is worked on.
  [[nodiscard]] const std::byte* ahead() const noexcept {
    return left_ >= gap_ + std::uint64_t{2} * kTileBytes ? data_ + gap_ + kTileBytes : padded_;
  }

 private:
  const std::byte* data_;
  std::uint64_t position_;
  std::uint64_t left_;
  std::uint64_t gap_;
  std::uint64_t index_ = 0;
  alignas(64) std::byte padded_[kTileBytes];
};

/// The digest key of each 32-bit word in a tile.
inline const std::uint32_t* word_keys() noexcept {
  // A second copy follows, shifted by one word, from which vector code loads the odd words' keys.
  alignas(64) static const auto table = [] {
    std::array<std::uint32_t, std::size_t{2} * kTileWords> keys{};
    for (std::uint32_t word = 0; word < kTileWords; ++word) {
      const Place place(word, 4);
      keys[word] = lane_key(place.lane) * slot_key(place.slot);
      if (word != 0) keys[kTileWords + word - 1] = keys[word];
    }
    return keys;
  }();
  return table.data();
}

/// The sketch weight of each element in a tile.
template <std::uint32_t kElementBytes>
const float* element_weights() noexcept {
  alignas(64) static const auto table = [] {
    std::array<float, kTileBytes / kElementBytes> weights{};
    for (std::uint32_t index = 0; index < weights.size(); ++index) {
      const Place place(index, kElementBytes);
      weights[index] = lane_weight(place.lane) * slot_weight(place.slot);
    }
    return weights;
  }();
  return table.data();
}

/// Copies `count` elements, counting the non-finite ones and writing zeros in their place.
template <Dtype kDtype>
void copy_finite(const std::byte* from, std::byte* to, std::size_t count, Totals& totals) noexcept {
  using F = Format<kDtype>;
  for (std::size_t at = 0; at < count * size_of(kDtype); at += size_of(kDtype)) {
    auto bits = load<typename F::Bits>(from + at);
    if (!F::is_finite(bits)) {
      ++(F::is_inf(bits) ? totals.inf_count : totals.nan_count);
      bits = 0;
    }
    std::memcpy(to + at, &bits, sizeof(bits));
  }
}

}  // namespace sdcwatch::detail
