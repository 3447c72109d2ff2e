#pragma once

// Note [How old a sampled fault is]
//
// A fault that a sample of checks has caught began some time before. How long depends on its rate,
// of which the first mismatch tells nothing, so the waits for the next mismatches are measured.
// The judge measures them in steps. That understates them if a rank checks more after a mismatch,
// and tells little if the job stops at once. So the rank measures them in checks too
// (`OnsetEstimate`), and once there is a proof it *pursues* the fault: it checks every call of that
// kind of kernel for a few steps. The judge goes back by the larger result.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <span>
#include <vector>

namespace sdcwatch::detail {

/// How many of a fault's first events are dated.
inline constexpr std::size_t kEventsKept = 32;

/// ln(100). Every bound here fails 1 time in 100.
inline constexpr double kLogOdds = 4.605170185988092;

/// A fault that fails 1 check in 100 passes this many checks unseen. No bound is shorter.
inline constexpr double kLeastUnseenChecks = 100 * kLogOdds;

/// Keeps the first steps that had an event, in order. Each counts once, so that the many events of
/// a pursuit leave room for later ones, which show whether it has only met a burst.
inline void add_step(std::vector<std::int64_t>& steps, std::int64_t step) {
  const auto place = std::ranges::lower_bound(steps, step);
  if (place == steps.end() || *place != step) steps.insert(place, step);
  if (steps.size() > kEventsKept) steps.pop_back();
}

/// How long before the first of `events` a steady fault may have begun, in their own unit. `now`
/// stands in for the event that has not come yet. The result never shrinks as evidence is added.
///
/// The wait for the first event exceeds k times that for n more with a probability of (1 + k)^-n.
/// That asks for a k of 99 and 9 for one and two events, which only `is_strict` grants, and only
/// while they have not come: a frequent fault would soon show such a bound to be far too long.
inline double wait_before_first(std::span<const std::int64_t> events, std::int64_t now,
                                bool is_strict = false) noexcept {
  double longest = 0;
  for (std::size_t n = 1; n <= std::min(events.size(), kEventsKept - 1); ++n) {
    const double exact = std::pow(100.0, 1 / static_cast<double>(n)) - 1;
    const double k = is_strict && n == events.size() ? exact : std::min(kLogOdds, exact);
    const std::int64_t end = n < events.size() ? events[n] : now;
    longest = std::max(longest, k * static_cast<double>(end - events[0]));
  }
  return longest;
}

/// A rank's own bound on the age of a fault in one kind of kernel.
struct OnsetEntry {
  std::uint64_t step = 0;    ///< When it was worked out.
  std::uint64_t op_key = 0;  ///< Of the mismatch that the waits are counted from.
  std::uint64_t steps_back = 0;
};

}  // namespace sdcwatch::detail
