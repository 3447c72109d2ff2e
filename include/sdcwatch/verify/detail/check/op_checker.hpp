#pragma once

#include <sdcwatch/verify/detail/check/check_tracker.hpp>

namespace sdcwatch::detail {

/// Chooses how a sampled call is checked, from the profile of its signature, and queues that check.
/// A GEMM's check may be followed by a probe or a known-answer test on synthetic operands.
///
/// Not thread-safe. Its calls throw as those of `CheckBuilder` do.
class OpChecker {
 public:
  OpChecker(SharedState& shared, CheckTracker& tracker)
      : shared_(shared), tracker_(tracker), platform_(tracker.queue.executor().platform()) {}

  [[nodiscard]] std::uint64_t signature_of(const OpCall& call) const noexcept {
    return call.signature(platform_);
  }

  /// A check of a call in this step, whose method is not chosen yet. `site` names it in findings.
  OpCheck new_check(const OpCall& call, const Rerun& rerun, std::string site) {
    const std::uint64_t signature = signature_of(call);
    if (profiles_.size() == kMaxProfiles) profiles_.clear();
    std::shared_ptr<OpProfile>& profile = profiles_[signature];
    if (!profile) profile = std::make_shared<OpProfile>(call);
    if (site.size() > kMaxTextBytes) site.erase(0, site.size() - kMaxTextBytes);
    return {{.step = shared_.step,
             .signature = signature,
             .op_key = call.op_key(platform_),
             .site = std::move(site)},
            call,
            profile,
            rerun.keep()};
  }

  /// Queues the second run of the job's operation `number`, whose first run `builder` has seen.
  /// `is_retry` if the retry window took the call. For a GEMM it returns a copy of the check, as
  /// the model for synthetic ones.
  std::optional<OpCheck> check_again(CheckQueue::Builder& builder, const OpCall& call, Rerun& rerun,
                                     std::uint64_t number, bool is_retry) {
    OpCheck check = new_check(
        call, rerun,
        fmt::format("{} #{}{}{}", call.name, number, call.place.empty() ? "" : " in ", call.place));
    OpProfile& profile = *check.profile;
    if (!profile.take_sample()) return std::nullopt;
    const Transform transform = check.entry.transform = profile.transform();
    check.entry.method = transform == 0       ? CheckMethod::kRepeat
                         : transform == kRoll ? CheckMethod::kRolled
                                              : CheckMethod::kRescaled;
    builder.run_again(call, rerun, transform);
    if (call.gemm && profile.has_bound() &&
        (call.gemm->accumulation != Accumulation::kUnknown || profile.sums_in_fp32()))
      builder.check_bound(call, mix(check.entry.step, number));
    is_retry ? CheckTracker::submit_with_reruns(builder, check, rerun)
             : tracker_.submit(builder, check);
    return call.gemm ? std::optional(std::move(check)) : std::nullopt;
  }

  /// Counts a check of a GEMM. True for every fourth, which a known-answer test should follow.
  bool is_known_answer_due() noexcept { return ++gemm_checks_ % kChecksPerKnownAnswer == 0; }

  /// Queues a probe of the model's transforms, if its profile still needs one. Probes are rationed,
  /// since few are worth it where shapes never come back.
  bool run_probe(const OpCheck& model, Rerun& rerun) {
    if (probes_ >= 64 + gemm_checks_ / 8) return false;
    const Transform transform = model.profile->take_probe();
    if (transform == 0) return false;
    ++probes_;
    try {
      run_synthetic(model, rerun, transform);
    } catch (...) {
      model.profile->end_probe();  // There may be room another time.
      throw;
    }
    return true;
  }

  /// Queues a known-answer test of the model's shape, if one can be made for it.
  bool run_known_answer(OpCheck model, Rerun& rerun) {
    if (!model.profile->has_known_answer()) return false;
    model.entry.seed = model.profile->next_seed();
    run_synthetic(std::move(model), rerun, std::nullopt);
    return true;
  }

  /// Queues a check on synthetic operands: a second run under `transform`, or else a known answer.
  void run_synthetic(OpCheck check, Rerun& rerun, std::optional<Transform> transform) {
    CheckQueue::Builder builder(tracker_.queue, check.call.stream);
    check.call = builder.run_synthetic(check.call, rerun, !transform, check.entry.seed);
    check.entry.method = transform ? CheckMethod::kProbe : CheckMethod::kKnownAnswer;
    check.entry.transform = transform.value_or(0);
    transform ? builder.run_again(check.call, rerun, *transform) : builder.check_answer(check.call);
    tracker_.submit(builder, std::move(check));
  }

 private:
  static constexpr std::uint64_t kChecksPerKnownAnswer = 4;
  static constexpr std::size_t kMaxProfiles = 1 << 14;

  SharedState& shared_;
  CheckTracker& tracker_;
  const std::uint64_t platform_;
  std::unordered_map<std::uint64_t, std::shared_ptr<OpProfile>> profiles_;  ///< By signature.
  std::uint64_t gemm_checks_ = 0;
  std::uint64_t probes_ = 0;
};

}  // namespace sdcwatch::detail
