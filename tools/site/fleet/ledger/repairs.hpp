#pragma once

// What operators and remedies do to cards and nodes: repair, retire, release, and resetting the
// breaker. Each is one transaction, and throws `LedgerError` if the ledger's state forbids it.

#include "ledger.hpp"

namespace sdcwatch::fleet {

/// What a command's NODE or GPU argument names: a node with all of its cards, or one card with its
/// node.
struct Target {
  std::string name;
  Node node;
  std::vector<Card> cards;
  bool is_node = false;
};

/// Throws `LedgerError` if the ledger has no node or card of that name.
Target find_target(Database& ledger, const std::string& name);

/// Who asks for a change, of what, and why.
struct Request {
  std::string name;  ///< Of a node or a card.
  std::string reason;
  std::string actor;
  Time now = 0;
  bool has_site_test = false;  ///< Whether `tests.acceptance` is set.
  std::string remedy{};        ///< The remedy that asks, or empty for a person.
};

/// Puts a card into repair. For a node, it puts in the cards that are out or have a proof against
/// them, or else the node's own card.
void begin_repair(Database& ledger, const Request& request);
/// Records that a card has been replaced.
void retire(Database& ledger, const Request& request);
/// Puts the target back to work, on probation. That needs a passed test, unless the request has a
/// reason, which makes it an override.
void release(Database& ledger, const Request& request);
void reset_breaker(Database& ledger, const Request& request);

/// The names of the cards, or of the node, that must pass a test before the target's release.
std::vector<std::string> awaiting_test(const Target& target);

}  // namespace sdcwatch::fleet
