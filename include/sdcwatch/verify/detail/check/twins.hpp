#pragma once

// Note [Twins]
//
// Two calls are *twins* if they run the same kernel on the same bytes. Comparing their results
// takes two digests of each and no arithmetic, which for a large GEMM is a tenth of what a check
// costs.
//
// Activation checkpointing makes twins of a rank's GEMMs and attention, even inside compiled code,
// where no layer's edge can be seen. A *survey* digests all such calls of one step, and so finds
// the pairs, which from then on take turns. Tensor parallelism makes twins of its ranks' norms.
// Peers sample the same calls, so a rank just logs the digests of those that it checks, for the
// judge.

#include <map>
#include <sdcwatch/monitor/detail/shared_state.hpp>
#include <sdcwatch/verify/detail/check/check.hpp>
#include <set>

namespace sdcwatch::detail {

/// Finds and compares the twins of one rank. Thread-safe.
class TwinTable {
 public:
  explicit TwinTable(SharedState& shared) noexcept : shared_(shared) {}

  /// Asks for a survey soon, and now and then from there on.
  void seek() {
    const std::lock_guard lock(mutex_);
    next_survey_ = std::min(next_survey_, earliest_survey_);
  }

  void begin_step(std::uint64_t step, bool can_check) {
    const std::uint32_t turns = shared_.budget.plan().forward_digest_turns;
    const std::lock_guard lock(mutex_);
    if (stats_.seen != 0) shared_.check_log.add(std::exchange(stats_, {}));
    step_ = step;
    turns_ = turns;
    stats_ = {.step = step, .checkpointing = true, .seen = pairs_.size() / 2};
    if (!can_check || step < next_survey_) return;
    survey_ = step;
    earliest_survey_ = step + kLeastStepsApart;
    next_survey_ = step + kStepsApart;
    pairs_.clear();
    kinds_.clear();
    work_ = {};
  }

  /// Whether `wants` may be true for calls of this kind in this step.
  [[nodiscard]] bool watches(const KernelKind& kind) {
    const std::lock_guard lock(mutex_);
    return kind.twins == KernelKind::Twins::kOnThisRank &&
           (survey_ == step_ || kinds_.contains(&kind));
  }

  /// Whether a call is to be digested.
  [[nodiscard]] bool wants(KernelKind& kind, std::uint64_t number, bool is_checked) {
    if (kind.twins != KernelKind::Twins::kOnThisRank) {
      return kind.twins == KernelKind::Twins::kOnPeers && is_checked &&
             shared_.identity.world_size >= 3;
    }
    const std::lock_guard lock(mutex_);
    const auto pair = pairs_.find({&kind, number});
    return survey_ == step_ || (pair != pairs_.end() && (step_ + pair->second) % turns_ == 0);
  }

  /// What digesting all pairs would take.
  [[nodiscard]] ScanWork work() {
    const std::lock_guard lock(mutex_);
    return work_;
  }

  /// Takes in a call's digests.
  void add(const OpCheck& check, std::uint64_t number, const CheckResult& result) {
    const OpCall& call = check.call;
    const CheckEntry& entry = check.entry;
    const std::uint64_t operands =
        mix(check.signature, call.identity, result.digests[CheckResult::kOperands]);
    const std::uint64_t digest = result.digests[CheckResult::kResult];
    if (call.kind->twins == KernelKind::Twins::kOnPeers) {
      return shared_.check_log.add(CallDigest{entry.step, entry.op_key,
                                              mix(operands, hash_text(shared_.identity.software)),
                                              digest, entry.checks_per_step, entry.site});
    }
    const std::lock_guard lock(mutex_);
    if (std::exchange(waiting_step_, entry.step) != entry.step) waiting_.clear();
    const Call own{call.kind, number};
    const auto [found, is_first] = waiting_.try_emplace(operands, Waiting{own, digest, entry.site});
    if (is_first) return;
    const Waiting twin = std::move(waiting_.extract(found).mapped());
    if (survey_ == entry.step) {
      pairs_[twin.call] = pairs_[own] = mix(twin.call.second, check.signature);
      kinds_.insert({twin.call.first, call.kind});
      work_ += {kLaunchesOfAPair, kLaunchesOfAPair, 2 * call.work().bytes};
    }
    ++stats_.picked;
    ++stats_.checked;
    for (int side = 0; side < (check.has_second_run ? 0 : 2); ++side) call.kind->meter.note_twin();
    const std::uint64_t key = mix(check.signature, CheckMethod::kCheckpoint);
    CheckEntry outcome{
        .step = entry.step, .signature = key, .op_key = key, .method = CheckMethod::kCheckpoint};
    if (twin.digest != digest) {
      outcome.outcome = CheckOutcome::kUnconfirmed;
      outcome.site = twin.site;
      outcome.shape = call.shape();
      call.kind->suspect();
    }
    shared_.check_log.add(std::move(outcome));
  }

 private:
  static constexpr std::uint64_t kLeastStepsApart = 64;
  static constexpr std::uint64_t kStepsApart = 4096;
  static constexpr double kLaunchesOfAPair = 14;

  using Call = std::pair<const KernelKind*, std::uint64_t>;  // With its number.
  struct Waiting {
    Call call;
    std::uint64_t digest;
    std::string site;
  };

  SharedState& shared_;
  std::mutex mutex_;
  std::uint64_t step_ = 0;
  std::uint32_t turns_ = 1;
  std::optional<std::uint64_t> survey_;  ///< The step of the latest.
  std::uint64_t earliest_survey_ = 0;
  std::uint64_t next_survey_ = kMaxStep;
  std::map<Call, std::uint64_t> pairs_;  ///< Both calls of a pair have the same turn.
  std::set<const KernelKind*> kinds_;
  ScanWork work_;
  std::uint64_t waiting_step_ = 0;
  std::unordered_map<std::uint64_t, Waiting> waiting_;  ///< By the digest of the operands.
  VerifyStats stats_;
};

}  // namespace sdcwatch::detail
