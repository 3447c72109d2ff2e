#pragma once

// Finds a group whose data moves slowly.

#include <sdcwatch/judge/detail/attempt_check.hpp>
#include <sdcwatch/judge/detail/progress/slow_steps.hpp>

namespace sdcwatch::detail {

/// Compares each group's transfer time with its own first steps, and with groups of the same shape.
///
/// The member that arrives last waits for nobody, so the least time that any member spends in a
/// collective is the transfer time. A straggler does not change that.
class SlowLinkCheck final : public AttemptCheck {
 public:
  using AttemptCheck::AttemptCheck;

  void end_step(Step step) override {
    std::map<std::pair<std::uint64_t, std::uint64_t>, TimedCollective> collectives;
    for (const RankCursor& cursor : cursors_) {
      const StepTiming* timing = cursor.timing_of(step);
      if (timing == nullptr) continue;
      for (const StepTiming::CollectiveTiming& collective : timing->collectives) {
        if (const RankCursor::Membership* group = cursor.membership(collective.group))
          collectives[{group->id, collective.sequence}].add(cursor.identity(), *timing, collective);
      }
    }
    std::erase_if(collectives, [&](const auto& entry) {
      const TimedCollective& collective = entry.second;
      return collective.members != names_.group(entry.first.first).size ||
             (collective.nodes.size() == 1 && !collective.has_gpu);
    });
    std::map<std::uint64_t, std::vector<double>> times;
    for (const auto& [key, collective] : collectives)
      times[collective.shape_key()].push_back(collective.time_us);
    std::map<std::uint64_t, LeaveOneOutMedian> medians;
    for (auto& [shape_key, alike] : times) {
      if (alike.size() > 2) medians.emplace(shape_key, LeaveOneOutMedian(std::move(alike)));
    }
    for (const auto& [key, collective] : collectives) {
      const auto alike = medians.find(collective.shape_key());
      compare(step, groups_[key.first], collective,
              alike != medians.end() ? alike->second.without(collective.time_us) : kNoBaseline);
    }
  }

  void add_episodes(std::vector<FindingSet::Episode>& all) const override {
    const std::size_t limit = all.size() + FindingSet::kMaxFindings;
    for (const auto& [id, state] : groups_) {
      if (state.lost_time.episodes == 0 || all.size() == limit) continue;
      const GlobalNames::GroupInfo& group = names_.group(id);
      const std::vector<int> ranks(group.ranks.begin(), group.ranks.end());
      Finding finding = state.lost_time.as_finding(
          state_.world_size,
          fmt::format("data moves among {} at 1/{:.1f} of {}, even after all have arrived",
                      describe(ranks), state.slowdown,
                      state.is_by_past ? "its earlier speed" : "the speed of similar groups"));
      finding.component = Component::kPath;
      finding.site = fmt::format("{} on {}", name_of(state.operation), group.name);
      finding.sides = {ranks};
      all.push_back({mix(id, Check::kPace), std::move(finding), kForever});
    }
  }

 private:
  static constexpr double kNoBaseline = std::numeric_limits<double>::infinity();

  /// One collective, with the timings of all its members.
  struct TimedCollective {
    Operation operation = Operation::kAllReduce;
    std::uint64_t bytes = 0;
    std::uint32_t members = 0;
    std::set<std::string_view> nodes;
    bool has_gpu = false;
    double time_us = kNoBaseline;
    double step_us = 0;
    double starved_us = 0;

    void add(const Identity& who, const StepTiming& timing,
             const StepTiming::CollectiveTiming& collective) {
      operation = collective.operation;
      bytes = collective.bytes;
      ++members;
      nodes.insert(who.node_id);
      has_gpu = has_gpu || !who.pci_address.empty();
      time_us = std::min(time_us, static_cast<double>(collective.microseconds));
      step_us = std::max(step_us, static_cast<double>(timing.step_us));
      starved_us = std::max(starved_us, static_cast<double>(timing.starved_us));
    }

    /// The same for collectives that should take the same time.
    [[nodiscard]] std::uint64_t shape_key() const noexcept {
      return mix(bytes, operation, members, nodes.size());
    }
  };

  struct GroupState {
    std::map<std::uint64_t, std::vector<double>> first_times;
    SlowStepCounter counter;
    LostTime lost_time;
    Operation operation = Operation::kAllReduce;
    double slowdown = 1;
    bool is_by_past = false;  ///< The baseline was its own past, and not other groups.

    /// The median of the group's first times for this shape. Until it has enough, it collects them.
    double baseline_for(const TimedCollective& collective) {
      constexpr std::size_t kSamples = 15;
      constexpr std::size_t kMaxKinds = 16;
      if (first_times.size() == kMaxKinds && !first_times.contains(collective.shape_key()))
        return kNoBaseline;
      std::vector<double>& times = first_times[collective.shape_key()];
      if (times.size() == kSamples) return times[kSamples / 2];
      times.insert(std::ranges::upper_bound(times, collective.time_us), collective.time_us);
      return kNoBaseline;
    }
  };

  /// Counts the step as late or timely for the group. Other groups may cross other switches, so the
  /// limit is 2 times their median, but only 1.5 times the group's own past.
  void compare(Step step, GroupState& state, const TimedCollective& collective,
               double of_peers) const {
    const double of_past = state.baseline_for(collective);
    const bool is_by_past = 1.5 * of_past < 2 * of_peers;
    const double usual = is_by_past ? of_past : of_peers;
    if (usual == kNoBaseline) return;
    const double delay = collective.time_us - usual;
    // Without a GPU, several threads move the data, and only one's wait for a core is measured.
    const bool is_late = collective.time_us > (is_by_past ? 1.5 : 2) * usual &&
                         is_significant(delay - 4 * collective.starved_us, collective.step_us);
    const bool has_begun = state.counter.add(step, is_late, delay, collective.step_us,
                                             SlowStepCounter::threshold_among(cursors_.size()));
    state.lost_time.add(state.counter, has_begun, delay, collective.step_us);
    if (!has_begun) return;
    state.operation = collective.operation;
    state.slowdown = collective.time_us / std::max(1.0, usual);
    state.is_by_past = is_by_past;
  }

  std::map<std::uint64_t, GroupState> groups_;
};

}  // namespace sdcwatch::detail
