#pragma once

// The command line. Each *_options.cpp declares a group of commands, with their options and help,
// and binds each to the function that runs it. This header has what they share.

#include <CLI/CLI.hpp>
#include <sdcwatch/detail/fmt.hpp>

#include "site/commands.hpp"

namespace sdcwatch::cli {

/// Maps commands to the functions that run them, and owns their arguments.
class Dispatcher {
 public:
  /// Binds `command` to `action`. Returns the arguments, for the command's options to fill.
  template <class Arguments>
  Arguments& bind(const CLI::App* command, int (*action)(const Arguments&)) {
    const auto arguments = std::make_shared<Arguments>();
    actions_.emplace_back(command, [=] { return action(*arguments); });
    return *arguments;
  }

  /// Runs the command that was parsed, and returns its exit status. Empty if none was given.
  [[nodiscard]] std::optional<int> run() const {
    for (const auto& [command, action] : actions_) {
      if (command->parsed()) return action();
    }
    return std::nullopt;
  }

 private:
  std::vector<std::pair<const CLI::App*, std::function<int()>>> actions_;
};

/// `job_command` is what follows `--` in `sdcwatch run`.
void add_job_commands(CLI::App& app, Dispatcher& dispatcher, std::vector<std::string> job_command);
void add_replay_commands(CLI::App& app, Dispatcher& dispatcher);
void add_fleet_commands(CLI::App& app, Dispatcher& dispatcher);
void add_health_commands(CLI::App& app, Dispatcher& dispatcher);
void add_on_call_commands(CLI::App& app, Dispatcher& dispatcher);
void add_completion_command(CLI::App& app, Dispatcher& dispatcher);

/// Answers a shell's script: prints the completions of the last of `words`, one on each line.
void print_completions(const CLI::App& app, const std::vector<std::string>& words);

/// Adds a command whose help ends with an example and its exit statuses.
inline CLI::App* add_command(CLI::App& parent, const std::string& name, const std::string& purpose,
                             const std::string& example, const std::string& statuses) {
  return parent.add_subcommand(name, purpose)
      ->footer(fmt::format("Example: {}\nExit status: {}.", example, statuses));
}

/// Makes `group` require one of its commands, and store that command's name in `chosen`.
inline void require_command(CLI::App* group, std::string& chosen, const std::string& example) {
  group->require_subcommand(1)->footer("Example: " + example)->callback([group, &chosen] {
    chosen = group->get_subcommands().at(0)->get_name();
  });
}

/// Checks that an option is a number in a range. CLI::Range would let NaN through.
inline CLI::Validator within(double least, double most, const std::string& unit = {}) {
  return {[=](const std::string& text) -> std::string {
            const double value = std::strtod(text.c_str(), nullptr);
            return value >= least && value <= most
                       ? ""
                       : fmt::format("must be from {:g} to {:g}{}, but is {}", least, most, unit,
                                     text);
          },
          ""};
}

inline CLI::Validator seconds_in_a_day() { return within(0.01, 86400, " seconds"); }

/// Adds an option for a duration of up to a day. The help shows its default.
inline CLI::Option* add_seconds(CLI::App& command, const char* name, double& value,
                                const char* help) {
  return command.add_option(name, value, help)->check(seconds_in_a_day())->capture_default_str();
}

inline CLI::Option* add_choice(CLI::App& command, const char* name, std::string& value,
                               const char* help, const std::vector<std::string>& choices) {
  return command.add_option(name, value, help)->check(CLI::IsMember(choices));
}

inline std::string not_blank(const std::string& text) {
  return text.find_first_not_of(" \t") == std::string::npos ? "must not be empty" : "";
}

/// Adds the options of all commands that use a ledger.
inline void add_site_options(CLI::App& command, SiteArguments& site, bool has_inventory = true) {
  command
      .add_option(
          "--ledger", site.ledger,
          "The ledger: a file, or a postgresql:// URL (default: SDCWATCH_LEDGER, or from --config)")
      ->type_name("PATH_OR_URL");
  command
      .add_option("--config", site.config, "The fleet's settings (default: SDCWATCH_FLEET_CONFIG)")
      ->type_name("FILE.toml");
  if (!has_inventory) return;
  command
      .add_option(
          "--inventory", site.inventory,
          "A table of the servers' racks, serial numbers and so on (default: from --config)")
      ->type_name("FILE.csv");
  add_choice(command, "--dates", site.dates, "How to read an inventory date such as 01/02/2026",
             {"day-first", "month-first"});
}

}  // namespace sdcwatch::cli
