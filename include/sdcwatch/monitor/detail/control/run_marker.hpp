#pragma once

// How ranks tell the `sdcwatch run` that started them what to judge. A job may have one of those on
// every node, and they share nothing but the evidence folder.

#include <fstream>
#include <sdcwatch/evidence/paths.hpp>
#include <sdcwatch/monitor/detail/settings/identity.hpp>

namespace sdcwatch::detail {

inline constexpr const char* kRunVariable = "SDCWATCH_RUN_ID";

/// The files in the evidence folder by which ranks announce themselves to one `sdcwatch run`.
struct RunMarkers {
  std::filesystem::path job;  ///< Rank 0 runs under this command. It holds the job's key and a NUL.
  std::filesystem::path rank;  ///< Another rank does.

  RunMarkers(const std::filesystem::path& out, const std::string& run_id)
      : job(out / (".run-" + folder_name(run_id) + "-job")),
        rank(out / (".run-" + folder_name(run_id) + "-rank")) {}
};

/// This rank's marker, if it has one to write.
class RunAnnouncement {
 public:
  /// Reads the environment, so make it on one of the job's threads. On any other, `getenv` would
  /// race with the job's `setenv`, which can crash the process.
  RunAnnouncement(const std::filesystem::path& out, const Identity& who) {
    const std::string run_id = environment(kRunVariable);
    if (run_id.empty()) return;
    const RunMarkers markers(out, run_id);
    if (who.rank == 0) {
      path_ = markers.job;
      content_ = who.job_key() + '\0';
    } else if (first_of({environment("LOCAL_RANK"), "0"}) == "0") {
      path_ = markers.rank;
    }
  }

  /// A failure costs only the live report, and the log's own writer has warned of the cause.
  void write() const {
    if (!path_.empty()) std::ofstream(path_) << content_;
  }

 private:
  std::filesystem::path path_;
  std::string content_;
};

}  // namespace sdcwatch::detail
