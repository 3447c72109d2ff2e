#pragma once

// The report is a page of fixed scripts, and its data. docs/report.md says what it shows.

#include "common/text.hpp"

namespace sdcwatch::fleet {
struct Settings;
class Inventory;
}  // namespace sdcwatch::fleet

namespace sdcwatch::report {

struct JobSelection {
  std::string folder;
  std::string job;
  std::vector<int> ranks;  ///< To chart, beside those with findings.
};

/// Both give `kind`, `verdict`, `headline`, `next` and the names in `runbooks`, among the rest.
cli::Json job_data(const JobSelection& selection);
cli::Json fleet_data(const fleet::Settings& settings, const fleet::Inventory& inventory);

/// One of the things to do now.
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
