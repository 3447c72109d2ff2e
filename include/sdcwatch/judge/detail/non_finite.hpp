#pragma once

// Traces NaN and Inf to their origin: the one rank that made them before it had received any.

#include <sdcwatch/judge/detail/directory.hpp>
#include <sdcwatch/judge/detail/episodes.hpp>
#include <set>

namespace sdcwatch::detail {

class NonFinite {
 public:
  NonFinite(const Directory& directory, Episodes& episodes)
      : directory_(directory), episodes_(episodes) {}

  /// `facts` are a round's non-finite ones. `witnesses` ranks recorded work of their own in it.
  void judge(std::vector<const Fact*> facts, std::size_t witnesses, bool loss_scaling) {
    std::sort(facts.begin(), facts.end(), [](const Fact* a, const Fact* b) {
      return std::tie(a->label.step, a->label.order, a->rank) <
             std::tie(b->label.step, b->label.order, b->rank);
    });
    learn_masks(facts);
    std::set<std::uint32_t> explained;
    std::vector<const Fact*> origins;
    const Fact* first_nan = nullptr;
    for (const Fact* fact : facts) {
      if (fact->is_fold() || (fact->totals.nan_count == 0 && masks_.contains(fact->series())))
        continue;
      const Kind kind = fact->label.kind;
      const bool overflow = loss_scaling && kind != Kind::kActivation && kind != Kind::kReplica;
      const bool counts = !overflow && (fact->is_own_work() || kind == Kind::kReplica);
      if (counts && fact->totals.nan_count != 0 && first_nan == nullptr) first_nan = fact;
      if (explained.insert(fact->rank).second && counts && fact->is_own_work())
        origins.push_back(fact);
    }
    const Fact* first = origins.empty() ? first_nan : origins[0];
    if (first == nullptr) return;
    const bool goes_on = last_seen_ != kNever && first->step() <= last_seen_ + 1;
    last_seen_ = std::max(last_seen_, first->step());
    if (goes_on || std::any_of(facts.begin(), facts.end(), [&](const Fact* fact) {
          return episodes_.taint_of(fact->rank, first->step() - 1) != nullptr;
        })) {
      reported_ = reported_ || !goes_on;
      return;
    }

    const bool alone = origins.size() == 1 && witnesses > 1;
    // Inf on many ranks at once is an overflow or a mask. NaN on many says little the second time.
    if (!alone && (first_nan == nullptr || reported_)) return;
    reported_ = true;
    if (!alone) first = first_nan;
    Finding finding = finding_at(*first, directory_.site(*first), Check::kStatistics,
                                 Grade::kSuspicion, alone ? Component::kGpu : Component::kSoftware);
    if (alone) {
      finding.rank = static_cast<int>(first->rank);
      finding.sides = {{*finding.rank}};
      finding.detail =
          fmt::format("rank {} alone made {} NaN and {} Inf, before it had received any",
                      first->rank, first->totals.nan_count, first->totals.inf_count);
    } else {
      finding.detail =
          "NaNs appeared, and on no rank before its peers; look at the data and the model";
    }
    episodes_.report(hash_text("non-finite"), std::move(finding), first->step() - 1);
  }

 private:
  /// A site where several ranks hold Inf at once holds it by design.
  void learn_masks(const std::vector<const Fact*>& facts) {
    std::map<std::uint64_t, std::uint32_t> first_rank;
    for (const Fact* fact : facts) {
      if (fact->totals.nan_count != 0 || fact->label.kind != Kind::kActivation || fact->is_fold())
        continue;
      if (first_rank.try_emplace(fact->series(), fact->rank).first->second != fact->rank) {
        masks_.insert(fact->series());
      }
    }
  }

  const Directory& directory_;
  Episodes& episodes_;
  std::set<std::uint64_t> masks_;
  Step last_seen_ = kNever;
  bool reported_ = false;
};

}  // namespace sdcwatch::detail
