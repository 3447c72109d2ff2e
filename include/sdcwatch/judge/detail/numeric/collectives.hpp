#pragma once

// Turns the results of conservation checks into findings against paths.

#include <sdcwatch/judge/detail/input/global_names.hpp>
#include <sdcwatch/judge/detail/numeric/conservation.hpp>
#include <sdcwatch/judge/detail/verdict/findings.hpp>
#include <set>

namespace sdcwatch::detail {

class CollectiveCheck {
 public:
  struct Result {
    PeerRecords facts;
    TransferResult outcome;
    Step skew;  ///< The last of the members' steps if those differ, and else `kNever`.
  };

  CollectiveCheck(GlobalNames& directory, FindingSet& episodes)
      : directory_(directory), episodes_(episodes) {}

  /// Takes the results of a round. `floor()` gives the step up to which replicas are cleared.
  template <class Floor>
  void judge(const std::vector<Result>& results, Floor&& floor) {
    std::vector<const Result*> faults;
    for (const Result& result : results) {
      const GlobalRecord& fact = *result.facts[0];
      tally_.add(result.facts.size(), result.outcome.reachable, result.outcome.checked);
      const Operation op = fact.label.operation;
      directory_.group(fact.group).communicates = true;
      has_pipeline_ = has_pipeline_ || op == Operation::kSend;
      directory_.last_skew = std::max(directory_.last_skew, result.skew);
      const bool carries_state = carries_state_to_all(result.facts);
      if (!result.outcome.checked) {
        Step& last = directory_.group(fact.group).last_unscanned;
        if (carries_state && !fact.is_aggregate() && (!reduces(op) || op == Operation::kAllReduce))
          last = std::max(last, fact.step());
        continue;
      }
      History& history = history_[route_of(fact)];
      ++history.checked;
      if (fact.is_aggregate()) history.last_fold = std::max(history.last_fold, fact.step());
      if (result.outcome.fault) {
        faults.push_back(&result);
      } else if (carries_state) {
        Step& last = directory_.group(fact.group).last_checked;
        last = std::max(last, fact.step());
      }
    }
    std::sort(faults.begin(), faults.end(), [](const Result* a, const Result* b) {
      const auto key = [](const GlobalRecord& f) {
        return std::tuple(f.label.step, f.is_aggregate(), f.label.order, f.rank);
      };
      return key(*a->facts[0]) < key(*b->facts[0]);
    });
    std::set<std::uint64_t> seen_in_detail;
    for (const Result* result : faults) {
      const GlobalRecord& fact = *result->facts[0];
      const bool is_new = seen_in_detail.insert(mix(route_of(fact), fact.label.step)).second;
      if (is_new || !fact.is_aggregate()) report(*result, floor());
    }
  }

  void note_unscanned(const GlobalRecord& fact) {
    GlobalNames::GroupInfo& group = directory_.group(fact.group);
    group.communicates = group.sampled = true;
    // Of what takes turns in the log, only messages can carry bytes that replicas share.
    if ((fact.label.flags & kUnlogged) == 0 || fact.label.operation == Operation::kReceive) {
      group.last_unscanned = std::max(group.last_unscanned, unscanned_until(fact.label));
    }
    tally_.add(2 * fact.totals.count, true, false);
  }

  /// An output that still waits for its counterparts has not been checked in `step`.
  void note_waiting(const GlobalRecord& fact, Step step) {
    const bool in_checked_fold =
        (fact.label.flags & kInAggregate) != 0 && history_[route_of(fact)].last_fold >= fact.step();
    const bool covered =
        fact.is_aggregate() || in_checked_fold || is_piecewise(fact.label.operation);
    if (fact.label.kind == Kind::kOutput && has(fact.parts, Parts::kDigest) && !covered) {
      directory_.group(fact.group).last_waiting = step;
    }
  }

  /// What fails most of the time, and not on one rank alone, is a program that touches its buffers
  /// in flight, or a hook in the wrong place.
  void excuse_software() {
    for (const auto& [route, history] : history_) {
      if (history.failed < 4 || 2 * history.failed <= history.checked) continue;
      if (history.episodes.size() == 1 && episodes_[*history.episodes.begin()].finding.rank)
        continue;
      for (const std::size_t index : history.episodes) {
        Finding& finding = episodes_[index].finding;
        finding.component = Component::kSoftware;
        finding.rank.reset();
        finding.detail +=
            "; most such calls fail, so check that no buffer changes while in flight, "
            "and that every call of the library is hooked";
      }
    }
  }

  [[nodiscard]] bool has_pipeline() const noexcept { return has_pipeline_; }
  [[nodiscard]] const Tally& tally() const noexcept { return tally_; }

 private:
  struct History {
    std::uint64_t checked = 0;
    std::uint64_t failed = 0;
    Step last_fold = kNever;
    std::set<std::size_t> episodes;
  };

  /// A loss or a metric says nothing of how the gradients came.
  static bool carries_state_to_all(PeerRecords facts) noexcept {
    return !is_piecewise(facts[0]->label.operation) &&
           std::ranges::any_of(facts, [](const GlobalRecord* fact) {
             return fact->label.kind == Kind::kOutput && fact->totals.count >= kLeastJudgedInput;
           });
  }

  static std::uint64_t route_of(const GlobalRecord& fact) noexcept {
    return mix(fact.group,
               static_cast<std::uint64_t>(std::min(fact.label.operation, Operation::kSend)));
  }

  void report(const Result& result, Step floor) {
    if (!result.outcome.fault) return;
    const TransferFault& fault = *result.outcome.fault;
    const GlobalRecord* fact = result.facts[0];
    for (const GlobalRecord* other : result.facts) {
      if (other->label.kind == Kind::kOutput) fact = other;
    }
    Finding finding =
        finding_at(*fact, directory_.site(*fact), Check::kConservation, fault.grade,
                   fault.grade == Grade::kProof ? Component::kPath : Component::kUnplaced);
    finding.rank = fault.receiver;
    finding.sides = fault.sides;
    finding.detail = fault.detail;
    const std::size_t index = episodes_.report(fault.receiver ? 0 : fact->group, std::move(finding),
                                               std::min(floor, fact->step() - 1));
    if (directory_.group(fact->group).sampled) episodes_[index].sampled = true;
    // Wrong bytes can hide in a master copy or an optimizer's state, and surface at any later step.
    episodes_.taint(fault.wrong, index, fact->step(), kForever);
    History& history = history_[route_of(*fact)];
    ++history.failed;
    history.episodes.insert(index);
  }

  GlobalNames& directory_;
  FindingSet& episodes_;
  std::map<std::uint64_t, History> history_;
  bool has_pipeline_ = false;
  Tally tally_;
};

}  // namespace sdcwatch::detail
