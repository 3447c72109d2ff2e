#pragma once

// Works out from NCCL's settings how long it waits for a silent InfiniBand link before it fails the
// job.

#include <cmath>

#include "input.hpp"

namespace sdcwatch::health {

struct IbTimeout {
  double exponent = 20;  ///< NCCL_IB_TIMEOUT. 20 is the default from NCCL 2.23 on.
  double retries = 7;    ///< NCCL_IB_RETRY_CNT.

  /// The default of NCCL 2.`nccl_minor`.
  static IbTimeout default_of(int nccl_minor) noexcept {
    return {nccl_minor >= 23 ? 20.0 : nccl_minor >= 14 ? 18.0 : 14.0};
  }

  /// Applies `NAME=VALUE` entries from an environment or an nccl.conf. Returns whether one of them
  /// sets NCCL_IB_TIMEOUT.
  bool parse_settings(const StringViews& entries) {
    bool is_set = false;
    for (const std::string_view entry : entries) {
      const StringViews sides = split(entry, "=");
      const std::optional<double> value = sides.size() == 2 ? parse_number(sides[1]) : std::nullopt;
      if (value && sides[0] == "NCCL_IB_RETRY_CNT") retries = std::min(*value, 7.0);
      if (value && sides[0] == "NCCL_IB_TIMEOUT") exponent = *value;
      is_set = is_set || (value && sides[0] == "NCCL_IB_TIMEOUT");
    }
    return is_set;
  }

  /// The wait over all retries. An exponent of 0, or of 32 or more, means no limit.
  [[nodiscard]] double seconds() const noexcept {
    return exponent == 0 || exponent >= 32
               ? INFINITY
               : 4.096e-6 * std::exp2(exponent) * std::max(1.0, retries);
  }
};

}  // namespace sdcwatch::health
