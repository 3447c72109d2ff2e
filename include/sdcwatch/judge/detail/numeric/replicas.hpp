#pragma once

// Decides whom a difference between the replicas of a tensor points at.

#include <sdcwatch/judge/detail/attempt_check.hpp>
#include <sdcwatch/judge/detail/numeric/equal_work.hpp>

namespace sdcwatch::detail {

/// Reports replicas that differ, and keeps the step at which each tensor last agreed.
///
/// A rank that alone departs from an earlier agreement is proven wrong. Its GPU is charged if all
/// that it received since was verified, and it did as the others did (Note [Equal work]). Replicas
/// that never agreed, or that mostly part at once, are charged to software. Most tensors are logged
/// in turns, and in the other steps only within an aggregate.
class ReplicaCheck final : public AttemptCheck {
 public:
  using AttemptCheck::AttemptCheck;

  void judge_round(const Round& round) override {
    for (const GlobalRecord* record : round.notable) {
      if (record->label.kind == Kind::kDistance)
        exact_distances_[mix(record->name, record->group, record->rank)] = record->distance();
      if (record->is_computed_locally())
        last_non_finite_ = std::max(last_non_finite_, record->step());
    }
    work_.take_acts(state_.cursors);
    const auto& tensors = round.replicas;
    two_way_splits_.clear();
    for (const auto& [records, equal] : tensors) {
      if (!equal && records.size() == 2 && !records[0]->is_aggregate())
        ++two_way_splits_[records[0]->name];
    }
    cleared_before_round_.reset();
    for (const auto& [records, equal] : tensors) {
      if (is_setting(records)) take_setting(records, equal);
    }
    // Differences come before agreements, so that they are judged by what was known before this
    // round.
    for (const bool aggregates : {false, true}) {
      for (const auto& [records, equal] : tensors) {
        if (!equal && records[0]->is_aggregate() == aggregates && !is_setting(records))
          differ(records);
      }
    }
    aggregate_of_.clear();
    for (const auto& [records, equal] : tensors) {
      if (records[0]->is_aggregate())
        aggregate_of_[aggregate_key(*records[0])] = records[0]->series();
    }
    for (const auto& [records, equal] : tensors) {
      if (is_setting(records)) continue;
      if (equal) agree(records);
      if (records[0]->has_trait(kPresumed) && !series_of(*records[0]).is_replica()) continue;
      tally_.add(records.size(), records.size() > 1, records.size() > 1);
      if (const std::uint32_t one_in = records[0]->label.one_in; one_in != 0)
        tally_.add(records.size() * (one_in - 1), records.size() > 1, false);
    }
    exact_distances_.clear();
    if (series_.size() > 2 * size_after_prune_ + 1024) prune();
  }

  void add_to(AttemptVerdict& verdict) const override { verdict.tallies[Check::kReplica] = tally_; }

  /// The last step up to which every replicated tensor is known to agree. `kForever` if there is
  /// none.
  [[nodiscard]] Step cleared() const {
    Step oldest = kForever;
    for (const auto& [key, series] : series_) {
      if (!series.is_aggregate && !series.is_derived && series.is_replica())
        oldest = std::min(oldest, latest(series, &Series::cleared));
    }
    return oldest;
  }

 private:
  /// The history of one tensor, or of one aggregate.
  struct Series {
    Step agreed = kNever;         ///< The last agreement among the members that reported.
    Step cleared = kNever;        ///< The last agreement among all members, with finite values.
    std::uint64_t aggregate = 0;  ///< The series that includes it in steps when it is not logged.
    std::uint64_t infs = ~std::uint64_t{0};  ///< The fewest so far. A mask has some by design.
    bool is_aggregate = false;
    bool is_derived = false;
    bool is_software = false;  ///< Already reported as differing by design or by a bug.
    bool is_presumed = false;
    bool is_retired = false;  ///< It is gone, or has turned out to be no replica.
    std::uint64_t agreements = 0;

    [[nodiscard]] bool is_replica() const noexcept {
      constexpr std::uint64_t kAgreementsToLearn = 8;
      return !is_retired && (!is_presumed || agreements >= kAgreementsToLearn);
    }
  };

  /// The same for an aggregate and for its members in that step.
  static std::uint64_t aggregate_key(const GlobalRecord& record) noexcept {
    return mix(record.group, record.label.step, record.label.peer);
  }

  Series& series_of(const GlobalRecord& record) {
    Series& series = series_[record.series()];
    series.is_aggregate = record.is_aggregate();
    series.is_derived = record.label.has(kDerived);
    series.is_presumed = record.has_trait(kPresumed);
    return series;
  }

  /// The later of a series' own agreement and that of its aggregate.
  [[nodiscard]] Step latest(const Series& series, Step Series::* which) const {
    const auto aggregate = series_.find(series.aggregate);
    return std::max(series.*which, aggregate == series_.end() ? kNever : aggregate->second.*which);
  }

  void agree(PeerRecords records) {
    const GlobalRecord& first = *records[0];
    const std::uint32_t size = names_.group(first.group).size;
    if (size == 1) return;
    Series& series = series_of(first);
    // An aggregate's id is a hash of its members, so one rank's record is enough to link them.
    const auto aggregate = aggregate_of_.find(aggregate_key(first));
    if (first.label.has(kInAggregate) && aggregate != aggregate_of_.end())
      series.aggregate = aggregate->second;
    if (records.size() < 2) return;
    series.agreed = std::max(series.agreed, first.step());
    series.is_software = false;
    if (!series.is_presumed && records.size() == size) series.is_retired = false;
    ++series.agreements;
    work_.note_agreement(records);
    // Replicas that all went NaN or Inf agree, but nobody should resume from them.
    series.infs = std::min(series.infs, first.totals.inf_count);
    if (records.size() == size && first.totals.nan_count == 0 &&
        first.totals.inf_count == series.infs) {
      series.cleared = std::max(series.cleared, first.step());
    }
  }

  static bool is_setting(PeerRecords records) noexcept {
    return std::ranges::any_of(records, [](auto* record) { return record->label.has(kSetting); });
  }

  /// Takes the records that are about replicas, and are none themselves.
  void take_setting(PeerRecords records, bool are_equal) {
    const GlobalRecord& first = *records[0];
    if (std::ranges::any_of(records, [](auto* record) { return record->has_trait(kRetired); })) {
      series_[first.series()].is_retired = true;
      return;
    }
    if (are_equal) return;
    const Partition sides = partition_by_digest(records);
    if (first.label.has(kDerived)) {
      for (const std::vector<int>& side : std::span(sides).subspan(1)) {
        for (const int rank : side) odd_factors_[mix(first.group, rank)] = first.step();
      }
      return;
    }
    // In a log without hashes of work, this is a record of the learning rates.
    const std::size_t index =
        report_once(records, Grade::kProof, "the ranks update their replicas with other settings");
    findings_.taint({sides.begin() + 1, sides.end()}, index, first.step(), kForever);
  }

  /// Whether two records look equal but for +0 against -0. That changes no sum, and only the
  /// digest's upper bits.
  static bool differ_in_signs_of_zeros(const GlobalRecord& a, const GlobalRecord& b) noexcept {
    if (!has(a.parts & b.parts, Parts::kSketch) || a.totals.zero_count == 0) return false;
    const std::uint32_t sign_bit =
        a.is_aggregate() ? 7 : std::min(31U, 8 * size_of(a.label.dtype) - 1);
    return (a.totals.digest - b.totals.digest) % (std::uint64_t{1} << sign_bit) == 0 &&
           a.totals.zero_count == b.totals.zero_count && a.totals.nan_count == b.totals.nan_count &&
           a.totals.inf_count == b.totals.inf_count &&
           a.totals.moments.sum2 == b.totals.moments.sum2 &&
           std::equal(a.totals.moments.sketch, a.totals.moments.sketch + kSketchSize,
                      b.totals.moments.sketch);
  }

  /// Handles a tensor whose digests differ.
  void differ(PeerRecords records) {
    const GlobalRecord& first = *records[0];
    Series& series = series_of(first);
    if (series.is_presumed && !series.is_replica()) {
      series.is_retired = true;
      return;
    }
    // Prefer the last agreement of all members: the rank that differs may have missed a later one.
    const Step by_all = latest(series, &Series::cleared);
    const Step since = by_all != kNever ? by_all : latest(series, &Series::agreed);
    // If an aggregate never agreed, its members will be reported, with better sites.
    if (series.is_software || (first.is_aggregate() && since == kNever)) return;

    const auto all = [&](auto&& test) { return std::ranges::all_of(records, test); };
    if (all([&](const GlobalRecord* f) {
          return f->totals.digest == first.totals.digest || differ_in_signs_of_zeros(first, *f);
        })) {
      // An aggregate mixes types, so a tiny error can look the same. Its members will tell.
      if (first.is_aggregate()) return;
      report_once(records, Grade::kSuspicion, "the replicas seem equal but for the signs of zeros");
      return agree(records);
    }
    if (!all([&](const GlobalRecord* f) {
          return f->totals.count == first.totals.count && f->label.dtype == first.label.dtype;
        })) {
      series.is_software = true;
      report_once(records, Grade::kProof, "the replicas differ in size or type");
      return;
    }
    // Once every replica holds NaNs, their bits tell nothing more.
    if (all([](const GlobalRecord* f) { return f->totals.nan_count != 0; })) return;

    // Ranks that a known fault has tainted are expected to differ. Only the others can show a new
    // one.
    std::map<std::uint64_t, std::vector<const GlobalRecord*>> classes;
    for (const GlobalRecord* record : records) {
      const FindingSet::Taint* taint = findings_.taint_of(record->rank, since);
      classes[taint != nullptr ? taint->side : 0].push_back(record);
    }
    for (const auto& [side, members] : classes) {
      if (side != 0)
        extend_episodes(members, classes.begin()->second[0], classes.begin()->first == 0);
      if (side == 0 && !digests_agree(members)) compare_teams(members, series, since);
    }
  }

  /// Keeps the taints of `members` active while they differ from `reference`. If a finding names
  /// only an aggregate, it gets the name of the first tensor that differs.
  void extend_episodes(PeerRecords members, const GlobalRecord* reference,
                       bool reference_is_sound) {
    for (const GlobalRecord* record : members) {
      if (reference_is_sound && record->totals.digest == reference->totals.digest) continue;
      FindingSet::Taint& taint = *findings_.taint_of(record->rank, kNever);
      findings_.prolong(taint, record->step());
      FindingSet::Episode& episode = findings_[taint.episode];
      if (!record->is_aggregate() && std::exchange(episode.site_is_aggregate, false))
        episode.finding.site = names_.site(*record);
    }
  }

  /// Looks for a faulty card among the ranks that did equal work, and reports the ranks that differ
  /// after work of their own.
  void compare_teams(PeerRecords records, Series& series, Step since) {
    const std::vector<EqualWork::Team> teams = work_.teams(records);
    if (teams.size() == 1) return split(records, series, since, "");
    const PeerRecords most = teams[0].size() > 1 ? PeerRecords(teams[0]) : records;
    const GlobalRecord& usual = record_of(most, partition_by_digest(most)[0][0]);
    const Step step = usual.step();
    std::vector<int> drifted;
    std::optional<std::string> act;
    bool is_known = false;
    for (const EqualWork::Team& team : std::span(teams).subspan(teams[0].size() > 1 ? 1 : 0)) {
      for (const GlobalRecord* record : team) {
        if (record->totals.digest == usual.totals.digest) continue;
        drifted.push_back(static_cast<int>(record->rank));
        is_known = is_known || work_.has_drifted(record->rank);
        if (!act && !work_.has_drifted(record->rank))
          act = work_.difference(record->rank, usual.rank, since, step);
      }
    }
    if (teams[0].size() == 1 && !act && !is_known && !work_.has_drifted(usual.rank)) {
      return split(records, series, since,
                   "; the program has written it from data that is not compared, so no GPU is "
                   "charged");
    }
    if (!drifted.empty() && !series.is_presumed)
      report_drift(records, since, std::move(drifted), act.value_or(""));
    for (const EqualWork::Team& team : teams) {
      if (!digests_agree(team)) split(team, series, since, "");
    }
  }

  /// Charges software with the ranks that differ after work of their own, once for each rank.
  void report_drift(PeerRecords records, Step since, std::vector<int> ranks, std::string act) {
    const GlobalRecord& first = *records[0];
    findings_.explain_anomalies(first.step(), first.step());
    std::erase_if(ranks, [&](int rank) {
      return first.has_trait(kIsolated) && work_.has_drifted(static_cast<std::uint32_t>(rank));
    });
    if (ranks.empty()) return;
    const Partition sides = partition_by_digest(records);
    if (follows_from_another(records, sides, since)) return;
    if (act.empty())
      act = fmt::format("{} ran other ops or constants on it than the rest", describe(ranks));
    Finding finding =
        finding_at(first, names_.site(first), Check::kReplica, Grade::kProof, Component::kSoftware);
    finding.sides = sides;
    finding.detail =
        fmt::format("the replicas differ after unequal work: {}; {}", act, describe(sides));
    const std::size_t index = findings_.report(mix(ranks[0]), std::move(finding),
                                               std::min(cleared_before_round(), first.step() - 1));
    for (const int rank : ranks) {
      work_.note_drift(static_cast<std::uint32_t>(rank));
      if (!first.has_trait(kIsolated)) findings_.taint({{rank}}, index, first.step(), first.step());
    }
  }

  /// Reports a difference among untainted ranks. `since` is the step of their last agreement. An
  /// `excuse` is a reason to charge no GPU.
  void split(PeerRecords records, Series& series, Step since, std::string_view excuse) {
    const GlobalRecord& first = *records[0];
    const Partition sides = partition_by_digest(records);
    const bool alone = is_one_against_rest(sides, names_.group(first.group).size);
    const bool most_differ = sides.size() > 2 && 2 * sides[0].size() < records.size();
    const bool every_pair = two_way_splits_.contains(first.name) && two_way_splits_[first.name] > 1;
    if (series.is_presumed && (most_differ || every_pair)) {
      series.is_retired = true;
      return;
    }
    const bool is_equal_work = first.has_trait(kWorkIsSeen) && excuse.empty();
    if (!is_equal_work && names_.last_skew != kNever && names_.last_skew >= since) {
      series.is_software = true;
      report_once(records, Grade::kProof,
                  "the ranks disagree on the step, so their replicas have had different numbers of "
                  "updates");
      return;
    }
    if (follows_from_another(records, sides, since)) return;
    // A computed NaN reaches replicas unevenly, and has its own finding.
    if (!alone && last_non_finite_ >= std::max<Step>(since, 0) &&
        !std::ranges::all_of(records, &GlobalRecord::is_finite)) {
      return;
    }
    if (!alone && (since == kNever || most_differ || every_pair)) {
      series.is_software = true;
      if (first.is_aggregate()) return;
      report_once(records, Grade::kProof,
                  since == kNever ? "the replicas have differed from the start, as after "
                                    "different seeds or a missing reduction"
                                  : "most replicas drifted apart at once, as after a missing "
                                    "reduction or a non-deterministic update");
      return;
    }

    Finding finding =
        finding_at(first, names_.site(first), Check::kReplica, Grade::kProof, Component::kUnplaced);
    finding.sides = sides;
    finding.detail =
        fmt::format("the replicas differ{}: {}", distance(records, sides), describe(sides));
    if (alone) {
      finding.rank = sides[1][0];
      if (since == kNever) {
        finding.detail += "; they never agreed, so the rank may have been set up differently";
      } else if (!received_the_same(records, sides[1][0], since)) {
        finding.detail += kReceiptsUnchecked;
      } else if (!excuse.empty()) {
        finding.detail += excuse;
      } else if (has_odd_factor(first.group, sides[1][0], since)) {
        finding.detail +=
            "; its update had another factor than the others', as from clipping, and its program "
            "or its GPU may be why";
      } else if (!series.is_presumed) {
        finding.component = Component::kGpu;
        if (!first.has_trait(kWorkIsSeen))
          finding.detail +=
              "; writes are not seen, so the charge rests on all ranks running the same updates";
      }
    }
    if (series.is_presumed) {
      finding.grade = Grade::kSuspicion;
      finding.detail += "; they had agreed, but their gradient was not seen to be reduced";
    }
    const std::size_t known = findings_.all().size();
    const std::size_t index = findings_.report(alone ? 0 : first.group, std::move(finding),
                                               std::min(cleared_before_round(), first.step() - 1));
    if (index == known) findings_[index].site_is_aggregate = first.is_aggregate();
    if (first.label.one_in != 0) findings_[index].set_sampled(checks_per_step(tally_));
    findings_.taint({sides.begin() + 1, sides.end()}, index, first.step(), first.step());
  }

  /// Whether a tainted rank feeds only some of these ranks, as a tensor-parallel rank feeds only
  /// its own model replica. If so, the minority joins that rank's episode.
  bool follows_from_another(PeerRecords records, const Partition& sides, Step since) {
    if (!findings_.has_taints_since(since)) return false;
    return names_.any_uneven_sender(records, [&](std::uint32_t rank) {
      const FindingSet::Taint* cause = findings_.taint_of(rank, since);
      if (cause == nullptr) return false;
      const Step step = records[0]->step();
      findings_.taint({sides.begin() + 1, sides.end()}, cause->episode, step,
                      std::max(step, cause->last_active));
      return true;
    });
  }

  [[nodiscard]] bool has_odd_factor(std::uint64_t group, int rank, Step since) const {
    const auto found = odd_factors_.find(mix(group, rank));
    return found != odd_factors_.end() && found->second > since;
  }

  /// Whether transport is ruled out: all that `rank` received was verified, and no record was
  /// dropped.
  [[nodiscard]] bool received_the_same(PeerRecords records, int rank, Step since) const {
    return names_.received_data_verified(records[0]->group, static_cast<std::uint32_t>(rank), since,
                                         records[0]->step()) &&
           std::ranges::all_of(records, [&](const GlobalRecord* record) {
             return state_.by_rank[record->rank]->last_dropped_step() < since;
           });
  }

  /// Text on how far apart the two largest sides are. Empty if that is unknown.
  [[nodiscard]] std::string distance(PeerRecords records, const Partition& sides) const {
    const GlobalRecord& a = record_of(records, sides[0][0]);
    const GlobalRecord& b = record_of(records, sides[1][0]);
    if (!has(a.parts & b.parts, Parts::kSketch)) return "";
    if (!a.is_finite() || !b.is_finite()) return ", with NaN or Inf";
    // Exact distances are from one reference member. If a side's is 0, the other's is the answer.
    const auto from_a = exact_distances_.find(mix(a.name, a.group, a.rank));
    const auto from_b = exact_distances_.find(mix(b.name, b.group, b.rank));
    if (from_a != exact_distances_.end() && from_b != exact_distances_.end() &&
        (from_a->second == 0) != (from_b->second == 0)) {
      return fmt::format(" by an L2 distance of exactly {:.6g}", from_a->second + from_b->second);
    }
    const Distance d = sketch_distance(a.totals.moments, b.totals.moments);
    return fmt::format(" by an L2 distance of {} {:.2g} (norm {:.3g})",
                       d.below_floor ? "less than" : "about", d.value, l2_norm(a.totals.moments));
  }

  /// One finding for each software cause, however many sites and steps show it.
  std::size_t report_once(PeerRecords records, Grade grade, std::string_view cause) {
    if (const auto found = software_causes_.find(cause); found != software_causes_.end())
      return found->second;
    Finding finding = finding_at(*records[0], names_.site(*records[0]), Check::kReplica, grade,
                                 Component::kSoftware);
    finding.sides = partition_by_digest(records);
    finding.detail = fmt::format("{}: {}", cause, describe(finding.sides));
    return software_causes_[cause] =
               findings_.report(hash_text(cause), std::move(finding),
                                std::min(cleared_before_round(), records[0]->step() - 1));
  }

  /// `cleared()`, computed at most once in a round.
  Step cleared_before_round() {
    if (!cleared_before_round_) cleared_before_round_ = cleared();
    return *cleared_before_round_;
  }

  /// Forgets the aggregates that no tensor refers to. Otherwise they would pile up.
  void prune() {
    std::set<std::uint64_t> in_use;
    for (const auto& [key, series] : series_) in_use.insert(series.aggregate);
    std::erase_if(series_, [&](const auto& entry) {
      return entry.second.is_aggregate && !in_use.contains(entry.first);
    });
    size_after_prune_ = series_.size();
  }

  Step last_non_finite_ = kNever;  ///< The last step in which a rank computed NaN or Inf.
  std::unordered_map<std::uint64_t, Series> series_;
  std::unordered_map<std::uint64_t, std::uint64_t> aggregate_of_;
  std::unordered_map<std::uint64_t, int> two_way_splits_;  ///< In this round, by name.
  std::unordered_map<std::uint64_t, double> exact_distances_;
  std::map<std::string_view, std::size_t> software_causes_;
  std::optional<Step> cleared_before_round_;
  EqualWork work_{state_.world_size};
  /// By group and rank, the last step in which its update had a factor that most had not.
  std::unordered_map<std::uint64_t, Step> odd_factors_;
  std::size_t size_after_prune_ = 0;
  Tally tally_;
};

}  // namespace sdcwatch::detail
