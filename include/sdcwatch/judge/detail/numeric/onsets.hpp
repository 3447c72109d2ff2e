#pragma once

#include <cmath>
#include <sdcwatch/evidence/proof_rule.hpp>
#include <sdcwatch/judge/detail/input/global_record.hpp>
#include <set>

namespace sdcwatch::detail {

/// When each rank began to fail one operation, at shapes that had been steady.
///
/// Ranks that began too far apart to have one cause are in different *waves*. A rank is weighed
/// only against its own wave, so that a second faulty card takes nothing from the evidence on the
/// first.
class Onsets {
 public:
  /// The operation was first checked in `first_step`, and `agreed` times before its first mismatch.
  Onsets(Step first_step, std::uint64_t agreed)
      : first_step_(first_step), was_steady_(agreed >= kSteadyChecks) {}

  void add(std::uint32_t rank, const CheckEntry& mismatch) {
    const auto step = static_cast<Step>(mismatch.step);
    auto own = std::ranges::find(ranks_, rank, &Rank::rank);
    if (own == ranks_.end() && ranks_.size() < kMaxRanksKept)
      own = ranks_.insert(own, {rank, step, events_});
    events_ += mismatch.count;
    if (own != ranks_.end()) own->events += mismatch.count;
    if (own != ranks_.end() && own->events >= kRecurringMismatches)
      own->recurred_at = std::min(own->recurred_at, step);
    // The chance that, at a constant rate, all events so far would come this late.
    const auto span = static_cast<double>(std::max<Step>(1, step - ranks_[0].began_at + 1));
    const auto quiet = static_cast<double>(std::max<Step>(0, ranks_[0].began_at - first_step_));
    const double chance = std::pow(span / (span + quiet), static_cast<double>(events_ - 1));
    has_set_in_ = has_set_in_ || (was_steady_ && events_ >= kRecurringMismatches && chance < 1e-4);
  }

  /// Whether the operation was steady for too long to have been failing so often all along.
  [[nodiscard]] bool has_set_in() const noexcept { return has_set_in_; }

  struct Wave {
    std::set<std::uint32_t> ranks;
    bool is_first = true;
  };

  [[nodiscard]] Wave wave_of(std::uint32_t rank) const {
    Wave wave;
    for (std::size_t i = 0; i < ranks_.size(); ++i) {
      if (i != 0 && starts_a_wave(ranks_[i], ranks_[i - 1])) {
        if (wave.ranks.contains(rank)) return wave;
        wave = {{}, false};
      }
      wave.ranks.insert(ranks_[i].rank);
    }
    wave.ranks.insert(rank);
    return wave;
  }

  static constexpr std::size_t kMaxRanksKept = 64;

 private:
  static constexpr Step kAtOnceSteps = 8;

  struct Rank {
    std::uint32_t rank;
    Step began_at;
    std::uint64_t events_before;  ///< Of all ranks.
    std::uint64_t events = 0;
    Step recurred_at = kForever;
  };

  /// Whether a rank stayed sound for too long after the one before it, going by how often either
  /// fails. Of just two ranks, it takes steady failing from the start to say otherwise.
  [[nodiscard]] bool starts_a_wave(const Rank& rank, const Rank& before) const noexcept {
    const Step delay = rank.began_at - before.began_at;
    if (!was_steady_ || delay <= kAtOnceSteps) return false;
    const bool is_rare = std::min(rank.events, before.events) < kRecurringMismatches;
    return rank.events_before - before.events_before >= kLopsidedMismatches ||
           delay / 32 > rank.recurred_at - rank.began_at ||
           (ranks_.size() == 2 && (has_set_in_ || is_rare));
  }

  Step first_step_;
  bool was_steady_;
  bool has_set_in_ = false;
  std::uint64_t events_ = 0;
  std::vector<Rank> ranks_;  ///< In the order of their onsets.
};

}  // namespace sdcwatch::detail
