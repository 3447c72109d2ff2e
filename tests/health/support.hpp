#pragma once

#include <site/health/parse/input.hpp>

#include "../support/catch.hpp"
#include "../support/folder.hpp"

namespace test {

using namespace sdcwatch::health;

/// All that has not passed, as "status check site".
inline Strings unpassed(const Results& results) {
  Strings found;
  for (const Result& result : results) {
    if (result.status == Status::kPassed || result.is_optional) continue;
    found.emplace_back(trimmed(
        fmt::format("{} {} {}{}", name_of(result.status), result.check, result.node, result.site)));
  }
  return found;
}

}  // namespace test
