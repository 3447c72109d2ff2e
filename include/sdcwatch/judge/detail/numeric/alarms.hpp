#pragma once

// Turns statistical alarms into findings. One fault trips many sites, and the ranks that share the
// model with it, in no fixed order. So alarms are held for some steps, and the earliest is
// reported.

#include <sdcwatch/judge/detail/attempt_check.hpp>

namespace sdcwatch::detail {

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

  /// Reports the clusters that have been held long enough by `step`. Across pipeline stages, the
  /// order of records within a step means nothing.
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

  struct Cluster {
    Alarm origin;
    /// The ranks that were odd at the onset, and when in it.
    std::map<int, std::uint32_t> earliest;
    Step first_raised;
    Step last_raised;
    Step last_usual;
    bool published = false;
    std::optional<std::size_t> episode{};

    /// Peers do not feed each other, so one that turns odd later has a fault of its own.
    [[nodiscard]] bool explains(const Alarm& alarm) const noexcept {
      return alarm.onset - kHoldSteps <= last_raised &&
             (earliest.contains(static_cast<int>(alarm.record.rank)) ||
              alarm.onset == origin.onset || alarm.record.group != origin.record.group);
    }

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
      if (names_.has_pipeline || order == origin.order) ranks.push_back(rank);
    }
    Finding finding =
        finding_at(origin.record, names_.site(origin.record), Check::kStatistics, Grade::kSuspicion,
                   ranks.size() == 1 ? Component::kGpu : Component::kUnplaced);
    finding.first_step = static_cast<std::uint64_t>(origin.onset);
    if (ranks.size() == 1) finding.rank = ranks[0];
    finding.detail = fmt::format(
        "on {} the {} stayed far from the peers' and from its own past, and was "
        "{:.3g} times the usual at step {}",
        describe(ranks), origin.feature, origin.ratio, origin.record.label.step);
    finding.sides = {std::move(ranks)};
    cluster.episode =
        findings_.report(hash_text("outlier"), std::move(finding), cluster.last_usual);
  }

  std::vector<Cluster> clusters_;
};

}  // namespace sdcwatch::detail
