#pragma once

// Binds the table of settings for Python.

#include <pybind11/stl.h>

#include "common/torch_settings.hpp"

namespace sdcwatch::pytorch {

inline void bind_settings(pybind11::module_& module) {
  namespace py = pybind11;
  using C = TorchConfig;
  module.attr("variable_names") = known_variables();
  module.def("require_setting", require_setting);
  module.def("require_known_variables", require_known_variables);
  module.def("is_disabled", detail::is_disabled);

  // Only the fields that Python reads, or learns late, have an attribute.
  py::class_<C>(module, "Config")
      .def(py::init<>())
      .def("assign",
           [](C& c, std::string_view name, const std::string& text, std::string_view shown) {
             for (const detail::Setting& setting : torch_settings_of(c)) {
               if (setting.name == name) setting.assign(text, name, shown);
             }
           })
      .def("complete", [](C& c) { complete(c); })
      .def_property_readonly("store_url", [](const C& c) { return py::bytes(c.store_url); })
      .def_property_readonly(
          "evidence",
          [](const C& c) { return py::bytes(c.store_url.empty() ? c.out.string() : c.store_url); })
      .def_property_readonly("out", [](const C& c) { return py::bytes(c.out.string()); })
      .def_property_readonly("stops", [](const C& c) { return c.on_fault == OnFault::kStop; })
      .def_readwrite("rank", &C::rank)
      .def_readwrite("world_size", &C::world_size)
      .def_readwrite("software", &C::software)
      .def_readwrite("first_step", &C::first_step)
      .def_readwrite("launch", &C::launch)
      .def_readwrite("activations", &C::activations)
      .def_readonly("verify", &C::verify)
      .def_readonly("replicas", &C::replicas)
      .def_readonly("state_bytes_per_step", &C::state_bytes_per_step)
      .def_readonly("captures", &C::captures)
      .def_readonly("captures_tensors", &C::captures_tensors)
      .def_readonly("context_steps", &C::context_steps)
      .def_readonly("context_bytes", &C::context_bytes)
      .def_readonly("job_capture_bytes", &C::job_capture_bytes)
      .def_readonly("capture_step", &C::capture_step)
      .def_readonly("capture_rank", &C::capture_rank);
}

}  // namespace sdcwatch::pytorch
