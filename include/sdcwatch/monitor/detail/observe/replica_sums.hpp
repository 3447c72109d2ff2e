#pragma once

#include <map>
#include <sdcwatch/monitor/detail/drain/observer.hpp>

namespace sdcwatch::detail {

/// Adds a tensor to a hash of several, which depends on neither their names nor their order.
constexpr void add_tensor(std::uint64_t& hash, std::uint64_t count, std::uint64_t digest) noexcept {
  hash += mix(digest, count);
}

/// Sums the replicas that the last step recorded, for each group. A rank that saves alone can then
/// show that its state is still the one that the judge has compared with its peers'. That takes a
/// model small enough for every step to record all of it.
class ReplicaSums {
 public:
  explicit ReplicaSums(DrainLog& log) noexcept : log_(log) {}

  void observe(const Record& record) {
    const Label& label = record.label;
    if (label.kind != Kind::kReplica || label.has(kDerived | kSetting) ||
        (label.work & kPresumed) != 0)
      return;
    Sum& sum = open_[log_.group(label.group).id];
    sum.step = label.step;
    ++sum.tensors;
    add_tensor(sum.digest, record.result.totals.count, record.result.totals.digest);
  }

  void end_step() {
    ended_.swap(open_);
    open_.clear();
  }

  /// Sets `at_rest` wherever the last step recorded the same tensors.
  void compare(WeightsEntry& weights) const {
    for (ReplicaDigest& replicas : weights.replicas) {
      const auto sum = ended_.find(replicas.group);
      if (replicas.is_derived || sum == ended_.end() || sum->second.step + 1 != weights.step ||
          sum->second.tensors != replicas.tensors)
        continue;
      replicas.at_rest =
          sum->second.digest == replicas.digest ? AtRest::kUnchanged : AtRest::kChanged;
    }
  }

 private:
  struct Sum {
    std::uint64_t step = 0;
    std::uint64_t tensors = 0;
    std::uint64_t digest = 0;
  };

  DrainLog& log_;
  std::map<std::uint64_t, Sum> open_;
  std::map<std::uint64_t, Sum> ended_;
};

}  // namespace sdcwatch::detail
