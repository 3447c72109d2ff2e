#pragma once

#include <sdcwatch/judge/detail/verdict/checkpoints.hpp>
#include <sdcwatch/judge/verdict.hpp>

namespace sdcwatch::detail {

inline std::string device_of(const Identity& who) {
  return who.gpu_uuid.empty() ? who.node_id + '/' : who.gpu_uuid;
}

struct AttemptVerdict {
  Step first_step = kForever;
  Step last_step = kNever;
  Step last_recorded = kNever;
  Step last_clean = kNever;
  Step resumed_at = kForever;  ///< Its first step, even if the size cap has removed that.
  /// By device, the last step before its fault may have begun. That may be an earlier attempt's.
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
