#pragma once

// The journal's notes and the scheduler's actions, as people and programs read them.

#include "site/fleet/clock.hpp"
#include "site/fleet/dispatch/dispatch.hpp"
#include "site/fleet/ledger/journal.hpp"

namespace sdcwatch::fleet {

inline cli::Json as_json(const Note& note) {
  return {{"id", note.id},
          {"at", cli::or_null(date_of(note.at))},
          {"kind", note.kind},
          {"subject", cli::or_null(note.subject)},
          {"node_id", cli::or_null(note.node)},
          {"was", cli::or_null(note.was)},
          {"outcome", note.outcome},
          {"reason", note.reason},
          {"evidence", note.evidence},
          {"actor", note.actor}};
}

inline std::string as_text(const Note& note) {
  std::string text = note.kind == "card" ? "GPU" : note.kind;
  if (!note.subject.empty()) text += ' ' + note.subject;
  if (note.node != note.subject && !note.node.empty() && note.subject != note.node + '/')
    text += " on " + note.node;
  text += ": " + (note.was.empty() ? note.outcome : note.was + " -> " + note.outcome);
  if (!note.reason.empty()) text += ": " + note.reason;
  if (note.actor != "policy" && note.kind != "action") text += " (" + note.actor + ")";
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
