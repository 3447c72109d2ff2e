#pragma once

// A job's status: its verdict so far, and what a restart must know. The judge of `sdcwatch run`
// publishes it in the evidence folder. `sdcwatch status`, the metrics and the job's other nodes
// read it from there, so none of them has to judge the logs again. docs/status.md has the JSON.

#include <chrono>
#include <filesystem>

#include "common/text.hpp"
#include "job/bad_devices.hpp"

namespace sdcwatch::detail {
struct JudgedJob;
}

namespace sdcwatch::cli {

enum class JobState : std::uint8_t { kRunning, kEnded, kRestarting, kGivenUp };

/// Where a restart of the job begins.
struct ResumePoint {
  std::string path{};  ///< Empty to begin where the job first did.
  std::uint64_t step = 0;
  std::string caveat{};   ///< Why it is not cleared, if it is not.
  std::string refusal{};  ///< Why there is nowhere to begin.
};

struct JobStatus {
  /// A running job's status is published more often than this.
  static constexpr std::chrono::seconds kStaleAfter{60};

  Json verdict = Json::object();  ///< The fields that describe the evidence.
  JobState state = JobState::kEnded;
  std::string reason{};  ///< Why it is restarting, or has been given up.
  int restarts = 0;
  std::set<BadDevice> bad_devices{};
  std::uint64_t updated_ms = 0;

  // The rest is for `sdcwatch run` alone.
  std::string name{};      ///< Of its file.
  std::string job_key{};   ///< As `--job` takes it.
  std::string given_id{};  ///< The id that `sdcwatch run` could see, or empty.
  std::string program{};   ///< A hash of the job's script, its arguments and its folder.
  ResumePoint resume{};
  std::size_t nodes = 0;
  std::size_t gpus_per_node = 0;
  std::size_t rulings = 0;  ///< How many decisions and diagnoses the folder had.
  bool has_succeeded = false;

  /// The status of a job's latest attempt. `earlier` are findings from outside the job on its
  /// devices. With `needs_cleared`, or after a proof, only a cleared checkpoint will do to resume.
  static JobStatus of(const std::string& folder, const detail::JudgedJob& job,
                      std::vector<Finding> earlier = {}, bool needs_cleared = false);
  /// Empty for a file that cannot be read as a status.
  static std::optional<JobStatus> read(const std::filesystem::path& file);
  static std::optional<JobStatus> from(const Json& json);
  /// The statuses in an evidence folder, the newest first.
  static std::vector<JobStatus> all_in(const std::filesystem::path& folder);
  static std::filesystem::path file_of(const std::filesystem::path& folder,
                                       const std::string& name);
  static std::size_t rulings_in(const std::filesystem::path& folder);

  /// Stamps it with the time, and writes it. Throws `std::system_error`.
  void publish(const std::filesystem::path& folder);

  /// What `sdcwatch status --json` prints, and with `is_whole`, what the file holds.
  [[nodiscard]] Json as_json(bool is_whole = false) const;
  [[nodiscard]] std::chrono::milliseconds age() const;
  [[nodiscard]] bool is_live() const { return state == JobState::kRunning && age() < kStaleAfter; }
};

/// The verdict on a job's attempts from `first` on. The earlier ones count too if the weights have
/// inherited a doubt from them.
Verdict verdict_since(const detail::JudgedJob& job, std::size_t first);

/// The lines that reconcile a restarted job's verdict, as `shown`, with its status.
std::string notes_on_attempts(const detail::JudgedJob& job, const Verdict& shown);

}  // namespace sdcwatch::cli
