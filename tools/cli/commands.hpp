#pragma once

#include <csignal>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "../common/exit_status.hpp"
#include "../replay/options.hpp"

namespace sdcwatch::cli {

/// Tells a supervised judge to end once all logs are closed.
inline constexpr int kJobExitedSignal = SIGUSR1;

struct AnalyzeArguments {
  std::string folder;
  std::string job;
  unsigned threads = 0;
  bool json = false;
  bool follow = false;
  bool supervised = false;  ///< It follows a job for `sdcwatch run`.
  double interval_seconds = 2;
  double patience_seconds = 30;
};

struct DumpArguments {
  std::string folder;
  std::string job;
  std::string format = "jsonl";
  int rank = -1;
};

struct ControlArguments {
  std::string folder;
  std::string job;
  std::optional<double> verify;
  std::optional<std::uint32_t> capture;
  bool stop = false;
  bool json = false;
};

struct RunArguments {
  std::string out;
  std::vector<std::string> command;
  bool json = false;
};

struct ReplayArguments {
  std::string capture;
  std::string device;
  std::string trace;
  std::string like;
  std::string keep;
  std::string bundle;
  ReplayOptions options;
};

struct CompareArguments {
  std::string suspect;
  std::vector<std::string> references;
  bool json = false;
};

struct DiagnoseArguments {
  std::string folder;
  std::string job;
  std::string suspect;
  ReplayOptions options;
};

struct CheckpointArguments {
  std::string folder;
  std::string job;
  bool json = false;
  bool bad_nodes = false;
};

/// For all commands that use a ledger.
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

struct ReportArguments {
  std::string folder;
  std::string out = "report.html";
  std::string job;
  std::vector<int> ranks;
  SiteArguments site;
  bool json = false;
};

struct RunbookArguments {
  std::string name;
  std::string folder;
  bool check = false;
  bool site_only = false;
  int days = 90;
  std::string today;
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

/// What is not given comes from the ledger, or else from `cost::Model`.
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

struct UnwatchedArguments {
  std::string why;
  std::optional<int> rank;
  std::optional<int> world_size;
};

int run_command(const RunArguments& arguments);
int unwatched_command(const UnwatchedArguments& arguments);
int analyze_command(const AnalyzeArguments& arguments);
int control_command(const ControlArguments& arguments);
int dump_command(const DumpArguments& arguments);
int replay_command(const ReplayArguments& arguments);
int compare_command(const CompareArguments& arguments);
int export_command(const ReplayArguments& arguments);
int diagnose_command(const DiagnoseArguments& arguments);
int checkpoint_command(const CheckpointArguments& arguments);
int fleet_command(const FleetArguments& arguments);
int inventory_command(const FleetArguments& arguments);
int incidents_command(const IncidentArguments& arguments);
int report_command(const ReportArguments& arguments);
int runbook_command(const RunbookArguments& arguments);
int cost_command(const CostArguments& arguments);

}  // namespace sdcwatch::cli
