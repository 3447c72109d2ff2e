#pragma once

// What people do to the ledger. Each is one transaction, and throws `LedgerError` if it may not be.

#include "ledger.hpp"

namespace sdcwatch::fleet {

/// A node with all of its cards, or one card.
struct Target {
  std::string name;
  Node node;
  std::vector<Card> cards;
  bool is_node = false;
};

Target find_target(Database& ledger, const std::string& name);

struct Request {
  std::string name;  ///< Of a node or a card.
  std::string reason;
  std::string actor;
  Time now = 0;
  bool has_site_test = false;
  std::string remedy{};  ///< Empty if a person gives it.
};

/// Takes the cards that are out or have a proof against them, or else the target itself, into
/// repair.
void begin_repair(Database& ledger, const Request& request);
void retire(Database& ledger, const Request& request);
/// With a reason, it is an override, and needs no test.
void release(Database& ledger, const Request& request);
void reset_breaker(Database& ledger, const Request& request);

/// The cards, and the node, that must pass a test before the target's release.
std::vector<std::string> awaiting_test(const Target& target);

}  // namespace sdcwatch::fleet
