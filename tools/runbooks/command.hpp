#pragma once

// `sdcwatch runbook`, and its arguments.

#include <string>

#include "common/exit_status.hpp"

namespace sdcwatch::cli {

struct RunbookArguments {
  std::string name;
  std::string folder;
  bool check = false;
  bool site_only = false;
  int days = 90;
  std::string today;
  bool json = false;
};

int runbook_command(const RunbookArguments& arguments);

}  // namespace sdcwatch::cli
