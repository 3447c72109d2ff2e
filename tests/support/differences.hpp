#pragma once

// Shapes of corruption, for judging how well a sketch estimates their size.

#include <sdcwatch/scan/scan.hpp>

#include "reference.hpp"

namespace test {

inline constexpr std::array kShapes = {"one element",    "two elements", "32 in a row",
                                       "32 at a stride", "a column",     "a tile",
                                       "dense noise",    "all scaled"};

/// The estimate over the true distance, for a random tensor and one of kShapes.
inline double estimate_ratio(std::size_t shape, std::uint64_t seed) {
  constexpr std::size_t kSide = 128;
  std::mt19937_64 random(seed);
  static const std::vector<float> noise = normal_values(4 * kSide * kSide, 1);
  const auto draw = [&] {
    return noise.begin() + static_cast<std::ptrdiff_t>(random() % (3 * kSide * kSide));
  };
  const auto start = draw();
  const std::vector<float> healthy(start, start + kSide * kSide);
  std::vector<float> faulty = healthy;
  const std::size_t first = random() % (kSide * kSide / 2);
  const std::size_t stride = std::size_t{2} << random() % 5;
  const auto zero = [&](std::size_t from, std::size_t step, std::size_t count) {
    for (std::size_t i = 0; i < count; ++i) faulty[from + i * step] = 0;
  };
  if (shape <= 1) faulty[first] += 1 + *draw() * *draw() / 16;
  if (shape == 1) faulty[random() % faulty.size()] *= -1;
  if (shape == 2 || shape == 3) zero(first, shape == 2 ? 1 : stride, 32);
  if (shape == 4) zero(first % 1024, 1024, 16);
  for (std::size_t row = 0; shape == 5 && row < 16; ++row) zero(first + row * kSide, 1, 16);
  auto more = draw();
  for (float& value : faulty) value += shape == 6 ? 1e-3F * *more++ : shape == 7 ? value / 64 : 0;

  long double squares = 0;
  for (std::size_t i = 0; i < healthy.size(); ++i)
    squares += std::pow(static_cast<long double>(healthy[i] - faulty[i]), 2);
  const std::uint64_t offset = random() >> 30;
  const auto summary = [&](const std::vector<float>& v) {
    return sdcwatch::scan({v.data(), v.size(), Dtype::kFloat32, offset});
  };
  return summary(healthy).distance_to(summary(faulty)).value /
         static_cast<double>(std::sqrt(squares));
}

}  // namespace test
