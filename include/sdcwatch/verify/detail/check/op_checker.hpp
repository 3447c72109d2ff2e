#pragma once

#include <sdcwatch/verify/detail/check/check_tracker.hpp>
#include <sdcwatch/verify/detail/op/op_sampler.hpp>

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
    if (rules_.size() == kMaxProfiles) rules_.clear();
    std::shared_ptr<OpProfile>& profile = profiles_[signature];
    if (!profile) {
      std::shared_ptr<ResultRules>& rules = rules_[call.op_key(platform_)];
      if (!rules) rules = std::make_shared<ResultRules>();
      profile = std::make_shared<OpProfile>(call, rules);
    }
    if (site.size() > kMaxTextBytes) site.erase(0, site.size() - kMaxTextBytes);
    return {{.step = shared_.step,
             .signature = signature,
             .op_key = call.op_key(platform_),
             .site = std::move(site)},
            call,
            signature,
            profile,
            rerun.keep()};
  }

  /// Queues the second run of the job's operation, whose first run `builder` has seen. `is_retry`
  /// if the retry window took the call. For a GEMM it returns a copy of the check, as the model for
  /// synthetic ones.
  std::optional<OpCheck> check_again(CheckQueue::Builder& builder, const OpCall& call, Rerun& rerun,
                                     const Pick& pick, bool is_retry) {
    OpCheck check = check_of_job(builder, call, rerun, pick);
    OpProfile& profile = *check.profile;
    if (!profile.take_sample()) return std::nullopt;
    check.loose = profile.loose_results(call.order);
    const double loose_share = call.share_of(check.loose);
    const auto has_tolerance = [](const Operand& each) {
      return each.is_compared() && is_float(each.matrix.dtype);
    };
    if (loose_share == 1 && std::ranges::none_of(call.operands(), has_tolerance))
      throw CheckSkipped("its integers differ from run to run", Obstacle::kArguments);
    // An operation that has had a mismatch keeps to plain repeats, which show the results at fault.
    check.may_take_other_kernel = call.is_in_graph && !profile.has_repeated();
    check.measures =
        check.may_take_other_kernel ||
        (!call.gemm && (call.order != SumOrder::kFixed || profile.rules->has_mismatched()));
    if (loose_share > 0) {
      check.entry.signature = mix(check.entry.signature, check.loose);
      check.entry.op_key = mix(check.entry.op_key, check.loose);
    }
    const Transform transform = check.entry.transform =
        check.measures ? Transform{0} : profile.transform();
    check.entry.method = transform == 0       ? CheckMethod::kRepeat
                         : transform == kRoll ? CheckMethod::kRolled
                                              : CheckMethod::kRescaled;
    builder.run_again(call, rerun, transform, check.loose, check.measures);
    if (call.gemm && profile.has_bound() &&
        (call.gemm->accumulation != Accumulation::kUnknown || profile.sums_in_fp32()))
      builder.check_bound(call, mix(check.entry.step, pick.number));
    is_retry ? CheckTracker::submit_with_reruns(builder, check, rerun)
             : tracker_.submit(builder, check);
    check.twin_number.reset();
    if (check.may_take_other_kernel) check.measures = check.may_take_other_kernel = false;
    const bool has_room =
        call.work().bytes <= static_cast<double>(tracker_.queue.arena().scratch_bytes());
    return call.gemm && has_room ? std::optional(std::move(check)) : std::nullopt;
  }

  /// Queues only the digest that a call's twin is compared with.
  void digest_alone(CheckQueue::Builder& builder, const OpCall& call, const Rerun& rerun,
                    const Pick& pick) {
    OpCheck check = check_of_job(builder, call, rerun, pick);
    check.has_second_run = false;
    builder.attach(std::move(check));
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

  OpCheck check_of_job(CheckQueue::Builder& builder, const OpCall& call, const Rerun& rerun,
                       const Pick& pick) {
    OpCheck check = new_check(call, rerun,
                              fmt::format("{} #{}{}{}", call.name, pick.number,
                                          call.place.empty() ? "" : " in ", call.place));
    check.entry.checks_per_step = call.kind->checks_per_step();
    if (pick.has_twin) {
      builder.digest_for_twins(call);
      check.twin_number = pick.number;
    }
    return check;
  }

  SharedState& shared_;
  CheckTracker& tracker_;
  const std::uint64_t platform_;
  std::unordered_map<std::uint64_t, std::shared_ptr<OpProfile>> profiles_;  ///< By signature.
  std::unordered_map<std::uint64_t, std::shared_ptr<ResultRules>> rules_;   ///< By op key.
  std::uint64_t gemm_checks_ = 0;
  std::uint64_t probes_ = 0;
};

}  // namespace sdcwatch::detail
