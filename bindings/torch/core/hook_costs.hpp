#pragma once

// The host's time in each hook, in nanoseconds and without launches, for the budget. They are
// rounded from bench/torch_host.py.

namespace sdcwatch::pytorch::hook_ns {

inline constexpr double kOperation = 50;
inline constexpr double kWrite = 150;
inline constexpr double kGradient = 600;
inline constexpr double kLayer = 1'500;
inline constexpr double kCollective = 5'000;
inline constexpr double kModelCall = 50'000;
inline constexpr double kStep = 50'000;

}  // namespace sdcwatch::pytorch::hook_ns
