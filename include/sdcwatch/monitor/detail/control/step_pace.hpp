#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>

namespace sdcwatch::detail {

/// Estimates how many steps a job can take while a line of the control file reaches all ranks. Too
/// high an estimate only makes a stop later, but too low a one could make a rank miss it.
///
/// One step's length is no guide: a host that runs ahead of its GPU takes many steps in no time,
/// and then waits. So steps are counted in *spans* of at least one polling interval, and the
/// busiest of the latest spans decides. One thread at a time may call `note`, and any `steps`.
class StepPace {
 public:
  using Seconds = std::chrono::duration<double>;

  /// A line is given so many polling intervals to reach all ranks.
  static constexpr int kPollsOfNotice = 4;

  explicit StepPace(Seconds interval) noexcept : interval_(interval) {}

  void note(Seconds length) noexcept {
    if (!std::exchange(has_stepped_, true)) return;  // The first step includes the job's start.
    ++span_steps_;
    span_length_ += length;
    if (span_length_ >= interval_) {
      const double spans_in_notice = std::max(1.0, kPollsOfNotice * (interval_ / span_length_));
      latest_[spans_++ % latest_.size()] =
          static_cast<std::uint64_t>(std::ceil(static_cast<double>(span_steps_) * spans_in_notice));
      span_steps_ = 0;
      span_length_ = {};
    }
    // The unfinished span counts too, so that a job which speeds up is followed at once.
    if (spans_ != 0) steps_ = std::max(std::ranges::max(latest_), kPollsOfNotice * span_steps_);
  }

  /// Empty until the first span has ended.
  [[nodiscard]] std::optional<std::uint64_t> steps() const noexcept {
    const std::uint64_t steps = steps_;
    return steps == 0 ? std::nullopt : std::optional(steps);
  }

 private:
  const Seconds interval_;
  bool has_stepped_ = false;
  std::uint64_t span_steps_ = 0;
  Seconds span_length_{};
  std::uint64_t spans_ = 0;
  std::array<std::uint64_t, 16> latest_{};  ///< Each span's estimate.
  std::atomic<std::uint64_t> steps_ = 0;
};

}  // namespace sdcwatch::detail
