#pragma once

// What the ledger knows of the fleet, as the policy sees it.

#include <algorithm>
#include <cstdint>
#include <map>
#include <sdcwatch/detail/fmt.hpp>
#include <set>
#include <string>
#include <vector>

namespace sdcwatch::fleet {

/// Milliseconds, or a moment in milliseconds since the Unix epoch, where 0 stands for never.
using Time = std::int64_t;
inline constexpr Time kHour = 3'600'000;
inline constexpr Time kDay = 24 * kHour;

constexpr Time hours(double count) noexcept { return static_cast<Time>(count * kHour); }
constexpr Time days(double count) noexcept { return hours(24 * count); }

/// From the best to the worst. The names are stored.
enum class State : std::uint8_t {
  kHealthy,
  kOnProbation,
  kWatched,
  kDerated,
  kQuarantined,
  kInRepair,
  kRetired,
};
inline constexpr std::string_view kStateNames[] = {
    "healthy", "on_probation", "watched", "derated", "quarantined", "in_repair", "retired"};

constexpr std::string_view name_of(State state) noexcept {
  return kStateNames[static_cast<int>(state)];
}

/// It takes no new work.
constexpr bool is_out(State state) noexcept { return state >= State::kDerated; }

/// The values are stored.
enum class Strength : std::uint8_t {
  kSuspicion,
  kProof,  ///< Or a health check that has failed.
  kReplay,
  kWarning,  ///< A health check asks for a planned drain.
};

/// Each kind of finding has a record of its own. The names are stored.
inline constexpr std::string_view kKinds[] = {"numeric", "slow", "hang", "health"};

/// Starts the id of the attempt, and of its one run, under which a drill's finding is kept.
inline constexpr std::string_view kDrillAttempt = "drill ";

/// One finding, as it bears on one card.
struct CardFinding {
  std::string id;
  std::string card;
  std::string node;    ///< Where the card was then.
  std::string run;     ///< The id of the card's log.
  std::string family;  ///< What a job shares with its restarts. For a health check, its name.
  std::string software;
  std::int64_t rank = 0;
  std::int64_t job_ranks = 1;
  std::int64_t job_nodes = 1;
  Strength strength = Strength::kSuspicion;
  bool is_placed = true;  ///< Otherwise the finding may flag other cards too.
  std::int64_t events = 1;
  std::int64_t suppressed_events = 0;  ///< They came during a storm.
  Time first_at = 0;
  Time last_at = 0;
  std::string kind = "numeric";
  std::string detail{};  ///< These two only of a health check.
  std::string site{};

  [[nodiscard]] bool is_drill() const noexcept { return run.starts_with(kDrillAttempt); }
  [[nodiscard]] std::int64_t live_events() const noexcept {
    return std::max<std::int64_t>(0, events - suppressed_events);
  }
};

/// A GPU, by its UUID. `NODE/` stands for the node itself, and for devices that have no name.
struct Card {
  std::string id;
  std::string node;
  State state = State::kHealthy;
  Time since = 0;
  std::string reason{};
  Time released_at = 0;
  Time exposure = 0;
  Time exposure_at_release = 0;
  Time first_seen = 0;
  Time last_seen = 0;
  Time repaired_at = 0;  ///< Its last release by a person, and not by a remedy.
  Time reset_at = 0;     ///< By a person, or by the remedy that resets it.
  /// Its exposure within one `Rules::mean_life`. It is filled in only for the cards of a
  /// `FleetState`.
  Time recent_exposure = 0;
};

struct Node {
  std::string id;
  State state = State::kHealthy;
  Time since = 0;
  std::string reason{};
  std::string cause{};  ///< The card that has put it in that state.
  Time marked_at = 0;   ///< When the scheduler was last told of it. 0 once no mark is left.
  Time removed_at = 0;  ///< When the scheduler was told to give it no work, if that still holds.
};

struct Software {
  Time first_seen = 0;
  std::int64_t nodes = 0;
};

struct Breaker {
  Time tripped_at = 0;
  Time reset_at = 0;
  std::string reason{};
};

struct FleetState {
  std::vector<CardFinding> findings;  ///< The recent ones, and all proofs that still count.
  std::map<std::string, Card> cards;  ///< Those that are flagged or not healthy.
  std::map<std::string, Node> nodes;  ///< Those that are marked or not healthy.
  std::map<std::string, Software> software;
  std::set<std::string> tasks;  ///< The keys of all that were ever queued.
  std::int64_t node_count = 0;
  Time recent_exposure = 0;       ///< The sum of `recent_exposure` over all cards.
  std::set<std::string> removed;  ///< Nodes taken out in the last hour, since the breaker's reset.
  Breaker breaker;
};

/// A change of state.
struct Decision {
  bool is_of_node = false;
  std::string subject;
  std::string node;
  State from = State::kHealthy;
  State to = State::kHealthy;
  std::string reason;
  std::vector<std::string> evidence{};  ///< Findings, or for a node its card.
};

/// Something that a person should know, such as why the policy will not act.
struct Notice {
  std::string guard;
  std::string subject;  ///< A card, a node, or nothing.
  std::string node;
  std::string reason;
  Time since = 0;  ///< With `guard` and `subject`, it tells one occasion from the next.
  bool is_urgent = false;
};

/// All of a flag's events so far were part of a storm.
struct Suppression {
  std::string finding_id;
  std::string card;
  std::int64_t events = 0;
  std::string guard;
};

struct Task {
  std::string key;
  std::string kind;  ///< `replay`, `diagnostics` or `remedy`.
  std::string card;
  std::string node;
  std::string run{};  ///< Or the name of the remedy.
  std::int64_t attempts = 0;
  std::string stage{};
  Time due_at = 0;  ///< When it should run next, or 0 once it has ended.
};

struct Plan {
  std::vector<Decision> decisions;
  std::vector<Decision> new_causes;  ///< Of nodes that another card now keeps in their state.
  std::vector<Notice> refusals;
  std::vector<Notice> warnings;
  std::vector<Suppression> suppressions;
  std::vector<Task> tasks;
  std::vector<Task> skipped_tasks;  ///< Kept as done, to show that their evidence has been seen.
  std::map<std::string, std::string> remedies;  ///< By card, the task that may cure it.
  std::string trip;                             ///< Why the breaker trips now.
};

inline std::string count_of(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace sdcwatch::fleet
