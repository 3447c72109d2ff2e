#pragma once

// Reads one rank's log for the judge.

#include <memory>
#include <sdcwatch/judge/detail/input/global_names.hpp>
#include <sdcwatch/judge/detail/verdict/overhead.hpp>
#include <utility>

namespace sdcwatch::detail {

/// A position in one rank's log. `fill` reads a step's records, and `consume` drops them once they
/// are judged. From all other entries, it keeps what the checks ask about the rank.
class RankCursor {
 public:
  /// A group's global id, and this rank's index in it.
  struct Membership {
    std::uint64_t id;
    std::uint32_t member;
  };

  /// A step of more than `max_records` records is read in batches.
  RankCursor(Identity identity, std::unique_ptr<EntrySource> source, std::size_t max_records,
             bool has_journal)
      : identity_(std::move(identity)),
        source_(std::move(source)),
        max_records_(max_records),
        has_journal_(has_journal) {}

  /// Reads to the end of `step`, or of a batch. False if the judge must wait for the log to grow.
  bool fill(Step step, bool live, GlobalNames& names) {
    Entry entry;
    while (!ended_ && last_ended_ < step && !full()) {
      const EntrySource::Status status = source_->next(entry, live);
      is_at_end_ = status != EntrySource::Status::kEntry;
      if (status == EntrySource::Status::kNotYet) return lagging_;
      if (status == EntrySource::Status::kEnd) {
        ended_ = true;
        for (const auto& [index, group] : groups_) names.leave(group.id);
      } else {
        std::visit([&](const auto& typed) { accept(typed, names); }, entry);
      }
    }
    lagging_ = false;
    return true;
  }

  /// If this rank has not ended `step`, lets the others be judged without it until it catches up.
  void stop_waiting(Step step) noexcept {
    if (ended_ || last_ended_ >= step || full()) return;
    lagging_ = true;
    fell_behind_ = std::min(fell_behind_, step);
  }

  /// Drops the records up to `step`, and returns the next step for which this rank may have any.
  Step consume(Step step) {
    const bool more_of_this_step = full() && last_ended_ < step;
    const std::size_t erased =
        std::erase_if(records_, [&](const GlobalRecord& f) { return f.step() <= step; });
    if (more_of_this_step && erased != 0) return step;
    Step next = last_ended_ > step             ? last_ended_
                : ended_ || lagging_ || full() ? kForever
                                               : step + 1;
    for (const GlobalRecord& record : records_) next = std::min(next, record.step());
    return next;
  }

  /// Each check comes with the rate of its like at the time when it was logged.
  [[nodiscard]] std::vector<std::pair<CheckEntry, double>> take_checks() noexcept {
    return std::exchange(checks_, {});
  }
  [[nodiscard]] std::vector<CheckpointEntry> take_checkpoints() noexcept {
    return std::exchange(checkpoints_, {});
  }
  [[nodiscard]] std::vector<KernelEntry> take_kernels() noexcept {
    return std::exchange(kernels_, {});
  }
  [[nodiscard]] std::vector<CallDigest> take_calls() noexcept { return std::exchange(calls_, {}); }
  [[nodiscard]] std::vector<ActEntry> take_acts() noexcept { return std::exchange(acts_, {}); }
  [[nodiscard]] std::vector<OnsetEntry> take_onsets() noexcept {
    return std::exchange(onsets_, {});
  }
  /// The first that names SMs, or else the latest.
  [[nodiscard]] const std::optional<SmEntry>& sms() const noexcept { return sms_; }
  /// The latest timestamp that has been read.
  [[nodiscard]] const Timestamp& timestamp() const noexcept { return timestamp_; }
  /// Null unless the latest timing that has been read is of `step`.
  [[nodiscard]] const StepTiming* timing_of(Step step) const noexcept {
    return timing_ && static_cast<Step>(timing_->step) == step ? &*timing_ : nullptr;
  }
  /// The latest heartbeat. Null if a step has ended since.
  [[nodiscard]] const Heartbeat* heartbeat() const noexcept {
    return heartbeat_ ? &*heartbeat_ : nullptr;
  }
  /// The longest stall from which the rank has recovered.
  [[nodiscard]] std::uint64_t longest_stall_ms() const noexcept { return longest_stall_ms_; }
  [[nodiscard]] bool is_saving() const noexcept { return is_saving_; }
  /// Whether all that the rank has written so far has been read.
  [[nodiscard]] bool is_at_end() const noexcept { return is_at_end_; }
  /// Whether the log may have lost its end, so that its silence does not show that the rank
  /// stopped.
  [[nodiscard]] bool may_lack_tail() const noexcept {
    return drops_.contains(DropCause::kWriteFailed) || drops_.contains(DropCause::kMissingSegment);
  }
  [[nodiscard]] const std::map<std::uint32_t, Membership>& memberships() const noexcept {
    return groups_;
  }
  /// By the log's own index of the group. Null if the log has not declared it.
  [[nodiscard]] const Membership* membership(std::uint32_t index) const noexcept {
    const auto found = groups_.find(index);
    return found != groups_.end() ? &found->second : nullptr;
  }
  /// The rank's coverage by recomputation, or by activation checkpointing. Only a sample is tried,
  /// so the reachable count is an estimate: operations outside CUDA graphs x (checked / picked).
  [[nodiscard]] Tally verify_tally(bool checkpointing) const noexcept {
    const VerifyStats& all = verify_stats_[checkpointing ? 1 : 0];
    const std::uint64_t hooked = all.seen - std::min(all.seen, all.graphed);
    const std::uint64_t checked = std::min({all.checked, all.picked, hooked});
    const double share =
        all.picked == 0 ? 1 : static_cast<double>(checked) / static_cast<double>(all.picked);
    return {all.seen,
            std::max(checked, static_cast<std::uint64_t>(share * static_cast<double>(hooked))),
            checked};
  }

  /// The first `check_rate` that was not 0, or else 0.
  [[nodiscard]] double first_check_rate(bool checkpointing) const noexcept {
    return first_check_rates_[checkpointing ? 1 : 0];
  }

  [[nodiscard]] std::optional<Overhead> overhead() const {
    return overhead_.of_rank(identity_.rank);
  }

  [[nodiscard]] double seconds() const noexcept { return overhead_.seconds(); }

  [[nodiscard]] const Identity& identity() const noexcept { return identity_; }
  [[nodiscard]] const std::vector<GlobalRecord>& records() const noexcept { return records_; }
  [[nodiscard]] const std::map<DropCause, Drop>& drops() const noexcept { return drops_; }
  /// What the rank said that it does not record, and since which step.
  [[nodiscard]] const std::map<std::string, Step>& unwatched() const noexcept { return unwatched_; }
  /// Whether the source has no more entries.
  [[nodiscard]] bool ended() const noexcept { return ended_; }
  /// Whether the rank closed its log in an orderly way.
  [[nodiscard]] bool closed() const noexcept { return closed_; }
  [[nodiscard]] bool has_crashed() const noexcept { return has_crashed_; }
  [[nodiscard]] bool has_trained_without_a_step() const noexcept {
    return closed_ && !has_crashed_ && has_gradients_ && last_ended_ == kNever;
  }
  [[nodiscard]] bool lagging() const noexcept { return lagging_; }
  /// The first step that was judged without this rank, or `kForever`.
  [[nodiscard]] Step fell_behind() const noexcept { return fell_behind_; }
  [[nodiscard]] Step first_step() const noexcept { return first_step_; }
  /// Unlike `first_step`, it includes the steps that the size cap has removed.
  [[nodiscard]] Step first_step_written() const noexcept {
    const auto removed = drops_.find(DropCause::kSizeCap);
    return removed != drops_.end() ? static_cast<Step>(removed->second.first_step) : first_step_;
  }
  /// The last step that the rank began. Collectives after a finished job's last step, such as a
  /// checkpoint's, do not count as a new one.
  [[nodiscard]] Step last_step() const noexcept {
    return closed_ && last_ended_ != kNever ? std::max(last_ended_, last_trained_) : last_step_;
  }
  [[nodiscard]] Step last_ended_step() const noexcept { return last_ended_; }
  [[nodiscard]] Step last_recorded_step() const noexcept { return last_recorded_; }
  [[nodiscard]] Step last_unscanned_step() const noexcept { return last_unscanned_; }
  /// The last step in which a gradient was read only in part.
  [[nodiscard]] Step last_sampled_step() const noexcept { return last_sampled_; }
  /// Whether all that the rank recorded in `step` has been read.
  [[nodiscard]] bool has_all_of(Step step) const noexcept {
    return (last_ended_ >= step || closed_) && last_step_ >= step && last_dropped_ < step;
  }
  /// The last step of which any record was dropped.
  [[nodiscard]] Step last_dropped_step() const noexcept { return last_dropped_; }

 private:
  static constexpr std::size_t kMaxUnwatched = 16;

  [[nodiscard]] bool full() const noexcept {
    return records_.size() >= max_records_ ||
           checks_.size() + checkpoints_.size() + kernels_.size() + calls_.size() + acts_.size() >=
               max_records_;
  }

  /// How many operations the rank has checked in a step so far, on average. A layer's two forward
  /// passes are half of its work, and as much again is assumed to be outside the layers. A fault
  /// may keep to the large operations, which are about one in four.
  [[nodiscard]] double check_rate(bool checkpointing) const noexcept {
    const VerifyStats& all = verify_stats_[checkpointing ? 1 : 0];
    if (all.checked == 0) return 0;
    // A drain that is behind logs the counts of many steps before their first record.
    const Step first = std::min(first_step_, first_counted_);
    const auto per_step = [&](const VerifyStats& stats, std::uint64_t count) {
      const auto last = static_cast<Step>(stats.step);
      return static_cast<double>(count) / static_cast<double>(last - std::min(last, first) + 1);
    };
    const double checks = per_step(all, all.checked);
    if (!checkpointing) return checks;
    const double share = checks / std::max(checks, per_step(all, all.seen));
    return std::max(checks, share * per_step(verify_stats_[0], verify_stats_[0].seen) / 16);
  }

  void accept(const Record& record, GlobalNames& names) {
    const Label& label = record.label;
    const auto step = static_cast<Step>(label.step);
    first_step_ = std::min(first_step_, step);
    last_step_ = std::max(last_step_, step);
    if (label.kind == Kind::kStep) {
      last_ended_ = std::max(last_ended_, step);
      is_saving_ = false;
      drop_heartbeat();
      return;
    }
    if (label.kind == Kind::kLoss) return;
    if (is_statistic(label.kind) || label.kind == Kind::kReplica)
      last_trained_ = std::max(last_trained_, step);
    if (label.kind != Kind::kUnwatched) last_recorded_ = std::max(last_recorded_, step);
    has_gradients_ = has_gradients_ || label.kind == Kind::kGradient;
    if (label.has(kScaled)) identity_.loss_scaling = true;
    if (label.kind == Kind::kGradient && label.one_in != 0)
      last_sampled_ = std::max(last_sampled_, step);
    if (label.kind == Kind::kUnscanned && !label.has(kUnlogged))
      last_unscanned_ = std::max(last_unscanned_, unscanned_until(label));
    const auto group = groups_.find(label.group);
    const std::uint64_t name =
        is_named(label) && label.site < name_ids_.size() ? name_ids_[label.site] : 0;
    if (group == groups_.end() || (is_named(label) && name == 0)) {
      return add_drop(
          {DropCause::kDamaged, 0, label.step, label.step});  // Its definition was lost.
    }
    if (label.kind == Kind::kUnwatched) {
      if (unwatched_.size() < kMaxUnwatched) unwatched_.try_emplace(names.name(name), step);
      return;
    }
    records_.push_back({label, record.result.totals, record.factor, group->second.id, name,
                        identity_.rank, group->second.member, mean_log2(record.result),
                        record.result.parts, 0});
  }

  void accept(const NameEntry& entry, GlobalNames& names) {
    if (entry.index >= name_ids_.size()) name_ids_.resize(std::size_t{entry.index} + 1);
    if (name_ids_[entry.index] == 0) name_ids_[entry.index] = names.add(entry);
  }

  void accept(const GroupEntry& entry, GlobalNames& names) {
    if (groups_.try_emplace(entry.index, Membership{entry.id, entry.member}).second)
      names.add(entry, identity_.rank);
  }

  void accept(const CheckEntry& check, GlobalNames& /*names*/) {
    const double of_all = check_rate(check.method == CheckMethod::kCheckpoint);
    checks_.emplace_back(check, check.checks_per_step > 0 ? check.checks_per_step : of_all);
  }

  void accept(const CheckpointEntry& checkpoint, GlobalNames& /*names*/) {
    if (!has_journal_) checkpoints_.push_back(checkpoint);
    is_saving_ = checkpoint.state == Saving::kBegun;
  }

  void accept(const StepTiming& timing, GlobalNames& /*names*/) { timing_ = timing; }

  void accept(const Heartbeat& heartbeat, GlobalNames& /*names*/) {
    if (heartbeat_ && heartbeat.still_ms < heartbeat_->still_ms) drop_heartbeat();
    heartbeat_ = heartbeat;
  }

  /// Called when the rank has moved on, so that its last heartbeat no longer says where it is.
  void drop_heartbeat() noexcept {
    if (heartbeat_ && !heartbeat_->has_failed)
      longest_stall_ms_ = std::max(longest_stall_ms_, heartbeat_->still_ms);
    heartbeat_.reset();
  }

  void accept(const VerifyStats& stats, GlobalNames& /*names*/) {
    VerifyStats& all = verify_stats_[stats.checkpointing ? 1 : 0];
    for (const auto count :
         {&VerifyStats::seen, &VerifyStats::graphed, &VerifyStats::picked, &VerifyStats::checked})
      all.*count = std::min(all.*count + stats.*count, kMaxCount);
    all.step = std::max(all.step, stats.step);
    first_counted_ = std::min(first_counted_, static_cast<Step>(stats.step));
    if (double& first = first_check_rates_[stats.checkpointing ? 1 : 0]; first == 0)
      first = check_rate(stats.checkpointing);
    if (stats.checked != 0)
      last_recorded_ = std::max(last_recorded_, static_cast<Step>(stats.step));
  }

  void accept(const OverheadEntry& entry, GlobalNames& /*names*/) { overhead_.add(entry); }
  void accept(const KernelEntry& entry, GlobalNames& /*names*/) { kernels_.push_back(entry); }
  void accept(const CallDigest& call, GlobalNames& /*names*/) { calls_.push_back(call); }
  void accept(const SmEntry& sms, GlobalNames& /*names*/) {
    if (!sms_ || !sms_->names_sms()) sms_ = sms;
  }
  void accept(const OnsetEntry& onset, GlobalNames& /*names*/) { onsets_.push_back(onset); }
  void accept(const ActEntry& act, GlobalNames& /*names*/) { acts_.push_back(act); }
  void accept(const Timestamp& moment, GlobalNames& /*names*/) { timestamp_ = moment; }
  void accept(const Drop& drop, GlobalNames& /*names*/) { add_drop(drop); }
  void accept(const Trailer& trailer, GlobalNames& /*names*/) {
    closed_ = trailer.closed;
    has_crashed_ = trailer.has_crashed;
  }
  static void accept(const WeightsEntry& /*weights*/, GlobalNames& /*names*/) {}
  static void accept(const Header& /*header*/, GlobalNames& /*names*/) {}

  void add_drop(const Drop& drop) {
    const auto [total, is_new] = drops_.try_emplace(drop.cause, drop);
    if (!is_new) total->second.widen(drop);
    last_dropped_ = std::max(last_dropped_, static_cast<Step>(drop.last_step));
  }

  static float mean_log2(const ScanResult& result) noexcept {
    if (!has(result.parts, Parts::kHistogram)) return 0;
    double count = 0;
    double sum = 0;
    for (std::uint32_t bin = 0; bin < kHistogramBins; ++bin) {
      count += static_cast<double>(result.histogram[bin]);
      sum += static_cast<double>(result.histogram[bin]) * 2 * bin;
    }
    return count == 0 ? 0 : static_cast<float>(sum / count);
  }

  Identity identity_;
  std::unique_ptr<EntrySource> source_;
  std::size_t max_records_;
  bool has_journal_;  ///< The saves are read from there, and not from the log.
  std::vector<std::uint64_t> name_ids_;
  std::map<std::uint32_t, Membership> groups_;
  std::vector<GlobalRecord> records_;
  std::vector<std::pair<CheckEntry, double>> checks_;
  std::vector<CheckpointEntry> checkpoints_;
  std::vector<KernelEntry> kernels_;
  std::vector<CallDigest> calls_;
  std::vector<ActEntry> acts_;
  std::vector<OnsetEntry> onsets_;
  std::optional<SmEntry> sms_;
  VerifyStats verify_stats_[2];
  double first_check_rates_[2] = {};
  OverheadTally overhead_;
  Timestamp timestamp_;
  std::optional<StepTiming> timing_;
  std::optional<Heartbeat> heartbeat_;
  std::uint64_t longest_stall_ms_ = 0;
  std::map<DropCause, Drop> drops_;
  std::map<std::string, Step> unwatched_;
  Step first_step_ = kForever;
  Step first_counted_ = kForever;  ///< The first step with `VerifyStats`.
  Step last_step_ = kNever;
  Step last_ended_ = kNever;
  Step last_recorded_ = kNever;
  Step last_trained_ = kNever;  ///< The last step with a gradient, an activation or a replica.
  Step last_unscanned_ = kNever;
  Step last_sampled_ = kNever;
  Step last_dropped_ = kNever;
  Step fell_behind_ = kForever;
  bool ended_ = false;
  bool closed_ = false;
  bool has_crashed_ = false;
  bool has_gradients_ = false;
  bool lagging_ = false;
  bool is_saving_ = false;
  bool is_at_end_ = false;
};

/// One rank's log, from any source.
struct RankLog {
  Identity identity;
  std::unique_ptr<EntrySource> source;
  bool has_journal = false;
};

/// A cursor for each log. Together they hold at most about 450 MiB of records.
inline std::vector<RankCursor> make_cursors(std::vector<RankLog> logs) {
  const std::size_t max_records = std::clamp<std::size_t>((2 << 20) / logs.size(), 128, 1 << 16);
  std::vector<RankCursor> cursors;
  cursors.reserve(logs.size());
  for (RankLog& log : logs)
    cursors.emplace_back(std::move(log.identity), std::move(log.source), max_records,
                         log.has_journal);
  return cursors;
}

}  // namespace sdcwatch::detail
