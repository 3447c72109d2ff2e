#pragma once

// Tells Python of renamed files, so that it can follow a checkpoint to its final name.

#include <cstring>

#include "python_values.hpp"

namespace sdcwatch::pytorch {

/// Has `callback(source, destination, source_dir_fd, destination_dir_fd)` called before each
/// `os.rename` and `os.replace`, for the life of the process: an audit hook cannot be removed.
///
/// An audit hook runs for every audited event, even a call of `id`. This one adds tens of
/// nanoseconds to each, where one written in Python adds hundreds.
inline void add_rename_hook(py::function callback) {
  const auto hook = [](const char* event, PyObject* arguments, void* function) {
    if (std::strcmp(event, "os.rename") != 0) return 0;
    if (PyInterpreterState_Get() != PyInterpreterState_Main()) return 0;
    Py_XDECREF(PyObject_CallObject(static_cast<PyObject*>(function), arguments));
    // An error would cancel the rename. Only the likes of KeyboardInterrupt may do that.
    if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) != 0) PyErr_Clear();
    return PyErr_Occurred() != nullptr ? -1 : 0;
  };
  if (PySys_AddAuditHook(hook, callback.release().ptr()) != 0) throw py::error_already_set();
}

}  // namespace sdcwatch::pytorch
