#pragma once

// Checks one collective: what came out against what went in. A copy must have its source's digest,
// all outputs of an all-reduce must be equal, and a sum's sketch must be near the sum of its
// inputs' sketches. It is a pure function of the records.

#include <optional>
#include <sdcwatch/judge/detail/input/global_record.hpp>
#include <sdcwatch/judge/verdict.hpp>

namespace sdcwatch::detail {

/// A collective that delivered wrong data.
struct CollectiveFault {
  Grade grade;
  std::optional<int> receiver;  ///< Set if only one rank received wrong data.
  Partition sides;              ///< The ranks, by the bytes that they received.
  Partition wrong;              ///< Those of the sides that must be assumed wrong.
  std::string detail;
};

/// `reachable` and `checked` are as in `Tally`.
struct ConservationResult {
  bool reachable = false;
  bool checked = false;
  std::optional<CollectiveFault> fault{};
};

/// The inputs and outputs of one collective, or of one message of it, on all ranks.
class CollectiveRecords {
 public:
  CollectiveRecords(PeerRecords records, std::uint32_t group_size)
      : first_(*records[0]), size_(group_size) {
    for (const GlobalRecord* record : records) {
      std::vector<const GlobalRecord*>& side =
          record->label.kind == Kind::kInput ? inputs_ : outputs_;
      // Ranks that disagree on the call itself have no results to compare.
      if (!side.empty()) {
        const GlobalRecord& last = *side.back();
        consistent_ = consistent_ && last.rank != record->rank && last.parts == record->parts &&
                      last.totals.count == record->totals.count;
      }
      consistent_ =
          consistent_ && (is_piecewise(operation()) || record->label.dtype == first_.label.dtype);
      side.push_back(record);
    }
  }

  /// Whether every record that can still arrive has arrived. `writing` members' logs have not
  /// ended.
  [[nodiscard]] bool is_complete(std::uint32_t writing) const noexcept {
    if (is_piecewise(operation())) return !inputs_.empty() && !outputs_.empty();
    if (operation() == Operation::kBroadcast && !first_.is_aggregate())
      return !inputs_.empty() && inputs_.size() + outputs_.size() >= writing;
    return operation() == Operation::kReduce ? !outputs_.empty() && inputs_.size() >= writing
                                             : outputs_.size() >= writing;
  }

  /// The last of the members' steps if those differ, and else `kNever`. The two ends of a message
  /// may rightly be in different steps.
  [[nodiscard]] Step skew() const noexcept {
    Step last = kNever;
    if (is_piecewise(operation())) return last;
    for (const std::vector<const GlobalRecord*>* side : {&inputs_, &outputs_}) {
      for (const GlobalRecord* record : *side) {
        if (record->step() != first_.step()) last = std::max({last, record->step(), first_.step()});
      }
    }
    return last;
  }

  [[nodiscard]] ConservationResult check() const {
    if (!consistent_ || outputs_.empty()) return {};
    if (first_.is_aggregate()) return vote();
    if (!reduces(operation())) return check_copy();
    if (operation() != Operation::kAllReduce) return check_sum(outputs_);

    ConservationResult result = vote();
    if (result.fault) {
      if (result.fault->receiver && lone_rank_is_right(*result.fault)) {
        result.fault->receiver.reset();
        result.fault->wrong = {result.fault->sides[0]};
      }
      return result;
    }
    ConservationResult sum = check_sum(PeerRecords(outputs_).first(1));
    return sum.fault ? sum : result;
  }

 private:
  [[nodiscard]] Operation operation() const noexcept { return first_.label.operation; }

  static std::vector<int> ranks_of(PeerRecords records) {
    return partition_by(records, [](const GlobalRecord& /*record*/) { return 0U; })[0];
  }

  /// Checks that all members received the same bytes.
  [[nodiscard]] ConservationResult vote() const {
    if (outputs_.size() < 2 || !has(outputs_[0]->parts, Parts::kDigest)) return {};
    if (digests_agree(outputs_)) return {true, true};
    CollectiveFault fault{Grade::kProof, {}, partition_by_digest(outputs_), {}, {}};
    fault.wrong.assign(fault.sides.begin() + 1, fault.sides.end());
    // In a copy the majority may be wrong: the lone rank may be the source.
    if (operation() == Operation::kAllReduce && is_one_against_rest(fault.sides, size_))
      fault.receiver = fault.sides[1][0];
    fault.detail = fmt::format("the ranks received different bytes: {}", describe(fault.sides));
    return {true, true, std::move(fault)};
  }

  /// Checks each output against the sources. The digest of a gather is the sum of its parts'
  /// digests.
  [[nodiscard]] ConservationResult check_copy() const {
    const bool gathers = operation() == Operation::kAllGather;
    if (inputs_.size() != (gathers ? size_ : 1))
      return operation() == Operation::kBroadcast || gathers ? vote() : ConservationResult{};
    std::uint64_t digest = 0;
    std::uint64_t bytes = 0;
    for (const GlobalRecord* input : inputs_) {
      digest += input->totals.digest;
      bytes += input->totals.count * size_of(input->label.dtype);
    }
    if (bytes != outputs_[0]->totals.count * size_of(outputs_[0]->label.dtype) ||
        !has(inputs_[0]->parts & outputs_[0]->parts, Parts::kDigest)) {
      return {};
    }
    std::vector<const GlobalRecord*> wrong;
    std::ranges::copy_if(outputs_, std::back_inserter(wrong), [&](const GlobalRecord* output) {
      return output->totals.digest != digest;
    });
    if (wrong.empty()) return {true, true};

    CollectiveFault fault{
        Grade::kProof, {}, partition_by_digest(outputs_), partition_by_digest(wrong), {}};
    if (wrong.size() == 1) fault.receiver = static_cast<int>(wrong[0]->rank);
    fault.detail = fmt::format("{} received other bytes than {} sent", describe(ranks_of(wrong)),
                               gathers ? "the group" : fmt::format("rank {}", inputs_[0]->rank));
    return {true, true, std::move(fault)};
  }

  /// How far a reduction's output is from its inputs, as L2 norms that the sketches estimate.
  struct Balance {
    double residual;  ///< The distance between the output and the sum of the inputs.
    double bound;     ///< The most that rounding can explain.
    double norm;
  };

  /// Empty if a record is missing or not finite, or if the type saturates, as fp8 does.
  [[nodiscard]] std::optional<Balance> balance(PeerRecords outputs) const {
    const Dtype dtype = first_.label.dtype;
    const std::size_t wanted = operation() == Operation::kReduceScatter ? size_ : 1;
    if (inputs_.size() != size_ || outputs.size() != wanted || size_of(dtype) == 1) return {};
    const auto usable = [](const GlobalRecord* record) {
      return has(record->parts, Parts::kSketch) && record->is_finite() &&
             record->totals.moments.unit() == 0;
    };
    if (!std::ranges::all_of(inputs_, usable) || !std::ranges::all_of(outputs, usable)) return {};
    Moments received{};
    for (const GlobalRecord* output : outputs) received.merge(output->totals.moments);
    Moments expected{1, 0, 0, {}};  // A largest magnitude of 1 makes its unit 1.
    double norms = 0;
    const Reduction reduction = inputs_[0]->label.reduction;
    for (const GlobalRecord* input : inputs_) {
      const double factor = reduction == Reduction::kPremultipliedSum ? input->multiplier()
                            : reduction == Reduction::kAverage        ? 1.0 / size_
                                                                      : 1.0;
      norms += std::abs(factor) * std::sqrt(input->totals.moments.sum2);
      for (std::uint32_t k = 0; k < kSketchSize; ++k)
        expected.sketch[k] += factor * input->totals.moments.sketch[k];
    }
    if (!std::isfinite(norms)) return {};

    // Each hop rounds once. A factor is rounded to the type, and so is the product with it.
    const double roundings = size_ - 1 + (reduction == Reduction::kSum ? 0 : 2);
    const auto [relative, absolute] = dispatch(dtype, [](auto tag) {
      using F = Format<decltype(tag)::kValue>;
      // Whole subnormals may be flushed to zero.
      return std::pair(std::ldexp(1.0, -F::kMantissaBits - 1), std::ldexp(1.0, 1 - F::kBias));
    });
    const double elements = std::sqrt(static_cast<double>(inputs_[0]->totals.count));
    const double bound =
        (roundings * relative + kSketchFloor) * norms + 2.0 * size_ * absolute * elements;
    const double norm = std::max(std::sqrt(received.sum2), sketch_distance(expected, {}).value);
    return Balance{sketch_distance(expected, received).value, bound, norm};
  }

  /// Checks a sum within the rounding bound. It counts as unchecked if that bound is too loose.
  [[nodiscard]] ConservationResult check_sum(PeerRecords outputs) const {
    const std::optional<Balance> sums = balance(outputs);
    if (!sums) return {inputs_.size() == size_};
    if (sums->bound > 0.1 * sums->norm) return {true};
    // A sketch may overstate a distance, but not by this much.
    if (sums->residual <= 4 * sums->bound) return {true, true};
    CollectiveFault fault{Grade::kSuspicion, {}, {ranks_of(outputs_)}, {}, {}};
    fault.detail = fmt::format(
        "the result differs from the sum of the inputs by an L2 distance of about {:.3g} (norm "
        "{:.3g}); rounding explains at most {:.3g}",
        sums->residual, sums->norm, sums->bound);
    return {true, true, std::move(fault)};
  }

  /// Whether the inputs side with the lone rank. A ring forwards what it receives, so all other
  /// ranks may be wrong alike.
  [[nodiscard]] bool lone_rank_is_right(const CollectiveFault& fault) const {
    const GlobalRecord* most = &record_of(outputs_, fault.sides[0][0]);
    const GlobalRecord* lone = &record_of(outputs_, fault.sides[1][0]);
    const std::optional<Balance> theirs = balance({&most, 1});
    const std::optional<Balance> its = balance({&lone, 1});
    return its && (!theirs || theirs->residual > 4 * its->residual);
  }

  const GlobalRecord& first_;
  std::uint32_t size_;
  std::vector<const GlobalRecord*> inputs_;
  std::vector<const GlobalRecord*> outputs_;
  bool consistent_ = true;
};

/// A send and its receive are one message, so both count as a send.
constexpr Operation paired_operation(Operation op) noexcept {
  return op == Operation::kReceive ? Operation::kSend : op;
}

/// The same for the records of one collective or message on all ranks. It leaves the step out,
/// since the two ends of a message may be in different steps.
inline std::uint64_t collective_key(const GlobalRecord& record) noexcept {
  const Label& label = record.label;
  const Operation op = paired_operation(label.operation);
  const std::uint64_t key =
      mix(record.group, label.sequence, label.graph_launch, op, record.is_aggregate());
  if (!is_piecewise(op)) return key;
  return label.kind == Kind::kInput ? mix(key, record.member, label.peer)
                                    : mix(key, label.peer, record.member);
}

}  // namespace sdcwatch::detail
