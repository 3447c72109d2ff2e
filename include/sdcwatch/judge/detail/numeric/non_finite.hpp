#pragma once

// Traces NaN and Inf to their origin.

#include <sdcwatch/judge/detail/attempt_check.hpp>

namespace sdcwatch::detail {

/// Suspects the one rank that computed NaN or Inf before it had received any. If no rank stands
/// alone, it reports the NaN once, against the software or as unplaced.
class NonFiniteCheck final : public AttemptCheck {
 public:
  using AttemptCheck::AttemptCheck;

  void judge_round(const Round& round) override {
    std::vector<const GlobalRecord*> records = round.notable;
    std::erase_if(records, [](const GlobalRecord* record) { return !is_scan(record->label.kind); });
    std::ranges::sort(records, {}, [](const GlobalRecord* record) {
      return std::tuple(record->label.step, record->label.order, record->rank);
    });
    learn_masks(records);
    // A rank is an origin if its first non-finite record is of a tensor that it computed itself.
    std::set<std::uint32_t> explained;
    std::vector<const GlobalRecord*> origins;
    std::vector<const GlobalRecord*> overflows;
    const GlobalRecord* first_nan = nullptr;
    for (const GlobalRecord* record : records) {
      if (record->is_aggregate() ||
          (record->totals.nan_count == 0 && masks_.contains(record->series())))
        continue;
      const Kind kind = record->label.kind;
      // In fp16 a forward pass overflows on some batches too, and the scaler skips that step.
      const bool is_scaled =
          state_.by_rank[record->rank]->identity().loss_scaling && kind != Kind::kReplica;
      const bool made_here = record->is_computed_locally() || kind == Kind::kReplica;
      if (!is_scaled && made_here && record->totals.nan_count != 0 && first_nan == nullptr)
        first_nan = record;
      if (is_scaled) note_scaled(*record);
      if (explained.insert(record->rank).second && record->is_computed_locally())
        (is_scaled ? overflows : origins).push_back(record);
    }
    if (overflows.size() == 1) count_overflow(*overflows[0]);

    const GlobalRecord* first = origins.empty() ? first_nan : origins[0];
    if (first == nullptr) return;
    if (streak_start_ == kNever || first->step() > streak_end_ + 1) {
      streak_start_ = first->step();
      is_from_forward_ = first->label.kind == Kind::kActivation;
      streak_explained_ = findings_.explains_anomaly_at(streak_start_);
      if (!streak_explained_ && origins.size() == 1 && state_.world_size > 1)
        report_origin(*first, "made NaN or Inf before it had received any");
    }
    streak_end_ = std::max(streak_end_, first->step());
    // Inf on many ranks is an overflow that may pass. NaN on many ranks is reported only once.
    if (first_nan == nullptr || std::exchange(streak_explained_, true) ||
        std::exchange(reported_, true))
      return;
    const bool may_be_missed =
        state_.world_size > 1 && std::ranges::any_of(cursors_, [&](const RankCursor& cursor) {
          return is_recent(std::max(cursor.last_sampled_step(), cursor.last_unscanned_step()),
                           streak_start_);
        });
    Finding finding =
        finding_for(*first_nan, may_be_missed ? Component::kUnplaced : Component::kSoftware);
    finding.first_step = static_cast<std::uint64_t>(streak_start_);
    finding.detail =
        "NaNs appeared, but no single rank had them first; look at the data and the model";
    if (may_be_missed)
      finding.detail +=
          "; gradients or collectives were sampled, so the first NaN may have been missed";
    findings_[findings_.report(kKey, std::move(finding), streak_start_ - 1)].may_be_in_weights =
        is_from_forward_;
  }

 private:
  static constexpr std::uint64_t kKey = hash_text("non-finite");

  /// Whether a NaN that arrived unscanned in step `unseen` can surface `now`. It can lie for some
  /// steps in a weight that few batches use, such as a rare token's.
  static bool is_recent(Step unseen, Step now) noexcept {
    constexpr Step kDormantSteps = 64;
    return unseen != kNever && unseen >= now - kDormantSteps;
  }

  [[nodiscard]] Finding finding_for(const GlobalRecord& record, Component component) const {
    return finding_at(record, names_.site(record), Check::kStatistics, Grade::kSuspicion,
                      component);
  }

  /// Names the rank only if its own evidence of that step is complete, and that of half the ranks.
  void report_origin(const GlobalRecord& record, std::string_view what) {
    const RankCursor& own = *state_.by_rank[record.rank];
    const auto complete_peers =
        static_cast<std::size_t>(std::ranges::count_if(cursors_, [&](const RankCursor& cursor) {
          return &cursor != &own && cursor.has_all_of(record.step()) &&
                 cursor.last_recorded_step() >= record.step();
        }));
    const bool alone =
        2 * complete_peers >= state_.world_size && own.last_dropped_step() < record.step();
    const bool saw_all = !is_recent(own.last_unscanned_step(), record.step());
    Finding finding =
        finding_for(record, alone && saw_all ? Component::kGpu : Component::kUnplaced);
    if (alone) finding.rank = static_cast<int>(record.rank);
    finding.sides = {{static_cast<int>(record.rank)}};
    finding.detail =
        fmt::format("rank {} {}{}", record.rank, what,
                    !alone     ? "; evidence is missing, so other ranks may have done so too"
                    : !saw_all ? "; not all that it received was scanned"
                               : ", and no other rank did");
    findings_.report(kKey, std::move(finding), record.step() - 1);
    streak_explained_ = reported_ = true;
  }

  /// Takes NaN or Inf under a loss scaler, and reports it if it lasts. No scale is applied to a
  /// forward pass, and after 64 halvings none makes a gradient overflow.
  void note_scaled(const GlobalRecord& record) {
    const bool is_forward = record.label.kind == Kind::kActivation;
    if (is_forward ? record.totals.nan_count == 0 : record.label.kind != Kind::kGradient) return;
    Streak& streak = scaled_[is_forward ? 0 : 1];
    if (streak.steps == 0 || record.step() > streak.last + 1) streak = {record, kNever, 0};
    if (std::exchange(streak.last, record.step()) == record.step()) return;
    const Step patience = is_forward ? 8 : 64;
    const Step start = streak.first.step();
    if (++streak.steps != patience || findings_.explains_anomaly_at(start) ||
        std::exchange(reported_, true))
      return;
    Finding finding = finding_for(
        streak.first, state_.world_size > 1 ? Component::kUnplaced : Component::kSoftware);
    finding.detail = fmt::format(
        "{} in {} steps in a row, which the loss scaler cannot explain",
        is_forward ? "the forward pass gave NaN" : "gradients were NaN or Inf", patience);
    findings_[findings_.report(kKey, std::move(finding), start - 1)].may_be_in_weights = is_forward;
  }

  /// Takes a step in which only one rank overflowed under a loss scaler. The scaler halves its
  /// scale at each overflow, so a healthy rank does not do that for long.
  void count_overflow(const GlobalRecord& record) {
    constexpr Step kInARow = 8;
    if (!first_overflow_ || first_overflow_->rank != record.rank ||
        record.step() > last_overflow_ + 1)
      first_overflow_ = record;
    const bool is_new_step = std::exchange(last_overflow_, record.step()) != record.step();
    if (is_new_step && record.step() + 1 - first_overflow_->step() == kInARow &&
        !findings_.explains_anomaly_at(first_overflow_->step())) {
      report_origin(*first_overflow_, "overflowed in 8 steps in a row");
    }
  }

  /// Learns the activations in which several ranks hold Inf at once. Those are masks, and are
  /// ignored.
  void learn_masks(const std::vector<const GlobalRecord*>& records) {
    std::map<std::uint64_t, std::uint32_t> first_rank;
    for (const GlobalRecord* record : records) {
      if (record->totals.nan_count != 0 || record->label.kind != Kind::kActivation ||
          record->is_aggregate())
        continue;
      if (first_rank.try_emplace(record->series(), record->rank).first->second != record->rank)
        masks_.insert(record->series());
    }
  }

  struct Streak {
    GlobalRecord first;
    Step last;
    Step steps;
  };

  std::set<std::uint64_t> masks_;
  Streak scaled_[2] = {};       ///< In activations, and in gradients.
  Step streak_start_ = kNever;  ///< Of the latest streak of steps with NaN or Inf in each.
  Step streak_end_ = kNever;
  bool is_from_forward_ = false;  ///< That streak began in an activation.
  bool streak_explained_ = false;
  bool reported_ = false;
  std::optional<GlobalRecord> first_overflow_;  ///< The first of one rank's overflows in a row.
  Step last_overflow_ = kNever;
};

}  // namespace sdcwatch::detail
