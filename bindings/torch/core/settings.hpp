#pragma once

// The settings of `sdcwatch.watch`: the monitor's table, and the rows that only PyTorch has.

#include <pybind11/stl.h>

#include <sdcwatch/monitor/detail/settings/identity.hpp>
#include <sdcwatch/ring/ring.hpp>

namespace sdcwatch::pytorch {

/// docs/pytorch.md and docs/captures.md describe the fields.
struct TorchConfig : Config {
  /// Patterns of module names. Unset for the layers that the model is found to have.
  std::optional<std::vector<std::string>> activations;
  bool replicas = true;
  std::optional<std::uint64_t> state_bytes_per_step;
  bool captures = true;
  bool captures_tensors = true;  ///< Otherwise captures hold digests alone.
  std::uint64_t context_steps = 3;
  std::uint64_t context_bytes = 256 << 20;
  std::uint64_t job_capture_bytes = std::uint64_t{64} << 30;
  std::optional<std::uint64_t> capture_step;
  std::optional<std::uint64_t> capture_rank;
};

/// Reads a switch, or patterns between commas. Python strips their blanks, as it does for a list.
inline std::optional<std::vector<std::string>> parse_patterns(const std::string& text) {
  const std::optional<bool> is_on = detail::parse_switch(text);
  if (is_on == true) return std::nullopt;
  std::vector<std::string> patterns;
  std::istringstream list(is_on ? "" : text);
  for (std::string pattern; std::getline(list, pattern, ',');) patterns.push_back(pattern);
  return patterns;
}

inline detail::SettingTable torch_settings_of(TorchConfig& c) {
  using namespace detail;
  SettingTable table = settings_of(c);
  table.insert(table.end(), {{"activations", "",
                              [&c](const std::string& text) {
                                c.activations = parse_patterns(text);
                                return "";
                              }},
                             switch_setting("replicas", c.replicas),
                             count_setting("state_bytes_per_step", c.state_bytes_per_step, 1),
                             {"captures", "",
                              [&c](const std::string& text) {
                                const bool digests = strcasecmp(text.c_str(), "digests") == 0;
                                c.captures_tensors = parse_switch(text).value_or(false);
                                c.captures = c.captures_tensors || digests;
                                return digests || parse_switch(text) ? "" : "1, 0 or digests";
                              }},
                             count_setting("context_steps", c.context_steps, 1),
                             count_setting("context_bytes", c.context_bytes, 1),
                             count_setting("job_capture_bytes", c.job_capture_bytes, 1),
                             count_setting("capture_step", c.capture_step),
                             count_setting("capture_rank", c.capture_rank)});
  return table;
}

inline void bind_settings(pybind11::module_& module) {
  namespace py = pybind11;
  using C = TorchConfig;
  C defaults;
  std::vector<std::string> names;
  std::vector<std::string> variables(std::begin(detail::kOtherVariables),
                                     std::end(detail::kOtherVariables));
  for (const detail::Setting& setting : torch_settings_of(defaults)) {
    names.emplace_back(setting.name);
    variables.push_back(setting.variable());
  }
  module.attr("setting_names") = names;
  module.attr("variable_names") = variables;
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
      .def("complete",
           [](C& c) {
             detail::complete(torch_settings_of(c));
             static_cast<Config&>(c) = detail::with_environment(c);
             if (!c.captures_tensors) c.max_capture_bytes = 0;  // Operands are training data too.
             // A monitor would throw these errors too, but only once the job is training.
             detail::checked_capacity(c.ring_records);
             detail::identify(c);
           })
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
