#pragma once

// `Summary`, the result of a scan, and the statistics that are derived from its sums.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <sdcwatch/scan/detail/totals.hpp>
#include <span>

namespace sdcwatch {

/// An estimate of the L2 distance between two tensors.
struct Distance {
  double value = 0;
  /// True if the sketches differ by no more than their rounding. `value` is then a rough upper
  /// bound.
  bool below_floor = false;
};

namespace detail {

/// The sketch's rounding error, as a fraction of the tensor's norm. docs/figures.md has the
/// measurement.
inline constexpr double kSketchFloor = 0x1p-20;

SDCWATCH_HOST_DEVICE inline double l2_norm(const Moments& m) noexcept {
  return std::ldexp(std::sqrt(m.sum2), m.unit());
}

SDCWATCH_HOST_DEVICE inline double kurtosis(const Totals& t) noexcept {
  if (t.moments.sum2 == 0) return 0;
  return t.moments.sum4 / t.moments.sum2 / t.moments.sum2 * static_cast<double>(t.finite_count());
}

/// Estimates the L2 distance between two tensors as that between their sketches, which are linear
/// in the elements.
inline Distance sketch_distance(const Moments& a, const Moments& b) noexcept {
  const int unit = std::max(a.unit(), b.unit());
  const double scale_a = power_of_two(a.unit() - unit);
  const double scale_b = power_of_two(b.unit() - unit);
  double sum = 0;
  for (std::uint32_t k = 0; k < kSketchSize; ++k) {
    const double difference = a.sketch[k] * scale_a - b.sketch[k] * scale_b;
    sum += difference * difference;
  }
  const double floor =
      kSketchFloor * std::max(std::sqrt(a.sum2) * scale_a, std::sqrt(b.sum2) * scale_b);
  const double estimate = std::sqrt(sum);
  return {std::ldexp(std::max(estimate, floor), unit), estimate <= floor};
}

}  // namespace detail

/// The result of scanning a tensor. The moments and the histogram cover only the finite elements. A
/// part that was not scanned reads as NaN if it is a real number, and otherwise as 0.
class Summary {
 public:
  static constexpr std::size_t kHistogramBins = detail::kHistogramBins;

  /// The summary of no elements. Merging it into another summary changes nothing.
  Summary() = default;
  SDCWATCH_HOST_DEVICE explicit Summary(const detail::ScanResult& result) noexcept
      : result_(result) {}

  [[nodiscard]] bool has(Parts parts) const noexcept { return detail::has(result_.parts, parts); }
  [[nodiscard]] std::uint64_t count() const noexcept { return result_.totals.count; }

  /// A fingerprint of the tensor's bits, the same on the CPU and the GPU. The digests of shards add
  /// up to that of the whole.
  [[nodiscard]] std::uint64_t digest() const noexcept { return result_.totals.digest; }

  [[nodiscard]] double l2_norm() const noexcept { return moment(detail::l2_norm(moments())); }
  [[nodiscard]] double abs_max() const noexcept { return moment(moments().abs_max); }
  /// The kurtosis about zero, mean(x^4) / mean(x^2)^2. It is 3 for a normal sample, and 0 if all
  /// elements are zero.
  [[nodiscard]] double kurtosis() const noexcept {
    return moment(detail::kurtosis(result_.totals));
  }

  [[nodiscard]] std::uint64_t nan_count() const noexcept { return result_.totals.nan_count; }
  [[nodiscard]] std::uint64_t inf_count() const noexcept { return result_.totals.inf_count; }
  [[nodiscard]] std::uint64_t zero_count() const noexcept { return result_.totals.zero_count; }

  /// Counts of non-zero magnitudes. Bin `b` runs from `bin_edge(b)` up to `bin_edge(b + 1)`.
  [[nodiscard]] std::span<const std::uint64_t, kHistogramBins> histogram() const noexcept {
    return result_.histogram;
  }
  /// The lower edge of a bin: 2^(2 bin - 39), except that the first bin starts at 0 and the last
  /// has no upper edge.
  [[nodiscard]] static double bin_edge(std::size_t bin) noexcept {
    if (bin >= kHistogramBins) return std::numeric_limits<double>::infinity();
    return bin == 0 ? 0 : std::ldexp(1.0, 2 * (static_cast<int>(bin) + detail::kFirstBand) - 127);
  }

  /// Adds the summary of another shard. The result has only the parts that both have.
  void merge(const Summary& other) noexcept { result_.merge(other.result_); }

  /// Estimates the L2 distance to a tensor of the same type and shape, from the sketches.
  [[nodiscard]] Distance distance_to(const Summary& other) const noexcept {
    if (!has(Parts::kSketch) || !other.has(Parts::kSketch)) return {kNotScanned, false};
    return detail::sketch_distance(moments(), other.moments());
  }

 private:
  static constexpr double kNotScanned = std::numeric_limits<double>::quiet_NaN();

  [[nodiscard]] const detail::Moments& moments() const noexcept { return result_.totals.moments; }
  [[nodiscard]] double moment(double value) const noexcept {
    return has(Parts::kMoments) ? value : kNotScanned;
  }

  detail::ScanResult result_{Parts::kAll, {}, {}};
};

}  // namespace sdcwatch
