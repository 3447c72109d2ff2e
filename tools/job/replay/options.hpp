#pragma once

// The options of all commands that start replays. docs/replay.md explains them.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace sdcwatch::cli {

struct ReplayOptions {
  std::string factory;
  std::vector<std::string> references;
  std::string launcher;
  std::string python;
  std::uint64_t runs = 0;  ///< 0 picks a number that suits the capture.
  std::optional<std::uint64_t> step;
  double timeout_seconds = 3600;
  bool json = false;
};

}  // namespace sdcwatch::cli
