// `sdcwatch fleet explain`: one node's or card's state, evidence, history and incidents.

#include "site/fleet/ledger/incidents.hpp"
#include "state_view.hpp"
#include "views.hpp"

namespace sdcwatch::fleet {
namespace {

constexpr std::size_t kMostLinesShown = 40;

/// Adds a titled list to the text. Of a long list, only the last lines are shown.
void add_section(View& view, std::string_view title, const Words& lines) {
  if (lines.empty()) return;
  const std::size_t hidden = lines.size() - std::min(lines.size(), kMostLinesShown);
  view.text += fmt::format("{}:\n", title);
  if (hidden != 0) view.text += fmt::format("  ({} earlier ones, which --json lists)\n", hidden);
  for (const std::string& line : std::span(lines).subspan(hidden))
    view.text += fmt::format("  {}\n", cli::for_terminal(line));
}

void add_evidence(View& view, Database& ledger, const Target& target) {
  const cli::Json& list = view.json["evidence"] = evidence_on(ledger, target.name, target.is_node);
  Words lines;
  for (const cli::Json& finding : list)
    lines.push_back(cli::text_of(finding["last_at"]) + ' ' + describe_evidence(finding));
  add_section(view, "evidence", lines);
  if (list.empty()) return;
  view.text += fmt::format("runbook: sdcwatch runbook {}\n", mode_of_node(ledger, target.node.id));
}

void add_incidents(View& view, Database& ledger, const Target& target) {
  Words lines;
  view.json["incidents"] = cli::Json::array();
  for (const Incident& incident : incidents_of(ledger, target.name, target.is_node)) {
    view.json["incidents"].push_back(incident.id);
    lines.push_back(fmt::format("{} {}, {}: sdcwatch incidents show {}", date_of(incident.began_at),
                                incident.mode, incident.closed_at == 0 ? "open" : incident.outcome,
                                incident.id));
  }
  add_section(view, "incidents", lines);
}

void add_history(View& view, Database& ledger, const Target& target) {
  cli::Json list = cli::Json::array();
  Words lines;
  for (const JournalEntry& entry : history_of(ledger, target.name, target.is_node)) {
    list.push_back(as_json(entry));
    lines.push_back(date_of(entry.at) + ' ' + as_text(entry));
  }
  view.json["history"] = std::move(list);
  add_section(view, "history", lines);
}

}  // namespace

View explain(Database& ledger, const Settings& settings, const std::string& name) {
  View view;
  Target target;
  ledger.transact(Database::Access::kRead, [&] {
    target = find_target(ledger, name);
    view.json["node"] = as_json(target.node);
    view.json["gpus"] = cli::Json::array();
    view.text = as_text(target.node) + '\n';
    for (const Card& card : target.cards) {
      view.json["gpus"].push_back(as_json(card));
      view.text += "  " + as_text(card) + '\n';
    }
    add_evidence(view, ledger, target);
    add_history(view, ledger, target);
    add_incidents(view, ledger, target);
  });
  Plan plan = preview_policy(ledger, settings.rules, now());
  for (std::vector<Notice>* notices : {&plan.refusals, &plan.warnings})
    std::erase_if(*notices, [&](const Notice& notice) { return notice.node != target.node.id; });
  view.add_notices(plan);
  if (is_out(target.node.state)) {
    view.text +=
        cli::for_terminal(fmt::format(
            "to bring it back: sdcwatch fleet test -- {0} && sdcwatch fleet release --act -- {0}",
            cli::for_shell(target.node.id))) +
        '\n';
  }
  return view;
}

}  // namespace sdcwatch::fleet
