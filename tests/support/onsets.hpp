#pragma once

// A GPU whose operations start to go wrong, and a sample of checks that catches some of them.

#include <cmath>
#include <random>
#include <sdcwatch/judge/detail/verdict/last_clean.hpp>
#include <sdcwatch/verify/detail/op/onset_estimate.hpp>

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

/// How a job samples one kind of kernel, and when it stops.
struct SampledJob {
  int checks_per_step = 8;
  int calls_per_step = 4000;
  Step more_steps = 0;  ///< After the step of its first failed check, which is a proof.
};

/// The last clean step, by the rank's rule and the judge's, for a fault that begins in step 0. From
/// 0 on, it clears a wrong step.
inline Step last_clean_step(FaultRate rate, SampledJob job, std::mt19937_64& random) {
  namespace detail = sdcwatch::detail;
  detail::OnsetEstimate estimate;
  std::vector<Step> events;
  std::uint64_t steps_back = 0;
  Step step = 0;
  int checks = job.checks_per_step;
  for (; events.empty() || step <= events[0] + job.more_steps; ++step) {
    if (events.size() >= detail::kEventsKept) break;
    const auto now = static_cast<std::uint64_t>(step);
    std::geometric_distribution<std::int64_t> passes(std::min(rate.at(step), 0.999999));
    for (std::int64_t left = checks; left > 0; --left) {
      for (auto passed = std::min(passes(random), left); passed > 0; --passed, --left)
        estimate.add_agreement();
      if (left == 0) break;
      estimate.add_mismatch({.step = now}, job.checks_per_step);
      detail::add_step(events, step);
    }
    // The host hears of the proof a step late.
    const bool has_proof = !events.empty() && step > events[0];
    checks = estimate.pursues(now + 1, has_proof) ? job.calls_per_step : job.checks_per_step;
    if (const auto entry = estimate.take_entry(now)) steps_back = entry->steps_back;
  }
  return detail::step_before_onset(events, job.checks_per_step, step - 1, steps_back);
}

}  // namespace test
