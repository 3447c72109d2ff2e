#pragma once

#include <optional>
#include <sdcwatch/monitor/detail/observe/baseline.hpp>
#include <sdcwatch/ring/record.hpp>
#include <vector>

namespace sdcwatch::detail {

/// A NaN, an Inf or a spike in one record.
struct Anomaly {
  Label label{};
  bool is_non_finite = false;
  bool is_own = true;  ///< False if it came from a peer, through a reduction.
  double value = 0;    ///< The loss, or the largest magnitude. Gradients keep their loss scale.
  double usual = 0;
};

/// Notices anomalies in a rank's records at once, while the step's weights are still there to be
/// captured. It blames nobody. Not thread-safe.
class AnomalyDetector {
 public:
  /// Under a loss scaler, overflow is routine.
  explicit AnomalyDetector(bool loss_scaling) noexcept : loss_scaling_(loss_scaling) {}

  std::optional<Anomaly> observe(const Record& record) {
    const Label& label = record.label;
    const Totals& totals = record.result.totals;
    const bool is_scaled = label.has(kScaled);
    loss_scaling_ = loss_scaling_ || is_scaled;
    if (!has(record.result.parts, Parts::kMoments) || label.has(kPadded)) return {};
    const bool is_finite = totals.finite_count() == totals.count;
    if (label.kind == Kind::kOutput && reduces(label.operation)) {
      if (is_finite || loss_scaling_ || label.reduction == Reduction::kOther) return {};
      return Anomaly{label, true, false};
    }
    if (!is_statistic(label.kind) && label.kind != Kind::kLoss) return {};

    const std::size_t column = std::min<std::size_t>(static_cast<std::size_t>(label.kind), 2);
    const std::size_t index = 3 * std::size_t{label.site} + column;
    if (index >= sites_.size()) sites_.resize(index + 1);
    Site& site = sites_[index];
    if (!site.is_seen) site = {{}, true, label.kind == Kind::kActivation && totals.inf_count != 0};
    if (totals.nan_count != 0 || (!is_finite && !site.is_mask))
      return loss_scaling_ ? std::nullopt : std::optional(Anomaly{label, true});

    const double value = totals.moments.abs_max;
    const double scale = record.loss_scale();
    if (!(value > 0 && scale > 0) || (label.kind == Kind::kLoss && record.loss() < 0)) return {};
    const double usual = site.baseline.level() * scale;
    if (!site.baseline.observe_peak(value / scale, label.one_in, kLeastRises[column])) return {};
    return Anomaly{label, false, true, value, usual};
  }

 private:
  /// The least rise, in powers of two, that is a spike in a gradient, an activation and a loss.
  static constexpr double kLeastRises[] = {4, 3, 0.5};

  struct Site {
    Baseline baseline;
    bool is_seen = false;
    bool is_mask = false;  ///< It has held Inf from the start.
  };

  bool loss_scaling_;
  std::vector<Site> sites_;
};

}  // namespace sdcwatch::detail
