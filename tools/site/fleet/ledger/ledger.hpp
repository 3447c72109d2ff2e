#pragma once

// The ledger is the fleet's database of findings, states and decisions. This folder holds all of
// the program's SQL. This header opens a ledger, stores reports in it and runs the policy on it;
// the others hold the queries on one subject each.
//
// A function that writes is one transaction, unless it says that it must be called within one.

#include "findings.hpp"
#include "nodes.hpp"
#include "site/fleet/policy/rules.hpp"
#include "site/health/results.hpp"

namespace sdcwatch::fleet {

/// Opens the SQLite file or the postgresql:// URL `place`, and migrates it to the newest format.
std::unique_ptr<Database> open_ledger(const std::string& place, bool may_create);

/// What the judge has found so far in one attempt, which is one start of a job.
struct AttemptReport {
  /// One rank's part in the attempt.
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

  /// A finding, attributed to one card.
  struct Finding {
    std::size_t run = 0;  ///< The index of its run in `runs`.
    std::string id;
    std::string card;
    Strength strength = Strength::kSuspicion;
    bool is_placed = true;
    std::int64_t events = 1;
    std::int64_t trials = 1;  ///< How many checks or steps could have shown an event.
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

  /// A fault that the judge charges to software or to a network path.
  struct OtherCause {
    std::string check;  ///< Empty for a path, since any check may see what that has damaged.
    std::int64_t first_step = 0;
    std::int64_t last_step = 0;
  };

  std::string job;
  std::string family;
  std::string folder{};
  std::int64_t ranks = 1;
  /// Grows with the evidence. A report whose extent is below the stored one is ignored.
  std::int64_t extent = 0;
  bool is_whole = true;       ///< No record was lost, so a finding that it lacks may be withdrawn.
  std::string fingerprint{};  ///< A hash of its files, once they are judged to their ends.
  std::vector<Run> runs{};
  std::vector<Finding> findings{};
  std::vector<OtherCause> other_causes{};
};

/// Stores a report. Storing it again changes nothing, and an earlier report undoes no later one.
/// A later report withdraws a proof only by naming another cause for it.
void store_report(Database& ledger, const AttemptReport& report);
void store_report(Database& ledger, const health::Report& report, const std::string& folder,
                  Time now);
/// Whether the evidence with this `AttemptReport::fingerprint` has been stored.
bool has_fingerprint(Database& ledger, const std::string& fingerprint);

/// Loads the policy's input. Call it within a transaction.
FleetState load_fleet_state(Database& ledger, const Rules& rules, Time now);

/// Runs the policy, and stores nothing.
Plan preview_policy(Database& ledger, const Rules& rules, Time now);

/// Runs the policy, stores its plan, and opens and closes incidents.
Plan apply_policy(Database& ledger, const Rules& rules, Time now);

/// Changes a card's or a node's state, and journals the change. Call it within a transaction.
void store_decision(Database& ledger, const Decision& decision, Time now, const std::string& actor);

Breaker load_breaker(Database& ledger);

}  // namespace sdcwatch::fleet
