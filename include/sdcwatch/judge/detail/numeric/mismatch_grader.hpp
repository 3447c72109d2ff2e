#pragma once

#include <functional>
#include <sdcwatch/evidence/proof_rule.hpp>
#include <sdcwatch/judge/detail/numeric/onsets.hpp>
#include <sdcwatch/judge/detail/verdict/findings.hpp>
#include <set>

namespace sdcwatch::detail {

/// Makes findings of the mismatches that ranks have logged. A rank cannot tell a faulty card from
/// an inexact operation, but its peers ran the same operations: a mismatch that most of them have
/// is *usual*, and no finding. The rest are graded as Note [When a mismatch is a proof] says.
///
/// Findings are worked out anew on each request. In an operation that had been steady, a rank is
/// weighed only against those that began to fail with it (see `Onsets`), so its finding stays.
class MismatchGrader {
 public:
  /// Whether something else accounts for a rank's two forward passes differing in a step.
  using Explanation = std::function<bool(std::uint32_t rank, Step step)>;

  /// Takes in an entry that was read in the judge's `round`. `last_unscanned` is the last step in
  /// which the rank left a collective unscanned, and `checks_per_step` its rate of such checks so
  /// far.
  void add(std::uint32_t rank, const CheckEntry& check, std::uint64_t round,
           Step last_unscanned = kNever, double checks_per_step = 0) {
    if (check.is_other_work) {
      other_work_.try_emplace(rank, Mismatches{check, 0, rank, 0, round, 0}).first->second.events +=
          check.count;
      return;
    }
    const bool agreed = check.outcome == CheckOutcome::kAgreed;
    if (tells_of_determinism(check)) {
      tally(check.signature, rank, check);
      tally(check.op_key, rank, check);
    }
    tally(check.test_key(), rank, check);
    if (agreed) {
      const auto earlier =
          groups_.find({check.op_key, check.signature, rank, CheckOutcome::kUnconfirmed, false});
      if (earlier != groups_.end()) earlier->second.has_recovered = true;
      return;
    }
    const std::uint64_t key = check.is_unsteady() ? check.signature : check.test_key();
    const std::tuple place(check.op_key, key, rank, check.outcome, check.may_be_rounding);
    if (!groups_.contains(place) && !admits(key, check)) return;
    Mismatches& group =
        groups_.try_emplace(place, Mismatches{check, key, rank, 0, round, checks_per_step})
            .first->second;
    if (check.step < group.first.step) group.first = check;  // Its reruns have taken longer.
    if (group.events == 0) group.was_steady = is_new_failure(check);
    if (group.was_steady) {
      const History& op = history_of(check.op_key);
      onsets_.try_emplace(check.op_key, op.first_step, op.agreed).first->second.add(rank, check);
    }
    group.events += check.count;
    if (check.method == CheckMethod::kKnownAnswer && check.is_unsteady())
      group.wrong_answers += check.count;
    add_step(group.steps, static_cast<Step>(check.step));
    // A layer's two passes may each receive their weights, or reduce their results, unlike twin
    // calls, which have a shape. The step's own count of unscanned calls may not have been read
    // yet.
    group.is_placed = group.is_placed || !group.is_layer() || !check.shape.empty() ||
                      last_unscanned == kNever ||
                      last_unscanned < static_cast<Step>(check.step) - 1;
    group.last_step = std::max(group.last_step, check.step);
  }

  /// Takes in a rank's own bound on the age of its mismatches.
  void add(std::uint32_t rank, const OnsetEntry& onset) {
    for (auto at = groups_.lower_bound({onset.op_key, 0, 0, CheckOutcome{}, false});
         at != groups_.end() && std::get<0>(at->first) == onset.op_key; ++at) {
      Mismatches& group = at->second;
      if (group.rank == rank) group.steps_back = std::max(group.steps_back, onset.steps_back);
    }
  }

  /// The first step with a mismatch that there was no room to weigh.
  [[nodiscard]] Step first_unweighed() const noexcept { return first_unweighed_; }

  /// The findings. Peers may log the same check a little later, so mismatches that were read after
  /// `last_round` are held back.
  [[nodiscard]] std::vector<FindingSet::Episode> episodes(std::uint64_t last_round,
                                                          const Explanation& is_explained) const {
    const Sorted sorted = sort_out(is_explained);
    std::map<std::tuple<std::uint32_t, Check, Grade>, FindingSet::Episode> found;
    for (const auto& [group, failing, is_late] : sorted.unusual) {
      const auto grade = grade_of(*group, failing, sorted.events_beside(*group, onsets_), is_late);
      if (!grade || group->round > last_round) continue;
      const Check source = group->is_layer() ? Check::kCheckpointing : Check::kRecompute;
      const auto [entry, is_new] = found.try_emplace({group->rank, source, *grade});
      FindingSet::Episode& episode = entry->second;
      const std::uint64_t events = group->events + (is_new ? 0 : episode.finding.events);
      const std::uint64_t last_step = std::max(group->last_step, episode.finding.last_step);
      const bool is_placed =
          group->is_placed || (!is_new && episode.finding.component == Component::kGpu);
      std::vector<Step> steps = std::move(episode.events);
      for (const Step step : group->steps) add_step(steps, step);
      if (is_new || group->first.step < episode.finding.first_step)
        episode = episode_of(*group, source, *grade);
      episode.events = std::move(steps);
      episode.finding.component = is_placed ? Component::kGpu : Component::kUnplaced;
      episode.finding.events = events;
      episode.finding.last_step = last_step;
    }
    std::vector<FindingSet::Episode> list;
    for (const auto& [place, episode] : found) {
      const auto& [rank, check, grade] = place;
      const auto proof = found.find({rank, check, Grade::kProof});
      // A suspicion adds nothing to a proof, unless it shows the fault earlier.
      if (grade == Grade::kProof || proof == found.end() ||
          episode.finding.first_step < proof->second.finding.first_step) {
        list.push_back(episode);
        if (episode.finding.component == Component::kUnplaced)
          list.back().finding.detail += kReceiptsUnchecked;
      }
    }
    add_shared(list, sorted.at_once, last_round, Grade::kSuspicion, Component::kUnplaced,
               "; the operation had been steady, and most ranks began to fail it at once");
    std::vector<const Mismatches*> other_work;
    other_work.reserve(other_work_.size());
    for (const auto& [rank, group] : other_work_) other_work.push_back(&group);
    add_shared(list, other_work, last_round, Grade::kProof, Component::kSoftware, "");
    return list;
  }

 private:
  static constexpr std::size_t kMaxHistories = 1 << 18;
  static constexpr std::size_t kMaxGroups = 1 << 16;
  static constexpr std::size_t kMaxRanksKept = Onsets::kMaxRanksKept;
  static constexpr std::size_t kMaxAlike = 8 * (kMaxRanksKept / 2 + 1);  // A rank has up to 8.

  /// How the checks with one signature, op key or test key came out, on all ranks.
  struct History : CheckTally {
    std::vector<std::uint32_t> ranks;   ///< Those that made such a check.
    std::uint64_t agreed_at_first = 0;  ///< Before any was unsteady.
    Step first_step = kForever;
  };

  /// One rank's mismatches with one key and one outcome.
  struct Mismatches {
    CheckEntry first;
    std::uint64_t key;  ///< Of the history that they are compared with.
    std::uint32_t rank;
    std::uint64_t events;
    std::uint64_t round;
    double checks_per_step;
    std::vector<Step> steps{};  ///< Of the first events.
    std::uint64_t steps_back = 0;
    std::uint64_t last_step = 0;
    std::uint64_t wrong_answers = 0;  ///< Known answers that no order of sums can explain.
    bool was_steady = false;          ///< It counts in the `Onsets` of its operation.
    bool has_recovered = false;       ///< The same has agreed on this rank since.
    bool is_placed = false;           ///< Transport cannot have caused them all.

    /// An inexact transform may be the cause, and no rerun has ruled that out.
    [[nodiscard]] bool is_doubtful() const noexcept {
      return first.outcome == CheckOutcome::kUnconfirmed && !first.is_unsteady();
    }
    [[nodiscard]] bool is_layer() const noexcept {
      return first.method == CheckMethod::kCheckpoint;
    }
  };

  using EventsByRank = std::map<std::uint32_t, std::uint64_t>;

  /// Whether rounding cannot explain a mismatch, and its shape had agreed before any rank failed.
  [[nodiscard]] bool is_new_failure(const CheckEntry& check) const {
    return tells_of_determinism(check) && !check.may_be_rounding &&
           (check.is_unsteady() || check.is_conclusive) &&
           history_of(check.signature).agreed_at_first >= kRecurringMismatches;
  }

  /// The groups that are not usual.
  struct Sorted {
    struct Unusual {
      const Mismatches* group;
      std::set<std::uint32_t> failing;  ///< The ranks of its wave with mismatches of its key.
      bool is_late;                     ///< An earlier wave has failed the same operation.
    };

    std::vector<Unusual> unusual;
    std::vector<const Mismatches*> at_once;       ///< Most ranks began these together.
    std::map<std::uint64_t, EventsByRank> by_op;  ///< The unusual mismatches.

    /// The unusual mismatches in the group's operation, of the ranks of its wave.
    [[nodiscard]] EventsByRank events_beside(
        const Mismatches& group, const std::unordered_map<std::uint64_t, Onsets>& onsets) const {
      const auto all = by_op.find(group.first.op_key);
      EventsByRank events = all != by_op.end() ? all->second : EventsByRank{};
      if (!group.was_steady) return events;
      const Onsets::Wave wave = onsets.at(group.first.op_key).wave_of(group.rank);
      std::erase_if(events, [&](const auto& each) { return !wave.ranks.contains(each.first); });
      return events;
    }
  };

  /// What is usual for an operation at one shape says nothing about its other shapes.
  [[nodiscard]] Sorted sort_out(const Explanation& is_explained) const {
    std::map<std::uint64_t, std::set<std::uint32_t>> failing_by_key;
    std::map<std::uint64_t, std::set<std::uint32_t>> layers_by_step;
    std::map<std::uint64_t, EventsByRank> all_by_op;
    std::map<std::uint64_t, std::uint64_t> wrong_answers;
    for (const auto& [place, group] : groups_) {
      all_by_op[group.first.op_key][group.rank] += group.events;
      wrong_answers[group.first.op_key] += group.wrong_answers;
      failing_by_key[group.key].insert(group.rank);
      if (group.is_layer()) layers_by_step[group.first.step].insert(group.rank);
    }

    Sorted sorted;
    for (const auto& [place, group] : groups_) {
      const std::uint64_t op = group.first.op_key;
      if (group.first.may_be_rounding && !is_lopsided(group, all_by_op[op])) continue;
      if (group.is_layer() && is_explained(group.rank, static_cast<Step>(group.first.step)))
        continue;
      std::set<std::uint32_t> failing = failing_by_key[group.key];
      bool is_late = false;
      if (group.was_steady) {
        const Onsets& onsets = onsets_.at(op);
        const Onsets::Wave wave = onsets.wave_of(group.rank);
        is_late = !wave.is_first;
        if (wave.ranks.size() >= 2 && 2 * wave.ranks.size() > history_of(op).ranks.size() &&
            (onsets.has_set_in() || is_late)) {
          sorted.at_once.push_back(&group);
          continue;
        }
        std::erase_if(failing, [&](std::uint32_t rank) { return !wave.ranks.contains(rank); });
      }
      if (is_usual(group, failing.size())) {
        const bool errs = history_of(op).ranks.size() < 2 && group.wrong_answers != 0 &&
                          wrong_answers[op] >= kRecurringMismatches;
        if (errs || has_set_in(group)) sorted.unusual.push_back({&group, failing, is_late});
        continue;
      }
      // The job's code has changed, or the layer never was repeatable.
      if (group.is_layer() && (layers_by_step[group.first.step].size() > 1 ||
                               (!group.first.is_conclusive && !group.has_recovered)))
        continue;
      if (group.is_doubtful() &&
          (group.first.is_synthetic() || group.events < kRecurringMismatches))
        continue;
      sorted.unusual.push_back({&group, std::move(failing), is_late});
      sorted.by_op[op][group.rank] += group.events;
    }
    return sorted;
  }

  /// Adds one finding for each check, for mismatches that point at no card.
  static void add_shared(std::vector<FindingSet::Episode>& list,
                         std::vector<const Mismatches*> groups, std::uint64_t last_round,
                         Grade grade, Component component, std::string_view why) {
    std::ranges::stable_sort(groups, {}, [](const Mismatches* group) { return group->first.step; });
    for (const Check check : {Check::kRecompute, Check::kCheckpointing}) {
      std::optional<FindingSet::Episode> episode;
      std::set<int> ranks;
      for (const Mismatches* group : groups) {
        if (group->is_layer() != (check == Check::kCheckpointing) || group->round > last_round)
          continue;
        if (!episode) (episode = episode_of(*group, check, grade))->finding.events = 0;
        ranks.insert(static_cast<int>(group->rank));
        episode->finding.events += group->events;
        episode->finding.last_step =
            std::max({episode->finding.last_step, group->last_step, group->first.step});
        for (const Step step : group->steps) add_step(episode->events, step);
      }
      if (!episode) continue;
      episode->sampled = !episode->events.empty();
      episode->key = mix(kMaxRanks, check, grade, component);
      Finding& finding = episode->finding;
      finding.rank.reset();
      finding.component = component;
      finding.sides = {{ranks.begin(), ranks.end()}};
      finding.detail += fmt::format("{}: {}", why, describe(finding.sides));
      list.push_back(std::move(*episode));
    }
  }

  /// Whether there is room for another group. Past `kMaxAlike` with one key, the mismatch is usual.
  bool admits(std::uint64_t key, const CheckEntry& check) {
    const auto known = alike_.find(key);
    if (known != alike_.end() && known->second == kMaxAlike) return false;
    if (groups_.size() == kMaxGroups) {
      first_unweighed_ = std::min(first_unweighed_, static_cast<Step>(check.step));
      return false;
    }
    ++alike_[key];
    return true;
  }

  void tally(std::uint64_t key, std::uint32_t rank, const CheckEntry& check) {
    const std::size_t most =
        check.outcome == CheckOutcome::kAgreed ? kMaxHistories : 2 * kMaxHistories;
    if (histories_.size() >= most && !histories_.contains(key)) return;
    History& history = histories_[key];
    if (history.ranks.size() < kMaxRanksKept && std::ranges::count(history.ranks, rank) == 0)
      history.ranks.push_back(rank);
    history.add(check);
    history.first_step = std::min(history.first_step, static_cast<Step>(check.step));
    if (history.unsteady == 0) history.agreed_at_first = history.agreed;
  }

  [[nodiscard]] const History& history_of(std::uint64_t key) const {
    static const History none;
    const auto found = histories_.find(key);
    return found != histories_.end() ? found->second : none;
  }

  /// The history to compare with. A bound is tested in every check of its signature, and is logged
  /// only if it fails.
  [[nodiscard]] const History& history_of(const Mismatches& group) const {
    if (group.first.method == CheckMethod::kChecksum) return history_of(group.first.test_key());
    const bool is_bound = group.first.method == CheckMethod::kBound;
    return history_of(is_bound ? group.first.signature : group.key);
  }

  [[nodiscard]] bool is_usual(const Mismatches& group, std::size_t failing) const {
    const History& history = history_of(group);
    return history.ranks.size() >= 2 ? 2 * failing > history.ranks.size()
                                     : is_usual_on_one_rank(group.first, history);
  }

  /// Whether mismatches that may be rounding are too many, and too much one rank's, to be that.
  /// `op_events` counts all mismatches in the operation by rank.
  [[nodiscard]] bool is_lopsided(const Mismatches& group, const EventsByRank& op_events) const {
    return op_events.size() == 1 && op_events.at(group.rank) >= kLopsidedMismatches &&
           history_of(group).ranks.size() >= 3;
  }

  /// Whether an operation that no peer runs has turned unsteady: it agreed at first for too long to
  /// have been so all along. A change of data can do that too, so it is only a suspicion.
  [[nodiscard]] bool has_set_in(const Mismatches& group) const {
    const History& history = history_of(group);
    if (history.ranks.size() >= 2 || group.is_layer() || history.unsteady < kRecurringMismatches)
      return false;
    const auto since = static_cast<double>(history.agreed - history.agreed_at_first);
    const double steadiness = (since + 1) / (since + 1 + static_cast<double>(history.unsteady));
    return history.agreed_at_first >= kSteadyChecks &&
           std::pow(steadiness, static_cast<double>(history.agreed_at_first)) < 1e-4;
  }

  /// Empty if the mismatches are no finding. `failing` has the ranks with mismatches of this key,
  /// and `op_events` counts the unusual mismatches in this operation by rank.
  [[nodiscard]] std::optional<Grade> grade_of(const Mismatches& group,
                                              const std::set<std::uint32_t>& failing,
                                              const EventsByRank& op_events, bool is_late) const {
    if (is_usual(group, failing.size())) return Grade::kSuspicion;
    const CheckEntry& check = group.first;
    const std::uint64_t events = op_events.at(group.rank);
    if (is_late && events < kRecurringMismatches) return Grade::kSuspicion;
    if (op_events.size() > 1) {
      // An operation that is seldom inexact spreads a few mismatches over many ranks.
      const bool stands_out = std::ranges::all_of(op_events, [&](const auto& other) {
        return other.first == group.rank || events >= 8 * other.second;
      });
      if (!stands_out && 2 * op_events.size() > history_of(check.op_key).ranks.size())
        return std::nullopt;
      if (events < kRecurringMismatches) return Grade::kSuspicion;
    }
    const History& history = history_of(group);
    const auto clean_peers = std::ranges::count_if(
        history.ranks, [&](std::uint32_t rank) { return !failing.contains(rank); });
    const MismatchContext context{history, history_of(check.op_key),
                                  static_cast<std::uint64_t>(clean_peers), events,
                                  group.has_recovered};
    return is_proof(check, context) ? Grade::kProof : Grade::kSuspicion;
  }

  static FindingSet::Episode episode_of(const Mismatches& group, Check check, Grade grade) {
    FindingSet::Episode episode;
    episode.key = mix(group.rank, check, grade);
    episode.last_clean = static_cast<Step>(group.first.step) - 1;
    episode.set_sampled(group.checks_per_step);
    episode.steps_back = group.steps_back;
    Finding& finding = episode.finding;
    finding.grade = grade;
    finding.check = check;
    finding.rank = static_cast<int>(group.rank);
    finding.site = group.first.site;
    finding.first_step = group.first.step;
    finding.detail = describe(group.first);
    return episode;
  }

  std::unordered_map<std::uint64_t, History> histories_;
  std::map<std::tuple<std::uint64_t, std::uint64_t, std::uint32_t, CheckOutcome, bool>, Mismatches>
      groups_;
  std::unordered_map<std::uint64_t, std::size_t> alike_;  ///< How many groups have each key.
  std::unordered_map<std::uint64_t, Onsets> onsets_;      ///< By op key.
  std::map<std::uint32_t, Mismatches> other_work_;        ///< By rank.
  Step first_unweighed_ = kForever;
};

}  // namespace sdcwatch::detail
