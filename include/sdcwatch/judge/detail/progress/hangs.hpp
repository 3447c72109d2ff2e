#pragma once

// Says why a job is stuck or dead. Ranks that wait are victims, so it follows the waits to a rank
// that waits for nobody.

#include <sdcwatch/judge/detail/progress/wait_for_graph.hpp>
#include <sdcwatch/judge/detail/verdict/findings.hpp>

namespace sdcwatch::detail {

class Hangs {
 public:
  /// All logs have been read to their ends. Unless `is_final`, last words may still be on their
  /// way.
  Hangs(std::span<const RankCursor> feeds, const GlobalNames& directory, bool is_final)
      : feeds_(feeds), directory_(directory), is_final_(is_final), standstill_(feeds, directory) {
    std::erase_if(standstill_.waits, [](const Wait& wait) { return has_moved_on(wait); });
    for (const Wait& wait : standstill_.waits)
      waiting_.insert(wait.waiters.begin(), wait.waiters.end());
    for (const RankCursor& feed : feeds) long_ms_ = std::max(long_ms_, 2 * feed.longest_stall_ms());
    // The first that applies explains the others.
    static_cast<void>(find_mismatch() || find_absent() || find_first_to_end() || find_deadlock() ||
                      find_stuck());
    if (!episode && !standstill_.waits.empty()) note_wait(standstill_.waits[0]);
  }

  std::optional<FindingSet::Episode> episode;
  std::optional<Gap> wait_so_far;  ///< Too short yet to be called a hang.

 private:
  using Wait = WaitForGraph::Wait;
  using Feeds = std::vector<const RankCursor*>;

  enum class Fate : std::uint8_t { kSilent, kAborted, kStuckGpu, kStuck, kExited };

  static constexpr std::uint64_t kLeastTimeoutMs = 1000;

  static ExitCause ending_of(const RankCursor& feed) noexcept {
    return feed.closed()                 ? ExitCause::kClosed
           : feed.heartbeat() != nullptr ? feed.heartbeat()->ending
                                         : ExitCause::kNone;
  }

  static std::vector<int> ranks_of(const Feeds& feeds) {
    std::set<int> ranks;
    for (const RankCursor* feed : feeds) ranks.insert(static_cast<int>(feed->identity().rank));
    return {ranks.begin(), ranks.end()};
  }

  static const RankCursor& longest_waiter(const Wait& wait) {
    return *std::ranges::max(wait.waiters, {},
                             [](const RankCursor* feed) { return feed->heartbeat()->still_ms; });
  }

  /// As when a spare rank waits at the last barrier from the start.
  static bool has_moved_on(const Wait& wait) {
    const auto step = static_cast<Step>(longest_waiter(wait).heartbeat()->step);
    return std::ranges::any_of(wait.absent, [&](const RankCursor* feed) {
      return feed->heartbeat() == nullptr && feed->last_ended_step() > step + 2;
    });
  }

  /// Watchdogs end a process with SIGABRT.
  static bool has_given_up(const RankCursor& feed) noexcept {
    return feed.heartbeat()->has_failed || feed.heartbeat()->ending == ExitCause::kAborted;
  }

  [[nodiscard]] bool has_failed(const Wait& wait) const {
    const auto failed = std::ranges::count_if(
        wait.waiters, [](const RankCursor* feed) { return has_given_up(*feed); });
    return is_final_ && 2 * failed >= std::ssize(wait.waiters);
  }

  [[nodiscard]] bool is_long(const Wait& wait) const {
    const std::uint64_t waited = longest_waiter(wait).heartbeat()->still_ms;
    const bool is_saving = std::ranges::any_of(wait.absent, &RankCursor::is_saving);
    return (waited >= long_ms_ && !is_saving) || (waited >= kLeastTimeoutMs && has_failed(wait));
  }

  /// Whether a living rank would have written another pulse by now.
  static bool is_overdue(const RankCursor& feed, const RankCursor& waiter) {
    const Heartbeat& theirs = *waiter.heartbeat();
    const std::uint64_t due = std::max(
        theirs.patience_ms,
        feed.heartbeat() != nullptr ? Heartbeat::next_after(feed.heartbeat()->idle_ms) : 0);
    // In the first step, each counts from its own start. A wrong clock can only delay the finding.
    const std::uint64_t own_start = feed.identity().started_ns;
    const std::uint64_t head_start = own_start - std::min(own_start, waiter.identity().started_ns);
    return theirs.idle_ms >= Heartbeat::next_after(due) +
                                 (waiter.last_ended_step() == kNever ? head_start / 1'000'000 : 0);
  }

  [[nodiscard]] std::optional<Fate> fate_of(const RankCursor& feed, const Wait& wait) const {
    const ExitCause ending = ending_of(feed);
    const Heartbeat* heartbeat = feed.heartbeat();
    if (heartbeat != nullptr && heartbeat->has_failed) return std::nullopt;
    if (ending == ExitCause::kAborted) return Fate::kAborted;
    if (ending == ExitCause::kNone && !feed.is_blind() &&
        (is_overdue(feed, longest_waiter(wait)) || (heartbeat == nullptr && has_failed(wait)))) {
      return Fate::kSilent;
    }
    const bool was_stuck =
        heartbeat != nullptr && heartbeat->still_ms >= kLeastTimeoutMs && wait.is_by_gpu;
    if (ending == ExitCause::kClosed && !was_stuck && (has_failed(wait) || is_long(wait)))
      return Fate::kExited;
    if (heartbeat == nullptr || !is_long(wait)) return std::nullopt;
    return wait.is_by_gpu ? Fate::kStuckGpu : Fate::kStuck;
  }

  static std::string text_of(const CollectiveState& visit) {
    if (visit.operation == Operation::kAllReduce && visit.count == 0) return "barrier";
    const bool has_peer = visit.operation == Operation::kReduce ||
                          visit.operation == Operation::kBroadcast ||
                          visit.operation > Operation::kAllToAll;
    return fmt::format("{} of {} {}{}", name_of(visit.operation), visit.count, name_of(visit.dtype),
                       has_peer ? fmt::format(" with member {}", visit.peer) : "");
  }

  [[nodiscard]] std::string site_of(std::uint64_t group, const CollectiveState& visit) const {
    const std::string& name = directory_.group(group).name;
    return visit.is_message() ? fmt::format("a message on {}", name)
                              : fmt::format("collective {} of {}", visit.sequence, name);
  }

  static std::string text_of(const Wait& wait) {
    return fmt::format("{} waited {:.0f} s in {}", describe(ranks_of(wait.waiters)),
                       static_cast<double>(longest_waiter(wait).heartbeat()->still_ms) / 1000,
                       text_of(wait.visit));
  }

  Finding& report(std::uint64_t step, std::string site, Component component, std::string detail) {
    Finding finding;
    finding.kind = FindingKind::kHang;
    finding.check = Check::kProgress;
    finding.component = component;
    finding.site = std::move(site);
    finding.first_step = finding.last_step = step;
    finding.detail = std::move(detail);
    episode = {mix(step, Check::kProgress), std::move(finding), kForever};
    return episode->finding;
  }

  Finding& report(const Wait& wait, Component component, const std::string& why) {
    Finding& finding =
        report(longest_waiter(wait).heartbeat()->step, site_of(wait.group, wait.visit), component,
               fmt::format("{}; {}", text_of(wait), why));
    finding.sides = {ranks_of(wait.waiters)};
    return finding;
  }

  /// Several ranks are charged only if they share a node.
  static void charge(Finding& finding, const Feeds& culprits) {
    const std::vector<int> ranks = ranks_of(culprits);
    const bool is_one_node = std::ranges::all_of(culprits, [&](const RankCursor* feed) {
      return feed->identity().node_id == culprits[0]->identity().node_id;
    });
    finding.sides.push_back(ranks);
    if (ranks.size() > 1 && finding.component != Component::kSoftware)
      finding.component = is_one_node ? Component::kNode : Component::kUnplaced;
    if (ranks.size() == 1 || finding.component == Component::kNode) finding.rank = ranks[0];
  }

  bool find_mismatch() {
    if (standstill_.mismatches.empty()) return false;
    const auto& [group, sides] = standstill_.mismatches[0];
    constexpr std::size_t kMostShown = 4;
    std::string detail;
    for (std::size_t i = 0; i < std::min(sides.size(), kMostShown); ++i)
      detail += fmt::format("{}{} entered {}", i == 0 ? "" : ", but ", describe(sides[i].second),
                            text_of(sides[i].first));
    const auto first =
        std::ranges::find(feeds_, static_cast<std::uint32_t>(sides[0].second[0]),
                          [](const RankCursor& feed) { return feed.identity().rank; });
    Finding& finding = report(first->heartbeat()->step, site_of(group, sides[0].first),
                              Component::kSoftware, detail);
    finding.grade = Grade::kProof;
    for (const auto& [visit, ranks] : sides) finding.sides.push_back(ranks);
    if (one_stands_alone(finding.sides, 0)) finding.rank = finding.sides[1][0];
    return true;
  }

  /// The gravest fate goes first, since it may explain the others.
  bool find_absent() {
    std::map<Fate, std::pair<const Wait*, Feeds>> by_fate;
    for (const Wait& wait : standstill_.waits) {
      for (const RankCursor* feed : wait.absent) {
        const std::optional<Fate> fate =
            waiting_.contains(feed) ? std::nullopt : fate_of(*feed, wait);
        if (fate) by_fate.try_emplace(*fate, &wait, Feeds()).first->second.second.push_back(feed);
      }
    }
    if (by_fate.empty()) return false;
    constexpr std::pair<Component, const char*> kCharges[] = {
        {Component::kNode, "fell silent: killed, stopped, or cut off with its node"},
        {Component::kUnplaced, "aborted before entering it"},
        {Component::kGpu, "issued it, but the GPU never got that far"},
        {Component::kUnplaced, "never entered it, though alive"},
        {Component::kSoftware, "exited without entering it"}};
    const auto& [fate, found] = *by_fate.begin();
    const auto& [component, text] = kCharges[static_cast<int>(fate)];
    charge(report(*found.first, component,
                  fmt::format("{} {}", describe(ranks_of(found.second)), text)),
           found.second);
    return true;
  }

  /// A launcher ends the other ranks when one dies, often before any has come to wait for it.
  bool find_first_to_end() {
    std::map<ExitCause, Feeds> ended;
    for (const RankCursor& feed : feeds_) {
      const bool is_victim =
          waiting_.contains(&feed) || (feed.heartbeat() != nullptr && feed.heartbeat()->has_failed);
      if (ending_of(feed) == ExitCause::kTerminated || (!is_victim && !feed.is_blind()))
        ended[ending_of(feed)].push_back(&feed);
    }
    const Feeds& terminated = ended[ExitCause::kTerminated];
    for (const auto& [ending, component, text] :
         {std::tuple(ExitCause::kNone, Component::kNode,
                     "ended without a word, as if killed or crashed"),
          std::tuple(ExitCause::kAborted, Component::kUnplaced, "aborted"),
          std::tuple(ExitCause::kClosed, Component::kSoftware, "exited")}) {
      const Feeds& first = ended[ending];
      if (!is_final_ || first.empty()) continue;
      if (first.size() > terminated.size()) return false;
      Finding& finding = report(terminated[0]->heartbeat()->step, "the process", component,
                                fmt::format("{} {}; {} got SIGTERM", describe(ranks_of(first)),
                                            text, describe(ranks_of(terminated))));
      finding.sides = {ranks_of(terminated)};
      charge(finding, first);
      return true;
    }
    return false;
  }

  bool find_deadlock() {
    const auto is_waiting = [&](const RankCursor* feed) { return waiting_.contains(feed); };
    const Wait* first = nullptr;
    for (const Wait& wait : standstill_.waits) {
      if (wait.absent.empty() && is_long(wait)) {
        report(
            wait, Component::kUnplaced,
            fmt::format("{} of the group's members left no log, or never used it", wait.unknown));
        return true;
      }
      if (wait.absent.empty() || !std::ranges::all_of(wait.absent, is_waiting)) return false;
      if (first == nullptr && is_long(wait)) first = &wait;
    }
    if (first == nullptr) return false;
    const Wait& other = *std::ranges::find_if(standstill_.waits, [&](const Wait& wait) {
      return std::ranges::count(wait.waiters, first->absent[0]) != 0;
    });
    report(*first, Component::kSoftware,
           fmt::format("{}, on {}: they wait for each other", text_of(other),
                       directory_.group(other.group).name))
        .sides.push_back(ranks_of(first->absent));
    return true;
  }

  bool find_stuck() {
    const auto wait =
        std::ranges::find_if(standstill_.stuck, [&](const Wait& each) { return is_long(each); });
    if (wait == standstill_.stuck.end()) return false;
    report(*wait, Component::kPath, "all had entered it alike, so the data did not get through");
    return true;
  }

  void note_wait(const Wait& any) {
    const auto root = std::ranges::find_if(standstill_.waits, [&](const Wait& wait) {
      return std::ranges::any_of(wait.absent,
                                 [&](const RankCursor* feed) { return !waiting_.contains(feed); });
    });
    const Wait& wait = root != standstill_.waits.end() ? *root : any;
    const Heartbeat& heartbeat = *longest_waiter(wait).heartbeat();
    if (heartbeat.still_ms < kLeastTimeoutMs || wait.absent.empty()) return;
    wait_so_far = {
        "awaited",
        ranks_of(wait.absent),
        heartbeat.step,
        {},
        0,
        fmt::format("not yet in {}, where {}", site_of(wait.group, wait.visit), text_of(wait))};
  }

  std::span<const RankCursor> feeds_;
  const GlobalNames& directory_;
  bool is_final_;
  WaitForGraph standstill_;
  std::set<const RankCursor*> waiting_;
  std::uint64_t long_ms_ = 60'000;  ///< A living rank may be saving, or evaluating.
};

}  // namespace sdcwatch::detail
