#pragma once

// The ledger's queries on nodes and cards, and the record of what the scheduler has been told.

#include <unordered_map>

#include "database.hpp"
#include "site/fleet/policy/records.hpp"

namespace sdcwatch::fleet {

/// The states that take no new work, as an SQL list.
inline constexpr std::string_view kOutStates = "('derated', 'quarantined', 'in_repair')";

inline State state_named(const std::string& name) {
  const auto* found = std::ranges::find(kStateNames, name);
  if (found == std::end(kStateNames))
    throw LedgerError(fmt::format("the ledger has an unknown state, '{}'", name));
  return static_cast<State>(found - kStateNames);
}

/// The cards that meet an SQL condition, sorted by id. `recent_exposure` is the SQL expression for
/// the member of that name.
inline std::vector<Card> load_cards(Database& ledger, const std::string& condition,
                                    const Values& values = {},
                                    const std::string& recent_exposure = "0") {
  std::vector<Card> cards = ledger.rows(
      "SELECT id, node, state, since, reason, released_at, exposure, exposure_at_release, "
      "first_seen, last_seen, repaired_at, reset_at, " +
          recent_exposure + " FROM cards WHERE " + condition,
      values, [](Row& row) {
        return Card{row.text(),   row.text(),   state_named(row.text()),
                    row.number(), row.text(),   row.number(),
                    row.number(), row.number(), row.number(),
                    row.number(), row.number(), row.number(),
                    row.number()};
      });
  std::ranges::sort(cards, {}, &Card::id);  // Not ORDER BY, since databases collate differently.
  return cards;
}

/// The nodes that meet an SQL condition, sorted by id. Without a condition, all nodes.
inline std::vector<Node> load_nodes(Database& ledger, const std::string& condition = "1 = 1",
                                    const Values& values = {}) {
  std::vector<Node> nodes = ledger.rows(
      "SELECT id, state, since, reason, cause, marked_at, removed_at FROM nodes WHERE " + condition,
      values, [](Row& row) {
        return Node{row.text(),   state_named(row.text()),
                    row.number(), row.text(),
                    row.text(),   row.number(),
                    row.number()};
      });
  std::ranges::sort(nodes, {}, &Node::id);
  return nodes;
}

/// The card must exist.
inline Card load_card(Database& ledger, const std::string& id) {
  return load_cards(ledger, "id = ?", {id}).at(0);
}

/// The node must exist.
inline Node load_node(Database& ledger, const std::string& id) {
  return load_nodes(ledger, "id = ?", {id}).at(0);
}

/// The node that each of these cards is in. Cards that the ledger lacks are absent.
inline std::map<std::string, std::string> load_card_nodes(Database& ledger,
                                                          const std::vector<std::string>& ids) {
  std::map<std::string, std::string> nodes;
  ledger.run_rows("SELECT id, node FROM cards WHERE id IN (VALUES", 1,
                  Values(ids.begin(), ids.end()), ")",
                  [&](Row& row) { nodes.insert({row.text(), row.text()}); });
  return nodes;
}

/// All cards but those that stand for a node.
inline std::vector<Card> load_gpus(Database& ledger) {
  return load_cards(ledger, "id <> node || '/'");
}

/// The cards whose state has ever changed.
inline std::vector<Card> load_changed_cards(Database& ledger) {
  return load_cards(ledger, "since <> 0");
}

/// The nodes that are not healthy, or that still carry a mark in the scheduler.
inline std::vector<Node> load_affected_nodes(Database& ledger) {
  return load_nodes(ledger, "state <> 'healthy' OR marked_at <> 0");
}

inline std::int64_t count_nodes(Database& ledger) {
  return ledger.number("SELECT COUNT(*) FROM nodes");
}

/// How many nodes have given no evidence of work after `since`.
inline std::int64_t count_silent_nodes(Database& ledger, Time since) {
  return ledger.number(
      "SELECT COUNT(*) FROM nodes WHERE id NOT IN (SELECT node FROM cards WHERE last_seen > ? AND "
      "exposure > 0)",
      {since});
}

/// How many GPUs, or else nodes, are in each state. States that none is in are absent.
inline std::map<State, std::int64_t> count_by_state(Database& ledger, bool of_gpus) {
  std::map<State, std::int64_t> counts;
  ledger.run(fmt::format("SELECT state, COUNT(*) FROM {} GROUP BY state",
                         of_gpus ? "cards WHERE id NOT LIKE '%/'" : "nodes"),
             {}, [&](Row& row) {
               const State state = state_named(row.text());
               counts[state] = row.number();
             });
  return counts;
}

/// The work of one node's cards, without those that are retired.
struct NodeUsage {
  std::int64_t cards = 0;  ///< How many have run a job.
  Time exposure = 0;
  Time last_seen = 0;
};

inline std::unordered_map<std::string, NodeUsage> load_usage_by_node(Database& ledger) {
  std::unordered_map<std::string, NodeUsage> nodes;
  // GROUP BY is slower here: it would go through the index on the node, and look each row up.
  ledger.run("SELECT node, runs, exposure, last_seen FROM cards WHERE state <> 'retired'", {},
             [&](Row& row) {
               NodeUsage& usage = nodes[row.text()];
               usage.cards += row.number() > 0 ? 1 : 0;
               usage.exposure += row.number();
               usage.last_seen = std::max(usage.last_seen, row.number());
             });
  return nodes;
}

struct FleetSize {
  std::int64_t nodes = 0;
  std::int64_t gpus = 0;
  Time first_seen = 0;  ///< The time of the ledger's first evidence.
};

/// Counts the cards that had been seen before `at`, and had not been retired by then.
inline FleetSize fleet_size_at(Database& ledger, Time at) {
  const std::string present =
      "FROM cards WHERE first_seen < ? AND (state <> 'retired' OR since >= ?)";
  return {ledger.number("SELECT COUNT(DISTINCT node) " + present, {at, at}),
          ledger.number("SELECT COUNT(*) " + present + " AND id <> node || '/'", {at, at}),
          ledger.number("SELECT MIN(first_seen) FROM cards")};
}

/// The card's model, or "" if it is unknown. For `NODE/`, the model of any card of the node.
inline std::string model_of(Database& ledger, const std::string& node, const std::string& card) {
  return ledger.text(
      "SELECT model FROM cards WHERE (id = ? OR (node = ? AND ? = node || '/')) AND model <> '' "
      "LIMIT 1",
      {card, node, card});
}

/// Records that the scheduler is being told of `node`'s state. Returns false, and stores nothing,
/// if the state has changed since `node` was loaded. Call it within a writing transaction.
inline bool store_mark(Database& ledger, const Node& node, Time marked_at, Time removed_at) {
  return ledger.number(
             "UPDATE nodes SET marked_at = ?, removed_at = ? WHERE id = ? AND since = ? RETURNING "
             "1",
             {marked_at, removed_at, node.id, node.since}) != 0;
}

/// Records that the scheduler has no mark on the node. Call it within a writing transaction.
inline void clear_mark(Database& ledger, const std::string& node) {
  ledger.run("UPDATE nodes SET marked_at = 0, removed_at = 0 WHERE id = ?", {node});
}

}  // namespace sdcwatch::fleet
