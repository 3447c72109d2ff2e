#pragma once

// Incidents as people and programs read them. Call these within a transaction.

#include "site/fleet/inventory/inventory.hpp"
#include "site/fleet/ledger/incidents.hpp"
#include "site/fleet/views/views.hpp"

namespace sdcwatch::fleet {

/// What is empty matches all. Text matches in any case, and as a part.
struct IncidentSearch {
  std::string words;
  std::string generation;
  std::string software;
  std::string mode;
  std::string node;
  bool only_open = false;
};

/// Its flat object.
cli::Json as_json(Database& ledger, const Inventory& inventory, const Incident& incident);

/// A flat object for each, the newest first.
cli::Json search_incidents(Database& ledger, const Inventory& inventory,
                           const IncidentSearch& search);

/// Its flat object, with `shared_parts`, `evidence` and `timeline`.
cli::Json incident_details(Database& ledger, const Settings& settings, const Inventory& inventory,
                           const Incident& incident);

/// One line, from its flat object.
std::string headline_of(const cli::Json& incident);

View ticket_for(const cli::Json& details, const Inventory& inventory);
/// It judges anew the evidence of the jobs that the incident has touched.
View review_of(Database& ledger, const Incident& incident, const cli::Json& details);

}  // namespace sdcwatch::fleet
