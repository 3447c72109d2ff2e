#pragma once

// `sdcwatch report`, and its arguments.

#include "site/commands.hpp"

namespace sdcwatch::cli {

struct ReportArguments {
  std::string folder;
  std::string out = "report.html";
  std::string job;
  std::vector<int> ranks;
  SiteArguments site;
  bool json = false;
};

int report_command(const ReportArguments& arguments);

}  // namespace sdcwatch::cli
