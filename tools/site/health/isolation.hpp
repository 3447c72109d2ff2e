#pragma once

// Judges sweeps against each other, size by size, and picks the pairs that tell which node is bad.

#include <fmt/ranges.h>

#include <tuple>

#include "sweep.hpp"

namespace sdcwatch::health {

class Isolation {
 public:
  /// A node is blamed once it has spoilt `strikes` sweeps whose other nodes have passed elsewhere.
  Isolation(const std::vector<Sweep>& sweeps, double tolerance, std::size_t strikes)
      : tolerance_(tolerance), strikes_(strikes) {
    for (const Sweep& sweep : sweeps) {
      for (const auto& [bytes, time] : sweep.microseconds)
        times_[key_of(sweep, bytes)].push_back(time);
    }
    for (auto& [key, times] : times_) std::ranges::sort(times);
    for (const Sweep& sweep : sweeps) {
      const Outcome outcome = judge(sweep);
      for (const std::string& node : sweep.nodes) {
        Standing& standing = nodes_[node];
        standing.partners.insert(sweep.nodes.begin(), sweep.nodes.end());
        if (!outcome.why.empty()) standing.failures.push_back(outcome);
        if (!outcome.why.empty()) continue;
        has_any_passed_ = standing.is_cleared = true;
        standing.is_timed = standing.is_timed || outcome.is_timed;
        standing.is_checked = standing.is_checked || sweep.is_checked;
      }
    }
  }

  [[nodiscard]] bool is_cleared(const std::string& node) const {
    const auto known = nodes_.find(node);
    return known != nodes_.end() && known->second.is_cleared;
  }

  [[nodiscard]] bool is_open(const std::string& node) const {
    return !is_cleared(node) && conviction_of(node) == nullptr;
  }

  /// Each pass of a suspect adds a partner for the next round, so rounds grow with the logarithm.
  [[nodiscard]] std::vector<std::set<std::string>> next_pairs(const Words& nodes) const {
    Words open;
    Words partners;
    for (const std::string& node : nodes) {
      if (is_cleared(node)) partners.push_back(node);
      if (is_open(node)) open.push_back(node);
    }
    std::vector<std::set<std::string>> pairs;
    while (!open.empty()) {
      const std::string node = open.back();
      open.pop_back();
      const auto known = nodes_.find(node);
      for (Words* pool : {&partners, &open}) {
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

  [[nodiscard]] Results results(const std::string& check) const {
    Results all;
    for (const auto& [node, standing] : nodes_) {
      const std::size_t first = all.size();
      const bool has_passed = standing.is_cleared;
      const auto unexplained = std::ranges::find_if(standing.failures, [&](const Outcome& outcome) {
        return (!has_passed || !outcome.sweep->wrong_sizes.empty()) &&
               std::ranges::none_of(outcome.sweep->nodes, [&](const std::string& each) {
                 return conviction_of(each) != nullptr;
               });
      });
      if (const Outcome* guilt = conviction_of(node)) {
        const Sweep& sweep = *guilt->sweep;
        const bool is_wrong = !sweep.wrong_sizes.empty();
        all.push_back(
            {check,
             is_wrong || !sweep.error.empty() ? Status::kFailed : Status::kDegraded,
             guilt->why,
             {},
             sweep.wrong_gpus.size() == 1 ? "the path to " + *sweep.wrong_gpus.begin() : "",
             is_wrong});
      } else if (unexplained != standing.failures.end()) {
        all.push_back({check, Status::kNoticed,
                       unexplained->why + "; nothing tells which node is the cause"});
        all.push_back(skipped(
            check, has_passed ? "wrong data is unexplained" : "no sweep with it has passed"));
      } else if (!standing.is_cleared) {
        all.push_back(skipped(check, "all of its partners were bad"));
      } else {
        all.push_back(standing.is_checked ? Result{check}
                                          : skipped(check, "its results were not checked"));
        if (!standing.is_timed)
          all.push_back(
              skipped(check + "_speed", "there is no like sweep to compare it with", true));
      }
      for (std::size_t i = first; i < all.size(); ++i) all[i].node = node;
    }
    return all;
  }

 private:
  struct Outcome {
    const Sweep* sweep;
    std::string why{};  ///< Empty if it has passed.
    std::set<std::uint64_t> slow_sizes{};
    bool is_timed = false;
  };

  struct Standing {
    std::vector<Outcome> failures;
    std::set<std::string> partners;
    bool is_cleared = false;
    bool is_timed = false;
    bool is_checked = false;
  };

  using Key = std::tuple<std::string, int, std::size_t, std::uint64_t>;

  static Key key_of(const Sweep& sweep, std::uint64_t bytes) {
    return {sweep.kind, sweep.ranks, sweep.nodes.size(), bytes};
  }

  [[nodiscard]] Outcome judge(const Sweep& sweep) const {
    constexpr double kJitterUs = 10;
    constexpr std::uint64_t kBoundByLatency = 1 << 20;
    Outcome outcome{&sweep};
    std::pair<double, std::uint64_t> worst;
    for (const auto& [bytes, time] : sweep.microseconds) {
      const std::vector<double>& times = times_.at(key_of(sweep, bytes));
      // Suspects run again, so over half of a small fleet's sweeps may be slow.
      const double usual = std::max(1e-3, times[(times.size() - 1) / 3]);
      outcome.is_timed = outcome.is_timed || times.size() > 1;
      if (time <= usual * (1 + tolerance_ * (bytes < kBoundByLatency ? 2 : 1)) + kJitterUs)
        continue;
      outcome.slow_sizes.insert(bytes);
      worst = std::max(worst, {time / usual, bytes});
    }
    if (!sweep.wrong_sizes.empty()) {
      outcome.why = fmt::format("results were wrong at {} of {} sizes, first at {} bytes",
                                sweep.wrong_sizes.size(), sweep.microseconds.size(),
                                *sweep.wrong_sizes.begin());
    } else if (!sweep.error.empty()) {
      outcome.why = sweep.error;
    } else if (!outcome.slow_sizes.empty()) {
      outcome.why = fmt::format(
          "it was slow at {} of {} sizes, and took {:.1f} times as long as its peers at {} bytes",
          outcome.slow_sizes.size(), sweep.microseconds.size(), worst.first, worst.second);
    }
    if (!outcome.why.empty() && sweep.nodes.size() > 1 && sweep.nodes.size() <= 8)
      outcome.why = fmt::format("among {}, {}", fmt::join(sweep.nodes, ", "), outcome.why);
    return outcome;
  }

  /// Slowness must recur at one size, since of thirty sizes some will be slow by chance.
  [[nodiscard]] const Outcome* conviction_of(const std::string& node) const {
    const auto known = nodes_.find(node);
    if (known == nodes_.end()) return nullptr;
    std::map<std::uint64_t, std::size_t> strikes;
    for (const Outcome& outcome : known->second.failures) {
      const Sweep& sweep = *outcome.sweep;
      const bool is_broken = !sweep.wrong_sizes.empty() || !sweep.error.empty();
      if (sweep.nodes.size() == 1 && !sweep.wrong_sizes.empty()) return &outcome;
      // An error on every node is one of the set-up.
      if (known->second.is_cleared || !has_any_passed_ ||
          !std::ranges::all_of(sweep.nodes, [&](const std::string& other) {
            return other == node || is_cleared(other);
          })) {
        continue;
      }
      for (const std::uint64_t bytes :
           is_broken ? std::set<std::uint64_t>{0} : outcome.slow_sizes) {
        if (++strikes[bytes] >= strikes_) return &outcome;
      }
    }
    return nullptr;
  }

  double tolerance_;
  std::size_t strikes_;
  bool has_any_passed_ = false;
  std::map<Key, std::vector<double>> times_;
  std::map<std::string, Standing> nodes_;
};

}  // namespace sdcwatch::health
