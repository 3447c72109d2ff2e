#pragma once

// Finds the logs in an evidence folder, and sorts them into the attempts of one job.

#include <map>
#include <memory>
#include <sdcwatch/detail/fmt.hpp>
#include <sdcwatch/error.hpp>
#include <sdcwatch/evidence/diagnosis.hpp>
#include <sdcwatch/evidence/paths.hpp>
#include <sdcwatch/evidence/segment.hpp>
#include <set>
#include <unordered_map>
#include <vector>

namespace sdcwatch::detail {

/// The segments that one monitor wrote.
struct RunLog {
  Identity identity;
  std::map<std::uint64_t, std::filesystem::path> segments;
};

/// The ranks that ran together, from one start of the job.
using Attempt = std::vector<std::shared_ptr<const RunLog>>;

/// Splits runs, sorted by start time, so that no rank appears twice in an attempt. Between two runs
/// of one rank, the restart is taken to be the longest pause between any two starts.
inline void split_at_restarts(const Attempt& runs, std::vector<Attempt>& attempts) {
  const auto pause_before = [&](std::size_t i) {
    return runs[i]->identity.started_ns - runs[i - 1]->identity.started_ns;
  };
  const auto run_at = [&](std::size_t i) { return runs.begin() + static_cast<std::ptrdiff_t>(i); };
  std::unordered_map<std::uint32_t, std::size_t> last_of_rank;
  std::size_t begin = 0;
  for (std::size_t i = 0; i < runs.size(); ++i) {
    const auto [last, is_new] = last_of_rank.try_emplace(runs[i]->identity.rank, i);
    if (!is_new && last->second >= begin) {
      std::size_t cut = i;
      for (std::size_t k = last->second + 1; k < i; ++k) {
        if (pause_before(k) > pause_before(cut)) cut = k;
      }
      attempts.emplace_back(run_at(begin), run_at(cut));
      begin = cut;
    }
    last->second = i;
  }
  attempts.emplace_back(run_at(begin), runs.end());
}

/// An index of the logs, diagnoses and health reports under one path. It can be refreshed while
/// jobs write there.
class EvidenceFolder {
 public:
  static constexpr int kMaxDepth = 4;

  /// `path` may also be one segment. A `job_id` picks one job from a folder that holds several.
  explicit EvidenceFolder(std::filesystem::path path, std::string job_id = {})
      : path_(std::move(path)), job_id_(std::move(job_id)) {}

  /// Lists the folder, and opens only files that it has not yet placed. True if there is a new run.
  bool refresh() {
    namespace fs = std::filesystem;
    const std::size_t known = runs_.size();
    unreadable_.clear();
    foreign_.clear();
    too_new_.clear();
    diagnoses_.clear();
    health_reports_.clear();
    listed_ = 0;
    std::error_code error;
    if (fs::is_regular_file(path_, error)) {
      place(path_);
    } else if (fs::exists(path_, error) || error) {
      list(path_, 0);
    }
    if (!too_new_.empty() && runs_.empty()) throw EvidenceError(too_new_);
    return runs_.size() != known;
  }

  /// Why each file or folder that may hold evidence could not be read.
  [[nodiscard]] const std::set<std::string>& unreadable() const noexcept { return unreadable_; }

  /// The diagnoses of all the folder's jobs, by file name.
  [[nodiscard]] const std::map<std::string, Diagnosis>& diagnoses() const noexcept {
    return diagnoses_;
  }

  /// The reports of `sdcwatch health`, which belong to no job.
  [[nodiscard]] const std::set<std::filesystem::path>& health_reports() const noexcept {
    return health_reports_;
  }

  /// The job's attempts, oldest first, each sorted by rank. Throws unless the folder holds exactly
  /// one job.
  [[nodiscard]] std::vector<Attempt> attempts() const {
    require_one_job();
    return all_attempts();
  }

  /// Whether most of the logs that it remembers have been removed.
  [[nodiscard]] bool is_mostly_gone() const noexcept { return 2 * listed_ < placed_.size(); }

  /// The attempts of all jobs in the folder, however many there are.
  [[nodiscard]] std::vector<Attempt> all_attempts() const {
    std::map<std::tuple<std::string_view, std::uint64_t, std::uint32_t>, Attempt> launches;
    for (const auto& [key, run] : runs_) {
      const Identity& who = run->identity;
      launches[{who.job_id, who.attempt, who.world_size}].push_back(run);
    }
    const auto started = [](const auto& run) { return run->identity.started_ns; };
    std::vector<Attempt> attempts;
    for (auto& [launch, runs] : launches) {
      std::stable_sort(runs.begin(), runs.end(),
                       [&](const auto& a, const auto& b) { return started(a) < started(b); });
      split_at_restarts(runs, attempts);
    }
    std::stable_sort(attempts.begin(), attempts.end(),
                     [&](const auto& a, const auto& b) { return started(a[0]) < started(b[0]); });
    for (Attempt& attempt : attempts) {
      std::sort(attempt.begin(), attempt.end(),
                [](const auto& a, const auto& b) { return a->identity.rank < b->identity.rank; });
    }
    return attempts;
  }

 private:
  void list(const std::filesystem::path& folder, int depth) {
    std::error_code error;
    for (std::filesystem::directory_iterator at(folder, error), end; !error && at != end;
         at.increment(error)) {
      const std::filesystem::path& path = at->path();
      listed_ += path.extension() == kSegmentExtension ? 1 : 0;
      if (placed_.contains(path.string())) continue;
      // Hidden names are other programs': resource forks, rsync's temporaries, snapshots.
      if (path.filename().string().starts_with('.')) continue;
      std::error_code ignored;
      if (at->is_directory(ignored)) {
        if (depth < kMaxDepth && path.filename() != "lost+found") list(path, depth + 1);
      } else if (path.extension() == kSegmentExtension) {
        place(path);
      } else if (path.extension() == kDiagnosisExtension) {
        place_diagnosis(path);
      } else if (path.extension() == kHealthExtension) {
        health_reports_.insert(path);
      } else if (foreign_.empty() || path < foreign_) {
        foreign_ = path;
      }
    }
    if (error)
      unreadable_.insert(fmt::format("cannot list {}: {}", folder.string(), error.message()));
  }

  void place(const std::filesystem::path& path) {
    std::optional<Header> header;
    try {
      header = read_header(path);
    } catch (const std::system_error& error) {
      // The size cap may remove a segment at any moment.
      if (error.code() != std::errc::no_such_file_or_directory) unreadable_.insert(error.what());
      return;
    }
    if (!header) {
      unreadable_.insert(fmt::format(
          "{} has no sdcwatch header: it is foreign, damaged or not yet written", path.string()));
      return;
    }
    if (header->version != kFormatVersion) {
      too_new_ = fmt::format(
          "{} has evidence format {}, but this sdcwatch reads formats up to {}; use a newer "
          "release",
          path.string(), header->version, kFormatVersion);
      unreadable_.insert(too_new_);
      return;
    }
    placed_.insert(path.string());
    const Identity& who = header->identity;
    jobs_.insert(who.job_id);
    if (!job_id_.empty() && who.job_id != job_id_) return;
    std::shared_ptr<RunLog>& run = runs_[{who.rank, who.run}];
    if (!run) run = std::make_shared<RunLog>(RunLog{who, {}});
    // Of two copies of a segment, the longer one is the later.
    std::filesystem::path& kept = run->segments[header->segment];
    std::error_code ignored;
    if (kept.empty() || file_size(path, ignored) > file_size(kept, ignored)) kept = path;
  }

  void place_diagnosis(const std::filesystem::path& path) {
    try {
      if (std::optional<Diagnosis> diagnosis = read_diagnosis(path)) {
        diagnoses_[path.filename().string()] = std::move(*diagnosis);
      } else {
        unreadable_.insert(fmt::format("{} is damaged, or is no diagnosis", path.string()));
      }
    } catch (const std::system_error& error) {
      unreadable_.insert(error.what());
    }
  }

  void require_one_job() const {
    if (!too_new_.empty() && job_id_.empty()) throw EvidenceError(too_new_);
    const std::string where = path_.string();
    std::string jobs;
    for (const std::string& job : jobs_) jobs += (jobs.empty() ? "'" : ", '") + job + "'";
    if (job_id_.empty() && jobs_.size() > 1) {
      throw EvidenceError(
          fmt::format("{} holds {} jobs ({}); choose one with --job, and give restarts of a job "
                      "one SDCWATCH_JOB_ID",
                      where, jobs_.size(), jobs));
    }
    if (!runs_.empty()) return;
    if (!jobs_.empty()) {
      throw EvidenceError(fmt::format("{} holds no job '{}', only {}", where, job_id_, jobs));
    }
    if (!unreadable_.empty()) throw EvidenceError(*unreadable_.begin());
    if (!foreign_.empty()) {
      throw EvidenceError(
          fmt::format("{} holds no evidence logs (*{}), only other files, such as {}", where,
                      kSegmentExtension, foreign_.string()));
    }
    std::error_code ignored;
    if (!exists(path_, ignored)) throw EvidenceError(fmt::format("{} does not exist", where));
    throw EvidenceError(fmt::format(
        "{} is empty: the job has not written yet, or could not (see its warnings)", where));
  }

  std::filesystem::path path_;
  std::string job_id_;
  std::map<std::pair<std::uint32_t, std::uint64_t>, std::shared_ptr<RunLog>> runs_;
  std::map<std::string, Diagnosis> diagnoses_;
  std::set<std::filesystem::path> health_reports_;
  std::set<std::string> placed_;
  std::set<std::string> jobs_;
  std::set<std::string> unreadable_;
  std::filesystem::path foreign_;
  std::string too_new_;  ///< The error for a log of a newer format, whose job is unknown.
  std::size_t listed_ = 0;
};

}  // namespace sdcwatch::detail
