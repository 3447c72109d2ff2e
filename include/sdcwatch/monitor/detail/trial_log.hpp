#pragma once

// Takes a rank's trials on their way to the log. It counts those that are alike together, and picks
// out the mismatches that this rank's own evidence proves, on which it may act without a judge.

#include <bit>
#include <mutex>
#include <sdcwatch/evidence/entry.hpp>
#include <sdcwatch/monitor/config.hpp>
#include <unordered_map>
#include <vector>

namespace sdcwatch::detail {

/// Thread-safe.
class TrialLog {
 public:
  using Item = std::variant<TrialEntry, EffortEntry, OverheadEntry>;

  void add(TrialEntry trial) {
    const std::lock_guard lock(mutex_);
    // Starting afresh also tells a judge what is exact once the oldest segments are gone.
    if (trial.step / kStepsPerEpoch > epoch_ || counts_.size() >= kMaxKeys) counts_.clear();
    epoch_ = std::max(epoch_, trial.step / kStepsPerEpoch);
    const bool recovers = trial.method == Method::kCheckpoint && learn_of_twin(trial);
    if (trial.method != Method::kCheckpoint) learn(trial);
    Count& count = counts_[mix(trial.setup(), trial.ruling)];
    ++count.seen;
    const bool each = trial.ruling != Ruling::kAgreed && count.seen <= kMismatchesInFull;
    if (!each && !recovers && !std::has_single_bit(count.seen)) return;
    trial.trials = count.seen - std::exchange(count.logged, count.seen);
    push(std::move(trial));
  }

  void add(const EffortEntry& effort) {
    const std::lock_guard lock(mutex_);
    push(effort);
  }

  void add(const OverheadEntry& overhead) {
    const std::lock_guard lock(mutex_);
    push(overhead);
  }

  [[nodiscard]] std::vector<Item> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(items_, {});
  }

  [[nodiscard]] std::uint64_t dropped() const {
    const std::lock_guard lock(mutex_);
    return dropped_;
  }

  /// The mismatches that have become proofs since the last call.
  [[nodiscard]] std::vector<Proof> take_proofs() {
    const std::lock_guard lock(mutex_);
    std::vector<Proof> proofs;
    std::erase_if(claims_, [&](const TrialEntry& claim) {
      if (is_proven(claim)) proofs.push_back({claim.step, claim.site, describe(claim)});
      return is_proven(claim) || past_[claim.kind].scatters();
    });
    return proofs;
  }

 private:
  static constexpr std::uint64_t kStepsPerEpoch = 4096;
  static constexpr std::uint64_t kMismatchesInFull = 64;
  static constexpr std::size_t kMaxKeys = 1 << 16;
  static constexpr std::size_t kMaxItems = 1 << 14;
  static constexpr std::size_t kMaxClaims = 64;

  struct Count {
    std::uint64_t seen = 0;
    std::uint64_t logged = 0;
  };
  struct Past {
    std::uint64_t agreed = 0;
    std::uint64_t unsteady = 0;
    std::uint64_t scattered = 0;
    bool has_recovered = false;

    [[nodiscard]] bool scatters() const noexcept { return 16 * scattered > agreed; }
  };

  template <class Entry>
  void push(Entry entry) {
    if (items_.size() == kMaxItems) return static_cast<void>(++dropped_);
    items_.emplace_back(std::move(entry));
  }

  /// No further run can confirm these, so they need a long clean past, and are left to the judge.
  /// True for the first agreement after the first mismatch.
  bool learn_of_twin(TrialEntry& trial) {
    Past& past = past_[trial.kind];
    if (trial.ruling == Ruling::kAgreed) {
      ++past.agreed;
      return past.unsteady != 0 && !std::exchange(past.has_recovered, true);
    }
    trial.rigorous = past.agreed >= 32 && past.unsteady == 0;
    ++past.unsteady;
    return false;
  }

  void learn(const TrialEntry& trial) {
    if (past_.size() >= kMaxKeys) past_.clear();
    for (const std::uint64_t key : {trial.kind, trial.family}) {
      Past& past = past_[key];
      past.agreed += trial.ruling == Ruling::kAgreed && trial.compares_two_runs() ? 1 : 0;
      past.unsteady += trial.is_unsteady() ? 1 : 0;
      past.scattered += trial.ruling == Ruling::kScattered ? 1 : 0;
    }
    const bool claims = trial.ruling == Ruling::kTransient ||
                        (trial.ruling == Ruling::kRepeatable && trial.rigorous);
    if (!claims) return;
    if (claims_.size() == kMaxClaims) claims_.erase(claims_.begin());  // Some are never settled.
    claims_.push_back(trial);
  }

  /// Alone, a rank can tell a fault from an inexact operation only by what usually happens.
  bool is_proven(const TrialEntry& claim) {
    const auto is_steady = [&](std::uint64_t key) {
      const Past& past = past_[key];
      return past.agreed >= 16 && !past.scatters() && 2 * past.unsteady <= past.agreed;
    };
    if (claim.ruling == Ruling::kRepeatable) return is_steady(claim.family);
    return is_steady(claim.kind) || (is_steady(claim.family) && past_[claim.kind].agreed != 0);
  }

  mutable std::mutex mutex_;
  std::vector<Item> items_;
  std::uint64_t dropped_ = 0;
  std::uint64_t epoch_ = 0;
  std::unordered_map<std::uint64_t, Count> counts_;
  std::unordered_map<std::uint64_t, Past> past_;
  std::vector<TrialEntry> claims_;
};

}  // namespace sdcwatch::detail
