#pragma once

// Applies a plan's `Sampling` to the tensors of one site.

#include <sdcwatch/monitor/detail/budget/budget.hpp>
#include <sdcwatch/monitor/detail/record/device.hpp>

namespace sdcwatch::pytorch {

/// Counts how often a site fires in a step, which is once for each microbatch as a rule. Not
/// thread-safe.
class CallCounter {
 public:
  /// Counts a call, and returns how many came before it in `step`.
  std::uint32_t count(std::uint64_t step) noexcept {
    if (std::exchange(step_, step) != step && count_ != 0)
      past_[steps_++ % past_.size()] = std::exchange(count_, 0);
    return count_++;
  }

  /// How many calls this step should have: the fewest of the last four steps, so that a job whose
  /// steps vary is read in nearly all of them. It is 1 in the first step.
  [[nodiscard]] std::uint32_t expected() const noexcept {
    const auto known = std::span(past_).first(std::min(steps_, past_.size()));
    return known.empty() ? 1 : std::ranges::min(known);
  }

  /// The part of `sampling` that applies here: at least one call of a step has its turn.
  [[nodiscard]] detail::Sampling fit(detail::Sampling sampling) const noexcept {
    return {std::min(sampling.period, expected()), sampling.stride};
  }

  /// Whether the last call counted has its turn.
  [[nodiscard]] bool is_due(detail::Sampling fitted) const noexcept {
    return (count_ - 1 + step_) % fitted.period == 0;
  }

 private:
  std::uint64_t step_ = 0;
  std::uint32_t count_ = 0;
  std::array<std::uint32_t, 4> past_{};
  std::size_t steps_ = 0;
};

/// Sets the stride of a request, and marks it as a sample. A small tensor is read whole, since
/// starting on it takes longer than reading it.
inline void apply(detail::Sampling sampling, const detail::CostModel& model,
                  detail::Request& request) noexcept {
  const double least =
      std::max<double>(detail::kTileBytes, model.tensor_ns * model.bytes_per_ns / 4);
  const double longest =
      std::min<double>(sampling.stride, static_cast<double>(request.tensor.size_bytes()) / least);
  while (detail::Sampling::stride_after(request.stride) <= longest)
    request.stride = detail::Sampling::stride_after(request.stride);
  request.tensor.offset = 0;
  const std::uint32_t one_in = sampling.period * request.stride;
  request.label.one_in = one_in == 1 ? 0 : one_in;
}

}  // namespace sdcwatch::pytorch
