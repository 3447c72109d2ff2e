#pragma once

#include <sdcwatch/judge/detail/attempt_check.hpp>
#include <sdcwatch/judge/detail/numeric/mismatch_grader.hpp>
#include <sdcwatch/judge/detail/numeric/peer_calls.hpp>

namespace sdcwatch::detail {

/// Reports what ranks found by computing twice. It feeds their logged checks to a `MismatchGrader`.
class RecomputeCheck final : public AttemptCheck {
 public:
  using AttemptCheck::AttemptCheck;

  void judge_round(const Round& /*round*/) override {
    for (RankCursor& cursor : state_.cursors) {
      for (const auto& [check, rate] : cursor.take_checks())
        grader_.add(cursor.identity().rank, check, state_.rounds, cursor.last_unscanned_step(),
                    rate);
      for (const OnsetEntry& onset : cursor.take_onsets())
        grader_.add(cursor.identity().rank, onset);
      for (const KernelEntry& entry : cursor.take_kernels()) kernels_.add(entry);
      for (CallDigest& call : cursor.take_calls())
        calls_.add(cursor.identity().rank, std::move(call));
    }
    calls_.compare_past(state_.cursors.size(),
                        std::ranges::all_of(state_.cursors, &RankCursor::ended),
                        [&](std::uint32_t rank, const CheckEntry& check) {
                          grader_.add(rank, check, state_.rounds, kNever, check.checks_per_step);
                        });
  }

  void add_episodes(std::vector<FindingSet::Episode>& all) const override {
    // Peers may log the same mismatch a little later, so a live job's last two rounds are held
    // back.
    const std::uint64_t held = state_.is_finished ? 0 : std::min<std::uint64_t>(state_.rounds, 2);
    const auto excuse = [this](std::uint32_t rank, Step step) { return is_explained(rank, step); };
    for (FindingSet::Episode& episode : grader_.episodes(state_.rounds - held, excuse)) {
      Finding& finding = episode.finding;
      if (finding.check == Check::kRecompute && finding.rank) {
        if (const auto& sms = state_.by_rank[static_cast<std::uint32_t>(*finding.rank)]->sms())
          finding.detail += "; " + sms->outcome;
      }
      all.push_back(std::move(episode));
    }
  }

  void add_to(AttemptVerdict& verdict) const override {
    for (const RankCursor& cursor : cursors_) {
      verdict.tallies[Check::kRecompute].merge(cursor.verify_tally(false));
      verdict.tallies[Check::kCheckpointing].merge(cursor.verify_tally(true));
      verdict.seconds = std::max(verdict.seconds, cursor.seconds());
    }
    verdict.kernels = kernels_;
    const Step step = grader_.first_unweighed();
    if (step == kForever) return;
    verdict.add_unchecked(Doubt::Kind::kUnchecked, step, "mismatches that could not be graded");
    verdict.add_gap(
        "too_many_findings",
        fmt::format("from step {}, there are too many kinds of mismatch to grade them all", step));
  }

 private:
  /// Whether an abort or a bad collective can explain why a rank's two forward passes differ.
  /// Sharded weights are gathered again for the second pass, and may arrive damaged.
  [[nodiscard]] bool is_explained(std::uint32_t rank, Step step) const {
    return step >= state_.aborted_from ||
           std::ranges::any_of(findings_.all(), [&](const auto& episode) {
             const Finding& other = episode.finding;
             return other.check == Check::kConservation && other.grade == Grade::kProof &&
                    static_cast<Step>(other.first_step) <= step &&
                    other.rank.value_or(rank) == static_cast<int>(rank);
           });
  }

  MismatchGrader grader_;
  KernelTally kernels_;
  PeerCalls calls_;
};

}  // namespace sdcwatch::detail
