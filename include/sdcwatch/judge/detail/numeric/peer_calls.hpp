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
  void add(std::uint32_t rank, CallDigest call) {
    latest_[rank] = std::max(latest_[rank], call.step);
    if (waiting_ == kMaxWaiting) return;
    ++waiting_;
    List& calls = by_operands_[{call.step, call.operands}];
    calls.emplace_back(rank, std::move(call));
  }

  /// Calls `report(rank, CheckEntry)` for the steps that all of so many `ranks` are past, or for
  /// all steps if the logs `have_ended`. A rank that makes no such call is not waited for long.
  template <class Report>
  void compare_past(std::size_t ranks, bool have_ended, Report&& report) {
    if (by_operands_.empty()) return;
    std::uint64_t least = ~std::uint64_t{0};
    std::uint64_t most = 0;
    for (const auto& latest : latest_) {
      least = std::min(least, latest.second);
      most = std::max(most, latest.second);
    }
    const std::uint64_t end =
        std::max(latest_.size() == ranks ? least : 0, most - std::min(most, kMostStepsApart));
    while (!by_operands_.empty() && (have_ended || by_operands_.begin()->first.first < end)) {
      const auto first = by_operands_.extract(by_operands_.begin());
      waiting_ -= first.mapped().size();
      compare(first.mapped(), report);
    }
  }

 private:
  static constexpr std::size_t kMaxWaiting = 1 << 18;
  static constexpr std::uint64_t kMostStepsApart = 256;

  using List = std::vector<std::pair<std::uint32_t, CallDigest>>;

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

  std::map<std::pair<std::uint64_t, std::uint64_t>, List> by_operands_;  ///< And by the step.
  std::map<std::uint32_t, std::uint64_t> latest_;  ///< The step of each rank's last call.
  std::size_t waiting_ = 0;
};

}  // namespace sdcwatch::detail
