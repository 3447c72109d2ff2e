#pragma once

// The part of bindings/python/sdcwatch/_taps.py that runs for every call of a module, without a
// Python frame. All of it needs the GIL.

#include "layers.hpp"

namespace sdcwatch::pytorch {

class ModuleHooks {
 public:
  /// Answers for the descriptor class `kind` wherever the answer is known. The class keeps its
  /// Python `__get__`, which the compiler traces, and which still meets new modules. `by_id` maps a
  /// module's id to its tap or None, and `caller` is the code of `Module.__call__`.
  static void install(const py::type& kind, py::dict by_id, py::object caller) {
    auto* type = reinterpret_cast<PyTypeObject*>(kind.ptr());
    state() = {type->tp_descr_get, by_id.release(), caller.release()};
    type->tp_descr_get = get;
  }

  /// While it is set, Python hears of the modules that checkpointing runs again out of sight.
  static void seek(bool is_seeking) noexcept { state().is_seeking = is_seeking; }

  /// A function of a module and its arguments that calls the module between `enter` and `leave`.
  static py::object hook_for(const std::shared_ptr<Layer>& layer) {
    static PyMethodDef method{
        "layer_tap", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_layer)),
        METH_VARARGS | METH_KEYWORDS, nullptr};
    const py::capsule owner(new std::shared_ptr(layer),
                            [](void* held) { delete static_cast<std::shared_ptr<Layer>*>(held); });
    return py::reinterpret_steal<py::object>(PyCFunction_New(&method, owner.ptr()));
  }

 private:
  struct State {
    descrgetfunc in_python = nullptr;
    py::handle by_id;
    py::handle caller;
    bool is_seeking = false;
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

  /// Others look at the attribute to learn whether the module is compiled.
  static bool is_being_called() {
    PyFrameObject* frame = PyEval_GetFrame();
    if (frame == nullptr) return false;
    const auto code =
        py::reinterpret_steal<py::object>(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    return code.is(state().caller);
  }

  static PyObject* get(PyObject* self, PyObject* module, PyObject* kind) {
    const State& taps = state();
    if (module == nullptr || module == Py_None) return taps.in_python(self, module, kind);
    const auto id = py::reinterpret_steal<py::object>(PyLong_FromVoidPtr(module));
    if (!id) return nullptr;
    PyObject* tap = PyDict_GetItem(taps.by_id.ptr(), id.ptr());
    const bool is_news = tap == nullptr
                             ? in_training_forward()
                             : tap == Py_None && taps.is_seeking && in_unseen_second_forward();
    if (is_news) return taps.in_python(self, module, kind);
    if (tap != nullptr && tap != Py_None && is_being_called()) return PyMethod_New(tap, module);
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
    const py::error_scope what_it_raised;
    layer.leave(output != nullptr ? output : Py_None);
    return output;
  }
};

}  // namespace sdcwatch::pytorch
