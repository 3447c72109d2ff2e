#pragma once

#include <CLI/CLI.hpp>

#include "site/health/commands/commands.hpp"

namespace sdcwatch::cli {

/// The command lines of health and doctor.
class HealthCommands {
 public:
  explicit HealthCommands(CLI::App& app);
  HealthCommands(const HealthCommands&) = delete;
  HealthCommands& operator=(const HealthCommands&) = delete;

  /// After parsing. Empty if neither was given.
  std::optional<int> run();

 private:
  CLI::App* add(const char* name, const char* purpose, const std::string& example);
  void add_bootstrap();
  void add_watch();
  void add_fabric();

  health::Options options_;
  CLI::App* health_;
  CLI::App* doctor_;
};

}  // namespace sdcwatch::cli
