#pragma once

// Keeps the log within its bytes per step. When a step has too many records, those of one kind
// and group merge into one *fold*, which is always written, and the records themselves take turns.

#include <bit>
#include <map>
#include <sdcwatch/evidence/codec.hpp>
#include <sdcwatch/monitor/detail/record/name_table.hpp>
#include <tuple>
#include <vector>

namespace sdcwatch::detail {

class Aggregator {
 public:
  Aggregator(const NameTable& catalog, std::uint64_t bytes_per_step)
      : catalog_(catalog), budget_(static_cast<double>(bytes_per_step)) {}

  /// Calls `write(const Record&)` for what goes into the log. `group` is the record's.
  template <class Write>
  void add(const Record& record, const GroupEntry& group, Write&& write) {
    const Label& label = record.label;
    if (label.kind == Kind::kStep) end_step(label.step, write);
    if (label.kind > Kind::kOutput || (label.flags & kSetting) != 0) return write(record);

    demand_ += static_cast<double>(stored_bytes(record));
    const bool first_sight = is_named(label) && learn_name(label);
    const std::uint64_t identity = is_named(label)
                                       ? mix(names_[label.site].hash, label.sequence)
                                       : mix(group.id, label.sequence, label.graph_launch);
    // The root of a broadcast takes part in the fold of the outputs with what it sent.
    const bool root = label.operation == Operation::kBroadcast && label.peer == group.member;
    const Kind kind = root ? Kind::kOutput : label.kind;
    const bool foldable = root ? label.kind == Kind::kInput : can_fold(record);
    const std::uint32_t part = kind == Kind::kReplica ? label.peer : 0;
    Fold& fold = folds_[{label.step, label.group, kind, label.operation, foldable, part}];
    if (foldable) fold.add(record, kind, identity);
    const bool is_replica = foldable && kind == Kind::kReplica;
    fold.has_new_replica = fold.has_new_replica || (first_sight && is_replica);

    // Every rank draws the same number. Periods are powers of two, so ranks whose periods differ
    // still have the records of the longer one in common.
    const std::uint64_t draw = is_named(label) ? mix(identity, label.step) : identity;
    const bool non_finite = fold.is_early_non_finite(record.result.totals);
    if (draw % period() != 0 && !first_sight && !non_finite) {
      fold.left_out += foldable || label.kind == Kind::kOutput ? 1 : 0;
      if (is_replica) fold.unwritten_replicas.push_back(marked(record, true));
      return;
    }
    if (is_replica) fold.written_replicas.push_back(label.site);
    write(marked(record, foldable));
  }

  /// Writes the folds of `step` and before.
  template <class Write>
  void flush(std::uint64_t step, Write&& write) {
    while (!folds_.empty() && std::get<0>(folds_.begin()->first) <= step) {
      const auto& [key, fold] = *folds_.begin();
      // While records take turns, folds are written even if none was left out, to match the peers'.
      if (fold.members == 0 && fold.left_out != 0) {
        write(note_of(key, fold.left_out));
      } else if (fold.left_out != 0 || (fold.members > 1 && fold.has_new_replica) ||
                 ((fold.members > 1 || !fold.written_replicas.empty()) && period() > 1)) {
        introduce_replicas(fold, write);
        write(fold.record);
      }
      folds_.erase(folds_.begin());
    }
  }

 private:
  struct Fold {
    Record record{};
    std::uint32_t members = 0;
    std::uint32_t with_nan = 0;
    std::uint32_t with_inf = 0;
    std::uint32_t left_out = 0;
    bool has_new_replica = false;
    std::vector<std::uint32_t> written_replicas;  ///< Their sites.
    std::vector<Record> unwritten_replicas;

    void add(const Record& member, Kind kind, std::uint64_t identity) noexcept {
      if (members++ == 0) {
        record.label = member.label;
        record.label.kind = kind;
        record.label.sequence = record.label.site = record.label.graph_launch = 0;
        if (kind != Kind::kReplica) record.label.peer = 0;
        record.label.reduction = Reduction::kSum;
        record.label.dtype = Dtype::kFloat32;
        record.label.flags = kAggregate;
        record.result.parts = kind == Kind::kInput ? Parts::kMoments
                              : member.label.operation == Operation::kBroadcast
                                  ? Parts::kDigest
                                  : member.result.parts;
      }
      record.label.sequence += identity;
      record.label.order = std::max(record.label.order, member.label.order);
      record.label.one_in = std::max(record.label.one_in, member.label.one_in);
      record.result.parts = record.result.parts & member.result.parts;
      // Keyed, so that errors at the same place in two members cannot cancel.
      Totals totals = member.result.totals;
      totals.digest *= identity | 1;
      for (std::uint32_t k = 0; k < kSketchSize; ++k) {
        if ((identity >> (32 + k) & 1) != 0) totals.moments.sketch[k] *= -1;
      }
      record.result.totals.merge(totals);
      if (!has(member.result.parts, Parts::kHistogram)) return;
      for (std::uint32_t bin = 0; bin < kHistogramBins; ++bin) {
        record.result.histogram[bin] += member.result.histogram[bin];
      }
    }

    /// The first few name where a NaN began. Infs count apart, since masks hold them by design.
    bool is_early_non_finite(const Totals& totals) noexcept {
      constexpr std::uint32_t kFew = 4;
      if (totals.nan_count != 0) return with_nan++ < kFew;
      return totals.inf_count != 0 && with_inf++ < kFew;
    }
  };

  struct Name {
    std::uint64_t hash = 0;
    unsigned kinds = 0;
    std::uint64_t fold = 0;  ///< The last with which it was written, as a replica.
    std::uint64_t quiet_until = 0;
    std::uint64_t quiet_steps = 16;
  };

  using Key = std::tuple<std::uint64_t, std::uint16_t, Kind, Operation, bool, std::uint32_t>;

  static Record marked(const Record& record, bool is_in_fold) noexcept {
    Record copy{};
    std::memcpy(&copy, &record, record.bytes_in_use());
    if (is_in_fold) copy.label.flags |= kInAggregate;
    return copy;
  }

  /// The judge learns which fold stands in for a replica by seeing both in one step. So a replica
  /// that has moved to another fold is written out of turn, ever more rarely if it keeps moving.
  template <class Write>
  void introduce_replicas(const Fold& fold, Write&& write) {
    constexpr std::uint64_t kMostQuietSteps = 1024;
    const Label& label = fold.record.label;
    for (const std::uint32_t site : fold.written_replicas) names_[site].fold = label.sequence;
    for (const Record& record : fold.unwritten_replicas) {
      Name& name = names_[record.label.site];
      if (name.fold == label.sequence || label.step < name.quiet_until) continue;
      name.fold = label.sequence;
      name.quiet_until = label.step + name.quiet_steps;
      name.quiet_steps = std::min(4 * name.quiet_steps, kMostQuietSteps);
      write(record);
    }
  }

  /// Outputs that no fold stands in for count as unchecked.
  static Record note_of(const Key& key, std::uint32_t left_out) noexcept {
    Record note{};
    note.label.step = std::get<0>(key);
    note.label.group = std::get<1>(key);
    note.label.operation = std::get<Operation>(key);
    note.label.kind = Kind::kUnscanned;
    note.label.flags = kUnlogged;
    note.result.totals.count = left_out;
    return note;
  }

  /// Only what peers can compare as a whole: statistics, and bytes that all members hold.
  static bool can_fold(const Record& record) noexcept {
    const Label& label = record.label;
    if ((label.flags & kPadded) != 0) return false;
    if (label.kind == Kind::kOutput) {
      return label.operation == Operation::kAllReduce || label.operation == Operation::kAllGather ||
             label.operation == Operation::kBroadcast;
    }
    if (label.kind == Kind::kInput &&
        (!reduces(label.operation) || label.reduction == Reduction::kOther ||
         record.result.totals.count < kLeastJudgedInput)) {
      return false;
    }
    return label.kind == Kind::kReplica || is_float(label.dtype);
  }

  static std::size_t stored_bytes(const Record& record) noexcept {
    Encoder encoder;
    layout(encoder, record);
    return kFrameHead + 1 + encoder.payload().size() + 4;
  }

  /// True the first time that a name is used for this kind of record.
  bool learn_name(const Label& label) {
    if (label.site >= names_.size()) names_.resize(std::size_t{label.site} + 1);
    Name& name = names_[label.site];
    if (name.hash == 0) name.hash = hash_text(catalog_.name(label.site)) | 1;
    const unsigned kind = 1U << static_cast<unsigned>(label.kind);
    return (std::exchange(name.kinds, name.kinds | kind) & kind) == 0;
  }

  /// One record in this many is written. A quarter of the budget is left for the folds.
  [[nodiscard]] std::uint64_t period() const noexcept {
    const double demand = std::max(usual_demand_, demand_ / 2);
    if (demand <= budget_) return 1;
    return std::bit_ceil(static_cast<std::uint64_t>(std::ceil(demand / (0.75 * budget_))));
  }

  template <class Write>
  void end_step(std::uint64_t step, Write&& write) {
    flush(step, write);
    usual_demand_ = usual_demand_ == 0 ? demand_ : 0.75 * usual_demand_ + 0.25 * demand_;
    demand_ = 0;
  }

  const NameTable& catalog_;
  double budget_;
  double demand_ = 0;  ///< The bytes that this step's records would take so far.
  double usual_demand_ = 0;
  std::vector<Name> names_;
  std::map<Key, Fold> folds_;
};

}  // namespace sdcwatch::detail
