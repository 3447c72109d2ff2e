#pragma once

#include "../core/python_values.hpp"
#include "writes.hpp"

namespace sdcwatch::pytorch {

/// Adds each step of a torch optimizer to the histories of its weights: the settings, and what was
/// done to the gradient. Its calls need the GIL.
class Update {
 public:
  /// Call it as the outermost optimizer's step begins. `is_separable` says that the update of one
  /// weight depends on nothing of the others.
  static void begin(const py::list& param_groups, const std::string& kind, bool is_separable) {
    end();
    Writes* writes = Writes::current();
    if (writes == nullptr) return;
    // Reading Python's objects may run Python, and so must come before the lock.
    std::vector<ParamGroup> groups;
    for (const py::handle group : param_groups) groups.push_back(read(group));
    writes->locked([&] {
      Pending& update = pending();
      update = {{}, is_separable, true};
      ++writes->updates_under_way;
      const std::uint64_t shared = note_step(*writes, kind);
      for (std::size_t index = 0; index < groups.size(); ++index) {
        const std::uint64_t settings = shared + note_settings(*writes, groups[index], index);
        for (const auto& [weight, gradient] : groups[index].weights) {
          History& history = writes->histories.of(Histories::storage_of(weight));
          if (!std::exchange(history.is_weight, true))
            note(*writes, "began to update new memory as ", history);
          history.is_state = true;
          history.is_received = false;
          if (!gradient.defined()) note(*writes, "had no gradient for ", history);
          update.parts.push_back(
              {&history, gradient.defined(), writes->histories.find(gradient),
               is_readable(gradient) && gradient.nbytes() == gradient.storage().nbytes(),
               detail::mix(settings, weight.storage_offset())});
        }
      }
    });
    Writes::is_updating() = true;
  }

  /// Call it as that step ends. The gradients count only now, since its hooks may write them.
  static void end() noexcept {
    Writes::is_updating() = false;
    const Pending update = std::exchange(pending(), {});
    Writes* writes = Writes::current();
    if (writes == nullptr || !update.is_open) return;
    writes->locked([&] {
      if (writes->updates_under_way == 0) return;  // The histories were dropped meanwhile.
      --writes->updates_under_way;
      std::uint64_t of_all = writes->has_drawn.exchange(false) ? writes->salt() : 0;
      for (const Part& part : update.parts) {
        const std::uint64_t hash = detail::mix(part.settings, note_gradient(*writes, part));
        add(*part.weight, hash);
        of_all += update.is_separable ? 0 : hash;
      }
      for (const Part& part : update.parts) {
        add(*part.weight, of_all);
        if (part.gradient != nullptr) part.gradient->settle();
      }
      writes->touched += update.parts.size();
    });
  }

 private:
  static constexpr std::size_t kMaxValueBytes = 60;

  struct Setting {
    std::string name;
    std::string value;
    at::Tensor on_device{};
  };

  struct ParamGroup {
    std::vector<Setting> settings;
    std::vector<std::pair<at::Tensor, at::Tensor>> weights;  ///< With their gradients.
  };

  struct Part {
    History* weight;
    bool has_gradient;
    History* gradient;
    bool is_gradient_whole;  ///< It is no view of a bucket.
    std::uint64_t settings;
  };

  struct Pending {
    std::vector<Part> parts;
    bool is_separable = true;
    bool is_open = false;
  };

  static Pending& pending() noexcept {
    static thread_local Pending update;
    return update;
  }

  /// A weight that the step itself has received, as under ZeRO 1, is the same whatever came before.
  static void add(History& weight, std::uint64_t hash) noexcept {
    weight.sum += hash;
    if (weight.is_received) weight.settled += hash;
  }

  /// A setting's exact value. Other objects than numbers and texts give their type.
  static std::string text_of(py::handle value, int depth = 0) {
    if (const at::Tensor tensor = as_tensor(value); tensor.defined()) {
      const bool is_number = is_readable(tensor) && tensor.is_cpu() && tensor.numel() == 1;
      return is_number ? fmt::format("{}", detail::value_at(tensor.const_data_ptr(),
                                                            dtype_of(tensor.scalar_type())))
                       : "a tensor";
    }
    if (PyFloat_Check(value.ptr())) return fmt::format("{}", PyFloat_AS_DOUBLE(value.ptr()));
    if ((PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) && depth < 2) {
      std::string text;
      for (const py::handle each : value)
        text += (text.empty() ? "" : ", ") + text_of(each, depth + 1);
      return '(' + text + ')';
    }
    const bool is_plain = value.is_none() || PyUnicode_Check(value.ptr()) ||
                          (PyNumber_Check(value.ptr()) != 0 && PySequence_Check(value.ptr()) == 0);
    return is_plain ? py::str(value).cast<std::string>() : Py_TYPE(value.ptr())->tp_name;
  }

  static ParamGroup read(py::handle group) {
    ParamGroup read;
    if (!PyDict_Check(group.ptr())) return read;
    for (const auto& [key, value] : py::reinterpret_borrow<py::dict>(group)) {
      std::string name = py::str(key);
      if (name == "params") {
        for (const py::handle parameter : value) {
          const at::Tensor whole = as_tensor(parameter);
          const at::Tensor weight = local_part(whole);
          if (is_readable(weight)) read.weights.emplace_back(weight, gradient_of(parameter, whole));
        }
      } else if (name != "param_names") {
        const at::Tensor tensor = as_tensor(value);
        const bool is_factor = tensor.defined() && tensor.is_cuda() && tensor.numel() == 1;
        read.settings.push_back(
            {std::move(name), text_of(value), is_factor ? tensor : at::Tensor()});
      }
    }
    return read;
  }

  /// Transformer Engine's optimizers take a gradient of another type from `decoupled_grad`.
  static at::Tensor gradient_of(py::handle parameter, const at::Tensor& weight) {
    static const py::handle decoupled = interned("decoupled_grad");
    return local_part(weight.grad().defined() ? weight.grad()
                                              : as_tensor(own_attribute(parameter, decoupled)));
  }

  /// A rank that has skipped an update counts its steps as the others do, and shows it only by
  /// having reduced its gradients twice.
  static std::uint64_t note_step(Writes& writes, const std::string& kind) {
    const std::uint64_t reduces = writes.all_reduces;
    writes.acts.note({detail::hash_text(kind)}, [&] { return "stepped " + kind; });
    writes.acts.note({detail::hash_text("all-reduces"), 0, reduces, true}, [&] {
      return writes.usual_all_reduces != 0 && reduces >= 2 * writes.usual_all_reduces
                 ? fmt::format("skipped an update, and so took {} all-reduces to the next", reduces)
                 : fmt::format("took {} all-reduces to an update", reduces);
    });
    return detail::mix(detail::hash_text(kind), reduces);
  }

  static std::uint64_t note_settings(Writes& writes, const ParamGroup& group, std::size_t index) {
    std::uint64_t sum = 0;
    for (const Setting& setting : group.settings) {
      const std::uint64_t key = detail::hash_text(setting.name);
      const std::uint64_t hash = detail::mix(key, detail::hash_text(setting.value));
      const bool is_unseen = setting.on_device.defined() && !writes.add_factor(setting.on_device);
      sum += hash + (is_unseen ? writes.salt() : 0);
      const auto words = [&] {
        return fmt::format("had {} = {}{}", setting.name, setting.value.substr(0, kMaxValueBytes),
                           index == 0 ? "" : fmt::format(" in param group {}", index));
      };
      writes.acts.note({key, index, hash, true}, words);
    }
    return sum;
  }

  static void note(Writes& writes, std::string_view what, const History& weight) {
    writes.acts.note({detail::hash_text(what), weight.name_hash}, [&] {
      return fmt::format("{}{}", what, weight.name.empty() ? "a weight" : weight.name);
    });
  }

  /// A hash of the gradient's history since it was reduced.
  static std::uint64_t note_gradient(Writes& writes, const Part& part) {
    History& weight = *part.weight;
    if (!part.has_gradient) return 0;
    const History* gradient = part.gradient;
    const bool is_received = gradient != nullptr && gradient->is_received;
    if (is_received && gradient->reduced_in != nullptr) {
      weight.reduced_in = gradient->reduced_in;
    } else {
      weight.had_own_gradient = true;
    }
    if (!is_received) {
      note(writes, "had a gradient that no collective delivered for ", weight);
      return writes.salt();
    }
    const bool is_named = part.is_gradient_whole && !weight.name.empty();
    for (const auto& [op, constants] : gradient->ops) {
      writes.acts.note(
          {detail::hash_text(*op), is_named ? weight.name_hash : 0, constants}, [&, op = op] {
            return fmt::format("had {} write {}", *op,
                               is_named ? "the gradient of " + weight.name : "a gradient");
          });
    }
    return detail::mix(gradient->since_settled(), 1);
  }
};

}  // namespace sdcwatch::pytorch
