// What the last clean step costs after a fault that a sampled check found: the sound steps that it
// gives up, and how often it clears a wrong one. The faults are simulated; the rule is the judge's.

#include "../tests/support/onsets.hpp"

int main() try {
  using test::FaultRate;
  constexpr int kTrials = 4000;
  const test::SampledJob usual;
  std::mt19937_64 random(1);
  fmt::print(
      "{} of {} calls checked in a step: median sound steps lost (share of jobs with a wrong step "
      "cleared)\n",
      usual.checks_per_step, usual.calls_per_step);
  fmt::print("| wrong operations at the onset | job stops | constant | rising | bursty |\n");
  for (const double share : {1.0, 0.1, 0.01, 0.001, 0.0001, 0.00001}) {
    for (const test::Step more_steps : {3, 10'000}) {
      fmt::print("| {:g}% | {} |", 100 * share,
                 more_steps == 3 ? "3 steps after the proof" : "10,000 steps later");
      for (const auto shape : {FaultRate::kConstant, FaultRate::kRising, FaultRate::kBursty}) {
        std::vector<test::Step> lost(kTrials);
        for (test::Step& each : lost)
          each = -1 - test::last_clean_step({shape, share}, {.more_steps = more_steps}, random);
        std::ranges::sort(lost);
        const auto wrong = static_cast<double>(std::ranges::lower_bound(lost, 0) - lost.begin());
        fmt::print(" {} ({:.1f}%) |", std::max<test::Step>(0, lost[kTrials / 2]),
                   100 * wrong / kTrials);
      }
      fmt::print("\n");
    }
  }
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
