#pragma once

#include <map>
#include <set>

#include "results.hpp"

namespace sdcwatch::health {

/// One collective at many sizes, on some nodes.
struct Sweep {
  std::set<std::string> nodes;
  int ranks = 0;
  std::string kind{};  ///< Sweeps are compared only within one kind.
  std::map<std::uint64_t, double> microseconds{};
  std::set<std::uint64_t> wrong_sizes{};
  std::set<std::string> wrong_gpus{};  ///< Those that received wrong data, if that is known.
  std::string error{};
  bool is_checked = true;
};

}  // namespace sdcwatch::health
