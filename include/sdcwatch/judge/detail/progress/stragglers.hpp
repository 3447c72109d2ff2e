#pragma once

// Names a rank that keeps the others waiting.

#include <sdcwatch/judge/detail/attempt_check.hpp>
#include <sdcwatch/judge/detail/progress/slow_steps.hpp>

namespace sdcwatch::detail {

/// Compares the time that each rank waits in collectives with that of its peers, which are the
/// ranks with the same `StepTiming::role`.
///
/// The straggler is the rank that waits least. A rank that is late only because it waited for
/// another is therefore not named. Only durations are compared, so the hosts' clocks need not
/// agree.
class StragglerCheck final : public AttemptCheck {
 public:
  using AttemptCheck::AttemptCheck;

  void end_step(Step step) override {
    std::map<std::uint32_t, std::vector<std::size_t>> roles;
    for (std::size_t index = 0; index < cursors_.size(); ++index) {
      if (const StepTiming* timing = cursors_[index].timing_of(step))
        roles[timing->role].push_back(index);
    }
    for (const auto& [role, peers] : roles) {
      const bool has_peers = role != 0 && peers.size() > 1;
      tally_.add(peers.size(), has_peers, has_peers);
      if (has_peers) compare(step, peers);
    }
  }

  void add_to(AttemptVerdict& verdict) const override { verdict.tallies[Check::kPace] = tally_; }

  /// Ranks that are late together share a finding.
  void add_episodes(std::vector<FindingSet::Episode>& all) const override {
    std::map<std::uint64_t, std::vector<std::size_t>> by_key;
    for (const std::size_t index : reported_) by_key[ranks_[index].finding_key].push_back(index);
    const std::size_t limit = all.size() + FindingSet::kMaxFindings;
    for (const auto& [key, indices] : by_key) {
      if (all.size() < limit) all.push_back({key, finding_on(indices), kForever});
    }
  }

 private:
  static constexpr std::uint64_t kManyNodesKey = 1;

  struct RankState {
    SlowStepCounter counter;
    LostTime lost_time;
    double in_model_us = 0;  ///< The part of the counter's delay that lies inside the model.
    double model_us = 0;     ///< How long its peers spent in the model in those steps.
    std::uint64_t timely_steps = 0;
    std::uint64_t finding_key = 0;  ///< Ranks with the same key share a finding.
    Component component = Component::kUnplaced;
  };

  void compare(Step step, const std::vector<std::size_t>& peers) {
    // For one field, gives a function from a rank's timing to its value and its peers' median.
    const auto medians_of = [&](std::uint64_t StepTiming::* field) {
      std::vector<double> values;
      values.reserve(peers.size());
      for (const std::size_t index : peers)
        values.push_back(static_cast<double>(cursors_[index].timing_of(step)->*field));
      return [field, others = LeaveOneOutMedian(std::move(values))](const StepTiming& timing) {
        const auto own = static_cast<double>(timing.*field);
        return std::pair(own, others.without(own));
      };
    };
    const auto time_of = medians_of(&StepTiming::step_us);
    const auto wait_of = medians_of(&StepTiming::waited_us);
    const auto model_of = medians_of(&StepTiming::model_us);
    const auto starving_of = medians_of(&StepTiming::starved_us);
    const auto elements_of = medians_of(&StepTiming::elements);
    const auto tensors_of = medians_of(&StepTiming::tensors);
    const auto ratio = [](std::pair<double, double> work) {
      return (work.first + 1) / (work.second + 1);
    };

    std::vector<std::size_t> begun;
    for (const std::size_t index : peers) {
      const StepTiming& timing = *cursors_[index].timing_of(step);
      const double time = time_of(timing).second;
      const auto [waited, others_waited] = wait_of(timing);
      const auto [starved, others_starved] = starving_of(timing);
      const auto [model, others_model] = model_of(timing);
      // More work may take longer, and attention's cost grows with the square of a sequence's
      // length.
      const double work = std::max({1.0, ratio(elements_of(timing)), ratio(tensors_of(timing))});
      const double allowance = (work * work - 1) * std::max(0.0, time - others_waited) +
                               std::max(0.0, starved - others_starved);
      const double delay = others_waited - waited;
      const bool is_late = is_significant(delay - allowance, time);

      RankState& rank = ranks_[index];
      if (rank.counter.score() == 0) rank.in_model_us = rank.model_us = 0;
      rank.in_model_us += model - others_model;
      rank.model_us += others_model;
      rank.timely_steps += rank.counter.score() == 0 && !is_late ? 1 : 0;
      const bool has_begun = rank.counter.add(step, is_late, delay, time, threshold_);
      if (has_begun && rank.lost_time.episodes == 0) {
        if (!attribute(index)) {
          rank.counter = {};
          rank.timely_steps = 0;
          continue;
        }
        begun.push_back(index);
      }
      rank.lost_time.add(rank.counter, has_begun, delay, time);
    }
    if (!begun.empty()) assign_finding_keys(begun, peers);
  }

  /// Sets the component that a new straggler is charged to. False if the rank is not to be
  /// reported.
  bool attribute(std::size_t index) {
    constexpr std::uint64_t kSettledSteps = 32;
    RankState& rank = ranks_[index];
    const bool is_model_seen =
        rank.model_us > 0.25 * (rank.counter.time_us() - rank.counter.delay_us());
    rank.component = rank.in_model_us > rank.counter.delay_us() / 2 ? Component::kGpu
                     : is_model_seen                                ? Component::kNode
                                                                    : Component::kUnplaced;
    // Scripts have rank 0 log and save, so its time outside the model counts only if it is new.
    return rank.component == Component::kGpu || cursors_[index].identity().rank != 0 ||
           rank.timely_steps >= kSettledSteps;
  }

  /// Gives the ranks whose first episode has `begun` a finding: their own, their node's, or one for
  /// all if ranks on many nodes are late.
  void assign_finding_keys(const std::vector<std::size_t>& begun,
                           const std::vector<std::size_t>& peers) {
    std::map<std::string_view, std::size_t> late_by_node;
    std::size_t late = 0;
    for (const std::size_t index : peers) {
      if (2 * ranks_[index].counter.score() < threshold_) continue;
      ++late_by_node[cursors_[index].identity().node_id];
      ++late;
    }
    for (const std::size_t index : begun) {
      const Identity& who = cursors_[index].identity();
      RankState& rank = ranks_[index];
      rank.finding_key = mix(who.rank, Check::kPace);
      if (late_by_node.size() > 1 && 4 * late > peers.size()) {
        rank.finding_key = kManyNodesKey;
      } else if (late_by_node[who.node_id] > 1) {
        rank.finding_key = hash_text(who.node_id);
        rank.component = Component::kNode;
      }
      reported_.push_back(index);
    }
  }

  [[nodiscard]] Finding finding_on(const std::vector<std::size_t>& indices) const {
    const RankState& first = ranks_[indices[0]];
    const Identity& who = cursors_[indices[0]].identity();
    std::vector<int> late;
    late.reserve(indices.size());
    for (const std::size_t index : indices)
      late.push_back(static_cast<int>(cursors_[index].identity().rank));
    std::ranges::sort(late);
    const bool is_many_nodes = first.finding_key == kManyNodesKey;
    const char* where =
        is_many_nodes     ? "on several nodes, as with uneven work or different GPU models"
        : late.size() > 1 ? "all on one node"
        : first.component == Component::kGpu ? "by computing the same work more slowly"
        : first.component == Component::kNode
            ? "with time spent outside the model, as in loading data"
            : "and the records do not show where the time goes";
    Finding finding = first.lost_time.as_finding(
        who.world_size, fmt::format("{} keep{} the others waiting, {}", describe(late),
                                    late.size() == 1 ? "s" : "", where));
    finding.component = is_many_nodes ? Component::kUnplaced : first.component;
    if (!is_many_nodes) finding.rank = static_cast<int>(who.rank);
    finding.site = finding.component == Component::kGpu ? "the model" : "the step";
    finding.sides = {std::move(late)};
    return finding;
  }

  int threshold_ = SlowStepCounter::threshold_among(cursors_.size());
  std::vector<RankState> ranks_ = std::vector<RankState>(cursors_.size());
  std::vector<std::size_t> reported_;
  Tally tally_;
};

}  // namespace sdcwatch::detail
