#pragma once

// Incidents as JSON and as text. Call the functions that take a ledger within a transaction, except
// for `review_of`.

#include "site/fleet/inventory/inventory.hpp"
#include "site/fleet/ledger/incidents.hpp"
#include "site/fleet/views/views.hpp"

namespace sdcwatch::fleet {

/// The filters of `incidents list`. An empty one matches everything. `node` must match exactly, and
/// the others match a part of the text, in any case.
struct IncidentSearch {
  std::string words;
  std::string generation;
  std::string software;
  std::string mode;
  std::string node;
  bool only_open = false;
};

/// The incident's summary: a JSON object without lists.
cli::Json as_json(Database& ledger, const Inventory& inventory, const Incident& incident);

/// The summaries of the incidents that match, the newest first.
cli::Json search_incidents(Database& ledger, const Inventory& inventory,
                           const IncidentSearch& search);

/// The incident's summary, with its runbook, `drained_at`, `shared_parts`, `evidence` and
/// `timeline`.
cli::Json incident_details(Database& ledger, const Settings& settings, const Inventory& inventory,
                           const Incident& incident);

/// Describes an incident in one line, from its summary.
std::string headline_of(const cli::Json& incident);

/// A repair ticket, from the result of `incident_details`.
View ticket_for(const cli::Json& details, const Inventory& inventory);
/// A review in Markdown. It judges the evidence of the incident's jobs again, which may take long.
View review_of(Database& ledger, const Incident& incident, const cli::Json& details);

}  // namespace sdcwatch::fleet
