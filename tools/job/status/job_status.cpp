// Makes a status of a judged job, and stores it as JSON.

#include "job_status.hpp"

#include <sdcwatch/detail/clock.hpp>
#include <sdcwatch/evidence/stamp.hpp>

#include "job/judging.hpp"
#include "job/render.hpp"
#include "job/resume_plan.hpp"
#include "views.hpp"

namespace sdcwatch::cli {
namespace {

constexpr std::string_view kStateNames[] = {"running", "ended", "restarting", "given_up"};
constexpr std::size_t kMostListed = 16;
constexpr std::size_t kMostStatusBytes = 1 << 20;

/// Whether little is lost if the job begins again: it is young, and no save of its was ever clean.
bool may_start_over(const detail::JudgedJob& job) {
  constexpr double kYoungSeconds = 3600;
  double seconds = 0;
  for (const detail::AttemptVerdict& attempt : job.attempt_verdicts) {
    seconds += attempt.seconds;
    for (const detail::SavedPart& part : attempt.history.parts()) {
      if (job.last_clean_step && part.last.step <= *job.last_clean_step + 1) return false;
    }
  }
  return seconds < kYoungSeconds;
}

/// Without a proof, a suspicion or a gap of long ago must not cost all the training since.
ResumePoint resume_point(const detail::JudgedJob& job, const Json& plan, bool needs_cleared) {
  bool has_intact = false;
  for (std::size_t i = 0; i < job.checkpoints.size(); ++i) {
    const Json& each = plan["checkpoints"][i];
    const bool is_cleared = each["state"] == "cleared";
    if (!is_cleared && each["state"] != "may_be_tainted") continue;
    has_intact = true;
    if (!is_cleared && (needs_cleared || job.checkpoints[i].is_tainted)) continue;
    const std::string path = each["paths"][0];
    if (as_utf8(path) != path) return {.refusal = "the checkpoint's path is not UTF-8"};
    return {path, each["step"], is_cleared ? "" : each["why"]};
  }
  if ((!needs_cleared && !has_intact) || may_start_over(job)) return {};
  return {.refusal = "no checkpoint on disk is cleared"};
}

/// The first few, without their lists of ranks.
Json shortened(const Json& list) {
  Json few = Json::array();
  for (std::size_t i = 0; i < std::min(list.size(), kMostListed); ++i) {
    few.push_back(list[i]);
    few.back().erase("sides");
    few.back().erase("ranks");
  }
  return few;
}

Json verdict_fields(const detail::JudgedJob& job, const Json& plan) {
  const Verdict verdict = verdict_since(job, job.attempts.size() - 1);
  const Json whole = cli::as_json(verdict);
  const detail::AttemptVerdict& latest = job.attempt_verdicts.back();
  const std::uint64_t first = job.attempts.back()[0]->identity.first_step;
  const auto steps = static_cast<std::uint64_t>(std::max<detail::Step>(0, latest.last_step + 1));
  const auto proofs = std::ranges::count_if(verdict.findings, detail::proves_corruption);
  const Json& cleared = plan["resume_from"];
  return {{"job_id", verdict.job_id},
          {"ranks", verdict.ranks},
          {"step", job.starts.back().step + steps - std::min(steps, first)},
          {"attempts", verdict.attempts},
          {"verdict", whole["verdict"]},
          {"proofs", proofs},
          {"suspicions", std::ssize(verdict.findings) - proofs},
          {"earlier_findings", job.verdict.findings.size() - verdict.findings.size()},
          {"findings", shortened(whole["findings"])},
          {"gaps", shortened(whole["gaps"])},
          {"coverage", whole["coverage"]},
          {"overhead", verdict.overhead ? Json(verdict.overhead->share()) : Json()},
          {"last_clean_step", or_null(job.last_clean_step)},
          {"checkpoint", cleared.is_null()
                             ? Json()
                             : Json{{"path", cleared["paths"][0]}, {"step", cleared["step"]}}}};
}

}  // namespace

Verdict verdict_since(const detail::JudgedJob& job, std::size_t first) {
  if (first == 0 || job.starts[first].inherits_doubts) return job.verdict;
  std::vector<const detail::AttemptVerdict*> counted(job.attempts.size());
  for (std::size_t i = first; i < counted.size(); ++i) counted[i] = &job.attempt_verdicts[i];
  Verdict verdict = detail::combine(counted, job.attempts.back()[0]->identity);
  verdict.last_clean_step = job.verdict.last_clean_step;
  for (const Gap& gap : job.verdict.gaps) {
    if (gap.kind == "unreadable_file") verdict.gaps.push_back(gap);
  }
  return verdict;
}

std::string notes_on_attempts(const detail::JudgedJob& job, const Verdict& shown) {
  if (job.attempts.size() < 2) return "";
  std::string text;
  if (job.last_clean_step && job.last_clean_step != shown.last_clean_step) {
    text += fmt::format("the last clean step is {} if counted from the job's first attempt\n",
                        *job.last_clean_step);
  }
  const std::size_t of_latest = verdict_since(job, job.attempts.size() - 1).findings.size();
  const std::size_t all = job.verdict.findings.size();
  if (of_latest < all) {
    text += fmt::format("{} of earlier attempts, not inherited by the latest weights\n",
                        count_of(all - of_latest, "finding"));
  }
  return text;
}

JobStatus JobStatus::of(const std::string& folder, const detail::JudgedJob& job,
                        std::vector<Finding> earlier, bool needs_cleared) {
  const Json plan = resume_plan(folder, job);
  JobStatus status;
  status.verdict = verdict_fields(job, plan);
  status.updated_ms = detail::unix_ms();
  status.job_key = job.attempts.back()[0]->identity.job_key();
  status.rulings = rulings_in(folder);
  status.resume = resume_point(
      job, plan,
      needs_cleared || !job.starts.back().taint.empty() ||
          std::ranges::any_of(job.attempt_verdicts.back().findings, detail::proves_corruption));
  for (const detail::AttemptVerdict& attempt : job.attempt_verdicts)
    earlier.insert(earlier.end(), attempt.findings.begin(), attempt.findings.end());
  status.bad_devices = bad_devices_in(earlier);
  std::map<std::string, std::set<std::string>> devices;  // By node.
  for (const auto& log : job.attempts.back()) {
    std::set<std::string>& of_node = devices[log->identity.node_id];
    of_node.insert(log->identity.gpu_uuid);
    status.gpus_per_node = std::max(status.gpus_per_node, of_node.size());
  }
  status.nodes = devices.size();
  return status;
}

Json JobStatus::as_json(bool is_whole) const {
  Json json = {{"format", 1}, {"state", kStateNames[static_cast<int>(state)]}};
  json.update(verdict);
  json.update({{"restarts", restarts},
               {"reason", or_null(reason)},
               {"bad_devices", Json::array()},
               {"unix_ms", updated_ms}});
  for (const BadDevice& device : bad_devices) {
    json["bad_devices"].push_back({{"node_id", device.node_id},
                                   {"gpu_uuid", or_null(device.gpu_uuid)},
                                   {"pci_address", or_null(device.pci_address)}});
  }
  if (!is_whole) return json;
  json["run"] = {{"name", name},
                 {"job_key", job_key},
                 {"given_id", given_id},
                 {"program", program},
                 {"resume", {resume.path, resume.step, resume.caveat, resume.refusal}},
                 {"nodes", nodes},
                 {"gpus_per_node", gpus_per_node},
                 {"rulings", rulings},
                 {"has_succeeded", has_succeeded}};
  return json;
}

std::optional<JobStatus> JobStatus::from(const Json& json) {
  try {
    const auto* state = std::ranges::find(kStateNames, json.at("state").get<std::string>());
    if (json.at("format") != 1 || state == std::end(kStateNames)) return std::nullopt;
    const Json& run = json.at("run");
    const Json& resume = run.at("resume");
    JobStatus status{.verdict = json,
                     .state = static_cast<JobState>(state - kStateNames),
                     .reason = text_of(json.at("reason")),
                     .restarts = json.at("restarts"),
                     .updated_ms = json.at("unix_ms"),
                     .name = run.at("name"),
                     .job_key = run.at("job_key"),
                     .given_id = run.at("given_id"),
                     .program = run.at("program"),
                     .resume = {resume.at(0), resume.at(1), resume.at(2), resume.at(3)},
                     .nodes = run.at("nodes"),
                     .gpus_per_node = run.at("gpus_per_node"),
                     .rulings = run.at("rulings"),
                     .has_succeeded = run.at("has_succeeded")};
    for (const Json& each : json.at("bad_devices")) {
      status.bad_devices.insert(
          {each.at("node_id"), text_of(each.at("gpu_uuid")), text_of(each.at("pci_address"))});
    }
    for (const char* key : {"state", "restarts", "reason", "bad_devices", "unix_ms", "run"})
      status.verdict.erase(key);
    // The views read all the other fields, and throw for one that is missing or of another type.
    static_cast<void>(as_text(status) + metrics_of({status}));
    return status;
  } catch (const Json::exception&) {
    return std::nullopt;
  }
}

std::optional<JobStatus> JobStatus::read(const std::filesystem::path& file) {
  std::string text;
  try {
    text.resize(std::min<std::uintmax_t>(file_size(file), kMostStatusBytes));
    text.resize(detail::File::open(file).read_at(0, text.data(), text.size()));
  } catch (const std::system_error&) {
    return std::nullopt;
  }
  const auto is_shallow = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    return depth < 8;
  };
  std::optional<JobStatus> status = from(Json::parse(text, is_shallow, false));
  if (status) status->name = file.stem();
  return status;
}

std::vector<JobStatus> JobStatus::all_in(const std::filesystem::path& folder) {
  std::vector<JobStatus> all;
  std::error_code error;
  for (std::filesystem::directory_iterator at(folder / "status", error), end; !error && at != end;
       at.increment(error)) {
    if (at->path().extension() != detail::kStatusExtension) continue;
    if (std::optional<JobStatus> status = read(at->path())) all.push_back(std::move(*status));
  }
  std::ranges::sort(all, std::greater{}, &JobStatus::updated_ms);
  return all;
}

std::filesystem::path JobStatus::file_of(const std::filesystem::path& folder,
                                         const std::string& name) {
  return folder / "status" / (name + std::string(detail::kStatusExtension));
}

std::size_t JobStatus::rulings_in(const std::filesystem::path& folder) {
  std::size_t count = 0;
  for (const char* name : {"decisions", "diagnoses"}) {
    std::error_code error;
    for (std::filesystem::directory_iterator at(folder / name, error), end; !error && at != end;
         at.increment(error))
      ++count;
  }
  return count;
}

void JobStatus::publish(const std::filesystem::path& folder) {
  updated_ms = detail::unix_ms();
  detail::write_whole(file_of(folder, name), serialise(as_json(true)) + '\n', 0666);
}

std::chrono::milliseconds JobStatus::age() const {
  const std::uint64_t now = detail::unix_ms();
  return std::chrono::milliseconds(std::max(now, updated_ms) - std::min(now, updated_ms));
}

}  // namespace sdcwatch::cli
