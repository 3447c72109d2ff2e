#pragma once

#include <cstddef>
#include <cstdint>
#include <sdcwatch/scan/detail/totals.hpp>

// The values of these enumerations are stored in evidence logs.

namespace sdcwatch {

/// What a recorded tensor is, which decides how it is scanned and judged.
enum class Role : std::uint8_t {
  kGradient,    ///< A rank's own, before any reduction. Compared statistically.
  kActivation,  ///< The same, with a histogram.
  kReplica,     ///< Bytes that every rank of the group must hold alike. Compared exactly.
};

enum class Operation : std::uint8_t {
  kAllReduce,
  kReduceScatter,
  kReduce,
  kAllGather,
  kBroadcast,
  kAllToAll,
  kGather,
  kScatter,
  kSend,
  kReceive,
};

enum class Reduction : std::uint8_t {
  kSum,
  kAverage,
  kPremultipliedSum,
  kOther,  ///< Product, minimum or maximum, which no sketch can follow.
};

namespace detail {

enum class Kind : std::uint8_t {
  kGradient,
  kActivation,
  kReplica,
  kInput,   ///< What a rank gave to a collective.
  kOutput,  ///< What it received.
  /// The step has ended. On the host, `factor` is the thread's `starved_ns`. On a GPU, the first
  /// bins of the histogram have `ScanNotes::busy_ns`.
  kStep,
  kUnscanned,      ///< `count` collectives of the group were left out in this step.
  kDistance,       ///< The exact distance of a replica from that of member `peer`, in `factor`.
  kLoss,           ///< The job's loss, in `factor`. It is kept for people, and never judged.
  kUnwatched,      ///< Something that was asked for is not recorded. Its name says what, and why.
  kForwardDigest,  ///< A digest for `ForwardComparator`. It is never logged.
  // Nor are these. They give the time where a collective has no scan to do so.
  kReach,
  kAwait,  ///< The job begins to wait for one that it issued earlier.
  kLeave,
};

constexpr Kind kind_of(Role role) noexcept { return static_cast<Kind>(role); }
constexpr bool is_transfer(Kind kind) noexcept {
  return kind == Kind::kInput || kind == Kind::kOutput;
}
constexpr bool reduces(Operation op) noexcept { return op <= Operation::kReduce; }
/// Recorded as one message for each pair of ranks, so that a fault names both ends.
constexpr bool is_piecewise(Operation op) noexcept { return op >= Operation::kAllToAll; }

/// An input of a reduction with fewer elements is a metric, a flag or a time, and no GPU's work.
inline constexpr std::uint64_t kLeastJudgedInput = 32;

/// Flags of a Label.
inline constexpr std::uint8_t kAggregate = 1;    ///< It stands for many records of one step.
inline constexpr std::uint8_t kInAggregate = 2;  ///< A fold of this step includes it.
inline constexpr std::uint8_t kInGraph = 4;      ///< A CUDA graph repeats it.
inline constexpr std::uint8_t kUnlogged =
    8;  ///< On kUnscanned: scanned, but not their turn in the log.
/// On kGradient: a loss scaler multiplied it by `factor`, which the log has divided out again.
inline constexpr std::uint8_t kScaled = 16;
/// On kReplica: the job may stop recording it, so its last agreement holds no step back.
inline constexpr std::uint8_t kDerived = 32;
/// On kReplica: a setting such as the learning rate, which no GPU computes.
inline constexpr std::uint8_t kSetting = 64;
/// On a reduce-scatter: its padding may be garbage, so only conservation can judge it.
inline constexpr std::uint8_t kPadded = 128;
inline constexpr std::uint8_t kAllFlags = 255;

/// What a record is about.
struct Label {
  std::uint64_t step;
  /// A collective's number in its group; a tensor's occurrence in the step; for a fold, a hash of
  /// its members.
  std::uint64_t sequence;
  std::uint32_t site;          ///< A tensor's name, by index; a collective's number in the step.
  std::uint32_t order;         ///< When, within the step, the host issued it.
  std::uint32_t graph_launch;  ///< How often its CUDA graph had run before.
  /// The root or the other end, as a member of the group. For a replica, which of a step's folds it
  /// goes into.
  std::uint32_t peer;
  std::uint16_t group;
  Kind kind;
  Operation operation;
  Reduction reduction;
  Dtype dtype;
  std::uint8_t flags;
  bool is_background;  ///< On the end of a collective: the job did not wait for it. It is not
                       ///< logged.
  /// On a gradient or an activation that is estimated from a sample: one element in this many was
  /// read. It is 0 for an exact record. On a replica that each step rewrites: it is read in one
  /// step of this many.
  std::uint32_t one_in;
};

struct Record {
  Label label;
  double factor;  ///< This rank's multiplier in a pre-multiplied sum.
  std::uint64_t
      time_ns;  ///< When it was made, by the clock of the host or the GPU. It is not logged.
  ScanResult result;

  /// Most records have no histogram, which is over half of their size.
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::size_t bytes_in_use() const noexcept {
    return sizeof(Record) - (has(result.parts, Parts::kHistogram) ? 0 : sizeof(result.histogram));
  }
};

}  // namespace detail
}  // namespace sdcwatch
