#pragma once

#include <bit>

#include "../core/python_values.hpp"
#include "../core/torch_monitor.hpp"
#include "../scan/scan.hpp"

namespace sdcwatch::pytorch {

/// Records the weights and the optimizer state that several ranks must hold alike.
///
/// *Persistent* state keeps any damage, so it is recorded after the update, and may take turns. A
/// *derived* weight is replaced in each step, from a master copy or by an all-gather, so it is
/// recorded just before that. Its calls need the GIL.
class Replicas {
 public:
  /// `bytes_per_step` overrides the budget for persistent state.
  Replicas(std::shared_ptr<TorchMonitor> monitor, std::optional<std::uint64_t> bytes_per_step)
      : monitor_(std::move(monitor)), bytes_per_step_(bytes_per_step) {}

  /// Adds a weight. `master` names the attribute that holds a replicated master copy. If
  /// `same_gradient`, the group's gradients are equal once they are reduced.
  void add(TensorRef ref, std::string name, Group group, bool is_derived,
           std::optional<py::str> master, bool same_gradient) {
    const at::Tensor tensor = local_part(as_tensor(ref.get()));
    if (is_readable(tensor) && (master || !is_derived)) {
      // With Adam's two moments. It need only be the same on all ranks.
      const auto count = static_cast<std::uint64_t>(tensor.numel());
      persistent_bytes_ += tensor.requires_grad() || master ? 12 * count : tensor.nbytes();
      const double copies = tensor.requires_grad() || master ? 3 : 1;
      persistent_ +=
          work_of(copies, copies * static_cast<double>(master ? 4 * count : tensor.nbytes()));
    }
    if (is_readable(tensor) && is_derived)
      derived_ += work_of(1, static_cast<double>(tensor.nbytes()));
    const std::uint64_t turn = detail::mix(detail::hash_text(name));
    weights_.push_back({std::move(ref),
                        std::move(master),
                        std::move(name),
                        {},
                        turn,
                        group,
                        is_derived,
                        same_gradient});
  }

  /// Call it before the update, which would wipe out any damage since the last one.
  void record_derived() {
    record([&](Batch& batch) { add_derived(batch, monitor_->budget().plan().replica_turns); });
  }

  /// Call it after the update. `states` has the `state` of each optimizer.
  void record_persistent(const py::list& states) {
    record([&](Batch& batch) {
      const std::uint64_t turns =
          bytes_per_step_
              ? std::bit_ceil(std::clamp<std::uint64_t>(
                    detail::ceil_div(persistent_bytes_, *bytes_per_step_), 1, kMaxTurns))
              : monitor_->budget().plan().replica_turns;
      monitor_->budget().note([&](detail::Demand& demand) {
        demand.replicas += derived_;
        if (!bytes_per_step_) demand.replicas += persistent_;
        if (bytes_per_step_) demand.fixed.bytes += persistent_.bytes / static_cast<double>(turns);
      });
      add_persistent(batch, states, turns, bytes_per_step_ ? 1 : turns);
    });
  }

  /// All the derived weights, or all the persistent state, out of turn. It records nothing.
  [[nodiscard]] Batch gather(bool derived, const py::list& states) {
    Batch batch;
    derived ? add_derived(batch, 1) : add_persistent(batch, states, 1, 1);
    return batch;
  }

  /// Scans the gradients of `parameters`, which are on one device, for their norms. Where all are
  /// replicas, the same pass records them. Else it returns nothing, and has done nothing.
  std::optional<Unpacked> record_reduced(const py::list& parameters) {
    std::optional<Unpacked> result;
    monitor_->guarded([&] {
      owners_.clear();
      for (Weight& weight : weights_) {
        if (weight.same_gradient) owners_[weight.ref.get().ptr()] = &weight;
      }
      Batch batch;
      for (const py::handle parameter : parameters) {
        const auto owner = owners_.find(parameter.ptr());
        if (owner == owners_.end()) return;
        const at::Tensor gradient = local_part(as_tensor(parameter).grad());
        if (!is_readable(gradient)) return;
        Label label = label_of(*owner->second, "grad");
        label.flags = detail::kDerived;
        monitor_->add(batch, gradient, label, kParts);
      }
      const c10::Device device = batch.held.at(0).device();
      const at::Tensor summaries = new_summaries(batch.held.size(), device);
      monitor_->recorder().tensors().record(batch.requests[device.is_cuda() ? 1 : 0],
                                            device.is_cuda(), monitor_->stream(),
                                            summaries_in(summaries));
      result = unpack_all(summaries);
    });
    return result;
  }

 private:
  static constexpr std::uint64_t kMaxTurns = 16;
  static constexpr Parts kParts = detail::parts_of(Role::kReplica);

  struct Weight {
    TensorRef ref;
    std::optional<py::str> master;
    std::string name;
    std::vector<std::pair<std::string, Label>> labels;  ///< Its own, and its state's, by key.
    std::uint64_t turn;
    Group group;
    bool is_derived;
    bool same_gradient;
  };

  static detail::ScanWork work_of(double tensors, double bytes) noexcept {
    return {tensors / detail::kTensorsPerLaunch, tensors, bytes};
  }

  [[nodiscard]] bool has_turn(const Weight& weight, std::uint64_t turns) const noexcept {
    return (monitor_->current_step() + weight.turn) % turns == 0;
  }

  void add_derived(Batch& batch, std::uint64_t turns) {
    for (Weight& weight : weights_) {
      if (weight.is_derived && has_turn(weight, turns))
        add_to(batch, weight, "", as_tensor(weight.ref.get()), turns);
    }
  }

  /// `planned` is `turns` if the budget has chosen them, and else 1.
  void add_persistent(Batch& batch, const py::list& states, std::uint64_t turns,
                      std::uint64_t planned) {
    owners_.clear();
    for (Weight& weight : weights_) {
      if (!has_turn(weight, turns)) continue;
      py::object updated = weight.ref.get();
      if (!weight.is_derived) add_to(batch, weight, "", as_tensor(updated), planned);
      if (weight.master) {
        updated = own_attribute(updated, *weight.master);
        add_to(batch, weight, "master", as_tensor(updated), planned);
      }
      if (updated) owners_[updated.ptr()] = &weight;
    }
    for (const py::handle state : states) add_state(batch, state, planned);
  }

  template <class Fill>
  void record(Fill&& fill) {
    const auto timing = monitor_->timed(CostPart::kReplicas);
    monitor_->guarded([&] {
      Batch batch;
      has_unreadable_ = false;
      fill(batch);
      if (has_unreadable_) {
        monitor_->note_unwatched(
            "weights or optimizer state of a kind of tensor that cannot be read are not compared");
      }
      const py::gil_scoped_release others_may_run;
      monitor_->submit(batch);
    });
  }

  Label label_of(Weight& weight, std::string_view key) {
    for (const auto& [known, label] : weight.labels) {
      if (known == key) return label;
    }
    const std::string name = key.empty() ? weight.name : fmt::format("{}:{}", weight.name, key);
    return weight.labels.emplace_back(key, monitor_->site(name, Kind::kReplica, weight.group))
        .second;
  }

  /// Adds a weight, or its state under `key`. `turns` is 1 unless the budget has planned more.
  /// Ranks with batches of other sizes may plan other turns, so tensors that always come together
  /// get an aggregate that is the same on all ranks.
  void add_to(Batch& batch, Weight& weight, std::string_view key, const at::Tensor& whole,
              std::uint64_t turns) {
    const at::Tensor tensor = local_part(whole);
    if (!tensor.defined() || tensor.numel() == 0) return;
    if (!is_readable(tensor)) {
      has_unreadable_ = true;
      return;
    }
    Label label = label_of(weight, key);
    if (turns > 1) {
      constexpr std::uint32_t kAggregates = detail::Plan::kMaxTurns;
      label.peer = 1 + static_cast<std::uint32_t>(weight.turn % kAggregates);
      if (weight.is_derived && key.empty()) {  // Damage between its turns leaves no trace in it.
        label.peer += kAggregates;
        label.one_in = static_cast<std::uint32_t>(turns);
      }
    }
    monitor_->add(batch, tensor, label, kParts);
  }

  static py::object placements(py::handle tensor) {
    return py::getattr(tensor, "placements", py::none());
  }

  /// Adds one optimizer's state for the weights in `owners_`. Only state with its weight's shape
  /// and placements is sure to be replicated as that is.
  void add_state(Batch& batch, py::handle state, std::uint64_t turns) {
    if (!PyDict_Check(state.ptr())) return;
    for (const auto& [parameter, fields] : py::reinterpret_borrow<py::dict>(state)) {
      const auto owner = owners_.find(parameter.ptr());
      if (owner == owners_.end() || !PyDict_Check(fields.ptr())) continue;
      const at::Tensor weight = as_tensor(parameter);
      for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(fields)) {
        const at::Tensor tensor = as_tensor(value);
        if (!tensor.defined() || !PyUnicode_Check(key.ptr()) || tensor.layout() != at::kStrided ||
            tensor.sizes() != weight.sizes() ||
            (is_subclass(tensor) && !placements(value).equal(placements(parameter)))) {
          continue;
        }
        add_to(batch, *owner->second, key.cast<std::string_view>(), tensor, turns);
      }
    }
  }

  std::shared_ptr<TorchMonitor> monitor_;
  std::optional<std::uint64_t> bytes_per_step_;
  detail::ScanWork persistent_;
  detail::ScanWork derived_;
  std::uint64_t persistent_bytes_ = 0;
  bool has_unreadable_ = false;  ///< `add_to` has passed a tensor over.
  std::deque<Weight> weights_;
  std::unordered_map<const PyObject*, Weight*> owners_;  ///< Valid within one call.
};

}  // namespace sdcwatch::pytorch
