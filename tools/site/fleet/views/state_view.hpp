#pragma once

// A node's or a card's state, as JSON and as a line of text.

#include "common/text.hpp"
#include "site/fleet/clock.hpp"

namespace sdcwatch::fleet {

/// A duration in hours, cut to four decimals.
inline double in_hours(Time span) {
  const Time rounded = span / 360;
  return static_cast<double>(rounded) / 10'000;
}

inline cli::Json as_json(const Node& node) {
  cli::Json json;
  json["node_id"] = node.id;
  json["state"] = name_of(node.state);
  json["since"] = cli::or_null(date_of(node.since));
  json["reason"] = cli::or_null(node.reason);
  json["is_removed"] = node.removed_at != 0;
  return json;
}

inline cli::Json as_json(const Card& card) {
  return {{"gpu", card.id},
          {"node_id", card.node},
          {"state", name_of(card.state)},
          {"since", cli::or_null(date_of(card.since))},
          {"reason", cli::or_null(card.reason)},
          {"exposure_hours", in_hours(card.exposure)},
          {"last_seen", date_of(card.last_seen)}};
}

inline std::string describe_state(State state, Time since, const std::string& reason) {
  return since == 0 ? std::string(name_of(state))
                    : fmt::format("{} since {}: {}", name_of(state), date_of(since), reason);
}

inline std::string as_text(const Node& node) {
  const bool is_untold = is_out(node.state) != (node.removed_at != 0);
  return cli::for_terminal(fmt::format("node {}: {}{}", node.id,
                                       describe_state(node.state, node.since, node.reason),
                                       is_untold ? " (the scheduler has not been told)" : ""));
}

inline std::string as_text(const Card& card) {
  return cli::for_terminal(fmt::format("{} {}: {} ({:g} hours of evidence, the last at {})",
                                       card.id.ends_with('/') ? "the node itself," : "GPU", card.id,
                                       describe_state(card.state, card.since, card.reason),
                                       in_hours(card.exposure), date_of(card.last_seen)));
}

}  // namespace sdcwatch::fleet
