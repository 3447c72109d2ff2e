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
class CheckLog {
 public:
  using Item = std::variant<CheckEntry, VerifyStats, OverheadEntry>;

  void add(CheckEntry trial) {
    const std::lock_guard lock(mutex_);
    // Starting afresh also tells a judge what is exact once the oldest segments are gone.
    if (trial.step / kStepsPerEpoch > epoch_ || counts_.size() >= kMaxKeys) counts_.clear();
    epoch_ = std::max(epoch_, trial.step / kStepsPerEpoch);
    const bool recovers = trial.method == CheckMethod::kCheckpoint && learn_of_twin(trial);
    if (trial.method != CheckMethod::kCheckpoint) learn(trial);
    Count& count = counts_[mix(trial.test_key(), trial.outcome)];
    ++count.seen;
    const bool each = trial.outcome != CheckOutcome::kAgreed && count.seen <= kMismatchesInFull;
    if (!each && !recovers && !std::has_single_bit(count.seen)) return;
    trial.count = count.seen - std::exchange(count.logged, count.seen);
    push(std::move(trial));
  }

  void add(const VerifyStats& effort) {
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
    std::erase_if(claims_, [&](const CheckEntry& claim) {
      if (is_proven(claim)) proofs.push_back({claim.step, claim.site, describe(claim)});
      return is_proven(claim) || past_[claim.signature].scatters();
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
  bool learn_of_twin(CheckEntry& trial) {
    Past& past = past_[trial.signature];
    if (trial.outcome == CheckOutcome::kAgreed) {
      ++past.agreed;
      return past.unsteady != 0 && !std::exchange(past.has_recovered, true);
    }
    trial.is_conclusive = past.agreed >= 32 && past.unsteady == 0;
    ++past.unsteady;
    return false;
  }

  void learn(const CheckEntry& trial) {
    if (past_.size() >= kMaxKeys) past_.clear();
    for (const std::uint64_t key : {trial.signature, trial.op_key}) {
      Past& past = past_[key];
      past.agreed += trial.outcome == CheckOutcome::kAgreed && trial.compares_two_runs() ? 1 : 0;
      past.unsteady += trial.is_unsteady() ? 1 : 0;
      past.scattered += trial.outcome == CheckOutcome::kScattered ? 1 : 0;
    }
    const bool claims = trial.outcome == CheckOutcome::kTransient ||
                        (trial.outcome == CheckOutcome::kRepeatable && trial.is_conclusive);
    if (!claims) return;
    if (claims_.size() == kMaxClaims) claims_.erase(claims_.begin());  // Some are never settled.
    claims_.push_back(trial);
  }

  /// Alone, a rank can tell a fault from an inexact operation only by what usually happens.
  bool is_proven(const CheckEntry& claim) {
    const auto is_steady = [&](std::uint64_t key) {
      const Past& past = past_[key];
      return past.agreed >= 16 && !past.scatters() && 2 * past.unsteady <= past.agreed;
    };
    if (claim.outcome == CheckOutcome::kRepeatable) return is_steady(claim.op_key);
    return is_steady(claim.signature) ||
           (is_steady(claim.op_key) && past_[claim.signature].agreed != 0);
  }

  mutable std::mutex mutex_;
  std::vector<Item> items_;
  std::uint64_t dropped_ = 0;
  std::uint64_t epoch_ = 0;
  std::unordered_map<std::uint64_t, Count> counts_;
  std::unordered_map<std::uint64_t, Past> past_;
  std::vector<CheckEntry> claims_;
};

}  // namespace sdcwatch::detail
