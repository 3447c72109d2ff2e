#pragma once

// The verdict on one attempt of a job. job_verdict.hpp joins those of all attempts.

#include <sdcwatch/judge/detail/lineage/history.hpp>
#include <sdcwatch/judge/detail/verdict/doubt.hpp>
#include <sdcwatch/judge/detail/verdict/kernel_coverage.hpp>

namespace sdcwatch::detail {

/// The key of a rank's device across attempts: its GPU's UUID, or else its node's name and a slash.
inline std::string device_of(const Identity& who) {
  return who.gpu_uuid.empty() ? who.node_id + '/' : who.gpu_uuid;
}

struct AttemptVerdict {
  Step first_step = kForever;
  Step last_step = kNever;
  Step last_recorded = kNever;  ///< The last step in which any rank recorded something.
  Step resumed_at = kForever;   ///< Its first step, even if the size cap has removed that.
  /// The last step up to which all replicas are known to agree. `kForever` if there are none.
  Step replicas_agreed = kForever;
  bool has_ended_a_step = false;
  /// The steps that this verdict rests on, each as the first and the last of a range.
  std::vector<std::pair<Step, Step>> judged;
  std::vector<Finding> findings;
  std::vector<Doubt> doubts;
  std::vector<Gap> gaps;
  std::map<Check, Tally> tallies;
  KernelTally kernels;
  double seconds = 0;  ///< How long its steps took.
  History history;     ///< Of the ranks that have no journal.
  std::optional<Overhead> overhead;

  void add_gap(std::string kind, std::string detail) {
    gaps.push_back({std::move(kind), {}, {}, {}, 0, std::move(detail)});
  }

  /// Adds a doubt about the steps from `first` on, for want of evidence.
  void add_unchecked(Doubt::Kind kind, Step first, std::string what, Step until = kForever) {
    const std::uint64_t id = hash_text(what);
    doubts.push_back({id, kind, first - 1, std::move(what), first, until});
  }
};

}  // namespace sdcwatch::detail
