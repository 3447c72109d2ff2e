#pragma once

// A summary as rows of two tensors, which is how the torch op returns it.

#include <sdcwatch/scan/summary.hpp>

namespace sdcwatch::pytorch {

inline constexpr int kReals = 3;
inline constexpr int kCounts = 5 + detail::kHistogramBins;

SDCWATCH_HOST_DEVICE inline void unpack(const Summary& summary, double* reals,
                                        std::int64_t* counts) noexcept {
  const auto result = detail::bit_cast<detail::ScanResult>(summary);
  const detail::Totals& totals = result.totals;
  const bool scanned = detail::has(result.parts, Parts::kMoments);
  const auto nan = detail::bit_cast<double>(~std::uint64_t{0} >> 1);
  reals[0] = scanned ? detail::l2_norm(totals.moments) : nan;
  reals[1] = scanned ? totals.moments.abs_max : nan;
  reals[2] = scanned ? detail::kurtosis(totals) : nan;
  for (const std::uint64_t value :
       {totals.count, totals.digest, totals.nan_count, totals.inf_count, totals.zero_count}) {
    *counts++ = static_cast<std::int64_t>(value);
  }
  for (const std::uint64_t bin : result.histogram) *counts++ = static_cast<std::int64_t>(bin);
}

}  // namespace sdcwatch::pytorch
