#pragma once

// Traces NaN and Inf to their origin: the one rank that made them before it had received any.

#include <sdcwatch/judge/detail/input/global_names.hpp>
#include <sdcwatch/judge/detail/input/rank_cursor.hpp>
#include <sdcwatch/judge/detail/verdict/findings.hpp>
#include <set>

namespace sdcwatch::detail {

class NonFinite {
 public:
  /// `feeds` is indexed by rank.
  NonFinite(const GlobalNames& directory, FindingSet& episodes,
            const std::vector<const RankCursor*>& feeds)
      : directory_(directory), episodes_(episodes), feeds_(feeds) {}

  /// Takes the non-finite facts of a round.
  void judge(std::vector<const GlobalRecord*> facts) {
    std::sort(facts.begin(), facts.end(), [](const GlobalRecord* a, const GlobalRecord* b) {
      return std::tie(a->label.step, a->label.order, a->rank) <
             std::tie(b->label.step, b->label.order, b->rank);
    });
    learn_masks(facts);
    std::set<std::uint32_t> explained;
    std::vector<const GlobalRecord*> origins;
    std::vector<const GlobalRecord*> overflows;
    const GlobalRecord* first_nan = nullptr;
    for (const GlobalRecord* fact : facts) {
      if (fact->is_aggregate() || (fact->totals.nan_count == 0 && masks_.contains(fact->series())))
        continue;
      const Kind kind = fact->label.kind;
      // In fp16 a forward pass overflows on some batches too, and the scaler skips that step.
      const bool routine = feeds_[fact->rank]->identity().loss_scaling && kind != Kind::kReplica;
      const bool made_here = fact->is_own_work() || kind == Kind::kReplica;
      if (!routine && made_here && fact->totals.nan_count != 0 && first_nan == nullptr)
        first_nan = fact;
      if (explained.insert(fact->rank).second && fact->is_own_work())
        (routine ? overflows : origins).push_back(fact);
    }
    if (overflows.size() == 1) count_overflow(*overflows[0]);

    const GlobalRecord* first = origins.empty() ? first_nan : origins[0];
    if (first == nullptr) return;
    if (run_start_ == kNever || first->step() > run_end_ + 1) {
      run_start_ = first->step();
      run_explained_ = episodes_.explain_odd_numbers_at(run_start_);
      if (!run_explained_ && origins.size() == 1 && feeds_.size() > 1)
        report_origin(*first, "made NaN or Inf before it had received any");
    }
    run_end_ = std::max(run_end_, first->step());
    // Inf on many ranks is an overflow that may pass. NaN on many says little the second time.
    if (first_nan == nullptr || std::exchange(run_explained_, true) ||
        std::exchange(reported_, true))
      return;
    const bool may_be_missed =
        feeds_.size() > 1 && std::ranges::any_of(feeds_, [&](const RankCursor* feed) {
          return feed != nullptr &&
                 is_recent(std::max(feed->last_sampled_step(), feed->last_unscanned_step()),
                           run_start_);
        });
    Finding finding =
        finding_for(*first_nan, may_be_missed ? Component::kUnplaced : Component::kSoftware);
    finding.first_step = static_cast<std::uint64_t>(run_start_);
    finding.detail =
        "NaNs appeared, and on no rank before its peers; look at the data and the model";
    if (may_be_missed)
      finding.detail +=
          "; gradients or collectives were sampled, so the first rank's may have gone unseen";
    episodes_.report(kKey, std::move(finding), run_start_ - 1);
  }

 private:
  static constexpr std::uint64_t kKey = hash_text("non-finite");

  /// A NaN can lie in a weight that few batches use, such as a rare token's, for some steps.
  static bool is_recent(Step unseen, Step now) noexcept {
    constexpr Step kDormantSteps = 64;
    return unseen != kNever && unseen >= now - kDormantSteps;
  }

  [[nodiscard]] Finding finding_for(const GlobalRecord& fact, Component component) const {
    return finding_at(fact, directory_.site(fact), Check::kStatistics, Grade::kSuspicion,
                      component);
  }

  /// A rank is alone only if most of the others' evidence of that step is whole, and its own too.
  void report_origin(const GlobalRecord& fact, std::string_view what) {
    const RankCursor& own = *feeds_[fact.rank];
    const auto witnesses = static_cast<std::size_t>(
        std::count_if(feeds_.begin(), feeds_.end(), [&](const RankCursor* feed) {
          return feed != nullptr && feed != &own && feed->has_whole(fact.step()) &&
                 feed->last_recorded_step() >= fact.step();
        }));
    const bool alone = 2 * witnesses >= feeds_.size() && own.last_blind_step() < fact.step();
    const bool saw_all = !is_recent(own.last_unscanned_step(), fact.step());
    Finding finding = finding_for(fact, alone && saw_all ? Component::kGpu : Component::kUnplaced);
    if (alone) finding.rank = static_cast<int>(fact.rank);
    finding.sides = {{static_cast<int>(fact.rank)}};
    finding.detail = fmt::format("rank {} {}{}", fact.rank, what,
                                 !alone     ? "; evidence is missing, so others may have too"
                                 : !saw_all ? "; not all that it received was scanned"
                                            : ", and no other rank did");
    episodes_.report(kKey, std::move(finding), fact.step() - 1);
    run_explained_ = reported_ = true;
  }

  /// A loss scaler halves its scale at each overflow, so a healthy rank is not alone for long.
  void count_overflow(const GlobalRecord& fact) {
    constexpr Step kInARow = 8;
    if (!streak_ || streak_->rank != fact.rank || fact.step() > streak_end_ + 1) streak_ = fact;
    const bool is_news = std::exchange(streak_end_, fact.step()) != fact.step();
    if (is_news && fact.step() + 1 - streak_->step() == kInARow &&
        !episodes_.explain_odd_numbers_at(streak_->step())) {
      report_origin(*streak_, "overflowed in 8 steps in a row");
    }
  }

  /// A site where several ranks hold Inf at once holds it by design.
  void learn_masks(const std::vector<const GlobalRecord*>& facts) {
    std::map<std::uint64_t, std::uint32_t> first_rank;
    for (const GlobalRecord* fact : facts) {
      if (fact->totals.nan_count != 0 || fact->label.kind != Kind::kActivation ||
          fact->is_aggregate())
        continue;
      if (first_rank.try_emplace(fact->series(), fact->rank).first->second != fact->rank) {
        masks_.insert(fact->series());
      }
    }
  }

  const GlobalNames& directory_;
  FindingSet& episodes_;
  const std::vector<const RankCursor*>& feeds_;
  std::set<std::uint64_t> masks_;
  Step run_start_ = kNever;  ///< The latest run of steps with something non-finite in each.
  Step run_end_ = kNever;
  bool run_explained_ = false;
  bool reported_ = false;
  std::optional<GlobalRecord> streak_;  ///< The first of one rank's overflows in a row.
  Step streak_end_ = kNever;
};

}  // namespace sdcwatch::detail
