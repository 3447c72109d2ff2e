#pragma once

// What the headers of a capture's files say. files.hpp reads it; docs/formats.md has the format.

#include <sdcwatch/evidence/capture_quota.hpp>
#include <sdcwatch/evidence/entry.hpp>
#include <vector>

namespace sdcwatch::detail {

/// A capture: a step or one operation, saved by the ranks that must be replayed together.
struct CaptureInfo {
  /// One rank's file.
  struct Member {
    std::string path;
    Identity who;
    std::optional<Kind> symptom;  ///< The kind of record in which it first saw a NaN or a spike.
    bool is_downstream = false;   ///< Its inputs from another pipeline stage already had one.
    std::string command{};        ///< As the JSON of its manifest, or empty.
  };

  std::string path{};
  bool is_operation = false;
  bool needs_code = false;  ///< Its kernel is neither torch's own nor a GEMM.
  std::uint64_t step = 0;
  CaptureReason reason = CaptureReason::kFinding;
  std::vector<Member> members{};  ///< Those that can be replayed, by rank.
  bool has_other_stages = false;
  double failure_rate = 0;  ///< For an operation that a replay kept: the share of runs that failed.
  std::string command{};    ///< How the job was started, as a shell would take it. It may be empty.
  std::string missing{};    ///< If it has no members: why, and what to do.

  /// Whether the rank made it on seeing a NaN or a spike, and not on being asked.
  [[nodiscard]] bool is_of_anomaly() const noexcept {
    return reason == CaptureReason::kNan || reason == CaptureReason::kSpike;
  }
  [[nodiscard]] bool is_downstream() const noexcept {
    return std::ranges::any_of(members, &Member::is_downstream);
  }
  [[nodiscard]] bool has_symptom(Kind kind) const noexcept {
    return std::ranges::count(members, kind, &Member::symptom) != 0;
  }
};

/// The name by which a replay finds a rank's device. CUDA does not know a label that the job gave
/// its GPU, so the PCI address is used in that case.
inline std::string device_name(const Identity& who) {
  const bool is_uuid = who.gpu_uuid.starts_with("GPU-") || who.gpu_uuid.starts_with("MIG-");
  if (!is_uuid && !who.pci_address.empty()) return who.pci_address;
  return who.gpu_uuid.empty() ? "cpu" : who.gpu_uuid;
}

}  // namespace sdcwatch::detail
