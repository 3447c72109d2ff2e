#pragma once

// What a rank says about the checkpoints that it saves and loads, and about its weights at those
// times. Note [Lineage] says what the judge makes of it. The values of the enumerations are stored.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace sdcwatch::detail {

inline constexpr std::size_t kMaxPathBytes = 960;

/// What wrote a checkpoint.
enum class Saver : std::uint8_t { kFile, kTorchDistributed, kMegatron, kDeepSpeed };

/// What has happened to it.
enum class Saving : std::uint8_t {
  kBegun,
  kFinished,
  kMoved,   ///< What was at or under `from` is now at or under `path`.
  kLoaded,  ///< Only the journal has these.
};

/// How much of a checkpoint one path is, which decides the path to resume from.
enum class Extent : std::uint8_t {
  kPart,
  kWhole,       ///< It needs no other, though its framework may save several alike.
  kEntryPoint,  ///< The framework or the job has said that this is what it resumes from.
};

/// Tells a file or a folder from what is put at its path later, and a copy of it from other files.
struct FileStamp {
  std::uint64_t bytes = 0;
  std::uint64_t modified_ns = 0;  ///< 0 if no stamp was taken.
  std::uint64_t sample = 0;       ///< A hash of parts of the content, or 0.

  /// Whether the size and time are those of `saved`. Some file systems, and some ways of copying,
  /// keep only whole seconds.
  [[nodiscard]] bool is_unchanged_since(const FileStamp& saved) const noexcept {
    constexpr std::uint64_t kSecond = 1'000'000'000;
    return bytes == saved.bytes && (modified_ns == saved.modified_ns ||
                                    modified_ns == saved.modified_ns / kSecond * kSecond);
  }
};

struct CheckpointEntry {
  std::uint64_t step = 0;  ///< The first step whose update it lacks: the one to resume with.
  Saver saver = Saver::kFile;
  Saving state = Saving::kBegun;
  FileStamp stamp{};
  std::string path{};
  std::string from{};
  Extent extent = Extent::kPart;
};

/// Why a rank has read all its weights.
enum class Occasion : std::uint8_t {
  kStart,  ///< It begins to train them, or has loaded them.
  kSave,
  kPause,  ///< Another rank may be saving: the job is in a barrier, or is ending.
};

/// How a rank's replicated state compares with what the rank recorded at the end of the last step.
enum class AtRest : std::uint8_t { kUnknown, kUnchanged, kChanged };

/// All the state that a rank shares with one group.
struct ReplicaDigest {
  std::uint64_t group = 0;  ///< Its `GroupEntry::id`.
  std::uint32_t size = 0;
  bool is_derived = false;  ///< As `kDerived`.
  AtRest at_rest = AtRest::kUnknown;
  std::uint64_t tensors = 0;
  std::uint64_t digest = 0;
};

/// A rank's weights between two steps.
struct WeightsEntry {
  static constexpr std::size_t kMaxModels = 32;
  static constexpr std::size_t kMaxGroups = 32;

  std::uint64_t step = 0;  ///< As in `CheckpointEntry`.
  Occasion occasion = Occasion::kStart;
  bool is_step_begun = false;  ///< The rank has recorded work since the last step ended.
  std::uint64_t non_finite = 0;
  /// For each model, a hash of this rank's weights that depends on neither their names nor order.
  std::vector<std::uint64_t> fingerprints{};
  std::vector<ReplicaDigest> replicas{};
};

constexpr std::string_view name_of(Saver saver) noexcept {
  constexpr std::string_view kNames[] = {"file", "torch_distributed", "megatron", "deepspeed"};
  return kNames[static_cast<int>(saver)];
}

constexpr std::string_view name_of(Saving state) noexcept {
  constexpr std::string_view kNames[] = {"begun", "finished", "moved", "loaded"};
  return kNames[static_cast<int>(state)];
}

constexpr std::string_view name_of(Occasion occasion) noexcept {
  constexpr std::string_view kNames[] = {"start", "save", "pause"};
  return kNames[static_cast<int>(occasion)];
}

}  // namespace sdcwatch::detail
