#pragma once

// What the checks for stragglers and for slow links have in common.

#include <bit>
#include <cmath>
#include <sdcwatch/judge/detail/input/global_record.hpp>
#include <sdcwatch/judge/verdict.hpp>
#include <utility>

namespace sdcwatch::detail {

/// Whether a delay is over 4% of the step, and over a millisecond.
inline bool is_significant(double delay_us, double step_us) noexcept {
  return delay_us > std::max(0.04 * step_us, 1000.0);
}

/// Tells a lasting slowdown from noise. A late step adds 1 to a score, and a timely one takes off
/// 3. So noise that is late half of the time reaches the threshold once in about 10^9 steps.
class SlowStepCounter {
 public:
  /// The threshold grows with the number of ranks, since each is another chance of a false alarm.
  static int threshold_among(std::size_t subjects) noexcept {
    return 29 + static_cast<int>(std::bit_width(subjects));
  }

  /// Counts a step, and returns true if an episode begins with it. An episode ends at a score of 0.
  bool add(Step step, bool is_late, double delay_us, double step_us, int threshold) noexcept {
    if (score_ == 0 && !is_late) return false;
    if (score_ == 0) *this = SlowStepCounter(step);
    score_ = std::clamp(score_ + (is_late ? 1 : -3), 0, threshold);
    delay_us_ += delay_us;
    time_us_ += step_us;
    if (is_late) last_ = step;
    if (score_ == 0) is_on_ = false;
    return score_ == threshold && !std::exchange(is_on_, true);
  }

  SlowStepCounter() = default;

  [[nodiscard]] int score() const noexcept { return score_; }
  /// Whether an episode is under way.
  [[nodiscard]] bool is_on() const noexcept { return is_on_; }
  /// This and the figures below cover the steps since the score was last 0.
  [[nodiscard]] Step first() const noexcept { return first_; }
  [[nodiscard]] Step last() const noexcept { return last_; }
  [[nodiscard]] double delay_us() const noexcept { return delay_us_; }
  [[nodiscard]] double time_us() const noexcept { return time_us_; }

 private:
  explicit SlowStepCounter(Step first) noexcept : first_(first) {}

  int score_ = 0;
  bool is_on_ = false;
  Step first_ = 0;
  Step last_ = 0;
  double delay_us_ = 0;
  double time_us_ = 0;
};

/// The time that all episodes of one rank or group have cost.
struct LostTime {
  std::uint64_t episodes = 0;
  Step first = 0;
  Step last = 0;
  double delay_us = 0;
  double time_us = 0;

  /// Call it after each `SlowStepCounter::add`, with that call's result and times.
  void add(const SlowStepCounter& counter, bool has_begun, double delay, double step_us) noexcept {
    if (!counter.is_on()) return;
    if (has_begun && episodes++ == 0) first = counter.first();
    last = counter.last();
    delay_us += has_begun ? counter.delay_us() : delay;
    time_us += has_begun ? counter.time_us() : step_us;
  }

  /// All `ranks` of a synchronous job lose the time, so the GPU-hours are the delay times `ranks`.
  [[nodiscard]] Finding as_finding(std::uint32_t ranks, std::string_view cause) const {
    Finding finding;
    finding.kind = FindingKind::kSlow;
    finding.check = Check::kPace;
    finding.events = episodes;
    finding.first_step = static_cast<std::uint64_t>(first);
    finding.last_step = static_cast<std::uint64_t>(last);
    finding.lost_gpu_hours = std::max(0.0, delay_us) * ranks / 3.6e9;
    finding.detail =
        fmt::format("{}; that is {:.0f}% of the step, and has cost {:.3g} GPU-hours", cause,
                    100 * delay_us / std::max(1.0, time_us), finding.lost_gpu_hours);
    return finding;
  }
};

/// Gives the median of a set without any one of its values, in constant time. It needs two values.
class LeaveOneOutMedian {
 public:
  explicit LeaveOneOutMedian(std::vector<double> values) {
    const std::size_t size = values.size();
    // Of an even number of others, both middle ones count.
    const std::size_t from = (size - 2) / 2;
    const auto at = [&](std::size_t index) {
      return values.begin() + static_cast<std::ptrdiff_t>(index);
    };
    for (std::size_t i = 0; i < 3 && from + i < size; ++i) {
      std::nth_element(at(i == 0 ? 0 : from + i), at(from + i), values.end());
      middle_[i] = values[from + i];
    }
    is_even_ = size % 2 == 1;
  }

  /// `own` must be one of the values.
  [[nodiscard]] double without(double own) const noexcept {
    const double low = own <= middle_[0] ? middle_[1] : middle_[0];
    return is_even_ ? (low + (own <= middle_[1] ? middle_[2] : middle_[1])) / 2 : low;
  }

 private:
  double middle_[3] = {};
  bool is_even_ = false;  ///< The number of values that remain is even.
};

}  // namespace sdcwatch::detail
