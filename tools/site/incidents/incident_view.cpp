// Searches incidents, and gathers one incident's evidence and timeline.

#include "incident_view.hpp"

#include "common/text.hpp"

namespace sdcwatch::fleet {
namespace {

using cli::Json;
using cli::or_null;
using cli::text_of;

bool mentions(std::string_view text, std::string_view part) {
  return cli::lower_case(text).find(cli::lower_case(part)) != std::string::npos;
}

Json timeline_of(Database& ledger, const Incident& incident, const Json& evidence) {
  // The node returns to work shortly after the incident closes, and that belongs in the timeline.
  constexpr Time kAftermath = 60'000;
  std::multimap<std::string, Json> events;
  for (const Json& finding : evidence)
    events.emplace(finding["first_at"], Json{{"at", finding["first_at"]},
                                             {"kind", "finding"},
                                             {"text", describe_evidence(finding)}});
  for (const JournalEntry& entry :
       entries_during(ledger, incident, incident.end(now()) + kAftermath)) {
    Json event = as_json(entry);
    event["text"] = as_text(entry);
    events.emplace(date_of(entry.at), std::move(event));
  }
  Json timeline = Json::array();
  for (auto& [at, event] : events) timeline.push_back(std::move(event));
  return timeline;
}

}  // namespace

Json as_json(Database& ledger, const Inventory& inventory, const Incident& incident) {
  Asset asset = inventory.of(incident.node, incident.card);
  std::string model = model_of(ledger, incident.node, incident.card);
  if (model.empty()) model = asset["model"];
  const std::string generation = generation_of(model);
  return {{"id", incident.id},
          {"mode", incident.mode},
          {"state", incident.closed_at == 0 ? "open" : incident.outcome},
          {"node_id", or_null(incident.node)},
          {"gpu", incident.card.ends_with('/') ? Json() : or_null(incident.card)},
          {"model", or_null(model)},
          {"generation", or_null(generation.empty() ? asset["generation"] : generation)},
          {"software", or_null(incident.software)},
          {"job_id", or_null(job_of(ledger, incident))},
          {"began_at", date_of(incident.began_at)},
          {"opened_at", date_of(incident.opened_at)},
          {"removed_at", or_null(date_of(incident.removed_at))},
          {"closed_at", or_null(date_of(incident.closed_at))},
          {"gave_warning", incident.gave_warning},
          {"is_drill", incident.is_drill()},
          {"summary", incident.summary}};
}

Json search_incidents(Database& ledger, const Inventory& inventory, const IncidentSearch& search) {
  std::map<std::string, std::string> comments;
  for (const JournalEntry& entry : all_incident_entries(ledger))
    comments[entry.subject] += '\n' + entry.reason;
  const std::vector<Incident> incidents =
      search.only_open ? open_incidents(ledger) : load_incidents(ledger);
  Json found = Json::array();
  for (auto incident = incidents.rbegin(); incident != incidents.rend(); ++incident) {
    if (!mentions(incident->mode, search.mode) || !mentions(incident->software, search.software) ||
        (!search.node.empty() && incident->node != search.node && incident->card != search.node))
      continue;
    Json json = as_json(ledger, inventory, *incident);
    std::string text = comments[incident->subject()];
    for (const Json& value : json) text += '\n' + text_of(value);
    if (mentions(text_of(json["generation"]) + '\n' + text_of(json["model"]), search.generation) &&
        std::ranges::all_of(cli::split(search.words, " "),
                            [&](std::string_view word) { return mentions(text, word); }))
      found.push_back(std::move(json));
  }
  return found;
}

Json incident_details(Database& ledger, const Settings& settings, const Inventory& inventory,
                      const Incident& incident) {
  Json json = as_json(ledger, inventory, incident);
  const Json evidence = evidence_of(ledger, incident, now());
  json["runbook"] = incident.mode;
  json["drained_at"] = or_null(date_of(drained_at(ledger, incident)));
  json["shared_parts"] = settings.rules.parts.among(
      nodes_failing_alike(ledger, incident, hours(settings.rules.storm_hours)));
  json["evidence"] = evidence;
  json["timeline"] = timeline_of(ledger, incident, evidence);
  return json;
}

std::string headline_of(const Json& incident) {
  std::string text = text_of(incident["mode"]);
  if (!incident["node_id"].is_null()) text += " on " + text_of(incident["node_id"]);
  if (!incident["gpu"].is_null()) text += ", " + text_of(incident["gpu"]);
  return text + (incident["is_drill"] == true ? " (a drill)" : "");
}

}  // namespace sdcwatch::fleet
