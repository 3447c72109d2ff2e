#pragma once

// The commands that work on a site's ledger, with their parsed arguments. Each returns an exit
// status.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/exit_status.hpp"

namespace sdcwatch::cli {

/// The options that all commands with a ledger share.
struct SiteArguments {
  std::string ledger;
  std::string config;
  std::string inventory;
  std::string dates;
};

struct FleetArguments {
  std::string command;
  SiteArguments site;
  std::vector<std::string> folders;
  std::string name;
  std::string reason;
  std::string captures;
  std::string remedy;
  double timeout_seconds = 4 * 3600;
  std::optional<bool> act;
  bool json = false;
};

struct IncidentArguments {
  std::string command;
  std::int64_t id = 0;
  std::string text;
  std::string generation;
  std::string software;
  std::string mode;
  std::string node;
  SiteArguments site;
  bool only_open = false;
  bool csv = false;
  bool json = false;
};

/// An option that is not given is taken from the ledger, or else from the defaults of
/// `cost::Model`.
struct CostArguments {
  std::optional<double> gpus, job_gpus, gpus_per_node, gpu_hour_price;
  std::optional<double> failures_per_month, annual_failure_rate;
  std::optional<double> checkpoint_minutes, checkpoint_seconds, restart_minutes, repair_days;
  std::optional<double> labour_hours, labour_hour_price, parts;
  std::optional<double> spare_gpu_hour_price, replacement_minutes;
  int hot_spares = 0;
  double job_days = 30;
  std::string month;
  SiteArguments site;
  bool json = false;
};

int fleet_command(const FleetArguments& arguments);
int inventory_command(const FleetArguments& arguments);
int incidents_command(const IncidentArguments& arguments);
int cost_command(const CostArguments& arguments);

}  // namespace sdcwatch::cli
