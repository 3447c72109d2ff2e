// Finds the owners of an attempt's files, and tests what the files claim against the scheduler's
// record and the ledger.

#include "trust.hpp"

#include <sdcwatch/judge/detail/verdict/attempt_verdict.hpp>

#include "site/fleet/ledger/journal.hpp"
#include "site/health/report.hpp"

namespace sdcwatch::fleet {
namespace {

bool is_there(const std::filesystem::path& file) {
  std::error_code ignored;
  return exists(symlink_status(file, ignored));
}

/// Throws `Untrusted` unless the file is a log of this run, on this card.
void require_log_of(const detail::Identity& who, const std::filesystem::path& file) {
  const std::optional<detail::Header> header = detail::read_header(file);
  if (!header || header->identity.run != who.run || header->identity.node_id != who.node_id ||
      header->identity.gpu_uuid != who.gpu_uuid)
    throw Untrusted(fmt::format("the log of rank {} has been replaced", who.rank));
}

/// Raises at most one alert a day, since anyone can write more evidence to refuse.
void alert_on_refusal(Database& ledger, const std::string& problem) {
  commit_entry(ledger,
               {.kind = "warning",
                .subject = "",
                .node = "",
                .outcome = "untrusted",
                .reason = problem,
                .is_alert = true,
                .occasion = fmt::format("untrusted {}", now() / kDay)},
               now());
}

}  // namespace

Trust::Trust(const Settings& settings, std::string replayed) : replayed_(std::move(replayed)) {
  if (settings.scheduler == "none" && settings.trust_command.empty()) return;
  file_owners_ = std::make_unique<FileOwners>(settings);
  record_ = std::make_unique<SchedulerRecord>(settings);
}

Admission Trust::admit(Database& ledger, const std::string& folder, const detail::Attempt& runs,
                       const Diagnoses& diagnoses) {
  Admission admission{diagnoses};
  if (!file_owners_) return admission;
  if (!replayed_.empty()) {
    check_replayed(ledger, folder, runs, admission);
    return admission;
  }
  try {
    check_logs(ledger, folder, runs, admission);
  } catch (const Untrusted& error) {
    admission.problem = error.what();
    for (const auto& run : runs) admission.refused_runs.insert(run_id(run->identity));
  }
  if (admission.problem.empty()) return admission;
  admission.problem = cli::as_utf8(fmt::format(
      "{}: job {} is not trusted for {}: {}", cli::with_urls(folder), runs[0]->identity.job_key(),
      admission.refused_runs.empty() ? "a diagnosis"
                                     : fmt::format("{} of its {}", admission.refused_runs.size(),
                                                   count_of(std::ssize(runs), "rank")),
      admission.problem));
  alert_on_refusal(ledger, admission.problem);
  return admission;
}

std::string Trust::refusal_of(Database& ledger, const std::filesystem::path& file,
                              health::Report& report) {
  if (!file_owners_) return {};
  if (!replayed_.empty()) return "a replay brings no health report";
  try {
    const std::optional<std::string> owner = file_owners_->of(
        file, [&](const std::filesystem::path& same) { report = health::read_report(same); });
    if (!owner) return {};
    std::vector<Claim> claims;
    // A sweep of the fabric may be started from a login node, of which it says nothing.
    if (report.layer != "fabric") claims.push_back({report.node, {}});
    for (const std::string& gpu : report.gpus) claims.push_back({report.node, gpu});
    for (const auto& [gpu, model] : report.models) claims.push_back({report.node, gpu});
    for (const health::Result& result : report.results) {
      if (result.is_finding()) claims.push_back({result.node, result.gpu});
    }
    check_claims(ledger, {*owner}, claims);
    for (const Claim& claim : claims) {
      if (!claim.refusal.empty()) throw Untrusted(claim.refusal);
    }
    return {};
  } catch (const Untrusted& error) {
    std::string problem =
        cli::as_utf8(fmt::format("{} is not trusted: {}", cli::with_urls(file), error.what()));
    alert_on_refusal(ledger, problem);
    return problem;
  }
}

void Trust::check_logs(Database& ledger, const std::string& folder, const detail::Attempt& runs,
                       Admission& admission) {
  const Owners owners = owners_of(runs);
  check_diagnoses(folder, runs, owners, admission);
  if (owners.empty()) return;
  std::vector<Claim> claims;
  Words ids;
  for (const auto& run : runs) {
    claims.push_back({cli::as_utf8(run->identity.node_id), cli::as_utf8(device_of(run->identity))});
    ids.push_back(run_id(run->identity));
  }
  check_claims(ledger, owners, claims);
  // The id of another's run would have this report taken for that job's.
  const auto known = load_run_places(ledger, ids);
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (const auto same = known.find(ids[i]);
        same != known.end() &&
        (same->second.node != claims[i].node || same->second.card != claims[i].card))
      claims[i].refusal = fmt::format("the ledger has its run {} on another card", ids[i]);
    if (claims[i].refusal.empty()) continue;
    admission.refused_runs.insert(ids[i]);
    admission.problem = claims[i].refusal;
  }
}

/// Admits the runs that the ledger has from this folder, and convicts only the replayed one.
void Trust::check_replayed(Database& ledger, const std::string& folder, const detail::Attempt& runs,
                           Admission& admission) const {
  Words ids;
  for (const auto& run : runs) ids.push_back(run_id(run->identity));
  const auto known = load_run_places(ledger, ids);
  for (const auto& run : runs) {
    const detail::Identity& who = run->identity;
    const auto same = known.find(run_id(who));
    if (same == known.end() ||
        same->second != RunPlace{cli::as_utf8(who.node_id), cli::as_utf8(device_of(who)),
                                 cli::as_utf8(cli::with_urls(folder))})
      admission.refused_runs.insert(run_id(who));
  }
  bool is_partial = !admission.refused_runs.empty();
  for (auto& [name, diagnosis] : admission.diagnoses) {
    if (diagnosis.verdict != detail::ReplayVerdict::kHardware ||
        fmt::format("{:016x}", diagnosis.run) == replayed_)
      continue;
    diagnosis.verdict = detail::ReplayVerdict::kNotComparable;
    is_partial = true;
  }
  if (is_partial) admission.problem = "it is taken in only for a replay's verdict";
}

/// All who wrote a file that the judge reads. Ranks are judged against each other, so each of them
/// bears on every rank's findings.
Trust::Owners Trust::owners_of(const detail::Attempt& runs) const {
  Owners owners;
  const auto add = [&](const std::filesystem::path& file, const FileOwners::Reader& read) {
    try {
      if (std::optional<std::string> owner = file_owners_->of(file, read)) owners.insert(*owner);
      return true;
    } catch (const std::runtime_error& error) {
      if (!is_there(file)) return false;  // The size cap may remove a segment at any moment.
      throw Untrusted(error.what());
    }
  };
  bool is_capped = false;
  for (const auto& run : runs) {
    const auto check = [&](const std::filesystem::path& same) {
      require_log_of(run->identity, same);
    };
    std::size_t present = 0;
    for (const auto& [number, file] : run->segments) present += add(file, check) ? 1 : 0;
    if (present == 0)
      throw Untrusted(fmt::format("the log of rank {} is gone", run->identity.rank));
    if (!run->journal.empty()) add(run->journal, check);
    is_capped = is_capped || present <= run->segments.rbegin()->first;
  }
  if (!is_capped) return owners;
  // Stored judgements stand in for the steps that the cap has removed.
  std::error_code error;
  const std::filesystem::path beside = runs[0]->segments.rbegin()->second.parent_path();
  for (std::filesystem::directory_iterator at(beside, error), end; !error && at != end;
       at.increment(error)) {
    if (at->path().extension() == detail::kJudgementExtension &&
        at->path().filename().native().find(run_id(runs[0]->identity)) != std::string::npos)
      add(at->path(), [](const std::filesystem::path& /*same*/) {});
  }
  return owners;
}

/// Keeps the verdict of each diagnosis that the job's owner, or someone trusted, has put in a
/// folder `diagnoses` above the logs. It is read again from there, since the listing goes by name
/// alone.
void Trust::check_diagnoses(const std::string& folder, const detail::Attempt& runs,
                            const Owners& owners, Admission& admission) const {
  for (auto& [name, diagnosis] : admission.diagnoses) {
    std::optional<detail::Diagnosis> vouched;
    for (std::filesystem::path above = runs[0]->segments.begin()->second.parent_path();
         !vouched && above.native().starts_with(folder) && above.has_relative_path();
         above = above.parent_path()) {
      const std::filesystem::path file = above / "diagnoses" / name;
      try {
        std::optional<detail::Diagnosis> read;
        const std::optional<std::string> owner = file_owners_->of(
            file, [&](const std::filesystem::path& same) { read = detail::read_diagnosis(same); });
        if (!owner || owners.contains(*owner)) vouched = std::move(read);
      } catch (const std::runtime_error&) {
        continue;  // It is not here, or has no one owner.
      }
    }
    if (vouched) {
      diagnosis = *vouched;
    } else {
      diagnosis.verdict = detail::ReplayVerdict::kNotComparable;
      admission.problem = fmt::format("{} is not from the job's owner or a trusted user", name);
    }
  }
}

/// Sets the `refusal` of each claim that the owners may not make.
void Trust::check_claims(Database& ledger, const Owners& owners, std::vector<Claim>& claims) {
  Words cards;
  std::set<std::string> nodes;
  for (const Claim& claim : claims) {
    cards.push_back(claim.card);
    nodes.insert(claim.node);
  }
  for (const std::string& owner : owners) {
    const SchedulerRecord::Usage& usage = record_->usage_of(owner, nodes);
    for (Claim& claim : claims) {
      if (usage.nodes.contains(claim.node)) continue;
      claim.refusal =
          fmt::format("{} is not known to have had a job on {}{}{}", file_owners_->describe(owner),
                      claim.node, usage.failure.empty() ? "" : "; ", usage.failure);
    }
  }
  // A card's record follows it. So a job that could move a card could blame it on a node of its
  // own, and have the blame carried back to the card's real node. A node that has left the cluster
  // cannot be harmed, and in a cloud its cards return under another node's name.
  const auto homes = load_card_nodes(ledger, cards);
  for (Claim& claim : claims) {
    if (!claim.refusal.empty()) continue;
    if (claim.card.ends_with('/') && claim.card != claim.node + '/') {
      claim.refusal = fmt::format("its card {} stands for another node", claim.card);
    } else if (const auto home = homes.find(claim.card); home != homes.end() &&
                                                         home->second != claim.node &&
                                                         !record_->is_gone(home->second)) {
      claim.refusal = fmt::format("it has the card {} in {}, but the ledger has that card in {}",
                                  claim.card, claim.node, home->second);
    }
  }
}

}  // namespace sdcwatch::fleet
