#pragma once

// Finds the bad nodes from a set of NCCL sweeps, and chooses the pairs of nodes to sweep next.
//
// A sweep fails if it has wrong data or an error, or is slower than comparable sweeps at some size.
// A failed sweep of two nodes does not say which of them is bad. So each is swept again with a node
// that has passed, and the node that keeps failing is blamed.

#include <fmt/ranges.h>

#include <tuple>

#include "site/health/measurements.hpp"

namespace sdcwatch::health {

/// What a set of sweeps shows about each node. The sweeps must outlive this object.
class NodeIsolation {
 public:
  /// A node is blamed once it has failed `failures_to_blame` sweeps whose other nodes have passed
  /// elsewhere. `tolerance` is the fraction by which a size may be slower than the baseline.
  NodeIsolation(const std::vector<SweepResult>& sweeps, double tolerance,
                std::size_t failures_to_blame)
      : tolerance_(tolerance), failures_to_blame_(failures_to_blame) {
    for (const SweepResult& sweep : sweeps) {
      for (const auto& [bytes, time] : sweep.microseconds)
        times_[key_of(sweep, bytes)].push_back(time);
    }
    for (auto& [key, times] : times_) std::ranges::sort(times);
    for (const SweepResult& sweep : sweeps) {
      const Outcome outcome = judge(sweep);
      for (const std::string& node : sweep.nodes) {
        NodeRecord& record = nodes_[node];
        record.partners.insert(sweep.nodes.begin(), sweep.nodes.end());
        if (!outcome.failure.empty()) record.failures.push_back(outcome);
        if (!outcome.failure.empty()) continue;
        has_any_passed_ = record.has_passed = true;
        record.is_timed = record.is_timed || outcome.is_timed;
        record.is_checked = record.is_checked || sweep.is_checked;
      }
    }
  }

  /// Whether any sweep with the node has passed.
  [[nodiscard]] bool has_passed(const std::string& node) const {
    const auto known = nodes_.find(node);
    return known != nodes_.end() && known->second.has_passed;
  }

  /// Whether the node has neither passed nor been blamed, and so needs another sweep.
  [[nodiscard]] bool is_undecided(const std::string& node) const {
    return !has_passed(node) && blaming_outcome(node) == nullptr;
  }

  /// Pairs each undecided node with a new partner, preferably one that has passed. Every node that
  /// passes is one more partner for the next round, so the rounds grow with the logarithm of the
  /// number of nodes.
  [[nodiscard]] std::vector<std::set<std::string>> next_pairs(const Strings& nodes) const {
    Strings undecided;
    Strings partners;
    for (const std::string& node : nodes) {
      if (has_passed(node)) partners.push_back(node);
      if (is_undecided(node)) undecided.push_back(node);
    }
    std::vector<std::set<std::string>> pairs;
    while (!undecided.empty()) {
      const std::string node = undecided.back();
      undecided.pop_back();
      const auto known = nodes_.find(node);
      for (Strings* pool : {&partners, &undecided}) {
        const auto partner =
            std::find_if(pool->rbegin(), pool->rend(), [&](const std::string& other) {
              return known == nodes_.end() || !known->second.partners.contains(other);
            });
        if (partner == pool->rend()) continue;
        pairs.push_back({node, *partner});
        pool->erase(std::next(partner).base());
        break;
      }
    }
    return pairs;
  }

  /// The results of all nodes, under the name `check`. A failure that no blamed node explains is
  /// noticed on each of the sweep's nodes, and leaves the verdict incomplete.
  [[nodiscard]] Results results(const std::string& check) const {
    Results all;
    for (const auto& [node, entry] : nodes_) {
      const auto& record = entry;  // clang 14 cannot capture a structured binding.
      const std::size_t first = all.size();

      const auto unexplained = std::ranges::find_if(record.failures, [&](const Outcome& outcome) {
        return (!record.has_passed || !outcome.sweep->wrong_sizes.empty()) &&
               std::ranges::none_of(outcome.sweep->nodes, [&](const std::string& each) {
                 return blaming_outcome(each) != nullptr;
               });
      });
      if (const Outcome* blamed = blaming_outcome(node)) {
        const SweepResult& sweep = *blamed->sweep;
        const bool is_wrong = !sweep.wrong_sizes.empty();
        all.push_back(
            {check,
             is_wrong || !sweep.error.empty() ? Status::kFailed : Status::kDegraded,
             blamed->failure,
             {},
             sweep.wrong_gpus.size() == 1 ? "the path to " + *sweep.wrong_gpus.begin() : "",
             is_wrong});
      } else if (unexplained != record.failures.end()) {
        all.push_back({check, Status::kNoticed,
                       unexplained->failure + "; the sweeps do not show which node is the cause"});
        all.push_back(skipped(check, record.has_passed ? "wrong data is unexplained"
                                                       : "no sweep with this node has passed"));
      } else if (!record.has_passed) {
        all.push_back(skipped(check, "all of the node's partners were bad"));
      } else {
        all.push_back(record.is_checked ? Result{check}
                                        : skipped(check, "the sweeps did not check their data"));
        if (!record.is_timed)
          all.push_back(skipped(check + "_speed", "there is no comparable sweep", true));
      }
      for (std::size_t i = first; i < all.size(); ++i) all[i].node = node;
    }
    return all;
  }

 private:
  /// The judgement of one sweep.
  struct Outcome {
    const SweepResult* sweep;
    std::string failure{};  ///< Empty if the sweep has passed.
    std::set<std::uint64_t> slow_sizes{};
    bool is_timed = false;
  };

  /// What the sweeps with one node have shown.
  struct NodeRecord {
    std::vector<Outcome> failures;
    std::set<std::string> partners;
    bool has_passed = false;
    bool is_timed = false;
    bool is_checked = false;
  };

  /// Times are comparable if their kind, ranks, number of nodes and message size are equal.
  using TimingKey = std::tuple<std::string, int, std::size_t, std::uint64_t>;

  static TimingKey key_of(const SweepResult& sweep, std::uint64_t bytes) {
    return {sweep.kind, sweep.ranks, sweep.nodes.size(), bytes};
  }

  [[nodiscard]] Outcome judge(const SweepResult& sweep) const {
    constexpr double kJitterUs = 10;
    constexpr std::uint64_t kLatencyBoundBytes = 1 << 20;
    Outcome outcome{&sweep};
    std::pair<double, std::uint64_t> worst;
    for (const auto& [bytes, time] : sweep.microseconds) {
      const std::vector<double>& times = times_.at(key_of(sweep, bytes));
      // The baseline is the end of the fastest third. The median would not do: suspects run again,
      // so over half of a small fleet's sweeps may be slow.
      const double baseline = std::max(1e-3, times[(times.size() - 1) / 3]);
      outcome.is_timed = outcome.is_timed || times.size() > 1;
      if (time <= baseline * (1 + tolerance_ * (bytes < kLatencyBoundBytes ? 2 : 1)) + kJitterUs)
        continue;
      outcome.slow_sizes.insert(bytes);
      worst = std::max(worst, {time / baseline, bytes});
    }
    if (!sweep.wrong_sizes.empty()) {
      outcome.failure = fmt::format("results were wrong at {} of {} sizes, first at {} bytes",
                                    sweep.wrong_sizes.size(), sweep.microseconds.size(),
                                    *sweep.wrong_sizes.begin());
    } else if (!sweep.error.empty()) {
      outcome.failure = sweep.error;
    } else if (!outcome.slow_sizes.empty()) {
      outcome.failure = fmt::format(
          "the sweep was slow at {} of {} sizes, and took {:.1f} times as long as its peers at {} "
          "bytes",
          outcome.slow_sizes.size(), sweep.microseconds.size(), worst.first, worst.second);
    }
    if (!outcome.failure.empty() && sweep.nodes.size() > 1 && sweep.nodes.size() <= 8)
      outcome.failure = fmt::format("among {}, {}", fmt::join(sweep.nodes, ", "), outcome.failure);
    return outcome;
  }

  /// The failed sweep for which the node is blamed, or null. Slowness must recur at the same size,
  /// since some of thirty sizes will be slow by chance.
  [[nodiscard]] const Outcome* blaming_outcome(const std::string& node) const {
    const auto known = nodes_.find(node);
    if (known == nodes_.end()) return nullptr;
    std::map<std::uint64_t, std::size_t> failures;
    for (const Outcome& outcome : known->second.failures) {
      const SweepResult& sweep = *outcome.sweep;
      const bool is_broken = !sweep.wrong_sizes.empty() || !sweep.error.empty();
      if (sweep.nodes.size() == 1 && !sweep.wrong_sizes.empty()) return &outcome;
      // If no sweep at all has passed, the set-up is the likely cause, and no node is blamed.
      if (known->second.has_passed || !has_any_passed_ ||
          !std::ranges::all_of(sweep.nodes, [&](const std::string& other) {
            return other == node || has_passed(other);
          })) {
        continue;
      }
      for (const std::uint64_t bytes :
           is_broken ? std::set<std::uint64_t>{0} : outcome.slow_sizes) {
        if (++failures[bytes] >= failures_to_blame_) return &outcome;
      }
    }
    return nullptr;
  }

  double tolerance_;
  std::size_t failures_to_blame_;
  bool has_any_passed_ = false;
  std::map<TimingKey, std::vector<double>> times_;  ///< Sorted.
  std::map<std::string, NodeRecord> nodes_;
};

/// Judges runs that someone else has made, of which one that fails is enough to blame a node. A run
/// with a flaw vouches for nobody, and leaves the verdict incomplete.
inline Results judge_runs(const std::vector<SweepResult>& runs, double tolerance) {
  Results results;
  for (const bool are_alone : {true, false}) {
    const char* check = are_alone ? "node_fabric" : "fabric";
    std::vector<SweepResult> whole;
    std::vector<SweepResult> flawed;
    for (const SweepResult& run : runs) {
      if ((run.nodes.size() == 1) == are_alone) (run.flaw.empty() ? whole : flawed).push_back(run);
    }
    const NodeIsolation isolation(whole, tolerance, 1);
    append(results, isolation.results(check));
    for (const SweepResult& run : flawed) {
      const Result skip = skipped(
          check, fmt::format("a run{}{} does not count: {}", run.nodes.empty() ? "" : " on ",
                             fmt::join(run.nodes, ", "), run.flaw));
      const std::size_t before = results.size();
      for (const std::string& node : run.nodes) {
        if (!isolation.has_passed(node)) results.emplace_back(skip).node = node;
      }
      if (results.size() == before) results.push_back(skip);
    }
    if (!are_alone && whole.empty() && flawed.empty())
      results.push_back(skipped(check, "no run was between nodes", true));
  }
  return results;
}

}  // namespace sdcwatch::health
