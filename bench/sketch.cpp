// How close a sketch's distance is to the true one, and how much rounding lies under its floor.

#include <sdcwatch/detail/fmt.hpp>

#include "../tests/support/differences.hpp"
#include "timing.hpp"

int main() try {
  constexpr int kTrials = 20000;
  for (std::size_t shape = 0; shape < test::kShapes.size(); ++shape) {
    int within[2] = {};
    for (std::uint64_t seed = 0; seed < kTrials; ++seed) {
      const double octaves = std::abs(std::log2(test::estimate_ratio(shape, seed)));
      within[0] += octaves < 1 ? 1 : 0;
      within[1] += octaves < 2 ? 1 : 0;
    }
    fmt::print("{:<16} within 2x: {:5.1f}%   within 4x: {:6.2f}%\n", test::kShapes[shape],
               100.0 * within[0] / kTrials, 100.0 * within[1] / kTrials);
  }

  long double worst = 0;
  for (std::uint64_t seed = 0; seed < 6000; ++seed) {
    const sdcwatch::Dtype dtype = test::kFloatTypes[seed % 6];
    const std::size_t count = std::size_t{1} << seed / 30 % 18;
    const test::Bytes bytes = test::random_elements(dtype, count, test::kFills[seed / 6 % 5], seed);
    const sdcwatch::Tensor tensor(bytes.data(), count, dtype);
    const test::Reference exact(tensor);
    if (exact.sum2 != 0)
      worst = std::max(worst, exact.sketch_error(sdcwatch::scan(tensor)) / std::sqrt(exact.sum2));
  }
  fmt::print("largest rounding error in 6,000 sketches: {:.1e} of the norm; the floor is {:.1e}\n",
             static_cast<double>(worst), sdcwatch::detail::kSketchFloor);
} catch (const std::exception& error) {
  return bench::fail(error);
}
