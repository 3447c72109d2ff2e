#pragma once

#include <sdcwatch/verify/detail/check/check_queue.hpp>

namespace sdcwatch::detail {

/// Runs the operation of a confirmed mismatch on each set of SMs in turn, beside the job, from the
/// snapshot buffer. See Note [A GPU as its own reference]. Nothing waits for it. Not thread-safe.
class SmSweep {
 public:
  SmSweep(OpCheck check, const Addresses& snapshot)
      : check_(std::move(check)), snapshot_(snapshot) {}

  [[nodiscard]] std::uint64_t step() const noexcept { return check_.entry.step; }

  /// False if the result is another check's. `result` is null if the ring has dropped it.
  bool takes(std::uint64_t number, const CheckResult* result) {
    if (number != awaited_) return false;
    awaited_.reset();
    if (result != nullptr)
      arrived_.assign(&result->digests[CheckResult::kPlainReruns],
                      &result->digests[CheckResult::kTransformedReruns]);
    return true;
  }

  /// Queues the next set's runs, if the last set's are done. Returns the outcome in words, once
  /// there is one. Call it between steps, since making a set may wait for the GPU.
  std::optional<std::string> advance(CheckQueue& queue) {
    if (awaited_) return std::nullopt;
    if (failure_) return failure_;
    try {
      if (!sets_) runs_.resize((sets_ = queue.executor().split(1))->count());
      if (!arrived_.empty()) {
        SetRuns& set = runs_[turns_++ % runs_.size()];
        set.sms = sets_->sms();
        set.digests.insert(set.digests.end(), arrived_.begin(), arrived_.end());
        arrived_.clear();
      }
      if (turns_ != 0 && turns_ % runs_.size() == 0) {
        const SmEvidence found = weigh(runs_);
        if (found.names_sms() || found.is_everywhere || turns_ == kRounds * runs_.size())
          return describe(found);
      }
      CheckQueue::Builder builder(queue, sets_->open(turns_ % runs_.size()));
      awaited_ = builder.handle().number;
      builder.rerun(check_.call, snapshot_, *check_.rerun, 0, check_.loose);
    } catch (const Error& error) {
      failure_ = fmt::format("no SM is named, since {}", error.what());
    }
    check_.rerun->release();
    return awaited_ ? std::nullopt : failure_;
  }

  /// A set must outlive its work, so one that still has some is left to the end of the process.
  void abandon() noexcept {
    static std::atomic<SmSets*> kept = nullptr;  // It stays reachable, for leak checkers.
    if (awaited_) kept = sets_.release();
  }

 private:
  static constexpr std::size_t kRounds = 4;

  OpCheck check_;
  Addresses snapshot_;
  std::unique_ptr<SmSets> sets_;
  std::vector<SetRuns> runs_;
  std::size_t turns_ = 0;  ///< How many times a set has had its runs.
  std::optional<std::uint64_t> awaited_;
  std::vector<std::uint64_t> arrived_;
  std::optional<std::string> failure_;
};

}  // namespace sdcwatch::detail
