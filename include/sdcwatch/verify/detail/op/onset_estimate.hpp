#pragma once

#include <optional>
#include <sdcwatch/evidence/check_entry.hpp>
#include <sdcwatch/evidence/onset_rule.hpp>
#include <vector>

namespace sdcwatch::detail {

/// Counts the checks between the mismatches of one kind of kernel, and says when to pursue the
/// fault. See Note [How old a sampled fault is]. Not thread-safe.
class OnsetEstimate {
 public:
  /// A pursuit ends sooner if it has enough mismatches, or the job stops.
  static constexpr int kPursuitSteps = 8;

  void add_agreement() noexcept { ++checks_; }

  /// `checks_per_step` is the kind's mean so far.
  void add_mismatch(const CheckEntry& mismatch, double checks_per_step) {
    // Those that led to no proof, as when a kernel turned out inexact, say nothing of a later
    // fault.
    if (!has_proof_ && mismatch.step > first_step_ + kForgottenSteps) events_.clear();
    if (events_.empty()) {
      entry_ = {.op_key = mismatch.op_key};
      first_step_ = mismatch.step;
      checks_per_step_ = checks_per_step;
    }
    if (events_.size() < kEventsKept) events_.push_back(checks_);
    ++checks_;
  }

  /// Whether every call of the coming step is to be checked. Call it once for each step.
  bool pursues(std::uint64_t step, bool job_has_proof) noexcept {
    const bool is_recent = !events_.empty() && step <= first_step_ + kForgottenSteps;
    has_proof_ = has_proof_ || (job_has_proof && is_recent);
    if (!has_proof_ || events_.size() == kEventsKept || pursued_ == kPursuitSteps) return false;
    ++pursued_;
    return true;
  }

  /// The bound, if it has grown by a sixteenth since the last one and the judge's least is shorter.
  std::optional<OnsetEntry> take_entry(std::uint64_t step) noexcept {
    if (events_.empty()) return std::nullopt;
    // A pursuit that has checked far more than the sample, and found little, shows a rare fault.
    const double usual =
        checks_per_step_ * static_cast<double>(step - std::min(step, first_step_) + 1);
    const bool is_rare = pursued_ >= 2 && static_cast<double>(checks_ - events_[0]) > 8 * usual;
    const double checks = wait_before_first(events_, checks_, is_rare);
    const double steps = std::min(checks / checks_per_step_, 1e15);
    if (checks <= kLeastUnseenChecks || steps <= static_cast<double>(entry_.steps_back))
      return std::nullopt;
    entry_.steps_back = static_cast<std::uint64_t>(std::ceil(steps * 17 / 16));
    entry_.step = step;
    return entry_;
  }

 private:
  static constexpr std::uint64_t kForgottenSteps = 4096;

  std::int64_t checks_ = 0;           ///< Those that have come out, one way or the other.
  std::vector<std::int64_t> events_;  ///< That count at each of the first mismatches.
  double checks_per_step_ = 1;        ///< Before the first.
  std::uint64_t first_step_ = 0;
  OnsetEntry entry_;
  bool has_proof_ = false;
  int pursued_ = 0;
};

}  // namespace sdcwatch::detail
