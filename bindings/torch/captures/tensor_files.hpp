#pragma once

// Gives Python the one reader and the one writer of safetensors headers. Python does the writing of
// the bytes itself, since a thread that a stalled disk holds up in C++ could crash the process at
// exit.

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include <common/tensor_file.hpp>

#include "../core/tensors.hpp"

namespace sdcwatch::pytorch {

/// The bytes of a contiguous tensor on the CPU.
inline std::span<char> bytes_of(const at::Tensor& tensor) {
  return {static_cast<char*>(const_cast<void*>(tensor.const_data_ptr())), tensor.nbytes()};
}

/// torch's type for the core's name of a type, such as "bf16", or for that of safetensors.
inline at::ScalarType dtype_named(std::string_view name) {
  if (name == "U8" || name == "BOOL") return name == "U8" ? at::kByte : at::kBool;
  for (const auto& [theirs, ours] : kDtypes) {
    if (name == detail::name_of(ours) || name == detail::safetensors_name(ours)) return theirs;
  }
  throw EvidenceError(fmt::format("no type is named '{}'", name));
}

/// A type that the format lacks is stored as bytes.
inline detail::StoredTensor stored(const std::string& name, const at::Tensor& tensor) {
  const std::span<char> bytes = bytes_of(tensor);
  detail::StoredTensor entry{name, "U8", tensor.sizes().vec(), {bytes.data(), bytes.size()}};
  const at::ScalarType type = tensor.scalar_type();
  const std::string_view exact =
      type == at::kBool ? "BOOL" : detail::safetensors_name(dtype_of(type));
  if (dtype_named(exact) == type) {
    entry.type = exact;
  } else if (type != at::kByte) {
    entry.shape = {static_cast<std::int64_t>(bytes.size())};
  }
  return entry;
}

inline void bind_tensor_files(py::module_& module) {
  using cli::TensorFile;
  module.def("dtype_named", dtype_named);
  module.def("tensor_file_header",
             [](const std::string& format, const std::string& manifest,
                const std::vector<std::pair<std::string, at::Tensor>>& tensors) {
               std::vector<detail::StoredTensor> entries;
               entries.reserve(tensors.size());
               for (const auto& [name, tensor] : tensors) entries.push_back(stored(name, tensor));
               std::string header;
               {
                 const py::gil_scoped_release digesting;
                 header = detail::safetensors_header(format, {{"manifest", manifest}}, entries);
               }
               return py::bytes(header);
             });
  py::class_<TensorFile>(module, "TensorFile")
      .def(py::init([](const std::string& path, const std::vector<std::string>& formats) {
        return new TensorFile(path, {formats.begin(), formats.end()});
      }))
      .def("metadata", [](const TensorFile& file) { return file.metadata().dump(); })
      .def("table", [](const TensorFile& file) { return file.table().dump(); })
      .def("read_into", [](const TensorFile& file, const std::string& key, const at::Tensor& to) {
        file.parse([&] { file.read_into(key, bytes_of(to)); });
      });
}

}  // namespace sdcwatch::pytorch
