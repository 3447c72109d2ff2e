#pragma once

// Turns the outlier detector's alarms into findings.

#include <sdcwatch/judge/detail/attempt_check.hpp>

namespace sdcwatch::detail {

/// Groups alarms that may have one cause, and reports each group once, with its earliest alarm as
/// the origin. One fault trips many tensors, on all ranks that share the model with it, and in no
/// fixed order. So a group is held for `kHoldSteps` before it is reported.
class AlarmDebouncer final : public AttemptCheck {
 public:
  using AttemptCheck::AttemptCheck;

  void judge_round(const Round& round) override {
    for (const Alarm& alarm : round.alarms) add(alarm);
    publish(state_.step);
  }

 private:
  static constexpr Step kHoldSteps = 16;

  void add(const Alarm& alarm) {
    for (Cluster& cluster : clusters_) {
      if (!cluster.explains(alarm)) continue;
      cluster.last_raised = alarm.record.step();
      if (!cluster.published) cluster.consider(alarm);
      return;
    }
    Cluster& cluster = clusters_.emplace_back(
        Cluster{alarm, {}, alarm.record.step(), alarm.record.step(), alarm.last_usual});
    cluster.consider(alarm);
  }

  /// Reports the clusters that have been held long enough, and extends those already reported.
  void publish(Step step) {
    for (Cluster& cluster : clusters_) {
      if (step - kHoldSteps >= cluster.first_raised && !std::exchange(cluster.published, true))
        report(cluster);
      if (!cluster.episode) continue;
      std::uint64_t& last = findings_[*cluster.episode].finding.last_step;
      last = std::max(last, static_cast<std::uint64_t>(cluster.last_raised));
    }
    std::erase_if(clusters_,
                  [&](const Cluster& c) { return c.published && step - 4096 > c.last_raised; });
  }

  /// Alarms that may have one cause.
  struct Cluster {
    Alarm origin;
    /// The ranks that were outliers in the onset's step, each with its earliest `Label::order`.
    std::map<int, std::uint32_t> earliest;
    Step first_raised;
    Step last_raised;
    Step last_usual;
    bool published = false;
    std::optional<std::size_t> episode{};

    /// Peers in one group do not feed each other, so a peer with a later onset has its own fault.
    [[nodiscard]] bool explains(const Alarm& alarm) const noexcept {
      return alarm.onset - kHoldSteps <= last_raised &&
             (earliest.contains(static_cast<int>(alarm.record.rank)) ||
              alarm.onset == origin.onset || alarm.record.group != origin.record.group);
    }

    /// Makes the alarm the origin, if it is the earliest so far.
    void consider(const Alarm& alarm) {
      last_usual = std::min(last_usual, alarm.last_usual);
      if (alarm.onset > origin.onset) return;
      if (alarm.onset < origin.onset) earliest.clear();
      std::uint32_t& order =
          earliest.try_emplace(static_cast<int>(alarm.record.rank), alarm.order).first->second;
      order = std::min(order, alarm.order);
      if (std::tie(alarm.onset, alarm.order) < std::tie(origin.onset, origin.order)) origin = alarm;
    }
  };

  void report(Cluster& cluster) {
    const Alarm& origin = cluster.origin;
    if (findings_.explains_anomaly_at(origin.onset)) return;
    std::vector<int> ranks;
    for (const auto& [rank, order] : cluster.earliest) {
      // Across pipeline stages, the order of records within a step means nothing.
      if (names_.has_pipeline || order == origin.order) ranks.push_back(rank);
    }
    Finding finding =
        finding_at(origin.record, names_.site(origin.record), Check::kStatistics, Grade::kSuspicion,
                   ranks.size() == 1 ? Component::kGpu : Component::kUnplaced);
    finding.first_step = static_cast<std::uint64_t>(origin.onset);
    if (ranks.size() == 1) finding.rank = ranks[0];
    finding.detail = fmt::format(
        "on {} the {} stayed far from both the peers' values and its own past, and was "
        "{:.3g} times the expected value at step {}",
        describe(ranks), origin.feature, origin.ratio, origin.record.label.step);
    finding.sides = {std::move(ranks)};
    cluster.episode =
        findings_.report(hash_text("outlier"), std::move(finding), cluster.last_usual);
  }

  std::vector<Cluster> clusters_;
};

}  // namespace sdcwatch::detail
