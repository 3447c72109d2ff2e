#pragma once

// Works out from the logs which files and folders an attempt has saved.

#include <sdcwatch/judge/detail/input/global_record.hpp>
#include <set>

namespace sdcwatch::detail {

/// One part of a checkpoint: a file, or a folder that ranks fill together.
struct SavedPart {
  CheckpointEntry last;         ///< Its latest entry, with the path that it has after any renames.
  std::int64_t unfinished = 0;  ///< Saves that began and did not end.
};

/// Gathers the checkpoint entries of one attempt's ranks. Past `kMaxParts`, it forgets the oldest.
class SaveLog {
 public:
  void add(CheckpointEntry entry) {
    if (entry.state == Saving::kMoved) {
      if (moves_.size() == kMaxParts) moves_.erase(moves_.begin());
      moves_.emplace(entry.step, std::move(entry));
      return;
    }
    SavedPart& part = parts_[{entry.step, entry.path}];
    part.unfinished += entry.state == Saving::kBegun ? 1 : -1;
    if (entry.state == Saving::kFinished || part.last.path.empty()) part.last = std::move(entry);
    if (parts_.size() > kMaxParts)
      parts_.erase(parts_.begin(), parts_.lower_bound({parts_.begin()->first.first + 1, ""}));
  }

  /// The parts, the oldest first. A rename applies to the parts that were saved up to its step.
  [[nodiscard]] std::vector<SavedPart> parts() const {
    std::vector<SavedPart> list;
    std::multimap<std::string, std::size_t> by_path;
    auto next = parts_.begin();
    const auto list_up_to = [&](std::uint64_t step) {
      for (; next != parts_.end() && next->first.first <= step; ++next) {
        by_path.emplace(next->first.second, list.size());
        list.push_back(next->second);
      }
    };
    for (const auto& [step, move] : moves_) {
      list_up_to(step);
      std::vector<std::size_t> moved;
      for (auto at = by_path.lower_bound(move.from);
           at != by_path.end() && at->first.starts_with(move.from);) {
        const bool is_inside = at->first == move.from || at->first[move.from.size()] == '/';
        if (is_inside) moved.push_back(at->second);
        at = is_inside ? by_path.erase(at) : std::next(at);
      }
      for (const std::size_t index : moved)
        by_path.emplace(list[index].last.path.replace(0, move.from.size(), move.path), index);
    }
    list_up_to(kMaxStep);
    return list;
  }

 private:
  static constexpr std::size_t kMaxParts = 1 << 18;

  std::map<std::pair<std::uint64_t, std::string>, SavedPart> parts_;
  std::multimap<std::uint64_t, CheckpointEntry> moves_;
};

}  // namespace sdcwatch::detail
