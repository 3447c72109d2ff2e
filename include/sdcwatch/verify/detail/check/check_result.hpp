#pragma once

#include <sdcwatch/verify/detail/passes/pass.hpp>

namespace sdcwatch::detail {

/// The results of the passes of one experiment.
struct CheckResult {
  static constexpr int kRuns = 5;  ///< Further runs of each side of a mismatch.

  enum Field : std::uint8_t {
    kOperands,    ///< Their digest, before anything has run.
    kDifference,  ///< Between the two results.
    kExcess,      ///< Outputs that are off by more than rounding.
    kFirst,       ///< The digests of the two results, after a mismatch.
    kSecond,
    kUnused,
    // Those of an inquiry.
    kOperandsAfter,
    kRanges,
    kPlainRuns = kRanges + 3,
    kChangedRuns = kPlainRuns + kRuns,
    kFields = kChangedRuns + kRuns,
  };

  PassResult results[kFields];
  std::uint64_t saving;  ///< There was a mismatch, and its operands have the vault.
  std::uint64_t nanoseconds;

  [[nodiscard]] SDCWATCH_HOST_DEVICE bool has_mismatch() const noexcept {
    return results[kDifference].sum != 0 || results[kExcess].sum != 0;
  }
};

}  // namespace sdcwatch::detail
