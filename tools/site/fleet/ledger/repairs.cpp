// Repairs and releases, with the rules for which test permits a release.

#include "repairs.hpp"

#include "journal.hpp"

namespace sdcwatch::fleet {
namespace {

/// Whether the card is in a state that a release would end.
bool is_held(const Card& card) {
  return card.state >= State::kWatched && card.state != State::kRetired;
}

void move_card(Database& ledger, const Card& card, State to, const std::string& reason,
               const Request& request) {
  store_decision(ledger, {false, card.id, card.node, card.state, to, reason}, request.now,
                 request.actor);
}

/// Whether a bootstrap skipped a check that the card had failed. A bootstrap's `reason` lists the
/// checks that it skipped.
bool has_left_out_the_cause(Database& ledger, const std::string& card,
                            const JournalEntry& bootstrap) {
  const auto was_skipped = [&](const std::string& check) {
    return (bootstrap.reason + ' ').find(' ' + check + ' ') != std::string::npos;
  };
  bool has_left_out = false;
  ledger.run(
      "SELECT check_name FROM flags f JOIN cards c ON c.id = f.card WHERE card = ? AND kind = "
      "'health' AND strength > 0 AND last_at > repaired_at",
      {card}, [&](Row& row) { has_left_out |= was_skipped(row.text()) || was_skipped("nvml"); });
  return has_left_out;
}

/// Whether the subject's last test passed, and began after both `since` and its last proof. A full
/// bootstrap counts as a test, unless the card has corrupted a job or the site has a test of its
/// own.
bool has_passed_test(Database& ledger, const std::string& subject, const std::string& node,
                     Time since, const Request& request) {
  since = std::max(
      since,
      ledger.number(
          "SELECT MAX(last_at) FROM flags WHERE card = ? AND strength > 0 AND is_withdrawn = 0",
          {subject}));
  const bool needs_more = request.has_site_test || !proven_runs(ledger, subject).empty();
  const auto tests =
      load_entries(ledger,
                   "(kind = 'test' AND subject = ?) OR (kind = 'bootstrap' AND subject = ? AND "
                   "(outcome = 'failed' OR ? = 0)) ORDER BY at DESC, id DESC LIMIT 1",
                   {subject, node, std::int64_t{needs_more ? 1 : 0}});
  if (tests.empty() || tests[0].outcome != "passed" || tests[0].at < since) return false;
  if (tests[0].kind == "test") return true;
  if (has_left_out_the_cause(ledger, subject, tests[0])) return false;
  return subject == node || subject == node + '/' ||
         std::ranges::count(tests[0].evidence, subject) != 0;
}

}  // namespace

Target find_target(Database& ledger, const std::string& name) {
  const std::string text = cli::as_utf8(name);
  Target target{text, {}, load_cards(ledger, "id = ?", {text})};
  target.is_node = target.cards.empty();
  const auto nodes = load_nodes(ledger, "id = ?", {target.is_node ? text : target.cards[0].node});
  if (nodes.empty()) throw LedgerError(fmt::format("the ledger has no node or GPU '{}'", name));
  target.node = nodes[0];
  if (target.is_node) target.cards = load_cards(ledger, "node = ?", {text});
  return target;
}

std::vector<std::string> awaiting_test(const Target& target) {
  std::vector<std::string> subjects;
  for (const Card& card : target.cards) {
    // On a node that is out, a card that is only watched stays so.
    if (is_held(card) && (is_out(card.state) || !target.is_node || !is_out(target.node.state)))
      subjects.push_back(card.id);
  }
  if (subjects.empty() && target.is_node && is_out(target.node.state))
    subjects.push_back(target.name);
  return subjects;
}

void begin_repair(Database& ledger, const Request& request) {
  ledger.transact(Database::Access::kWrite, [&] {
    Target target = find_target(ledger, request.name);
    if (target.is_node)
      std::erase_if(target.cards, [&](const Card& card) {
        return !is_held(card) ||
               (!is_out(card.state) && proven_runs(ledger, card.id, card.repaired_at).empty());
      });
    if (target.cards.empty()) {
      const std::string own = target.name + '/';
      ledger.run(
          "INSERT INTO cards (id, node, first_seen, last_seen) VALUES (?,?,?,?) ON CONFLICT DO "
          "NOTHING",
          {own, target.name, request.now, request.now});
      target.cards = load_cards(ledger, "id = ?", {own});
    }
    for (const Card& card : target.cards) {
      if (card.state == State::kRetired) throw LedgerError(fmt::format("{} is retired", card.id));
      move_card(ledger, card, State::kInRepair,
                request.reason.empty() ? "it is being repaired" : request.reason, request);
    }
  });
}

void retire(Database& ledger, const Request& request) {
  ledger.transact(Database::Access::kWrite, [&] {
    const Target target = find_target(ledger, request.name);
    if (target.is_node || target.name.ends_with('/'))
      throw LedgerError(fmt::format("{} is a node; name the GPU that was replaced", request.name));
    move_card(ledger, target.cards[0], State::kRetired,
              request.reason.empty() ? "it was replaced" : request.reason, request);
    if (target.node.state == State::kDerated) {  // So that it waits for a release.
      store_decision(ledger,
                     {true,
                      target.node.id,
                      target.node.id,
                      target.node.state,
                      State::kInRepair,
                      "a card has been replaced",
                      {target.name}},
                     request.now, request.actor);
    }
  });
}

void release(Database& ledger, const Request& request) {
  ledger.transact(Database::Access::kWrite, [&] {
    const Target target = find_target(ledger, request.name);
    std::vector<std::string> subjects = awaiting_test(target);
    const bool is_override = !request.reason.empty();
    if (!target.is_node && target.cards[0].state == State::kRetired) {
      if (!is_override)
        throw LedgerError(
            fmt::format("{} is retired; only --override brings it back", target.name));
      subjects = {target.name};
    }
    for (const Card& card : target.cards) {
      if (target.is_node && card.state == State::kRetired && card.last_seen > card.since)
        throw LedgerError(
            fmt::format("{0} has been seen in {1} since it was retired; once it is out, run "
                        "sdcwatch fleet retire {0} again",
                        card.id, target.name));
    }
    if (subjects.empty()) {
      throw LedgerError(
          fmt::format("{} is {}, so there is nothing to release", target.name,
                      name_of(target.is_node ? target.node.state : target.cards[0].state)));
    }
    const std::string reason =
        is_override ? "released by override: " + request.reason : "released after a passed test";
    for (const std::string& subject : subjects) {
      const auto card = std::ranges::find(target.cards, subject, &Card::id);
      if (!is_override &&
          !has_passed_test(ledger, subject, target.node.id,
                           card != target.cards.end() ? card->since : target.node.since, request)) {
        throw LedgerError(
            fmt::format("{} has not passed an acceptance test since its last change; run sdcwatch "
                        "fleet test, or give --override REASON",
                        subject));
      }
      if (card == target.cards.end()) continue;
      move_card(ledger, *card, State::kOnProbation, reason, request);
      ledger.run(
          "UPDATE cards SET released_at = ?, repaired_at = ?, reset_at = ?, exposure_at_release = "
          "exposure WHERE id = ?",
          {request.now, request.remedy.empty() ? request.now : card->repaired_at,
           request.remedy.empty() || request.remedy == "ecc" ? request.now : card->reset_at,
           subject});
    }
    if (!target.is_node) return;
    // Without a cause, a card that was taken out no longer holds the node, and the policy's next
    // pass brings the node back.
    ledger.run("UPDATE nodes SET cause = '' WHERE id = ?", {target.name});
    append_entry(ledger,
                 {.kind = "release",
                  .subject = target.name,
                  .node = target.name,
                  .outcome = is_override ? "override" : "tested",
                  .reason = reason,
                  .actor = request.actor},
                 request.now);
  });
}

void reset_breaker(Database& ledger, const Request& request) {
  ledger.transact(Database::Access::kWrite, [&] {
    if (load_breaker(ledger).tripped_at == 0) throw LedgerError("the breaker has not tripped");
    ledger.run("UPDATE breaker SET tripped_at = 0, reset_at = ?, reason = ''", {request.now});
    append_entry(ledger,
                 {.kind = "breaker",
                  .subject = "",
                  .node = "",
                  .outcome = "reset",
                  .reason = request.reason,
                  .actor = request.actor,
                  .is_alert = true},
                 request.now);
  });
}

}  // namespace sdcwatch::fleet
