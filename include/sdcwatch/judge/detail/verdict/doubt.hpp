#pragma once

#include <sdcwatch/judge/detail/input/global_record.hpp>
#include <sdcwatch/judge/verdict.hpp>

namespace sdcwatch::detail {

/// Comes before the steps of every attempt, and leaves room for arithmetic.
inline constexpr Step kLongAgo = -(Step{1} << 60);

/// A reason not to clear the steps of an attempt after `last_clean`. The values are stored.
struct Doubt {
  enum class Kind : std::uint8_t {
    kUnfinished,  ///< The logs end before those steps were checked. A resumed job is not held back.
    kUnchecked,   ///< Evidence is lost.
    kUnjudged,    ///< The size cap removed those steps before any judge had read them.
    kFault,
  };

  std::uint64_t id = 0;  ///< The same whenever this evidence is judged. A finding's is its own.
  Kind kind = Kind::kFault;
  /// It lies before the attempt's first step if a fault may be older than the attempt.
  Step last_clean = kNever;
  std::string what{};     ///< Text without step numbers, since a resumed job may count afresh.
  Step seen_at = kNever;  ///< The step at which that happened, if there is one.
  Step until = kForever;  ///< The last step in which it did.
  Check check = Check::kStatistics;
  /// It goes back to the replicas' last agreement, so a later one before `seen_at` shortens it.
  bool rests_on_replicas = false;
  int gpu_of_rank = -1;  ///< The rank whose GPU may have been faulty since `last_clean`.

  /// Takes the steps up to `step` out of the doubt.
  void clear_up_to(Step step) noexcept {
    last_clean = std::max(last_clean, step);
    if (kind != Kind::kFault) seen_at = last_clean + 1;
  }
};

}  // namespace sdcwatch::detail
