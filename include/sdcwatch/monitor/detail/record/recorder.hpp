#pragma once

// The hot path behind Monitor: it labels what the job hands it, and has it scanned into a ring.

#include <array>
#include <sdcwatch/monitor/detail/drain/drain.hpp>
#include <sdcwatch/monitor/detail/record/collective_sampler.hpp>
#include <sdcwatch/scan/detail/host_scan.hpp>

namespace sdcwatch::detail {

constexpr Parts parts_of(Role role) noexcept {
  if (role == Role::kGradient) return Parts::kMoments;
  return role == Role::kActivation ? Parts::kHistogram : Parts::kDigest | Parts::kSketch;
}

/// Tensors that are recorded together, step after step.
struct PreparedList {
  std::uint64_t run = 0;  ///< Of the monitor that made it.
  std::vector<Request> on_host;
  const DeviceList* on_device = nullptr;
  std::uint32_t size = 0;
  std::uint32_t counter = 0;
  CostPart cost_part = CostPart::kOther;
};

/// A collective of a library whose hook numbers the calls, and knows where the buffers are.
struct LibraryCall {
  std::uint64_t sequence = 0;
  const void* device_factor = nullptr;
  bool on_device = true;
  bool is_barrier = false;
};

/// What works on top of a recorder, and goes by its steps.
class StepFollower {
 public:
  virtual ~StepFollower() = default;
  /// Adds the operations of the step that is ending, before the next one is planned.
  virtual void count_operations(Demand& demand) = 0;
  virtual void end_step(Stream stream) = 0;
  virtual void close() = 0;
};

/// Thread-safe. Its methods throw; `guarded` turns that into a gap.
class Recorder {
 public:
  Recorder(const Config& completed, std::shared_ptr<Device> device, const CostModel& model)
      : channel_(std::make_shared<SharedState>(completed, std::move(device), model)),
        sampler_(given_scan_bytes(completed), model) {
    const Identity& who = channel_->identity;
    add_group({0, 0, who.world_size, who.rank, "world"});
    Drain::start(channel_);
  }

  [[nodiscard]] SharedState& shared() const noexcept { return *channel_; }
  [[nodiscard]] const std::shared_ptr<SharedState>& shared_state() const noexcept {
    return channel_;
  }
  [[nodiscard]] bool closed() const noexcept { return closed_; }
  [[nodiscard]] bool forked() const noexcept { return forks_ != generation_; }

  /// The `order` that the next record will have.
  [[nodiscard]] std::uint32_t order() const noexcept { return order_; }

  /// Throws if there is one already.
  void set_follower(const std::shared_ptr<StepFollower>& follower) {
    const std::lock_guard lock(mutex_);
    if (!follower_.expired()) throw ConfigError("a monitor may have one verifier");
    follower_ = follower;
  }
  [[nodiscard]] std::shared_ptr<StepFollower> follower() {
    const std::lock_guard lock(mutex_);
    return follower_.lock();
  }

  /// Runs a hook's work, unless the monitor is closed or belongs to the parent of this process.
  template <class Work>
  void guarded(Work&& work) noexcept {
    if (closed_.load(std::memory_order_relaxed)) return;
    if (forked()) {
      return channel_->drops.add(
          DropCause::kForkedChild,
          "a forked child uses its parent's monitor, and needs one of its own");
    }
    try {
      work();
    } catch (const std::exception& error) {
      channel_->drops.add(DropCause::kNotRecorded, error.what());
    } catch (...) {  // The job's own callables run here too.
      channel_->drops.add(DropCause::kNotRecorded, "a callback has thrown");
    }
  }

  Group add_group(GroupEntry entry) {
    const std::lock_guard lock(mutex_);
    const std::uint16_t index = channel_->catalog.add(entry);
    if (index == sampler_.groups().size())
      sampler_.groups().emplace_back().entry = std::move(entry);
    return {channel_->identity.run, index};
  }

  /// Labels one more occurrence of a name in this step.
  Label label(std::string_view name, Kind kind, Dtype dtype, Group group) {
    Label label = named_label(name, kind, dtype, group);
    const std::lock_guard lock(mutex_);
    place(label, 1);
    label.sequence = occurrence(mix(label.site, label.group, kind));
    return label;
  }

  void record(std::string_view name, const Tensor& tensor, Role role, Group group, Stream stream) {
    const Stopwatch timed(channel_->account(cost_part_of(kind_of(role))));
    const Request request{tensor, parts_of(role), label(name, kind_of(role), tensor.dtype, group)};
    submit({&request, 1}, on_device(tensor), stream);
  }

  /// The part of a label that is the same in every step.
  Label named_label(std::string_view name, Kind kind, Dtype dtype, Group group) {
    Label label{};
    label.site = channel_->catalog.index_of(name);
    label.group = index_of(group);
    label.kind = kind;
    label.dtype = dtype;
    return label;
  }

  /// Gives each request, whose label comes from `named_label`, its place in the step.
  void number(std::span<Request> requests) {
    const std::lock_guard lock(mutex_);
    for (Request& request : requests) {
      Label& label = request.label;
      place(label, 1);
      label.sequence = occurrence(mix(label.site, label.group, label.kind));
      label.dtype = request.tensor.dtype;
    }
  }

  /// Scans requests whose labels are complete. `copies`, if set, gets their summaries too, and is
  /// where the tensors are.
  void submit(std::span<const Request> requests, bool device, Stream stream,
              Summary* copies = nullptr) {
    if (device) return channel_->device->scan(requests, stream, copies);
    if (channel_->device && channel_->device->counts_steps()) {
      throw ConfigError("pageable memory has no step once a CUDA graph ends the steps; pin it");
    }
    for (const Request& request : requests) {
      Record record{request.label, request.factor, 0,
                    request.stride == 1 ? scan_on_host(request.tensor, request.parts)
                                        : sample_on_host(request.tensor, request.parts,
                                                         request.stride, request.label.step)};
      record.time_ns = steady_ns();
      if (copies != nullptr) *copies++ = Summary(record.result);
      channel_->control.cues().observe(record);
      channel_->ring.try_push(record);
    }
  }

  /// Records tensors whose addresses may change from step to step.
  void record(std::span<Request> requests, bool device, Stream stream, Summary* copies = nullptr) {
    number(requests);
    submit(requests, device, stream, copies);
  }

  /// Has the verdict show a gap, with the first 255 bytes of `what` as its text.
  void note_unwatched(std::string_view what) {
    Record note{};
    note.label = label(what.substr(0, kMaxTextBytes), Kind::kUnwatched, Dtype::kFloat32, {});
    channel_->ring.try_push(note);
  }

  void note_checkpoint(CheckpointEntry checkpoint) {
    const std::lock_guard lock(channel_->mutex);
    if (channel_->checkpoints.size() == kMaxUnloggedCheckpoints)
      return channel_->drops.add(DropCause::kNotRecorded, "the evidence disk does not answer");
    channel_->checkpoints.push_back(std::move(checkpoint));
  }

  template <class NamedTensors>
  PreparedList prepare(const NamedTensors& tensors, Role role, Group group) {
    PreparedList list{channel_->identity.run,     {}, nullptr, 0, lists_++,
                      cost_part_of(kind_of(role))};
    std::vector<Request> for_device;
    std::unordered_map<std::uint32_t, bool> seen;
    for (const auto& [name, tensor] : tensors) {
      Request request{tensor, parts_of(role),
                      named_label(name, kind_of(role), tensor.dtype, group)};
      if (std::exchange(seen[request.label.site], true)) {
        throw ConfigError(fmt::format("the list has two tensors named '{}'", name));
      }
      request.label.order = list.size++;
      (on_device(tensor) ? for_device : list.on_host).push_back(request);
    }
    if (!for_device.empty()) list.on_device = channel_->device->upload(for_device);
    return list;
  }

  void record(const PreparedList& list, Stream stream) {
    const Stopwatch timed(channel_->account(list.cost_part));
    if (list.run != channel_->identity.run)
      throw ConfigError("the list was not prepared by this monitor");
    Label first{};
    {
      const std::lock_guard lock(mutex_);
      place(first, list.size);
      first.sequence = occurrence(list.counter);
    }
    if (list.on_device != nullptr) channel_->device->scan(*list.on_device, first, stream);
    for (Request request : list.on_host) {
      request.label.step = first.step;
      request.label.sequence = first.sequence;
      request.label.order += first.order;
      submit({&request, 1}, false, stream);
    }
  }

  /// Numbers a collective. Every member must do so for every call, scanned or not.
  PendingCollective admit(const Collective& call, Stream stream,
                          std::optional<LibraryCall> hooked = {}) {
    const Stopwatch timed(channel_->account(CostPart::kCollectives));
    PendingCollective pending;
    pending.call_ = call;
    if (hooked) {
      pending.on_device_ = hooked->on_device;
      pending.device_factor_ = hooked->device_factor;
      pending.is_barrier_ = hooked->is_barrier;
      pending.label_.sequence = hooked->sequence;
    }
    Label& label = pending.label_;
    label.group = index_of(call.group);
    label.operation = call.operation;
    label.reduction = reduces(call.operation) ? call.reduction : Reduction::kSum;
    if (call.operation == Operation::kReduceScatter && shared().pads_with_garbage)
      label.flags |= kPadded;
    label.dtype = call.dtype;
    label.peer = static_cast<std::uint32_t>(call.peer);

    const std::lock_guard lock(mutex_);
    CollectiveSampler::GroupState& group = group_state(label.group);
    if (label.peer >= group.entry.size) {
      throw ConfigError(
          fmt::format("peer {} is not in a group of {}", call.peer, group.entry.size));
    }
    pending.size_ = group.entry.size;
    pending.member_ = group.entry.member;
    if (pending.is_barrier_) book(pending);
    if (call.count == 0 || group.entry.size == 1) return pending;
    label.step = channel_->step;
    pending.sampled_ = sampler_.admit(group, boundary(pending), label,
                                      hooked ? std::optional(hooked->sequence) : std::nullopt);
    if (!pending.sampled_) leave_out(group, stream);
    book(pending);
    return pending;
  }

  /// Leaves a collective unscanned after all.
  void withdraw(PendingCollective& pending, Stream stream) {
    const std::lock_guard lock(mutex_);
    if (!std::exchange(pending.sampled_, false)) return;
    leave_out(group_state(pending.label_.group), stream);
    if (may_be_on_device(pending)) channel_->calls.move(pending.label_, CollectiveStage::kUnknown);
  }

  /// With one queue to the GPU, kernels start in the order of their launches. A scan that waits for
  /// a collective in a stream of its own would then hold up all the work that follows.
  [[nodiscard]] bool would_hold_up(Stream stream) const {
    return has_one_queue() && identity_of(stream) != step_stream_;
  }

  /// Nothing will tell when this collective ends.
  void lose_sight_of(const PendingCollective& pending) noexcept {
    if (is_booked(pending))
      channel_->calls.move(pending.label_, may_be_on_device(pending) ? CollectiveStage::kUnknown
                                                                     : CollectiveStage::kLeft);
  }

  /// The job is about to wait for a collective that it issued earlier. False if that is not timed.
  bool await(const PendingCollective& pending, Stream stream) {
    if (pending.sampled_) stamp(pending.label_, Kind::kAwait, may_be_on_device(pending), stream);
    return pending.sampled_;
  }

  static bool has_turn(const PendingCollective& pending) noexcept { return pending.sampled_; }

  static CollectiveBuffers boundary(const PendingCollective& pending) noexcept {
    return {pending.call_, pending.size_, pending.member_};
  }

  /// `scattered` is as in `CollectiveBuffers::requests`. `is_aside` if the job is not waiting for
  /// this.
  void scan(const PendingCollective& pending, Kind side, Stream stream,
            std::span<const Tensor> scattered = {}, bool is_aside = false) {
    if (side == Kind::kOutput && !may_be_on_device(pending)) lose_sight_of(pending);
    if (!pending.sampled_ && !pending.is_barrier_) return;
    const Stopwatch timed(channel_->account(CostPart::kCollectives));
    Label label = pending.label_;
    // Gradients are reduced in a stream of their own, so that the model need not wait.
    label.is_background = is_aside || (reduces(label.operation) && may_be_on_device(pending) &&
                                       identity_of(stream) != step_stream_);
    if (pending.is_barrier_ || !boundary(pending).is_scanned(side))
      return stamp(label, side == Kind::kInput ? Kind::kReach : Kind::kLeave,
                   may_be_on_device(pending), stream);
    const bool device = scattered.empty()
                            ? on_device(boundary(pending).buffer(side), pending.on_device_)
                            : pending.on_device_.value_or(false);
    label.order = order_++;
    std::array<Request, 16> batch;
    std::size_t size = 0;
    boundary(pending).requests(side, label, pending.device_factor_, scattered,
                               [&](const Request& request) {
                                 batch[size++] = request;
                                 if (size == batch.size())
                                   submit({batch.data(), std::exchange(size, 0)}, device, stream);
                               });
    if (size != 0) submit({batch.data(), size}, device, stream);
  }

  /// `point` tells apart the places in a layer at which an output may be taken.
  void record_forward_digest(Request request, ForwardPart part, std::uint64_t run,
                             std::uint32_t point, bool device, Stream stream) {
    request.label.step = channel_->step;
    request.label.peer = part;
    request.label.sequence = run;
    request.label.order = point;
    try {
      submit({&request, 1}, device, stream);
    } catch (...) {
      channel_->twins_whole_from = request.label.step + 1;
      throw;
    }
  }

  void end_step(Stream stream) {
    const Stopwatch timed(channel_->account(CostPart::kOther));
    const std::shared_ptr<StepFollower> above = follower();
    const Plan plan = plan_next_step(above.get());
    if (above) guarded([&] { above->end_step(stream); });
    Record mark{};
    mark.label.kind = Kind::kStep;
    {
      const std::lock_guard lock(mutex_);
      report_unscanned();
      sampler_.end_step(plan.collective_ns);
      order_ = 0;
      mark.label.step = channel_->step++;
      keep_time();
      log_overhead(mark.label.step);
    }
    step_stream_ = identity_of(stream);
    if (channel_->device) return channel_->device->end_step(mark.label.step, stream);
    if (has_peers_) mark.factor = static_cast<double>(starved_ns());
    mark.time_ns = steady_ns();
    channel_->ring.try_push(mark);
  }

  /// What the GPU has still to scan will be garbage, such as the output of an aborted collective.
  void disown_queued_scans() noexcept {
    if (forked()) return;
    channel_->calls.fail();
    const Device* device = channel_->device.get();
    if (device == nullptr || (device->unfinished() == 0 && !device->has_graphs())) return;
    channel_->void_before = device->counts_steps() ? kMaxStep : channel_->step + 1;
  }

  /// After a `cudaDeviceReset`, a launch would write to memory that may now be the job's.
  void require_device() {
    if (!channel_->device || !channel_->device->was_reset()) return;
    constexpr const char* kWhy = "the GPU was reset, so its monitor has closed";
    channel_->drops.add(DropCause::kNotRecorded, kWhy);
    close();
    throw Error(kWhy);
  }

  void close() noexcept {
    if (forked()) return;
    guarded([&] {
      if (const auto above = follower()) above->close();
    });
    guarded([&] {
      const std::lock_guard lock(mutex_);
      report_unscanned();
      if (const auto rest = host_overhead_.take()) channel_->trials.add(*rest);
    });
    if (!closed_.exchange(true)) Drain::stop(*channel_);
  }

 private:
  static constexpr std::size_t kMaxUnloggedCheckpoints = 4096;

  struct Occurrences {
    std::uint64_t step = 0;
    std::uint64_t count = 0;
  };

  [[nodiscard]] std::uint16_t index_of(Group group) const {
    if (group.index_ != 0 && group.run_ != channel_->identity.run)
      throw ConfigError("the group is another monitor's");
    return group.index_;
  }

  CollectiveSampler::GroupState& group_state(std::uint16_t index) {
    return sampler_.groups().at(index);
  }

  /// CUDA has two handles for the legacy stream.
  static std::uintptr_t identity_of(Stream stream) noexcept {
    return std::max<std::uintptr_t>(1, reinterpret_cast<std::uintptr_t>(stream));
  }

  [[nodiscard]] bool may_be_on_device(const PendingCollective& pending) const noexcept {
    return channel_->device && pending.on_device_.value_or(true);
  }

  static bool is_booked(const PendingCollective& pending) noexcept {
    return pending.is_barrier_ || (pending.call_.count != 0 && pending.size_ > 1);
  }

  void book(const PendingCollective& pending) {
    const Label& label = pending.label_;
    const CollectiveStage on_gpu =
        pending.sampled_ ? CollectiveStage::kIssued : CollectiveStage::kUnknown;
    has_peers_ = true;
    channel_->calls.enter({label.sequence, pending.call_.count, label.peer, label.group,
                           label.operation, label.dtype,
                           may_be_on_device(pending) ? on_gpu : CollectiveStage::kInside});
  }

  /// The scan of nothing gives the time, in the order of the stream.
  void stamp(Label label, Kind kind, bool device, Stream stream) {
    label.kind = kind;
    const Request request{{nullptr, 0, label.dtype}, Parts::kDigest, label};
    if (device || !channel_->device) submit({&request, 1}, device, stream);
  }

  void place(Label& label, std::uint32_t records) noexcept {
    label.step = channel_->step;
    label.order = order_.fetch_add(records);
  }

  std::uint64_t occurrence(std::uint64_t key) {
    // Once graphs end the steps, the host cannot tell a second occurrence from the next step's.
    if (channel_->device && channel_->device->counts_steps()) return 0;
    Occurrences& seen = occurrences_[key];
    if (seen.step != channel_->step) seen = {channel_->step, 0};
    return seen.count++;
  }

  [[nodiscard]] bool on_device(const Tensor& tensor, std::optional<bool> known = {}) const {
    if (tensor.dtype > Dtype::kInt64) throw ConfigError("a tensor's type is not a Dtype");
    if (tensor.count == 0) return channel_->device != nullptr;
    if (tensor.data == nullptr) throw ConfigError("a tensor has elements, but no address");
    return channel_->device && (known ? *known : channel_->device->reaches(tensor.data));
  }

  Plan plan_next_step(StepFollower* above) {
    std::unique_lock lock(mutex_);
    const double collective_ns = sampler_.demand_ns();
    lock.unlock();
    channel_->budget.note([&](Demand& demand) {
      demand.collective_ns = collective_ns;
      demand.has_graphs = channel_->device && channel_->device->has_graphs();
      if (above != nullptr) above->count_operations(demand);
    });
    return channel_->budget.end_step(channel_->control.scans_all(channel_->step + 1));
  }

  void log_overhead(std::uint64_t step) {
    PartTimes totals{};
    std::ranges::copy(channel_->host_ns, totals.begin());
    if (const auto entry = host_overhead_.end_step(step, steady_ns(), totals))
      channel_->trials.add(*entry);
  }

  void leave_out(CollectiveSampler::GroupState& group, Stream stream) {
    ++group.unscanned;
    const Device* device = channel_->device.get();
    if (device != nullptr && (device->counts_steps() || device->is_capturing_graph(stream))) {
      group.unscanned_in_graph = true;
    }
  }

  void report_unscanned() noexcept {
    for (std::size_t index = 0; index < sampler_.groups().size(); ++index) {
      CollectiveSampler::GroupState& group = sampler_.groups()[index];
      if (group.unscanned == 0) continue;
      Record record{};
      record.label.kind = Kind::kUnscanned;
      record.label.step = channel_->step;
      record.label.group = static_cast<std::uint16_t>(index);
      record.label.flags = group.unscanned_in_graph ? kInGraph : 0;
      record.result.totals.count = std::exchange(group.unscanned, 0);
      channel_->ring.try_push(record);
    }
  }

  /// Times the step, and warns for a stalled drain, which cannot.
  void keep_time() noexcept {
    const auto now = std::chrono::steady_clock::now();
    channel_->control.note_step(now - std::exchange(step_began_, now));
    const std::uint64_t passes = channel_->passes;
    if (std::exchange(seen_passes_, passes) != passes) seen_at_ = now;
    if (now - seen_at_ > 3 * channel_->config.close_timeout) {
      channel_->drops.warn_once(DropCause::kWriteFailed, "the evidence disk does not answer");
    }
  }

  std::shared_ptr<SharedState> channel_;
  const std::atomic<std::uint32_t>& forks_ = fork_generation();
  const std::uint32_t generation_ = forks_;
  std::atomic<bool> closed_ = false;
  std::atomic<std::uint32_t> order_ = 0;
  std::atomic<std::uint32_t> lists_ = 0;
  std::atomic<std::uintptr_t> step_stream_ = 1;
  std::atomic<bool> has_peers_ = false;

  std::mutex mutex_;
  CollectiveSampler sampler_;
  OverheadMeter host_overhead_{false};
  std::unordered_map<std::uint64_t, Occurrences> occurrences_;
  std::uint64_t seen_passes_ = 0;
  std::chrono::steady_clock::time_point seen_at_ = std::chrono::steady_clock::now();
  std::chrono::steady_clock::time_point step_began_ = seen_at_;
  std::weak_ptr<StepFollower> follower_;
};

}  // namespace sdcwatch::detail
