// `sdcwatch diagnose`: judges a job, replays its likeliest captures, and names the faulty device
// and operation. The results are written into the evidence folder, where the judge finds them.

#include <sdcwatch/detail/clock.hpp>

#include "files.hpp"
#include "job/judging.hpp"
#include "results.hpp"
#include "runner.hpp"

namespace sdcwatch::cli {
namespace {

/// The job's captures that can be replayed. For each of the others, the reason goes to `obstacles`.
std::vector<CaptureInfo> captures_of(const DiagnoseArguments& arguments,
                                     const detail::JudgedJob& job, Runner& runner,
                                     std::vector<std::string>& obstacles) {
  const auto by_run_id = job.identities_by_run_id();
  std::vector<CaptureInfo> captures;
  const std::filesystem::path folder = capture_folder(arguments.folder);
  if (!exists(folder)) return captures;
  for (const std::filesystem::path& path : find_captures(folder)) {
    try {
      CaptureInfo capture = read_capture(path);
      if (capture.members.empty()) {
        obstacles.push_back(
            fmt::format("{} cannot be replayed: {}", capture.path, capture.missing));
      } else if (!by_run_id.contains(capture.members[0].who.run) || capture.failure_rate != 0) {
        continue;  // It is another job's, or the product of an earlier diagnosis.
      } else if (std::string lack = runner.lack_of_code(capture); !lack.empty()) {
        obstacles.push_back(std::move(lack));
      } else if (capture.needs_code && arguments.options.imports.empty() &&
                 !arguments.options.runs_source) {
        obstacles.push_back(capture.path +
                            " holds no op of torch's, and so needs --import or --run-source");
      } else {
        for (auto& member : capture.members) {
          if (by_run_id.contains(member.who.run)) member.who = *by_run_id.at(member.who.run);
        }
        captures.push_back(std::move(capture));
      }
    } catch (const std::runtime_error& error) {
      obstacles.emplace_back(error.what());
    }
  }
  return captures;
}

const Identity& suspect_in(const detail::JudgedJob& job, const std::string& run_id) {
  for (const auto& [id, who] : job.identities_by_run_id()) {
    if (fmt::format("{:016x}", id) == run_id) return *who;
  }
  throw ConfigError(fmt::format(
      "--suspect takes the run id in a log's name, but no log of the job has '{}'", run_id));
}

std::string describe_candidate(const Candidate& candidate) {
  const CaptureInfo& capture = *candidate.capture;
  std::vector<int> ranks;
  ranks.reserve(capture.members.size());
  for (const auto& member : capture.members) ranks.push_back(static_cast<int>(member.who.rank));
  const char* stage = !capture.has_other_stages || !capture.is_of_anomaly() ? ""
                      : capture.is_downstream()
                          ? ", a pipeline stage that received the NaN or spike"
                          : ", the pipeline stage that went wrong first";
  return fmt::format("{} {} of {}{}", capture.is_operation ? "an operation in step" : "step",
                     capture.step, detail::describe(ranks), stage);
}

/// Writes a diagnosis for the faulty device, or else for each device that was tested.
void write_as_evidence(const std::filesystem::path& folder, const CandidateOutcome& tested) {
  const Comparison& found = tested.outcome.comparison;
  const MemberTrace& member = tested.outcome.suspect.members[found.member];
  const CaptureInfo& capture = *tested.candidate.capture;
  const std::vector<Identity>& owners = tested.candidate.owners;
  for (std::size_t i = 0; i < owners.size(); ++i) {
    const bool is_hardware = found.verdict == ReplayVerdict::kHardware;
    if (is_hardware && i != found.member % owners.size()) continue;
    const bool had_symptom = capture.is_of_anomaly() && capture.members[i].who.run == owners[i].run;
    detail::write_diagnosis(folder / "diagnoses",
                            {.run = owners[i].run,
                             .step = capture.step,
                             .verdict = found.verdict,
                             .marks_onset = had_symptom,
                             .runs = found.runs,
                             .failures = found.failures,
                             .site = found.op ? member.ops[*found.op].site() : "the whole step",
                             .detail = found.detail,
                             .unix_ms = detail::unix_ms()});
  }
}

}  // namespace

int diagnose_command(const DiagnoseArguments& arguments) {
  const detail::JudgedJob job = judge_job(arguments.folder, arguments.job);

  Runner runner(arguments.options, arguments.folder);
  runner.report(fmt::format("the verdict on the logs of {} ranks is {}", job.verdict.ranks,
                            to_string(job.verdict.outcome())));
  std::vector<std::string> obstacles;
  const auto captures = captures_of(arguments, job, runner, obstacles);
  const CandidateRanker ranker(job.verdict, job.attempts);
  const std::vector<Candidate> candidates =
      arguments.suspect.empty() ? ranker.rank_all(captures)
                                : ranker.for_device(suspect_in(job, arguments.suspect), captures);
  if (candidates.empty()) {
    std::ranges::for_each(obstacles, say);
    if (!obstacles.empty()) throw EvidenceError("none of the captures can be replayed");
    throw EvidenceError(
        fmt::format("{} has no capture to replay; to have a running job make one, run: sdcwatch "
                    "control DIR --capture RANK",
                    arguments.folder));
  }

  std::size_t tried = 0;
  const auto all_tested = test_candidates(
      candidates, ranker.max_candidates(),
      [&](const Candidate& candidate) -> std::optional<ReplayOutcome> {
        ++tried;
        runner.report(describe_candidate(candidate));
        const auto is_reachable = [&](const std::string& node) { return runner.reaches(node); };
        try {
          auto references = runner.references_for(candidate.device_set());
          if (references.empty()) references = ranker.peers_of(candidate, is_reachable);
          ReplayOutcome outcome = replay_and_compare(candidate.device_set(), references,
                                                     arguments.options.references.size() == 1,
                                                     runner.replayer(*candidate.capture));
          runner.locate_sms(outcome, *candidate.capture, candidate.device_set());
          return outcome;
        } catch (const ReplayFailure& failure) {
          obstacles.push_back(fmt::format("{}: {}", candidate.capture->path, failure.what()));
          return std::nullopt;
        }
      },
      [&](const CandidateOutcome& tested) { write_as_evidence(arguments.folder, tested); });
  if (all_tested.empty()) throw Error(obstacles.back());

  auto verdict = ReplayVerdict::kNotReproduced;
  Json results = Json::array();
  std::string text;
  for (const CandidateOutcome& tested : all_tested) {
    const Comparison& found = tested.outcome.comparison;
    verdict = more_severe(verdict, found.verdict);
    const std::string kept = keep_operation(tested.outcome, capture_folder(arguments.folder));
    const std::string& path = tested.candidate.capture->path;
    Json& result = results.emplace_back(as_json(tested.outcome, path, kept));
    if (found.verdict == ReplayVerdict::kHardware)
      result["rank"] = tested.candidate.owners[found.member % tested.candidate.owners.size()].rank;
    text += as_text(tested.outcome, path, kept);
  }
  if (verdict != ReplayVerdict::kHardware && tried == ranker.max_candidates() &&
      candidates.size() > tried) {
    obstacles.push_back(
        fmt::format("{} less likely captures were not replayed", candidates.size() - tried));
  }
  for (const std::string& why : obstacles) text += fmt::format("gap: {}\n", for_terminal(why));
  if (verdict == ReplayVerdict::kHardware)
    text += fmt::format(
        "to resume: sdcwatch checkpoint {}\nrunbook: sdcwatch runbook silent-corruption\n",
        for_terminal(for_shell(arguments.folder)));
  const Json json = {{"format", 1},
                     {"verdict", name_of(verdict)},
                     {"replays", runner.replays()},
                     {"results", results},
                     {"gaps", obstacles}};
  print_answer(arguments.options.json, json, text);
  return verdict == ReplayVerdict::kNotReproduced && !obstacles.empty() ? kCannotJudge
                                                                        : status_of(verdict);
}

}  // namespace sdcwatch::cli
