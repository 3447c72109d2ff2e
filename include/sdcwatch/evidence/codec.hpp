#pragma once

// Entries to and from payload bytes. Each layout is written once, as a function of an `Io` that is
// either the encoder or the decoder.

#include <algorithm>
#include <cmath>
#include <sdcwatch/evidence/entry.hpp>
#include <sdcwatch/evidence/frame.hpp>

namespace sdcwatch::detail {

/// The `Io` that writes a payload. A `number` is a varint, and a `fixed` value is its bytes.
class Encoder {
 public:
  template <class T>
  void number(const T& value, std::uint64_t /*largest*/ = 0) noexcept {
    auto rest = static_cast<std::uint64_t>(value);
    for (; rest >= 128; rest >>= 7) bytes_[size_++] = static_cast<char>(rest | 128);
    bytes_[size_++] = static_cast<char>(rest);
  }
  template <class T>
  void fixed(const T& value) noexcept {
    std::memcpy(bytes_ + size_, &value, sizeof(T));
    size_ += sizeof(T);
  }
  /// `value / unit`, as a float.
  void ratio(const double& value, double unit) noexcept {
    fixed(static_cast<float>(unit == 0 ? 0 : value / unit));
  }
  void text(const std::string& value, std::size_t most = kMaxTextBytes) noexcept {
    const std::size_t size = std::min(value.size(), most);
    number(size);
    size_ += value.copy(bytes_ + size_, size);
  }
  template <class T>
  void size(const std::vector<T>& list, std::size_t /*most*/) noexcept {
    number(list.size());
  }
  void require(bool /*condition*/) noexcept {}
  [[nodiscard]] static bool has_more(bool is_wanted = true) noexcept { return is_wanted; }

  [[nodiscard]] std::string_view payload() const noexcept { return {bytes_, size_}; }

 private:
  char bytes_[kMaxPayload];
  std::size_t size_ = 0;
};

/// The `Io` that reads one. After a value that is cut short or out of range, `valid` is false.
class Decoder {
 public:
  explicit Decoder(std::string_view payload) noexcept : rest_(payload) {}

  template <class T>
  void number(T& value,
              std::uint64_t largest = ~std::uint64_t{0} >> (64 - 8 * sizeof(T))) noexcept {
    std::uint64_t result = 0;
    unsigned char byte = 128;
    for (int shift = 0; byte >= 128 && shift < 64; shift += 7) {
      fixed(byte);
      result |= static_cast<std::uint64_t>(byte & 127) << shift;
    }
    require(byte < 128 && result <= largest);
    value = static_cast<T>(valid_ ? result : 0);
  }
  template <class T>
  void fixed(T& value) noexcept {
    value = {};
    if (rest_.size() < sizeof(T)) return require(false);
    rest_.copy(reinterpret_cast<char*>(&value), sizeof(T));
    rest_.remove_prefix(sizeof(T));
  }
  void ratio(double& value, double unit) noexcept {
    float stored = 0;
    fixed(stored);
    value = stored * unit;
    require(std::isfinite(value));
  }
  void text(std::string& value, std::size_t most = kMaxTextBytes) {
    std::size_t size = 0;
    number(size, std::min(most, rest_.size()));
    require(size <= rest_.size());
    value = rest_.substr(0, size);
    rest_.remove_prefix(value.size());
  }
  template <class T>
  void size(std::vector<T>& list, std::size_t most) {
    std::size_t count = 0;
    number(count, most);
    list.resize(count);
  }
  void require(bool condition) noexcept { valid_ = valid_ && condition; }

  /// For optional fields at the end.
  [[nodiscard]] bool has_more(bool /*is_wanted*/ = true) const noexcept { return !rest_.empty(); }

  [[nodiscard]] bool valid() const noexcept { return valid_; }

 private:
  std::string_view rest_;
  bool valid_ = true;
};

template <class Enum>
constexpr std::uint64_t up_to(Enum last) noexcept {
  return static_cast<std::uint64_t>(last);
}

/// `Type`, const for the encoder and mutable for the decoder.
template <class Self, class Type>
concept EntryOf = std::same_as<std::remove_const_t<Self>, Type>;

template <class Io, EntryOf<ScanResult> Self>
void layout(Io& io, Self& result) {
  auto& totals = result.totals;
  auto& moments = totals.moments;
  io.number(result.parts, up_to(Parts::kAll));
  io.number(totals.count, kMaxStep);
  if (has(result.parts, Parts::kDigest)) io.fixed(totals.digest);
  if (!has(result.parts, Parts::kMoments)) return;

  io.number(totals.nan_count, totals.count);
  io.number(totals.inf_count, totals.count - totals.nan_count);
  io.number(totals.zero_count, totals.finite_count());
  io.fixed(moments.abs_max);
  io.fixed(moments.sum2);
  io.require(std::isfinite(moments.abs_max) && moments.abs_max >= 0 && moments.sum2 >= 0);
  io.ratio(moments.sum4, moments.sum2 * moments.sum2);
  if (has(result.parts, Parts::kSketch)) {
    const double norm = std::sqrt(moments.sum2);
    for (auto& entry : moments.sketch) io.ratio(entry, norm);
  }
  if (has(result.parts, Parts::kHistogram)) {
    std::uint32_t in_use = 0;
    for (std::uint32_t bin = 0; bin < kHistogramBins; ++bin) {
      in_use |= (result.histogram[bin] != 0 ? 1U : 0U) << bin;
    }
    io.fixed(in_use);
    for (std::uint32_t bin = 0; bin < kHistogramBins; ++bin) {
      if ((in_use >> bin & 1) != 0) io.number(result.histogram[bin]);
    }
  }
}

template <class Io, EntryOf<Record> Self>
void layout(Io& io, Self& record) {
  auto& label = record.label;
  io.number(label.kind, up_to(kLastLoggedKind));
  io.number(label.step, kMaxStep);
  if (label.kind == Kind::kStep) return;
  io.number(label.flags, kAllFlags);
  io.number(label.group);
  io.number(label.site);
  io.number(label.sequence);
  io.number(label.order);
  io.number(label.dtype, up_to(Dtype::kInt64));
  if ((label.flags & kInGraph) != 0) io.number(label.graph_launch);
  if (is_transfer(label.kind) || (label.flags & kUnlogged) != 0) {
    io.number(label.operation, up_to(Operation::kReceive));
    io.number(label.reduction, up_to(Reduction::kOther));
  }
  if (is_transfer(label.kind) || label.kind == Kind::kDistance) io.number(label.peer, kMaxRanks);
  if (label.kind == Kind::kDistance || label.kind == Kind::kLoss ||
      (label.kind == Kind::kInput && label.reduction == Reduction::kPremultipliedSum)) {
    io.fixed(record.factor);
  }
  layout(io, record.result);
  if (is_statistic(label.kind) && io.has_more(label.one_in != 0)) io.number(label.one_in);
  if (label.kind == Kind::kReplica && io.has_more(label.peer != 0 || label.work != 0)) {
    io.number(label.peer);
    io.number(label.one_in);
    if (io.has_more(label.work != 0)) io.fixed(label.work);
  }
}

template <class Io, EntryOf<Header> Self>
void layout(Io& io, Self& header) {
  io.number(header.version);
  if (header.version != kFormatVersion) return;
  auto& who = header.identity;
  io.number(header.segment, kMaxStep);
  io.number(who.world_size, kMaxRanks);
  io.number(who.rank);
  io.require(who.rank < who.world_size);
  io.fixed(who.run);
  io.fixed(who.attempt);
  io.fixed(who.started_ns);
  io.number(who.loss_scaling, 1);
  for (auto* text : {&who.job_id, &who.node_id, &who.gpu_uuid, &who.pci_address}) io.text(*text);
  if (!io.has_more()) return;
  io.text(who.job_name);
  io.text(who.software);
  io.text(who.gpu_model);
  if (!io.has_more()) return;
  io.number(who.first_step, kMaxStep);
  io.fixed(who.launch);
  io.number(who.process);
  io.number(who.parent_process);
  io.number(who.is_anonymous, 1);
}

template <class Io, EntryOf<NameEntry> Self>
void layout(Io& io, Self& name) {
  io.number(name.index, kMaxNames - 1);
  io.text(name.name);
}

template <class Io, EntryOf<GroupEntry> Self>
void layout(Io& io, Self& group) {
  io.number(group.index, kMaxGroupsOfRank - 1);
  io.fixed(group.id);
  io.number(group.size, kMaxRanks);
  io.number(group.member);
  io.require(group.member < group.size);
  io.text(group.name);
}

template <class Io, EntryOf<Drop> Self>
void layout(Io& io, Self& drop) {
  io.number(drop.cause, up_to(DropCause::kRemovedProof));
  io.number(drop.count);
  io.number(drop.first_step, kMaxStep);
  io.number(drop.last_step, kMaxStep);
}

template <class Io, EntryOf<Trailer> Self>
void layout(Io& io, Self& trailer) {
  io.number(trailer.closed, 1);
  if (io.has_more(trailer.has_crashed)) io.number(trailer.has_crashed, 1);
}

template <class Io, EntryOf<CheckEntry> Self>
void layout(Io& io, Self& check) {
  io.number(check.step, kMaxStep);
  io.fixed(check.signature);
  io.fixed(check.op_key);
  io.number(check.method, up_to(CheckMethod::kTolerance));
  io.number(check.transform);
  io.number(check.seed);
  io.number(check.outcome, up_to(CheckOutcome::kUnconfirmed));
  io.number(check.count, kMaxCount);
  if (check.outcome == CheckOutcome::kAgreed) return;
  io.number(check.is_conclusive, 1);
  io.number(check.reached_job, 1);
  io.number(check.elements);
  io.number(check.first_element);
  io.number(check.bits);
  io.fixed(check.largest);
  io.text(check.site);
  io.text(check.shape);
  if (!io.has_more(check.may_be_rounding || check.checks_per_step != 0 || check.is_other_work))
    return;
  io.number(check.may_be_rounding, 1);
  io.ratio(check.checks_per_step, 1);
  if (io.has_more(check.is_other_work)) io.number(check.is_other_work, 1);
}

template <class Io, EntryOf<VerifyStats> Self>
void layout(Io& io, Self& stats) {
  io.number(stats.step, kMaxStep);
  io.number(stats.checkpointing, 1);
  for (auto* count : {&stats.seen, &stats.graphed, &stats.picked, &stats.checked})
    io.number(*count, kMaxCount);
  io.number(stats.nanoseconds);
}

template <class Io, EntryOf<CheckpointEntry> Self>
void layout(Io& io, Self& checkpoint) {
  io.number(checkpoint.step, kMaxStep);
  io.number(checkpoint.saver, up_to(Saver::kDeepSpeed));
  io.number(checkpoint.state, up_to(Saving::kLoaded));
  io.number(checkpoint.stamp.bytes);
  io.number(checkpoint.stamp.modified_ns);
  io.text(checkpoint.path, kMaxPathBytes);
  io.text(checkpoint.from, kMaxPathBytes);
  if (!io.has_more()) return;
  io.fixed(checkpoint.stamp.sample);
  io.number(checkpoint.extent, up_to(Extent::kEntryPoint));
}

template <class Io, EntryOf<WeightsEntry> Self>
void layout(Io& io, Self& weights) {
  io.number(weights.step, kMaxStep);
  io.number(weights.occasion, up_to(Occasion::kPause));
  io.number(weights.is_step_begun, 1);
  io.number(weights.non_finite);
  io.size(weights.fingerprints, WeightsEntry::kMaxModels);
  for (auto& fingerprint : weights.fingerprints) io.fixed(fingerprint);
  io.size(weights.replicas, WeightsEntry::kMaxGroups);
  for (auto& replicas : weights.replicas) {
    io.fixed(replicas.group);
    io.number(replicas.size, kMaxRanks);
    io.number(replicas.is_derived, 1);
    io.number(replicas.at_rest, up_to(AtRest::kChanged));
    io.number(replicas.tensors);
    io.fixed(replicas.digest);
  }
}

template <class Io, EntryOf<Timestamp> Self>
void layout(Io& io, Self& timestamp) {
  io.number(timestamp.step, kMaxStep);
  io.number(timestamp.unix_ms, kMaxStep);
}

template <class Io, EntryOf<StepTiming> Self>
void layout(Io& io, Self& timing) {
  io.number(timing.step, kMaxStep);
  io.fixed(timing.role);
  for (auto* count : {&timing.step_us, &timing.waited_us, &timing.model_us, &timing.starved_us,
                      &timing.elements, &timing.tensors})
    io.number(*count);
  io.size(timing.collectives, StepTiming::kMaxCollectives);
  for (auto& collective : timing.collectives) {
    io.number(collective.group);
    io.number(collective.operation, up_to(Operation::kReceive));
    for (auto* count : {&collective.sequence, &collective.bytes, &collective.microseconds})
      io.number(*count);
  }
}

template <class Io, EntryOf<Heartbeat> Self>
void layout(Io& io, Self& heartbeat) {
  io.number(heartbeat.step, kMaxStep);
  for (auto* span : {&heartbeat.idle_ms, &heartbeat.patience_ms, &heartbeat.still_ms})
    io.number(*span, kMaxCount);
  io.number(heartbeat.ending, up_to(ExitCause::kAborted));
  io.number(heartbeat.has_failed, 1);
  io.number(heartbeat.is_whole, 1);
  io.size(heartbeat.collectives, Heartbeat::kMaxCollectives);
  for (auto& collective : heartbeat.collectives) {
    io.number(collective.group);
    io.number(collective.sequence);
    io.number(collective.operation, up_to(Operation::kReceive));
    io.number(collective.dtype, up_to(Dtype::kInt64));
    io.number(collective.count);
    io.number(collective.peer, kMaxRanks);
    io.number(collective.stage, up_to(CollectiveStage::kUnknown));
  }
}

template <class Io, EntryOf<OverheadEntry> Self>
void layout(Io& io, Self& overhead) {
  io.number(overhead.step, kMaxStep);
  io.number(overhead.on_device, 1);
  io.number(overhead.elapsed_ns, kMaxStep);
  for (auto& spent : overhead.spent_ns) io.number(spent, kMaxStep);
}

template <class Io, EntryOf<KernelEntry> Self>
void layout(Io& io, Self& kernel) {
  io.number(kernel.step, kMaxStep);
  io.text(kernel.name);
  io.number(kernel.obstacle, up_to(Obstacle::kUnseen));
  io.number(kernel.work_ns, kMaxStep);
  io.number(kernel.barred_ns, kernel.work_ns);
  io.number(kernel.checked_ns, kernel.work_ns);
  io.number(kernel.loose_ns, kernel.checked_ns);
  io.number(kernel.tried, kMaxCount);
  io.number(kernel.failed, kernel.tried);
}

template <class Io, EntryOf<CallDigest> Self>
void layout(Io& io, Self& call) {
  io.number(call.step, kMaxStep);
  for (auto* hash : {&call.op_key, &call.operands, &call.result}) io.fixed(*hash);
  io.ratio(call.checks_per_step, 1);
  io.text(call.site);
}

template <class Io, EntryOf<ActEntry> Self>
void layout(Io& io, Self& act) {
  io.number(act.step, kMaxStep);
  io.fixed(act.hash);
  io.number(act.has_ceased, 1);
  io.text(act.what);
}

template <class Io, EntryOf<SmEntry> Self>
void layout(Io& io, Self& sms) {
  io.number(sms.step, kMaxStep);
  io.text(sms.outcome);
}

template <class Io, EntryOf<OnsetEntry> Self>
void layout(Io& io, Self& onset) {
  io.number(onset.step, kMaxStep);
  io.fixed(onset.op_key);
  io.number(onset.steps_back, kMaxStep);
}

/// A payload's first byte, from the type's index in `Entry`. Those after `Heartbeat` are optional.
constexpr std::uint8_t type_code_at(std::size_t index) noexcept {
  constexpr std::size_t kRequired = 12;
  return static_cast<std::uint8_t>(index < kRequired ? index
                                                     : index - kRequired + kFirstOptionalType);
}

template <class Type, std::size_t kIndex = 0>
constexpr std::uint8_t type_code() noexcept {
  if constexpr (std::same_as<Type, std::variant_alternative_t<kIndex, Entry>>) {
    return type_code_at(kIndex);
  } else {
    return type_code<Type, kIndex + 1>();
  }
}

/// Appends an entry to `out`, as one frame.
template <class Type>
void encode(std::string& out, const Type& entry) {
  Encoder encoder;
  encoder.fixed(type_code<Type>());
  layout(encoder, entry);
  append_frame(out, encoder.payload());
}

/// False if the payload is not a valid entry.
template <std::size_t kIndex = 0>
bool decode(std::string_view payload, Entry& entry) {
  if constexpr (kIndex == std::variant_size_v<Entry>) {
    return false;
  } else {
    if (payload.empty() || static_cast<std::uint8_t>(payload[0]) != type_code_at(kIndex))
      return decode<kIndex + 1>(payload, entry);
    Decoder decoder(payload.substr(1));
    layout(decoder, entry.emplace<kIndex>());
    return decoder.valid();
  }
}

}  // namespace sdcwatch::detail
