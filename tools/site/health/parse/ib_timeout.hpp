#pragma once

// How long NCCL lets an InfiniBand link stay silent before it fails the job.

#include <cmath>

#include "input.hpp"

namespace sdcwatch::health {

struct IbTimeout {
  double exponent = 20;  ///< NCCL_IB_TIMEOUT. This is its default from NCCL 2.23 on.
  double retries = 7;

  static IbTimeout default_of(int nccl_minor) noexcept {
    return {nccl_minor >= 23 ? 20.0 : nccl_minor >= 14 ? 18.0 : 14.0};
  }

  /// From `NAME=VALUE` entries, as in an environment or nccl.conf. True if one sets the timeout.
  bool parse_settings(const Pieces& entries) {
    bool is_set = false;
    for (const std::string_view entry : entries) {
      const Pieces sides = split(entry, "=");
      const std::optional<double> value = sides.size() == 2 ? parse_number(sides[1]) : std::nullopt;
      if (value && sides[0] == "NCCL_IB_RETRY_CNT") retries = std::min(*value, 7.0);
      if (value && sides[0] == "NCCL_IB_TIMEOUT") exponent = *value;
      is_set = is_set || (value && sides[0] == "NCCL_IB_TIMEOUT");
    }
    return is_set;
  }

  /// A timeout of 0, or of 32 and more, waits for ever.
  [[nodiscard]] double seconds() const noexcept {
    return exponent == 0 || exponent >= 32
               ? INFINITY
               : 4.096e-6 * std::exp2(exponent) * std::max(1.0, retries);
  }
};

}  // namespace sdcwatch::health
