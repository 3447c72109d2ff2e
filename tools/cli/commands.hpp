#pragma once

#include <string>

namespace sdcwatch::cli {

/// Exit statuses.
inline constexpr int kClean = 0;
inline constexpr int kFindings = 1;
inline constexpr int kCannotJudge = 2;

struct AnalyzeArguments {
  std::string folder;
  std::string job;
  unsigned threads = 0;
  bool json = false;
  bool follow = false;
  double interval_seconds = 2;
  double patience_seconds = 30;
};

struct DumpArguments {
  std::string folder;
  std::string job;
  std::string format = "jsonl";
  int rank = -1;
};

int analyze_command(const AnalyzeArguments& arguments);
int dump_command(const DumpArguments& arguments);

}  // namespace sdcwatch::cli
