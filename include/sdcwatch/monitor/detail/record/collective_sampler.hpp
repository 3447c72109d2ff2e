#pragma once

#include <algorithm>
#include <optional>
#include <sdcwatch/evidence/entry.hpp>
#include <sdcwatch/monitor/detail/budget/cost_model.hpp>
#include <sdcwatch/monitor/detail/record/collective_buffers.hpp>
#include <unordered_map>
#include <utility>
#include <vector>

namespace sdcwatch::detail {

/// Numbers the collectives of a rank, and picks those that fit the scan budget. Not thread-safe.
class CollectiveSampler {
 public:
  /// What some calls take to scan, by each of the two limits.
  struct Cost {
    double bytes = 0;
    double ns = 0;

    Cost& operator+=(const Cost& more) noexcept {
      bytes += more.bytes;
      ns += more.ns;
      return *this;
    }
  };

  /// Calls that every party sees in one order: a group's collectives, or one way of one link.
  struct Series {
    std::uint64_t sequence = 0;
    std::uint32_t in_step = 0;
    Cost demand{};
    Cost last_demand{};
  };

  struct GroupState {
    GroupEntry entry;
    Series collectives;
    std::unordered_map<std::uint64_t, Series> links;
    std::uint64_t unscanned = 0;
    bool unscanned_in_graph = false;
  };

  CollectiveSampler(std::optional<std::uint64_t> bytes_per_step, const CostModel& model)
      : model_(model), most_bytes_(static_cast<double>(bytes_per_step.value_or(kDefaultBytes))) {}

  std::vector<GroupState>& groups() noexcept { return groups_; }

  /// Fills in the call's numbers, and says whether to scan it. Members draw the same number, from
  /// the group and the sequence alone. So even if their shares of the budget differ, what the
  /// member with the smallest share scans, all do.
  bool admit(GroupState& group, const CollectiveBuffers& buffers, Label& label,
             std::optional<std::uint64_t> sequence) {
    const Operation op = buffers.call.operation;
    const bool link = is_point_to_point(op);
    Series& series =
        link ? group.links[2 * std::uint64_t{label.peer} + (op == Operation::kSend ? 1 : 0)]
             : group.collectives;
    label.sequence = sequence.value_or(series.sequence++);
    label.site = series.in_step++;
    const auto bytes = static_cast<double>(buffers.cost_bytes());
    // It has two scans, and the job's wait for about every other call is timed.
    const Cost cost{std::max(bytes, kLeastBytes), model_.time_of(ScanWork{2.5, 2, bytes})};
    series.demand += cost;
    demand_ += cost;
    const auto unit = most_ns_ ? &Cost::ns : &Cost::bytes;
    const double budget = most_ns_.value_or(most_bytes_);
    if (std::max(last_demand_.*unit, demand_.*unit) <= budget) return true;
    const double share =
        budget / active_series_ / std::max(series.demand.*unit, series.last_demand.*unit);
    return draw(label.sequence, group.entry.id) < share;
  }

  /// The time that scanning all of this step's calls would have taken.
  [[nodiscard]] double demand_ns() const noexcept { return demand_.ns; }

  /// Starts the next step, whose scans may take `most_ns`. If that is empty, the limit is in bytes.
  void end_step(std::optional<double> most_ns) noexcept {
    most_ns_ = most_ns;
    last_demand_ = std::exchange(demand_, {});
    active_series_ = 0;
    const auto roll = [&](Series& series) {
      active_series_ += series.in_step != 0 ? 1 : 0;
      series = {series.sequence, 0, {}, series.demand};
    };
    for (GroupState& group : groups_) {
      roll(group.collectives);
      for (auto& [key, series] : group.links) roll(series);
    }
    active_series_ = std::max(active_series_, 1.0);
  }

 private:
  static constexpr std::uint64_t kDefaultBytes = std::uint64_t{16} << 30;
  static constexpr double kLeastBytes = 16 << 20;  // Two launches take about as long.

  /// A pseudo-random number from 0 to 1 for a call. The golden ratio spreads a run of calls evenly,
  /// so that steps cost about the same. Each run starts at random, or a step of 55 calls would keep
  /// picking the same ones.
  static double draw(std::uint64_t sequence, std::uint64_t group) noexcept {
    constexpr std::uint64_t kRun = 32;
    const std::uint64_t point = mix(sequence / kRun, group) + sequence * 0x9e3779b97f4a7c15;
    return static_cast<double>(point >> 11) * 0x1p-53;
  }

  CostModel model_;
  double most_bytes_;
  std::optional<double> most_ns_;
  Cost demand_;
  Cost last_demand_;  ///< If it all fitted, nothing need be sampled.
  double active_series_ = 1;
  std::vector<GroupState> groups_;
};

}  // namespace sdcwatch::detail
