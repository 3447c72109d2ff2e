#pragma once

// Include this instead of <fmt/format.h>. Under nvcc, fmt 9 and 10 turn `constexpr` off, and then
// do not compile as C++20.
#if defined(__NVCC__) && !defined(FMT_USE_CONSTEXPR) && !__has_include(<fmt/base.h>)
#define FMT_USE_CONSTEXPR 1
#endif

#include <fmt/format.h>
