#pragma once

// What the tests of the health checks share.

#include <site/health/parse/input.hpp>

#include "../support/catch.hpp"
#include "../support/folder.hpp"

namespace test {

using namespace sdcwatch::health;

/// Describes each result that has not passed as "status check site". Optional skips are left out.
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
