#pragma once

// The order in which a capture is replayed on a suspect and its references.

#include <functional>

#include "compare.hpp"

namespace sdcwatch::detail {

/// Devices of one node. The members of a capture take them in turn.
struct DeviceSet {
  std::string node_id;  ///< Empty for this host.
  std::vector<std::string> devices;

  friend bool operator==(const DeviceSet&, const DeviceSet&) = default;
};

/// The new trace keeps the tensors of the first op that differs from `like`, or is kept there.
using Replayer = std::function<Trace(const DeviceSet& stand, const Trace* like)>;

struct ReplayPlan {
  Trace suspect;
  std::vector<Trace> references;
  Comparison comparison;
};

inline constexpr std::size_t kVoters = 3;

/// It takes two replays if the suspect is sound, and up to four if not: the later ones second the
/// first reference, and keep the right result of the op that went wrong.
inline ReplayPlan examine(const DeviceSet& suspect, std::span<const DeviceSet> references,
                          bool is_trusted, const Replayer& replay) {
  ReplayPlan done;
  if (!references.empty()) done.references.push_back(replay(references[0], nullptr));
  done.suspect = replay(suspect, references.empty() ? nullptr : done.references.data());
  done.comparison = Replays(done.suspect, done.references, is_trusted).judge();
  if (!done.comparison.wants_witness) return done;
  const std::span<const DeviceSet> witnesses =
      references.size() == 1 ? references : references.subspan(1);
  for (const DeviceSet& stand : witnesses.first(std::min(witnesses.size(), kVoters - 1)))
    done.references.push_back(replay(stand, &done.suspect));
  done.comparison = Replays(done.suspect, done.references, is_trusted).judge();
  return done;
}

}  // namespace sdcwatch::detail
