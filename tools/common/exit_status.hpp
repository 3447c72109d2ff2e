#pragma once

// The program's exit statuses, as docs/terminal.md describes them.

namespace sdcwatch::cli {

inline constexpr int kClean = 0;
inline constexpr int kFindings = 1;
inline constexpr int kCannotJudge = 2;

}  // namespace sdcwatch::cli
