#pragma once

#include "journal_view.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// One answer, in both forms. docs/fleet.md has the JSON.
struct View {
  cli::Json json = {{"format", 1}};
  std::string text;

  void add(const char* key, const std::vector<JournalEntry>& entries);
  void add(const std::vector<Action>& actions);
  /// Its refusals and warnings.
  void add_notices(const Plan& plan);
  /// Those, with its decisions and tasks.
  void add(const Plan& plan);
};

/// One of those, in a line without its time.
std::string describe_evidence(const cli::Json& finding);

View status_of_fleet(Database& ledger, const Settings& settings);
View explain(Database& ledger, const Settings& settings, const std::string& name);

}  // namespace sdcwatch::fleet
