#pragma once

// An incident is one way of failing on one card, from its first finding until the card is back.

#include "journal.hpp"
#include "repairs.hpp"

namespace sdcwatch::fleet {

struct Incident {
  std::int64_t id = 0;
  std::string mode;
  std::string card;  ///< A storm has none, and no node.
  std::string node;
  std::string attempt;
  std::string software;
  std::string summary;
  std::string outcome;  ///< Empty while it is open.
  Time began_at = 0;    ///< Of the finding that opened it.
  Time opened_at = 0;
  Time removed_at = 0;
  Time closed_at = 0;
  bool gave_warning = false;

  [[nodiscard]] bool is_drill() const { return attempt.starts_with(kDrillAttempt); }
  [[nodiscard]] bool is_failure() const {
    return !card.empty() && !is_drill() && outcome != "set_aside";
  }
  /// Of its notes in the journal.
  [[nodiscard]] std::string subject() const { return fmt::format("#{}", id); }
};

/// `condition` is what follows WHERE. The oldest is first.
std::vector<Incident> load_incidents(Database& ledger, const std::string& condition,
                                     const Values& values = {});
/// Throws `LedgerError` if there is none.
Incident find_incident(Database& ledger, std::int64_t id);

/// Closes those that are over, and opens new ones. Call it within a transaction, once `plan` is
/// kept.
void update_incidents(Database& ledger, const Rules& rules, const Plan& plan, Time now);

/// A person's words, in `order.reason`. Each is one transaction.
void comment_on_incident(Database& ledger, std::int64_t id, const Request& request);
void close_incident(Database& ledger, std::int64_t id, const Request& request);

/// The runbook for what ails a node: that of its latest incident, or else of its latest finding.
std::string mode_of_node(Database& ledger, const std::string& node);

/// Each moment at which the number changed, with the new number.
std::vector<std::pair<Time, std::int64_t>> nodes_out_over_time(Database& ledger);

}  // namespace sdcwatch::fleet
