// Writes a repair ticket: what a technician needs to find the part, and a vendor to accept it.

#include "common/dates.hpp"
#include "incident_view.hpp"

namespace sdcwatch::fleet {

View ticket_for(const cli::Json& details, const Inventory& inventory) {
  using cli::text_of;
  constexpr std::size_t kMostFindings = 20;
  if (details["node_id"].is_null())
    throw LedgerError(fmt::format("incident {} is a storm, so there is no server to repair",
                                  text_of(details["id"])));
  Asset asset = inventory.of(details["node_id"], text_of(details["gpu"]));
  View view;
  view.text = cli::for_terminal(fmt::format("Repair ticket for incident {}: {}",
                                            text_of(details["id"]), headline_of(details))) +
              "\n\n";
  // Adds a field to the JSON and, if it has a label, to the text. An empty value is shown as
  // `absence`, or left out.
  const auto add = [&](const char* key, std::string_view label, const cli::Json& value,
                       std::string_view absence = {}) {
    view.json[key] = value == "" ? cli::Json() : value;
    const std::string_view shown = label.empty() ? std::string_view() : absence;
    if (const std::string text = text_of(value); !label.empty() && !(text.empty() && shown.empty()))
      view.text += fmt::format("{:19}{}\n", fmt::format("{}:", label),
                               text.empty() ? std::string(shown) : cli::for_terminal(text));
  };
  const std::string_view unlisted =
      inventory.rows().empty() ? "unknown, without --inventory" : "not in the inventory";
  add("incident", {}, details["id"]);
  add("server", "server", details["node_id"]);
  add("rack", "rack", asset["rack"], unlisted);
  add("slot", "slot", asset["slot"], unlisted);
  add("serial", "serial number", asset["serial"], unlisted);
  add("gpu", "GPU", details["gpu"]);
  add("model", "GPU model", details["model"]);
  add("gpu_slot", "GPU slot", asset["gpu_slot"]);
  add("gpu_serial", "GPU serial", asset["gpu_serial"]);
  add("in_service", "in service since", asset["in_service"]);
  add("warranty", "warranty", asset["warranty"], unlisted);
  const bool is_covered = text_of(details["began_at"]).substr(0, 10) <= asset["warranty"];
  add("is_under_warranty", {},
      cli::plain_date(asset["warranty"]) ? cli::Json(is_covered) : cli::Json());
  if (!view.json["is_under_warranty"].is_null())
    view.text.insert(view.text.size() - 1,
                     is_covered ? " (in force when the fault began)" : " (it had run out)");
  add("mode", "failure mode", details["mode"]);
  add("began_at", "first seen", details["began_at"]);
  add("drained_at", "no new work since", details["drained_at"],
      details["state"] == "open" ? "never: it still takes jobs" : "not drained for this");
  add("software", "software", details["software"]);
  add("summary", "fault", details["summary"]);
  view.json["shared_parts"] = details["shared_parts"];
  for (const cli::Json& part : details["shared_parts"])
    view.text += fmt::format("{:19}{}\n", "failed together:", cli::for_terminal(text_of(part)));

  const cli::Json& evidence = view.json["evidence"] = details["evidence"];
  view.text += "\nEvidence:\n";
  for (std::size_t i = 0; i < std::min(evidence.size(), kMostFindings); ++i)
    view.text += cli::for_terminal(fmt::format("- {} {}", text_of(evidence[i]["first_at"]),
                                               describe_evidence(evidence[i]))) +
                 '\n';
  if (evidence.size() > kMostFindings)
    view.text +=
        fmt::format("- and {} more, which --json lists\n", evidence.size() - kMostFindings);
  if (details["mode"] == "silent-corruption")
    view.text +=
        "\nSuch a card may pass its diagnostics. Attach the bundle that sdcwatch export makes.\n";
  view.text +=
      cli::for_terminal(fmt::format(
          "After the repair: sdcwatch fleet test -- {0} && sdcwatch fleet release --act -- {0}",
          cli::for_shell(text_of(details["node_id"])))) +
      '\n';
  return view;
}

}  // namespace sdcwatch::fleet
