#pragma once

// Finds ranks whose statistics stay far from both their peers' and their own past.
//
// Each of four features is a log2. It is taken relative to the peers' median in the same step,
// which removes what all ranks share, and to the rank's usual offset from that median, which
// removes what is normal for it. The deviations are then summed over time, as a CUSUM of log
// e-values. While healthy deviations keep the mean e-value at or below 1, a false alarm takes at
// least e^threshold observations on average, whatever the shape of their tails. docs/judge.md has
// an example.

#include <array>
#include <atomic>
#include <sdcwatch/judge/detail/input/global_record.hpp>
#include <unordered_map>

namespace sdcwatch::detail {

/// A rank's score for one series has reached the threshold.
struct Alarm {
  GlobalRecord record;  ///< The observation that raised it.
  Step onset;           ///< The step of the first clear deviation.
  Step last_usual;      ///< The last step in which the score was 0.
  std::uint32_t order;  ///< The `Label::order` of the record at the onset.
  const char* feature;  ///< The feature that deviates most.
  double ratio;         ///< Of that feature to its expected value.
};

/// Scores each rank in each series of one shard. Not thread-safe.
class OutlierDetector {
 public:
  static constexpr std::size_t kFeatures = 4;
  static constexpr std::uint32_t kWarmUp = 16;

  /// `cells_left` bounds the memory of all instances together: a cell is one rank at one site.
  explicit OutlierDetector(std::atomic<std::int64_t>& cells_left) : cells_left_(&cells_left) {}

  /// The score that raises an alarm. It allows one false alarm in 10^9 rank-steps, or in 100 jobs
  /// of this job's size so far, whichever is more.
  static double threshold(double sites_per_rank, double rank_steps) noexcept {
    return std::log(std::max(1.0, sites_per_rank) * std::max(1e9, 100 * rank_steps));
  }

  /// Takes the peers' records of one site in one step.
  void observe(PeerRecords records, std::uint32_t group_size, double threshold,
               std::vector<Alarm>& alarms) {
    samples_.clear();
    const std::uint32_t one_in = usual_sampling(records);
    for (const GlobalRecord* record : records) {
      // NaNs have a check of their own. An expert without tokens has no activations and zero
      // gradients, but activations that turn to zeros are a clear outlier.
      const bool zeros = record->totals.moments.sum2 == 0;
      const bool has_activations =
          record->label.kind == Kind::kActivation && record->totals.count != 0;
      if (!record->is_finite() || (zeros && !has_activations) || record->label.one_in != one_in)
        continue;
      if (samples_.empty() || samples_.back().record->rank != record->rank)
        samples_.push_back({record, nullptr, features_of(*record)});
    }
    Series* series = samples_.size() < 2 ? nullptr : find_series(*records[0], group_size);
    tally_.add(records.size() - samples_.size(), records.size() >= 2, false);
    tally_.add(samples_.size(), records.size() >= 2, series != nullptr && series->seen >= kWarmUp);
    tally_.peerless += group_size == 1 ? records.size() : 0;
    if (series == nullptr) return;

    for (Sample& sample : samples_)
      sample.cell = &series->cells[sample.record->member % series->cells.size()];
    Features scale{};
    for (std::size_t f = 0; f < kFeatures; ++f) scale[f] = centre(*series, f);
    for (const Sample& sample : samples_)
      judge(sample, scale, static_cast<float>(threshold), alarms);
    ++series->seen;
    series->last_step = records[0]->step();
  }

  /// Makes room for new sites by forgetting those not seen since `step`.
  void forget_before(Step step) {
    std::erase_if(series_, [&](const auto& entry) {
      if (entry.second.last_step >= step) return false;
      *cells_left_ += cost_of(entry.second.cells.size());
      return true;
    });
  }

  [[nodiscard]] const Tally& tally() const noexcept { return tally_; }

 private:
  using Features = std::array<float, kFeatures>;

  /// In log2, so about 7%. Identical peers have no spread, which would make any change look huge.
  static constexpr float kMinScale = 0.1F;

  /// The state of one rank in one series.
  struct Cell {
    Features offset{};  ///< Its usual distance from the peers' median.
    Features spread{};  ///< The mean size of this rank's deviations.
    float score = 0;
    std::uint32_t onset_order = 0;
    Step onset = kNever;
    Step last_usual = kNever;
    std::uint8_t seen = 0;
    bool alarmed = false;
  };

  struct Series {
    std::vector<Cell> cells;
    Features level{};   ///< A moving average of the peers' median.
    Features pooled{};  ///< A moving average of the peers' spread.
    std::uint64_t seen = 0;
    Step last_step = kNever;
  };

  struct Sample {
    const GlobalRecord* record;
    Cell* cell;
    Features value;  ///< The features at first, and then their deviations.
  };

  /// The `one_in` of the majority, by Boyer-Moore voting. Only records with the same sampling are
  /// compared, since a larger sample has larger extremes.
  static std::uint32_t usual_sampling(PeerRecords records) noexcept {
    std::uint32_t candidate = 0;
    std::size_t lead = 0;
    for (const GlobalRecord* record : records) {
      if (lead == 0) candidate = record->label.one_in;
      lead = record->label.one_in == candidate ? lead + 1 : lead - 1;
    }
    return candidate;
  }

  static Features features_of(const GlobalRecord& record) noexcept {
    const Moments& m = record.totals.moments;
    if (m.sum2 == 0) return {-64, -64, 0, 0};
    // Per element, since batches may be uneven.
    const double mean_square =
        m.sum2 / static_cast<double>(std::max<std::uint64_t>(1, record.totals.count));
    const auto log2_of = [](double x) {
      return static_cast<float>(std::log2(std::clamp(x, 0x1p-1022, 0x1p1023)));
    };
    return {log2_of(mean_square) / 2 + static_cast<float>(m.unit()), log2_of(m.abs_max),
            log2_of(kurtosis(record.totals)), record.mean_log2};
  }

  static std::int64_t cost_of(std::size_t cells) noexcept {
    return static_cast<std::int64_t>(cells) + 2;
  }

  /// Null if the series is new, and the memory budget has no room for it.
  Series* find_series(const GlobalRecord& record, std::uint32_t group_size) {
    const std::uint64_t key = record.series();
    if (const auto found = series_.find(key); found != series_.end()) return &found->second;
    if (cells_left_->fetch_sub(cost_of(group_size)) < cost_of(group_size)) {
      *cells_left_ += cost_of(group_size);
      return nullptr;
    }
    Series& series = series_[key];
    series.cells.resize(group_size);
    return &series;
  }

  float median() {
    const auto middle = scratch_.begin() + static_cast<std::ptrdiff_t>(scratch_.size() / 2);
    std::nth_element(scratch_.begin(), middle, scratch_.end());
    if (scratch_.size() % 2 == 1) return *middle;
    return (*middle + *std::max_element(scratch_.begin(), middle)) / 2;
  }

  /// Turns feature `f` of the samples into deviations, and returns the scale for all of them.
  float centre(Series& series, std::size_t f) {
    scratch_.clear();
    for (Sample& sample : samples_) scratch_.push_back(sample.value[f] -= sample.cell->offset[f]);
    float level = median();
    if (samples_.size() == 2 && series.seen >= kWarmUp) {
      // Two ranks have no majority. The one that stayed nearer to the past sets the level.
      const bool first =
          std::abs(scratch_[0] - series.level[f]) < std::abs(scratch_[1] - series.level[f]);
      level = scratch_[first ? 0 : 1];
    }
    series.level[f] += (level - series.level[f]) * (series.seen == 0 ? 1 : 0.25F);

    scratch_.clear();
    for (Sample& sample : samples_) scratch_.push_back(std::abs(sample.value[f] -= level));
    const float now = 1.48F * median();
    float& pooled = series.pooled[f];
    const float scale = std::max(kMinScale, pooled);
    // The first deviations still hold the ranks' offsets.
    if (series.seen >= kWarmUp) {
      pooled += (std::min(now, 3 * scale) - pooled) / 64;
    } else if (series.seen > 0) {
      pooled += (now - pooled) / static_cast<float>(series.seen);
    }
    // When many ranks scatter at once, as in a loss spike, no one of them stands out.
    return samples_.size() > 2 ? std::max(scale, now) : scale;
  }

  /// Updates one rank's baseline and score with its deviations, and may raise an alarm.
  static void judge(const Sample& sample, const Features& scales, float threshold,
                    std::vector<Alarm>& alarms) {
    Cell& cell = *sample.cell;
    const Step step = sample.record->step();
    if (cell.seen < kWarmUp) {
      const auto seen = static_cast<float>(++cell.seen);
      for (std::size_t f = 0; f < kFeatures; ++f) {
        cell.offset[f] += sample.value[f] / seen;
        if (seen > 1) cell.spread[f] += (std::abs(sample.value[f]) - cell.spread[f]) / (seen - 1);
      }
      cell.last_usual = step;
      return;
    }

    float squares = 0;
    float largest = 0;
    std::size_t worst = 0;
    // While the score rises, the baseline adapts slowly, or it would absorb the fault.
    const bool learn = cell.alarmed || cell.score < threshold / 8;
    for (std::size_t f = 0; f < kFeatures; ++f) {
      const float scale = std::max(scales[f], 1.25F * cell.spread[f]);
      const float z = std::abs(sample.value[f]) / scale;
      squares += z * z;
      if (z > largest) largest = z, worst = f;
      const float clipped = std::clamp(sample.value[f], -3 * scale, 3 * scale);
      cell.offset[f] += clipped / (learn ? 32.0F : 256.0F);
      if (learn) cell.spread[f] += (std::abs(clipped) - cell.spread[f]) / 64;
    }

    // The cap demands persistence: no fewer than seven observations reach the threshold.
    const float evidence = std::min(std::log(0.5F + squares / (20 * kFeatures)), threshold / 6.5F);
    cell.score = std::clamp(cell.score + evidence, 0.0F, threshold);
    if (cell.score == 0) {
      cell.onset = kNever;
      cell.last_usual = step;
      cell.alarmed = false;
    } else if (cell.onset == kNever && (evidence > 0.5F || cell.score > 2)) {
      cell.onset = step;
      cell.onset_order = sample.record->label.order;
    }
    if (cell.score < threshold || std::exchange(cell.alarmed, true)) return;
    constexpr const char* kNames[] = {"norm", "largest magnitude", "kurtosis", "typical magnitude"};
    alarms.push_back({*sample.record, cell.onset, cell.last_usual, cell.onset_order, kNames[worst],
                      std::exp2(static_cast<double>(sample.value[worst]))});
  }

  std::atomic<std::int64_t>* cells_left_;
  std::unordered_map<std::uint64_t, Series> series_;
  std::vector<Sample> samples_;
  std::vector<float> scratch_;
  Tally tally_;
};

}  // namespace sdcwatch::detail
