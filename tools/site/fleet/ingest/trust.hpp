#pragma once

// Decides for which nodes a piece of evidence may speak. Whoever can write to a followed folder can
// name any node in a log, so its owner must have had a job there. docs/fleet.md has the model.

#include <sdcwatch/evidence/folder.hpp>

#include "file_owners.hpp"
#include "scheduler_record.hpp"
#include "site/fleet/ledger/ledger.hpp"

namespace sdcwatch::fleet {

using Diagnoses = std::map<std::string, detail::Diagnosis>;  ///< By file name.

inline std::string run_id(const detail::Identity& who) { return fmt::format("{:016x}", who.run); }

/// The part of an attempt that may enter the ledger.
struct Admission {
  Diagnoses diagnoses;  ///< Those that are refused are still here, but have no verdict.
  std::set<std::string> refused_runs{};
  std::string problem{};  ///< Why something is refused, or empty.
};

/// Checks evidence on its way into the ledger. It is for use by one thread.
class Trust {
 public:
  /// Takes all evidence at its word, as from an operator.
  Trust() = default;
  /// Checks evidence against the scheduler's record, unless the site has neither a scheduler nor
  /// `trust.command`. Given the run that the fleet has just `replayed`, it asks the ledger instead:
  /// the job may be long gone, or an operator may have brought it.
  explicit Trust(const Settings& settings, std::string replayed = {});

  /// `folder` is the canonical path under which the logs were found.
  Admission admit(Database& ledger, const std::string& folder, const detail::Attempt& runs,
                  const Diagnoses& diagnoses);
  /// A health report is taken whole or not at all. Returns why it is refused, or "". `report` is
  /// read again, from the file whose owner is checked.
  std::string refusal_of(Database& ledger, const std::filesystem::path& file,
                         health::Report& report);

 private:
  using Owners = std::set<std::string>;

  /// The statement that a node was used, and held a card. `card` may be empty.
  struct Claim {
    std::string node;
    std::string card;
    std::string refusal{};
  };

  void check_logs(Database& ledger, const std::string& folder, const detail::Attempt& runs,
                  Admission& admission);
  void check_replayed(Database& ledger, const std::string& folder, const detail::Attempt& runs,
                      Admission& admission) const;
  [[nodiscard]] Owners owners_of(const detail::Attempt& runs) const;
  void check_diagnoses(const std::string& folder, const detail::Attempt& runs, const Owners& owners,
                       Admission& admission) const;
  void check_claims(Database& ledger, const Owners& owners, std::vector<Claim>& claims);

  std::unique_ptr<FileOwners> file_owners_;  ///< Null if nothing is checked, as is `record_`.
  std::unique_ptr<SchedulerRecord> record_;
  std::string replayed_;
};

}  // namespace sdcwatch::fleet
