#pragma once

// What the groups of commands share.

#include <CLI/CLI.hpp>
#include <sdcwatch/detail/fmt.hpp>

#include "job/commands.hpp"
#include "report/command.hpp"
#include "runbooks/command.hpp"
#include "site/commands.hpp"

namespace sdcwatch::cli {

/// A check of an option. CLI::Range would let NaN through.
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

inline std::string not_blank(const std::string& text) {
  return text.find_first_not_of(" \t") == std::string::npos ? "must say something" : "";
}

inline void add_site_options(CLI::App& command, SiteArguments& site, bool has_inventory = true) {
  command
      .add_option("--ledger", site.ledger,
                  "A file, or a postgresql:// URL (default: SDCWATCH_LEDGER, or the settings')")
      ->type_name("PATH_OR_URL");
  command.add_option("--config", site.config, "The settings (default: SDCWATCH_FLEET_CONFIG)")
      ->type_name("FILE.toml");
  if (!has_inventory) return;
  command
      .add_option("--inventory", site.inventory,
                  "The servers' racks, serial numbers and so on (default: the settings')")
      ->type_name("FILE.csv");
  command.add_option("--dates", site.dates, "How the inventory means 01/02/2026")
      ->check(CLI::IsMember({"day-first", "month-first"}));
}

}  // namespace sdcwatch::cli
