#pragma once

// The policy's input (`FleetState`) and output (`Plan`), with the records that they hold.

#include <algorithm>
#include <cstdint>
#include <map>
#include <sdcwatch/detail/fmt.hpp>
#include <set>
#include <string>
#include <vector>

namespace sdcwatch::fleet {

/// A duration in milliseconds, or a time in milliseconds since the Unix epoch, where 0 means never.
using Time = std::int64_t;
inline constexpr Time kHour = 3'600'000;
inline constexpr Time kDay = 24 * kHour;

constexpr Time hours(double count) noexcept { return static_cast<Time>(count * kHour); }
constexpr Time days(double count) noexcept { return hours(24 * count); }

/// A card's or a node's state, ordered from best to worst. The ledger stores the names.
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

/// Whether a node in this state takes no new work.
constexpr bool is_out(State state) noexcept { return state >= State::kDerated; }

/// How much a finding shows. The ledger stores the values.
enum class Strength : std::uint8_t {
  kSuspicion,
  kProof,    ///< Also a health check that has failed.
  kReplay,   ///< A replay has shown the card to compute wrongly.
  kWarning,  ///< A health check asks for a planned drain.
};

/// The kinds of finding, as the ledger stores them. The policy assesses each kind separately.
inline constexpr std::string_view kKinds[] = {"numeric", "slow", "hang", "health"};

/// The prefix of the attempt id and the run id under which a drill's finding is stored.
inline constexpr std::string_view kDrillAttempt = "drill ";

/// One finding as it applies to one card: a row of the table `flags`. A finding with several
/// suspects has one of these for each, all with the same `id`.
struct CardFinding {
  std::string id;
  std::string card;
  std::string node;    ///< Where the card was then.
  std::string run;     ///< The id of the rank's log.
  std::string family;  ///< The name that a job shares with its restarts, or a health check's name.
  std::string software;
  std::int64_t rank = 0;
  std::int64_t job_ranks = 1;
  std::int64_t job_nodes = 1;
  Strength strength = Strength::kSuspicion;
  bool is_placed = true;  ///< False if the card is only one of several suspects.
  std::int64_t events = 1;
  std::int64_t suppressed_events = 0;  ///< Those that came during a storm, and are set aside.
  Time first_at = 0;
  Time last_at = 0;
  std::string kind = "numeric";
  std::string detail{};   ///< Loaded only for a health check.
  std::string site{};     ///< Loaded only for a health check or a proof.
  std::string check{};    ///< Loaded only for a proof.
  std::int64_t step = 0;  ///< That of its first event.

  /// Whether it shows only that ranks came to hold different data. The job's own program can cause
  /// that, so it weighs less than a rerun that the card got wrong.
  [[nodiscard]] bool is_drift() const noexcept {
    return kind == "numeric" && (check == "replica" || check == "conservation");
  }
  /// The probability that a finding in its job would fall on its rank by chance.
  [[nodiscard]] double chance_of_rank() const noexcept {
    return 1 / static_cast<double>(std::max<std::int64_t>(1, job_ranks));
  }
  [[nodiscard]] bool is_drill() const noexcept { return run.starts_with(kDrillAttempt); }
  /// The events that count against the card.
  [[nodiscard]] std::int64_t live_events() const noexcept {
    return std::max<std::int64_t>(0, events - suppressed_events);
  }
};

/// A GPU, known by its UUID. The card `NODE/` stands for the node itself, and for its devices that
/// have no UUID.
struct Card {
  std::string id;
  std::string node;
  State state = State::kHealthy;
  Time since = 0;
  std::string reason{};
  Time released_at = 0;  ///< Its last release, by anyone.
  Time exposure = 0;     ///< The total time for which watched jobs have run on it.
  Time exposure_at_release = 0;
  Time first_seen = 0;
  Time last_seen = 0;
  Time repaired_at = 0;  ///< Its last release by a person.
  Time reset_at = 0;     ///< Its last release by a person or by the ECC remedy.
  /// Its exposure within one `Rules::mean_life`. It is filled in only for the cards of a
  /// `FleetState`.
  Time recent_exposure = 0;
  bool has_only_drift = false;  ///< Set by the policy, if drift alone calls for its quarantine.
};

struct Node {
  std::string id;
  State state = State::kHealthy;
  Time since = 0;
  std::string reason{};
  std::string cause{};  ///< The card that put the node in its state.
  Time marked_at = 0;   ///< When the scheduler was last told its state. 0 once no mark is left.
  Time removed_at = 0;  ///< When the scheduler was told to give it no work. 0 once it takes work.
};

/// A software version: when it was first seen, and how many nodes have run it.
struct Software {
  Time first_seen = 0;
  std::int64_t nodes = 0;
};

/// The circuit breaker. While it is tripped, the policy takes no node out.
struct Breaker {
  Time tripped_at = 0;
  Time reset_at = 0;
  std::string reason{};
};

/// The part of the ledger that the policy needs.
struct FleetState {
  std::vector<CardFinding> findings;  ///< The recent ones, and all proofs that still count.
  std::map<std::string, Card> cards;  ///< Those that have findings or are not healthy.
  std::map<std::string, Node> nodes;  ///< Those that are marked or not healthy.
  std::map<std::string, Software> software;
  std::set<std::string> tasks;  ///< The keys of all tasks that were ever queued.
  /// The keys of the replays that have ended without a verdict, or keep failing to run.
  std::set<std::string> fruitless_replays;
  std::int64_t node_count = 0;
  Time recent_exposure = 0;       ///< The sum of `recent_exposure` over all cards.
  std::set<std::string> removed;  ///< Nodes taken out in the last hour, since the breaker's reset.
  Breaker breaker;
};

/// A change of a card's or a node's state.
struct Decision {
  bool is_of_node = false;
  std::string subject;
  std::string node;
  State from = State::kHealthy;
  State to = State::kHealthy;
  std::string reason;
  std::vector<std::string> evidence{};  ///< The ids of the findings, or a node's worst card.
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

/// Says that the first `events` events of a finding on a card were part of a storm. With 0
/// events, it makes all of them count again.
struct Suppression {
  std::string finding_id;
  std::string card;
  std::int64_t events = 0;
  std::string guard;
};

/// Work that the policy has queued for a card or a node.
struct Task {
  std::string key;
  std::string kind;  ///< `replay`, `diagnostics` or `remedy`.
  std::string card;
  std::string node;
  std::string run{};  ///< The run to replay, or the name of the remedy.
  std::int64_t attempts = 0;
  std::string stage{};  ///< How far a remedy has come, or a replay's verdict.
  Time due_at = 0;      ///< When it should run next, or 0 once it has ended.
};

/// Everything that one run of the policy wants stored or shown.
struct Plan {
  std::vector<Decision> decisions;
  std::vector<Decision> new_causes;  ///< Nodes whose state stays, but is now due to another card.
  std::vector<Notice> refusals;
  std::vector<Notice> warnings;
  std::vector<Suppression> suppressions;
  std::vector<Task> tasks;
  std::vector<Task> skipped_tasks;  ///< Stored as done, to show that their evidence was seen.
  std::map<std::string, std::string> remedies;  ///< By card, the key of the task that may fix it.
  std::string trip;                             ///< Why the breaker trips now, or empty.
};

/// Formats "1 node" or "3 nodes".
inline std::string count_of(std::int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : "s");
}

}  // namespace sdcwatch::fleet
