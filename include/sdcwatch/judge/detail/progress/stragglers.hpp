#pragma once

// Names a rank that keeps the others waiting. It is the one that waits least itself: a rank that is
// late only because it had to wait for another is not. Each span is on one clock.

#include <sdcwatch/judge/detail/input/rank_cursor.hpp>
#include <sdcwatch/judge/detail/progress/slow_steps.hpp>
#include <sdcwatch/judge/detail/verdict/findings.hpp>

namespace sdcwatch::detail {

class Stragglers {
 public:
  explicit Stragglers(std::span<const RankCursor> feeds)
      : feeds_(feeds),
        threshold_(SlowStepCounter::threshold_among(feeds.size())),
        ranks_(feeds.size()) {}

  void judge(Step step) {
    std::map<std::uint32_t, std::vector<std::size_t>> roles;
    for (std::size_t index = 0; index < feeds_.size(); ++index) {
      if (const StepTiming* pace = feeds_[index].pace_of(step)) roles[pace->role].push_back(index);
    }
    for (const auto& [role, peers] : roles) {
      const bool has_peers = role != 0 && peers.size() > 1;
      tally_.add(peers.size(), has_peers, has_peers);
      if (has_peers) compare(step, peers);
    }
  }

  [[nodiscard]] const Tally& tally() const noexcept { return tally_; }

  /// Ranks that are late together share a finding.
  [[nodiscard]] std::vector<FindingSet::Episode> episodes() const {
    std::map<std::uint64_t, std::vector<std::size_t>> companies;
    for (const std::size_t index : named_) companies[ranks_[index].company].push_back(index);
    std::vector<FindingSet::Episode> all;
    for (const auto& [key, company] : companies) {
      if (all.size() < FindingSet::kMaxFindings)
        all.push_back({key, finding_on(company), kForever});
    }
    return all;
  }

 private:
  static constexpr std::uint64_t kCrowd = 1;

  struct Standing {
    SlowStepCounter streak;
    LostTime toll;
    double in_model_us = 0;  ///< Of the streak's delay.
    double model_us = 0;     ///< How long its peers spent there.
    std::uint64_t timely_steps = 0;
    std::uint64_t company = 0;
    Component component = Component::kUnplaced;
  };

  void compare(Step step, const std::vector<std::size_t>& peers) {
    const auto others_by = [&](std::uint64_t StepTiming::* field) {
      std::vector<double> values;
      values.reserve(peers.size());
      for (const std::size_t index : peers)
        values.push_back(static_cast<double>(feeds_[index].pace_of(step)->*field));
      return [field, others = LeaveOneOutMedian(std::move(values))](const StepTiming& pace) {
        const auto own = static_cast<double>(pace.*field);
        return std::pair(own, others.without(own));
      };
    };
    const auto time_of = others_by(&StepTiming::step_us);
    const auto wait_of = others_by(&StepTiming::waited_us);
    const auto model_of = others_by(&StepTiming::model_us);
    const auto starving_of = others_by(&StepTiming::starved_us);
    const auto elements_of = others_by(&StepTiming::elements);
    const auto tensors_of = others_by(&StepTiming::tensors);
    const auto ratio = [](std::pair<double, double> work) {
      return (work.first + 1) / (work.second + 1);
    };

    std::vector<std::size_t> begun;
    for (const std::size_t index : peers) {
      const StepTiming& pace = *feeds_[index].pace_of(step);
      const double time = time_of(pace).second;
      const auto [waited, others_waited] = wait_of(pace);
      const auto [starved, others_starved] = starving_of(pace);
      const auto [model, others_model] = model_of(pace);
      // Attention's cost grows with the square of a sequence's length.
      const double work = std::max({1.0, ratio(elements_of(pace)), ratio(tensors_of(pace))});
      const double excused = (work * work - 1) * std::max(0.0, time - others_waited) +
                             std::max(0.0, starved - others_starved);
      const double delay = others_waited - waited;
      const bool is_late = is_felt(delay - excused, time);

      Standing& rank = ranks_[index];
      if (rank.streak.score() == 0) rank.in_model_us = rank.model_us = 0;
      rank.in_model_us += model - others_model;
      rank.model_us += others_model;
      rank.timely_steps += rank.streak.score() == 0 && !is_late ? 1 : 0;
      const bool has_begun = rank.streak.add(step, is_late, delay, time, threshold_);
      if (has_begun && rank.toll.episodes == 0) {
        if (!place(index)) {
          rank.streak = {};
          rank.timely_steps = 0;
          continue;
        }
        begun.push_back(index);
      }
      rank.toll.add(rank.streak, has_begun, delay, time);
    }
    if (!begun.empty()) find_company(begun, peers);
  }

  /// False if it is excused.
  bool place(std::size_t index) {
    constexpr std::uint64_t kSettledSteps = 32;
    Standing& rank = ranks_[index];
    const bool is_model_seen =
        rank.model_us > 0.25 * (rank.streak.time_us() - rank.streak.delay_us());
    rank.component = rank.in_model_us > rank.streak.delay_us() / 2 ? Component::kGpu
                     : is_model_seen                               ? Component::kNode
                                                                   : Component::kUnplaced;
    // Scripts have rank 0 log and save, so there only a change counts.
    return rank.component == Component::kGpu || feeds_[index].identity().rank != 0 ||
           rank.timely_steps >= kSettledSteps;
  }

  void find_company(const std::vector<std::size_t>& begun, const std::vector<std::size_t>& peers) {
    std::map<std::string_view, std::size_t> late_by_node;
    std::size_t late = 0;
    for (const std::size_t index : peers) {
      if (2 * ranks_[index].streak.score() < threshold_) continue;
      ++late_by_node[feeds_[index].identity().node_id];
      ++late;
    }
    for (const std::size_t index : begun) {
      const Identity& who = feeds_[index].identity();
      Standing& rank = ranks_[index];
      rank.company = mix(who.rank, Check::kPace);
      if (late_by_node.size() > 1 && 4 * late > peers.size()) {
        rank.company = kCrowd;
      } else if (late_by_node[who.node_id] > 1) {
        rank.company = hash_text(who.node_id);
        rank.component = Component::kNode;
      }
      named_.push_back(index);
    }
  }

  [[nodiscard]] Finding finding_on(const std::vector<std::size_t>& company) const {
    const Standing& first = ranks_[company[0]];
    const Identity& who = feeds_[company[0]].identity();
    std::vector<int> late;
    late.reserve(company.size());
    for (const std::size_t index : company)
      late.push_back(static_cast<int>(feeds_[index].identity().rank));
    std::ranges::sort(late);
    const bool is_crowd = first.company == kCrowd;
    const char* where = is_crowd          ? "on several nodes, as with uneven work or unlike GPUs"
                        : late.size() > 1 ? "all on one node"
                        : first.component == Component::kGpu
                            ? "by computing the same work more slowly"
                        : first.component == Component::kNode
                            ? "with time spent outside the model, as in loading data"
                            : "and the records do not show where the time goes";
    Finding finding = first.toll.as_finding(
        who.world_size, fmt::format("{} keep{} the others waiting, {}", describe(late),
                                    late.size() == 1 ? "s" : "", where));
    finding.component = is_crowd ? Component::kUnplaced : first.component;
    if (!is_crowd) finding.rank = static_cast<int>(who.rank);
    finding.site = finding.component == Component::kGpu ? "the model" : "the step";
    finding.sides = {std::move(late)};
    return finding;
  }

  std::span<const RankCursor> feeds_;
  int threshold_;
  std::vector<Standing> ranks_;
  std::vector<std::size_t> named_;
  Tally tally_;
};

}  // namespace sdcwatch::detail
