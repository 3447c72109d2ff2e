#pragma once

// Estimates the work of each kind of kernel, for the budget and for the verdict's coverage.

#include <cmath>
#include <mutex>
#include <sdcwatch/evidence/kernel_entry.hpp>
#include <sdcwatch/monitor/detail/budget/cost_model.hpp>
#include <utility>

namespace sdcwatch::detail {

/// The work of one call, as its hook sees it.
struct CallWork {
  OpWork work;
  double portion = 1;  ///< How much of it one check covers, as with one tensor of a list.
  Obstacle obstacle = Obstacle::kNone;
};

/// The meter of one kind of kernel. Only some calls are measured, and their mean stands for the
/// rest. Thread-safe.
class OpMeter {
 public:
  /// The last step's calls.
  struct Step {
    double work_ns = 0;
    double reachable_ns = 0;
    double verify_ns = 0;  ///< For checking each of those that are in reach.
  };

  /// The sums over some calls.
  struct Works {
    OpWork all;
    OpWork barred;
    OpWork in_checks;
    OpWork tapped;  ///< The part of that in CUDA graphs.
    Obstacle obstacle = Obstacle::kNone;

    void add(const CallWork& call, bool is_in_graph = false) noexcept {
      all += call.work;
      if (call.obstacle != Obstacle::kNone) {
        obstacle = call.obstacle;
        barred += call.work;
        return;
      }
      const OpWork part{1, call.work.flops * call.portion, call.work.bytes * call.portion};
      in_checks += part;
      if (is_in_graph) tapped += part;
    }

    [[nodiscard]] double time_to_verify(const CostModel& model, bool are_gemms) const noexcept {
      return model.time_to_verify(in_checks, are_gemms) + model.time_to_tap(tapped);
    }
  };

  /// The mean follows the last `memory` measured calls, or the last two measured steps if those had
  /// more.
  explicit OpMeter(double memory) noexcept : memory_(memory) {}

  void measure(const CallWork& call) {
    Works one;
    one.add(call);
    measure(one);
  }
  void measure(const Works& calls) {
    const std::lock_guard lock(mutex_);
    for (const auto part : kParts) state_.measured.*part += calls.*part;
    if (calls.obstacle != Obstacle::kNone) state_.obstacle = calls.obstacle;
  }

  /// Counts a sampled call. `loose` is the share of its results that were held to a tolerance.
  void note_checked(double loose) {
    const std::lock_guard lock(mutex_);
    ++state_.totals.checked;
    ++state_.checks;
    state_.totals.loose += loose;
  }
  /// Counts a call that was compared with its twin.
  void note_twin() {
    const std::lock_guard lock(mutex_);
    ++state_.totals.twins;
  }
  void note_failed(Obstacle obstacle) {
    const std::lock_guard lock(mutex_);
    ++state_.totals.failed;
    state_.obstacle = obstacle;
  }

  /// The mean so far, with the check and the step that are under way.
  double checks_per_step() {
    const std::lock_guard lock(mutex_);
    return (state_.checks + 1) / (state_.steps + 1);
  }

  /// Ends a step that had so many calls.
  Step end_step(double calls, const CostModel& model, bool are_gemms) {
    const std::lock_guard lock(mutex_);
    learn();
    ++state_.steps;
    const auto& [all, barred, in_checks, tapped, obstacle] = state_.mean;
    Totals& totals = state_.totals;
    totals.calls += calls;
    totals.work_ns += calls * model.time_of(all);
    totals.barred_ns += calls * model.time_of(barred);
    totals.in_checks_ns += calls * model.time_of(in_checks);
    return {calls * model.time_of(all), calls * (model.time_of(all) - model.time_of(barred)),
            calls * state_.mean.time_to_verify(model, are_gemms)};
  }

  /// What has been added up since the last call, without a name or a step.
  KernelEntry take_entry() {
    const std::lock_guard lock(mutex_);
    const Totals sum = std::exchange(state_.totals, {});
    const auto whole = [](double value) { return static_cast<std::uint64_t>(std::ceil(value)); };
    const double checked_ns = std::min(
        sum.work_ns, sum.in_checks_ns * (sum.checked + sum.twins) / std::max(sum.calls, 1.0));
    return {.name = {},
            .obstacle = state_.obstacle,
            .work_ns = whole(sum.work_ns),
            .barred_ns = whole(std::min(sum.barred_ns, sum.work_ns)),
            .checked_ns = whole(checked_ns),
            .loose_ns = whole(checked_ns * std::min(1.0, sum.loose / std::max(sum.checked, 1.0))),
            .tried = whole(sum.checked + sum.failed),
            .failed = whole(sum.failed)};
  }

  void reset() {
    const std::lock_guard lock(mutex_);
    state_ = {};
  }

 private:
  static constexpr std::array kParts{&Works::all, &Works::barred, &Works::in_checks,
                                     &Works::tapped};

  struct Totals {
    double calls = 0;
    double work_ns = 0;
    double barred_ns = 0;
    double in_checks_ns = 0;
    double checked = 0;
    double twins = 0;
    double loose = 0;
    double failed = 0;
  };
  struct State {
    Works measured;  ///< In this step.
    Works mean;      ///< Of one call.
    double samples = 0;
    double checks = 0;
    double steps = 0;
    Totals totals;
    Obstacle obstacle = Obstacle::kNone;
  };

  void learn() noexcept {
    const Works measured = std::exchange(state_.measured, {});
    const double count = measured.all.ops;
    if (count == 0) return;
    const double samples = state_.samples =
        std::min(state_.samples + count, std::max(memory_, 2 * count));
    for (const auto part : kParts) {
      state_.mean.*part = state_.mean.*part * (1 - count / samples);
      state_.mean.*part += measured.*part * (1 / samples);
    }
  }

  const double memory_;
  std::mutex mutex_;
  State state_;
};

}  // namespace sdcwatch::detail
