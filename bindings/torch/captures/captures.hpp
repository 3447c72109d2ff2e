#pragma once

// What the Python package needs for its rolling context, its captures and its checkpoints.

#include <pybind11/stl.h>
#include <torch/csrc/autograd/function.h>

#include "../core/python_values.hpp"
#include "../core/torch_monitor.hpp"
#include "../scan/scan.hpp"
#include "weight_backup.hpp"

namespace sdcwatch::pytorch {

/// Holds the gradient that comes back for a model's output. Compiled autograd would trace a Python
/// hook, and so might fuse otherwise.
class OutputGradHook {
 public:
  static std::shared_ptr<OutputGradHook> of(const at::Tensor& output, bool goes_to_host) {
    auto owner = std::make_shared<OutputGradHook>();
    owner->goes_to_host_ = goes_to_host;
    if (const auto& node = output.grad_fn())
      node->add_tensor_pre_hook(std::make_unique<Hook>(owner, output.output_nr()));
    return owner;
  }

  /// The gradient. Empty if none has come, or it has been overwritten since.
  [[nodiscard]] std::optional<at::Tensor> get() {
    std::unique_lock lock(mutex_);
    const at::Tensor gradient = gradient_;
    const std::int64_t version = version_;
    lock.unlock();
    if (!gradient.defined() || gradient._version() != version) return std::nullopt;
    return local_part(gradient);
  }

 private:
  class Hook final : public torch::autograd::FunctionPreHook {
   public:
    Hook(std::weak_ptr<OutputGradHook> owner, std::size_t index) noexcept
        : owner_(std::move(owner)), index_(index) {}

    torch::autograd::variable_list operator()(
        const torch::autograd::variable_list& grads) override {
      const std::shared_ptr<OutputGradHook> owner = owner_.lock();
      if (owner && index_ < grads.size() && grads[index_].defined()) owner->keep(grads[index_]);
      return grads;
    }
    void compiled_args(torch::dynamo::autograd::CompiledNodeArgs& /*args*/) const override {}

   private:
    std::weak_ptr<OutputGradHook> owner_;
    std::size_t index_;
  };

  /// Keeps a copy, since a pipeline may receive the next gradient into the same buffer. A large one
  /// on a CPU is only held, since copying is slow there.
  void keep(const at::Tensor& gradient) noexcept {
    constexpr std::size_t kMostCopiedOnCpu = 256 << 10;
    try {
      const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
      const c10::AutoGradMode no_grad(false);
      // The gradient of a loss is made anew for each pass, and its copy would be a launch.
      const bool copies =
          is_readable(gradient) && (gradient.is_cuda() ? gradient.numel() > 1 || goes_to_host_
                                                       : gradient.nbytes() <= kMostCopiedOnCpu);
      at::Tensor kept =
          !copies ? gradient
          : goes_to_host_ && gradient.is_cuda()
              ? gradient.to(gradient.options().device(at::kCPU), /*non_blocking=*/true)
              : gradient.clone();
      const std::lock_guard lock(mutex_);
      version_ = kept._version();
      std::swap(gradient_, kept);
    } catch (const std::exception&) {
      return;  // Out of memory. The capture will say that the gradient is missing.
    }
  }

  std::mutex mutex_;
  at::Tensor gradient_;
  std::int64_t version_ = 0;
  bool goes_to_host_ = false;
};

/// The digest of up to the last `most` elements in memory. It stays on the device, so nothing
/// waits.
inline at::Tensor digest_of_end(const at::Tensor& tensor, std::int64_t most) {
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks | c10::autograd_dispatch_keyset);
  at::Tensor end = tensor;
  if (tensor.numel() > most) {
    const at::Tensor dense = without_holes(tensor);
    end = dense.as_strided({most}, {1}, dense.storage_offset() + dense.numel() - most);
  }
  return scan_tensors(end, Parts::kDigest);
}

inline void bind_capture_types(py::module_& module) {
  using namespace detail;
  py::enum_<CaptureReason>(module, "CaptureReason")
      .value("nan", CaptureReason::kNan)
      .value("spike", CaptureReason::kSpike)
      .value("finding", CaptureReason::kFinding)
      .value("follow_up", CaptureReason::kFollowUp)
      .value("call", CaptureReason::kCall)
      .value("request", CaptureReason::kRequest);
  py::class_<OutputGradHook, std::shared_ptr<OutputGradHook>>(module, "OutputGradHook")
      .def(py::init(&OutputGradHook::of))
      .def("get", &OutputGradHook::get);
  py::class_<WeightBackup>(module, "WeightBackup")
      .def(py::init<std::shared_ptr<TorchMonitor>, const std::vector<at::Tensor>&>())
      .def("guard_update", &WeightBackup::guard_update)
      .def("holds", &WeightBackup::holds)
      .def("copy_of", &WeightBackup::copy_of);
  module.def("local_part", local_part);
  module.def("is_readable", is_readable);
  module.def("digest_of_end", digest_of_end);
  module.def("read_digest", [](const at::Tensor& made) { return summaries_in(made)->digest(); });
  module.def(
      "digest",
      [](const at::Tensor& tensor) {
        return summaries_in(scan_tensors(tensor, Parts::kDigest).cpu())->digest();
      },
      py::call_guard<py::gil_scoped_release>());
}

/// A grant for Python: its token, whether there is room, and its reason.
using Granted = std::optional<std::tuple<std::uint64_t, bool, detail::CaptureReason>>;

inline void bind_captures(py::class_<TorchMonitor, std::shared_ptr<TorchMonitor>>& monitor) {
  using namespace detail;
  using WithoutGil = py::call_guard<py::gil_scoped_release>;
  static constexpr auto kShared = [](TorchMonitor& r) -> SharedState& {
    return r.recorder().shared();
  };
  static constexpr auto kTrigger = [](TorchMonitor& r) -> CaptureTrigger& {
    return kShared(r).control.captures();
  };
  static constexpr auto kGranted = [](const std::optional<CaptureGrant>& grant) -> Granted {
    if (!grant) return std::nullopt;
    return std::tuple(grant->claim.token, grant->has_room, grant->claim.reason);
  };
  // A CPU's records are observed as they are made, and a GPU's by the drain.
  static constexpr auto kUnobserved = [](TorchMonitor& r) {
    return kShared(r).device ? kShared(r).drain.first_unread_step() : r.current_step();
  };
  monitor.def_property_readonly("step", &TorchMonitor::current_step)
      .def_property_readonly("unobserved_step", kUnobserved)
      .def(
          "catch_up", [](TorchMonitor& r) { r.guarded([&] { r.catch_up(); }); }, WithoutGil())
      .def("note_model_call",
           [](TorchMonitor& r, double launches, double bytes) {
             r.budget().note([&](Demand& demand) {
               demand.fixed += {launches, 0, bytes};
               demand.hook_ns += hook_ns::kModelCall;
             });
           })
      .def("identity",
           [](TorchMonitor& r) {
             const Identity& who = kShared(r).identity;
             return std::tuple(py::bytes(who.job_id), py::bytes(who.node_id),
                               py::bytes(who.gpu_uuid), py::bytes(who.pci_address), who.run);
           })
      .def("enable_captures", [](TorchMonitor& r, std::uint64_t group,
                                 bool is_alone) { kTrigger(r).enable(group, is_alone); })
      .def("take_scheduled_capture",
           [](TorchMonitor& r) { return kTrigger(r).take_scheduled(r.current_step()); })
      .def("note_captured",
           [](TorchMonitor& r, std::uint64_t step) { kTrigger(r).note_captured(step); })
      .def("ask_for_capture",
           [](TorchMonitor& r, CaptureReason reason) { kTrigger(r).ask(reason, r.current_step()); })
      .def("take_capture_request",
           [](TorchMonitor& r) -> py::object {
             using namespace pybind11::literals;
             const std::optional<CaptureRequest> request =
                 kTrigger(r).take(r.current_step(), kUnobserved(r));
             if (!request) return py::none();
             py::object anomaly = py::none();
             if (const std::optional<Anomaly>& own = request->anomaly) {
               anomaly = py::dict("kind"_a = name_of(own->label.kind),
                                  "site"_a = kShared(r).names.name(own->label.site),
                                  "is_non_finite"_a = own->is_non_finite, "value"_a = own->value,
                                  "usual"_a = own->usual);
             }
             return py::make_tuple(request->reason, request->step, anomaly, request->only_joins);
           })
      .def(
          "find_grant",
          [](TorchMonitor& r, std::uint64_t step, std::uint64_t group) {
            return kGranted(kShared(r).control.quota().find(step, group));
          },
          WithoutGil())
      .def(
          "claim",
          [](TorchMonitor& r, std::uint64_t step, std::uint64_t group, CaptureReason reason,
             std::uint64_t bytes, std::uint64_t room) {
            SharedState& shared = kShared(r);
            return kGranted(
                shared.control.claim({step, group, reason, bytes, room, shared.identity.run}));
          },
          WithoutGil());
}

}  // namespace sdcwatch::pytorch
