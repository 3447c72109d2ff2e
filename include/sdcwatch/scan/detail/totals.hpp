#pragma once

// The sums that a scan accumulates, and how those of two shards merge. The CPU and the GPU share
// them.
//
// The structs have no member initialisers, so that they can live in GPU shared memory. Write
// `Totals t{}` for zeros.

#include <cstdint>
#include <sdcwatch/scan/detail/element.hpp>
#include <sdcwatch/scan/detail/keys.hpp>
#include <sdcwatch/scan/parts.hpp>

namespace sdcwatch::detail {

/// The sums of squares, of fourth powers and of the sketch, over the finite elements. Each element
/// is first divided by 2^`unit()`. That exponent is 0 except near the ends of the fp64 range, where
/// fourth powers would not fit a double.
struct Moments {
  double abs_max;
  double sum2;
  double sum4;
  double sketch[kSketchSize];

  SDCWATCH_HOST_DEVICE static int unit_for(double largest) noexcept {
    const int exponent = exponent_of(largest);
    if (exponent >= -200 && exponent <= 200) return 0;
    return exponent > 1022 ? 1022 : exponent;
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE int unit() const noexcept { return unit_for(abs_max); }

  /// Changes the sums as if each element had been divided by `divisor`. Does nothing if `divisor`
  /// is not positive, or if `unit()` would be other than 0 before or after.
  void divide(double divisor) noexcept {
    if (!(divisor > 0) || unit() != 0 || unit_for(abs_max / divisor) != 0) return;
    abs_max /= divisor;
    sum2 = sum2 / divisor / divisor;
    sum4 = sum4 / divisor / divisor / divisor / divisor;
    for (double& entry : sketch) entry /= divisor;
  }

  SDCWATCH_HOST_DEVICE void merge(const Moments& other) noexcept {
    const double largest = other.abs_max > abs_max ? other.abs_max : abs_max;
    const double mine = power_of_two(unit() - unit_for(largest));
    const double theirs = power_of_two(other.unit() - unit_for(largest));
    abs_max = largest;
    sum2 = sum2 * mine * mine + other.sum2 * theirs * theirs;
    sum4 = sum4 * mine * mine * mine * mine + other.sum4 * theirs * theirs * theirs * theirs;
    SDCWATCH_UNROLL
    for (std::uint32_t k = 0; k < kSketchSize; ++k) {
      sketch[k] = sketch[k] * mine + other.sketch[k] * theirs;
    }
  }
};

/// Everything that a scan yields except the histogram.
struct Totals {
  std::uint64_t count;
  std::uint64_t digest;
  std::uint64_t nan_count;
  std::uint64_t inf_count;
  std::uint64_t zero_count;
  Moments moments;

  SDCWATCH_HOST_DEVICE void merge(const Totals& other) noexcept {
    count += other.count;
    digest += other.digest;
    nan_count += other.nan_count;
    inf_count += other.inf_count;
    zero_count += other.zero_count;
    moments.merge(other.moments);
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t finite_count() const noexcept {
    return count - nan_count - inf_count;
  }
};

/// The data behind a `Summary`.
struct ScanResult {
  Parts parts;
  Totals totals;
  std::uint64_t histogram[kHistogramBins];  // Last, so that a copy can leave it out.

  SDCWATCH_HOST_DEVICE void merge(const ScanResult& other) noexcept {
    parts = parts & other.parts;
    totals.merge(other.totals);
    for (std::uint32_t bin = 0; bin < kHistogramBins; ++bin) histogram[bin] += other.histogram[bin];
  }

  /// Turns a scanner's raw sums over `count` elements into the result.
  ///
  /// Scanners replace non-finite elements and the padding of partial tiles by zeros, so they cannot
  /// count the real zeros. Instead they leave the number of *non-zero* elements in `zero_count`,
  /// and an arbitrary value in bin 0. This derives both.
  SDCWATCH_HOST_DEVICE void finish(std::uint64_t count, Parts wanted) noexcept {
    parts = wanted;
    totals.count = count;
    const std::uint64_t nonzero = totals.zero_count;
    if (has(parts, Parts::kMoments)) totals.zero_count = totals.finite_count() - nonzero;
    if (!has(parts, Parts::kSketch)) {
      for (double& entry : totals.moments.sketch) entry = 0;
    }
    if (has(parts, Parts::kHistogram)) {
      histogram[0] = nonzero;
      for (std::uint32_t bin = 1; bin < kHistogramBins; ++bin) histogram[0] -= histogram[bin];
    }
  }
};

}  // namespace sdcwatch::detail
