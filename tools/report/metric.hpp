#pragma once

// Compares one figure between ranks in each step, and reduces the result to charts of a fixed size.

#include <map>
#include <sdcwatch/judge/detail/progress/slow_steps.hpp>

#include "grid.hpp"

namespace sdcwatch::report {

/// One rank's figure in one step.
struct Reading {
  int rank = 0;
  double value = 0;  ///< NaN if the rank had NaN or Inf.
  double step_us = 0;
};

/// Builds a figure's heat map over all ranks and steps, and a line for each charted rank.
class Metric {
 public:
  /// How far a reading is from the median of the others, in the units of the heat map.
  using Deviation = double (*)(const Reading& reading, double median);

  Metric(const Axis& steps, const Axis& ranks, const std::vector<int>& charted, Deviation deviation)
      : steps_(steps),
        points_(steps.first, steps.size, kMaxPoints),
        grid_(steps, ranks),
        deviation_(deviation),
        sums_(static_cast<std::size_t>(ranks.size)) {
    for (const int rank : charted) lines_[rank];
  }

  /// Takes the readings of ranks that do the same work. Steps must come in order.
  void add(detail::Step step, const std::vector<Reading>& peers) {
    if (steps_.bin_of(step) != column_) end_column();
    column_ = steps_.bin_of(step);
    std::vector<double> values;
    for (const Reading& reading : peers) {
      if (!std::isnan(reading.value)) values.push_back(reading.value);
    }
    const bool has_peers = values.size() > 1;
    const detail::LeaveOneOutMedian others(has_peers ? values : std::vector<double>(2));
    for (const Reading& reading : peers) {
      const bool is_nan = std::isnan(reading.value);
      const double deviation = is_nan      ? NAN
                               : has_peers ? deviation_(reading, others.without(reading.value))
                                           : 0;
      if (is_nan || has_peers) {
        sums_[static_cast<std::size_t>(reading.rank)].first += deviation;
        ++sums_[static_cast<std::size_t>(reading.rank)].second;
      }
      if (lines_.contains(reading.rank))
        add_point(step, reading, is_nan ? INFINITY : std::abs(deviation), values);
    }
  }

  /// Call it once. A line's point is the step, the rank's value, and the peers' low, median and
  /// high.
  cli::Json json() {
    end_column();
    cli::Json lines = cli::Json::object();
    for (const auto& [rank, points] : lines_) {
      for (const auto& [bin, point] : points) lines[std::to_string(rank)].push_back(point.second);
    }
    return {{"grid", grid_.json()}, {"lines", std::move(lines)}};
  }

 private:
  static constexpr std::int64_t kMaxPoints = 600;

  static cli::Json rounded(double value) {
    return std::isfinite(value) ? cli::Json::parse(fmt::format("{:.5g}", std::min(value, 1e308)))
                                : cli::Json();
  }

  /// Of the steps that share a point, keeps the one furthest from the peers, so no spike is lost.
  void add_point(detail::Step step, const Reading& reading, double distance,
                 std::vector<double> others) {
    auto& [largest, point] = lines_[reading.rank][points_.bin_of(step)];
    if (!point.is_null() && distance <= largest) return;
    if (const auto own = std::ranges::find(others, reading.value); own != others.end())
      others.erase(own);
    largest = distance;
    point = {step, rounded(reading.value)};
    for (const double share : {0.01, 0.5, 0.99}) {
      if (others.empty()) break;
      const auto at = others.begin() + std::lround(share * static_cast<double>(others.size() - 1));
      std::ranges::nth_element(others, at);
      point.push_back(rounded(*at));
    }
  }

  /// Writes each rank's mean over the column's steps. Their extreme would be mostly noise.
  void end_column() {
    for (std::size_t rank = 0; rank < sums_.size(); ++rank) {
      const auto [sum, count] = std::exchange(sums_[rank], {});
      if (count != 0) grid_.put(column_, static_cast<std::int64_t>(rank), sum / count);
    }
  }

  Axis steps_;
  Axis points_;
  Grid grid_;
  Deviation deviation_;
  std::int64_t column_ = 0;
  std::vector<std::pair<double, int>> sums_;
  std::map<int, std::map<std::int64_t, std::pair<double, cli::Json>>> lines_;
};

}  // namespace sdcwatch::report
