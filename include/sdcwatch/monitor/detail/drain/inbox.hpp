#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <sdcwatch/ring/check_result.hpp>
#include <utility>
#include <vector>

namespace sdcwatch::detail {

/// What the drain has read that the verifier needs. Thread-safe. It stays small, since the verifier
/// limits its checks in flight.
class Inbox {
 public:
  struct Result {
    std::uint64_t number;  ///< Of the check.
    CheckResult result;
  };

  /// A number for a check, which no other check of this monitor has had.
  std::uint64_t next_number() noexcept { return ++last_number_; }

  void post(std::uint64_t number, const CheckResult& result) {
    const std::lock_guard lock(mutex_);
    results_.push_back({number, result});
  }

  /// The results that have arrived since the last call, in the order of the ring.
  [[nodiscard]] std::vector<Result> take_results() {
    const std::lock_guard lock(mutex_);
    return std::exchange(results_, {});
  }

  /// A ring has dropped records, which may have been results.
  void note_ring_overflow() noexcept { has_overflowed_ = true; }
  [[nodiscard]] bool take_ring_overflow() noexcept { return has_overflowed_.exchange(false); }

  /// The record with this `Label::order` was anomalous. See `SamplingHint`.
  void note_anomaly(std::uint32_t order) noexcept { anomaly_ = order + 1; }
  [[nodiscard]] std::optional<std::uint32_t> take_anomaly() noexcept {
    const std::uint32_t stored = anomaly_.exchange(0);
    return stored != 0 ? std::optional(stored - 1) : std::nullopt;
  }

 private:
  std::mutex mutex_;
  std::vector<Result> results_;
  std::atomic<std::uint64_t> last_number_ = 0;
  std::atomic<bool> has_overflowed_ = false;
  std::atomic<std::uint32_t> anomaly_ = 0;
};

}  // namespace sdcwatch::detail
