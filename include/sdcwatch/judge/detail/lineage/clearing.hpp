#pragma once

// Passes doubts down the tree of attempts and checkpoints. See Note [Lineage].

#include <sdcwatch/judge/detail/lineage/origins.hpp>
#include <sdcwatch/judge/detail/lineage/vouching.hpp>

namespace sdcwatch::detail {

inline bool has_proof(const AttemptVerdict& verdict) {
  const auto is_proof = [](const Finding& finding) {
    return finding.kind == FindingKind::kNumeric && finding.grade == Grade::kProof;
  };
  return std::ranges::any_of(verdict.findings, is_proof) ||
         std::ranges::count(verdict.gaps, "removed_proof", &Gap::kind) != 0;
}

/// A doubt as it bears on some weights.
struct Reason {
  Doubt doubt;
  std::size_t attempt = 0;  ///< Whose doubt it is.
  Step steps = 0;           ///< How many of the weights' steps it doubts.
  bool is_seen = false;     ///< The fault had shown by the time that the weights were saved.
};

/// Whether the weights at one node are cleared.
struct Clearance {
  std::vector<Reason> reasons;         ///< Against them, the gravest first.
  const Decision* decision = nullptr;  ///< One that has overruled others.
};

/// Clears the weights of some attempts of a folder, and of their ancestors.
class Clearing {
 public:
  Clearing(Origins& origins, const std::vector<std::size_t>& attempts) : origins_(origins) {
    for (const std::size_t attempt : attempts) add(attempt);
    find_relatives();
    for (const auto& member : members_) carry_onsets_back(member.first);
    for (const std::size_t attempt : relatives_) carry_onsets_back(attempt);
  }

  /// Other descendants of the members that have run on one of their GPUs, and so may have proven
  /// it.
  [[nodiscard]] const std::set<std::size_t>& relatives() const noexcept { return relatives_; }

  /// The given attempts, their ancestors, and those whose proofs bear on an unknown start.
  [[nodiscard]] std::vector<std::size_t> members() const {
    std::vector<std::size_t> list;
    list.reserve(members_.size());
    for (const auto& member : members_) list.push_back(member.first);
    return list;
  }

  /// The first attempt with a proof that the weights of an unknown start may have come from.
  [[nodiscard]] std::optional<std::size_t> proven_before(std::size_t attempt) {
    const Origin& origin = origins_.of(attempt);
    if (origin.basis != Origin::Basis::kUnknown) return std::nullopt;
    const auto found = std::ranges::find_if(
        origin.possible, [&](std::size_t other) { return has_proof(origins_.verdict(other)); });
    return found != origin.possible.end() ? std::optional(*found) : std::nullopt;
  }

  [[nodiscard]] std::uint64_t id_of_unknown_start(std::size_t attempt) const {
    return mix(hash_text("unknown start"), origins_.who(attempt).run);
  }

  /// What to add to an attempt's steps, so that they count on from the checkpoint that it resumed.
  Step offset(std::size_t attempt) {
    std::optional<Step>& offset = members_.at(attempt).offset;
    if (offset) return *offset;
    offset = 0;
    const Origin& origin = origins_.of(attempt);
    if (origin.parents.empty()) return 0;
    const Node parent = *origin.parents.rbegin();
    const Step missing = parent.step + this->offset(parent.attempt) - origins_.first_step(attempt);
    // An optimizer that was stepped once to make its state counts one too many. A job that counts
    // yet more knows of steps that its parent did not.
    return *(offset = missing >= -1 ? missing : 0);
  }

  /// The doubts about the weights that an attempt started from.
  const Clearance& at_start(std::size_t attempt) {
    std::optional<Clearance>& known = members_.at(attempt).at_start;
    if (known) return *known;
    known.emplace();  // Ends the search, should forged logs make a cycle.
    const Origin& origin = origins_.of(attempt);
    Clearance start = inherited_from(origin.parents);
    if (proven_before(attempt)) {
      const Doubt doubt{
          .id = id_of_unknown_start(attempt),
          .kind = Doubt::Kind::kUnchecked,
          .last_clean = origins_.first_step(attempt) - 1,
          .what = "a start that matches no known checkpoint, after a proof in this folder",
          .until = kNever};
      start.reasons.push_back({doubt, attempt});
    }
    return *(known = std::move(start));
  }

  Clearance at(const Node& node) {
    Clearance all = at_start(node.attempt);
    for (Reason& reason : all.reasons)
      reason.steps += node.step - origins_.first_step(node.attempt);
    const std::size_t inherited = all.reasons.size();
    add_own_reasons(node, all.reasons);
    // After a fault, replicas that never agree again are no matter of logs that end too soon.
    const auto is_fault = [](const Reason& reason) {
      return reason.doubt.kind == Doubt::Kind::kFault;
    };
    const auto own = std::span(all.reasons).subspan(inherited);
    if (std::ranges::any_of(own, is_fault)) {
      for (Reason& reason : own) {
        if (reason.doubt.rests_on_replicas)
          reason.doubt.kind = std::max(reason.doubt.kind, Doubt::Kind::kUnchecked);
      }
    }
    overrule(node, all);
    std::ranges::stable_sort(all.reasons, std::greater{}, [](const Reason& reason) {
      return std::tuple(reason.doubt.kind, reason.is_seen,
                        reason.is_seen ? -reason.steps : reason.steps);
    });
    return all;
  }

  /// The last step that the evidence clears on the way to an attempt's end. It may be an
  /// ancestor's.
  std::optional<Node> last_clean(std::size_t attempt) {
    Member& member = members_.at(attempt);
    if (!std::exchange(member.has_last_clean, true)) member.last_clean = find_last_clean(attempt);
    return member.last_clean;
  }

 private:
  /// Checkpoints that an attempt has loaded after its start.
  struct Reload {
    Step step;
    std::set<Node> parents;
    std::optional<Clearance> clearance{};
  };

  struct Member {
    std::vector<Doubt> doubts;
    std::vector<Reload> reloads{};
    std::optional<Clearance> at_start{};
    std::optional<Step> offset{};
    std::optional<Node> last_clean{};
    bool has_last_clean = false;
  };

  void find_relatives() {
    std::set<std::string> devices;
    for (const auto& member : members_) {
      for (const auto& log : origins_.logs(member.first)) devices.insert(device_of(log->identity));
    }
    const auto is_shared = [&](const auto& log) {
      return devices.contains(device_of(log->identity));
    };
    const auto is_kin = [&](const Node& parent) {
      return members_.contains(parent.attempt) || relatives_.contains(parent.attempt);
    };
    for (std::size_t other = members_.begin()->first; other < origins_.size(); ++other) {
      if (!members_.contains(other) && std::ranges::any_of(origins_.logs(other), is_shared) &&
          std::ranges::any_of(origins_.of(other).parents, is_kin))
        relatives_.insert(other);
    }
  }

  std::optional<Node> find_last_clean(std::size_t attempt) {
    if (at_start(attempt).reasons.empty()) {
      Step last = origins_.verdict(attempt).last_step;
      for (const Doubt& doubt : members_.at(attempt).doubts)
        last = std::min(last, doubt.last_clean);
      if (last >= origins_.first_step(attempt)) return Node{attempt, last};
    }
    std::optional<Node> best;
    for (const Node& parent : origins_.of(attempt).parents) {
      if (parent.attempt >= attempt) continue;
      std::optional<Node> theirs = last_clean(parent.attempt);
      if (!theirs) return std::nullopt;
      if (theirs->attempt == parent.attempt) theirs->step = std::min(theirs->step, parent.step - 1);
      if (!best || theirs->step < best->step) best = theirs;
    }
    const std::optional<std::size_t> proven = proven_before(attempt);
    return proven && *proven < attempt && is_same_job(origins_.who(*proven), origins_.who(attempt))
               ? last_clean(*proven)
               : best;
  }

  void add(std::size_t attempt) {
    if (members_.contains(attempt)) return;
    Member& member = members_[attempt] = {origins_.verdict(attempt).doubts};
    apply_agreements(member.doubts, origins_.history(attempt), origins_.who(attempt).world_size);
    const Origin& origin = origins_.of(attempt);
    for (const Node& parent : origin.parents) add(parent.attempt);
    if (const std::optional<std::size_t> proven = proven_before(attempt)) add(*proven);
    for (const auto& [step, start] : origins_.history(attempt).starts()) {
      if (step == origins_.first_step(attempt)) continue;
      const std::set<Node> loaded = origins_.match(attempt, start).parents;
      member.reloads.push_back({step, loaded});
      for (const Node& parent : loaded) add(parent.attempt);
    }
  }

  /// If a GPU's fault may be older than its attempt, doubts that GPU's last steps in earlier ones.
  void carry_onsets_back(std::size_t attempt) {
    for (const Doubt& doubt : origins_.verdict(attempt).doubts) {
      const Attempt& logs = origins_.logs(attempt);
      const auto faulty = std::ranges::find_if(logs, [&](const auto& log) {
        return std::cmp_equal(log->identity.rank, doubt.gpu_of_rank);
      });
      if (faulty == logs.end()) continue;
      const auto is_same_gpu = [device = device_of((*faulty)->identity)](const auto& log) {
        return device_of(log->identity) == device;
      };
      Step reach = origins_.first_step(attempt) - 1 - doubt.last_clean;
      for (auto at = members_.lower_bound(attempt); reach > 0 && at != members_.begin();) {
        auto& [earlier, member] = *--at;
        const Step last = origins_.verdict(earlier).last_step;
        if (last == kNever || std::ranges::none_of(origins_.logs(earlier), is_same_gpu)) continue;
        member.doubts.push_back({.id = doubt.id,
                                 .last_clean = last - reach,
                                 .what = doubt.what + " in a later attempt on the same GPU",
                                 .until = last});
        reach -= last - origins_.first_step(earlier) + 1;
      }
    }
  }

  /// A checkpoint whose last steps could not be checked before its job was killed is no worse a
  /// start than any from outside the folder, so that doubt ends here.
  Clearance inherited_from(const std::set<Node>& parents) {
    Clearance all;
    for (const Node& parent : parents) {
      Clearance one = at(parent);
      std::erase_if(one.reasons, [&](const Reason& reason) {
        return reason.doubt.kind == Doubt::Kind::kUnfinished ||
               std::ranges::any_of(all.reasons, [&](const Reason& known) {
                 return known.doubt.id == reason.doubt.id && known.attempt == reason.attempt;
               });
      });
      std::ranges::move(one.reasons, std::back_inserter(all.reasons));
      if (one.decision != nullptr) all.decision = one.decision;
    }
    return all;
  }

  void add_own_reasons(const Node& node, std::vector<Reason>& reasons) {
    const AttemptVerdict& verdict = origins_.verdict(node.attempt);
    const auto& boundaries = origins_.history(node.attempt).boundaries();
    const auto boundary = boundaries.find(node.step);
    const auto index = static_cast<std::size_t>(node.version);
    const SavedVersion* version =
        boundary != boundaries.end() && index < boundary->second.versions.size()
            ? &boundary->second.versions[index]
            : nullptr;
    const Step first = origins_.first_step(node.attempt);
    const bool is_saved = std::ranges::binary_search(
        origins_.parts(node.attempt), static_cast<std::uint64_t>(node.step), {},
        [](const SavedPart& part) { return part.last.step; });
    for (const Doubt& doubt : members_.at(node.attempt).doubts) {
      const bool is_fault = doubt.kind == Doubt::Kind::kFault;
      const Step steps = node.step - 1 - std::max(doubt.last_clean, first - 1);
      // Without the weights at the save, a replica may have been damaged before it.
      const bool is_in_next_step =
          is_fault && steps == 0 && is_saved &&
          (version != nullptr ? may_precede_save(doubt, boundary->second, *version)
                              : doubt.check == Check::kReplica || !verdict.has_ended_a_step);
      if (steps > 0 || is_in_next_step)
        reasons.push_back({doubt, node.attempt, steps,
                           is_fault && doubt.seen_at != kNever && doubt.seen_at < node.step});
    }
    if (version != nullptr) {
      if (const std::optional<Doubt> doubt =
              doubt_at_save(boundary->second, *version, node.step, verdict))
        reasons.push_back({*doubt, node.attempt, 0, doubt->kind == Doubt::Kind::kFault});
    }
    for (Reload& reload : members_.at(node.attempt).reloads) {
      if (reload.step > node.step) break;
      if (!reload.clearance) {
        reload.clearance.emplace();  // Ends the search, should forged logs make a cycle.
        reload.clearance = inherited_from(reload.parents);
      }
      reasons.insert(reasons.end(), reload.clearance->reasons.begin(),
                     reload.clearance->reasons.end());
    }
  }

  /// A decision covers its checkpoint, and the later ones of that attempt if the cause was over.
  void overrule(const Node& node, Clearance& all) const {
    for (const auto& entry : origins_.decisions()) {
      const Decision& decision = entry.second;
      const auto step = static_cast<Step>(decision.step);
      const auto has_saved_it = [&](const auto& log) { return log->identity.run == decision.run; };
      if (step > node.step || std::ranges::none_of(origins_.logs(node.attempt), has_saved_it))
        continue;
      const auto is_overruled = [&](const Reason& reason) {
        return std::ranges::count(decision.overruled, reason.doubt.id) != 0 &&
               (step == node.step || reason.attempt != node.attempt || reason.doubt.until < step);
      };
      if (std::erase_if(all.reasons, is_overruled) != 0) all.decision = &decision;
    }
  }

  Origins& origins_;
  std::map<std::size_t, Member> members_;
  std::set<std::size_t> relatives_;
};

}  // namespace sdcwatch::detail
