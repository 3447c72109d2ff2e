#pragma once

// The order in which a capture is replayed on a suspect and its references.

#include <functional>

#include "compare.hpp"

namespace sdcwatch::cli {

/// Devices of one node. The members of a capture take them in turn.
struct DeviceSet {
  std::string node_id;  ///< Empty for this host.
  std::vector<std::string> devices;
};

/// Replays a capture on some devices. With `like`, the new trace keeps the tensors of the first op
/// that differs from that trace, or of the op that it has kept.
using Replayer = std::function<Trace(const DeviceSet& device_set, const Trace* like)>;

/// The traces of one capture, and their comparison.
struct ReplayOutcome {
  Trace suspect;
  std::vector<Trace> references;
  Comparison comparison;
};

/// The most references that a capture is replayed on.
inline constexpr std::size_t kVoters = 3;

/// Replays on the first reference and on the suspect. If that is not conclusive, or shows a fault,
/// up to two more replays confirm the reference, and keep the right result of the op that failed.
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
