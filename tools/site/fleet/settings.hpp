#pragma once

// The fleet's settings, read from one TOML file. docs/fleet.md explains each.

#include "site/fleet/policy/rules.hpp"

namespace sdcwatch::fleet {

using Words = std::vector<std::string>;

struct Settings {
  std::string ledger;
  Words evidence;  ///< Folders, or patterns for them.
  Rules rules;

  std::string scheduler = "none";
  bool act = false;
  bool avoid_watched = false;
  Words kubectl{"kubectl"};
  Words scontrol{"scontrol"};
  Words squeue{"squeue"};
  Words sacct{"sacct"};
  Words hook;
  double scheduler_timeout_seconds = 60;

  Words trusted_users{"0"};
  Words trusted_folders;   ///< Or patterns for them.
  std::string namespaces;  ///< The folder that has one folder for each Kubernetes namespace.
  Words trust_command;

  std::string launcher;
  Words references;
  std::string python;
  std::map<std::string, std::string> factories;  ///< Keyed by a pattern for job names.
  std::int64_t max_step_runs = 1000;
  Words diagnostics;
  Words acceptance;
  double test_timeout_seconds = 3600;

  Words reset;
  Words reboot;
  Words requeue;
  double reboot_minutes = 2;
  double cool_minutes = 90;
  double wait_minutes = 60;
  double repeat_days = 30;

  std::string inventory;
  std::string inventory_dates;

  double interval_seconds = 10;
  double patience_seconds = 600;
  std::string listen = "127.0.0.1:9464";
  std::string webhook;
};

/// An empty path gives the defaults. Throws `ConfigError`, which names the line.
Settings load_settings(const std::string& path);

}  // namespace sdcwatch::fleet
