#pragma once

#include <csignal>
#include <optional>
#include <string>
#include <vector>

namespace sdcwatch::cli {

/// Exit statuses.
inline constexpr int kClean = 0;
inline constexpr int kFindings = 1;
inline constexpr int kCannotJudge = 2;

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
  bool stop = false;
};

struct RunArguments {
  std::string out;
  std::vector<std::string> command;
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

}  // namespace sdcwatch::cli
