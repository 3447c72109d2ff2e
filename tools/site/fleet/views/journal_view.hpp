#pragma once

// Journal entries and the scheduler's actions, as JSON and as lines of text.

#include "site/fleet/clock.hpp"
#include "site/fleet/dispatch/dispatch.hpp"
#include "site/fleet/ledger/journal.hpp"

namespace sdcwatch::fleet {

inline cli::Json as_json(const JournalEntry& entry) {
  return {{"id", entry.id},
          {"at", cli::or_null(date_of(entry.at))},
          {"kind", entry.kind},
          {"subject", cli::or_null(entry.subject)},
          {"node_id", cli::or_null(entry.node)},
          {"was", cli::or_null(entry.was)},
          {"outcome", entry.outcome},
          {"reason", entry.reason},
          {"evidence", entry.evidence},
          {"actor", entry.actor}};
}

inline std::string as_text(const JournalEntry& entry) {
  std::string text = entry.kind == "card" ? "GPU" : entry.kind;
  if (!entry.subject.empty()) text += ' ' + entry.subject;
  if (entry.node != entry.subject && !entry.node.empty() && entry.subject != entry.node + '/')
    text += " on " + entry.node;
  text += ": " + (entry.was.empty() ? entry.outcome : entry.was + " -> " + entry.outcome);
  if (!entry.reason.empty()) text += ": " + entry.reason;
  if (entry.actor != "policy" && entry.kind != "action") text += " (" + entry.actor + ")";
  return cli::for_terminal(text);
}

inline cli::Json as_json(const Action& action) {
  return {{"node_id", cli::or_null(action.node)},
          {"what", cli::without_secrets(action.what)},
          {"outcome", action.outcome}};
}

inline std::string as_text(const Action& action) {
  return cli::for_terminal(cli::without_secrets(fmt::format(
      "{}: {}{}{}", action.outcome, action.node, action.node.empty() ? "" : ": ", action.what)));
}

}  // namespace sdcwatch::fleet
