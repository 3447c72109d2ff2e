#pragma once

#include <bit>

#include "../core/python_values.hpp"
#include "../core/torch_monitor.hpp"
#include "../scan/scan.hpp"
#include "../work/work_hash.hpp"

namespace sdcwatch::pytorch {

/// Records the weights and the optimizer state that several ranks must hold alike.
///
/// *Persistent* state keeps any damage, so it is recorded after the update, and may take turns. A
/// *derived* weight is replaced in each step, from a master copy or by an all-gather, so it is
/// recorded just before that. Its calls need the GIL.
class Replicas {
 public:
  /// Each optimizer's `state`, and whether that is replicated as the weights are.
  using States = std::vector<std::pair<py::object, bool>>;

  /// `prefix` starts the model's names. `bytes_per_step` overrides the budget for persistent state.
  Replicas(std::shared_ptr<TorchMonitor> monitor, std::string prefix,
           std::optional<std::uint64_t> bytes_per_step)
      : monitor_(std::move(monitor)), prefix_(std::move(prefix)), bytes_per_step_(bytes_per_step) {}

  /// What Python knows of a weight's copies. The fields are those of `Weight` in layout.py.
  struct Sharing {
    Group group;
    bool is_derived;
    std::optional<py::str> master;
    bool same_gradient;
    bool is_isolated;  ///< See `kIsolated`.
    bool is_presumed;
  };

  void add(TensorRef ref, std::string name, const Sharing& sharing) {
    const bool is_derived = sharing.is_derived;
    const bool master = sharing.master.has_value();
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
    Weight& weight = weights_.emplace_back(Weight{sharing, std::move(ref), std::move(name), turn});
    groups_.emplace(label_of(weight, "").group, sharing.group);
    follow({{&weight, "", tensor, true}});
  }

  /// Call it before the update, which would wipe out any damage since the last one.
  void record_derived(const States& states) {
    if (derived_.tensors == 0) return;
    record([&](Batch& batch) {
      const std::uint64_t turns = monitor_->budget().plan().replica_turns;
      add_all(batch, true, members(states, turns), turns);
    });
  }

  /// Call it after the update.
  void record_persistent(const States& states) {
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
      add_all(batch, false, members(states, turns), bytes_per_step_ ? 1 : turns);
      for (Weight* weight : gone_) retire(batch, *weight);
      with_writes([&](Writes& writes) {
        for (const auto& [index, group] : groups_) writes.record_factors(batch, prefix_, group);
      });
    });
  }

  /// Tells the judge that the model is gone, so that it waits for no more of its records.
  void retire_all() {
    record([&](Batch& batch) {
      for (Weight& weight : weights_) retire(batch, weight);
    });
  }

  /// All the derived weights, or all the persistent state, out of turn. It records nothing.
  [[nodiscard]] Batch gather(bool derived, const States& states) {
    Batch batch;
    for (const Member& member : members(states, 1)) {
      if (member.is_recorded(derived) && !member.weight->is_presumed) add_to(batch, member, 1);
    }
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
        with_writes([&](Writes& writes) {
          const History* history = writes.histories.find(gradient);
          label.work = history != nullptr && history->is_received
                           ? WorkHash::label_since_delivery(*history)
                           : WorkHash::label_of(writes.salt() * (monitor_->current_step() + 1));
          label.work |= detail::kIsolated;
        });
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

  struct Weight : Sharing {
    TensorRef ref;
    std::string name;
    std::uint64_t turn;
    std::vector<std::pair<std::string, Label>> labels{};  ///< Its own, and its state's, by key.
    WorkHash work{};
    std::uint64_t numbers = 0;       ///< A hash of its state that is not in tensors.
    std::uint32_t as_delivered = 0;  ///< Its `Label::work` while it is as a collective left it.
  };

  /// A weight, or with a `key`, its master copy or a part of its optimizer state.
  struct Member {
    Weight* weight;
    std::string_view key;  ///< Valid within one call.
    at::Tensor tensor;
    bool is_replicated;
    const void* optimizer = nullptr;

    [[nodiscard]] bool is_recorded(bool derived) const noexcept {
      return is_replicated && (weight->is_derived && key.empty()) == derived;
    }
  };

  static detail::ScanWork work_of(double tensors, double bytes) noexcept {
    return {tensors / detail::kTensorsPerLaunch, tensors, bytes};
  }

  [[nodiscard]] bool has_turn(const Weight& weight, std::uint64_t turns) const noexcept {
    return (monitor_->current_step() + weight.turn) % turns == 0;
  }

  template <class Work>
  static void with_writes(Work&& work) noexcept {
    if (Writes* writes = Writes::current()) writes->locked([&] { work(*writes); });
  }

  /// The weights whose turn it is, with all that belongs to them.
  std::vector<Member> members(const States& states, std::uint64_t turns) {
    std::vector<Member> all;
    owners_.clear();
    gone_.clear();
    for (Weight& weight : weights_) {
      if (!has_turn(weight, turns)) continue;
      py::object updated = weight.ref.get();
      if (!as_tensor(updated).defined()) gone_.push_back(&weight);
      all.push_back({&weight, "", local_part(as_tensor(updated)), true});
      if (weight.master) {
        updated = own_attribute(updated, *weight.master);
        all.push_back({&weight, "master", local_part(as_tensor(updated)), true});
      }
      if (updated) owners_[updated.ptr()] = &weight;
      weight.numbers = 0;
    }
    for (const auto& [state, is_replicated] : states) add_state(all, state, is_replicated);
    return all;
  }

  /// Brings the weights' hashes of work up to date.
  static void follow(const std::vector<Member>& members) noexcept {
    with_writes([&](Writes& writes) {
      for (const auto& [weight, key, tensor, is_replicated, optimizer] : members) {
        if (!is_readable(tensor) || tensor.numel() == 0) continue;
        const History& history =
            weight->work.follow(writes, tensor, {weight->name, key, optimizer, is_replicated});
        if (key.empty())
          weight->as_delivered = history.is_received ? WorkHash::label_since_delivery(history) : 0;
      }
    });
  }

  /// `turns` is 1 unless the budget has planned more.
  void add_all(Batch& batch, bool derived, const std::vector<Member>& members,
               std::uint64_t turns) {
    follow(members);
    for (const Member& member : members) {
      if (member.is_recorded(derived)) add_to(batch, member, turns);
    }
  }

  static void retire(Batch& batch, Weight& weight) {
    for (auto& [key, label] : std::exchange(weight.labels, {})) {
      label.flags = detail::kSetting;
      label.work = detail::kRetired;
      batch.requests[0].push_back({std::span<const double>(), Parts::kDigest, label});
    }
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

  /// Ranks with batches of other sizes may plan other turns, so tensors that always come together
  /// get an aggregate that is the same on all ranks.
  void add_to(Batch& batch, const Member& member, std::uint64_t turns) {
    constexpr std::uint32_t kAggregates = detail::Plan::kMaxTurns;
    Weight& weight = *member.weight;
    const std::string_view key = member.key;
    const at::Tensor& tensor = member.tensor;
    if (!tensor.defined() || tensor.numel() == 0) return;
    if (!is_readable(tensor)) {
      has_unreadable_ = true;
      return;
    }
    Label label = label_of(weight, key);
    if (turns > 1) {
      label.peer = 1 + static_cast<std::uint32_t>(weight.turn % kAggregates);
      if (weight.is_derived && key.empty()) {  // Damage between its turns leaves no trace in it.
        label.peer += kAggregates;
        label.one_in = static_cast<std::uint32_t>(turns);
      }
    }
    if (weight.is_presumed) label.peer += 2 * kAggregates + 1;
    label.work = key.empty() && weight.as_delivered != 0 ? weight.as_delivered
                                                         : weight.work.label(weight.numbers);
    label.work |=
        (weight.is_isolated ? detail::kIsolated : 0) | (weight.is_presumed ? detail::kPresumed : 0);
    monitor_->add(batch, tensor, label, kParts);
  }

  static py::object placements(py::handle tensor) {
    return py::getattr(tensor, "placements", py::none());
  }

  /// Adds one optimizer's state for the weights in `owners_`. Only state with its weight's shape
  /// and placements is sure to be replicated as that is.
  void add_state(std::vector<Member>& all, py::handle state, bool is_replicated) {
    if (!PyDict_Check(state.ptr())) return;
    for (const auto& [parameter, fields] : py::reinterpret_borrow<py::dict>(state)) {
      const auto owner = owners_.find(parameter.ptr());
      if (owner == owners_.end() || !PyDict_Check(fields.ptr())) continue;
      const at::Tensor weight = as_tensor(parameter);
      for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(fields)) {
        if (!PyUnicode_Check(key.ptr())) continue;
        if (PyLong_Check(value.ptr()) || PyFloat_Check(value.ptr()))
          owner->second->numbers += detail::mix(static_cast<std::uint64_t>(py::hash(value)));
        const at::Tensor tensor = as_tensor(value);
        if (!tensor.defined() || tensor.layout() != at::kStrided) continue;
        const bool is_like_weight =
            tensor.sizes() == weight.sizes() &&
            (!is_subclass(tensor) || placements(value).equal(placements(parameter)));
        all.push_back({owner->second, key.cast<std::string_view>(), local_part(tensor),
                       is_replicated && is_like_weight, state.ptr()});
      }
    }
  }

  std::shared_ptr<TorchMonitor> monitor_;
  std::string prefix_;
  std::optional<std::uint64_t> bytes_per_step_;
  detail::ScanWork persistent_;
  detail::ScanWork derived_;
  std::uint64_t persistent_bytes_ = 0;
  bool has_unreadable_ = false;  ///< `add_to` has passed a tensor over.
  std::deque<Weight> weights_;
  std::map<std::uint16_t, Group> groups_;
  std::vector<Weight*> gone_;                            ///< Those that `members` has not found.
  std::unordered_map<const PyObject*, Weight*> owners_;  ///< Valid within one call.
};

}  // namespace sdcwatch::pytorch
