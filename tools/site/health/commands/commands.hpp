#pragma once

// The subcommands `health bootstrap`, `health watch`, `health fabric` and `doctor`.

#include <optional>

#include "site/health/results.hpp"

namespace sdcwatch::health {

/// The parsed command line. docs/health.md explains each option.
struct Options {
  std::string command;
  std::string out;
  std::string node;
  Strings ignored;
  bool json = false;
  std::optional<int> gpus;
  std::optional<int> nvlinks;

  // For bootstrap. Fabric also uses `probe`, `mib` and `timeout_seconds`.
  std::string level = "quick";
  std::string probe;
  std::optional<std::uint64_t> mib;
  std::optional<double> timeout_seconds;
  std::string required_gpu;
  std::string captures;
  std::string factory;
  Strings references;

  // For watch.
  bool once = false;
  double interval_seconds = 30;
  double bmc_interval_seconds = 600;
  std::string state;
  std::string textfile;
  Strings kernel_logs{"/dev/kmsg"};
  std::string infiniband = "/sys/class/infiniband";
  Strings ports;
  std::optional<int> ib_timeout;
  std::string dcgm;
  std::string ipmi;
  std::string redfish;
  bool is_insecure = false;

  // For fabric.
  Strings nodes;
  std::string launcher;
  Strings nccl_tests;
  double tolerance = 0.25;

  // For doctor.
  double watchdog_seconds = 600;
  std::string python;
};

/// Runs the subcommand `options.command`, prints its report, and returns the exit status.
int run_health_command(const Options& options);

// Each subcommand adds its results to `report`, whose command, node and time are already set.

void bootstrap(const Options& options, Report& report);
void fabric(const Options& options, Report& report);
void doctor(const Options& options, Report& report);

/// Runs until a signal, or for one pass with `--once`. It saves its own reports, and leaves the
/// last pass in `report`.
void watch(const Options& options, Report& report);

}  // namespace sdcwatch::health
