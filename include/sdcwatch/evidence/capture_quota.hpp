#pragma once

// Limits the captures of a whole job, with no communication: ranks append claims to the control
// file, and each works out from their order which are granted.

#include <algorithm>
#include <array>
#include <cstdint>
#include <map>
#include <optional>

namespace sdcwatch::detail {

/// Why a capture is made. The values are written to the control file.
enum class CaptureReason : std::uint8_t {
  kNan,
  kSpike,
  kFinding,
  kFollowUp,  ///< An earlier capture lacked a member or its inputs.
  kCall,      ///< The job's own code asked.
  kRequest,   ///< An operator asked.
};

/// Whether captures for this reason are automatic, and so must leave a pause between them.
constexpr bool is_rate_limited(CaptureReason reason) noexcept {
  return reason != CaptureReason::kCall && reason != CaptureReason::kRequest;
}

/// A group's request for a share of the quota.
struct CaptureClaim {
  std::uint64_t step = 0;
  std::uint64_t group = 0;  ///< The first of the ranks that are replayed together.
  CaptureReason reason = CaptureReason::kNan;
  std::uint64_t bytes = 0;  ///< The size of the whole group's capture.
  std::uint64_t room = 0;   ///< The bytes left for this attempt's captures, as the claimant saw.
  std::uint64_t token = 0;  ///< Makes the capture's name unique.
};

/// A claim that was admitted.
struct CaptureGrant {
  CaptureClaim claim;
  bool has_room = false;  ///< Otherwise only digests may be written.
};

/// Decides which claims are granted. Every rank that adds the same claims in the same order gets
/// the same grants.
class CaptureQuota {
 public:
  static constexpr std::uint64_t kQuietSteps = 100;
  static constexpr std::uint64_t kGroupsAtOnce = 4;
  static constexpr std::size_t kMaxGrants = 256;

  void add(const CaptureClaim& claim) {
    if (find(claim.step, claim.group) || !admits(claim.reason, claim.step)) return;
    Incident& incident = incidents_[static_cast<std::size_t>(claim.reason)];
    if (incident.count == 0 || claim.step > incident.step)
      incident = {claim.step, 0, incident.count + 1};
    ++incident.groups;
    // Spikes are common, and must leave room for worse.
    const std::uint64_t room = claim.reason == CaptureReason::kSpike ? claim.room / 2 : claim.room;
    const bool has_room = bytes_ <= room && claim.bytes <= room - bytes_;
    if (has_room) bytes_ += claim.bytes;
    grants_[{claim.group, claim.step}] = {claim, has_room};
  }

  /// Whether a claim would be granted. The claims of one step are an incident, and each incident
  /// doubles the pause before the next one with the same reason.
  [[nodiscard]] bool admits(CaptureReason reason, std::uint64_t step) const noexcept {
    if (grants_.size() == kMaxGrants) return false;
    const Incident& last = incidents_[static_cast<std::size_t>(reason)];
    if (!is_rate_limited(reason) || last.count == 0) return true;
    if (step <= last.step) return last.groups < kGroupsAtOnce;
    return step - last.step >= kQuietSteps << std::min<std::uint64_t>(last.count - 1, 32);
  }

  [[nodiscard]] std::optional<CaptureGrant> find(std::uint64_t step, std::uint64_t group) const {
    const auto found = grants_.find({group, step});
    return found != grants_.end() ? std::optional(found->second) : std::nullopt;
  }

  [[nodiscard]] std::optional<CaptureGrant> latest_of(std::uint64_t group) const {
    const auto next = grants_.lower_bound({group + 1, 0});
    if (next == grants_.begin() || std::prev(next)->first.first != group) return std::nullopt;
    return std::prev(next)->second;
  }

 private:
  struct Incident {
    std::uint64_t step = 0;
    std::uint64_t groups = 0;
    std::uint64_t count = 0;
  };

  std::array<Incident, static_cast<std::size_t>(CaptureReason::kRequest) + 1> incidents_{};
  std::map<std::pair<std::uint64_t, std::uint64_t>, CaptureGrant> grants_;
  std::uint64_t bytes_ = 0;
};

}  // namespace sdcwatch::detail
