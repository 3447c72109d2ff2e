#pragma once

// Turns the results of the conservation checks (conservation.hpp) into findings against paths.

#include <sdcwatch/judge/detail/attempt_check.hpp>

namespace sdcwatch::detail {

/// Reports collectives that delivered wrong data. It also notes in `GlobalNames` which received
/// data was verified, since a replica that differs is charged to its GPU only if all of it was.
class CollectiveCheck final : public AttemptCheck {
 public:
  using AttemptCheck::AttemptCheck;

  void judge_round(const Round& round) override {
    for (const GlobalRecord* record : round.notable) {
      if (record->label.kind == Kind::kUnscanned) note_unscanned(*record);
    }
    judge(round.collectives);
    for (const GlobalRecord& record : round.waiting) note_waiting(record);
  }

  void finish() override { blame_software_for_frequent_failures(); }

  void add_to(AttemptVerdict& verdict) const override {
    verdict.tallies[Check::kConservation] = tally_;
  }

 private:
  using Result = Round::Collective;

  void judge(const std::vector<Result>& results) {
    std::vector<const Result*> faults;
    for (const Result& result : results) {
      const GlobalRecord& record = *result.records[0];
      tally_.add(result.records.size(), result.outcome.reachable, result.outcome.checked);
      const Operation op = record.label.operation;
      names_.group(record.group).communicates = true;
      names_.has_pipeline = names_.has_pipeline || op == Operation::kSend;
      names_.last_skew = std::max(names_.last_skew, result.skew);
      const bool carries_state = carries_state_to_all(result.records);
      if (!result.outcome.checked) {
        Step& last = names_.group(record.group).last_unscanned;
        if (carries_state && !record.is_aggregate() &&
            (!reduces(op) || op == Operation::kAllReduce))
          last = std::max(last, record.step());
        continue;
      }
      History& history = history_[history_key(record)];
      ++history.checked;
      if (record.is_aggregate())
        history.last_aggregate = std::max(history.last_aggregate, record.step());
      if (result.outcome.fault) {
        faults.push_back(&result);
      } else if (carries_state) {
        Step& last = names_.group(record.group).last_checked;
        last = std::max(last, record.step());
      }
    }
    std::ranges::sort(faults, {}, [](const Result* fault) {
      const GlobalRecord& first = *fault->records[0];
      return std::tuple(first.label.step, first.is_aggregate(), first.label.order, first.rank);
    });
    std::set<std::uint64_t> seen_in_detail;
    for (const Result* result : faults) {
      const GlobalRecord& record = *result->records[0];
      const bool is_new = seen_in_detail.insert(mix(history_key(record), record.label.step)).second;
      if (is_new || !record.is_aggregate()) report(*result);
    }
  }

  /// Takes a rank's count of the collectives that it did not scan, or did not log.
  void note_unscanned(const GlobalRecord& record) {
    GlobalNames::GroupInfo& group = names_.group(record.group);
    group.communicates = group.sampled = true;
    // Of the collectives that are scanned but not logged, only a message can carry bytes that
    // replicas must share.
    if (!record.label.has(kUnlogged) || record.label.operation == Operation::kReceive)
      group.last_unscanned = std::max(group.last_unscanned, unscanned_until(record.label));
    tally_.add(2 * record.totals.count, true, false);
  }

  /// Notes that an output which still waits for its counterparts has not been verified.
  void note_waiting(const GlobalRecord& record) {
    const bool in_checked_aggregate = record.label.has(kInAggregate) &&
                                      history_[history_key(record)].last_aggregate >= record.step();
    const bool covered =
        record.is_aggregate() || in_checked_aggregate || is_piecewise(record.label.operation);
    if (record.label.kind == Kind::kOutput && has(record.parts, Parts::kDigest) && !covered)
      names_.group(record.group).last_waiting = state_.step;
  }

  /// If most of a group's calls of one operation fail, and not on one rank alone, the cause is a
  /// program that touches its buffers in flight, or a hook in the wrong place.
  void blame_software_for_frequent_failures() {
    for (const auto& [key, history] : history_) {
      if (history.failed < 4 || 2 * history.failed <= history.checked) continue;
      if (history.episodes.size() == 1 && findings_[*history.episodes.begin()].finding.rank)
        continue;
      for (const std::size_t index : history.episodes) {
        blame_software(findings_[index].finding,
                       "most such calls fail, so check that no buffer changes while in flight, "
                       "and that every call of the library is hooked");
      }
    }
  }

  /// Of one operation in one group.
  struct History {
    std::uint64_t checked = 0;
    std::uint64_t failed = 0;
    Step last_aggregate = kNever;
    std::set<std::size_t> episodes;
  };

  /// Whether the collective may carry gradients or weights to all members. Verifying a small one,
  /// such as a loss or a metric, says nothing about those.
  static bool carries_state_to_all(PeerRecords records) noexcept {
    return !is_piecewise(records[0]->label.operation) &&
           std::ranges::any_of(records, [](const GlobalRecord* record) {
             return record->label.kind == Kind::kOutput &&
                    record->totals.count >= kLeastJudgedInput;
           });
  }

  static std::uint64_t history_key(const GlobalRecord& record) noexcept {
    return mix(record.group, paired_operation(record.label.operation));
  }

  void report(const Result& result) {
    if (!result.outcome.fault) return;
    const CollectiveFault& fault = *result.outcome.fault;
    const GlobalRecord* record = result.records[0];
    for (const GlobalRecord* other : result.records) {
      if (other->label.kind == Kind::kOutput) record = other;
    }
    Finding finding =
        finding_at(*record, names_.site(*record), Check::kConservation, fault.grade,
                   fault.grade == Grade::kProof ? Component::kPath : Component::kUnplaced);
    finding.rank = fault.receiver;
    finding.sides = fault.sides;
    finding.detail = fault.detail;
    const std::size_t index =
        findings_.report(fault.receiver ? 0 : record->group, std::move(finding),
                         std::min(state_.replicas_agreed(), record->step() - 1));
    if (names_.group(record->group).sampled) findings_[index].set_sampled(checks_per_step(tally_));
    // Wrong bytes can hide in a master copy or an optimizer's state, and surface at any later step.
    findings_.taint(fault.wrong, index, record->step(), kForever);
    History& history = history_[history_key(*record)];
    ++history.failed;
    history.episodes.insert(index);
  }

  std::map<std::uint64_t, History> history_;
  Tally tally_;
};

}  // namespace sdcwatch::detail
