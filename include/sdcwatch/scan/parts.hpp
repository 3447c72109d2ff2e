#pragma once

// Selects what a scan computes.

#include <cstdint>
#include <sdcwatch/scan/tensor.hpp>

namespace sdcwatch {

/// The parts of a `Summary`. Combine them with `|`. The values are stored in evidence logs.
enum class Parts : std::uint8_t {
  kNone = 0,
  kDigest = 1,
  kMoments = 2,        ///< Norm, kurtosis, largest magnitude, and counts of NaN, Inf and zero.
  kSketch = 4 | 2,     ///< Includes the moments.
  kHistogram = 8 | 2,  ///< Includes the moments.
  kAll = 15,
};

SDCWATCH_HOST_DEVICE constexpr Parts operator|(Parts a, Parts b) noexcept {
  return static_cast<Parts>(static_cast<unsigned>(a) | static_cast<unsigned>(b));
}

SDCWATCH_HOST_DEVICE constexpr Parts operator&(Parts a, Parts b) noexcept {
  return static_cast<Parts>(static_cast<unsigned>(a) & static_cast<unsigned>(b));
}

namespace detail {

/// Whether `parts` includes all of `wanted`.
SDCWATCH_HOST_DEVICE constexpr bool has(Parts parts, Parts wanted) noexcept {
  return (parts & wanted) == wanted;
}

/// The wanted parts that apply to a type. Integers get only a digest: read as floats, ordinary
/// integers could look like NaN.
SDCWATCH_HOST_DEVICE constexpr Parts parts_for(Dtype dtype, Parts wanted) noexcept {
  return is_float(dtype) ? wanted : wanted & Parts::kDigest;
}

}  // namespace detail
}  // namespace sdcwatch
