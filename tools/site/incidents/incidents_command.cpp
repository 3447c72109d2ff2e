// `sdcwatch incidents`, and `sdcwatch fleet inventory`.

#include <fmt/ranges.h>

#include "common/terminal.hpp"
#include "incident_view.hpp"
#include "site/fleet/site.hpp"

namespace sdcwatch::cli {
namespace {

/// Writes JSON objects as CSV. The columns are the fields of `model` that hold a single value.
std::string as_csv(const Json& rows, const Json& model) {
  std::vector<std::string> columns;
  for (const auto& [key, value] : model.items()) {
    if (!value.is_structured() && key != "format") columns.push_back(key);
  }
  std::string text = fmt::format("{}\n", fmt::join(columns, ","));
  for (const Json& row : rows) {
    for (const std::string& column : columns) text += for_csv(text_of(row[column])) + ',';
    text.back() = '\n';
  }
  return text;
}

std::string line_of(const Json& incident) {
  return for_terminal(fmt::format("{:10} {:>4}  {}  {}", text_of(incident["state"]),
                                  text_of(incident["id"]), text_of(incident["began_at"]),
                                  fleet::headline_of(incident))) +
         '\n';
}

fleet::View list_view(const Json& incidents) {
  fleet::View view;
  view.json["incidents"] = incidents;
  for (const Json& incident : incidents) view.text += line_of(incident);
  if (incidents.empty()) view.text = "no incident matches\n";
  return view;
}

fleet::View timeline_view(const Json& details) {
  fleet::View view;
  view.json.update(details);
  view.text = line_of(details);
  const auto add = [&](std::string_view label, const Json& value) {
    if (!value.is_null())
      view.text += fmt::format("  {:10}{}\n", label, for_terminal(text_of(value)));
  };
  add("seen:", details["summary"]);
  add("model:", details["model"]);
  add("software:", details["software"]);
  add("job:", details["job_id"]);
  for (const Json& part : details["shared_parts"]) add("together:", part);
  add("runbook:", "sdcwatch runbook " + text_of(details["runbook"]));
  view.text += "timeline:\n";
  for (const Json& event : details["timeline"])
    view.text +=
        fmt::format("  {} {}\n", text_of(event["at"]), for_terminal(text_of(event["text"])));
  return view;
}

}  // namespace

int incidents_command(const IncidentArguments& arguments) {
  const std::string& command = arguments.command;
  fleet::Settings settings = settings_of(arguments.site);
  const fleet::Inventory inventory = load_inventory(settings, command == "ticket");
  const std::unique_ptr<fleet::Database> ledger = fleet::open_ledger(settings.ledger, false);
  const fleet::Request request{{}, as_utf8(arguments.text), actor(), fleet::now()};
  if (command == "note") comment_on_incident(*ledger, arguments.id, request);
  if (command == "close") close_incident(*ledger, arguments.id, request);

  Json found;
  fleet::Incident incident;
  ledger->transact(fleet::Database::Access::kRead, [&] {
    if (command != "list") incident = find_incident(*ledger, arguments.id);
    found = command != "list"
                ? incident_details(*ledger, settings, inventory, incident)
                : search_incidents(*ledger, inventory,
                                   {arguments.text, arguments.generation, arguments.software,
                                    arguments.mode, arguments.node, arguments.only_open});
  });
  // Outside the transaction, since a review reads whole jobs, and writers should not wait for that.
  const fleet::View view = command == "list"     ? list_view(found)
                           : command == "ticket" ? ticket_for(found, inventory)
                           : command == "review" ? review_of(*ledger, incident, found)
                                                 : timeline_view(found);
  if (arguments.csv) {
    fmt::print("{}", command == "list"
                         ? as_csv(found, as_json(*ledger, inventory, fleet::Incident{}))
                         : as_csv(Json::array({view.json}), view.json));
  } else {
    print_answer(arguments.json, view.json, view.text);
  }
  return kClean;
}

int inventory_command(const FleetArguments& arguments) {
  fleet::Settings settings = settings_of(arguments.site, false);
  if (settings.inventory.empty())
    throw ConfigError("name the inventory, with --inventory or the setting inventory.file");
  const fleet::Inventory inventory = load_inventory(settings, true);
  std::string text;
  for (const fleet::Asset& row : inventory.rows()) {
    std::string line = "node " + row.at("node");
    for (const auto& [column, value] : row)
      line += column == "node" ? "" : fmt::format("; {} {}", column, value);
    text += for_terminal(line) + '\n';
  }
  for (const std::string& heading : inventory.unused_columns())
    text += fmt::format("warning: the column '{}' is not used\n", for_terminal(heading));
  print_answer(
      arguments.json,
      {{"format", 1}, {"rows", inventory.rows()}, {"unused_columns", inventory.unused_columns()}},
      text);
  return kClean;
}

}  // namespace sdcwatch::cli
