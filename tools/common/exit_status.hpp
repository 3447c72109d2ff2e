#pragma once

// The program's exit statuses, as docs/api.md describes them.

namespace sdcwatch::cli {

inline constexpr int kClean = 0;
inline constexpr int kFindings = 1;
inline constexpr int kCannotJudge = 2;
inline constexpr int kNeedsOperator = 69;  ///< EX_UNAVAILABLE: the job cannot be restarted.
inline constexpr int kTryAgain = 75;       ///< EX_TEMPFAIL: later, or on other hardware.

}  // namespace sdcwatch::cli
