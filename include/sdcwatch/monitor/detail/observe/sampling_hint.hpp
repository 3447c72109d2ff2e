#pragma once

// Notices when a rank's own statistics turn odd. That blames nobody: it only tells verification
// where to look, so it can be far more jumpy than the judge.

#include <optional>
#include <sdcwatch/monitor/detail/observe/baseline.hpp>
#include <sdcwatch/ring/record.hpp>
#include <utility>
#include <vector>

namespace sdcwatch::detail {

class SamplingHint {
 public:
  /// Gives the record's `order` if it is the first odd one of its step.
  std::optional<std::uint32_t> observe(const Record& record) {
    const Label& label = record.label;
    const Totals& totals = record.result.totals;
    if (label.kind > Kind::kActivation || !has(record.result.parts, Parts::kMoments)) return {};
    const std::size_t index = 2 * std::size_t{label.site} + static_cast<std::size_t>(label.kind);
    if (index >= sites_.size()) sites_.resize(index + 1);

    const double peak = totals.moments.abs_max;
    const bool odd = (peak > 0 && sites_[index].observe_peak(peak, label.one_in, 3)) ||
                     (totals.nan_count != 0 && (label.flags & kScaled) == 0);
    if (!odd || std::exchange(last_odd_, label.step) == label.step) return {};
    return label.order;
  }

 private:
  std::vector<Baseline> sites_;
  std::optional<std::uint64_t> last_odd_;
};

}  // namespace sdcwatch::detail
