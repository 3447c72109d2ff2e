#pragma once

// Finds plain tensors in Python objects. All of it needs the GIL.

#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "tensors.hpp"

namespace sdcwatch::pytorch {

namespace py = pybind11;

/// `owner[key]`, or null.
inline py::object item_of(py::handle owner, py::handle key) {
  if (!owner) return {};
  auto item = py::reinterpret_steal<py::object>(PyObject_GetItem(owner.ptr(), key.ptr()));
  if (!item) PyErr_Clear();
  return item;
}

/// An instance's own attribute, or null. It runs none of the job's code, as `getattr` could.
inline py::object own_attribute(py::handle owner, py::handle name) {
  if (!owner) return {};
  const auto fields =
      py::reinterpret_steal<py::object>(PyObject_GenericGetDict(owner.ptr(), nullptr));
  if (!fields) PyErr_Clear();
  return py::reinterpret_borrow<py::object>(fields ? PyDict_GetItem(fields.ptr(), name.ptr())
                                                   : nullptr);
}

/// Interned, and kept for good, since hooks may run during exit.
inline py::handle interned(const char* text) { return PyUnicode_InternFromString(text); }

inline at::Tensor as_tensor(py::handle value) {
  return value && THPVariable_Check(value.ptr()) ? THPVariable_Unpack(value.ptr()) : at::Tensor();
}

inline bool is_subclass(const at::Tensor& tensor) {
  return tensor.defined() && tensor.key_set().has(c10::DispatchKey::Python);
}

/// This rank's part of a DTensor, or the result of a finished collective. Anything else is itself.
inline at::Tensor local_part(at::Tensor tensor) {
  static const py::handle local = interned("_local_tensor");
  while (is_subclass(tensor)) {
    const py::object object = py::cast(tensor);
    at::Tensor inner = as_tensor(py::getattr(object, local, py::none()));
    if (!inner.defined() && py::getattr(object, "completed", py::none()).is(py::bool_(true)))
      inner = as_tensor(py::getattr(object, "elem", py::none()));
    if (!inner.defined() || inner.is_same(tensor)) break;
    tensor = std::move(inner);
  }
  return tensor;
}

/// Where a tensor is kept: `owner.attribute`, or `owner.attribute[key]`. It is looked up at each
/// use, since frameworks swap their tensors. Holding one instead, even weakly, would keep a deleted
/// model's memory or make `torch.utils.swap_tensors` fail.
class TensorRef {
 public:
  TensorRef(const py::object& owner, py::str attribute, std::optional<py::str> key)
      : owner_(owner), attribute_(std::move(attribute)), key_(std::move(key)) {}

  /// Null if it is not there now.
  [[nodiscard]] py::object get() const {
    py::object value = own_attribute(owner_(), attribute_);
    return key_ ? item_of(value, *key_) : value;
  }

 private:
  py::weakref owner_;
  py::str attribute_;
  std::optional<py::str> key_;
};

}  // namespace sdcwatch::pytorch
