#pragma once

// A report is one HTML page: the fixed scripts in page/, and JSON data that the functions here
// gather. docs/on-call.md says what it shows.

#include "common/text.hpp"
#include "site/commands.hpp"

namespace sdcwatch::fleet {
struct Settings;
class Inventory;
}  // namespace sdcwatch::fleet

namespace sdcwatch::cli {

struct ReportArguments {
  std::string folder;  ///< Empty for a report on the fleet.
  std::string out = "report.html";
  std::string job;
  std::vector<int> ranks;  ///< Ranks to chart, beside those with findings.
  SiteArguments site;
  bool json = false;
};

int report_command(const ReportArguments& arguments);

}  // namespace sdcwatch::cli

namespace sdcwatch::report {

/// The data of the two reports. Both have `kind`, `verdict`, `headline`, `next`, and the names of
/// the `runbooks` that apply.
cli::Json job_data(const cli::ReportArguments& arguments);
cli::Json fleet_data(const fleet::Settings& settings, const fleet::Inventory& inventory);

/// An entry of `next`: a thing to do now, and the command for it.
inline cli::Json next_step(const std::string& text, const std::string& command = {}) {
  return {{"text", text}, {"command", cli::or_null(cli::for_terminal(command))}};
}

/// Keeps the first `most` of a list, and notes under `omitted` how many it has dropped.
inline void shorten(cli::Json& data, const char* list, std::ptrdiff_t most) {
  const auto excess = static_cast<std::ptrdiff_t>(data[list].size()) - most;
  if (excess <= 0) return;
  data[list].erase(data[list].begin() + most, data[list].end());
  data["omitted"][list] = excess;
}

}  // namespace sdcwatch::report
