#pragma once

// Notices when a rank's own statistics turn odd. That blames nobody: it only tells verification
// where to look, so it can be far more jumpy than the judge.

#include <cmath>
#include <optional>
#include <sdcwatch/ring/record.hpp>
#include <utility>
#include <vector>

namespace sdcwatch::detail {

class Scent {
 public:
  /// Gives the record's `order` if it is the first odd one of its step.
  std::optional<std::uint32_t> observe(const Record& record) {
    const Label& label = record.label;
    const Totals& totals = record.result.totals;
    if (label.kind > Kind::kActivation || !has(record.result.parts, Parts::kMoments)) return {};
    const std::size_t index = 2 * std::size_t{label.site} + static_cast<std::size_t>(label.kind);
    if (index >= sites_.size()) sites_.resize(index + 1);
    Site& site = sites_[index];

    bool odd = totals.nan_count != 0 && (label.flags & kScaled) == 0;
    if (totals.moments.abs_max > 0) {
      const double off = std::log2(totals.moments.abs_max) - site.octave;
      odd = odd || (site.samples == kMemory && off > std::max(3.0, 8 * site.spread));
      site.samples = std::min(site.samples + 1, kMemory);
      // An outlier moves the baseline little, so that the next one is odd too.
      const double move = odd ? std::min(off, 1.0) : off;
      site.octave += move / site.samples;
      if (site.samples > 1) site.spread += (std::abs(move) - site.spread) / site.samples;
    }
    if (!odd || std::exchange(last_odd_, label.step) == label.step) return {};
    return label.order;
  }

 private:
  static constexpr int kMemory = 8;

  struct Site {
    double octave = 0;
    double spread = 0;
    int samples = 0;
  };

  std::vector<Site> sites_;
  std::optional<std::uint64_t> last_odd_;
};

}  // namespace sdcwatch::detail
