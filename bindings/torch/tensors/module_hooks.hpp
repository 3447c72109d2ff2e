#pragma once

// The fast path of the module hooks, which runs for every call of a module and makes no Python
// frame. Note [Module hooks], in bindings/python/sdcwatch/_torch/module_hooks.py, explains them.

#include "layers.hpp"

namespace sdcwatch::pytorch {

/// The C implementation of the hooks' descriptor, and of a layer's hook. All of it needs the GIL.
class ModuleHooks {
 public:
  /// Takes over reads of the descriptor class `descriptor`. The class keeps its Python `__get__`,
  /// which Dynamo traces, and to which new modules are passed on. `hooks` maps a module's id to its
  /// hook or None, and `call_code` is the code object of `Module.__call__`.
  static void install(const py::type& descriptor, py::dict hooks, py::object call_code) {
    auto* type = reinterpret_cast<PyTypeObject*>(descriptor.ptr());
    state() = {type->tp_descr_get, hooks.release(), call_code.release()};
    type->tp_descr_get = get;
  }

  /// While it is set, Python is told of modules that activation checkpointing reruns unhooked.
  static void seek(bool reports_recompute) noexcept {
    state().reports_recompute = reports_recompute;
  }

  /// A layer's hook: a Python function of the module and its arguments, which calls the module
  /// between `Layer::enter` and `Layer::leave`.
  static py::object hook_for(const std::shared_ptr<Layer>& layer) {
    static PyMethodDef method{
        "layer_hook", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_layer)),
        METH_VARARGS | METH_KEYWORDS, nullptr};
    const py::capsule owner(new std::shared_ptr(layer),
                            [](void* held) { delete static_cast<std::shared_ptr<Layer>*>(held); });
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method, owner.ptr()));
  }

 private:
  struct State {
    descrgetfunc python_get = nullptr;
    py::handle hooks;
    py::handle call_code;
    bool reports_recompute = false;
  };

  static State& state() noexcept {
    static State value;
    return value;
  }

  /// What `Module.compile` has set, or None.
  static py::object compiled_call_of(py::handle module) {
    static const py::handle name = interned("_compiled_call_impl");
    py::object own = own_attribute(module, name);
    return own ? own : py::none();
  }

  /// Whether `Module.__call__` is what reads the attribute. Other readers must not get the hook.
  static bool is_being_called() {
    PyFrameObject* frame = PyEval_GetFrame();
    if (frame == nullptr) return false;
    const auto code =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    return code.is(state().call_code);
  }

  /// The descriptor's `tp_descr_get`.
  static PyObject* get(PyObject* self, PyObject* module, PyObject* type) {
    const State& shared = state();
    if (module == nullptr || module == Py_None) return shared.python_get(self, module, type);
    const auto id = py::reinterpret_steal<py::object>(PyLong_FromVoidPtr(module));
    if (!id) return nullptr;
    PyObject* hook = PyDict_GetItem(shared.hooks.ptr(), id.ptr());
    const bool needs_python =
        hook == nullptr ? in_training_forward()
                        : hook == Py_None && shared.reports_recompute && in_unseen_second_forward();
    if (needs_python) return shared.python_get(self, module, type);
    if (hook != nullptr && hook != Py_None && is_being_called()) return PyMethod_New(hook, module);
    return compiled_call_of(module).release().ptr();
  }

  static PyObject* call_layer(PyObject* owner, PyObject* module_and_arguments, PyObject* keywords) {
    static const py::handle plain_call = interned("_call_impl");
    Layer& layer = **static_cast<std::shared_ptr<Layer>*>(PyCapsule_GetPointer(owner, nullptr));
    PyObject* module = PyTuple_GetItem(module_and_arguments, 0);
    if (module == nullptr) return nullptr;
    py::object call = compiled_call_of(module);
    if (call.is_none())
      call = py::reinterpret_steal<py::object>(PyObject_GetAttr(module, plain_call.ptr()));
    const auto arguments = py::reinterpret_steal<py::object>(
        call ? PyTuple_GetSlice(module_and_arguments, 1, PY_SSIZE_T_MAX) : nullptr);
    if (!arguments) return nullptr;

    layer.enter(arguments, keywords != nullptr ? keywords : Py_None);
    PyObject* output = PyObject_Call(call.ptr(), arguments.ptr(), keywords);
    const py::error_scope keeps_exception;  // The layer may have raised.
    layer.leave(output != nullptr ? output : Py_None);
    return output;
  }
};

}  // namespace sdcwatch::pytorch
