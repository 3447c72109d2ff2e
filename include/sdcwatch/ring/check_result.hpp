#pragma once

// What the device learns from one check of an operation. Kernels add to it in device memory, and
// the check's last kernel publishes it on the ring. See Note [The life of a check].

#include <cstdint>
#include <sdcwatch/detail/bits.hpp>

namespace sdcwatch::detail {

/// What one pass over a matrix found. Partial results merge in any order, with integer atomics.
struct PassResult {
  std::uint64_t sum;      ///< A digest, or a count of elements.
  std::uint64_t bits;     ///< The bits that differed in any element. Merged by OR.
  std::uint64_t largest;  ///< The bit pattern of a magnitude in double precision.
  std::uint64_t least;    ///< Stored inverted, so that all zeros stand for "none".

  SDCWATCH_HOST_DEVICE void note_largest(double magnitude) noexcept {
    const auto word = bit_cast<std::uint64_t>(magnitude);
    largest = word > largest ? word : largest;
  }
  SDCWATCH_HOST_DEVICE void note_least(std::uint64_t value) noexcept {
    least = ~value > least ? ~value : least;
  }
};

/// The results of all the passes of one check. It starts as zeros.
struct CheckResult {
  static constexpr int kReruns = 5;  ///< Runs of each side of a mismatch that confirm it.

  /// Where a pass puts its result. Of a digest, only `PassResult::sum` is kept.
  enum Field : std::uint8_t {
    kOperands,       ///< The digest of the operands, before anything has run.
    kOperandsAfter,  ///< Their digest after the reruns.
    kFirst,          ///< The digest of the job's result, taken only after a mismatch.
    kSecond,         ///< The same for the second run.
    kResult,         ///< That of the job's first result, for its twins.
    kPlainReruns,    ///< The digests of the reruns on the operands as they are.
    kTransformedReruns = kPlainReruns + kReruns,  ///< And of those on transformed operands.
    kDigests = kTransformedReruns + kReruns,

    kDifference = kDigests,  ///< The elements in which the two results differ.
    kExcess,                 ///< The outputs that are off by more than rounding explains.
    kRanges,                 ///< The magnitudes in a GEMM's left and right factor and its addend.
    kFields = kRanges + 3,
    kNone = kFields,  ///< For a pass that only writes a matrix.

    // Other operations than GEMMs have no ranges, and use those fields for `DeviationPass`.
    kDeviation = kRanges,  ///< Of the results that are compared bit for bit.
    kLooseDeviation,       ///< Of those that are held to a tolerance.
  };

  std::uint64_t digests[kDigests];
  PassResult passes[kFields - kDigests];
  /// The epoch in which this check saved its operands in the snapshot buffer, or 0 if it did not.
  std::uint64_t snapshot_epoch;
  std::uint64_t nanoseconds;  ///< The device time that the check took.

  [[nodiscard]] SDCWATCH_HOST_DEVICE const PassResult& pass(int field) const noexcept {
    return passes[field - kDigests];
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE bool has_mismatch() const noexcept {
    return pass(kDifference).sum != 0 || pass(kExcess).sum != 0;
  }
};

}  // namespace sdcwatch::detail
