#pragma once

// Numbers the collectives of a rank, and picks those that fit the scan budget.

#include <algorithm>
#include <optional>
#include <sdcwatch/evidence/entry.hpp>
#include <sdcwatch/monitor/detail/boundary.hpp>
#include <unordered_map>
#include <vector>

namespace sdcwatch::detail {

/// Not thread-safe.
class Sampler {
 public:
  /// Calls that every party sees in one order: a group's collectives, or one way of one link.
  struct Series {
    std::uint64_t sequence = 0;
    std::uint32_t in_step = 0;
    double demand = 0;
    double last_demand = 0;
  };

  struct GroupState {
    GroupEntry entry;
    Series collectives;
    std::unordered_map<std::uint64_t, Series> links;
    std::uint64_t unscanned = 0;
    bool unscanned_in_graph = false;
  };

  explicit Sampler(std::uint64_t bytes_per_step) : budget_(static_cast<double>(bytes_per_step)) {}

  std::vector<GroupState>& groups() noexcept { return groups_; }

  /// Fills in the call's numbers, and says whether to scan it. Members draw the same number, from
  /// the group and the sequence alone. So even if their shares of the budget differ, what the
  /// poorest one scans, all do.
  bool admit(GroupState& group, const Boundary& boundary, Label& label,
             std::optional<std::uint64_t> sequence) {
    const Operation op = boundary.call.operation;
    const bool link = op == Operation::kSend || op == Operation::kReceive;
    Series& series =
        link ? group.links[2 * std::uint64_t{label.peer} + (op == Operation::kSend ? 1 : 0)]
             : group.collectives;
    label.sequence = sequence.value_or(series.sequence++);
    label.site = series.in_step++;
    // Two launches take about as long as reading this much.
    constexpr std::uint64_t kLeastCost = 16 << 20;
    const auto cost = static_cast<double>(std::max(boundary.cost_bytes(), kLeastCost));
    series.demand += cost;
    const double share = budget_ / active_series_ / std::max(series.demand, series.last_demand);
    const double draw = static_cast<double>(mix(label.sequence, group.entry.id) >> 11) * 0x1p-53;
    return (total_demand_ <= budget_ && (running_demand_ += cost) <= budget_) || draw < share;
  }

  void end_step() noexcept {
    total_demand_ = running_demand_ = 0;
    active_series_ = 0;
    const auto roll = [&](Series& series) {
      total_demand_ += series.demand;
      active_series_ += series.demand > 0 ? 1 : 0;
      series = {series.sequence, 0, 0, series.demand};
    };
    for (GroupState& group : groups_) {
      roll(group.collectives);
      for (auto& [key, series] : group.links) roll(series);
    }
    active_series_ = std::max(active_series_, 1.0);
  }

 private:
  double budget_;
  double total_demand_ = 0;  ///< Of the last step. If it all fitted, nothing need be sampled.
  double running_demand_ = 0;
  double active_series_ = 1;
  std::vector<GroupState> groups_;
};

}  // namespace sdcwatch::detail
