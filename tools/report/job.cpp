#include "job/judging.hpp"
#include "job/render.hpp"
#include "job/resume_plan.hpp"
#include "next_steps.hpp"
#include "series.hpp"

namespace sdcwatch::report {
namespace {

constexpr std::size_t kMostCharted = 8;

/// The gravest comes first.
auto gravity_of(const Finding& finding) {
  return std::tuple(finding.kind != FindingKind::kNumeric || finding.grade != Grade::kProof,
                    finding.component == Component::kSoftware, finding.kind == FindingKind::kSlow,
                    finding.component != Component::kGpu, !finding.rank);
}

std::vector<int> ranks_to_chart(std::vector<int> ranks, const Verdict& verdict, int attempt,
                                const detail::Attempt& runs) {
  if (ranks.size() > kMostCharted)
    throw ConfigError(fmt::format("--rank may be given {} times", kMostCharted));
  for (const int rank : ranks) {
    if (std::ranges::none_of(
            runs, [&](const auto& run) { return std::cmp_equal(run->identity.rank, rank); }))
      throw ConfigError(fmt::format("the job has no log of rank {}", rank));
  }
  for (const Finding& finding : verdict.findings) {
    const int rank = finding.rank.value_or(
        finding.sides.empty() || finding.sides.back().empty() ? -1 : finding.sides.back()[0]);
    if (rank >= 0 && finding.attempt == attempt && ranks.size() < kMostCharted &&
        std::ranges::count(ranks, rank) == 0)
      ranks.push_back(rank);
  }
  return ranks.empty() ? std::vector{static_cast<int>(runs[0]->identity.rank)} : ranks;
}

/// Each node's name, with the rank from which on it holds.
cli::Json nodes_of(const detail::Attempt& runs) {
  cli::Json nodes = cli::Json::array();
  std::uint32_t next = 0;
  for (const auto& run : runs) {
    const std::string name = run->identity.node_id.substr(0, 64);
    if (run->identity.rank != next) nodes.push_back({next, nullptr});
    if (nodes.empty() || nodes.back()[1] != name) nodes.push_back({run->identity.rank, name});
    next = run->identity.rank + 1;
  }
  nodes.push_back({next, nullptr});
  return nodes;
}

}  // namespace

cli::Json job_data(const Subject& subject) {
  detail::Analysis analysis(subject.folder, subject.job, 0);
  analysis.refresh();
  Verdict verdict = cli::finish_showing_progress(analysis);
  std::ranges::stable_sort(verdict.findings, {}, gravity_of);
  const Finding* lead = verdict.findings.empty() ? nullptr : verdict.findings.data();
  const auto attempt =
      static_cast<std::size_t>(lead != nullptr ? lead->attempt : analysis.last_attempt());
  const detail::Attempt& runs = analysis.attempts()[attempt];
  const detail::AttemptVerdict& judged = analysis.verdicts()[attempt];
  const std::vector<int> charted =
      ranks_to_chart(subject.ranks, verdict, static_cast<int>(attempt), runs);
  const cli::Json advice = cli::advice_from(subject.folder, analysis, verdict);
  const NextSteps counsel(subject, verdict, lead, advice);

  cli::Json data = cli::as_json(verdict);
  data.update({{"kind", "job"},
               {"headline", counsel.headline},
               {"next", counsel.steps},
               {"attempt", attempt},
               {"charted", charted},
               {"nodes", nodes_of(runs)},
               {"resume_from", advice["resume_from"]},
               {"checkpoints", advice["checkpoints"]},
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
  }
  if (!data["resume_from"].is_null()) shorten(data["resume_from"], "paths", 1);
  for (const auto& run : runs) {
    if (lead != nullptr && lead->rank == static_cast<int>(run->identity.rank))
      data["gpu_model"] = run->identity.gpu_model;
  }
  data["series"] = judged.last_step < judged.first_step
                       ? cli::Json()
                       : series_of(runs, judged.first_step, judged.last_step, charted);
  return data;
}

}  // namespace sdcwatch::report
