// Writes a post-incident review in Markdown, as far as the evidence answers its questions.

#include "incident_view.hpp"
#include "job/judging.hpp"
#include "job/resume_plan.hpp"
#include "store/evidence.hpp"

namespace sdcwatch::fleet {
namespace {

using cli::Json;
using cli::text_of;

/// Puts a value in a code span, so that no renderer finds markup or a link in it.
std::string verbatim(const Json& value) {
  std::string text = cli::for_terminal(text_of(value));
  std::ranges::replace(text, '`', '\'');
  return '`' + text + '`';
}

/// The jobs that the incident touched, each with its verdict and checkpoints, or with why it is
/// unreadable.
Json jobs_in(Database& ledger, const Incident& incident) {
  Json list = Json::array();
  for (const auto& [job, folder] : jobs_touched_by(ledger, incident, now())) {
    Json& entry = list.emplace_back(Json{{"job_id", job}, {"folder", folder}});
    try {
      const cli::Evidence evidence(folder);
      evidence.sync(cli::Fetch::kLogs);
      entry.update(cli::resume_plan(evidence.path(), cli::judge_job(evidence.path(), job)));
    } catch (const EvidenceError& error) {
      entry["unreadable"] = error.what();
    }
  }
  return list;
}

/// A word for the JSON, and the sentence that explains it.
using Answer = std::pair<const char*, std::string>;

/// Answers whether the model's state was corrupted.
Answer corruption_in(const Json& evidence, const Json& jobs) {
  const auto has_proof = [&](std::initializer_list<const char*> checks) {
    return std::any_of(evidence.begin(), evidence.end(), [&](const Json& finding) {
      return finding["kind"] == "numeric" && finding["grade"] == "proof" &&
             finding["is_withdrawn"] == false && std::ranges::count(checks, finding["check"]) != 0;
    });
  };
  if (has_proof({"replica", "conservation"}))
    return {"yes", "Ranks held different values where they had to hold the same."};
  if (has_proof({"recompute", "checkpointing", "replay"}))
    return {"presumed",
            "The device computed wrongly while the job trained, and only a sample of its work was "
            "checked. Do not trust what the job made after its last clean step."};
  if (jobs.empty()) return {"unknown", "No watched job is known to have been on the node."};
  if (std::all_of(jobs.begin(), jobs.end(), [](const Json& job) {
        return job.value("has_numeric_findings", true) == false &&
               job["last_clean_step"].is_number();
      }))
    return {"no_sign", "The jobs' evidence shows no wrong number, up to their last clean steps."};
  return {"unknown", "The jobs' evidence does not clear them, or is gone."};
}

/// Answers whether a replay or a test has reproduced the fault.
Answer reproduction_in(const Json& details) {
  Answer answer{"not_tried", "No conclusive replay or test is on record."};
  for (const Json& event : details["timeline"]) {
    const std::string outcome = event.value("outcome", "");
    const bool is_test =
        event["kind"] == "test" || event["kind"] == "bootstrap" || event["kind"] == "diagnostics";
    if (outcome == "hardware" || (is_test && outcome == "failed"))
      return {"yes", verbatim(event["text"])};
    if (outcome == "not_reproduced" || outcome == "data_or_software" ||
        (is_test && outcome == "passed"))
      answer = {"no", verbatim(event["text"])};
  }
  for (const Json& finding : details["evidence"]) {
    if (finding["check"] == "replay" && finding["grade"] == "proof")
      return {"yes", verbatim(describe_evidence(finding))};
  }
  return answer;
}

std::string checkpoints_of(const Json& job) {
  std::string text = fmt::format("- Job {}: ", verbatim(job["job_id"]));
  if (job.contains("unreadable"))
    return text + "unknown, since " + verbatim(job["unreadable"]) + ".\n";
  text += fmt::format("the verdict is {}, and the last clean step is {}. ", text_of(job["verdict"]),
                      job["last_clean_step"].is_null() ? "none" : text_of(job["last_clean_step"]));
  text += job["checkpoints"].empty() ? "It saved no checkpoint while watched.\n"
          : job["resume_from"].is_null()
              ? "No checkpoint is cleared.\n"
              : fmt::format("Resume from {}.\n", verbatim(job["resume_from"]["paths"][0]));
  for (const Json& checkpoint : job["checkpoints"]) {
    if (checkpoint["state"] == "may_be_tainted")
      text += fmt::format("  - {} may be tainted.\n", verbatim(checkpoint["paths"][0]));
  }
  return text;
}

std::string span_of(Time from, Time to) {
  const double minutes = static_cast<double>(to - from) / 60'000;
  return minutes < 120 ? fmt::format("{:.1f} minutes", minutes)
                       : fmt::format("{:.1f} hours", minutes / 60);
}

}  // namespace

View review_of(Database& ledger, const Incident& incident, const Json& details) {
  View view;
  const Json jobs = incident.card.empty() ? Json::array() : jobs_in(ledger, incident);
  view.json.update(details);
  view.json["jobs"] = jobs;
  std::string& text = view.text;
  text =
      fmt::format("# Review of incident {}: {}\n\n", incident.id, verbatim(headline_of(details)));
  text += fmt::format("- State: {}\n- First seen: {}\n- Time to detect: {}\n- Gave warning: {}\n",
                      text_of(details["state"]), date_of(incident.began_at),
                      span_of(incident.began_at, incident.opened_at),
                      incident.gave_warning ? "yes" : "no");
  if (incident.removed_at != 0 && incident.closed_at != 0)
    text += fmt::format("- Time to repair: {}\n", span_of(incident.removed_at, incident.closed_at));
  for (const auto& [key, label] : {std::pair("model", "GPU"), {"software", "Software"}}) {
    if (!details[key].is_null()) text += fmt::format("- {}: {}\n", label, verbatim(details[key]));
  }
  text += fmt::format("- Runbook: `sdcwatch runbook {}`\n\n## Cause\n\n{}\n", incident.mode,
                      verbatim(incident.summary));
  for (const Json& part : details["shared_parts"])
    text += fmt::format("\nOther nodes failed with it: {}\n", verbatim(part));
  for (const auto& [key, question, answer] :
       {std::tuple("state_corrupted", "Was the model's state corrupted?",
                   corruption_in(details["evidence"], jobs)),
        std::tuple("reproduces", "Does it reproduce?", reproduction_in(details))}) {
    std::string word = view.json[key] = answer.first;
    std::ranges::replace(word, '_', ' ');
    word[0] = static_cast<char>(std::toupper(word[0]));
    text += fmt::format("\n## {}\n\n**{}.** {}\n", question, word, answer.second);
  }
  text += "\n## Checkpoints\n\n";
  text += jobs.empty() ? "No watched job is known to have been touched.\n"
                       : "These jobs were on the node at about that time.\n\n";
  for (const Json& job : jobs) text += checkpoints_of(job);
  text += "\n## Timeline\n\n";
  for (const Json& event : details["timeline"])
    text += fmt::format("- {} {}\n", text_of(event["at"]), verbatim(event["text"]));
  return view;
}

}  // namespace sdcwatch::fleet
