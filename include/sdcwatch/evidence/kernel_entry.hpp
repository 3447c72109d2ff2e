#pragma once

// How much of the job's work each kind of kernel does, and how much of that was verified.

#include <cstdint>
#include <string>
#include <string_view>

namespace sdcwatch::detail {

/// Why a kernel is not verified. The values are stored in evidence logs.
enum class Obstacle : std::uint8_t {
  kNone,
  kGraph,        ///< A CUDA graph replays it.
  kMemory,       ///< Its check does not fit in `verify_bytes`, or in what the job leaves.
  kArguments,    ///< They cannot be copied, or its results cannot be compared.
  kHiddenState,  ///< It may communicate, or touch memory that is not among its arguments.
  kForeign,      ///< An op of another library, which nobody has declared safe to repeat.
  kUnseen,       ///< It is launched past all hooks.
};

constexpr std::string_view name_of(Obstacle obstacle) noexcept {
  constexpr std::string_view kNames[] = {"none",         "graph",   "memory", "arguments",
                                         "hidden_state", "foreign", "unseen"};
  return kNames[static_cast<int>(obstacle)];
}

/// One kind of kernel, since its last such entry. Times are of the job's own calls, by the cost
/// model.
struct KernelEntry {
  std::uint64_t step = 0;
  std::string name;
  Obstacle obstacle = Obstacle::kNone;  ///< The latest that a call met.
  std::uint64_t work_ns = 0;
  std::uint64_t barred_ns = 0;   ///< Of that, the calls that are known to be out of reach.
  std::uint64_t checked_ns = 0;  ///< The calls that were checked.
  std::uint64_t loose_ns = 0;    ///< Of that, the results that were held to a tolerance.
  std::uint64_t tried = 0;       ///< Sampled calls.
  std::uint64_t failed = 0;      ///< Of those, the ones that turned out to be out of reach.
};

}  // namespace sdcwatch::detail
