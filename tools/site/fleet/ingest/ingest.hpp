#pragma once

// Finds jobs' evidence, and brings it into the ledger.

#include "attempt.hpp"
#include "site/fleet/settings.hpp"

namespace sdcwatch::fleet {

struct Ingested {
  std::int64_t attempts = 0;
  std::int64_t known = 0;  ///< Attempts that the ledger had already.
  std::int64_t findings = 0;
  std::int64_t gaps = 0;
  std::int64_t health_reports = 0;
  Words problems;
};

/// Judges all that a folder holds, or one job of it.
void ingest(Database& ledger, const std::string& folder, const std::string& job, Ingested& total);

/// The folders that match.
Words matching_folders(const Words& patterns);

/// Follows all jobs as they run.
class Ingester {
 public:
  struct Progress {
    std::int64_t live = 0;
    bool is_behind = false;
    Words problems;
  };

  explicit Ingester(const Settings& settings) : settings_(settings), workers_(0) {}

  /// Only the ledger's errors are thrown.
  Progress follow(Database& ledger);

 private:
  struct Folder {
    detail::EvidenceFolder files;
    std::map<const detail::RunLog*, FollowedAttempt> attempts{};  ///< By their first runs.
    std::map<std::filesystem::path, std::filesystem::file_time_type>
        reports{};  ///< Of health, as taken in.
    Time listed_at = 0;
    Time busy_at = now();
    std::string problem{};
  };

  void list(const std::string& path, Folder& folder);
  static void follow_health(Database& ledger, const std::string& path, Folder& folder);

  const Settings& settings_;
  detail::Workers workers_;
  std::map<std::string, Folder> folders_;
};

}  // namespace sdcwatch::fleet
