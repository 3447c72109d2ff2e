#pragma once

// The settings of `sdcwatch.watch`: the monitor's table, and the rows that only PyTorch has. The
// extension reads them, and `sdcwatch run` checks them before it starts a job.

#include <numeric>
#include <sdcwatch/monitor/detail/settings/identity.hpp>
#include <sdcwatch/ring/ring.hpp>

namespace sdcwatch::pytorch {

/// docs/pytorch.md and docs/replay.md describe the fields.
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
  std::string store_url;  ///< If `out` was a URL. It is then that of the spool.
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

/// Applies the variables, and throws `ConfigError` for any bad value. A monitor would find some of
/// those only once the job is training.
inline void complete(TorchConfig& c) {
  detail::complete(torch_settings_of(c));
  if (detail::is_url(c.out.native())) c.store_url = c.out;
  static_cast<Config&>(c) = detail::with_environment(c);
  if (!c.captures_tensors) c.max_capture_bytes = 0;  // Operands are training data too.
  detail::checked_capacity(c.ring_records);
  detail::identify(c);
}

/// The fewest characters to add, drop or change.
inline std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), std::size_t{0});
  for (const char c : from) {
    std::size_t diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const std::size_t changed = diagonal + (std::tolower(c) == std::tolower(to[i - 1]) ? 0 : 1);
      diagonal = std::exchange(row[i], std::min({changed, row[i] + 1, row[i - 1] + 1}));
    }
  }
  return row.back();
}

/// Throws a `ConfigError` with the likeliest name, unless `name` is one of `known`. All of those
/// have `prefix` characters in common.
inline void require_known(std::string_view what, const std::string& name,
                          const std::vector<std::string>& known, std::size_t prefix) {
  if (std::ranges::count(known, name) != 0) return;
  const auto distance = [&](const std::string& each) { return edit_distance(name, each); };
  const std::string& near = *std::ranges::min_element(known, {}, distance);
  std::string all;
  for (const std::string& each : known) all += (all.empty() ? "" : ", ") + each;
  const bool is_near = 2 * distance(near) <= std::max(name.size(), near.size()) - prefix;
  throw ConfigError(fmt::format("unknown {} {}; {}", what, name,
                                is_near ? "did you mean " + near + "?" : "there are " + all));
}

inline void require_setting(const std::string& name) {
  TorchConfig defaults;
  std::vector<std::string> names;
  for (const detail::Setting& setting : torch_settings_of(defaults))
    names.emplace_back(setting.name);
  require_known("setting", name, names, 0);
}

inline std::vector<std::string> known_variables() {
  TorchConfig defaults;
  std::vector<std::string> known(std::begin(detail::kOtherVariables),
                                 std::end(detail::kOtherVariables));
  for (const detail::Setting& setting : torch_settings_of(defaults))
    known.push_back(setting.variable());
  return known;
}

/// Throws `ConfigError` if the environment has an `SDCWATCH_*` variable that nothing reads.
inline void require_known_variables() {
  constexpr std::string_view kPrefix = "SDCWATCH_";
  const std::vector<std::string> known = known_variables();
  for (char** each = environ; *each != nullptr; ++each) {
    const std::string name(*each, std::strcspn(*each, "="));
    // Kubernetes sets such variables in every pod, for each service whose name starts with
    // sdcwatch.
    const bool is_service_link =
        name.ends_with("_SERVICE_HOST") || (name + '_').find("_PORT_") != std::string::npos;
    if (name.starts_with(kPrefix) && !is_service_link)
      require_known("variable", name, known, kPrefix.size());
  }
}

}  // namespace sdcwatch::pytorch
