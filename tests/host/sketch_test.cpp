#include "../support/catch.hpp"
#include "../support/differences.hpp"

using namespace sdcwatch;

TEST_CASE("A sketch gives the distance within a factor of 4 in 99% of trials", "[sketch]") {
  std::size_t in_all = 0;
  for (std::size_t shape = 0; shape < test::kShapes.size(); ++shape) {
    std::size_t within = 0;
    for (std::uint64_t seed = 0; seed < 1000; ++seed) {
      const double ratio = test::estimate_ratio(shape, seed);
      within += ratio > 0.25 && ratio < 4 ? 1 : 0;
    }
    CAPTURE(test::kShapes[shape]);
    CHECK(within >= 980);  // Two errors of like size can meet in one entry, and cancel.
    in_all += within;
  }
  CHECK(in_all >= 990 * test::kShapes.size());
}

TEST_CASE("Below its floor a sketch says 'less than', never 0", "[sketch]") {
  std::vector<float> values = test::normal_values(10000, 1);
  const Summary healthy = scan(values);
  test::flip_bit(&values[5], 0);

  const Distance distance = scan(values).distance_to(healthy);

  CHECK(distance.below_floor);
  CHECK(std::abs(distance.value / healthy.l2_norm() - 0x1p-20) < 1e-12);
  CHECK(std::isnan(scan(values, {.parts = Parts::kMoments}).distance_to(healthy).value));
}

TEST_CASE("Distances hold at the ends of the fp64 range", "[sketch]") {
  const double scale = GENERATE(1e-300, 1e300);
  const std::vector<double> zeros(100);
  std::vector<double> values(100);
  values[42] = scale;
  const double ratio = scan(values).distance_to(scan(zeros)).value / scale;
  CHECK((ratio > 0.25 && ratio < 4));
}
