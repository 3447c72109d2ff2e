// Any job can write a status, so each field is read by `at`, which throws if it is not there.

#include "views.hpp"

#include "common/metrics_page.hpp"
#include "job/render.hpp"

namespace sdcwatch::cli {

std::string describe(const std::set<BadDevice>& devices) {
  std::string text;
  for (const BadDevice& device : devices) {
    text += text.empty() ? "" : ", ";
    text += (device.gpu_uuid.empty() ? "" : device.gpu_uuid + " of ") + "node " + device.node_id;
  }
  return text;
}

std::string as_text(const JobStatus& status) {
  constexpr const char* kStates[] = {"running", "ended", "restarting", "given up"};
  const Json& fields = status.verdict;
  std::string text;
  const auto add = [&](const std::string& line) { text += for_terminal(line) + '\n'; };
  const auto count = [&](const char* key, const char* noun) {
    return count_of(fields.at(key), noun);
  };
  add(fmt::format("verdict: {}{}", text_of(fields.at("verdict")),
                  status.state == JobState::kRunning ? " so far" : ""));
  add(fmt::format(
      "job {}: {}, {}, {}{}{}", text_of(fields.at("job_id")),
      kStates[static_cast<int>(status.state)], count("ranks", "rank"), count("step", "step"),
      status.restarts != 0 ? ", " + count_of(static_cast<std::uint64_t>(status.restarts), "restart")
                           : "",
      status.reason.empty() ? "" : ": " + status.reason));
  for (const Json& finding : fields.at("findings")) {
    const Json& rank = finding.at("rank");
    add(fmt::format("{} at step {}: {}, in {}",
                    text_of(finding.at(finding.at("kind") == "numeric" ? "grade" : "kind")),
                    text_of(finding.at("first_step")),
                    rank.is_null()
                        ? "no single rank"
                        : fmt::format("rank {} on {}", text_of(rank),
                                      describe_device(text_of(finding.at("node_id")),
                                                      text_of(finding.at("gpu_uuid")), "")),
                    text_of(finding.at("site"))));
  }
  for (const Json& gap : fields.at("gaps")) add("gap: " + text_of(gap.at("detail")));
  if (fields.at("earlier_findings") != 0)
    add(count("earlier_findings", "finding") +
        " of earlier attempts, not inherited by these weights");
  if (!status.bad_devices.empty()) add("proven faulty: " + describe(status.bad_devices));
  std::map<std::string, double> checked;
  for (const auto& [check, shares] : fields.at("coverage").items())
    checked[check] = shares.at("checked");
  text += coverage_line(checked);
  if (const Json& share = fields.at("overhead"); !share.is_null())
    add(fmt::format("overhead: {:.2f}% of the step time", 100 * share.get<double>()));
  const Json& clean = fields.at("last_clean_step");
  add("last clean step: " + (clean.is_null() ? "none" : text_of(clean)));
  const Json& checkpoint = fields.at("checkpoint");
  add("last cleared checkpoint: " +
      (checkpoint.is_null()
           ? "none"
           : fmt::format("{}, saved before step {}", text_of(checkpoint.at("path")),
                         text_of(checkpoint.at("step")))));
  return text;
}

std::string metrics_of(const std::vector<JobStatus>& jobs) {
  // Each launch without `--restarts` has a status of its own, and only the newest has a say.
  std::map<std::string, const JobStatus*> by_id;
  for (const JobStatus& job : jobs) {
    const JobStatus*& kept = by_id[job.job_key];
    if (kept == nullptr || kept->updated_ms < job.updated_ms) kept = &job;
  }
  if (by_id.empty()) return "";
  MetricsPage page("sdcwatch_job_");
  const auto gauge = [&](const char* name, const char* help, const auto& read) {
    page.gauge(name, help);
    for (const auto& [id, job] : by_id) {
      if (const Json value = read(*job); !value.is_null())
        page.sample({{"job_id", id}}, value.get<double>());
    }
  };
  const auto field = [](const char* key) {
    return [key](const JobStatus& job) { return job.verdict.at(key); };
  };
  gauge("running", "1 while the job is being judged.",
        [](const JobStatus& job) { return job.is_live() ? 1 : 0; });
  gauge("sound", "1 if its weights have no finding and no gap.",
        [](const JobStatus& job) { return job.verdict.at("verdict") == "clean" ? 1 : 0; });
  gauge("given_up", "1 if it could not be restarted.",
        [](const JobStatus& job) { return job.state == JobState::kGivenUp ? 1 : 0; });
  gauge("ranks", "Its ranks.", field("ranks"));
  gauge("step", "The steps that it has trained.", field("step"));
  gauge("last_clean_step", "The last step that the evidence clears.", field("last_clean_step"));
  gauge("cleared_checkpoint_step", "The step of its last cleared checkpoint.",
        [](const JobStatus& job) {
          const Json& checkpoint = job.verdict.at("checkpoint");
          return checkpoint.is_null() ? checkpoint : checkpoint.at("step");
        });
  gauge("proofs", "Proofs of corruption that bear on its weights.", field("proofs"));
  gauge("suspicions", "Its other findings.", field("suspicions"));
  gauge("restarts", "How often sdcwatch has restarted it.",
        [](const JobStatus& job) { return job.restarts; });
  gauge("bad_devices", "The cards and nodes that it must leave out.",
        [](const JobStatus& job) { return job.bad_devices.size(); });
  gauge("overhead_ratio", "The share of its step time that sdcwatch takes.", field("overhead"));
  gauge("updated_timestamp_seconds", "When it was last judged.",
        [](const JobStatus& job) { return job.updated_ms / 1000; });
  page.gauge("checked_ratio", "The share of each check's work that was checked.");
  for (const auto& [id, job] : by_id) {
    for (const auto& [check, shares] : job->verdict.at("coverage").items())
      page.sample({{"job_id", id}, {"check", check}}, shares.at("checked").get<double>());
  }
  return page.page();
}

}  // namespace sdcwatch::cli
