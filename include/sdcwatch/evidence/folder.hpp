#pragma once

// Finds the files in an evidence folder.

#include <sdcwatch/error.hpp>
#include <sdcwatch/evidence/attempts.hpp>
#include <sdcwatch/evidence/decision.hpp>
#include <sdcwatch/evidence/diagnosis.hpp>
#include <sdcwatch/evidence/paths.hpp>
#include <sdcwatch/evidence/segment.hpp>
#include <set>

namespace sdcwatch::detail {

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
    const std::size_t known = logs_;
    unreadable_.clear();
    foreign_.clear();
    too_new_.clear();
    diagnoses_.clear();
    health_reports_.clear();
    statuses_.clear();
    decisions_.clear();
    listed_ = 0;
    std::error_code error;
    if (fs::is_regular_file(path_, error)) {
      place(path_);
    } else if (fs::exists(path_, error) || error) {
      list(path_, 0);
    }
    if (!too_new_.empty() && !has_job_) throw EvidenceError(too_new_);
    return logs_ != known;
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

  /// What the judges of `sdcwatch run` have published.
  [[nodiscard]] const std::set<std::filesystem::path>& statuses() const noexcept {
    return statuses_;
  }

  /// What `sdcwatch checkpoint --accept` has recorded, by file name, and so by time.
  [[nodiscard]] const std::map<std::string, Decision>& decisions() const noexcept {
    return decisions_;
  }

  /// The job's attempts, oldest first. Throws unless the folder holds exactly one job.
  [[nodiscard]] std::vector<Attempt> attempts() const {
    require_job();
    if (job_id_.empty() && jobs_.size() > 1) throw several_jobs();
    std::vector<Attempt> attempts = all_attempts();
    if (!job_id_.empty())
      std::erase_if(attempts, [&](const Attempt& each) { return !is_of_job(each, job_id_); });
    return attempts;
  }

  /// Whether most of the logs that it remembers have been removed.
  [[nodiscard]] bool is_mostly_gone() const noexcept { return 2 * listed_ < placed_.size(); }

  /// The attempts of all jobs in the folder, however many there are.
  [[nodiscard]] std::vector<Attempt> all_attempts() const {
    Attempt runs;
    for (const auto& run : runs_) {
      if (!run.second->segments.empty()) runs.push_back(run.second);
    }
    return sort_into_attempts(runs);
  }

  /// Throws `EvidenceError`, with the reason, unless the folder has a log of the job.
  void require_job() const {
    if (!too_new_.empty() && job_id_.empty()) throw EvidenceError(too_new_);
    if (has_job_) return;
    const std::string where = path_.string();
    if (!jobs_.empty()) {
      throw EvidenceError(fmt::format("{} holds no job '{}', only {}", where, job_id_, job_list()));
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

  [[nodiscard]] EvidenceError several_jobs() const {
    if (!too_new_.empty()) return EvidenceError{too_new_};
    return EvidenceError{fmt::format("{} holds {} jobs ({}); choose one with --job", path_.string(),
                                     jobs_.size(), job_list())};
  }

 private:
  [[nodiscard]] std::string job_list() const {
    std::string list;
    for (const std::string& job : jobs_) list += (list.empty() ? "'" : ", '") + job + "'";
    return list;
  }

  void list(const std::filesystem::path& folder, int depth) {
    std::error_code error;
    for (std::filesystem::directory_iterator at(folder, error), end; !error && at != end;
         at.increment(error)) {
      const std::filesystem::path& path = at->path();
      const bool is_log =
          path.extension() == kSegmentExtension || path.extension() == kJournalExtension;
      listed_ += is_log ? 1 : 0;
      if (placed_.contains(path.string())) continue;
      // Hidden names are other programs': resource forks, rsync's temporaries, snapshots.
      if (path.filename().string().starts_with('.')) continue;
      std::error_code ignored;
      if (at->is_directory(ignored)) {
        if (depth < kMaxDepth && path.filename() != "lost+found") list(path, depth + 1);
      } else if (is_log) {
        place(path);
      } else if (path.extension() == kDiagnosisExtension) {
        place_in(diagnoses_, path, read_diagnosis, "diagnosis");
      } else if (path.extension() == kHealthExtension) {
        health_reports_.insert(path);
      } else if (path.extension() == kStatusExtension) {
        statuses_.insert(path);
      } else if (path.extension() == kDecisionExtension) {
        place_in(decisions_, path, read_decision, "decision");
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
    const bool is_journal = path.extension() == kJournalExtension;
    if (!header && is_journal)
      return;  // A full disk leaves an empty one, and the log tells of that.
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
    std::shared_ptr<RunLog>& run = runs_[{who.rank, who.run}];
    if (!run) run = std::make_shared<RunLog>(RunLog{who, {}});
    if (!is_journal && run->segments.empty()) {
      ++logs_;
      jobs_.insert(who.job_id);
      has_job_ = has_job_ || job_id_.empty() || is_of_job({run}, job_id_);
    }
    // Of two copies of a file, the longer one is the later.
    std::filesystem::path& kept = is_journal ? run->journal : run->segments[header->segment];
    std::error_code ignored;
    if (kept.empty() || file_size(path, ignored) > file_size(kept, ignored)) kept = path;
  }

  template <class Map, class Read>
  void place_in(Map& all, const std::filesystem::path& path, Read&& read, std::string_view what) {
    try {
      if (auto content = read(path)) {
        all[path.filename().string()] = std::move(*content);
      } else {
        unreadable_.insert(fmt::format("{} is damaged, or is no {}", path.string(), what));
      }
    } catch (const std::system_error& error) {
      unreadable_.insert(error.what());
    }
  }

  std::filesystem::path path_;
  std::string job_id_;
  std::map<std::pair<std::uint32_t, std::uint64_t>, std::shared_ptr<RunLog>> runs_;
  std::map<std::string, Diagnosis> diagnoses_;
  std::set<std::filesystem::path> health_reports_;
  std::set<std::filesystem::path> statuses_;
  std::map<std::string, Decision> decisions_;
  std::set<std::string> placed_;
  std::set<std::string> jobs_;
  std::set<std::string> unreadable_;
  std::filesystem::path foreign_;
  std::string too_new_;  ///< The error for a log of a newer format, whose job is unknown.
  std::size_t listed_ = 0;
  std::size_t logs_ = 0;  ///< The runs that have a segment.
  bool has_job_ = false;
};

}  // namespace sdcwatch::detail
