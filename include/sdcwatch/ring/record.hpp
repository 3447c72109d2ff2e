#pragma once

// The record: the fixed-size unit that hooks and kernels emit, the ring carries and the log stores.
// The values of the enumerations here are stored in evidence logs.

#include <cstddef>
#include <cstdint>
#include <sdcwatch/ring/check_result.hpp>
#include <sdcwatch/scan/detail/totals.hpp>

namespace sdcwatch {

/// What a recorded tensor is, which decides how it is scanned and judged.
enum class Role : std::uint8_t {
  kGradient,    ///< A rank's own, before any reduction. Compared statistically.
  kActivation,  ///< The same, with a histogram.
  kReplica,     ///< Bytes that every rank of the group must hold alike. Compared exactly.
};

/// A collective or point-to-point operation, as NCCL names them.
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

/// How a reducing collective combines its inputs.
enum class Reduction : std::uint8_t {
  kSum,
  kAverage,
  kPremultipliedSum,
  kOther,  ///< Product, minimum or maximum, which no sketch can follow.
};

namespace detail {

/// What a record reports. Test a kind with the predicates below, and never by its order.
enum class Kind : std::uint8_t {
  kGradient,
  kActivation,
  kReplica,
  kInput,      ///< What a rank gave to a collective.
  kOutput,     ///< What it received from one.
  kStep,       ///< The step has ended. A GPU puts `ScanNotes::busy_ns` in the histogram's bins.
  kUnscanned,  ///< `count` collectives of the group were not scanned in this step.
  kDistance,   ///< The exact distance of a replica from that of group member `peer`.
  kLoss,       ///< The training loss. It is kept for people, and never judged.
  kUnwatched,  ///< Something that was asked for is not recorded. Its name says what, and why.

  // The kinds below end in the drain. The log never has them, so their values may change.
  kForwardDigest,  ///< A layer's input or output, for `ForwardComparator`.
  kCheckResult,    ///< The result of the verifier's check number `sequence`.
  kReach,          ///< The time at which a collective began, where it has no input to scan.
  kAwait,          ///< The time at which the job began to wait for an asynchronous collective.
  kLeave,          ///< The time at which a collective ended, where it has no output to scan.
};

/// The last kind that the log can hold.
inline constexpr Kind kLastLoggedKind = Kind::kUnwatched;

constexpr Kind kind_of(Role role) noexcept { return static_cast<Kind>(role); }
/// A gradient or an activation: the rank's own numbers, which are compared statistically.
SDCWATCH_HOST_DEVICE constexpr bool is_statistic(Kind kind) noexcept {
  return kind == Kind::kGradient || kind == Kind::kActivation;
}
/// One side of a collective.
constexpr bool is_transfer(Kind kind) noexcept {
  return kind == Kind::kInput || kind == Kind::kOutput;
}
/// The scan of a tensor, which the judge compares between ranks.
constexpr bool is_scan(Kind kind) noexcept {
  return is_statistic(kind) || kind == Kind::kReplica || is_transfer(kind);
}
/// A record that carries nothing but the time of a collective.
constexpr bool is_timing(Kind kind) noexcept {
  return kind == Kind::kReach || kind == Kind::kAwait || kind == Kind::kLeave;
}
constexpr bool is_logged(Kind kind) noexcept { return kind <= kLastLoggedKind; }

constexpr bool reduces(Operation op) noexcept {
  return op == Operation::kAllReduce || op == Operation::kReduceScatter || op == Operation::kReduce;
}
constexpr bool is_point_to_point(Operation op) noexcept {
  return op == Operation::kSend || op == Operation::kReceive;
}
/// Recorded as one message for each pair of ranks, so that a fault names both ends.
constexpr bool is_piecewise(Operation op) noexcept {
  return op == Operation::kAllToAll || op == Operation::kGather || op == Operation::kScatter ||
         is_point_to_point(op);
}

/// An input of a reduction with fewer elements is a metric, a flag or a time, and no GPU's work.
inline constexpr std::uint64_t kLeastJudgedInput = 32;

// The bits of `Label::flags`.

inline constexpr std::uint8_t kAggregate = 1;    ///< It is the merge of many records of one step.
inline constexpr std::uint8_t kInAggregate = 2;  ///< An aggregate of this step includes it.
inline constexpr std::uint8_t kInGraph = 4;      ///< A CUDA graph repeats it.
/// On kUnscanned: the collectives were scanned, but the log had no room for their records.
inline constexpr std::uint8_t kUnlogged = 8;
/// On kGradient: a loss scaler multiplied it by `loss_scale()`. The drain divides that out again.
inline constexpr std::uint8_t kScaled = 16;
/// On kReplica: each step derives it anew from a master copy, and the job may stop recording it.
/// So its last agreement does not limit the last clean step.
inline constexpr std::uint8_t kDerived = 32;
/// On kReplica: no state, but something that the update depends on. With `kDerived`, it is a factor
/// that the device has computed, such as the one that clips the gradients.
inline constexpr std::uint8_t kSetting = 64;
/// On a reduction: its padding may be garbage, so only conservation can judge it.
inline constexpr std::uint8_t kPadded = 128;
inline constexpr std::uint8_t kAllFlags = 255;

// The low bits of `Label::work`. The rest is a hash of what the rank's program has done to the
// replica. See Note [Equal work].

inline constexpr std::uint32_t kWorkIsSeen = 1;  ///< Without it, there is no hash.
/// It depends on no other state of the rank, since its gradient is reduced over all its copies.
inline constexpr std::uint32_t kIsolated = 2;
/// It may be no replica, and counts as one only once it has agreed for a while.
inline constexpr std::uint32_t kPresumed = 4;
inline constexpr std::uint32_t kRetired = 8;  ///< The job has deleted it. The record is empty.
inline constexpr std::uint32_t kWorkTraits = 15;

/// What a record is about. To keep records small, three fields depend on the kind:
///
///     kind             site                    sequence               peer
///     a named tensor   index of its name       occurrence in the step a replica's aggregate
///     a collective     its number in the step  its number in `group`  the root, or the other end
///     an aggregate     0                       a hash of its members  a replica's aggregate
///     kForwardDigest   index of the layer      the layer's run        a `ForwardPart`
struct Label {
  std::uint64_t step;
  std::uint64_t sequence;
  std::uint32_t site;
  std::uint32_t order;         ///< When, within the step, the host issued it.
  std::uint32_t graph_launch;  ///< How often its CUDA graph had run before.
  std::uint32_t peer;
  std::uint16_t group;
  Kind kind;
  Operation operation;
  Reduction reduction;
  Dtype dtype;
  std::uint8_t flags;
  bool is_background;  ///< On the end of a collective that the job did not wait for. Not logged.
  /// On a gradient or an activation that is estimated from a sample: one element in this many was
  /// read. It is 0 for an exact record. On a derived replica: it is read in one step of this many.
  std::uint32_t one_in;
  /// On a replica: see above. On a layer's output: a hash of the ops and constants that led to it.
  std::uint32_t work;

  [[nodiscard]] SDCWATCH_HOST_DEVICE constexpr bool has(std::uint8_t flag) const noexcept {
    return (flags & flag) != 0;
  }
};

/// A label, and the scan of a tensor or the result of a check.
struct Record {
  Label label;
  /// One number whose meaning depends on the kind. Read it through the accessors.
  double factor;
  std::uint64_t time_ns;  ///< When it was made, by the host's clock or the GPU's. Not logged.
  union {
    ScanResult result;
    CheckResult check;  ///< On kCheckResult.
  };

  /// On kInput: this rank's multiplier in a pre-multiplied sum.
  [[nodiscard]] double multiplier() const noexcept { return factor; }
  /// What a loss scaler multiplied the tensor by, or 1.
  [[nodiscard]] double loss_scale() const noexcept { return label.has(kScaled) ? factor : 1; }
  /// On kLoss.
  [[nodiscard]] double loss() const noexcept { return factor; }
  /// On kDistance.
  [[nodiscard]] double distance() const noexcept { return factor; }
  /// On the host's kStep: how long, in all, the thread was ready to run with no core free.
  [[nodiscard]] std::uint64_t starved_ns() const noexcept {
    return static_cast<std::uint64_t>(factor);
  }

  /// The bytes that a copy needs. Most records have no histogram, which is over half of their size.
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::size_t bytes_in_use() const noexcept {
    const bool is_whole = label.kind == Kind::kCheckResult || has(result.parts, Parts::kHistogram);
    return sizeof(Record) - (is_whole ? 0 : sizeof(result.histogram));
  }
};
static_assert(sizeof(CheckResult) <= sizeof(ScanResult), "a check must not widen the ring's slots");

}  // namespace detail
}  // namespace sdcwatch
