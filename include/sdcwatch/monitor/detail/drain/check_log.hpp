#pragma once

#include <atomic>
#include <bit>
#include <mutex>
#include <sdcwatch/evidence/entry.hpp>
#include <sdcwatch/evidence/proof_rule.hpp>
#include <sdcwatch/monitor/config.hpp>
#include <unordered_map>
#include <vector>

namespace sdcwatch::detail {

/// Holds the outcomes of a rank's checks, and its statistics, until the drain logs them. It merges
/// checks that came out alike, and picks out the mismatches that the rank may act on without a
/// judge. Thread-safe.
class CheckLog {
 public:
  using Item = std::variant<CheckEntry, VerifyStats, OverheadEntry, KernelEntry, CallDigest,
                            ActEntry, SmEntry, OnsetEntry>;

  /// Logs the first mismatches of a sort one by one. Of all else it logs the 1st, 2nd, 4th, 8th …
  /// check, with the count since the last.
  void add(CheckEntry check) {
    const std::lock_guard lock(mutex_);
    // Counting afresh also tells a judge what is exact once the oldest segments are gone.
    if (check.step / kStepsPerEpoch > epoch_ || counts_.size() >= kMaxKeys) counts_.clear();
    epoch_ = std::max(epoch_, check.step / kStepsPerEpoch);
    const bool is_layer = check.method == CheckMethod::kCheckpoint;
    const bool recovers = is_layer && !check.is_other_work && tally_layer(check);
    if (!is_layer) tally_operation(check);
    Count& count =
        counts_[mix(check.test_key(), check.outcome, check.may_be_rounding, check.is_other_work)];
    ++count.seen;
    const bool is_early = check.outcome != CheckOutcome::kAgreed && count.seen <= kMismatchesInFull;
    if (!is_early && !recovers && !std::has_single_bit(count.seen)) return;
    check.count = count.seen - std::exchange(count.logged, count.seen);
    push(std::move(check));
  }

  void add(const VerifyStats& stats) {
    const std::lock_guard lock(mutex_);
    verifying_ns_ += stats.nanoseconds;
    push(stats);
  }

  template <class Other>
    requires std::same_as<Other, OverheadEntry> || std::same_as<Other, KernelEntry> ||
             std::same_as<Other, CallDigest> || std::same_as<Other, ActEntry> ||
             std::same_as<Other, SmEntry> || std::same_as<Other, OnsetEntry>
  void add(Other entry) {
    const std::lock_guard lock(mutex_);
    push(std::move(entry));
  }

  [[nodiscard]] std::vector<Item> take() {
    const std::lock_guard lock(mutex_);
    return std::exchange(items_, {});
  }

  /// The mismatches that have become proofs since the last call. One that is no proof yet is kept,
  /// since its operation may still turn out steady.
  [[nodiscard]] std::vector<Proof> take_proofs() {
    const std::lock_guard lock(mutex_);
    std::vector<Proof> proofs;
    std::erase_if(candidates_, [&](const CheckEntry& mismatch) {
      const MismatchContext context{tallies_[mismatch.signature], tallies_[mismatch.op_key]};
      if (!is_proof_without_peers(mismatch, context)) return context.same_check.scatters();
      proofs.push_back({mismatch.step, mismatch.site, describe(mismatch)});
      return true;
    });
    return proofs;
  }

  /// The items for which there was no room.
  [[nodiscard]] std::uint64_t dropped() const noexcept { return dropped_; }
  /// The device time of all checks so far.
  [[nodiscard]] std::uint64_t verifying_ns() const noexcept { return verifying_ns_; }

 private:
  static constexpr std::uint64_t kStepsPerEpoch = 4096;
  static constexpr std::uint64_t kMismatchesInFull = 64;
  static constexpr std::size_t kMaxKeys = 1 << 16;
  static constexpr std::size_t kMaxItems = 1 << 14;
  static constexpr std::size_t kMaxCandidates = 64;

  struct Count {
    std::uint64_t seen = 0;
    std::uint64_t logged = 0;
  };
  struct Layer {
    CheckTally tally;
    bool has_recovered = false;
  };

  template <class Type>
  void push(Type item) {
    if (items_.size() == kMaxItems) return static_cast<void>(++dropped_);
    items_.emplace_back(std::move(item));
  }

  /// Tallies a comparison of activation checkpointing, which only the judge can make a proof of.
  /// True for the layer's first agreement after a mismatch, which the judge needs to see.
  bool tally_layer(CheckEntry& check) {
    Layer& layer = layers_[check.signature];
    const bool agrees = check.outcome == CheckOutcome::kAgreed;
    const bool has_mismatched = layer.tally.mismatched != 0;
    check.is_conclusive = !agrees && !has_mismatched && layer.tally.agreed >= 2 * kSteadyChecks;
    layer.tally.add(check);
    return agrees && has_mismatched && !std::exchange(layer.has_recovered, true);
  }

  void tally_operation(const CheckEntry& check) {
    if (tallies_.size() >= kMaxKeys) tallies_.clear();
    if (tells_of_determinism(check)) {
      tallies_[check.signature].add(check);
      tallies_[check.op_key].add(check);
    }
    if (check.may_be_rounding) return;
    if (check.outcome != CheckOutcome::kTransient && !check.is_conclusive) return;
    if (candidates_.size() == kMaxCandidates) candidates_.erase(candidates_.begin());
    candidates_.push_back(check);
  }

  std::atomic<std::uint64_t> dropped_ = 0;
  std::atomic<std::uint64_t> verifying_ns_ = 0;
  std::mutex mutex_;
  std::vector<Item> items_;
  std::uint64_t epoch_ = 0;
  std::unordered_map<std::uint64_t, Count> counts_;
  std::unordered_map<std::uint64_t, CheckTally> tallies_;  ///< By signature, and by op key.
  std::unordered_map<std::uint64_t, Layer> layers_;
  std::vector<CheckEntry> candidates_;  ///< Mismatches that may become proofs.
};

}  // namespace sdcwatch::detail
