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
  // These two have no limit on their rate.
  kCall,
  kRequest,
};

struct CaptureClaim {
  std::uint64_t step = 0;
  std::uint64_t group = 0;  ///< The first of the ranks that are replayed together.
  CaptureReason reason = CaptureReason::kNan;
  std::uint64_t bytes = 0;  ///< For all of those.
  std::uint64_t room = 0;   ///< For this attempt's captures, as the claimant found it.
  std::uint64_t token = 0;  ///< Makes the capture's name unique.
};

struct CaptureGrant {
  CaptureClaim claim;
  bool has_room = false;  ///< Otherwise only digests may be written.
};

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

  /// Each incident doubles the pause before the next of its occasion.
  [[nodiscard]] bool admits(CaptureReason reason, std::uint64_t step) const noexcept {
    if (grants_.size() == kMaxGrants) return false;
    const Incident& last = incidents_[static_cast<std::size_t>(reason)];
    if (reason >= CaptureReason::kCall || last.count == 0) return true;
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
