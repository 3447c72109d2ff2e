#pragma once

#include <algorithm>
#include <map>
#include <sdcwatch/evidence/check_entry.hpp>
#include <vector>

namespace sdcwatch::detail {

/// Compares the results of calls that several ranks have made on the same bytes, as those of a
/// tensor-parallel group do. It takes three to name one. See Note [Twins].
class PeerCalls {
 public:
  void add(std::uint32_t rank, CallDigest call, std::uint64_t round) {
    if (waiting_ == kMaxWaiting) return;
    ++waiting_;
    Calls& calls = by_operands_[{call.step, call.operands}];
    calls.round = round;
    calls.list.emplace_back(rank, std::move(call));
  }

  /// Calls `report(rank, CheckEntry)` for those of which none has come since `round`.
  template <class Report>
  void compare_up_to(std::uint64_t round, Report&& report) {
    std::erase_if(by_operands_, [&](const auto& entry) {
      if (entry.second.round > round) return false;
      waiting_ -= entry.second.list.size();
      compare(entry.second.list, report);
      return true;
    });
  }

 private:
  static constexpr std::size_t kMaxWaiting = 1 << 18;

  using List = std::vector<std::pair<std::uint32_t, CallDigest>>;
  struct Calls {
    std::uint64_t round = 0;
    List list;
  };

  template <class Report>
  static void compare(const List& list, Report& report) {
    // A rank may make the same call twice, and still has one vote.
    std::map<std::uint32_t, const CallDigest*> by_rank;
    for (const auto& [rank, call] : list) by_rank.try_emplace(rank, &call);
    if (by_rank.size() < 3) return;
    std::map<std::uint64_t, std::size_t> votes;
    for (const auto& each : by_rank) ++votes[each.second->result];
    const auto most =
        std::ranges::max_element(votes, {}, [](const auto& vote) { return vote.second; });
    if (2 * most->second <= by_rank.size()) return;
    for (const auto& [rank, call] : by_rank) {
      const std::uint64_t key = mix(call->op_key, CheckMethod::kPeers);
      const bool agrees = call->result == most->first;
      report(rank, CheckEntry{.step = call->step,
                              .signature = key,
                              .op_key = key,
                              .method = CheckMethod::kPeers,
                              .outcome = agrees ? CheckOutcome::kAgreed : CheckOutcome::kRepeatable,
                              .is_conclusive = true,
                              .reached_job = true,
                              .site = call->site,
                              .checks_per_step = call->checks_per_step});
    }
  }

  std::map<std::pair<std::uint64_t, std::uint64_t>, Calls> by_operands_;  ///< And by the step.
  std::size_t waiting_ = 0;
};

}  // namespace sdcwatch::detail
