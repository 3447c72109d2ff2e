// Gathers the data of a job's report, which page/job.js shows.

#include "job/judging.hpp"
#include "job/render.hpp"
#include "job/resume_plan.hpp"
#include "next_steps.hpp"
#include "series.hpp"

namespace sdcwatch::report {
namespace {

constexpr std::size_t kMaxCharted = 8;

/// Sorts the most severe finding first.
auto severity_key(const Finding& finding) {
  return std::tuple(finding.kind != FindingKind::kNumeric || finding.grade != Grade::kProof,
                    finding.component == Component::kSoftware, finding.kind == FindingKind::kSlow,
                    finding.component != Component::kGpu, !finding.rank);
}

/// The ranks that the user asked for, and then those with findings. Without either, the first rank.
std::vector<int> ranks_to_chart(std::vector<int> ranks, const Verdict& verdict, int attempt,
                                const detail::Attempt& logs) {
  if (ranks.size() > kMaxCharted)
    throw ConfigError(fmt::format("--rank may be given {} times", kMaxCharted));
  for (const int rank : ranks) {
    if (std::ranges::none_of(
            logs, [&](const auto& log) { return std::cmp_equal(log->identity.rank, rank); }))
      throw ConfigError(fmt::format("the job has no log of rank {}", rank));
  }
  for (const Finding& finding : verdict.findings) {
    const int rank = finding.rank.value_or(
        finding.sides.empty() || finding.sides.back().empty() ? -1 : finding.sides.back()[0]);
    if (rank >= 0 && finding.attempt == attempt && ranks.size() < kMaxCharted &&
        std::ranges::count(ranks, rank) == 0)
      ranks.push_back(rank);
  }
  return ranks.empty() ? std::vector{static_cast<int>(logs[0]->identity.rank)} : ranks;
}

/// Pairs of a rank and a node's name, which holds until the next pair. Null marks missing logs.
cli::Json nodes_of(const detail::Attempt& logs) {
  cli::Json nodes = cli::Json::array();
  std::uint32_t next = 0;
  for (const auto& log : logs) {
    const std::string name = log->identity.node_id.substr(0, 64);
    if (log->identity.rank != next) nodes.push_back({next, nullptr});
    if (nodes.empty() || nodes.back()[1] != name) nodes.push_back({log->identity.rank, name});
    next = log->identity.rank + 1;
  }
  nodes.push_back({next, nullptr});
  return nodes;
}

}  // namespace

cli::Json job_data(const cli::ReportArguments& arguments) {
  detail::JudgedJob job = cli::judge_job(arguments.folder, arguments.job);
  Verdict& verdict = job.verdict;
  std::ranges::stable_sort(verdict.findings, {}, severity_key);
  const Finding* worst = verdict.findings.empty() ? nullptr : verdict.findings.data();
  const auto attempt =
      static_cast<std::size_t>(worst != nullptr ? worst->attempt : verdict.attempts - 1);
  const detail::Attempt& logs = job.attempts[attempt];
  const detail::AttemptVerdict& judged = job.attempt_verdicts[attempt];
  const std::vector<int> charted =
      ranks_to_chart(arguments.ranks, verdict, static_cast<int>(attempt), logs);
  const cli::Json plan = cli::resume_plan(arguments.folder, job);
  const NextSteps next(arguments, verdict, worst, plan);

  cli::Json data = cli::as_json(verdict);
  data.update({{"kind", "job"},
               {"headline", next.headline},
               {"ruled_out", cli::what_is_ruled_out(verdict)},
               {"next", next.steps},
               {"attempt", attempt},
               {"charted", charted},
               {"nodes", nodes_of(logs)},
               {"resume_from", plan["resume_from"]},
               {"checkpoints", plan["checkpoints"]},
               {"runbooks", cli::Json::array()}});
  // Lists of ranks and paths may be as long as the job is large.
  for (cli::Json& finding : data["findings"]) {
    finding["sides"] = detail::describe(finding["sides"].get<detail::Partition>());
    data["runbooks"].push_back(finding["runbook"]);
  }
  for (cli::Json& gap : data["gaps"])
    gap["ranks"] =
        gap["ranks"].empty() ? "" : detail::describe(gap["ranks"].get<std::vector<int>>());
  for (const char* list : {"findings", "gaps", "checkpoints"}) shorten(data, list, 100);
  for (cli::Json& checkpoint : data["checkpoints"]) {
    shorten(checkpoint, "paths", 1);
    checkpoint.erase("overwritten");
    checkpoint.erase("accepted");
  }
  if (!data["resume_from"].is_null()) shorten(data["resume_from"], "paths", 1);
  for (const auto& log : logs) {
    if (worst != nullptr && worst->rank == static_cast<int>(log->identity.rank))
      data["gpu_model"] = log->identity.gpu_model;
  }
  data["series"] = judged.last_step < judged.first_step
                       ? cli::Json()
                       : series_of(logs, judged.first_step, judged.last_step, charted);
  return data;
}

}  // namespace sdcwatch::report
