#pragma once

#include <c10/core/AutogradState.h>
#include <torch/csrc/autograd/graph_task.h>

#include "../core/python_values.hpp"
#include "../core/torch_monitor.hpp"

namespace sdcwatch::pytorch {

/// True while this thread runs a model for evaluation.
inline bool& evaluating() noexcept {
  static thread_local bool value = false;
  return value;
}

/// Whether a module that runs now is part of a training step's forward pass: not evaluation, and
/// not checkpointing's second run. Reentrant checkpointing makes its first run inside an autograd
/// function, which turns off both kinds of gradient.
inline bool in_training_forward() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  return !evaluating() &&
         (state.get_grad_mode() || !(state.get_fw_grad_mode() || state.get_inference_mode())) &&
         torch::autograd::get_current_graph_task_id() == -1;
}

/// The first floating-point tensor in a module's output or arguments, or an undefined one. It skips
/// single numbers: a loss or a metric can spike or be NaN through the data alone. `outer`, if set,
/// gets the tensor as the job has it, which may be a DTensor around the result.
inline at::Tensor first_activation(py::handle value, at::Tensor* outer = nullptr, int depth = 3) {
  constexpr Py_ssize_t kMaxItems = 16;
  if (const at::Tensor tensor = local_part(as_tensor(value)); tensor.defined()) {
    if (outer != nullptr) *outer = as_tensor(value);
    const bool wanted = is_readable(tensor) && tensor.is_floating_point() && tensor.numel() != 1;
    return wanted ? tensor : at::Tensor();
  }
  if (depth == 0) return {};
  if (PyDict_Check(value.ptr()))
    return first_activation(py::reinterpret_steal<py::object>(PyDict_Values(value.ptr())), outer,
                            depth);
  if (!value || !(PyTuple_Check(value.ptr()) || PyList_Check(value.ptr()))) return {};
  for (Py_ssize_t i = 0; i < std::min(PySequence_Fast_GET_SIZE(value.ptr()), kMaxItems); ++i) {
    at::Tensor found = first_activation(PySequence_Fast_GET_ITEM(value.ptr(), i), outer, depth - 1);
    if (found.defined()) return found;
  }
  return {};
}

/// Records what one module returns. Its calls need the GIL.
class ActivationSite {
 public:
  ActivationSite(std::shared_ptr<TorchMonitor> monitor, std::string_view name, Group peers)
      : monitor_(std::move(monitor)), label_(monitor_->site(name, Kind::kActivation, peers)) {}

  void record(py::handle output) {
    if (!in_training_forward()) return;
    const auto timing = monitor_->timed(CostPart::kActivations);
    monitor_->guarded([&] {
      at::Tensor outer;
      const at::Tensor tensor = first_activation(output, &outer);
      if (!tensor.defined()) return;
      ++monitor_->activations;
      const std::uint32_t index = calls_.count(monitor_->current_step());
      monitor_->note_statistics(Kind::kActivation, 1, static_cast<double>(tensor.nbytes()), index);
      const detail::Sampling sampling = calls_.fit(monitor_->budget().plan().activations);
      if (!calls_.is_due(sampling)) return;

      const at::Tensor dense = without_holes(tensor);
      ScanQueue::Item item{{view_of(dense), Parts::kHistogram, label_},
                           {dense.is_same(tensor) ? outer : dense, dense, false},
                           deferral_};
      apply(sampling, monitor_->budget().model(), item.request);
      const py::gil_scoped_release others_may_run;
      monitor_->record_soon(std::move(item), dense.device());
    });
  }

  /// Records `output["loss"]`, where Hugging Face's models and others return their loss.
  void record_loss_in(py::handle output) {
    if (!PyDict_Check(output.ptr()) || !in_training_forward()) return;
    monitor_->guarded([&] {
      const at::Tensor loss = as_tensor(PyDict_GetItemString(output.ptr(), "loss"));
      const at::Tensor local = local_part(loss);
      if (is_readable(local) && local.is_floating_point() && local.numel() == 1)
        monitor_->record_loss(loss, local);
    });
  }

 private:
  std::shared_ptr<TorchMonitor> monitor_;
  Label label_;
  CallCounter calls_;
  SiteDeferral deferral_ = std::make_shared<std::atomic<Deferral>>();
};

}  // namespace sdcwatch::pytorch
