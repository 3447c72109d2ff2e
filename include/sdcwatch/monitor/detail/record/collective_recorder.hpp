#pragma once

#include <array>
#include <sdcwatch/monitor/detail/record/collective_sampler.hpp>
#include <sdcwatch/monitor/detail/record/tensor_recorder.hpp>

namespace sdcwatch::detail {

/// What the hook of a library such as NCCL or c10d knows of a collective, beyond `Collective`.
struct LibraryCall {
  std::uint64_t sequence = 0;  ///< The library's own number for the call, which all members share.
  const void* device_factor = nullptr;
  bool on_device = true;
  bool is_barrier = false;
};

/// Records collectives. A hook calls `admit`, which numbers the call and decides whether it is
/// sampled, and then `scan` for the input before the call and for the output after it. Sampled or
/// not, the call enters the flight recorder.
///
/// Thread-safe. Its calls throw, so hooks make them inside `Recorder::guarded`.
class CollectiveRecorder {
 public:
  CollectiveRecorder(SharedState& shared, TensorRecorder& tensors)
      : shared_(shared),
        tensors_(tensors),
        sampler_(given_scan_bytes(shared.config), shared.budget.model()) {
    add_group({0, 0, shared.identity.world_size, shared.identity.rank, "world"});
  }

  /// Declares a group, or finds the one with the same id.
  Group add_group(GroupEntry entry) {
    const std::lock_guard lock(mutex_);
    const std::uint16_t index = shared_.names.add(entry);
    if (index == sampler_.groups().size())
      sampler_.groups().emplace_back().entry = std::move(entry);
    return {shared_.identity.run, index};
  }

  /// Marks all later reduce-scatters as `kPadded`, and the all-reduces that may take their shards
  /// on to other replicas.
  void expect_padding() noexcept { is_padded_ = true; }

  /// Numbers a collective. Every member must do so for every call, sampled or not.
  PendingCollective admit(const Collective& call, Stream stream,
                          std::optional<LibraryCall> hooked = {}) {
    const Stopwatch timed(shared_.account(CostPart::kCollectives));
    PendingCollective pending;
    pending.call_ = call;
    Label& label = pending.label_;
    if (hooked) {
      pending.on_device_ = hooked->on_device;
      pending.device_factor_ = hooked->device_factor;
      pending.is_barrier_ = hooked->is_barrier;
      label.sequence = hooked->sequence;
    }
    label.group = call.group.index_in(shared_.identity.run);
    label.operation = call.operation;
    label.reduction = reduces(call.operation) ? call.reduction : Reduction::kSum;
    const bool may_have_padding =
        call.operation == Operation::kReduceScatter ||
        (call.operation == Operation::kAllReduce && call.count >= kLeastJudgedInput);
    if (may_have_padding && is_padded_) label.flags |= kPadded;
    label.dtype = call.dtype;
    label.peer = static_cast<std::uint32_t>(call.peer);

    const std::lock_guard lock(mutex_);
    GroupState& group = sampler_.groups().at(label.group);
    if (label.peer >= group.entry.size) {
      throw ConfigError(
          fmt::format("peer {} is not in a group of {}", call.peer, group.entry.size));
    }
    pending.size_ = group.entry.size;
    pending.member_ = group.entry.member;
    if (pending.is_barrier_) track(pending);
    if (call.count == 0 || group.entry.size == 1) return pending;
    label.step = shared_.step;
    pending.sampled_ = sampler_.admit(group, buffers(pending), label,
                                      hooked ? std::optional(hooked->sequence) : std::nullopt);
    if (!pending.sampled_) count_unscanned(group, stream);
    track(pending);
    return pending;
  }

  static bool is_sampled(const PendingCollective& pending) noexcept { return pending.sampled_; }

  static CollectiveBuffers buffers(const PendingCollective& pending) noexcept {
    return {pending.call_, pending.size_, pending.member_};
  }

  /// Scans one side of a sampled collective, or records its time if it has nothing to scan there.
  /// `scattered` is as in `CollectiveBuffers::requests`. `is_background` if the job is not waiting.
  void scan(const PendingCollective& pending, Kind side, Stream stream,
            std::span<const Tensor> scattered = {}, bool is_background = false) {
    if (side == Kind::kOutput && !may_be_on_device(pending)) stop_tracking(pending);
    if (!pending.sampled_ && !pending.is_barrier_) return;
    const Stopwatch timed(shared_.account(CostPart::kCollectives));
    Label label = pending.label_;
    // Gradients are reduced in a stream of their own, so that the model need not wait.
    label.is_background = is_background || (reduces(label.operation) && may_be_on_device(pending) &&
                                            identity_of(stream) != step_stream_);
    if (pending.is_barrier_ || !buffers(pending).is_scanned(side))
      return record_time(label, side == Kind::kInput ? Kind::kReach : Kind::kLeave,
                         may_be_on_device(pending), stream);
    const bool on_device =
        scattered.empty() ? tensors_.is_on_device(buffers(pending).buffer(side), pending.on_device_)
                          : pending.on_device_.value_or(false);
    label.order = tensors_.take_order();
    std::array<Request, 16> batch;
    std::size_t size = 0;
    const auto submit = [&] {
      tensors_.submit({batch.data(), std::exchange(size, 0)}, on_device, stream);
    };
    buffers(pending).requests(side, label, pending.device_factor_, scattered,
                              [&](const Request& request) {
                                batch[size++] = request;
                                if (size == batch.size()) submit();
                              });
    if (size != 0) submit();
  }

  /// Records the time at which the job begins to wait for an asynchronous collective. False if the
  /// call is not sampled, and so not timed.
  bool await(const PendingCollective& pending, Stream stream) {
    if (pending.sampled_)
      record_time(pending.label_, Kind::kAwait, may_be_on_device(pending), stream);
    return pending.sampled_;
  }

  /// Leaves a sampled collective unscanned after all.
  void withdraw(PendingCollective& pending, Stream stream) {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(pending.sampled_, false)) return;
    count_unscanned(sampler_.groups().at(pending.label_.group), stream);
    if (may_be_on_device(pending))
      shared_.flight_recorder.move(pending.label_, CollectiveStage::kUnknown);
  }

  /// Tells the flight recorder that no record will say when this collective ends.
  void stop_tracking(const PendingCollective& pending) noexcept {
    if (!pending.is_barrier_ && (pending.call_.count == 0 || pending.size_ <= 1)) return;
    shared_.flight_recorder.move(pending.label_, may_be_on_device(pending)
                                                     ? CollectiveStage::kUnknown
                                                     : CollectiveStage::kLeft);
  }

  /// Whether a scan in this stream would delay the job. With one queue to the GPU, kernels start in
  /// the order of their launches, so a scan that waits for a collective in a side stream holds up
  /// all later work.
  [[nodiscard]] bool would_hold_up(Stream stream) const {
    return has_one_queue() && identity_of(stream) != step_stream_;
  }

  /// Call it when a communicator is aborted. The scans that are still queued on the GPU will read
  /// garbage, so they must not count as evidence.
  void distrust_queued_scans() noexcept {
    shared_.flight_recorder.fail();
    const Device* device = shared_.device.get();
    if (device == nullptr || (device->unfinished() == 0 && !device->has_graphs())) return;
    shared_.trusted_from.scans = device->counts_steps() ? kMaxStep : shared_.step + 1;
  }

  /// Whether the rank has taken part in a collective with others.
  [[nodiscard]] bool has_peers() const noexcept { return has_peers_; }

  /// The time that scanning all of this step's calls would have taken.
  [[nodiscard]] double demand_ns() {
    const std::lock_guard lock(mutex_);
    return sampler_.demand_ns();
  }

  /// Records how many calls of each group went unscanned in this step.
  void record_unscanned() {
    const std::lock_guard lock(mutex_);
    for (std::size_t index = 0; index < sampler_.groups().size(); ++index) {
      GroupState& group = sampler_.groups()[index];
      if (group.unscanned == 0) continue;
      Record record{};
      record.label.kind = Kind::kUnscanned;
      record.label.step = shared_.step;
      record.label.group = static_cast<std::uint16_t>(index);
      record.label.flags = group.unscanned_in_graph ? kInGraph : 0;
      record.result.totals.count = std::exchange(group.unscanned, 0);
      shared_.ring.try_push(record);
    }
  }

  /// `stream` is the one that ends the step, and `plan` is the next step's.
  void end_step(Stream stream, const Plan& plan) {
    record_unscanned();
    step_stream_ = identity_of(stream);
    const std::lock_guard lock(mutex_);
    sampler_.end_step(plan.collective_ns);
  }

 private:
  using GroupState = CollectiveSampler::GroupState;

  /// One value for CUDA's two handles of the legacy stream.
  static std::uintptr_t identity_of(Stream stream) noexcept {
    return std::max<std::uintptr_t>(1, reinterpret_cast<std::uintptr_t>(stream));
  }

  [[nodiscard]] bool may_be_on_device(const PendingCollective& pending) const noexcept {
    return shared_.device && pending.on_device_.value_or(true);
  }

  /// Enters a call in the flight recorder.
  void track(const PendingCollective& pending) {
    const Label& label = pending.label_;
    const auto on_gpu = pending.sampled_ ? CollectiveStage::kIssued : CollectiveStage::kUnknown;
    has_peers_ = true;
    shared_.flight_recorder.enter({label.sequence, pending.call_.count, label.peer, label.group,
                                   label.operation, label.dtype,
                                   may_be_on_device(pending) ? on_gpu : CollectiveStage::kInside});
  }

  /// Scans an empty tensor, whose record gives the time in stream order.
  void record_time(Label label, Kind kind, bool on_device, Stream stream) {
    label.kind = kind;
    const Request request{{nullptr, 0, label.dtype}, Parts::kDigest, label};
    if (on_device || !shared_.device) tensors_.submit({&request, 1}, on_device, stream);
  }

  void count_unscanned(GroupState& group, Stream stream) {
    ++group.unscanned;
    const Device* device = shared_.device.get();
    if (device != nullptr && (device->counts_steps() || device->is_capturing_graph(stream)))
      group.unscanned_in_graph = true;
  }

  SharedState& shared_;
  TensorRecorder& tensors_;
  std::atomic<std::uintptr_t> step_stream_ = 1;
  std::atomic<bool> has_peers_ = false;
  std::atomic<bool> is_padded_ = false;
  std::mutex mutex_;
  CollectiveSampler sampler_;
};

}  // namespace sdcwatch::detail
