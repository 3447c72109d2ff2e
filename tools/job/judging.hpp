#pragma once

#include <sdcwatch/judge/detail/analysis.hpp>

#include "common/terminal.hpp"

namespace sdcwatch::cli {

inline Verdict finish_showing_progress(detail::Analysis& analysis) {
  Progress progress("judging");
  return analysis.finish([&](detail::Step step) {
    if (step % 16 == 0) progress.set(fmt::format("judging step {}", step));
  });
}

}  // namespace sdcwatch::cli
