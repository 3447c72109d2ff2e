#pragma once

// Shares a plan's time for verifying among the kinds of kernel.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

namespace sdcwatch::detail {

/// One kind of kernel in one step. Both times are positive.
struct KindDemand {
  double work_ns;    ///< The job's own calls.
  double verify_ns;  ///< Verifying every one of them.
  bool is_suspected = false;
};

/// Rounds a share down to three bits, so that peers whose work differs a little still pick the same
/// calls.
inline double rounded_share(double share) noexcept {
  int exponent = 0;
  const double mantissa = std::frexp(std::min(share, 1.0), &exponent);
  return std::ldexp(std::floor(8 * mantissa) / 8, exponent);
}

/// The share of each kind's calls to verify in `allowed_ns`. A fault is taken to strike kernels in
/// proportion to their time, and so that is how the budget goes. A tenth is split evenly, so that
/// every kind has its turn. Suspected kinds get as much as all the others. What a kind cannot use
/// passes to the rest.
inline std::vector<double> allot(std::span<const KindDemand> kinds, double allowed_ns) {
  constexpr double kEven = 0.1;
  double work = 0;
  double suspected = 0;
  for (const KindDemand& kind : kinds) {
    work += kind.work_ns;
    suspected += kind.is_suspected ? 1 : 0;
  }
  const auto weight = [&](std::size_t i) {
    return (1 - kEven) * kinds[i].work_ns / work + kEven / static_cast<double>(kinds.size()) +
           (kinds[i].is_suspected ? 1 / suspected : 0);
  };
  std::vector<std::size_t> order(kinds.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t i) { return kinds[i].verify_ns / weight(i); });

  std::vector<double> shares(kinds.size());
  double weights = suspected == 0 ? 1 : 2;
  for (const std::size_t i : order) {
    const double part = std::min(kinds[i].verify_ns, allowed_ns * weight(i) / weights);
    shares[i] = rounded_share(part / kinds[i].verify_ns);
    allowed_ns -= part;
    weights -= weight(i);
  }
  return shares;
}

}  // namespace sdcwatch::detail
