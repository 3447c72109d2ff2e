#pragma once

// The commands that work on one job, and their arguments. tools/cli fills the arguments. Each
// command returns its exit status, and throws if it cannot run.

#include <csignal>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/exit_status.hpp"

namespace sdcwatch::cli {

struct AnalyzeArguments {
  std::string folder;
  std::string job;
  unsigned threads = 0;
  bool json = false;
  bool follow = false;
  double interval_seconds = 2;
  double patience_seconds = 30;
  int parent = 0;  ///< A process that started this one, and that it must not outlive.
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
  int restarts = 0;
  std::string listen;
  bool json = false;
};

struct StatusArguments {
  std::string folder;
  std::string job;
  bool json = false;
  bool watch = false;
};

struct AdmitArguments {
  std::string folder;
  std::string job;
  std::uint64_t run = 0;
};

struct StoreArguments {
  std::string verb;
  std::string url;
};

/// The options of all commands that start replays.
struct ReplayOptions {
  std::string factory;
  std::vector<std::string> imports;  ///< What defines the kernels of other libraries.
  bool runs_source = false;
  bool runs_command = false;  ///< The job's own command may build the model.
  std::vector<std::string> references;
  std::string launcher;
  std::string python;
  std::uint64_t runs = 0;  ///< 0 picks a number that suits the capture.
  std::optional<std::uint64_t> step;
  double timeout_seconds = 3600;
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
  std::string accept;
  std::string reason;
};

struct UnwatchedArguments {
  std::string why;
  std::optional<int> rank;
  std::optional<int> world_size;
};

int run_command(const RunArguments& arguments);
int status_command(const StatusArguments& arguments);
int admit_command(const AdmitArguments& arguments);
int store_command(const StoreArguments& arguments);
int unwatched_command(const UnwatchedArguments& arguments);
int analyze_command(const AnalyzeArguments& arguments);
int control_command(const ControlArguments& arguments);
int dump_command(const DumpArguments& arguments);
int replay_command(const ReplayArguments& arguments);
int compare_command(const CompareArguments& arguments);
int export_command(const ReplayArguments& arguments);
int diagnose_command(const DiagnoseArguments& arguments);
int checkpoint_command(const CheckpointArguments& arguments);

}  // namespace sdcwatch::cli
