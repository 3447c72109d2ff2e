#pragma once

// A GPU whose operations start to go wrong, and a sample of checks that catches some of them.

#include <cmath>
#include <random>
#include <sdcwatch/judge/detail/verdict/last_clean.hpp>

namespace test {

using sdcwatch::detail::Step;

/// The share of a GPU's operations that are wrong, by the steps since the onset.
struct FaultRate {
  enum Shape : std::uint8_t { kConstant, kRising, kBursty };

  Shape shape = kConstant;
  double share = 0.01;  ///< At the onset.

  /// A rising rate doubles every 50 steps. A bursty one is 20 times as high in 5 steps of 100.
  [[nodiscard]] double at(Step age) const {
    const double factor = shape == kRising ? std::exp2(static_cast<double>(age) / 50)
                          : shape == kBursty && age % 100 >= 95 ? 20
                                                                : 1;
    return std::min(1.0, share * factor);
  }
};

/// The judge's last clean step for a fault that begins in step 0, in a job that stops `more_steps`
/// after its first failed check. From 0 on, it clears a wrong step.
inline Step last_clean_step(FaultRate rate, int checks_per_step, Step more_steps,
                            std::mt19937_64& random) {
  std::vector<Step> events;
  Step step = 0;
  for (; events.empty() || step <= events[0] + more_steps; ++step) {
    if (events.size() >= sdcwatch::detail::FindingSet::kEventsKept) break;
    const int failed = std::binomial_distribution<int>(checks_per_step, rate.at(step))(random);
    events.insert(events.end(), static_cast<std::size_t>(failed), step);
  }
  return sdcwatch::detail::step_before_onset(events, checks_per_step, step - 1);
}

}  // namespace test
