#pragma once

#include <utility>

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

}  // namespace sdcwatch::detail
