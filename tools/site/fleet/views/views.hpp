#pragma once

// The answers of the fleet's commands.

#include "journal_view.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

/// One command's answer, as JSON and as text. docs/fleet.md describes the JSON.
struct View {
  cli::Json json = {{"format", 1}};
  std::string text;

  void add(const char* key, const std::vector<JournalEntry>& entries);
  void add(const std::vector<Action>& actions);
  /// Adds the plan's refusals and warnings.
  void add_notices(const Plan& plan);
  /// Adds the plan's decisions, refusals and warnings, and why the breaker trips.
  void add(const Plan& plan);
};

/// Describes one item of `list_evidence` in a line, without its time.
std::string describe_evidence(const cli::Json& finding);

View status_of_fleet(Database& ledger, const Settings& settings);
View explain(Database& ledger, const Settings& settings, const std::string& name);

}  // namespace sdcwatch::fleet
