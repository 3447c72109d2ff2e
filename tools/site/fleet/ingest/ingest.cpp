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
    if (refusal.empty()) store_report(ledger, report, cli::as_utf8(folder), now());
    return refusal;
  } catch (const EvidenceError& error) {
    return error.what();
  }
}

}  // namespace

void ingest(Database& ledger, Trust& trust, const std::string& folder, const std::string& job,
            Ingested& total) {
  const std::string path = std::filesystem::weakly_canonical(std::filesystem::absolute(folder));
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
void Ingester::list(const std::string& path, Folder& folder) {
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
      attempts.try_emplace(key, path, runs, workers_, trust_);
      folder.busy_at = now();
    }
    attempts.at(key).set_diagnoses(diagnoses_of(runs, folder.files));
  }
  folder.attempts = std::move(attempts);
}

void Ingester::follow_health(Database& ledger, const std::string& path, Folder& folder) {
  std::map<std::filesystem::path, std::filesystem::file_time_type> taken;
  for (const std::filesystem::path& report : folder.files.health_reports()) {
    std::error_code ignored;
    const auto written = last_write_time(report, ignored);
    const auto known = folder.reports.find(report);
    const std::string problem = known != folder.reports.end() && known->second == written
                                    ? ""
                                    : store_health_report(ledger, trust_, report, path);
    if (problem.empty()) {
      taken[report] = written;
    } else {
      folder.problem = problem;
    }
  }
  folder.reports = std::move(taken);
}

Ingester::Progress Ingester::follow(Database& ledger) {
  constexpr Time kIdleListInterval = 60'000;
  const Time patience = seconds(settings_.patience_seconds);
  const Words paths = matching_folders(settings_.evidence);
  // An idle folder whose logs are mostly deleted is dropped and listed afresh, to free the memory
  // that it holds for them.
  std::erase_if(folders_, [&](const auto& entry) {
    const bool is_quiet = now() - entry.second.busy_at > patience;
    return !std::ranges::binary_search(paths, entry.first) ||
           (is_quiet && entry.second.files.is_mostly_gone());
  });
  Progress progress;
  if (paths.empty()) progress.problems.emplace_back("no folder matches the setting evidence");
  for (const std::string& path : paths) {
    Folder& folder = folders_.try_emplace(path, Folder{detail::EvidenceFolder(path)}).first->second;
    if (now() - folder.busy_at < patience ||
        now() - folder.listed_at >= std::min(patience, kIdleListInterval)) {
      list(path, folder);
      follow_health(ledger, path, folder);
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
