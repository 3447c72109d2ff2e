#include "incident_view.hpp"

#include "common/text_file.hpp"

namespace sdcwatch::fleet {
namespace {

using cli::Json;
using cli::or_null;
using cli::text_of;

bool mentions(std::string_view text, std::string_view part) {
  return cli::lower_case(text).find(cli::lower_case(part)) != std::string::npos;
}

Time end_of(const Incident& incident) {
  return incident.closed_at != 0 ? incident.closed_at : now();
}

Time drained_at(Database& ledger, const Incident& incident) {
  if (incident.closed_at == 0)
    return ledger.number("SELECT removed_at FROM nodes WHERE id = ?", {incident.node});
  if (incident.removed_at == 0) return 0;
  return ledger.number(
      "SELECT MIN(at) FROM journal WHERE subject = ? AND kind = 'action' AND outcome <> 'begun' "
      "AND at >= ? AND at < ?",
      {incident.node, incident.removed_at, incident.closed_at});
}

/// The node's findings while it lasted, and the card's own from the month before.
Json evidence_of(Database& ledger, const Incident& incident) {
  return list_evidence(
      ledger,
      "card IN (SELECT id FROM cards WHERE node = ? OR id = ?) AND first_at <= ? AND "
      "(last_at >= ? OR (card = ? AND mode = ? AND last_at >= ?))",
      {incident.node, incident.card, end_of(incident), incident.began_at - kHour, incident.card,
       incident.mode, incident.began_at - 30 * kDay});
}

Json timeline_of(Database& ledger, const Incident& incident, const Json& evidence) {
  constexpr Time kAftermath = 60'000;  // In which the node is given back.
  std::multimap<std::string, Json> events;
  for (const Json& finding : evidence)
    events.emplace(finding["first_at"], Json{{"at", finding["first_at"]},
                                             {"kind", "finding"},
                                             {"text", describe_evidence(finding)}});
  for (const JournalEntry& entry :
       load_entries(ledger,
                    "(kind = 'incident' AND subject = ?) OR (kind <> 'incident' "
                    "AND subject IN (?, ?) AND at BETWEEN ? AND ?) ORDER BY id",
                    {incident.subject(), incident.card, incident.node, incident.opened_at,
                     end_of(incident) + kAftermath})) {
    Json event = as_json(entry);
    event["text"] = as_text(entry);
    events.emplace(date_of(entry.at), std::move(event));
  }
  Json timeline = Json::array();
  for (auto& [at, event] : events) timeline.push_back(std::move(event));
  return timeline;
}

/// Among the nodes that failed in the same way at about the same time.
std::vector<std::string> parts_shared_in(Database& ledger, const Rules& rules,
                                         const Incident& incident) {
  const Time window = hours(rules.storm_hours);
  std::set<std::string> nodes;
  ledger.run(
      "SELECT node FROM flags WHERE is_withdrawn = 0 AND strength > 0 AND last_at >= ? AND "
      "first_at <= ? AND "
      "(mode = ? OR (? = '' AND excused_events > 0))",
      {incident.began_at - window, incident.began_at + window, incident.mode, incident.card},
      [&](Row& row) { nodes.insert(row.text()); });
  for (const Incident& other :
       load_incidents(ledger, "mode = ? AND card <> '' AND began_at BETWEEN ? AND ?",
                      {incident.mode, incident.began_at - window, incident.began_at + window}))
    nodes.insert(other.node);
  return rules.parts.among(nodes);
}

}  // namespace

Json as_json(Database& ledger, const Inventory& inventory, const Incident& incident) {
  Asset asset = inventory.of(incident.node, incident.card);
  std::string model;
  std::string job;
  ledger.run(
      "SELECT model FROM cards WHERE (id = ? OR (node = ? AND ? = node || '/')) AND model <> '' "
      "LIMIT 1",
      {incident.card, incident.node, incident.card}, [&](Row& row) { model = row.text(); });
  ledger.run("SELECT job FROM attempts WHERE id = ? AND id NOT LIKE 'health %'", {incident.attempt},
             [&](Row& row) { job = row.text(); });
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
          {"job_id", or_null(job)},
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
  for (const JournalEntry& entry :
       load_entries(ledger, "subject IN (SELECT '#' || id FROM incidents) AND kind = 'incident'"))
    comments[entry.subject] += '\n' + entry.reason;
  const std::vector<Incident> incidents =
      load_incidents(ledger, search.only_open ? "closed_at = 0" : "1 = 1");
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
  const Json evidence = evidence_of(ledger, incident);
  json["runbook"] = incident.mode;
  json["drained_at"] = or_null(date_of(drained_at(ledger, incident)));
  json["shared_parts"] = parts_shared_in(ledger, settings.rules, incident);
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
