#pragma once

// Tells Python of the files that it renames and writes, so that it can follow a checkpoint to its
// final name.

#include <fcntl.h>

#include <cstring>

#include "python_values.hpp"

namespace sdcwatch::pytorch {

/// Whether the arguments of an `open` event, which are a path, a mode and flags, are for writing.
inline bool opens_to_write(PyObject* arguments) noexcept {
  if (PyTuple_Size(arguments) != 3 || !PyLong_Check(PyTuple_GetItem(arguments, 2))) return false;
  return (PyLong_AsUnsignedLongMask(PyTuple_GetItem(arguments, 2)) & O_ACCMODE) != O_RDONLY;
}

/// Has `callback(event, arguments)` called with the audit event of each `os.rename`, `os.replace`
/// and opening for writing, for the life of the process: an audit hook cannot be removed.
///
/// An audit hook runs for every audited event, even a call of `id`. This one adds tens of
/// nanoseconds to each, where one written in Python adds hundreds.
inline void add_file_hook(py::function callback) {
  const auto hook = [](const char* event, PyObject* arguments, void* function) {
    if (std::strcmp(event, "os.rename") != 0 &&
        (std::strcmp(event, "open") != 0 || !opens_to_write(arguments)))
      return 0;
    if (PyInterpreterState_Get() != PyInterpreterState_Main()) return 0;
    Py_XDECREF(PyObject_CallFunction(static_cast<PyObject*>(function), "sO", event, arguments));
    // An error would cancel the call. Only the likes of KeyboardInterrupt may do that.
    if (PyErr_Occurred() != nullptr && PyErr_ExceptionMatches(PyExc_Exception) != 0) PyErr_Clear();
    return PyErr_Occurred() != nullptr ? -1 : 0;
  };
  if (PySys_AddAuditHook(hook, callback.release().ptr()) != 0) throw py::error_already_set();
}

}  // namespace sdcwatch::pytorch
