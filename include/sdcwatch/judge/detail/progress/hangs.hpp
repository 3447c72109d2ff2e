#pragma once

// Says why a job is stuck or dead. A rank that waits is a victim, so the diagnosis follows the
// waits to a rank that waits for nobody. docs/judge.md lists the cases.

#include <sdcwatch/judge/detail/attempt_check.hpp>
#include <sdcwatch/judge/detail/progress/wait_for_graph.hpp>

namespace sdcwatch::detail {

/// The diagnosis from the logs' last heartbeats. The constructor computes it, into the public
/// members.
class HangDiagnosis {
 public:
  /// All logs must have been read to their ends. Until the attempt is finished, more heartbeats may
  /// still come.
  explicit HangDiagnosis(const AttemptState& state) : state_(state) {
    std::erase_if(graph_.waits, [](const Wait& wait) { return has_moved_on(wait); });
    for (const Wait& wait : graph_.waits) waiting_.insert(wait.waiters.begin(), wait.waiters.end());
    for (const RankCursor& cursor : state.cursors)
      hang_after_ms_ = std::max(hang_after_ms_, 2 * cursor.longest_stall_ms());
    // Each reports and returns true if it applies. An earlier cause explains the later ones.
    static_cast<void>(find_mismatch() || find_absent() || find_first_to_end() || find_deadlock() ||
                      find_stuck());
    if (!episode && !graph_.waits.empty()) note_wait(graph_.waits[0]);
  }

  std::optional<FindingSet::Episode> episode;
  std::optional<Gap> wait_so_far;  ///< A wait that is still too short to be called a hang.

 private:
  using Wait = WaitForGraph::Wait;
  using Cursors = std::vector<const RankCursor*>;

  /// Why a rank that others wait for has not come. An earlier cause may explain a later one.
  enum class AbsenceCause : std::uint8_t { kSilent, kAborted, kStuckGpu, kStuck, kExited };

  static constexpr std::uint64_t kMinTimeoutMs = 1000;

  static ExitCause exit_cause_of(const RankCursor& cursor) noexcept {
    return cursor.closed()                 ? ExitCause::kClosed
           : cursor.heartbeat() != nullptr ? cursor.heartbeat()->ending
                                           : ExitCause::kNone;
  }

  static std::vector<int> ranks_of(const Cursors& cursors) {
    std::set<int> ranks;
    for (const RankCursor* cursor : cursors)
      ranks.insert(static_cast<int>(cursor->identity().rank));
    return {ranks.begin(), ranks.end()};
  }

  static const RankCursor& longest_waiter(const Wait& wait) {
    return *std::ranges::max(
        wait.waiters, {}, [](const RankCursor* cursor) { return cursor->heartbeat()->still_ms; });
  }

  /// Whether an absent rank is training on, as when a spare rank waits at the job's last barrier.
  static bool has_moved_on(const Wait& wait) {
    const auto step = static_cast<Step>(longest_waiter(wait).heartbeat()->step);
    return std::ranges::any_of(wait.absent, [&](const RankCursor* cursor) {
      return cursor->heartbeat() == nullptr && cursor->last_ended_step() > step + 2;
    });
  }

  /// Whether the rank's wait ended in a timeout. A watchdog ends a process with SIGABRT.
  static bool has_given_up(const RankCursor& cursor) noexcept {
    return cursor.heartbeat()->has_failed || cursor.heartbeat()->ending == ExitCause::kAborted;
  }

  /// Whether at least half of the waiting ranks have given up.
  [[nodiscard]] bool has_failed(const Wait& wait) const {
    const auto failed = std::ranges::count_if(
        wait.waiters, [](const RankCursor* cursor) { return has_given_up(*cursor); });
    return state_.is_finished && 2 * failed >= std::ssize(wait.waiters);
  }

  /// Whether the wait counts as a hang.
  [[nodiscard]] bool is_long(const Wait& wait) const {
    const std::uint64_t waited = longest_waiter(wait).heartbeat()->still_ms;
    const bool is_saving = std::ranges::any_of(wait.absent, &RankCursor::is_saving);
    return (waited >= hang_after_ms_ && !is_saving) ||
           (waited >= kMinTimeoutMs && has_failed(wait));
  }

  /// Whether the rank of `cursor`, if alive, would have written another heartbeat by now.
  static bool is_overdue(const RankCursor& cursor, const RankCursor& waiter) {
    const Heartbeat& theirs = *waiter.heartbeat();
    const std::uint64_t due = std::max(
        theirs.patience_ms,
        cursor.heartbeat() != nullptr ? Heartbeat::next_after(cursor.heartbeat()->idle_ms) : 0);
    // In the first step, each rank counts from its own start. A wrong clock only delays the
    // finding.
    const std::uint64_t own_start = cursor.identity().started_ns;
    const std::uint64_t head_start = own_start - std::min(own_start, waiter.identity().started_ns);
    return theirs.idle_ms >= Heartbeat::next_after(due) +
                                 (waiter.last_ended_step() == kNever ? head_start / 1'000'000 : 0);
  }

  /// Empty if the rank is a victim too, or if it is too early to tell.
  [[nodiscard]] std::optional<AbsenceCause> cause_of(const RankCursor& cursor,
                                                     const Wait& wait) const {
    const ExitCause ending = exit_cause_of(cursor);
    const Heartbeat* heartbeat = cursor.heartbeat();
    if (heartbeat != nullptr && heartbeat->has_failed) return std::nullopt;
    if (ending == ExitCause::kAborted) return AbsenceCause::kAborted;
    if (ending == ExitCause::kNone && !cursor.may_lack_tail() &&
        (is_overdue(cursor, longest_waiter(wait)) || (heartbeat == nullptr && has_failed(wait)))) {
      return AbsenceCause::kSilent;
    }
    const bool was_stuck =
        heartbeat != nullptr && heartbeat->still_ms >= kMinTimeoutMs && wait.is_by_gpu;
    if (ending == ExitCause::kClosed && !was_stuck && (has_failed(wait) || is_long(wait)))
      return AbsenceCause::kExited;
    if (heartbeat == nullptr || !is_long(wait)) return std::nullopt;
    return wait.is_by_gpu ? AbsenceCause::kStuckGpu : AbsenceCause::kStuck;
  }

  static std::string text_of(const CollectiveState& call) {
    if (call.operation == Operation::kAllReduce && call.count == 0) return "barrier";
    const bool has_peer = call.operation == Operation::kReduce ||
                          call.operation == Operation::kBroadcast ||
                          (is_piecewise(call.operation) && call.operation != Operation::kAllToAll);
    return fmt::format("{} of {} {}{}", name_of(call.operation), call.count, name_of(call.dtype),
                       has_peer ? fmt::format(" with member {}", call.peer) : "");
  }

  [[nodiscard]] std::string site_of(std::uint64_t group, const CollectiveState& call) const {
    const std::string& name = state_.names.group(group).name;
    return call.is_message() ? fmt::format("a message on {}", name)
                             : fmt::format("collective {} of {}", call.sequence, name);
  }

  static std::string text_of(const Wait& wait) {
    return fmt::format("{} waited {:.0f} s in {}", describe(ranks_of(wait.waiters)),
                       static_cast<double>(longest_waiter(wait).heartbeat()->still_ms) / 1000,
                       text_of(wait.call));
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
        report(longest_waiter(wait).heartbeat()->step, site_of(wait.group, wait.call), component,
               fmt::format("{}; {}", text_of(wait), why));
    finding.sides = {ranks_of(wait.waiters)};
    return finding;
  }

  /// Names the culprits in the finding. Several ranks are charged only if they share a node.
  static void charge(Finding& finding, const Cursors& culprits) {
    const std::vector<int> ranks = ranks_of(culprits);
    const bool is_one_node = std::ranges::all_of(culprits, [&](const RankCursor* cursor) {
      return cursor->identity().node_id == culprits[0]->identity().node_id;
    });
    finding.sides.push_back(ranks);
    if (ranks.size() > 1 && finding.component != Component::kSoftware)
      finding.component = is_one_node ? Component::kNode : Component::kUnplaced;
    if (ranks.size() == 1 || finding.component == Component::kNode) finding.rank = ranks[0];
  }

  /// Ranks made different calls as the same collective.
  bool find_mismatch() {
    if (graph_.mismatches.empty()) return false;
    const auto& [group, sides] = graph_.mismatches[0];
    constexpr std::size_t kMaxShown = 4;
    std::string detail;
    for (std::size_t i = 0; i < std::min(sides.size(), kMaxShown); ++i)
      detail += fmt::format("{}{} entered {}", i == 0 ? "" : ", but ", describe(sides[i].second),
                            text_of(sides[i].first));
    const RankCursor* first = state_.by_rank[static_cast<std::size_t>(sides[0].second[0])];
    Finding& finding = report(first->heartbeat()->step, site_of(group, sides[0].first),
                              Component::kSoftware, detail);
    finding.grade = Grade::kProof;
    for (const auto& [call, ranks] : sides) finding.sides.push_back(ranks);
    if (is_one_against_rest(finding.sides, 0)) finding.rank = finding.sides[1][0];
    return true;
  }

  /// Ranks wait for a rank that is not itself waiting.
  bool find_absent() {
    std::map<AbsenceCause, std::pair<const Wait*, Cursors>> by_cause;
    for (const Wait& wait : graph_.waits) {
      for (const RankCursor* cursor : wait.absent) {
        const std::optional<AbsenceCause> cause =
            waiting_.contains(cursor) ? std::nullopt : cause_of(*cursor, wait);
        if (cause)
          by_cause.try_emplace(*cause, &wait, Cursors()).first->second.second.push_back(cursor);
      }
    }
    if (by_cause.empty()) return false;
    constexpr std::pair<Component, const char*> kCharges[] = {
        {Component::kNode, "fell silent: killed, stopped, or cut off with its node"},
        {Component::kUnplaced, "aborted before entering it"},
        {Component::kGpu, "issued it, but the GPU never got that far"},
        {Component::kUnplaced, "never entered it, though alive"},
        {Component::kSoftware, "exited without entering it"}};
    const auto& [cause, found] = *by_cause.begin();
    const auto& [component, text] = kCharges[static_cast<int>(cause)];
    charge(report(*found.first, component,
                  fmt::format("{} {}", describe(ranks_of(found.second)), text)),
           found.second);
    return true;
  }

  /// One rank ended, and the launcher sent SIGTERM to the others before any came to wait for it.
  bool find_first_to_end() {
    std::map<ExitCause, Cursors> ended;
    for (const RankCursor& cursor : state_.cursors) {
      const bool is_victim = waiting_.contains(&cursor) ||
                             (cursor.heartbeat() != nullptr && cursor.heartbeat()->has_failed);
      if (exit_cause_of(cursor) == ExitCause::kTerminated ||
          (!is_victim && !cursor.may_lack_tail()))
        ended[exit_cause_of(cursor)].push_back(&cursor);
    }
    const Cursors& terminated = ended[ExitCause::kTerminated];
    for (const auto& [ending, component, text] :
         {std::tuple(ExitCause::kNone, Component::kNode,
                     "ended without closing its log, as if killed or crashed"),
          std::tuple(ExitCause::kAborted, Component::kUnplaced, "aborted"),
          std::tuple(ExitCause::kClosed, Component::kSoftware, "exited")}) {
      const Cursors& first = ended[ending];
      if (!state_.is_finished || first.empty()) continue;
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

  /// Every absent rank is itself waiting, or is unknown.
  bool find_deadlock() {
    const auto is_waiting = [&](const RankCursor* cursor) { return waiting_.contains(cursor); };
    const Wait* first = nullptr;
    for (const Wait& wait : graph_.waits) {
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
    const Wait& other = *std::ranges::find_if(graph_.waits, [&](const Wait& wait) {
      return std::ranges::count(wait.waiters, first->absent[0]) != 0;
    });
    report(*first, Component::kSoftware,
           fmt::format("{}, on {}: they wait for each other", text_of(other),
                       state_.names.group(other.group).name))
        .sides.push_back(ranks_of(first->absent));
    return true;
  }

  /// All members are inside the same collective.
  bool find_stuck() {
    const auto wait =
        std::ranges::find_if(graph_.stuck, [&](const Wait& each) { return is_long(each); });
    if (wait == graph_.stuck.end()) return false;
    report(*wait, Component::kPath,
           "all members had made the same call, so the data did not get through");
    return true;
  }

  /// Sets `wait_so_far`. It prefers a wait for a rank that is not itself waiting.
  void note_wait(const Wait& any) {
    const auto root = std::ranges::find_if(graph_.waits, [&](const Wait& wait) {
      return std::ranges::any_of(
          wait.absent, [&](const RankCursor* cursor) { return !waiting_.contains(cursor); });
    });
    const Wait& wait = root != graph_.waits.end() ? *root : any;
    const Heartbeat& heartbeat = *longest_waiter(wait).heartbeat();
    if (heartbeat.still_ms < kMinTimeoutMs || wait.absent.empty()) return;
    wait_so_far = {
        "awaited",
        ranks_of(wait.absent),
        heartbeat.step,
        {},
        0,
        fmt::format("not yet in {}, where {}", site_of(wait.group, wait.call), text_of(wait))};
  }

  const AttemptState& state_;
  WaitForGraph graph_{state_.cursors, state_.names};
  std::set<const RankCursor*> waiting_;
  std::uint64_t hang_after_ms_ = 60'000;  ///< A living rank may be saving, or evaluating.
};

/// Diagnoses the job afresh whenever it is asked, so a hang is withdrawn if the job goes on.
class HangCheck final : public AttemptCheck {
 public:
  using AttemptCheck::AttemptCheck;

  void add_episodes(std::vector<FindingSet::Episode>& all) const override {
    if (const auto found = diagnose(); found && found->episode) all.push_back(*found->episode);
  }

  void add_to(AttemptVerdict& verdict) const override {
    if (const auto found = diagnose(); found && found->wait_so_far)
      verdict.gaps.push_back(*found->wait_so_far);
  }

 private:
  /// Empty while a log has more to read, or if no log ends in a heartbeat.
  [[nodiscard]] std::optional<HangDiagnosis> diagnose() const {
    if (!std::ranges::all_of(cursors_, &RankCursor::is_at_end) ||
        std::ranges::none_of(cursors_, &RankCursor::heartbeat))
      return std::nullopt;
    return HangDiagnosis(state_);
  }
};

}  // namespace sdcwatch::detail
