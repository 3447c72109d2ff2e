#pragma once

// Shares `Config::budget` among the checks. During a step the hooks add up a `Demand`; at its end
// the `Planner` turns that into the next step's `Plan`. No clock is read, so peers that do the same
// work make the same plan without talking. docs/budget.md is the manual.

#include <array>
#include <cmath>
#include <mutex>
#include <sdcwatch/monitor/config.hpp>
#include <sdcwatch/monitor/detail/budget/cost_model.hpp>

namespace sdcwatch::detail {

/// The gradients or the activations of a step, if every byte were read.
struct StatisticsDemand {
  ScanWork work;
  double passes = 1;  ///< The forward or backward passes that the work is spread over.
};

/// What a step did, and what checking all of it would have taken.
struct Demand {
  double operations = 0;  ///< All that the hooks saw.
  double operations_ns = 0;
  double autograd_nodes = 0;

  StatisticsDemand gradients;
  StatisticsDemand activations;
  ScanWork replicas;
  ScanWork forward_digests;  ///< For comparing the two passes of activation checkpointing.
  std::uint64_t recomputes_left_out = 0;  ///< Recomputed layers whose turn it was not.
  double collective_ns = 0;
  ScanWork fixed;           ///< What no plan can reduce.
  double hook_ns = 0;       ///< The host's time in hooks, apart from launches.
  bool has_graphs = false;  ///< CUDA graphs repeat scans that no hook counts.
};

/// How much of the gradients or the activations to read.
struct Sampling {
  std::uint32_t period = 1;  ///< One pass in this many.
  std::uint16_t stride = 1;  ///< One tile in this many. It is odd, since rows are often 2^n tiles.

  [[nodiscard]] static std::uint16_t stride_after(std::uint16_t stride) noexcept {
    return static_cast<std::uint16_t>(stride == 1 ? 3 : 2 * stride - 1);
  }
};

/// What to check in a step. With N *turns*, each item is checked in one step of N. Turns are powers
/// of two, so ranks whose plans differ still have the checks of the smaller plan in common.
struct Plan {
  static constexpr std::uint32_t kMaxTurns = 64;

  Sampling gradients;
  Sampling activations;
  std::uint32_t replica_turns = 1;
  std::uint32_t forward_digest_turns = 1;
  std::optional<double> collective_ns;  ///< Empty if the budget sets no limit.
  /// The time for second runs, which `allot` shares out. Empty if the step's length is unknown.
  std::optional<double> verify_ns;
};

/// Makes one plan. It estimates the length of the step, gives scans what they need up to half of
/// the budget, and gives verifying the rest.
class Planner {
 public:
  Planner(const Demand& demand, const Config& config, const CostModel& model) noexcept
      : demand_(demand), config_(config), model_(model) {}

  /// If nothing is known of the step, everything is scanned.
  [[nodiscard]] Plan make() const noexcept {
    if (demand_.operations == 0 && demand_.autograd_nodes == 0) return {};

    // Both are lower bounds, since no hook sees every kernel.
    const double device = demand_.operations_ns;
    const double host =
        demand_.autograd_nodes * CostModel::kAutogradNodeNs + demand_.operations * model_.launch_ns;
    const double earned = config_.budget * (model_.is_gpu ? std::max(device, host) : device + host);
    const double floor = config_.budget * model_.least_step_ns;
    const double host_idle = model_.is_gpu ? std::max(0.0, device - 2 * host) : 0;
    const double hooks = std::max(0.0, demand_.hook_ns - host_idle);

    Plan plan;
    const double for_scans = std::max(kScanShare * earned - hooks, kScanShare * floor);
    const double scans = std::max(plan_scans(plan, for_scans), demand_.has_graphs ? for_scans : 0);
    plan_verifying(plan,
                   std::max(std::max(earned - hooks, floor) - scans, std::max(earned, floor) / 2));
    return plan;
  }

 private:
  /// Just under half, since the collectives whose turn it is vary in size.
  static constexpr double kScanShare = 0.45;
  /// Of the scans' time, the most that exact gradient norms take from the other scans.
  static constexpr double kForExactGradients = 0.7;
  static constexpr double kMostStatisticsLaunches = 12;
  static constexpr std::uint16_t kMaxStride = 257;

  /// Fits the scans into `allowed` nanoseconds, and returns the time that they will take.
  double plan_scans(Plan& plan, double allowed) const noexcept {
    const bool plans_collectives = !given_scan_bytes(config_);
    const double fixed = model_.time_of(demand_.fixed) + model_.launch_ns;  // And the step's mark.
    const double room = std::max(allowed - fixed, allowed / 2);
    const double exact = time_of(demand_.gradients, fewest_passes(demand_.gradients, room));
    const bool is_exact = exact <= kForExactGradients * room;
    const double level = fair_share(
        {is_exact ? 0 : exact, model_.time_of(demand_.activations.work),
         model_.time_of(demand_.replicas), plans_collectives ? demand_.collective_ns : 0},
        is_exact ? room - exact : room);

    plan.gradients =
        is_exact ? fewest_passes(demand_.gradients, room) : fit(demand_.gradients, level);
    plan.activations = fit(demand_.activations, level);
    plan.replica_turns = turns_for(demand_.replicas, level);
    if (plan.replica_turns == 2) plan.replica_turns = 4;  // Else a step would log 32 aggregates.
    const double spent = time_of(demand_.gradients, plan.gradients) +
                         time_of(demand_.activations, plan.activations) +
                         model_.time_of(demand_.replicas) / plan.replica_turns;
    if (!plans_collectives) return fixed + spent + std::min(demand_.collective_ns, level);
    const double for_collectives = demand_.collective_ns <= room - spent ? room - spent : level;
    plan.collective_ns = for_collectives;
    return fixed + spent + std::min(demand_.collective_ns, for_collectives);
  }

  void plan_verifying(Plan& plan, double allowed) const noexcept {
    plan.forward_digest_turns =
        turns_for(demand_.forward_digests, given_verify(config_) ? allowed : allowed / 2);
    plan.verify_ns = std::max(
        allowed - model_.time_of(demand_.forward_digests) / plan.forward_digest_turns, allowed / 4);
  }

  /// Max-min fairness: the most that one scan may take, if those that need less leave it the rest.
  static double fair_share(std::array<double, 4> needs, double room) noexcept {
    std::ranges::sort(needs);
    for (std::size_t i = 0; i + 1 < needs.size(); ++i) {
      const double even = room / static_cast<double>(needs.size() - i);
      if (needs[i] > even) return even;
      room -= needs[i];
    }
    return room;
  }

  [[nodiscard]] double time_of(const StatisticsDemand& demand, Sampling sampling) const noexcept {
    ScanWork work = demand.work;
    work.bytes /= sampling.stride;
    return model_.time_of(work) / sampling.period;
  }

  /// How many passes must take turns for the launches alone to fit. Sampling within a tensor saves
  /// bytes, but no launch.
  [[nodiscard]] Sampling fewest_passes(const StatisticsDemand& demand,
                                       double allowed) const noexcept {
    const double launches = model_.is_gpu ? demand.work.launches : 0;
    const double base = model_.time_of(ScanWork{launches, demand.work.tensors, 0});
    const double wanted =
        std::max(launches / kMostStatisticsLaunches, 2 * base / std::max(allowed, 1.0));
    return {static_cast<std::uint32_t>(
        std::clamp(std::ceil(wanted), 1.0, std::max(1.0, demand.passes)))};
  }

  /// The densest sampling that takes at most `allowed` nanoseconds.
  [[nodiscard]] Sampling fit(const StatisticsDemand& demand, double allowed) const noexcept {
    if (model_.time_of(demand.work) <= allowed && demand.work.launches <= kMostStatisticsLaunches)
      return {};
    Sampling sampling = fewest_passes(demand, allowed);
    const double reading = model_.time_of(ScanWork{0, 0, demand.work.bytes}) / sampling.period;
    const double for_reading =
        std::max(allowed - (time_of(demand, sampling) - reading), allowed / 4);
    while (sampling.stride < kMaxStride && reading / sampling.stride > for_reading)
      sampling.stride = Sampling::stride_after(sampling.stride);
    return sampling;
  }

  [[nodiscard]] std::uint32_t turns_for(const ScanWork& work, double allowed) const noexcept {
    std::uint32_t turns = 1;
    while (turns < Plan::kMaxTurns && model_.time_of(work) / turns > allowed) turns *= 2;
    return turns;
  }

  const Demand& demand_;
  const Config& config_;
  const CostModel& model_;
};

/// Gathers a step's demand, and holds the plan in force. Thread-safe.
class Budget {
 public:
  Budget(const Config& config, const CostModel& model) : config_(config), model_(model) {}

  [[nodiscard]] const CostModel& model() const noexcept { return model_; }

  [[nodiscard]] Plan plan() const {
    const std::lock_guard lock(mutex_);
    return plan_;
  }

  /// Calls `add(Demand&)` on the step's demand, under the lock.
  template <class Add>
  void note(Add&& add) {
    const std::lock_guard lock(mutex_);
    add(demand_);
  }

  /// Plans the next step. One that `scans_all` has exact gradients and every collective scanned,
  /// whatever that costs.
  Plan end_step(bool scans_all) {
    const std::lock_guard lock(mutex_);
    plan_ = Planner(demand_, config_, model_).make();
    demand_ = {};
    if (scans_all) {
      plan_.gradients = {};
      plan_.collective_ns.reset();
    }
    return plan_;
  }

 private:
  const Config& config_;
  const CostModel model_;
  mutable std::mutex mutex_;
  Demand demand_;
  Plan plan_;
};

}  // namespace sdcwatch::detail
