#pragma once

// Kernels that Python launches past the dispatcher: Inductor's, Triton's, and functions that a user
// has opted in. bindings/python/sdcwatch/_kernels knows their arguments. All of it needs the GIL.

#include "../core/python_values.hpp"
#include "gate.hpp"
#include "op_work.hpp"
#include "operands.hpp"
#include "rerun_context.hpp"

namespace sdcwatch::pytorch {

/// One call, as a `Launch` of the Python package describes it. Its other arguments may be objects
/// that change, so only one without such objects is ever detached.
class PythonCall final : public detail::Rerun {
 public:
  /// A kernel that `takes_pointers` may reach any of a tensor's storage.
  PythonCall(c10::Device device, double scratch_bytes, bool takes_pointers) noexcept
      : device_(device), scratch_bytes_(scratch_bytes), takes_pointers_(takes_pointers) {}

  /// `prepare()` gives the `Launch`, or None.
  template <class Prepare>
  bool describe(detail::OpCall& call, Prepare&& prepare) {
    launch_ = in_python(prepare);
    if (launch_.is_none()) return false;
    is_generated_ = launch_.attr("is_generated").cast<bool>();
    call.has_independent_blocks = launch_.attr("has_independent_blocks").cast<bool>();
    call.name = launch_.attr("name").cast<std::string>();
    std::optional<at::Generator> generator;
    if (!takes_pointers_) generator = RerunContext::default_generator(device_);
    call.setting =
        detail::mix(context_.emplace(call, device_, !takes_pointers_, generator).settings(),
                    hash_of("setting"));
    call.identity = hash_of("identity");
    return add_operands(call, launch_.attr("tensors").cast<std::vector<at::Tensor>>(),
                        launch_.attr("is_written").cast<std::vector<bool>>());
  }

  /// `result` is what the job's own run has returned.
  bool complete(detail::OpCall& call, py::handle result) {
    if (context_) call.identity += context_->after_first_run();
    const py::object outputs = in_python([&] { return launch_.attr("finish")(result); });
    if (outputs.is_none()) {
      call.obstacle = Obstacle::kHiddenState;
      return false;
    }
    call.variant = hash_of("variant");
    call.order = launch_.attr("order").cast<SumOrder>();
    const auto tensors = outputs.cast<std::vector<at::Tensor>>();
    const auto given = call.operands();
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i];
      if (tensor.device() != device_ || tensor.numel() == 0) continue;
      const auto holds_it = [&](const detail::Operand& operand) {
        return address_of(tensor.const_data_ptr()) - address_of(operand.matrix.data) <
               detail::extent_bytes(operand.matrix);
      };
      if (is_plain(tensor) && std::ranges::any_of(given, holds_it)) continue;
      const auto allocated = AllocatedResult::add(call, tensor);
      if (!allocated) return false;
      results_.emplace_back(i, *allocated);
      allocated_bytes_ += static_cast<double>(tensor.nbytes());
    }
    return std::ranges::any_of(call.operands(), &detail::Operand::is_written);
  }

  void run(detail::Addresses& addresses, Stream stream) override {
    if (!context_) return;
    const py::gil_scoped_acquire gil;
    outputs_.clear();
    if (!may_allocate(device_, allocated_bytes_, scratch_bytes_))
      throw detail::CheckSkipped("it needs more memory than verify_bytes gives");
    context_->rerun(stream, [&](const std::optional<at::Generator>& /*generator*/) {
      std::vector<at::Tensor> tensors;
      tensors.reserve(views_.size());
      for (const View& view : views_) {
        tensors.push_back(
            view.constant.defined()
                ? view.constant
                : view.form.at(static_cast<std::byte*>(addresses[view.slot]) + view.offset));
      }
      const py::object outputs = in_python([&] { return launch_.attr("run")(tensors); });
      if (outputs.is_none()) throw detail::CheckSkipped("the job leaves no memory for its result");
      outputs_ = outputs.cast<std::vector<at::Tensor>>();
    });
    for (const auto& [i, result] : results_) result.find(outputs_.at(i), addresses);
  }

  void release() noexcept override { outputs_.clear(); }

  /// The copy holds none of the job's tensors, and may be used and dropped without the GIL.
  [[nodiscard]] std::shared_ptr<Rerun> detach(detail::OpCall& /*call*/) override {
    if (!in_python([&] { return launch_.attr("let_go")(); }).cast<bool>()) return nullptr;
    return {new PythonCall(*this), [](PythonCall* copy) {
              if (Py_IsInitialized() == 0) return;
              const py::gil_scoped_acquire gil;
              delete copy;
            }};
  }

  [[nodiscard]] std::string arguments() const override {
    const py::gil_scoped_acquire gil;
    std::vector<std::string> parts;
    parts.reserve(views_.size());
    for (const View& view : views_) {
      parts.push_back(
          fmt::format(R"({{"operand":{},"offset":{},"sizes":[{}],"strides":[{}],"dtype":"{}"}})",
                      view.constant.defined() ? "null" : std::to_string(view.slot), view.offset,
                      c10::Join(",", view.form.sizes), c10::Join(",", view.form.strides),
                      c10::toString(view.form.options.dtype().toScalarType())));
    }
    return fmt::format(R"({{"tensors":[{}],"call":{}}})", c10::Join(",", parts),
                       launch_.attr("as_json")().cast<std::string>());
  }

 private:
  /// A tensor among the arguments. It lies in an operand, or is passed on as it is.
  struct View {
    TensorForm form;
    std::size_t slot = 0;
    std::uintptr_t offset = 0;
    at::Tensor constant{};
  };

  static std::uintptr_t address_of(const void* data) noexcept {
    return reinterpret_cast<std::uintptr_t>(data);
  }

  [[nodiscard]] std::uint64_t hash_of(const char* field) const {
    return detail::hash_text(launch_.attr(field).cast<std::string>());
  }

  template <class Call>
  static py::object in_python(Call&& call) {
    try {
      return call();
    } catch (const py::error_already_set& error) {
      pass_on(error);
    }
  }

  /// The memory that the kernel may touch through a tensor. One that is written by hand and given
  /// a bare pointer may go past the view, as with `offsets[:-1]`.
  [[nodiscard]] std::pair<std::uintptr_t, std::uintptr_t> reach_of(const at::Tensor& tensor) const {
    const bool is_whole = takes_pointers_ && !is_generated_;
    const std::uintptr_t begin =
        address_of(is_whole ? tensor.storage().data() : tensor.const_data_ptr());
    return {begin,
            begin + (is_whole ? tensor.storage().nbytes() : detail::extent_bytes(span_of(tensor)))};
  }

  /// Tensors whose memory overlaps share an operand, so that they overlap alike in a copy.
  bool add_operands(detail::OpCall& call, const std::vector<at::Tensor>& tensors,
                    const std::vector<bool>& is_written) {
    std::vector<std::size_t> by_address;
    for (std::size_t i = 0; i < tensors.size(); ++i) {
      const at::Tensor& tensor = tensors[i];
      if (!is_readable(tensor)) return false;
      View& view = views_.emplace_back(View{TensorForm(tensor)});
      call.setting = detail::mix(call.setting, view.form.hash());
      if (tensor.numel() == 0 || (tensor.device() != device_ && !is_written.at(i))) {
        view.constant = tensor;
        continue;
      }
      const bool may_write = is_written.at(i) || (takes_pointers_ && tensor.is_cuda());
      if (!is_plain(tensor) || tensor.device() != device_ || (may_write && may_be_shared(tensor)))
        return false;
      // The budget knows nothing of a large buffer around a small view.
      const auto [begin, end] = reach_of(tensor);
      if (end - begin > 8 * detail::extent_bytes(span_of(tensor)) + (4 << 20)) return false;
      by_address.push_back(i);
    }
    const auto begin_of = [&](std::size_t i) { return reach_of(tensors[i]).first; };
    std::ranges::stable_sort(by_address, {}, begin_of);
    std::vector<std::vector<std::size_t>> groups;
    std::uintptr_t end = 0;
    for (const std::size_t i : by_address) {
      if (begin_of(i) >= end) groups.emplace_back();
      groups.back().push_back(i);
      end = std::max(end, reach_of(tensors[i]).second);
    }
    // In the order of the arguments, which unlike that of addresses is the same in each call.
    std::ranges::sort(groups, {}, [](const auto& group) { return std::ranges::min(group); });
    if (groups.empty() || groups.size() > detail::kMaxOperands) return false;
    for (const auto& group : groups) add_operand(call, tensors, is_written, group);
    return true;
  }

  void add_operand(detail::OpCall& call, const std::vector<at::Tensor>& tensors,
                   const std::vector<bool>& is_written, std::span<const std::size_t> group) {
    const at::Tensor& first = tensors[group[0]];
    Matrix matrix = span_of(first);
    const std::uintptr_t begin = reach_of(first).first;
    matrix.data = static_cast<const std::byte*>(matrix.data) - (address_of(matrix.data) - begin);
    std::uintptr_t end = begin;
    bool writes = false;
    for (const std::size_t i : group) {
      const Matrix own = span_of(tensors[i]);
      views_[i].slot = call.count;
      views_[i].offset = address_of(own.data) - begin;
      call.setting = detail::mix(call.setting, call.count, views_[i].offset);
      end = std::max(end, reach_of(tensors[i]).second);
      writes = writes || is_written[i];
      if (own.dtype != matrix.dtype) matrix.dtype = Dtype::kInt8;
    }
    matrix.columns = matrix.row_stride = (end - begin) / detail::size_of(matrix.dtype);
    if (group.size() == 1 && !takes_pointers_) {
      const std::optional<Matrix> elements = elements_of(first);
      if (elements && !detail::overlaps_itself(*elements)) matrix = *elements;
    }
    call.add(matrix, writes ? Access::kUpdate : Access::kRead);
    call.slots[call.count - 1].is_partly_updated =
        writes && (!is_generated_ || group.size() > 1 || !first.is_non_overlapping_and_dense());
  }

  c10::Device device_;
  double scratch_bytes_;
  double allocated_bytes_ = 0;
  bool takes_pointers_;
  bool is_generated_ = false;
  py::object launch_;
  std::optional<RerunContext> context_;
  std::vector<View> views_;
  std::vector<std::pair<std::size_t, AllocatedResult>> results_;
  std::vector<at::Tensor> outputs_;  ///< Of the last run.
};

/// Wraps a Python callable as one kind of kernel. A call that is not due makes no Python frame.
class PythonHook {
 public:
  /// `prepare(args, kwargs)` returns the `Launch` of a call that is due, or None.
  static py::object wrap(py::object function, const std::string& kind, bool takes_pointers,
                         py::object prepare) {
    static PyMethodDef method{"verified",
                              reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call)),
                              METH_VARARGS | METH_KEYWORDS, nullptr};
    const py::capsule owner(new PythonHook(std::move(function), VerifyGate::kind_named(kind),
                                           takes_pointers, std::move(prepare)),
                            [](void* hook) { delete static_cast<PythonHook*>(hook); });
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method, owner.ptr()));
  }

 private:
  PythonHook(py::object function, detail::KernelKind& kind, bool takes_pointers, py::object prepare)
      : function_(std::move(function)),
        kind_(kind),
        takes_pointers_(takes_pointers),
        prepare_(std::move(prepare)) {}

  static PyObject* call(PyObject* owner, PyObject* arguments, PyObject* keywords) {
    const auto& hook = *static_cast<const PythonHook*>(PyCapsule_GetPointer(owner, nullptr));
    const detail::ReentryGuard reentry;
    const VerifyGate* gate = reentry.is_outermost ? VerifyGate::current() : nullptr;
    const auto stop = gate != nullptr ? gate->count(hook.kind_) : std::nullopt;
    if (!stop) return PyObject_Call(hook.function_.ptr(), arguments, keywords);
    try {
      return hook.pass(*gate, *stop, arguments, keywords).release().ptr();
    } catch (py::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  }

  py::object pass(const VerifyGate& gate, VerifyGate::Stop stop, py::handle arguments,
                  py::handle keywords) const {
    PythonCall again(gate.device, gate.scratch_bytes, takes_pointers_);
    py::object result;
    gate.pass(
        stop, kind_, true, again,
        [&](detail::OpCall& described, std::uint64_t /*turn*/) {
          return again.describe(described, [&] {
            return prepare_(arguments,
                            keywords ? py::reinterpret_borrow<py::dict>(keywords) : py::dict());
          });
        },
        [&] {
          result = py::reinterpret_steal<py::object>(
              PyObject_Call(function_.ptr(), arguments.ptr(), keywords.ptr()));
          if (!result) throw py::error_already_set();
        },
        [&](detail::OpCall& described) { return again.complete(described, result); },
        [&] {
          return [&] {
            TouchedBytes bytes(gate.device);
            for (const py::handle part : {arguments, keywords, py::handle(result)})
              add_tensors(bytes, part, 3);
            return bytes.work(0, gate.scratch_bytes);
          };
        });
    return result;
  }

  /// Which of them a check must copy is not known here. It is taken to hold one copy of each.
  static void add_tensors(TouchedBytes& bytes, py::handle value, int depth) {
    if (!value || depth == 0) return;
    bytes.add(as_tensor(value), 1);
    if (PyTuple_Check(value.ptr()) || PyList_Check(value.ptr())) {
      for (const py::handle member : value) add_tensors(bytes, member, depth - 1);
    } else if (PyDict_Check(value.ptr())) {
      for (const auto& item : py::reinterpret_borrow<py::dict>(value))
        add_tensors(bytes, item.second, depth - 1);
    }
  }

  py::object function_;
  detail::KernelKind& kind_;
  bool takes_pointers_;
  py::object prepare_;
};

}  // namespace sdcwatch::pytorch
