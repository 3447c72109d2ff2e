// Lists evidence folders, and hands each attempt and health report in them to the ledger.

#include "ingest.hpp"

#include <glob.h>

#include "site/health/report.hpp"

namespace sdcwatch::fleet {
namespace {

Diagnoses diagnoses_of(const detail::Attempt& runs, const detail::EvidenceFolder& files) {
  Diagnoses own;
  for (const auto& entry : files.diagnoses()) {
    if (std::ranges::any_of(runs,
                            [&](const auto& run) { return run->identity.run == entry.second.run; }))
      own.insert(entry);
  }
  return own;
}

/// Stores one health report. Returns why it cannot be read or is refused, or "".
std::string store_health_report(Database& ledger, Trust& trust, const std::filesystem::path& path,
                                const std::string& folder) {
  try {
    health::Report report = health::read_report(path);
    std::string refusal = trust.refusal_of(ledger, path, report);
    if (refusal.empty()) store_report(ledger, report, cli::as_utf8(cli::with_urls(folder)), now());
    return refusal;
  } catch (const EvidenceError& error) {
    return error.what();
  }
}

}  // namespace

void ingest(Database& ledger, Trust& trust, const std::string& folder, const std::string& job,
            Ingested& total) {
  const cli::Evidence evidence(folder);
  evidence.sync(cli::Fetch::kLogs);
  const std::string path =
      std::filesystem::weakly_canonical(std::filesystem::absolute(evidence.path()));
  detail::EvidenceFolder files(path, job);
  files.refresh();
  std::vector<detail::Attempt> attempts = files.all_attempts();
  if (!job.empty() || (attempts.empty() && files.health_reports().empty()))
    attempts = files.attempts();  // If there is none, it says why.
  for (const std::filesystem::path& report : files.health_reports()) {
    const std::string problem = store_health_report(ledger, trust, report, path);
    if (problem.empty()) {
      ++total.health_reports;
    } else {
      total.problems.push_back(problem);
    }
  }
  detail::Workers workers(0);
  for (const detail::Attempt& runs : attempts) {
    FollowedAttempt attempt(path, runs, workers, trust);
    attempt.set_diagnoses(diagnoses_of(runs, files));
    const auto verdict = attempt.judge_to_end(ledger);
    if (!attempt.refusal().empty()) total.problems.push_back(attempt.refusal());
    if (!verdict && !attempt.refusal().empty()) continue;
    ++total.attempts;
    if (verdict) {
      total.findings += std::ssize(verdict->findings);
      total.gaps += std::ssize(verdict->gaps);
    } else {
      ++total.known;
    }
  }
  total.problems.insert(total.problems.end(), files.unreadable().begin(), files.unreadable().end());
}

Words matching_folders(const Words& patterns) {
  std::set<std::string> folders;
  for (const std::string& pattern : patterns) {
    if (pattern.find("://") != std::string::npos) {
      for (std::string& url : cli::Evidence::matching(pattern)) folders.insert(std::move(url));
      continue;
    }
    std::error_code ignored;
    const auto add = [&](const std::filesystem::path& path) {
      if (is_directory(path, ignored)) folders.insert(canonical(path, ignored));
    };
    add(pattern);  // Its name may have brackets.
    glob_t found{};
    if (glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found) == 0)
      std::ranges::for_each(std::span(found.gl_pathv, found.gl_pathc), add);
    globfree(&found);
  }
  return {folders.begin(), folders.end()};
}

/// Lists the folder again. Attempts whose runs are unchanged keep their judges.
void Ingester::list(Folder& folder) {
  folder.listed_at = now();
  folder.problem.clear();
  try {
    folder.files.refresh();
  } catch (const EvidenceError& error) {
    folder.problem = error.what();
  }
  if (folder.problem.empty() && !folder.files.unreadable().empty())
    folder.problem = *folder.files.unreadable().begin();
  std::map<const detail::RunLog*, FollowedAttempt> attempts;
  for (const detail::Attempt& runs : folder.files.all_attempts()) {
    const detail::RunLog* key = runs[0].get();
    const auto known = folder.attempts.find(key);
    if (known != folder.attempts.end() && known->second.runs() == runs) {
      attempts.insert(folder.attempts.extract(known));
    } else {
      attempts.try_emplace(key, folder.evidence.path(), runs, workers_, trust_);
      folder.busy_at = now();
    }
    attempts.at(key).set_diagnoses(diagnoses_of(runs, folder.files));
  }
  folder.attempts = std::move(attempts);
}

void Ingester::follow_health(Database& ledger, Folder& folder) {
  std::map<std::filesystem::path, std::filesystem::file_time_type> taken;
  for (const std::filesystem::path& report : folder.files.health_reports()) {
    std::error_code ignored;
    const auto written = last_write_time(report, ignored);
    const auto known = folder.reports.find(report);
    const std::string problem =
        known != folder.reports.end() && known->second == written
            ? ""
            : store_health_report(ledger, trust_, report, folder.evidence.path());
    if (problem.empty()) {
      taken[report] = written;
    } else {
      folder.problem = problem;
    }
  }
  folder.reports = std::move(taken);
}

/// Brings `folders_` in line with the settings, and those in object stores up to date.
void Ingester::find_folders(Progress& progress) {
  std::set<std::string> places;
  bool is_whole = true;
  for (const std::string& pattern : settings_.evidence) {
    try {
      for (const std::string& place : matching_folders({pattern})) {
        places.insert(place);
        if (!folders_.contains(place)) folders_.emplace(place, Folder{cli::Evidence(place)});
      }
    } catch (const std::runtime_error& error) {
      progress.problems.emplace_back(error.what());
      is_whole = false;
    }
  }
  if (is_whole && places.empty())
    progress.problems.emplace_back("no folder matches the setting evidence");
  std::erase_if(folders_,
                [&](const auto& entry) { return is_whole && !places.contains(entry.first); });
  std::vector<const cli::Evidence*> stored;
  for (auto& [place, folder] : folders_) {
    // An idle folder whose logs are mostly deleted is listed afresh, to free the memory that it
    // holds for them.
    if (now() - folder.busy_at > seconds(settings_.patience_seconds) &&
        folder.files.is_mostly_gone())
      folder = Folder{folder.evidence};
    if (folder.evidence.is_in_store()) stored.push_back(&folder.evidence);
  }
  try {
    std::ranges::move(cli::Evidence::sync_all(stored), std::back_inserter(progress.problems));
  } catch (const std::runtime_error& error) {
    progress.problems.emplace_back(error.what());
  }
}

Ingester::Progress Ingester::follow(Database& ledger) {
  constexpr Time kIdleListInterval = 60'000;
  const Time patience = seconds(settings_.patience_seconds);
  Progress progress;
  find_folders(progress);
  for (auto& [path, folder] : folders_) {
    if (now() - folder.busy_at < patience ||
        now() - folder.listed_at >= std::min(patience, kIdleListInterval)) {
      list(folder);
      follow_health(ledger, folder);
    }
    for (const std::filesystem::path& file : folder.files.statuses()) {
      if (auto status = cli::JobStatus::read(file); status && status->age() < std::chrono::days(1))
        progress.jobs.push_back(std::move(*status));
    }
    for (auto& [key, attempt] : folder.attempts) {
      try {
        attempt.follow(ledger, patience);
      } catch (const LedgerError&) {
        throw;
      } catch (const std::exception& error) {
        folder.problem = fmt::format("{}: {}", path, error.what());
      }
      if (folder.problem.empty()) folder.problem = attempt.refusal();
      if (!attempt.is_live()) continue;
      folder.busy_at = now();
      ++progress.live;
      progress.is_behind = progress.is_behind || attempt.is_behind();
    }
    if (!folder.problem.empty()) progress.problems.push_back(folder.problem);
  }
  return progress;
}

}  // namespace sdcwatch::fleet
