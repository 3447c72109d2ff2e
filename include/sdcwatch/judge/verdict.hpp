#pragma once

// What the judge says of a job: its findings, the evidence that is missing, and the last step that
// is safe to resume from. docs/judge.md explains each field.

#include <algorithm>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace sdcwatch {

/// How certain a finding is.
enum class Grade : std::uint8_t {
  kSuspicion,  ///< A statistic that unusual data could also produce.
  kProof,      ///< Two results that had to agree and did not.
};

/// What a finding is charged to.
enum class Component : std::uint8_t {
  kGpu,
  kPath,  ///< The sender, a link, a NIC or a switch on the way to the rank.
  kSoftware,
  kUnplaced,
  kNode,  ///< The rank's host, or several of its GPUs.
};

/// How a job fails. Only numeric findings bear on whether its results are right.
enum class FindingKind : std::uint8_t { kNumeric, kSlow, kHang };

/// The check that made a finding.
enum class Check : std::uint8_t {
  kStatistics,
  kReplica,
  kConservation,
  kRecompute,
  kCheckpointing,
  kReplay,
  kPace,
  kProgress,
};

/// One fault, together with its later effects.
struct Finding {
  std::string id;  ///< The same whenever this evidence is judged, however much has been added.
  Grade grade = Grade::kSuspicion;
  Component component = Component::kUnplaced;
  Check check = Check::kStatistics;
  std::uint64_t events = 1;  ///< Independent occurrences.
  std::optional<int> rank;   ///< Empty if the evidence cannot place the fault.
  std::string node_id;
  std::string gpu_uuid;
  std::string pci_address;
  std::string site;              ///< The tensor, collective or operation in which it was seen.
  std::uint64_t first_step = 0;  ///< When it was first seen.
  int attempt = 0;               ///< How many restarts of the job came before it.
  /// The ranks concerned, in sets that agreed among themselves, the largest first.
  std::vector<std::vector<int>> sides;
  std::string detail;
  std::uint64_t last_step =
      0;  ///< Of its latest event, or the last in which a statistic was an outlier.
  FindingKind kind = FindingKind::kNumeric;
  double lost_gpu_hours = 0;  ///< What a slowdown has cost.
};

namespace detail {

/// Whether a finding proves that hardware has changed the job's numbers.
inline bool proves_corruption(const Finding& finding) noexcept {
  return finding.kind == FindingKind::kNumeric && finding.grade == Grade::kProof &&
         finding.component != Component::kSoftware;
}

}  // namespace detail

/// Evidence that should exist and does not.
struct Gap {
  std::string kind;
  std::vector<int> ranks;
  std::optional<std::uint64_t> first_step;
  std::optional<std::uint64_t> last_step;
  int attempt = 0;
  std::string detail;
};

/// How much of its work a check did, as shares of the records that were meant for it. Those of
/// recomputing are shares of all the device's work.
struct Coverage {
  double reachable = 0;  ///< They had something to be compared with.
  double checked = 0;    ///< The comparison could have exposed a fault.
};

/// A kind of kernel that recomputing cannot reach.
struct UnverifiedKernel {
  std::string name;
  double share = 0;  ///< Of all the device's work.
  std::string reason;
  std::string advice;
};

/// What recomputing says about the job's kernels, beyond its `Coverage`.
struct KernelCoverage {
  double exact = 0;  ///< The share of the work that is in reach, and repeats to the bit.
  std::vector<UnverifiedKernel> unverified;  ///< The largest first.
  /// A card that errs this often would have been seen in the last attempt, with 95% confidence.
  double detectable_interval_s = 0;
};

/// The time that sdcwatch took on the rank where it took most, as shares of the time of all steps
/// but the first.
struct Overhead {
  /// Shares by the GPU's clock and by the host's. A job on a CPU has only the host's.
  struct Shares {
    double device = 0;
    double host = 0;
  };

  int rank = 0;
  Shares total;
  std::map<std::string, Shares> parts;

  /// The host works beside the GPU, so a step grows by about the larger of the two at most.
  [[nodiscard]] double share() const noexcept { return std::max(total.device, total.host); }
};

/// The verdict in one word. `kUnknown` means no finding, but missing evidence.
enum class Outcome : std::uint8_t { kClean, kUnknown, kSuspect, kCorrupt };

/// The verdict on a job, over all its attempts. An attempt is one start or restart.
struct Verdict {
  std::string job_id;
  int ranks = 0;
  int attempts = 0;
  std::uint64_t steps = 0;
  /// The last step that the evidence clears. The state at its end is safe to resume from.
  std::optional<std::uint64_t> last_clean_step;
  std::vector<Finding> findings;
  std::map<Check, Coverage> coverage;
  std::vector<Gap> gaps;
  std::optional<Overhead> overhead;  ///< Of the last attempt that measured it.
  std::optional<KernelCoverage>
      kernels;  ///< Empty if nothing was verified, or the logs do not say.

  [[nodiscard]] Outcome outcome() const noexcept {
    if (std::ranges::any_of(findings, detail::proves_corruption)) return Outcome::kCorrupt;
    if (!findings.empty()) return Outcome::kSuspect;
    return gaps.empty() ? Outcome::kClean : Outcome::kUnknown;
  }
};

constexpr std::string_view to_string(Grade grade) noexcept {
  return grade == Grade::kProof ? "proof" : "suspicion";
}

constexpr std::string_view to_string(Component component) noexcept {
  constexpr std::string_view kNames[] = {"gpu", "path", "software", "unplaced", "node"};
  return kNames[static_cast<int>(component)];
}

constexpr std::string_view to_string(FindingKind kind) noexcept {
  constexpr std::string_view kNames[] = {"numeric", "slow", "hang"};
  return kNames[static_cast<int>(kind)];
}

constexpr std::string_view to_string(Check check) noexcept {
  constexpr std::string_view kNames[] = {"statistics",    "replica", "conservation", "recompute",
                                         "checkpointing", "replay",  "pace",         "progress"};
  return kNames[static_cast<int>(check)];
}

constexpr std::string_view to_string(Outcome outcome) noexcept {
  constexpr std::string_view kNames[] = {"clean", "unknown", "suspect", "corrupt"};
  return kNames[static_cast<int>(outcome)];
}

}  // namespace sdcwatch
