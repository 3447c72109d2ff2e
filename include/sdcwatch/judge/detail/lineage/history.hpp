#pragma once

// What the ranks of one attempt have saved and loaded, and what their weights were at those times.

#include <optional>
#include <sdcwatch/judge/detail/input/global_record.hpp>
#include <set>
#include <utility>

namespace sdcwatch::detail {

/// Whether `path` is `folder`, or lies inside it.
inline bool is_within(std::string_view path, std::string_view folder) noexcept {
  return path.starts_with(folder) && (path.size() == folder.size() || path[folder.size()] == '/');
}

/// One part of a checkpoint: a file, or a folder that ranks fill together.
struct SavedPart {
  CheckpointEntry last;         ///< Its latest entry, with the path that it has after any renames.
  std::int64_t unfinished = 0;  ///< Saves that began and did not end.
  std::uint32_t rank = 0;       ///< Whose entry `last` is.
  std::uint64_t serial = 0;     ///< Orders that entry among those of its rank.
  int version = 0;              ///< Its place in `Boundary::versions`.
};

/// Counts the distinct ranks that have done something. Each rank's turns come together.
struct RankCount {
  std::uint32_t count = 0;
  std::uint32_t latest = kMaxRanks;

  void add(std::uint32_t rank) noexcept { count += std::exchange(latest, rank) != rank ? 1 : 0; }
};

/// A group's id, and whether its state is derived.
using CopiesKey = std::pair<std::uint64_t, bool>;

/// The digests that the members of one group have had, between two steps.
struct Copies {
  std::uint32_t size = 0;
  RankCount reporters;
  std::map<std::uint64_t, RankCount> holders;  ///< By digest.
};

/// What the ranks that saved one version had of one group's state.
struct SavedCopies {
  RankCount savers;
  std::set<std::uint64_t> digests;
  std::set<AtRest> at_rest;
};

/// One state that was saved between two steps. A script may save its weights, and then average,
/// merge or cast them and save again. Each version is a checkpoint of its own.
struct SavedVersion {
  std::map<CopiesKey, SavedCopies> copies;
  bool has_weights = false;
  bool is_step_begun = false;
  bool has_new_non_finite = false;
};

/// What the ranks have said of their weights between two steps.
struct Boundary {
  RankCount reporters;
  std::map<CopiesKey, Copies> copies;
  std::vector<SavedVersion> versions;
  /// Those of the first few ranks, since one is enough to recognise the weights. Each has its
  /// version, which is 0 if it was not saved.
  std::map<std::uint64_t, int> fingerprints;
};

/// The weights that an attempt took up at one step.
struct Start {
  std::set<std::uint64_t> fingerprints;
  std::map<std::string, FileStamp> loaded;
};

/// Gathers the entries of one attempt's ranks. All of one rank's weights come before the next
/// rank's.
class History {
 public:
  void add(std::uint32_t rank, CheckpointEntry entry) {
    turn_to(rank);
    ++serial_;
    if (entry.state == Saving::kLoaded) {
      auto& loaded = starts_[static_cast<Step>(entry.step)].loaded;
      if (loaded.size() < kMaxLoaded) loaded.emplace(std::move(entry.path), entry.stamp);
    } else if (entry.state != Saving::kMoved) {
      add_part(std::move(entry));
    } else if (moves_.size() < kMaxParts) {
      if (own_.moved_in != entry.step) own_.vacated.clear();
      own_.moved_in = entry.step;
      ++own_.vacated[entry.from];
      const std::uint64_t step = entry.step;
      moves_.emplace(step, SavedPart{std::move(entry), 0, rank, serial_});
    }
  }

  void add(std::uint32_t rank, const WeightsEntry& weights) {
    turn_to(rank);
    const auto step = static_cast<Step>(weights.step);
    if (weights.occasion == Occasion::kStart) {
      starts_[step].fingerprints.insert(weights.fingerprints.begin(), weights.fingerprints.end());
      own_.start.insert(weights.fingerprints.begin(), weights.fingerprints.end());
      own_.non_finite += weights.non_finite;  // Masks and padding have some by design.
      return;
    }
    Boundary& boundary = boundaries_[step];
    boundary.reporters.add(rank);
    for (const ReplicaDigest& replicas : weights.replicas) {
      Copies& copies = boundary.copies[{replicas.group, replicas.is_derived}];
      copies.size = replicas.size;
      copies.reporters.add(rank);
      copies.holders[replicas.digest].add(rank);
    }
    const int version = weights.occasion == Occasion::kSave ? add_version(boundary, weights) : 0;
    // A model that has not changed is the same in all checkpoints, and so tells none from another.
    for (const std::uint64_t fingerprint : weights.fingerprints) {
      if (own_.start.contains(fingerprint) || boundary.fingerprints.size() == kMaxFingerprints)
        continue;
      boundary.fingerprints.emplace(fingerprint, version);
    }
  }

  [[nodiscard]] const std::map<Step, Start>& starts() const noexcept { return starts_; }
  [[nodiscard]] const std::map<Step, Boundary>& boundaries() const noexcept { return boundaries_; }

  /// The parts, the oldest first. A rename applies to the parts that were saved up to its step, but
  /// for those that its own rank saved after it.
  [[nodiscard]] std::vector<SavedPart> parts() const {
    std::vector<SavedPart> list;
    std::multimap<std::string, std::size_t> by_path;
    auto next = parts_.begin();
    const auto list_up_to = [&](std::uint64_t step) {
      for (; next != parts_.end() && next->second.last.step <= step; ++next) {
        by_path.emplace(next->second.last.path, list.size());
        list.push_back(next->second);
      }
    };
    for (const auto& [step, move] : moves_) {
      list_up_to(step);
      const std::string& from = move.last.from;
      std::vector<std::size_t> moved;
      for (auto at = by_path.lower_bound(from);
           at != by_path.end() && at->first.starts_with(from);) {
        const SavedPart& part = list[at->second];
        const bool is_later =
            part.last.step == step && part.rank == move.rank && part.serial > move.serial;
        const bool does_move = is_within(at->first, from) && !is_later;
        if (does_move) moved.push_back(at->second);
        at = does_move ? by_path.erase(at) : std::next(at);
      }
      for (const std::size_t index : moved)
        by_path.emplace(list[index].last.path.replace(0, from.size(), move.last.path), index);
    }
    list_up_to(kMaxStep);
    std::ranges::stable_sort(
        list, {}, [](const SavedPart& part) { return std::pair(part.last.step, part.serial); });
    return list;
  }

 private:
  static constexpr std::size_t kMaxParts = 1 << 18;
  static constexpr std::size_t kMaxLoaded = 256;
  static constexpr std::size_t kMaxFingerprints = 64;
  static constexpr std::size_t kMaxVersions = 16;

  /// A step, a path, and how often the rank had renamed a file from that path in that step: it may
  /// save several under one temporary name.
  using PartKey = std::tuple<std::uint64_t, std::string, int>;

  /// What is known of the rank whose entries are being added.
  struct OwnState {
    std::uint32_t rank = kMaxRanks;
    std::set<std::uint64_t> start{};
    std::uint64_t non_finite = 0;
    std::uint64_t saved_in = 0;           ///< The step of `states`.
    std::vector<std::uint64_t> states{};  ///< A hash of each version.
    int version = 0;                      ///< The latest.
    std::optional<PartKey> begun{};       ///< A save whose weights may yet follow.
    std::uint64_t moved_in = 0;           ///< The step of `vacated`.
    std::map<std::string, int> vacated{};
  };

  void turn_to(std::uint32_t rank) {
    if (own_.rank != rank) own_ = {rank};
  }

  void add_part(CheckpointEntry entry) {
    if (entry.step < first_kept_) return;
    const bool is_own_file = entry.saver == Saver::kFile && entry.extent != Extent::kEntryPoint;
    const auto vacated = own_.vacated.find(entry.path);
    const bool is_reused =
        is_own_file && own_.moved_in == entry.step && vacated != own_.vacated.end();
    const PartKey key(entry.step, entry.path, is_reused ? vacated->second : 0);
    const auto [at, is_new] = parts_.try_emplace(key);
    SavedPart& part = at->second;
    const bool begins = entry.state == Saving::kBegun;
    part.unfinished += begins ? 1 : -1;
    if (is_new && own_.saved_in == entry.step) part.version = own_.version;
    own_.begun = begins ? std::optional(key) : std::nullopt;
    const bool is_stamped = entry.stamp.modified_ns != 0;
    if (is_new || (is_stamped && (part.last.stamp.modified_ns == 0 || own_.rank <= part.rank)))
      part = {std::move(entry), part.unfinished, own_.rank, serial_, part.version};
    if (parts_.size() <= kMaxParts) return;
    first_kept_ = parts_.begin()->second.last.step + 1;
    parts_.erase(parts_.begin(), parts_.lower_bound({first_kept_, "", 0}));
  }

  int add_version(Boundary& boundary, const WeightsEntry& weights) {
    std::uint64_t state = 0;
    for (const std::uint64_t fingerprint : weights.fingerprints) state = mix(state, fingerprint);
    if (std::exchange(own_.saved_in, weights.step) != weights.step) own_.states.clear();
    if (std::ranges::count(own_.states, state) == 0) {
      if (own_.states.size() == kMaxVersions) own_.states.pop_back();
      own_.states.push_back(state);
    }
    const auto index =
        static_cast<std::size_t>(std::ranges::find(own_.states, state) - own_.states.begin());
    own_.version = static_cast<int>(index);
    if (const auto part = own_.begun ? parts_.find(*own_.begun) : parts_.end();
        part != parts_.end() && part->second.last.step == weights.step)
      part->second.version = own_.version;

    if (boundary.versions.size() <= index) boundary.versions.resize(index + 1);
    SavedVersion& version = boundary.versions[index];
    version.has_weights = version.has_weights || !weights.fingerprints.empty();
    version.is_step_begun = version.is_step_begun || weights.is_step_begun;
    version.has_new_non_finite = version.has_new_non_finite || weights.non_finite > own_.non_finite;
    for (const ReplicaDigest& replicas : weights.replicas) {
      SavedCopies& copies = version.copies[{replicas.group, replicas.is_derived}];
      copies.savers.add(own_.rank);
      copies.digests.insert(replicas.digest);
      copies.at_rest.insert(replicas.at_rest);
    }
    return own_.version;
  }

  std::map<PartKey, SavedPart> parts_;
  std::uint64_t first_kept_ = 0;  ///< Past `kMaxParts`, the oldest checkpoints are forgotten.
  std::multimap<std::uint64_t, SavedPart> moves_;
  std::uint64_t serial_ = 0;
  std::map<Step, Start> starts_;
  std::map<Step, Boundary> boundaries_;
  OwnState own_;
};

}  // namespace sdcwatch::detail
