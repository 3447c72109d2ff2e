#pragma once

#include <mutex>
#include <numeric>
#include <sdcwatch/evidence/entry.hpp>

namespace sdcwatch::detail {

/// Sums of what a rank has logged, for the job's own dashboards. The drain adds, and any thread may
/// read. They lag the job by as much as the log does.
class RankTotals {
 public:
  struct Values {
    std::uint64_t operations = 0;
    std::uint64_t checked = 0;
    std::uint64_t proofs = 0;
    std::uint64_t lost = 0;  ///< Records that were dropped, and calls that were not recorded.
    std::uint64_t spent_ns[2] = {};  ///< By the host's clock, and by the GPU's.
    std::uint64_t elapsed_ns[2] = {};

    /// As in the verdict, the larger of the two clocks' shares.
    [[nodiscard]] double overhead() const noexcept {
      const auto share = [&](int clock) {
        return static_cast<double>(spent_ns[clock]) /
               static_cast<double>(std::max<std::uint64_t>(1, elapsed_ns[clock]));
      };
      return std::max(share(0), share(1));
    }
  };

  void add(const VerifyStats& stats) {
    if (stats.checkpointing) return;
    const std::lock_guard lock(mutex_);
    values_.operations += stats.seen;
    values_.checked += stats.checked;
  }

  void add(const OverheadEntry& entry) {
    const std::lock_guard lock(mutex_);
    const int clock = entry.on_device ? 1 : 0;
    values_.elapsed_ns[clock] += entry.elapsed_ns;
    values_.spent_ns[clock] += std::reduce(entry.spent_ns.begin(), entry.spent_ns.end());
  }

  void add_lost(std::uint64_t records) {
    const std::lock_guard lock(mutex_);
    values_.lost += records;
  }

  void add_proof() {
    const std::lock_guard lock(mutex_);
    ++values_.proofs;
  }

  [[nodiscard]] Values values() const {
    const std::lock_guard lock(mutex_);
    return values_;
  }

 private:
  mutable std::mutex mutex_;
  Values values_;
};

}  // namespace sdcwatch::detail
