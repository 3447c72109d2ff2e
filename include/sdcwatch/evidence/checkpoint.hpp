#pragma once

// What a rank says about the checkpoints that it saves. The values of the enumerations are stored
// in evidence logs.

#include <cstdint>
#include <string>
#include <string_view>

namespace sdcwatch::detail {

inline constexpr std::size_t kMaxPathBytes = 960;

/// What wrote a checkpoint.
enum class Saver : std::uint8_t { kFile, kTorchDistributed, kMegatron, kDeepSpeed };

/// What has happened to it.
enum class Saving : std::uint8_t {
  kBegun,
  kFinished,
  kMoved,  ///< What was at or under `from` is now at or under `path`.
};

struct CheckpointEntry {
  std::uint64_t step = 0;  ///< The first step whose update it lacks: the one to resume with.
  Saver saver = Saver::kFile;
  Saving state = Saving::kBegun;
  std::uint64_t bytes = 0;  ///< A finished file's size and time, to tell if it is replaced later.
  std::uint64_t modified_ns = 0;
  std::string path{};
  std::string from{};
};

constexpr std::string_view name_of(Saver saver) noexcept {
  constexpr std::string_view kNames[] = {"file", "torch_distributed", "megatron", "deepspeed"};
  return kNames[static_cast<int>(saver)];
}

constexpr std::string_view name_of(Saving state) noexcept {
  constexpr std::string_view kNames[] = {"begun", "finished", "moved"};
  return kNames[static_cast<int>(state)];
}

}  // namespace sdcwatch::detail
