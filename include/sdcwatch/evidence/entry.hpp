#pragma once

// What an evidence log holds. docs/formats.md has the bytes.

#include <algorithm>
#include <cstdint>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/evidence/check_entry.hpp>
#include <sdcwatch/evidence/checkpoint.hpp>
#include <sdcwatch/evidence/kernel_entry.hpp>
#include <sdcwatch/evidence/onset_rule.hpp>
#include <sdcwatch/evidence/overhead.hpp>
#include <sdcwatch/evidence/progress.hpp>
#include <sdcwatch/ring/record.hpp>
#include <string>
#include <string_view>
#include <variant>

namespace sdcwatch::detail {

inline constexpr std::uint64_t kFormatVersion = 1;
/// Readers pass over entries from this type on that they do not know, so a release can add some
/// within a format.
inline constexpr std::uint8_t kFirstOptionalType = 128;
inline constexpr std::size_t kMaxTextBytes = 255;
inline constexpr std::uint32_t kMaxNames = 1 << 19;  ///< On one rank.
inline constexpr std::uint32_t kMaxGroupsOfRank = 1 << 16;
inline constexpr std::uint32_t kMaxRanks = 1 << 20;
inline constexpr std::uint64_t kMaxStep = std::uint64_t{1} << 62;
inline constexpr std::uint64_t kMaxCount = std::uint64_t{1} << 40;  ///< Of one rank's operations.
inline constexpr std::string_view kUnnamedJob = "unnamed";

/// Who wrote a log.
struct Identity {
  std::string job_id;
  std::string node_id;
  std::string gpu_uuid;
  std::string pci_address;
  std::uint32_t rank = 0;
  std::uint32_t world_size = 1;
  std::uint64_t run = 0;         ///< Random, for each monitor.
  std::uint64_t attempt = 0;     ///< A hash of what the launcher says about restarts.
  std::uint64_t started_ns = 0;  ///< Since the Unix epoch.
  bool loss_scaling = false;     ///< Gradients overflow as a matter of routine.
  std::string job_name{};        ///< Jobs that share one are related, whatever their ids.
  std::string software{};        ///< The versions that decide what it computes.
  std::string gpu_model{};
  std::uint64_t first_step = 0;
  std::uint64_t launch = 0;  ///< A token that only ranks which started together share, or 0.
  std::uint32_t process = 0;
  std::uint32_t parent_process = 0;
  bool is_anonymous = false;  ///< Its only name is the run id that torchrun made up.

  /// What tells its job from the others in a folder. Anonymous jobs all have one `job_id`.
  [[nodiscard]] std::string job_key() const {
    return is_anonymous ? fmt::format("{}-{:08x}", job_id, attempt >> 32) : job_id;
  }

  /// What the ranks of one attempt share. Without `launch`, an earlier attempt may have had it too.
  [[nodiscard]] std::uint64_t attempt_key() const {
    return mix(hash_text(job_id), attempt, launch, world_size);
  }
};

/// The first entry of a segment.
struct Header {
  std::uint64_t version = kFormatVersion;
  std::uint64_t segment = 0;
  Identity identity;
};

/// Defines the index by which records name a tensor.
struct NameEntry {
  std::uint32_t index = 0;
  std::string name;
};

/// Defines the index by which records name a group of ranks.
struct GroupEntry {
  std::uint32_t index = 0;
  std::uint64_t id = 0;  ///< The same on every member.
  std::uint32_t size = 1;
  std::uint32_t member = 0;
  std::string name;
};

/// Why evidence is missing. The values are stored in evidence logs.
enum class DropCause : std::uint8_t {
  kRingFull,
  kNotRecorded,  ///< A hook could not do its work, and warned why.
  kForkedChild,
  kWriteFailed,
  kSizeCap,
  kRemovedProof,  ///< In a log without a journal: the size cap has removed proofs of the rank.
  // The reader finds these. They are never written.
  kDamaged,
  kMissingSegment,
};

constexpr std::string_view name_of(DropCause cause) noexcept {
  constexpr std::string_view kNames[] = {"ring_full",    "not_recorded",   "forked_child",
                                         "write_failed", "size_cap",       "removed_proof",
                                         "damaged",      "missing_segment"};
  return kNames[static_cast<int>(cause)];
}

/// Evidence that is missing from a range of steps. The judge makes a gap of it.
struct Drop {
  DropCause cause = DropCause::kRingFull;
  std::uint64_t count = 0;  ///< Records; bytes if damaged; segments if missing.
  std::uint64_t first_step = 0;
  std::uint64_t last_step = 0;

  /// Merges another drop into this one. An empty drop has no steps of its own.
  void widen(const Drop& more) noexcept {
    first_step = count == 0 ? more.first_step : std::min(first_step, more.first_step);
    last_step = std::max(last_step, more.last_step);
    count += more.count;
  }
};

/// The last entry of a segment.
struct Trailer {
  bool closed = false;       ///< The log ends here. Otherwise another segment follows.
  bool has_crashed = false;  ///< An exception has ended the job.
};

/// The host's clock while a step was under way. No check uses it, but the fleet's ledger does.
struct Timestamp {
  std::uint64_t step = 0;
  std::uint64_t unix_ms = 0;
};

/// Something that a rank's program has done to its replicas in a step, and not in the step before.
/// It gives the words for a finding, and no verdict rests on it alone. See Note [Equal work].
struct ActEntry {
  std::uint64_t step = 0;
  std::uint32_t hash = 0;   ///< Equal on ranks that did the same, with the same constants.
  bool has_ceased = false;  ///< It is the other way round: this step went without it.
  std::string what;         ///< As in "had aten::clamp_ write head.weight".
};

/// Anything that a log holds. An alternative's index gives its type code, so new ones go last.
using Entry =
    std::variant<Record, Header, NameEntry, GroupEntry, Drop, Trailer, CheckEntry, VerifyStats,
                 CheckpointEntry, Timestamp, StepTiming, Heartbeat, OverheadEntry, WeightsEntry,
                 KernelEntry, CallDigest, ActEntry, SmEntry, OnsetEntry>;

/// One rank's entries, in the order of writing.
class EntrySource {
 public:
  enum class Status { kEntry, kNotYet, kEnd };

  virtual ~EntrySource() = default;
  /// While `live`, the writer may go on, so running out of entries is `kNotYet`.
  virtual Status next(Entry& entry, bool live) = 0;
};

constexpr std::string_view name_of(Operation op) noexcept {
  constexpr std::string_view kNames[] = {
      "all_reduce", "reduce_scatter", "reduce",  "all_gather", "broadcast",
      "all_to_all", "gather",         "scatter", "send",       "recv"};
  return kNames[static_cast<int>(op)];
}

constexpr std::string_view name_of(Dtype dtype) noexcept {
  constexpr std::string_view kNames[] = {"fp32", "bf16", "fp16",  "e4m3",  "e5m2",
                                         "fp64", "int8", "int16", "int32", "int64"};
  return kNames[static_cast<int>(dtype)];
}

constexpr std::string_view name_of(Kind kind) noexcept {
  constexpr std::string_view kNames[] = {"gradient",      "activation", "replica",   "input",
                                         "output",        "step",       "unscanned", "distance",
                                         "training_loss", "unwatched"};
  return kNames[static_cast<int>(kind)];
}

/// Whether a record's `site` is the index of a name.
constexpr bool is_named(const Label& label) noexcept {
  return !label.has(kAggregate) && !is_transfer(label.kind) && label.kind != Kind::kStep &&
         label.kind != Kind::kUnscanned;
}

}  // namespace sdcwatch::detail
