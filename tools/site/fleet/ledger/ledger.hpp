#pragma once

// The fleet's memory. Each function that writes is one transaction.

#include "findings.hpp"
#include "nodes.hpp"
#include "site/fleet/policy/rules.hpp"
#include "site/health/results.hpp"

namespace sdcwatch::fleet {

/// A path, or a URL that starts with postgresql:// or postgres://.
std::unique_ptr<Database> open_ledger(const std::string& place, bool may_create);

/// The judge's word on one attempt of a job, so far.
struct AttemptReport {
  struct Run {
    std::string id;
    std::string card;
    std::string node;
    std::string software;
    std::int64_t rank = 0;
    Time started = 0;
    Time ended = 0;
    std::string model{};
  };

  struct Finding {
    std::size_t run = 0;  ///< Its index in `runs`.
    std::string id;
    std::string card;
    Strength strength = Strength::kSuspicion;
    bool is_placed = true;
    std::int64_t events = 1;
    std::int64_t trials = 1;  ///< In which they could have shown.
    Time first_at = 0;
    Time last_at = 0;
    std::string grade{};
    std::string component{};
    std::string check{};
    std::int64_t step = 0;
    std::string site{};
    std::string detail{};
    std::string kind = "numeric";
  };

  std::string job;
  std::string family;
  std::string folder{};
  std::int64_t ranks = 1;
  std::int64_t extent = 0;    ///< It grows with the evidence, so that an old copy undoes nothing.
  bool is_whole = true;       ///< No record is lost, so a finding that it lacks has been withdrawn.
  std::string fingerprint{};  ///< Of its files, once they have been judged to their ends.
  std::vector<Run> runs{};
  std::vector<Finding> findings{};
};

void store_report(Database& ledger, const AttemptReport& report);
void store_report(Database& ledger, const health::Report& report, const std::string& folder,
                  Time now);
bool has_fingerprint(Database& ledger, const std::string& fingerprint);

/// Call it within a transaction.
FleetState load_fleet_state(Database& ledger, const Rules& rules, Time now);

/// What the policy would do now.
Plan preview_policy(Database& ledger, const Rules& rules, Time now);

/// Runs the policy, and keeps what it decides.
Plan apply_policy(Database& ledger, const Rules& rules, Time now);

/// Moves a card or a node, and says so in the journal. Call it within a transaction.
void store_decision(Database& ledger, const Decision& decision, Time now, const std::string& actor);

Breaker load_breaker(Database& ledger);

}  // namespace sdcwatch::fleet
