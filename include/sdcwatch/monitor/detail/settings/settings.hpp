#pragma once

// The table of settings. A setting has one row, which gives its name, its field and its valid
// values. The `SDCWATCH_*` variables, the checks of a `Config` and Python's keyword arguments all
// go through that row.

#include <sdcwatch/error.hpp>
#include <sdcwatch/evidence/entry.hpp>
#include <sdcwatch/evidence/stamp.hpp>
#include <sdcwatch/monitor/config.hpp>
#include <sdcwatch/monitor/detail/settings/spool.hpp>
#include <sstream>

namespace sdcwatch::detail {

/// A row of the table. It refers to its field, which must outlive it.
struct Setting {
  std::string_view name;
  std::string current;  ///< The field's value as text, or empty if it needs no check.
  /// Stores a value in the field and returns nothing, or returns what the value must be.
  std::function<std::string(const std::string& text)> store;

  [[nodiscard]] std::string variable() const {
    std::string word = "SDCWATCH_";
    for (const char c : name) word += c == '_' ? c : static_cast<char>(c - 'a' + 'A');
    return word;
  }

  /// Throws a `ConfigError` that calls the setting `source`, and the value `shown`.
  void assign(const std::string& text, std::string_view source, std::string_view shown) const {
    if (const std::string wanted = store(text); !wanted.empty())
      throw ConfigError(fmt::format("{} must be {}, but is {}", source, wanted, shown));
  }
};

using SettingTable = std::vector<Setting>;

/// `field` is a `std::uint64_t`, or an optional one.
template <class Field>
Setting count_setting(std::string_view name, Field& field, std::uint64_t least = 0,
                      std::uint64_t most = ~std::uint64_t{0}) {
  const std::optional<std::uint64_t> current = field;
  return {name, current ? std::to_string(*current) : "",
          [&field, least, most](const std::string& text) -> std::string {
            const auto value = parse_whole_number<std::uint64_t>(text);
            if (!value || *value < least) return fmt::format("a whole number from {} up", least);
            if (*value > most) return fmt::format("a whole number from {} to {}", least, most);
            field = value.value_or(0);
            return {};
          }};
}

/// A field that holds `unset` is left as it is.
inline Setting share_setting(std::string_view name, double& field,
                             std::optional<double> unset = {}) {
  return {name, field == unset ? "" : fmt::format("{}", field), [&field](const std::string& text) {
            std::istringstream digits(text);
            digits.imbue(std::locale::classic());
            return digits >> field && digits.eof() && field >= 0 && field <= 1
                       ? ""
                       : "a share from 0 to 1";
          }};
}

inline Setting switch_setting(std::string_view name, bool& field) {
  return {name, "", [&field](const std::string& text) {
            field = parse_switch(text).value_or(field);
            return parse_switch(text) ? "" : "1 or 0";
          }};
}

template <class Field>
Setting text_setting(std::string_view name, Field& field) {
  return {name, "", [&field](const std::string& text) {
            field = text;
            return "";
          }};
}

/// The rows that name the job, the node and the GPU.
inline SettingTable id_settings(Config& c) {
  return {text_setting("job_id", c.job_id), text_setting("node_id", c.node_id),
          text_setting("device_id", c.device_id)};
}

/// All the rows of a monitor. docs/cpp.md and docs/verify.md describe them.
inline SettingTable settings_of(Config& c) {
  SettingTable table{
      text_setting("out", c.out),
      share_setting("budget", c.budget),
      share_setting("verify", c.verify, Config::kShareByBudget),
      count_setting("verify_bytes", c.verify_bytes, 1 << 16, std::uint64_t{1} << 40),
      count_setting("max_capture_bytes", c.max_capture_bytes),
      {"on_fault", "",
       [&c](const std::string& text) {
         c.on_fault = text == "stop" ? OnFault::kStop : OnFault::kLog;
         return text == "stop" || text == "log" ? "" : "log or stop";
       }},
      count_setting("first_step", c.first_step, 0, kMaxStep / 2),
      switch_setting("loss_scaling", c.loss_scaling),
      count_setting("scan_bytes_per_step", c.scan_bytes_per_step),
      count_setting("log_bytes_per_step", c.log_bytes_per_step, 256, kMaxStep),
      count_setting("max_log_bytes", c.max_log_bytes, 64 << 10, kMaxStep),
      count_setting("ring_records", c.ring_records),
  };
  std::ranges::move(id_settings(c), std::back_inserter(table));
  return table;
}

/// The `SDCWATCH_*` variables that some part reads, and that are no row of a table. A site may set
/// any of them for all of its processes.
inline constexpr std::string_view kOtherVariables[] = {
    "SDCWATCH_AUTO",     "SDCWATCH_DISABLE",      "SDCWATCH_ATTEMPT",          "SDCWATCH_RUN_ID",
    "SDCWATCH_JOB_NAME", "SDCWATCH_SOFTWARE",     "SDCWATCH_STEP_COLLECTIVES", "SDCWATCH_LEDGER",
    "SDCWATCH_WEBHOOK",  "SDCWATCH_FLEET_CONFIG", "SDCWATCH_REDFISH_LOGIN",    "SDCWATCH_RUNBOOKS",
    "SDCWATCH_NVML",     "SDCWATCH_SPOOL",        "SDCWATCH_RESUME_FROM",      "SDCWATCH_CACHE"};

/// Lets each row's variable override its field, and checks the fields that have none set.
inline void complete(const SettingTable& table) {
  for (const Setting& setting : table) {
    const std::string variable = setting.variable();
    if (const std::string text = environment(variable.c_str()); !text.empty()) {
      setting.assign(text, variable, "'" + text + "'");
    } else if (!setting.current.empty()) {
      setting.assign(setting.current, setting.name, setting.current);
    }
  }
}

/// Throws `ConfigError` if the log could not hold the text.
inline void require_short(const char* what, std::string_view text) {
  if (text.size() > kMaxTextBytes) {
    throw ConfigError(fmt::format("{} may have {} bytes, but '{}...' has {}", what, kMaxTextBytes,
                                  text.substr(0, 40), text.size()));
  }
}

/// The config that a monitor runs with. Throws `ConfigError` for a bad setting.
inline Config with_environment(Config config) {
  complete(settings_of(config));
  for (const auto& [name, time] : {std::pair("flush_interval", config.flush_interval),
                                   std::pair("close_timeout", config.close_timeout)}) {
    if (time.count() < 0 || time.count() > 1 << 30)
      throw ConfigError(fmt::format("{} must be from 0 to 2^30 ms, but is {}", name, time.count()));
  }
  if (config.out.empty()) throw ConfigError("out must name the evidence folder, but is empty");
  if (is_url(config.out.native())) config.out = spool_of(config.out);
  config.out = std::filesystem::absolute(config.out);  // The job may change its directory later.
  return config;
}

}  // namespace sdcwatch::detail
