#pragma once

// Note [Lineage]
//
// Jobs keep neither their ids nor their step counts across restarts, so neither says which weights
// an attempt has trained. Each rank therefore logs a fingerprint of its weights when it starts and
// when it saves, and the files that it has loaded. This file matches each start with a save. That
// makes a tree of attempts and checkpoints, and clearing.hpp passes doubts down the tree.

#include <functional>
#include <sdcwatch/evidence/attempts.hpp>
#include <sdcwatch/evidence/decision.hpp>
#include <sdcwatch/evidence/journal.hpp>
#include <sdcwatch/judge/detail/verdict/attempt_verdict.hpp>

namespace sdcwatch::detail {

/// An attempt's weights before one of its steps.
struct Node {
  std::size_t attempt = 0;
  Step step = 0;
  int version = 0;  ///< As in `SavedPart`.

  friend auto operator<=>(const Node&, const Node&) = default;
};

/// Where an attempt's weights came from.
struct Origin {
  enum class Basis : std::uint8_t {
    kFresh,  ///< They match no checkpoint, and nothing suggests that the attempt resumed.
    kContent,
    kFile,      ///< It loaded a known file, but its weights differ, as after resharding or a cast.
    kStep,      ///< Its logs do not say what it started from, so its first step must.
    kAccepted,  ///< It loaded a file that no watched job has saved, and an operator has accepted.
    kUnknown,   ///< It resumed, from weights that match no checkpoint.
  };

  Basis basis = Basis::kFresh;
  std::set<Node> parents{};  ///< Where several fit, it has the doubts of all.
  /// Without parents: the earlier attempts from which the weights may yet have come.
  std::vector<std::size_t> possible{};
  std::string path{};  ///< A file that it loaded.
};

constexpr std::string_view name_of(Origin::Basis basis) noexcept {
  constexpr std::string_view kNames[] = {"fresh", "content", "file", "step", "accepted", "unknown"};
  return kNames[static_cast<int>(basis)];
}

/// Whether two attempts are known to be of one job, or else neither has a name.
inline bool is_same_job(const Identity& a, const Identity& b) noexcept {
  return a.job_id == b.job_id || (!a.job_name.empty() && a.job_name == b.job_name);
}

/// Whether a loaded file is `saved`, or is in that folder, and has not been written since.
inline bool is_same_file(const std::string& path, const FileStamp& stamp,
                         const std::string& saved_path, const FileStamp& saved) {
  if (!is_within(path, saved_path)) return false;
  if (saved.modified_ns == 0) return true;
  return path == saved_path ? stamp.is_unchanged_since(saved)
                            : stamp.modified_ns <= saved.modified_ns;
}

/// Finds the origins of the attempts in a folder, as they are asked for. It reads their journals,
/// and has an attempt judged only if that has none.
class Origins {
 public:
  using VerdictOf = std::function<const AttemptVerdict&(std::size_t attempt)>;

  /// `attempts` come oldest first.
  Origins(const std::vector<Attempt>& attempts, VerdictOf verdict_of,
          const std::map<std::string, Decision>& decisions)
      : attempts_(attempts), verdict_of_(std::move(verdict_of)), decisions_(decisions) {}

  [[nodiscard]] std::size_t size() const noexcept { return attempts_.size(); }
  [[nodiscard]] const Attempt& logs(std::size_t attempt) const { return attempts_[attempt]; }
  [[nodiscard]] const Identity& who(std::size_t attempt) const {
    return attempts_[attempt][0]->identity;
  }
  [[nodiscard]] const AttemptVerdict& verdict(std::size_t attempt) const {
    return verdict_of_(attempt);
  }
  [[nodiscard]] const std::map<std::string, Decision>& decisions() const noexcept {
    return decisions_;
  }
  [[nodiscard]] const History& history(std::size_t attempt) { return known(attempt).history; }
  [[nodiscard]] const std::vector<SavedPart>& parts(std::size_t attempt) {
    return known(attempt).parts;
  }

  [[nodiscard]] Step first_step(std::size_t attempt) const {
    if (has_journal(attempt)) return static_cast<Step>(who(attempt).first_step);
    const Step step = verdict(attempt).resumed_at;
    return step == kForever ? 0 : step;
  }

  const Origin& of(std::size_t attempt) {
    if (const auto found = origins_.find(attempt); found != origins_.end()) return found->second;
    origins_[attempt];  // Ends the search, should forged logs make a cycle.
    return origins_[attempt] = find_origin(attempt);
  }

  /// Whether the attempt itself has saved a file.
  [[nodiscard]] bool has_saved(std::size_t attempt, const std::string& path,
                               const FileStamp& stamp) {
    return !saves_of(path, stamp, attempt, attempt + 1).empty();
  }

  /// The checkpoints of other attempts that a start has taken its weights from.
  Origin match(std::size_t attempt, const Start& start) {
    Origin origin = match_among(0, attempt, start, true);
    // A clock that is behind can put a restart before the attempt that it resumes. Paths do not
    // count there, since the attempt's own descendants save to them too.
    const bool has_resumed = !start.loaded.empty() || first_step(attempt) != 0;
    if (origin.parents.empty() && has_resumed)
      origin = match_among(attempt + 1, attempts_.size(), start, false);
    return origin;
  }

 private:
  struct Known {
    History history;
    std::vector<SavedPart> parts;
    std::multimap<std::string_view, const SavedPart*> by_path{};
    std::multimap<std::uint64_t, const SavedPart*> by_sample{};
  };

  [[nodiscard]] bool has_journal(std::size_t attempt) const {
    return std::ranges::all_of(attempts_[attempt],
                               [](const auto& log) { return !log->journal.empty(); });
  }

  const Known& known(std::size_t attempt) {
    if (const auto found = known_.find(attempt); found != known_.end()) return found->second;
    History history = has_journal(attempt) ? History() : verdict(attempt).history;
    for (const auto& log : attempts_[attempt]) {
      read_journal(log->journal, [&](Entry& entry) {
        if (auto* save = std::get_if<CheckpointEntry>(&entry))
          history.add(log->identity.rank, std::move(*save));
        if (const auto* weights = std::get_if<WeightsEntry>(&entry))
          history.add(log->identity.rank, *weights);
      });
    }
    std::vector<SavedPart> parts = history.parts();
    Known& all = known_[attempt] = {std::move(history), std::move(parts)};
    for (const SavedPart& part : all.parts) {
      all.by_path.emplace(part.last.path, &part);
      if (part.last.stamp.sample != 0) all.by_sample.emplace(part.last.stamp.sample, &part);
    }
    return all;
  }

  Origin match_among(std::size_t first, std::size_t end, const Start& start, bool by_path) {
    std::set<Node> by_content;
    for (std::size_t other = first; other < end && !start.fingerprints.empty(); ++other) {
      if (attempts_[other][0]->journal.empty()) continue;
      for (const auto& [step, boundary] : history(other).boundaries()) {
        for (const auto& [fingerprint, version] : boundary.fingerprints) {
          if (start.fingerprints.contains(fingerprint)) by_content.insert({other, step, version});
        }
      }
    }
    // Every known file counts, since an optimizer's state or a part of a model may have come from
    // it.
    Origin origin{by_content.empty() ? Origin::Basis::kFile : Origin::Basis::kContent};
    const auto has_content = [&](const Node& node) { return by_content.contains(node); };
    for (const auto& [path, stamp] : start.loaded) {
      std::set<Node> saves = saves_of(by_path ? path : "", stamp, first, end);
      if (std::ranges::any_of(saves, has_content)) std::erase_if(saves, std::not_fn(has_content));
      if (!saves.empty() && origin.path.empty()) origin.path = path;
      origin.parents.merge(saves);
    }
    // A run that repeats to the bit saves the same weights twice. Then the file tells which it was.
    if (std::ranges::none_of(origin.parents, has_content)) origin.parents.merge(by_content);
    return origin;
  }

  /// The save that wrote a file, or else those of which it may be a copy.
  std::set<Node> saves_of(const std::string& path, const FileStamp& stamp, std::size_t first,
                          std::size_t end) {
    std::set<Node> copies;
    std::optional<Node> at_path;
    std::uint64_t written_ns = 0;
    for (std::size_t other = first; other < end; ++other) {
      const Known& saves = known(other);
      const auto node_of = [&](const SavedPart& part) {
        return Node{other, static_cast<Step>(part.last.step), part.version};
      };
      for (auto [at, last] = saves.by_sample.equal_range(stamp.sample); at != last; ++at)
        copies.insert(node_of(*at->second));
      for (std::size_t size = path.size(); size != 0 && size != std::string::npos;
           size = path.rfind('/', size - 1)) {
        for (auto [at, last] = saves.by_path.equal_range(std::string_view(path).substr(0, size));
             at != last; ++at) {
          const CheckpointEntry& save = at->second->last;
          // Of the saves to one folder, it is from the first that ended after the file was written.
          const bool is_closer = written_ns == 0 || (save.stamp.modified_ns != 0 &&
                                                     save.stamp.modified_ns <= written_ns);
          if (!is_closer || !is_same_file(path, stamp, save.path, save.stamp)) continue;
          at_path = node_of(*at->second);
          written_ns = save.stamp.modified_ns;
        }
      }
    }
    // A copy that has kept its time can look like an older file at that path.
    if (at_path && (copies.empty() || copies.contains(*at_path))) return {*at_path};
    return copies;
  }

  Origin find_origin(std::size_t attempt) {
    const Step step = first_step(attempt);
    const auto& starts = history(attempt).starts();
    const Start start = starts.contains(step) ? starts.at(step) : Start{};
    if (Origin origin = match(attempt, start); !origin.parents.empty()) return origin;
    for (const auto& entry : decisions_) {
      const Decision& decision = entry.second;
      for (const auto& [path, stamp] : start.loaded) {
        const bool is_copy = stamp.sample != 0 && stamp.sample == decision.stamp.sample;
        if (decision.run == 0 &&
            (is_copy || is_same_file(path, stamp, decision.path, decision.stamp)))
          return {.basis = Origin::Basis::kAccepted, .path = path};
      }
    }
    for (std::size_t other = 0; other < attempt && !start.fingerprints.empty(); ++other) {
      if (attempts_[other][0]->journal.empty()) continue;
      const auto& theirs = history(other).starts();
      if (!theirs.empty() && theirs.begin()->second.fingerprints == start.fingerprints)
        return of(other);
    }
    if (start.fingerprints.empty() && start.loaded.empty()) {
      if (Origin origin = match_by_step(attempt); !origin.parents.empty()) return origin;
    }
    return unmatched(attempt, start);
  }

  /// The earlier attempts of the job that saved at this attempt's first step, or else the last one
  /// that trained up to that step.
  Origin match_by_step(std::size_t attempt) {
    const Step step = first_step(attempt);
    Origin origin{Origin::Basis::kStep};
    std::optional<Node> passed;
    for (std::size_t other = 0; other < attempt; ++other) {
      if (!is_same_job(who(other), who(attempt)) || first_step(other) >= step) continue;
      const auto is_at_step = [&](const SavedPart& part) {
        return std::cmp_equal(part.last.step, step);
      };
      if (std::ranges::any_of(parts(other), is_at_step)) origin.parents.insert({other, step});
      if (verdict(other).last_step >= step - 1) passed = {other, step};
    }
    if (origin.parents.empty() && passed) origin.parents.insert(*passed);
    return origin;
  }

  Origin unmatched(std::size_t attempt, const Start& start) {
    const Identity& own = who(attempt);
    Origin origin;
    std::uint64_t newest_ns = 0;
    for (const auto& [path, stamp] : start.loaded) {
      const std::uint64_t written_ns = stamp.modified_ns != 0 ? stamp.modified_ns : own.started_ns;
      if (written_ns > std::exchange(newest_ns, std::max(newest_ns, written_ns)))
        origin.path = path;
    }
    const bool counts_on = first_step(attempt) != 0;
    if (counts_on || !start.loaded.empty()) origin.basis = Origin::Basis::kUnknown;
    for (std::size_t other = 0; other < attempt; ++other) {
      const Identity& theirs = who(other);
      const bool is_other_job =
          !is_same_job(theirs, own) && !theirs.job_name.empty() && !own.job_name.empty();
      // A file from before an attempt began, such as a pretrained model, is not that attempt's.
      const bool is_older =
          origin.basis == Origin::Basis::kUnknown && !counts_on && newest_ns < theirs.started_ns;
      // Nor are the weights of a job that starts where that attempt did, or before.
      const bool is_no_later =
          start.fingerprints.empty() && counts_on && first_step(attempt) <= first_step(other);
      if (!is_other_job && !is_older && !is_no_later) origin.possible.push_back(other);
    }
    return origin;
  }

  const std::vector<Attempt>& attempts_;
  VerdictOf verdict_of_;
  const std::map<std::string, Decision>& decisions_;
  std::map<std::size_t, Known> known_;
  std::map<std::size_t, Origin> origins_;
};

}  // namespace sdcwatch::detail
