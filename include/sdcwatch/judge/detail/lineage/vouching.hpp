#pragma once

// Weighs what the ranks have said of their weights at a save. That never makes a finding, since a
// script may change the weights on one rank in order to save them.

#include <sdcwatch/judge/detail/verdict/attempt_verdict.hpp>

namespace sdcwatch::detail {

/// Whether all replicas of all ranks were equal, and sound.
inline bool all_agree(const Boundary& boundary, std::uint32_t world_size) {
  const auto agree = [](const auto& group) {
    return std::ranges::any_of(group.second.holders, [&](const auto& digest) {
      return digest.second.count == group.second.size;
    });
  };
  return boundary.reporters.count == world_size && !boundary.copies.empty() &&
         std::ranges::none_of(boundary.versions, &SavedVersion::has_new_non_finite) &&
         std::ranges::all_of(boundary.copies, agree);
}

/// Whether each digest that was saved is that of at least so many ranks.
inline bool is_held_by(const SavedCopies& saved, const Copies& copies, std::uint32_t ranks) {
  return std::ranges::all_of(saved.digests, [&](std::uint64_t digest) {
    return copies.holders.at(digest).count >= ranks;
  });
}

/// Whether the saved state is that of all members, or is still the one that the last step compared.
inline bool is_vouched_for(const SavedCopies& saved, const Copies& copies) {
  return is_held_by(saved, copies, copies.size) || saved.at_rest == std::set{AtRest::kUnchanged};
}

/// Replicas take turns in ordinary steps, so their last agreement may be some steps old. This moves
/// the doubts that rest on it forward, to the last save or pause at which all of them agreed.
inline void apply_agreements(std::vector<Doubt>& doubts, const History& history,
                             std::uint32_t world_size) {
  for (const auto& [step, boundary] : history.boundaries()) {
    if (!all_agree(boundary, world_size)) continue;
    for (Doubt& doubt : doubts) {
      if (doubt.rests_on_replicas && (doubt.kind != Doubt::Kind::kFault || step <= doubt.seen_at))
        doubt.clear_up_to(step - 1);
    }
  }
}

/// What is wrong with a version that was saved before `step`, if anything.
inline std::optional<Doubt> doubt_at_save(const Boundary& boundary, const SavedVersion& version,
                                          Step step, const AttemptVerdict& verdict) {
  std::optional<Doubt> worst;
  const auto raise = [&](Doubt::Kind kind, std::string_view what) {
    if (!worst || kind > worst->kind)
      worst = {mix(hash_text(what), step), kind, step - 2, std::string(what), kNever, step - 1};
  };
  if (version.has_new_non_finite)
    raise(Doubt::Kind::kFault, "the weights held NaN or Inf when they were saved");
  // Damage to state that persists would have shown in a later agreement.
  const bool has_agreed_since =
      verdict.replicas_agreed != kForever && verdict.replicas_agreed >= step;
  for (const auto& [key, saved] : version.copies) {
    const Copies& copies = boundary.copies.at(key);
    const bool is_derived = key.second;
    if (is_vouched_for(saved, copies) || (has_agreed_since && !is_derived)) continue;
    // In a pause, a rank may still be gathering its derived weights. So savers are held to each
    // other.
    const RankCount& others =
        is_derived && saved.savers.count > 1 ? saved.savers : copies.reporters;
    if (!is_held_by(saved, copies, others.count)) {
      raise(Doubt::Kind::kFault, "the replicas differed when it was saved");
    } else if (saved.at_rest.contains(AtRest::kChanged)) {
      raise(Doubt::Kind::kUnchecked,
            "the state changed between the last step and the save, and the replicas have not "
            "agreed since");
    } else if (!is_derived) {
      raise(Doubt::Kind::kUnfinished, "not all replicas were compared at the save or after it");
    }
  }
  return worst;
}

/// Whether a fault that was first seen in the step after a save may have come before that save.
inline bool may_precede_save(const Doubt& doubt, const Boundary& boundary,
                             const SavedVersion& version) {
  if (doubt.check != Check::kReplica) return version.is_step_begun;
  return version.copies.empty() || !std::ranges::all_of(version.copies, [&](const auto& each) {
           return is_vouched_for(each.second, boundary.copies.at(each.first));
         });
}

}  // namespace sdcwatch::detail
