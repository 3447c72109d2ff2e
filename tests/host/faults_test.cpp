#include <sdcwatch/faults/faults.hpp>
#include <vector>

#include "../support/catch.hpp"

using namespace sdcwatch::faults;

namespace {

/// The places at which one call has changed 16 rows of 16 threes.
std::vector<int> places(Defect& defect) {
  std::vector<float> values(256, 3.0F);
  defect.next(kFloat32, 256, 16).apply(values.data());
  std::vector<int> changed;
  for (int i = 0; i < 256; ++i) {
    if (values[i] != 3) changed.push_back(i);
  }
  return changed;
}

}  // namespace

TEST_CASE("Each effect does to a value what its name says", "[faults]") {
  const auto [effect, expected] =
      GENERATE(table<Effect, float>({{Effect::kZero, 0.0F},
                                     {Effect::kLowMantissaBit, 0x1.800002p1F},
                                     {Effect::kHighMantissaBit, 2.0F},
                                     {Effect::kLowExponentBit, 6.0F},
                                     {Effect::kHighExponentBit, 0x1p-127F},
                                     {Effect::kSignBit, -3.0F},
                                     {Effect::kStuckBit, 0x1.800002p1F},
                                     {Effect::kScale, 12.0F},
                                     {Effect::kInf, INFINITY}}));
  float value = 3;

  Defect({.effect = effect}).next(kFloat32, 1, 1).apply(&value);

  CHECK(value == expected);
}

TEST_CASE("A spread is one element, every nth, or a tile, and may be the same in each call",
          "[faults]") {
  Defect one({.fixed = true});
  Defect periodic({.spread = Spread::kPeriodic, .period = 32});
  Defect tile({.spread = Spread::kTile});

  const std::vector<int> first = places(one);
  const std::vector<int> every = places(periodic);
  const std::vector<int> square = places(tile);

  CHECK(first.size() == 1);
  CHECK(places(one) == first);
  REQUIRE(every.size() == 8);
  CHECK(every[7] - every[0] == 7 * 32);
  REQUIRE(square.size() == 64);
  CHECK(square[63] - square[0] == 7 * 16 + 7);
}

TEST_CASE("A fault keeps to its rate, its start, its limit and its trigger", "[faults]") {
  Defect tenth({.rate = 0.1});
  Defect rising({.rate = 0, .growth = 1e-4});
  Defect once({.skipped_calls = 7, .max_strikes = 1});
  for (int call = 0; call < 10000; ++call) {
    places(tenth);
    places(rising);
    REQUIRE(places(once).empty() == (call != 7));
  }
  std::vector<float> values{1.5F, 2, -8, 0};
  Defect({.effect = Effect::kSignBit,
          .spread = Spread::kPeriodic,
          .trigger = Trigger::kSize,
          .period = 1})
      .next(kFloat32, 4, 4)
      .apply(values.data());

  CHECK((tenth.strikes() > 900 && tenth.strikes() < 1100));
  CHECK((rising.strikes() > 4800 && rising.strikes() < 5200));
  CHECK(values == std::vector<float>{1.5F, -2, 8, 0});
  CHECK_THROWS_WITH(Defect({.rate = 2}), test::contains("rate must be from 0 to 1, but is 2"));
}
