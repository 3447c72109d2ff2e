#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

namespace sdcwatch::detail {

/// The recent level and spread of a positive number, as moving averages of its base-2 logarithm.
class Baseline {
 public:
  /// Adds a value. True if its logarithm is over `least_rise` above the level, and over 8 spreads.
  bool observe(double value, double least_rise) noexcept {
    const double rise = std::log2(value) - log2_level_;
    const bool is_outlier = samples_ == kMemory && rise > std::max(least_rise, 8 * spread_);
    samples_ = std::min(samples_ + 1, kMemory);
    // An outlier moves the baseline little, so that the next one is an outlier too.
    const double move = is_outlier ? std::min(rise, least_rise / 3) : rise;
    log2_level_ += move / samples_;
    if (samples_ > 1) spread_ += (std::abs(move) - spread_) / samples_;
    return is_outlier;
  }

  /// The same for the largest magnitude in a rotating sample of `one_in`, or in the whole if that
  /// is 0. A sample meets a tensor's usual outliers only once in a rotation. So the peak of the
  /// last rotations stands in for smaller values, and the first rotations give no outlier.
  bool observe_peak(double value, std::uint32_t one_in, double least_rise) noexcept {
    if (one_in == 0) return observe(value, least_rise);
    const double before = std::max(turn_peak_, last_turn_peak_);
    turn_peak_ = std::max(turn_peak_, value);
    const bool is_settled = last_turn_peak_ != 0;
    if (++in_turn_ >= 2 * one_in) {
      last_turn_peak_ = std::exchange(turn_peak_, 0);
      in_turn_ = 0;
    }
    return is_settled && observe(std::max(value, before), least_rise) && value > before;
  }

  [[nodiscard]] double level() const noexcept { return std::exp2(log2_level_); }

 private:
  static constexpr int kMemory = 8;

  double log2_level_ = 0;
  double spread_ = 0;
  int samples_ = 0;
  std::uint32_t in_turn_ = 0;
  double turn_peak_ = 0;
  double last_turn_peak_ = 0;
};

}  // namespace sdcwatch::detail
