#pragma once

// The record as the judge holds it, and helpers to compare the records of several ranks.

#include <algorithm>
#include <map>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/evidence/entry.hpp>
#include <sdcwatch/scan/summary.hpp>
#include <span>
#include <vector>

namespace sdcwatch::detail {

/// A step's number. It is signed, so that `kNever` comes before all steps, and `kForever` after
/// them.
using Step = std::int64_t;
inline constexpr Step kNever = -1;
inline constexpr Step kForever = std::numeric_limits<Step>::max();

/// The last step that a kUnscanned record is about. A CUDA graph skips the same scans in every
/// launch.
inline Step unscanned_until(const Label& label) noexcept {
  return label.has(kInGraph) ? kForever : static_cast<Step>(label.step);
}

/// A record, with the rank's own indices replaced by ids that all ranks share.
struct GlobalRecord {
  Label label;
  Totals totals;
  double factor;  ///< As in `Record`. Read it through the accessors.
  std::uint64_t group;
  std::uint64_t name;  ///< 0 if it has none.
  std::uint32_t rank;
  std::uint32_t member;  ///< The rank's index in the group.
  float mean_log2;  ///< The histogram's mean of log2 |x|, plus a constant. 0 without a histogram.
  Parts parts;
  std::uint8_t waited;  ///< Rounds spent waiting for its counterparts.

  [[nodiscard]] Step step() const noexcept { return static_cast<Step>(label.step); }
  [[nodiscard]] double multiplier() const noexcept { return factor; }
  [[nodiscard]] double distance() const noexcept { return factor; }
  [[nodiscard]] bool is_padded() const noexcept { return label.has(kPadded); }
  [[nodiscard]] bool is_aggregate() const noexcept { return label.has(kAggregate); }
  [[nodiscard]] bool has_trait(std::uint32_t trait) const noexcept {
    return (label.work & trait) != 0;
  }
  [[nodiscard]] bool is_finite() const noexcept { return totals.finite_count() == totals.count; }

  /// Whether it has statistics of a tensor that the rank's own device computed: a gradient, an
  /// activation, or the input of a reduction. The input of a copy may have garbage as padding.
  [[nodiscard]] bool is_computed_locally() const noexcept {
    return has(parts, Parts::kMoments) && !is_padded() &&
           (is_statistic(label.kind) || (label.kind == Kind::kInput && reduces(label.operation) &&
                                         totals.count >= kLeastJudgedInput));
  }

  /// The id of the record's series: the same tensor or collective, on all ranks and in all steps.
  [[nodiscard]] std::uint64_t series() const noexcept {
    const std::uint64_t what = mix(group, name, label.kind, label.operation);
    // An aggregate of collectives has different members in every step, so its size identifies it.
    if (is_aggregate() && is_transfer(label.kind)) return mix(what, totals.count);
    if (name != 0 || is_aggregate()) return mix(what, label.sequence);
    return mix(what, label.site, totals.count, label.dtype);
  }
};

/// Records of several ranks that are compared with each other, sorted by rank.
using PeerRecords = std::span<const GlobalRecord* const>;

/// Ranks, split into *sides*. The ranks of a side agree with each other.
using Partition = std::vector<std::vector<int>>;

/// Splits the records' ranks into sides with equal `key(record)`, the largest side first.
template <class Key>
Partition partition_by(PeerRecords records, Key&& key) {
  std::map<std::uint64_t, std::size_t> index;
  Partition sides;
  for (const GlobalRecord* record : records) {
    const auto [found, is_new] = index.try_emplace(key(*record), sides.size());
    if (is_new) sides.emplace_back();
    sides[found->second].push_back(static_cast<int>(record->rank));
  }
  std::ranges::stable_sort(sides, std::greater{}, std::ranges::size);
  return sides;
}

inline Partition partition_by_digest(PeerRecords records) {
  return partition_by(records, [](const GlobalRecord& record) { return record.totals.digest; });
}

inline bool digests_agree(PeerRecords records) noexcept {
  return std::ranges::all_of(records, [&](const GlobalRecord* record) {
    return record->totals.digest == records[0]->totals.digest;
  });
}

/// `rank` must have a record among them.
inline const GlobalRecord& record_of(PeerRecords records, int rank) noexcept {
  return **std::ranges::find(records, static_cast<std::uint32_t>(rank), &GlobalRecord::rank);
}

/// Whether one rank differs from all the others, who are two or more, and at least half of the
/// group.
inline bool is_one_against_rest(const Partition& sides, std::size_t group_size) noexcept {
  return sides.size() == 2 && sides[1].size() == 1 && sides[0].size() >= 2 &&
         2 * sides[0].size() >= group_size;
}

/// Sorted ranks as text, such as "ranks 0-5, 8".
inline std::string describe(const std::vector<int>& ranks) {
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (std::size_t i = 0, runs = 0; i < ranks.size(); ++i, ++runs) {
    if (runs == 8) return text + fmt::format(" and {} more", ranks.size() - i);
    text += fmt::format("{}{}", i == 0 ? "" : ", ", ranks[i]);
    const std::size_t first = i;
    while (i + 1 < ranks.size() && ranks[i + 1] == ranks[i] + 1) ++i;
    if (i > first) text += fmt::format("-{}", ranks[i]);
  }
  return text;
}

/// Sides as text, such as "ranks 0-2 against rank 3".
inline std::string describe(const Partition& sides) {
  if (sides.size() > 4) return fmt::format("{} different values", sides.size());
  std::string text;
  for (const auto& side : sides) text += (text.empty() ? "" : " against ") + describe(side);
  return text;
}

/// Counts for a check's `Coverage`: the records meant for it, those that had something to be
/// compared with, and those in which it could have seen a fault.
struct Tally {
  std::uint64_t seen = 0;
  std::uint64_t reachable = 0;
  std::uint64_t checked = 0;
  std::uint64_t peerless = 0;  ///< Of those seen, the ones that no other rank should have.

  void add(std::uint64_t records, bool was_reachable, bool was_checked) noexcept {
    seen += records;
    reachable += was_reachable ? records : 0;
    checked += was_checked ? records : 0;
  }
  void merge(const Tally& other) noexcept {
    seen += other.seen;
    reachable += other.reachable;
    checked += other.checked;
    peerless += other.peerless;
  }
};

}  // namespace sdcwatch::detail
