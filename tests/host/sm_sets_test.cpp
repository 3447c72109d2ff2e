#include <numeric>
#include <random>
#include <sdcwatch/verify/detail/sms/sm_sets.hpp>

#include "../support/catch.hpp"

namespace {

using sdcwatch::detail::SetRuns;

/// Sets of two SMs, of which each gets `digest(set)` in each of 20 runs.
template <class Digest>
std::vector<SetRuns> runs_on(int sets, Digest&& digest) {
  std::vector<SetRuns> all;
  for (int set = 0; set < sets; ++set) {
    all.push_back({{2 * set, 2 * set + 1}, {}});
    for (int run = 0; run < 20; ++run) all.back().digests.push_back(digest(set));
  }
  return all;
}

}  // namespace

TEST_CASE("The one set that fails is named, whether or not it repeats its error", "[verify]") {
  const int sets = GENERATE(3, 8, 66);
  const int faulty = GENERATE(0, 2);
  const bool repeats = GENERATE(false, true);
  std::uint64_t run = 0;

  const auto found = weigh(runs_on(sets, [&](int set) -> std::uint64_t {
    if (set != faulty) return 7;
    ++run;
    return repeats ? 8 : run % 2 * run * 100 + 7;
  }));

  CHECK(found.names_sms());
  CHECK(found.sms == std::vector{2 * faulty, 2 * faulty + 1});
  CHECK(found.is_steady == repeats);
}

TEST_CASE("A kernel that varies alike on all sets convicts none", "[verify]") {
  const int sets = GENERATE(4, 8, 66);
  std::mt19937 random(sets);
  int convictions = 0;

  for (const unsigned one_in : {2, 10, 50, 200, 1000}) {
    for (int trial = 0; trial < 100; ++trial) {
      const auto found =
          weigh(runs_on(sets, [&](int) { return random() % one_in == 0 ? random() : 7; }));
      convictions += found.names_sms() && !found.wants_more_runs() ? 1 : 0;
    }
  }

  CHECK(convictions == 0);
}

TEST_CASE("The SMs that are left over may have another algorithm, but must agree with themselves",
          "[verify]") {
  auto sets = runs_on(5, [](int set) { return set == 4 ? 9 : 7; });
  sets.back().sms = {8};
  CHECK_FALSE(weigh(sets).names_sms());

  std::iota(sets.back().digests.begin(), sets.back().digests.begin() + 6, 100);
  CHECK(weigh(sets).sms == std::vector{8});
}
