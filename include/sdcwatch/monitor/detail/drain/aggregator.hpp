#pragma once

#include <bit>
#include <map>
#include <sdcwatch/monitor/detail/drain/observer.hpp>
#include <tuple>

namespace sdcwatch::detail {

/// Writes records to the log, within `Config::log_bytes_per_step`. When a step has too many, those
/// of one kind and group are merged into an *aggregate*, which is always written, and the records
/// themselves take turns. `sdcwatch dump` calls an aggregate a fold.
class Aggregator final : public Observer {
 public:
  using Observer::Observer;

  void observe(const Record& record) override {
    const Label& label = record.label;
    if (!is_logged(label.kind)) return;
    if (label.kind == Kind::kDistance && record.result.totals.count != 0) log_.flush_durably();
    if (record.result.totals.nan_count != 0) log_.flush_soon();
    const GroupEntry& group = log_.group(label.group);
    if (!is_scan(label.kind) || label.has(kSetting)) return write(record);

    demand_ += static_cast<double>(stored_bytes(record));
    const bool first_sight = is_named(label) && learn_name(label);
    const std::uint64_t identity = is_named(label)
                                       ? mix(names_[label.site].hash, label.sequence)
                                       : mix(group.id, label.sequence, label.graph_launch);
    // The root of a broadcast takes part in the aggregate of the outputs with what it sent.
    const bool root = label.operation == Operation::kBroadcast && label.peer == group.member;
    const Kind kind = root ? Kind::kOutput : label.kind;
    const bool can_merge = root ? label.kind == Kind::kInput : is_mergeable(record);
    const std::uint32_t part = kind == Kind::kReplica ? label.peer : 0;
    Aggregate& aggregate =
        aggregates_[{label.step, label.group, kind, label.operation, can_merge, part}];
    if (can_merge) aggregate.add(record, kind, identity);
    const bool is_replica = can_merge && kind == Kind::kReplica;
    aggregate.has_new_replica = aggregate.has_new_replica || (first_sight && is_replica);

    // Every rank draws the same number. Periods are powers of two, so ranks whose periods differ
    // still have the records of the longer one in common.
    const std::uint64_t draw = is_named(label) ? mix(identity, label.step) : identity;
    const bool non_finite = aggregate.is_early_non_finite(record.result.totals);
    if (draw % period() != 0 && !first_sight && !non_finite) {
      aggregate.left_out += can_merge || label.kind == Kind::kOutput ? 1 : 0;
      if (is_replica) aggregate.unwritten_replicas.push_back(marked(record, true));
      return;
    }
    if (is_replica) aggregate.written_replicas.push_back(label.site);
    write(marked(record, can_merge));
  }

  void end_step(const Record& mark) override {
    flush(mark.label.step);
    write(mark);
    usual_demand_ = usual_demand_ == 0 ? demand_ : 0.75 * usual_demand_ + 0.25 * demand_;
    demand_ = 0;
  }

  void end_round(ExitCause exit) override {
    if (exit == ExitCause::kClosed) flush(kMaxStep);
  }

 private:
  void write(const Record& record) { log_.writer().add(record); }

  /// Writes the aggregates of `step` and before.
  void flush(std::uint64_t step) {
    while (!aggregates_.empty() && std::get<0>(aggregates_.begin()->first) <= step) {
      const auto& [key, aggregate] = *aggregates_.begin();
      // While records take turns, aggregates are written even if none was left out, to match the
      // peers'.
      if (aggregate.members == 0 && aggregate.left_out != 0) {
        write(note_of(key, aggregate.left_out));
      } else if (aggregate.left_out != 0 || (aggregate.members > 1 && aggregate.has_new_replica) ||
                 ((aggregate.members > 1 || !aggregate.written_replicas.empty()) && period() > 1)) {
        introduce_replicas(aggregate);
        write(aggregate.record);
      }
      aggregates_.erase(aggregates_.begin());
    }
  }

  /// The merge of a step's records of one kind and group.
  struct Aggregate {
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
        record.label.work &= kWorkTraits;
        record.result.parts = kind == Kind::kInput ? Parts::kMoments
                              : member.label.operation == Operation::kBroadcast
                                  ? Parts::kDigest
                                  : member.result.parts;
      }
      record.label.sequence += identity;
      record.label.work = merged_work(record.label.work, member.label.work, identity);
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

    /// True for the first few members with a NaN, which are written out of turn to show where it
    /// began. Those with Inf are counted apart, since masks hold Inf by design.
    bool is_early_non_finite(const Totals& totals) noexcept {
      constexpr std::uint32_t kFew = 4;
      if (totals.nan_count != 0) return with_nan++ < kFew;
      return totals.inf_count != 0 && with_inf++ < kFew;
    }
  };

  /// What is known of a tensor name.
  struct Name {
    std::uint64_t hash = 0;
    unsigned kinds = 0;           ///< A bit for each kind of record that it has named.
    std::uint64_t aggregate = 0;  ///< The aggregate with which it was last written, as a replica.
    std::uint64_t quiet_until = 0;
    std::uint64_t quiet_steps = 16;
  };

  using Key = std::tuple<std::uint64_t, std::uint16_t, Kind, Operation, bool, std::uint32_t>;

  /// An aggregate has the traits that all its members have.
  static std::uint32_t merged_work(std::uint32_t all, std::uint32_t member,
                                   std::uint64_t identity) noexcept {
    const std::uint32_t keyed = (member & ~kWorkTraits) * static_cast<std::uint32_t>(identity | 1);
    return ((all & ~kWorkTraits) + keyed) | (all & member & kWorkTraits);
  }

  static Record marked(const Record& record, bool is_in_aggregate) noexcept {
    Record copy{};
    std::memcpy(&copy, &record, record.bytes_in_use());
    if (is_in_aggregate) copy.label.flags |= kInAggregate;
    return copy;
  }

  /// The judge learns which aggregate stands in for a replica by seeing both in one step. So a
  /// replica that has moved to another aggregate is written out of turn, ever more rarely if it
  /// keeps moving.
  void introduce_replicas(const Aggregate& aggregate) {
    constexpr std::uint64_t kMostQuietSteps = 1024;
    const Label& label = aggregate.record.label;
    for (const std::uint32_t site : aggregate.written_replicas)
      names_[site].aggregate = label.sequence;
    for (const Record& record : aggregate.unwritten_replicas) {
      Name& name = names_[record.label.site];
      if (name.aggregate == label.sequence || label.step < name.quiet_until) continue;
      name.aggregate = label.sequence;
      name.quiet_until = label.step + name.quiet_steps;
      name.quiet_steps = std::min(4 * name.quiet_steps, kMostQuietSteps);
      write(record);
    }
  }

  /// The record that tells the judge of outputs which were left out, and which no aggregate covers.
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

  /// Whether peers can compare a merge of such records: statistics, and bytes that all members
  /// hold.
  static bool is_mergeable(const Record& record) noexcept {
    const Label& label = record.label;
    if (label.has(kPadded)) return false;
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
    if (name.hash == 0) name.hash = hash_text(shared_.names.name(label.site)) | 1;
    const unsigned kind = 1U << static_cast<unsigned>(label.kind);
    return (std::exchange(name.kinds, name.kinds | kind) & kind) == 0;
  }

  /// The period of the turns: one record in this many is written. A quarter of the budget is left
  /// for the aggregates.
  [[nodiscard]] std::uint64_t period() const noexcept {
    const double demand = std::max(usual_demand_, demand_ / 2);
    if (demand <= budget_) return 1;
    return std::bit_ceil(static_cast<std::uint64_t>(std::ceil(demand / (0.75 * budget_))));
  }

  const double budget_ = static_cast<double>(shared_.config.log_bytes_per_step);
  double demand_ = 0;  ///< The bytes that this step's records would take so far.
  double usual_demand_ = 0;
  std::vector<Name> names_;
  std::map<Key, Aggregate> aggregates_;
};

}  // namespace sdcwatch::detail
