#pragma once

// The host's time in each hook, in nanoseconds and without launches, for the budget. They are
// rounded from bench/torch_host.py.

namespace sdcwatch::pytorch::hook_ns {

inline constexpr double kOperation = 50;
inline constexpr double kGradient = 250;
inline constexpr double kLayer = 600;
inline constexpr double kCollective = 5'000;
inline constexpr double kModelCall = 40'000;
inline constexpr double kStep = 60'000;

}  // namespace sdcwatch::pytorch::hook_ns
