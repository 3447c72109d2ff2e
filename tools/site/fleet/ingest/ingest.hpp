#pragma once

// Finds jobs' evidence, and brings it into the ledger.

#include "attempt.hpp"
#include "job/status/job_status.hpp"
#include "site/fleet/settings.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::fleet {

/// The totals that `fleet ingest` prints.
struct Ingested {
  std::int64_t attempts = 0;
  std::int64_t known = 0;  ///< Attempts that the ledger had already.
  std::int64_t findings = 0;
  std::int64_t gaps = 0;
  std::int64_t health_reports = 0;
  Words problems;
};

/// Judges and stores the evidence in `folder` that `trust` admits, and adds to `total`. If `job` is
/// given, it takes only that job's.
void ingest(Database& ledger, Trust& trust, const std::string& folder, const std::string& job,
            Ingested& total);

/// The canonical paths of the folders, and the URLs in object stores, that match any of the shell
/// patterns, sorted. Throws `EvidenceError` if a store cannot be listed.
Words matching_folders(const Words& patterns);

/// Follows the evidence of all running jobs, for `fleet serve`.
class Ingester {
 public:
  struct Progress {
    std::int64_t live = 0;   ///< How many attempts are running.
    bool is_behind = false;  ///< Records are waiting, so call `follow` again at once.
    Words problems;
    std::vector<cli::JobStatus> jobs;  ///< Those that have published a status in the last day.
  };

  explicit Ingester(const Settings& settings)
      : settings_(settings), workers_(0), trust_(settings) {}

  /// Stores what is new in all folders. It throws only the ledger's errors, and returns others as
  /// `problems`.
  Progress follow(Database& ledger);

 private:
  struct Folder {
    cli::Evidence evidence;
    detail::EvidenceFolder files{evidence.path()};
    std::map<const detail::RunLog*, FollowedAttempt> attempts{};  ///< By their first runs.
    /// The health reports that are stored.
    std::map<std::filesystem::path, std::filesystem::file_time_type> reports{};
    Time listed_at = 0;
    Time busy_at = now();
    std::string problem{};
  };

  void find_folders(Progress& progress);
  void list(Folder& folder);
  void follow_health(Database& ledger, Folder& folder);

  const Settings& settings_;
  detail::Workers workers_;
  Trust trust_;
  std::map<std::string, Folder> folders_;  ///< By path or URL.
};

}  // namespace sdcwatch::fleet
