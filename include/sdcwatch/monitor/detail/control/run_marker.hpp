#pragma once

// How ranks tell the `sdcwatch run` that started them what to judge. A job may have one of those on
// every node, and they share nothing but the evidence folder.

#include <sdcwatch/evidence/file.hpp>
#include <sdcwatch/evidence/paths.hpp>
#include <sdcwatch/monitor/detail/settings/identity.hpp>

namespace sdcwatch::detail {

inline constexpr const char* kRunVariable = "SDCWATCH_RUN_ID";

/// The folder in which ranks announce themselves to one `sdcwatch run`. Rank 0 writes `job-RUN`,
/// with its run id in hexadecimal, and the first rank of each node writes `node-NAME`. They hold
/// the job's key and the node's id.
inline std::filesystem::path marker_folder(const std::filesystem::path& out,
                                           const std::string& run_id) {
  return out / (".run-" + folder_name(run_id));
}

/// This rank's markers, if it has any to write.
class RunAnnouncement {
 public:
  /// Reads the environment, so make it on one of the job's threads. On any other, `getenv` would
  /// race with the job's `setenv`, which can crash the process.
  RunAnnouncement(const std::filesystem::path& out, const Identity& who) {
    const std::string run_id = environment(kRunVariable);
    if (run_id.empty()) return;
    const std::filesystem::path folder = marker_folder(out, run_id);
    if (is_first_on_node())
      files_.emplace_back(folder / ("node-" + folder_name(who.node_id)), who.node_id);
    if (who.rank == 0)
      files_.emplace_back(folder / fmt::format("job-{:016x}", who.run), who.job_key());
  }

  void write() const {
    for (const auto& [path, text] : files_) {
      try {
        write_whole(path, text, 0666);
      } catch (const std::system_error&) {
        continue;  // It costs only the live report, and the log's writer has warned of the cause.
      }
    }
  }

 private:
  std::vector<std::pair<std::filesystem::path, std::string>> files_;
};

}  // namespace sdcwatch::detail
