// Adds plans, actions and evidence to a `View`.

#include "views.hpp"

namespace sdcwatch::fleet {

void View::add(const char* key, const std::vector<JournalEntry>& entries) {
  cli::Json& list = json[key] = cli::Json::array();
  for (const JournalEntry& entry : entries) {
    list.push_back(as_json(entry));
    text += as_text(entry) + '\n';
  }
}

void View::add(const std::vector<Action>& actions) {
  cli::Json& list = json["actions"] = cli::Json::array();
  for (const Action& action : actions) {
    list.push_back(as_json(action));
    text += as_text(action) + '\n';
  }
  if (std::ranges::count(actions, "planned", &Action::outcome) != 0)
    text += "to do that: sdcwatch fleet apply --act\n";
}

void View::add_notices(const Plan& plan) {
  for (const auto& [kind, notices] :
       {std::pair("refusal", &plan.refusals), std::pair("warning", &plan.warnings)}) {
    cli::Json& list = json[kind + std::string("s")] = cli::Json::array();
    for (const Notice& notice : *notices) {
      list.push_back({{"guard", notice.guard},
                      {"subject", cli::or_null(notice.subject)},
                      {"node_id", cli::or_null(notice.node)},
                      {"reason", notice.reason},
                      {"since", date_of(notice.since)},
                      {"is_urgent", notice.is_urgent},
                      {"runbook", "storm-guard"}});
      text +=
          as_text(JournalEntry{kind, notice.subject, notice.node, notice.guard, notice.reason}) +
          '\n';
    }
  }
  if (!plan.refusals.empty() || !plan.warnings.empty())
    text += "runbook: sdcwatch runbook storm-guard\n";
}

void View::add(const Plan& plan) {
  cli::Json decisions = cli::Json::array();
  for (const Decision& decision : plan.decisions) {
    const JournalEntry entry = entry_of(decision, "policy");
    decisions.push_back(as_json(entry));
    for (const char* key : {"id", "at", "actor"}) decisions.back().erase(key);
    text += as_text(entry) + '\n';
  }
  json["decisions"] = std::move(decisions);
  add_notices(plan);
  json["trip"] = cli::or_null(plan.trip);
  if (!plan.trip.empty())
    text += fmt::format("the breaker trips: {}\n", cli::for_terminal(plan.trip));
}

std::string describe_evidence(const cli::Json& finding) {
  const auto text = [&](const char* key) { return cli::text_of(finding[key]); };
  std::string line =
      finding["kind"] == "numeric"
          ? fmt::format("{}{} by {} on {}, as rank {} of job {}, from step {} at {} ({}, id {})",
                        finding["component"] == "gpu" ? "" : text("component") + ' ', text("grade"),
                        text("check"), text("gpu"), text("rank"), text("job_id"),
                        text("first_step"), text("site"), count_of(finding["events"], "event"),
                        text("id"))
          : fmt::format("{} finding by {} on {}, in {}: {} (id {})", text("kind"), text("check"),
                        text("gpu"), text("job_id"), text("detail"), text("id"));
  if (finding["is_withdrawn"] == true) line += "; withdrawn";
  if (finding["events_set_aside"] != 0)
    line += fmt::format("; {} set aside by {}", text("events_set_aside"), text("set_aside_by"));
  return line;
}

}  // namespace sdcwatch::fleet
