#pragma once

// Finds a group whose data moves slowly. The member that arrives last waits for nobody, so the
// least time that any spends in a collective is the transfer's. A straggler leaves that as it is.

#include <sdcwatch/judge/detail/input/rank_cursor.hpp>
#include <sdcwatch/judge/detail/progress/slow_steps.hpp>
#include <sdcwatch/judge/detail/verdict/findings.hpp>

namespace sdcwatch::detail {

class SlowLinks {
 public:
  SlowLinks(std::span<const RankCursor> feeds, const GlobalNames& directory)
      : feeds_(feeds), directory_(directory) {}

  void judge(Step step) {
    std::map<std::pair<std::uint64_t, std::uint64_t>, Transfer> transfers;
    for (const RankCursor& feed : feeds_) {
      const StepTiming* pace = feed.pace_of(step);
      for (std::size_t i = 0; pace != nullptr && i < pace->collectives.size(); ++i) {
        const StepTiming::CollectiveTiming& passage = pace->collectives[i];
        if (const RankCursor::Membership* group = feed.membership(passage.group))
          transfers[{group->id, passage.sequence}].add(feed.identity(), *pace, passage);
      }
    }
    std::erase_if(transfers, [&](const auto& entry) {
      const Transfer& transfer = entry.second;
      return transfer.members != directory_.group(entry.first.first).size ||
             (transfer.nodes.size() == 1 && !transfer.has_gpu);
    });
    std::map<std::uint64_t, std::vector<double>> times;
    for (const auto& [key, transfer] : transfers)
      times[transfer.likeness()].push_back(transfer.time_us);
    std::map<std::uint64_t, LeaveOneOutMedian> siblings;
    for (auto& [likeness, alike] : times) {
      if (alike.size() > 2) siblings.emplace(likeness, LeaveOneOutMedian(std::move(alike)));
    }
    for (const auto& [key, transfer] : transfers) {
      const auto alike = siblings.find(transfer.likeness());
      weigh(step, groups_[key.first], transfer,
            alike != siblings.end() ? alike->second.without(transfer.time_us) : kNoBaseline);
    }
  }

  [[nodiscard]] std::vector<FindingSet::Episode> episodes() const {
    std::vector<FindingSet::Episode> all;
    for (const auto& [id, link] : groups_) {
      if (link.toll.episodes == 0 || all.size() == FindingSet::kMaxFindings) continue;
      const GlobalNames::GroupInfo& group = directory_.group(id);
      const std::vector<int> ranks(group.ranks.begin(), group.ranks.end());
      Finding finding = link.toll.as_finding(
          feeds_[0].identity().world_size,
          fmt::format("data moves among {} at 1/{:.1f} of {} speed, even once all have arrived",
                      describe(ranks), link.slowdown,
                      link.is_by_past ? "its earlier" : "like groups'"));
      finding.component = Component::kPath;
      finding.site = fmt::format("{} on {}", name_of(link.operation), group.name);
      finding.sides = {ranks};
      all.push_back({mix(id, Check::kPace), std::move(finding), kForever});
    }
    return all;
  }

 private:
  static constexpr double kNoBaseline = std::numeric_limits<double>::infinity();

  struct Transfer {
    Operation operation = Operation::kAllReduce;
    std::uint64_t bytes = 0;
    std::uint32_t members = 0;
    std::set<std::string_view> nodes;
    bool has_gpu = false;
    double time_us = kNoBaseline;
    double step_us = 0;
    double starved_us = 0;

    void add(const Identity& who, const StepTiming& pace,
             const StepTiming::CollectiveTiming& passage) {
      operation = passage.operation;
      bytes = passage.bytes;
      ++members;
      nodes.insert(who.node_id);
      has_gpu = has_gpu || !who.pci_address.empty();
      time_us = std::min(time_us, static_cast<double>(passage.microseconds));
      step_us = std::max(step_us, static_cast<double>(pace.step_us));
      starved_us = std::max(starved_us, static_cast<double>(pace.starved_us));
    }

    [[nodiscard]] std::uint64_t likeness() const noexcept {
      return mix(bytes, operation, members, nodes.size());
    }
  };

  struct Link {
    std::map<std::uint64_t, std::vector<double>> first_times;
    SlowStepCounter streak;
    LostTime toll;
    Operation operation = Operation::kAllReduce;
    double slowdown = 1;
    bool is_by_past = false;

    /// The median of its first transfers of this kind.
    double baseline_for(const Transfer& transfer) {
      constexpr std::size_t kSamples = 15;
      constexpr std::size_t kMaxKinds = 16;
      if (first_times.size() == kMaxKinds && !first_times.contains(transfer.likeness()))
        return kNoBaseline;
      std::vector<double>& times = first_times[transfer.likeness()];
      if (times.size() == kSamples) return times[kSamples / 2];
      times.insert(std::ranges::upper_bound(times, transfer.time_us), transfer.time_us);
      return kNoBaseline;
    }
  };

  /// Like groups may cross other switches, so they allow for more.
  void weigh(Step step, Link& link, const Transfer& transfer, double of_siblings) const {
    const double of_past = link.baseline_for(transfer);
    const bool is_by_past = 1.5 * of_past < 2 * of_siblings;
    const double usual = is_by_past ? of_past : of_siblings;
    if (usual == kNoBaseline) return;
    const double delay = transfer.time_us - usual;
    // Without a GPU, threads that find no core move the data, and only one's wait is known.
    const bool is_late = transfer.time_us > (is_by_past ? 1.5 : 2) * usual &&
                         is_felt(delay - 4 * transfer.starved_us, transfer.step_us);
    const bool has_begun = link.streak.add(step, is_late, delay, transfer.step_us,
                                           SlowStepCounter::threshold_among(feeds_.size()));
    link.toll.add(link.streak, has_begun, delay, transfer.step_us);
    if (!has_begun) return;
    link.operation = transfer.operation;
    link.slowdown = transfer.time_us / std::max(1.0, usual);
    link.is_by_past = is_by_past;
  }

  std::span<const RankCursor> feeds_;
  const GlobalNames& directory_;
  std::map<std::uint64_t, Link> groups_;
};

}  // namespace sdcwatch::detail
