// NVML's reader as it is built where there is no nvml.h.

#define SDCWATCH_NO_NVML
#include <site/health/sources/nvml.cpp>  // NOLINT(bugprone-suspicious-include): built anew here.

#include "support.hpp"

namespace test {

TEST_CASE("Without nvml.h, reading the GPUs gives the error that the commands report as a skip") {
  CHECK_THROWS_AS(Nvml().sample(), InputError);
  CHECK_THROWS_WITH(Nvml().sample(), contains("built without nvml.h"));
}

}  // namespace test
