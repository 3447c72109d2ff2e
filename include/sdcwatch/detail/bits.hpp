#pragma once

// Bit casts, hashes and rounding up, mostly for host and device code alike.

#include <cstdint>
#include <cstring>
#include <sdcwatch/detail/host_device.hpp>
#include <string_view>

namespace sdcwatch::detail {

/// Like `std::bit_cast`, which device code cannot call.
template <class To, class From>
SDCWATCH_HOST_DEVICE inline To bit_cast(const From& from) noexcept {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(static_cast<void*>(&to), static_cast<const void*>(&from), sizeof(To));
  return to;
}

/// A bijective hash (the SplitMix64 step). Stored evidence depends on it, so it can never change.
SDCWATCH_HOST_DEVICE constexpr std::uint64_t mix(std::uint64_t x) noexcept {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

/// A hash of several integers or enumerators.
template <class Next, class... Rest>
SDCWATCH_HOST_DEVICE constexpr std::uint64_t mix(std::uint64_t first, Next next,
                                                 Rest... rest) noexcept {
  return mix(mix(first) ^ static_cast<std::uint64_t>(next), rest...);
}

/// A hash of text that is the same in every process and release, unlike `std::hash`.
constexpr std::uint64_t hash_text(std::string_view text) noexcept {
  std::uint64_t hash = text.size();
  for (const char c : text) hash = mix(hash ^ static_cast<unsigned char>(c));
  return hash;
}

SDCWATCH_HOST_DEVICE constexpr std::uint64_t ceil_div(std::uint64_t a, std::uint64_t b) noexcept {
  return (a + b - 1) / b;
}

}  // namespace sdcwatch::detail
