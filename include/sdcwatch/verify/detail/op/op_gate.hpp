#pragma once

// All that an operation touches unless it is due. None of it takes a lock, allocates or calls CUDA.

#include <sdcwatch/verify/detail/op/op_meter.hpp>
#include <sdcwatch/verify/detail/op/op_sampler.hpp>

namespace sdcwatch::detail {

/// Marks this thread as inside an operation for a scope, so that a hook further down, such as that
/// of cuBLAS under torch's, does not count the operation again.
class ReentryGuard {
 public:
  /// `flag` is `inside()`, for a caller that has looked it up already.
  explicit ReentryGuard(bool& flag = inside()) noexcept
      : is_outermost(!std::exchange(flag, true)), flag_(flag) {}
  ReentryGuard(const ReentryGuard&) = delete;
  ReentryGuard& operator=(const ReentryGuard&) = delete;
  ~ReentryGuard() { flag_ = !is_outermost; }

  /// In a shared library each look-up is a call, which the compiler repeats if it sees this body.
  [[gnu::noinline]] static bool& inside() noexcept {
    static thread_local bool value = false;
    return value;
  }

  const bool is_outermost;

 private:
  bool& flag_;
};

/// Counts operations, and tells a hook which of them the verifier must see. A hook may keep it
/// after the verifier is gone.
struct OpGate {
  OpSampler sampler;
  OpMeter meter;
  std::atomic<bool> needs_next_calls = false;  ///< See `CheckTracker::needs_next_calls`.

  /// Whether the verifier must see the operation with this number from `OpSampler::count`.
  [[nodiscard]] bool stops(bool is_gemm, std::uint64_t number) const noexcept {
    return sampler.may_pick(is_gemm, number) || needs_next_calls.load(std::memory_order_relaxed);
  }
};

}  // namespace sdcwatch::detail
