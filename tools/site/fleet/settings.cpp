// Parses and validates the fleet's TOML file. To add a setting, give `Settings` a member and list
// it in `list_settings`.

#include "settings.hpp"

#include <fmt/ranges.h>
#include <toml++/toml.h>

#include <variant>

#include "common/metrics_server.hpp"
#include "common/text_file.hpp"

namespace sdcwatch::fleet {
namespace {

/// One setting's name in the file, and the member that receives it. A number must lie from `least`
/// to `most`, and a list must have at least `least` items.
struct Setting {
  std::string_view name;
  std::variant<double*, std::int64_t*, bool*, std::string*, Words*,
               std::map<std::string, std::string>*>
      value;
  double least = 0;
  double most = 1e6;
};

std::vector<Setting> list_settings(Settings& all, std::int64_t& format) {
  Rules& rules = all.rules;
  constexpr double kYear = 365;
  return {{"format", &format, 1, 1},
          {"ledger", &all.ledger},
          {"evidence", &all.evidence},
          {"policy.half_life_days", &rules.half_life_days, 0.01, kYear},
          {"policy.watch_score", &rules.watch_score, 0.01},
          {"policy.derate_score", &rules.derate_score, 0.01},
          {"policy.derate_jobs", &rules.derate_jobs, 1},
          {"policy.derate_hours", &rules.derate_hours},
          {"policy.derate_chance", &rules.derate_chance, 0, 1},
          {"policy.lasting_hours", &rules.lasting_hours},
          {"policy.proofs", &rules.proofs, 1},
          {"policy.unplaced_proofs", &rules.unplaced_proofs, 2},
          {"policy.probation_hours", &rules.probation_hours},
          {"guards.storm_hours", &rules.storm_hours, 0.01, 24 * kYear},
          {"guards.storm_nodes", &rules.storm_nodes, 2},
          {"guards.storm_share", &rules.storm_share, 0, 1},
          {"guards.suspicion_storm_share", &rules.suspicion_storm_share, 0, 1},
          {"guards.new_software_hours", &rules.new_software_hours},
          {"guards.grace_minutes", &rules.grace_minutes},
          {"guards.grace_from_nodes", &rules.grace_from_nodes},
          {"guards.stale_days", &rules.stale_days, 0.01, 100 * kYear},
          {"guards.max_out", &rules.max_out},
          {"guards.max_out_share", &rules.max_out_share, 0, 1},
          {"guards.max_per_hour", &rules.max_per_hour},
          {"guards.max_per_hour_share", &rules.max_per_hour_share, 0, 1},
          {"dispatch.scheduler", &all.scheduler},
          {"dispatch.act", &all.act},
          {"dispatch.avoid_watched", &all.avoid_watched},
          {"dispatch.kubectl", &all.kubectl, 1},
          {"dispatch.scontrol", &all.scontrol, 1},
          {"dispatch.squeue", &all.squeue, 1},
          {"dispatch.sacct", &all.sacct, 1},
          {"dispatch.hook", &all.hook},
          {"dispatch.timeout_seconds", &all.scheduler_timeout_seconds, 0.01, 86400},
          {"trust.users", &all.trusted_users},
          {"trust.folders", &all.trusted_folders},
          {"trust.namespaces", &all.namespaces},
          {"trust.command", &all.trust_command},
          {"tests.launcher", &all.launcher},
          {"tests.references", &all.references},
          {"tests.python", &all.python},
          {"tests.factories", &all.factories},
          {"tests.max_step_runs", &all.max_step_runs, 10},
          {"tests.diagnostics", &all.diagnostics},
          {"tests.acceptance", &all.acceptance},
          {"tests.timeout_seconds", &all.test_timeout_seconds, 0.01, 86400},
          {"remedies.ecc", &rules.remedies_ecc},
          {"remedies.timeout", &rules.remedies_timeout},
          {"remedies.throttling", &rules.remedies_throttling},
          {"remedies.reset", &all.reset},
          {"remedies.reboot", &all.reboot},
          {"remedies.requeue", &all.requeue},
          {"remedies.reboot_minutes", &all.reboot_minutes},
          {"remedies.cool_minutes", &all.cool_minutes},
          {"remedies.wait_minutes", &all.wait_minutes},
          {"remedies.repeat_days", &all.repeat_days, 0, 10 * kYear},
          {"inventory.file", &all.inventory},
          {"inventory.dates", &all.inventory_dates},
          {"service.interval_seconds", &all.interval_seconds, 0.01, 86400},
          {"service.patience_seconds", &all.patience_seconds, 0.01, 86400},
          {"service.listen", &all.listen},
          {"service.webhook", &all.webhook}};
}

/// Reads one file into `Settings`. Each error names the line, but never quotes a string's value,
/// which may be a secret.
class SettingsFile {
 public:
  explicit SettingsFile(std::string path) : path_(std::move(path)) {}

  Settings read() {
    const toml::table root = parse();
    take_table(root, "");
    const auto require = [&](bool holds, std::string_view name, std::string_view what) {
      if (!holds) refuse(root.at_path(name).node()->source(), fmt::format("{} {}", name, what));
    };
    const Words schedulers{"none", "kubernetes", "slurm", "hook"};
    require(std::ranges::count(schedulers, all_.scheduler) != 0, "dispatch.scheduler",
            fmt::format("must be one of {}", fmt::join(schedulers, ", ")));
    require(all_.scheduler != "hook" || !all_.hook.empty(), "dispatch.scheduler",
            "is hook, but dispatch.hook names no command");
    for (const char* name : {"remedies.ecc", "remedies.timeout", "remedies.throttling"})
      require(!root.at_path(name).value_or(false) || all_.scheduler != "none", name,
              "needs dispatch.scheduler");
    require(all_.namespaces.empty() || all_.scheduler != "slurm", "trust.namespaces",
            "is not for Slurm, where a file's owner is its user");
    require(std::ranges::count(all_.trusted_folders, "") == 0, "trust.folders",
            "has an empty name");
    require(all_.inventory_dates.empty() || all_.inventory_dates == "day-first" ||
                all_.inventory_dates == "month-first",
            "inventory.dates", "must be day-first or month-first");
    require(all_.listen.empty() || cli::MetricsServer::is_address(all_.listen), "service.listen",
            "must be an IP address and a port, as in 127.0.0.1:9464 or [::]:9464");
    require(all_.webhook.empty() || all_.webhook.starts_with("http://") ||
                all_.webhook.starts_with("https://"),
            "service.webhook", "must start with http:// or https://");

    all_.rules.can_replay = !all_.launcher.empty();
    const std::filesystem::path folder = std::filesystem::absolute(path_).parent_path();
    if (!all_.inventory.empty()) all_.inventory = folder / all_.inventory;
    const auto place = [&](std::string& path) {
      if (!path.empty() && path.find("://") == std::string::npos) path = folder / path;
    };
    std::ranges::for_each(all_.evidence, place);
    std::ranges::for_each(all_.trusted_folders, place);
    place(all_.namespaces);
    place(all_.ledger);
    for (auto& [jobs, factory] : all_.factories) {
      if (factory.find(".py:") != std::string::npos) factory = folder / factory;
    }
    return all_;
  }

 private:
  static constexpr std::size_t kMaxBytes = 64 << 10;
  // toml++ recurses once for each part of a dotted key, and has no limit of its own for that.
  static constexpr std::size_t kMaxDots = 2000;

  [[nodiscard]] toml::table parse() const {
    const std::string text = cli::read_utf8(path_, "TOML");
    if (text.size() > kMaxBytes) throw ConfigError(fmt::format("{} is over 64 KiB", path_));
    if (std::cmp_greater(std::ranges::count(text, '.'), kMaxDots))
      throw ConfigError(fmt::format(
          "{} has over {} full stops; that limit keeps dotted keys from nesting too deeply", path_,
          kMaxDots));
    try {
      return toml::parse(text);
    } catch (const toml::parse_error& error) {
      refuse(error.source(), error.description());
    }
  }

  [[noreturn]] void refuse(const toml::source_region& where, std::string_view what) const {
    throw ConfigError(fmt::format("{}, line {}: {}", path_, where.begin.line, what));
  }

  /// Stores each key of `table`. `section` is "" or the table's name with a full stop after it.
  // NOLINTNEXTLINE(misc-no-recursion): only known sections are entered.
  void take_table(const toml::table& table, const std::string& section) {
    std::set<std::string_view> known;
    for (const Setting& setting : settings_) {
      if (!setting.name.starts_with(section)) continue;
      const std::string_view rest = setting.name.substr(section.size());
      known.insert(rest.substr(0, rest.find('.')));
    }
    for (const auto& [key, node] : table) {
      const std::string name = section + std::string(key.str());
      if (!known.contains(key.str()))
        refuse(key.source(), fmt::format("there is no setting {}; known here are {}", name,
                                         fmt::join(known, ", ")));
      const auto setting = std::ranges::find(settings_, name, &Setting::name);
      if (setting != settings_.end()) {
        const toml::node& given = node;
        std::visit([&](auto* value) { take(*setting, given, *value); }, setting->value);
      } else if (node.is_table()) {
        take_table(*node.as_table(), name + '.');
      } else {
        refuse(key.source(), fmt::format("{0} is a section; write [{0}]", name));
      }
    }
  }

  template <class Number>
    requires std::is_arithmetic_v<Number>
  void take(const Setting& setting, const toml::node& node, Number& value) const {
    constexpr bool kIsWhole = std::is_integral_v<Number>;
    const double given = node.is_number() ? node.value_or(-1.0) : -1;
    if ((kIsWhole && !node.is_integer()) || !(given >= setting.least && given <= setting.most)) {
      refuse(node.source(),
             fmt::format("{} must be a {}number from {:.10g} to {:.10g}", setting.name,
                         kIsWhole ? "whole " : "", setting.least, setting.most));
    }
    value = static_cast<Number>(given);
  }

  void take(const Setting& setting, const toml::node& node, bool& value) const {
    if (!node.is_boolean())
      refuse(node.source(), fmt::format("{} must be true or false, without quotes", setting.name));
    value = node.value_or(false);
  }

  void take(const Setting& setting, const toml::node& node, std::string& value) const {
    value = node.value_or(std::string(1, '\0'));
    if (value.find('\0') != std::string::npos)
      refuse(node.source(), fmt::format("{} takes text, in quotes", setting.name));
  }

  void take(const Setting& setting, const toml::node& node, Words& value) const {
    const toml::array* list = node.as_array();
    if (list == nullptr || static_cast<double>(list->size()) < setting.least)
      refuse(node.source(),
             fmt::format(R"({} must be a list, as in ["one", "two"])", setting.name));
    value.clear();
    for (const toml::node& word : *list) take(setting, word, value.emplace_back());
  }

  void take(const Setting& setting, const toml::node& node,
            std::map<std::string, std::string>& value) const {
    if (!node.is_table())
      refuse(node.source(), fmt::format("{0} is a section; write [{0}]", setting.name));
    for (const auto& [key, text] : *node.as_table())
      take(setting, text, value[std::string(key.str())]);
  }

  std::string path_;
  Settings all_;
  std::int64_t format_ = 1;
  std::vector<Setting> settings_ = list_settings(all_, format_);
};

}  // namespace

Settings load_settings(const std::string& path) {
  return path.empty() ? Settings{} : SettingsFile(path).read();
}

}  // namespace sdcwatch::fleet
