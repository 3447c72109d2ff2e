#pragma once

#include <map>
#include <optional>
#include <sdcwatch/monitor/detail/record/name_table.hpp>
#include <tuple>

namespace sdcwatch::detail {

/// Makes a `StepTiming` of each step: how long it took, and how much of that the rank spent in the
/// model and in collectives. It works from the times of the records, which are the GPU's if there
/// is one.
class StepTimer {
 public:
  explicit StepTimer(const NameTable& names) noexcept : names_(names) {}

  void observe(const Record& record) {
    const Kind kind = record.label.kind;
    if (kind == Kind::kUnscanned) {
      // These have no times. Their waits are taken to be like those of the group's other calls.
      groups_[record.label.group].untimed += static_cast<double>(record.result.totals.count);
      tally_.has_untimed = true;
    }
    if (record.time_ns == 0) return;
    if (is_statistic(kind)) note_work(record);
    if (kind == Kind::kInput || kind == Kind::kReach || kind == Kind::kAwait) reach(record);
    if (kind == Kind::kOutput || kind == Kind::kLeave) leave(record);
  }

  /// Empty for the first step, for a rank without collectives, or for a step in which
  /// none of them was timed.
  std::optional<StepTiming> end_step(const Record& mark, std::uint64_t starved_ns) {
    const Tally tally = std::exchange(tally_, {});
    StepTiming timing{mark.label.step, role(), span(began_ns_, mark.time_ns) / 1000};
    double waited = 0;
    for (auto& [index, group] : groups_) {
      waited +=
          static_cast<double>(group.waited_ns) * (1 + group.untimed / std::max(group.timed, 1.0));
      if (group.largest.bytes != 0) timing.collectives.push_back(group.largest);
      group = {0.9 * group.timed, 0.9 * group.untimed};
    }
    const double scale = waited / std::max(1.0, static_cast<double>(tally.waited_ns));
    const auto in_model = static_cast<std::uint64_t>(
        scale * static_cast<double>(tally.waited_by_last_work - tally.waited_by_first_work));
    timing.waited_us =
        std::min(timing.step_us, (static_cast<std::uint64_t>(waited) + tally.tail_ns) / 1000);
    timing.model_us = span(in_model, span(tally.first_work_ns, tally.last_work_ns)) / 1000;
    timing.starved_us = span(std::exchange(starved_ns_, starved_ns), starved_ns) / 1000;
    timing.elements = tally.elements;
    timing.tensors = tally.tensors;
    std::ranges::stable_sort(timing.collectives, std::greater{},
                             &StepTiming::CollectiveTiming::bytes);
    timing.collectives.resize(std::min(timing.collectives.size(), StepTiming::kMaxCollectives));
    std::erase_if(open_, [&](const auto& call) { return call.second.at_ns < began_ns_; });
    const bool is_first = std::exchange(began_ns_, mark.time_ns) == 0;
    if (is_first || groups_.empty() || (tally.has_untimed && !tally.has_timed)) return std::nullopt;
    return timing;
  }

 private:
  static constexpr std::size_t kMaxOpen = 4096;

  /// A collective that has begun.
  struct Open {
    std::uint64_t at_ns = 0;
    std::uint64_t bytes = 0;  ///< 0 if its end will not tell when the data had arrived.
  };

  struct GroupTally {
    double timed =
        0;  ///< Counts of calls. They decay by step, since a host may be steps ahead of its GPU.
    double untimed = 0;
    std::uint64_t waited_ns = 0;
    StepTiming::CollectiveTiming largest{};
  };

  /// The sums of the step that is under way.
  struct Tally {
    std::uint64_t waited_ns = 0;
    std::uint64_t tail_ns = 0;  ///< The wait for the last background collective.
    std::uint64_t first_work_ns = 0;
    std::uint64_t last_work_ns = 0;
    std::uint64_t waited_by_first_work = 0;
    std::uint64_t waited_by_last_work = 0;
    std::uint64_t elements = 0;
    std::uint64_t tensors = 0;
    bool has_timed = false;
    bool has_untimed = false;
  };

  using Key = std::tuple<std::uint16_t, std::uint64_t, Operation, std::uint32_t>;

  static Key key_of(const Label& label) noexcept {
    return {label.group, label.sequence, label.operation,
            is_point_to_point(label.operation) ? label.peer : 0};
  }

  /// `to - from`, or 0 if that is negative.
  static std::uint64_t span(std::uint64_t from, std::uint64_t to) noexcept {
    return to - std::min(from, to);
  }

  /// A hash of the rank's tensor names, which tells the stages of a pipeline apart. It is 0 for a
  /// pipeline stage that records no names.
  [[nodiscard]] std::uint32_t role() const noexcept {
    return names_hash_ == 0 && has_messages_ ? 0 : static_cast<std::uint32_t>(names_hash_) | 1;
  }

  void note_work(const Record& record) {
    const Label& label = record.label;
    if (label.site >= is_known_.size()) is_known_.resize(std::size_t{label.site} + 1);
    if (!is_known_[label.site]) names_hash_ += hash_text(names_.name(label.site));
    is_known_[label.site] = true;
    if (tally_.tensors++ == 0) {
      tally_.first_work_ns = record.time_ns;
      tally_.waited_by_first_work = tally_.waited_ns;
    }
    tally_.last_work_ns = record.time_ns;
    tally_.waited_by_last_work = tally_.waited_ns;
    if (label.kind == Kind::kActivation) tally_.elements += record.result.totals.count;
  }

  void reach(const Record& record) {
    const Label& label = record.label;
    has_messages_ = has_messages_ || is_point_to_point(label.operation);
    const bool waits_for_all = label.operation == Operation::kAllReduce ||
                               label.operation == Operation::kReduceScatter ||
                               label.operation == Operation::kAllGather;
    const bool measures_link = waits_for_all && label.kind == Kind::kInput;
    if (open_.size() == kMaxOpen) open_.clear();
    open_[key_of(label)] = {record.time_ns,
                            measures_link ? record.result.totals.count * size_of(label.dtype) : 0};
  }

  /// Adds the wait for a collective that has ended. Of those that run in the background, only the
  /// last one keeps the step from ending.
  void leave(const Record& record) {
    const Label& label = record.label;
    const auto call = open_.extract(key_of(label));
    if (call.empty()) return;
    const Open& open = call.mapped();
    GroupTally& group = groups_[label.group];
    ++group.timed;
    tally_.has_timed = true;
    if (open.bytes != 0 && open.bytes >= group.largest.bytes) {
      group.largest = {label.group, label.operation, label.sequence, open.bytes,
                       span(open.at_ns, record.time_ns) / 1000};
    }
    const std::uint64_t from = std::max(open.at_ns, left_ns_);
    if (label.is_background) {
      if (open.at_ns < tail_began_ns_) return;
      tail_began_ns_ = open.at_ns;
      tally_.tail_ns = span(from, record.time_ns);
      return;
    }
    group.waited_ns += span(from, record.time_ns);
    tally_.waited_ns += span(from, record.time_ns);
    left_ns_ = std::max(left_ns_, record.time_ns);
  }

  const NameTable& names_;
  std::map<Key, Open> open_;
  std::map<std::uint16_t, GroupTally> groups_;
  std::vector<bool> is_known_;
  Tally tally_;
  std::uint64_t names_hash_ = 0;
  std::uint64_t began_ns_ = 0;
  std::uint64_t left_ns_ = 0;
  std::uint64_t tail_began_ns_ = 0;
  std::uint64_t starved_ns_ = 0;
  bool has_messages_ = false;
};

}  // namespace sdcwatch::detail
