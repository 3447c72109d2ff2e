#pragma once

// The cells of a heat map, a byte each. page/heat.js decodes them.

#include <algorithm>
#include <cmath>
#include <vector>

#include "common/text.hpp"

namespace sdcwatch::report {

/// The `size` integers from `first` on, split into at most `most` bins of equal width.
struct Axis {
  Axis(std::int64_t from, std::int64_t length, std::int64_t most)
      : first(from),
        size(length),
        width((size + most - 1) / most),
        bins((size + width - 1) / width) {}
  [[nodiscard]] std::int64_t bin_of(std::int64_t value) const noexcept {
    return (value - first) / width;
  }
  [[nodiscard]] cli::Json json() const {
    return {{"first", first}, {"size", size}, {"width", width}, {"bins", bins}};
  }

  std::int64_t first, size, width, bins;
};

/// A heat map. A cell is 0 for no data, 255 for NaN, and otherwise 128 plus its value.
class Grid {
 public:
  Grid(const Axis& x, const Axis& y)
      : x_(x), y_(y), cells_(static_cast<std::size_t>(x.bins * y.bins), kNoData) {}

  /// Adds a value, clamped to +-126. A cell keeps the value furthest from 0, and NaN before all.
  void put(std::int64_t column, std::int64_t y, double value) {
    const int code = std::isnan(value)
                         ? kNotFinite
                         : kZero + static_cast<int>(std::lround(std::clamp(value, -126.0, 126.0)));
    std::uint8_t& cell = cells_.at(static_cast<std::size_t>(y_.bin_of(y) * x_.bins + column));
    if (cell == kNoData || std::abs(code - kZero) > std::abs(cell - kZero))
      cell = static_cast<std::uint8_t>(code);
  }

  /// Null if no cell has data.
  [[nodiscard]] cli::Json json() const {
    if (std::ranges::count(cells_, kNoData) == std::ssize(cells_)) return {};
    return {{"x", x_.json()}, {"y", y_.json()}, {"cells", base64()}};
  }

 private:
  static constexpr std::uint8_t kNoData = 0;
  static constexpr int kZero = 128;
  static constexpr int kNotFinite = 255;

  [[nodiscard]] std::string base64() const {
    constexpr const char* kDigits =
        "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
    std::string text;
    for (std::size_t at = 0; at < cells_.size(); at += 3) {
      std::uint32_t bits = 0;
      for (std::size_t i = at; i < at + 3; ++i)
        bits = bits << 8 | (i < cells_.size() ? cells_[i] : 0);
      for (int shift = 18; shift >= 0; shift -= 6) text += kDigits[bits >> shift & 63];
    }
    return text;
  }

  Axis x_;
  Axis y_;
  std::vector<std::uint8_t> cells_;
};

}  // namespace sdcwatch::report
