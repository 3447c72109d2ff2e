#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <utility>

namespace sdcwatch::detail {

/// The usual level of a positive number, in octaves, as one rank has lately seen it.
class Baseline {
 public:
  /// Whether `value` is over `octaves` above the level, and far beyond its spread.
  bool observe(double value, double octaves) noexcept {
    const double off = std::log2(value) - octave_;
    const bool odd = samples_ == kMemory && off > std::max(octaves, 8 * spread_);
    samples_ = std::min(samples_ + 1, kMemory);
    // An outlier moves the baseline little, so that the next one is odd too.
    const double move = odd ? std::min(off, octaves / 3) : off;
    octave_ += move / samples_;
    if (samples_ > 1) spread_ += (std::abs(move) - spread_) / samples_;
    return odd;
  }

  /// The same for the largest magnitude in a rotating sample of `one_in`, or in the whole if that
  /// is 0. A sample meets a tensor's usual outliers only once in a turn, so the peak of the last
  /// turns stands in for smaller values, and nothing is odd in the first.
  bool observe_peak(double value, std::uint32_t one_in, double octaves) noexcept {
    if (one_in == 0) return observe(value, octaves);
    const double before = std::max(turn_peak_, last_turn_peak_);
    turn_peak_ = std::max(turn_peak_, value);
    const bool is_settled = last_turn_peak_ != 0;
    if (++in_turn_ >= 2 * one_in) {
      last_turn_peak_ = std::exchange(turn_peak_, 0);
      in_turn_ = 0;
    }
    return is_settled && observe(std::max(value, before), octaves) && value > before;
  }

  [[nodiscard]] double level() const noexcept { return std::exp2(octave_); }

 private:
  static constexpr int kMemory = 8;

  double octave_ = 0;
  double spread_ = 0;
  int samples_ = 0;
  std::uint32_t in_turn_ = 0;
  double turn_peak_ = 0;
  double last_turn_peak_ = 0;
};

}  // namespace sdcwatch::detail
