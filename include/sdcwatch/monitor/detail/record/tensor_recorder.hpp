#pragma once

#include <sdcwatch/monitor/collective.hpp>
#include <sdcwatch/monitor/detail/observe/forward_comparator.hpp>
#include <sdcwatch/scan/detail/host_scan.hpp>

namespace sdcwatch::detail {

/// What the scan of a tensor in this role computes.
constexpr Parts parts_of(Role role) noexcept {
  if (role == Role::kGradient) return Parts::kMoments;
  return role == Role::kActivation ? Parts::kHistogram : Parts::kDigest | Parts::kSketch;
}

/// Tensors that are recorded together, step after step.
struct PreparedList {
  std::uint64_t run = 0;  ///< Identifies the monitor that made it.
  std::vector<Request> on_host;
  const DeviceList* on_device = nullptr;
  std::uint32_t size = 0;
  std::uint32_t id = 0;
  CostPart cost_part = CostPart::kOther;
};

/// Labels tensors, and has them scanned into a ring: on the host at once, or by a kernel in stream
/// order. Thread-safe. Its calls throw, so hooks make them inside `Recorder::guarded`.
class TensorRecorder {
 public:
  explicit TensorRecorder(SharedState& shared) noexcept : shared_(shared) {}

  [[nodiscard]] std::uint16_t index_of(Group group) const {
    return group.index_in(shared_.identity.run);
  }

  /// The part of a label that is the same in every step.
  Label named_label(std::string_view name, Kind kind, Dtype dtype, Group group) {
    Label label{};
    label.site = shared_.names.index_of(name, kind == Kind::kUnwatched);
    label.group = index_of(group);
    label.kind = kind;
    label.dtype = dtype;
    return label;
  }

  /// The whole label for one more occurrence of a name in this step.
  Label label(std::string_view name, Kind kind, Dtype dtype, Group group) {
    Label label = named_label(name, kind, dtype, group);
    const std::lock_guard lock(mutex_);
    place(label, 1, mix(label.site, label.group, kind));
    return label;
  }

  /// Completes labels from `named_label` with their places in the step.
  void number(std::span<Request> requests) {
    const std::lock_guard lock(mutex_);
    for (Request& request : requests) {
      Label& label = request.label;
      place(label, 1, mix(label.site, label.group, label.kind));
      label.dtype = request.tensor.dtype;
    }
  }

  /// Scans requests whose labels are complete. `copies`, if set, also gets their summaries, and is
  /// on the same device as the tensors.
  void submit(std::span<const Request> requests, bool on_device, Stream stream,
              Summary* copies = nullptr) {
    if (on_device) return shared_.device->scan(requests, stream, copies);
    if (shared_.device && shared_.device->counts_steps()) {
      throw ConfigError("pageable memory has no step once a CUDA graph ends the steps; pin it");
    }
    for (const Request& request : requests) {
      Record record{request.label,
                    request.factor,
                    0,
                    {request.stride == 1 ? scan_on_host(request.tensor, request.parts)
                                         : sample_on_host(request.tensor, request.parts,
                                                          request.stride, request.label.step)}};
      record.time_ns = steady_ns();
      if (copies != nullptr) *copies++ = Summary(record.result);
      shared_.control.captures().observe(record);
      shared_.ring.try_push(record);
    }
  }

  /// `number`, and then `submit`.
  void record(std::span<Request> requests, bool on_device, Stream stream,
              Summary* copies = nullptr) {
    number(requests);
    submit(requests, on_device, stream, copies);
  }

  void record(std::string_view name, const Tensor& tensor, Role role, Group group, Stream stream) {
    const Stopwatch timed(shared_.account(cost_part_of(kind_of(role))));
    const Request request{tensor, parts_of(role), label(name, kind_of(role), tensor.dtype, group)};
    submit({&request, 1}, is_on_device(tensor), stream);
  }

  /// Set-up for `record(list)`. It allocates, and waits for an upload.
  template <class NamedTensors>
  PreparedList prepare(const NamedTensors& tensors, Role role, Group group) {
    PreparedList list{shared_.identity.run, {}, nullptr, 0, lists_++, cost_part_of(kind_of(role))};
    std::vector<Request> for_device;
    std::set<std::uint32_t> sites;
    for (const auto& [name, tensor] : tensors) {
      Request request{tensor, parts_of(role),
                      named_label(name, kind_of(role), tensor.dtype, group)};
      if (!sites.insert(request.label.site).second)
        throw ConfigError(fmt::format("the list has two tensors named '{}'", name));
      request.label.order = list.size++;
      (is_on_device(tensor) ? for_device : list.on_host).push_back(request);
    }
    if (!for_device.empty()) list.on_device = shared_.device->upload(for_device);
    return list;
  }

  void record(const PreparedList& list, Stream stream) {
    const Stopwatch timed(shared_.account(list.cost_part));
    if (list.run != shared_.identity.run)
      throw ConfigError("the list was not prepared by this monitor");
    Label first{};
    {
      const std::lock_guard lock(mutex_);
      place(first, list.size, list.id);
    }
    if (list.on_device != nullptr) shared_.device->scan(*list.on_device, first, stream);
    for (Request request : list.on_host) {
      request.label.step = first.step;
      request.label.sequence = first.sequence;
      request.label.order += first.order;
      submit({&request, 1}, false, stream);
    }
  }

  /// Records a layer's input or output for `ForwardComparator`. `run` numbers the call of the
  /// layer, and `point` tells apart the places in it at which an output may be taken.
  void record_forward_digest(Request request, ForwardPart part, std::uint64_t run,
                             std::uint32_t point, bool on_device, Stream stream) {
    request.label.step = shared_.step;
    request.label.peer = part;
    request.label.sequence = run;
    request.label.order = point;
    try {
      submit({&request, 1}, on_device, stream);
    } catch (...) {
      shared_.trusted_from.distrust_forward_digests(request.label.step);
      throw;
    }
  }

  /// Whether the GPU is to scan the tensor. `known` spares the question to CUDA. Throws for a
  /// tensor that is malformed.
  [[nodiscard]] bool is_on_device(const Tensor& tensor, std::optional<bool> known = {}) const {
    if (tensor.dtype > Dtype::kInt64) throw ConfigError("a tensor's type is not a Dtype");
    if (tensor.count == 0) return shared_.device != nullptr;
    if (tensor.data == nullptr) throw ConfigError("a tensor has elements, but no address");
    return shared_.device && (known ? *known : shared_.device->reaches(tensor.data));
  }

  /// The `Label::order` that the next record will have.
  [[nodiscard]] std::uint32_t order() const noexcept { return order_; }
  std::uint32_t take_order() noexcept { return order_++; }

  /// Moves the host on to the next step, and returns the one that has ended.
  std::uint64_t end_step() {
    const std::lock_guard lock(mutex_);
    order_ = 0;
    return shared_.step++;
  }

 private:
  struct Occurrences {
    std::uint64_t step = 0;
    std::uint64_t count = 0;
  };

  /// Gives a label its step, the first of `records` orders, and its occurrence among those of
  /// `key`.
  void place(Label& label, std::uint32_t records, std::uint64_t key) {
    label.step = shared_.step;
    label.order = order_.fetch_add(records);
    label.sequence = 0;
    // Once graphs end the steps, the host cannot tell a second occurrence from the next step's.
    if (shared_.device && shared_.device->counts_steps()) return;
    Occurrences& seen = occurrences_[key];
    if (seen.step != label.step) seen = {label.step, 0};
    label.sequence = seen.count++;
  }

  SharedState& shared_;
  std::atomic<std::uint32_t> order_ = 0;
  std::atomic<std::uint32_t> lists_ = 0;
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, Occurrences> occurrences_;
};

}  // namespace sdcwatch::detail
