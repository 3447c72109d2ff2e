#pragma once

// The order in which a capture is replayed on a suspect and its references.

#include <functional>

#include "compare.hpp"

namespace sdcwatch::cli {

/// Devices of one node. The members of a capture take them in turn.
struct DeviceSet {
  std::string node_id;  ///< Empty for this host.
  std::vector<std::string> devices;

  friend bool operator==(const DeviceSet&, const DeviceSet&) = default;
};

/// The new trace keeps the tensors of the first op that differs from `like`, or is kept there.
using Replayer = std::function<Trace(const DeviceSet& device_set, const Trace* like)>;

struct ReplayOutcome {
  Trace suspect;
  std::vector<Trace> references;
  Comparison comparison;
};

inline constexpr std::size_t kVoters = 3;

/// It takes two replays if the suspect is sound, and up to four if not: the later ones second the
/// first reference, and keep the right result of the op that went wrong.
inline ReplayOutcome replay_and_compare(const DeviceSet& suspect,
                                        std::span<const DeviceSet> references, bool is_trusted,
                                        const Replayer& replay) {
  ReplayOutcome done;
  if (!references.empty()) done.references.push_back(replay(references[0], nullptr));
  done.suspect = replay(suspect, references.empty() ? nullptr : done.references.data());
  done.comparison = TraceComparer(done.suspect, done.references, is_trusted).judge();
  if (!done.comparison.wants_more_references) return done;
  const std::span<const DeviceSet> further =
      references.size() == 1 ? references : references.subspan(1);
  for (const DeviceSet& device_set : further.first(std::min(further.size(), kVoters - 1)))
    done.references.push_back(replay(device_set, &done.suspect));
  done.comparison = TraceComparer(done.suspect, done.references, is_trusted).judge();
  return done;
}

}  // namespace sdcwatch::cli
