#pragma once

#include <sdcwatch/monitor/detail/drain/observer.hpp>
#include <sdcwatch/monitor/detail/observe/baseline.hpp>

namespace sdcwatch::detail {

/// Tells the verifier of the first gradient or activation in a step that has a spike or a NaN, so
/// that it checks the GEMMs which produced it. A hint blames nobody, so its threshold is far lower
/// than the judge's.
class SamplingHint final : public Observer {
 public:
  using Observer::Observer;

  void observe(const Record& record) override {
    const Label& label = record.label;
    const Totals& totals = record.result.totals;
    if (!is_statistic(label.kind) || !has(record.result.parts, Parts::kMoments)) return;
    const std::size_t index = 2 * std::size_t{label.site} + static_cast<std::size_t>(label.kind);
    if (index >= sites_.size()) sites_.resize(index + 1);

    const double peak = totals.moments.abs_max;
    const bool is_anomalous =
        (peak > 0 && sites_[index].observe_peak(peak, label.one_in, kLeastRiseLog2)) ||
        (totals.nan_count != 0 && !label.has(kScaled));
    if (is_anomalous && std::exchange(hinted_step_, label.step) != label.step)
      shared_.inbox.note_anomaly(label.order);
  }

 private:
  static constexpr double kLeastRiseLog2 = 3;

  std::vector<Baseline> sites_;
  std::optional<std::uint64_t> hinted_step_;
};

}  // namespace sdcwatch::detail
