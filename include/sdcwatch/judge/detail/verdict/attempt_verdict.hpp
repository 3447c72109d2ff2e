#pragma once

// The verdict on one attempt of a job. job_verdict.hpp joins those of all attempts.

#include <sdcwatch/judge/detail/verdict/checkpoints.hpp>
#include <sdcwatch/judge/verdict.hpp>

namespace sdcwatch::detail {

/// The key of a rank's device across attempts: its GPU's UUID, or else its node's name and a slash.
inline std::string device_of(const Identity& who) {
  return who.gpu_uuid.empty() ? who.node_id + '/' : who.gpu_uuid;
}

struct AttemptVerdict {
  Step first_step = kForever;
  Step last_step = kNever;
  Step last_recorded = kNever;  ///< The last step in which any rank recorded something.
  Step last_clean = kNever;
  Step resumed_at = kForever;  ///< Its first step, even if the size cap has removed that.
  /// By faulty device, the last step before its fault may have begun. It may be in an earlier
  /// attempt.
  std::map<std::string, Step> onsets;
  std::vector<Finding> findings;
  std::vector<Gap> gaps;
  std::map<Check, Tally> tallies;
  std::vector<SavedPart> saved;
  std::optional<Overhead> overhead;

  void add_gap(std::string kind, std::string detail) {
    gaps.push_back({std::move(kind), {}, {}, {}, 0, std::move(detail)});
  }
};

}  // namespace sdcwatch::detail
