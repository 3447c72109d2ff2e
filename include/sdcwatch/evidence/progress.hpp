#pragma once

// How fast a rank goes, and where it stands when it does not. Times are spans on the rank's own
// clock. The values of the enumerations are stored in evidence logs.

#include <sdcwatch/ring/record.hpp>
#include <string_view>
#include <vector>

namespace sdcwatch::detail {

/// Where the time of one step went, on one rank.
struct StepTiming {
  static constexpr std::size_t kMaxCollectives = 4;

  /// A group's largest collective, from this rank's arrival to its end.
  struct CollectiveTiming {
    std::uint16_t group = 0;
    Operation operation = Operation::kAllReduce;
    std::uint64_t sequence = 0;
    std::uint64_t bytes = 0;
    std::uint64_t microseconds = 0;
  };

  std::uint64_t step = 0;
  std::uint32_t role = 0;  ///< The same for ranks that do the same work. 0 if that is unknown.
  std::uint64_t step_us = 0;
  std::uint64_t waited_us = 0;   ///< In collectives.
  std::uint64_t model_us = 0;    ///< From its first activation or gradient to its last, less waits.
  std::uint64_t starved_us = 0;  ///< Without a GPU: ready to run, with no core free.
  std::uint64_t elements = 0;    ///< Of its activations.
  std::uint64_t tensors = 0;     ///< Activations and gradients.
  std::vector<CollectiveTiming> collectives{};
};

/// How far a collective has got on one rank.
enum class CollectiveStage : std::uint8_t {
  kIssued,  ///< By the host. The GPU has not reached it.
  kInside,
  kLeft,
  kUnknown,  ///< Issued, but no scan tells how far the GPU is.
};

/// A collective in the flight recorder. An all-reduce of no elements is a barrier.
struct CollectiveState {
  std::uint64_t sequence = 0;
  std::uint64_t count = 0;
  std::uint32_t peer = 0;
  std::uint16_t group = 0;
  Operation operation = Operation::kAllReduce;
  Dtype dtype = Dtype::kFloat32;
  CollectiveStage stage = CollectiveStage::kUnknown;

  [[nodiscard]] bool is_message() const noexcept { return is_point_to_point(operation); }
};

/// Why a log or its process is ending.
enum class ExitCause : std::uint8_t {
  kNone,
  kClosed,
  kTerminated,  ///< By SIGTERM.
  kAborted,     ///< By SIGABRT, as watchdogs and failed assertions do.
};

/// Where a rank stands. It is written while a step takes far too long, when a collective fails, and
/// at the end.
struct Heartbeat {
  static constexpr std::size_t kMaxCollectives = 64;
  static constexpr std::uint64_t kLongestPauseMs = 30'000;

  std::uint64_t step = 0;
  std::uint64_t idle_ms = 0;      ///< Since the last step ended.
  std::uint64_t patience_ms = 0;  ///< The `idle_ms` at which the first heartbeat is due.
  std::uint64_t still_ms = 0;     ///< Since a collective was last entered or left.
  ExitCause ending = ExitCause::kNone;
  bool has_failed = false;  ///< A collective failed, and `collectives` is from that moment.
  bool is_whole = true;     ///< It has the latest collective of each group.
  std::vector<CollectiveState> collectives{};

  /// The `idle_ms` of the heartbeat after one at `idle`.
  static constexpr std::uint64_t next_after(std::uint64_t idle) noexcept {
    return idle + (idle < kLongestPauseMs ? idle : kLongestPauseMs);
  }
};

constexpr std::string_view name_of(CollectiveStage stage) noexcept {
  constexpr std::string_view kNames[] = {"issued", "inside", "left", "unknown"};
  return kNames[static_cast<int>(stage)];
}

constexpr std::string_view name_of(ExitCause ending) noexcept {
  constexpr std::string_view kNames[] = {"none", "closed", "terminated", "aborted"};
  return kNames[static_cast<int>(ending)];
}

}  // namespace sdcwatch::detail
