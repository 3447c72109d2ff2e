#include <random>
#include <sdcwatch/monitor/detail/budget/allotment.hpp>
#include <sdcwatch/monitor/detail/budget/budget.hpp>
#include <sdcwatch/monitor/detail/observe/baseline.hpp>
#include <sdcwatch/monitor/detail/observe/overhead_meter.hpp>

#include "../support/catch.hpp"

using namespace sdcwatch;

namespace {

using detail::Demand;
using detail::Plan;

/// A dense transformer in bf16 with fp32 gradients, under DDP.
Demand transformer(double parameters, double tokens, double layers) {
  const double width = std::sqrt(parameters / layers / 12);
  Demand demand;
  demand.operations = 24 * layers;
  demand.operations_ns = 5e3 * demand.operations + 6 * parameters * tokens / 400e3 +
                         (6 * parameters + 140 * layers * tokens * width) / 3e3;
  demand.gradients.work = {std::ceil(9 * layers / 32), 9 * layers, 4 * parameters};
  demand.activations.work = {2, layers, 2 * layers * tokens * width};
  demand.replicas = {27 * layers / 32, 27 * layers, 12 * parameters};
  demand.collective_ns = 8 * parameters / 3000 + 12'500 * std::ceil(parameters / 6e6);
  return demand;
}

Plan plan_for(const Demand& demand, const Config& config = {}) {
  return detail::Planner(demand, config, detail::CostModel::gpu()).make();
}

/// What a plan takes, in milliseconds, by the figures of docs/budget.md.
struct Cost {
  double step, scans, verifying;

  Cost(const Demand& d, const Plan& plan) {
    const auto time = [](double launches, double bytes) {
      return 1e3 * (launches * 5e-6 + bytes / 3e12);
    };
    const auto sampled = [&](const detail::ScanWork& work, detail::Sampling sampling) {
      return time(work.launches, work.bytes / sampling.stride) / sampling.period;
    };
    step = d.operations_ns / 1e6;
    scans = sampled(d.gradients.work, plan.gradients) +
            sampled(d.activations.work, plan.activations) +
            time(d.replicas.launches, d.replicas.bytes) / plan.replica_turns +
            std::min(d.collective_ns, plan.collective_ns.value_or(d.collective_ns)) / 1e6;
    verifying = plan.verify_ns.value_or(0) / 1e6;
  }
};

TEST_CASE("A plan keeps to the budget, and verifying gets half of it or more", "[budget]") {
  std::mt19937_64 random(GENERATE(range(0U, 200U)));
  const auto between = [&](double low, double high) {
    return low * std::pow(high / low, std::uniform_real_distribution<>()(random));
  };
  const Config config{.budget = between(0.01, 0.05)};
  const Demand demand = transformer(between(1e8, 2e10), between(4096, 65536), between(8, 48));

  const Cost cost(demand, plan_for(demand, config));

  const double allowed = config.budget * std::max(cost.step, 30.0);
  CHECK(cost.scans + cost.verifying <= 1.000001 * allowed);
  CHECK(cost.scans + cost.verifying >= 0.8 * allowed);
  CHECK(cost.verifying >= cost.scans);
}

TEST_CASE("Kinds of kernel share the time by their work, and each has a turn", "[budget]") {
  std::mt19937_64 random(GENERATE(range(0U, 100U)));
  const auto between = [&](double low, double high) {
    return low * std::pow(high / low, std::uniform_real_distribution<>()(random));
  };
  std::vector<detail::KindDemand> kinds(1 + random() % 80);
  double work = 0;
  double all = 0;
  for (auto& kind : kinds) {
    work += kind.work_ns = between(1, 1e6);
    all += kind.verify_ns = kind.work_ns * between(1, 20);
  }
  kinds[0].is_suspected = random() % 2 == 0;
  const double allowed = all * between(1e-4, 2);

  const std::vector<double> shares = detail::allot(kinds, allowed);

  constexpr double kRounding = 0.79;
  const double for_all = kinds[0].is_suspected ? allowed / 2 : allowed;
  double spent = 0;
  for (std::size_t i = 0; i < kinds.size(); ++i) {
    const double due =
        for_all * (0.9 * kinds[i].work_ns / work + 0.1 / static_cast<double>(kinds.size())) +
        (kinds[i].is_suspected ? allowed / 2 : 0);
    spent += shares[i] * kinds[i].verify_ns;
    CHECK(shares[i] >= kRounding * std::min(1.0, due / kinds[i].verify_ns));
  }
  CHECK(spent <= 1.000001 * allowed);
  CHECK(spent >= kRounding * std::min(allowed, all));
}

TEST_CASE("Gradients are exact where that fits, before any other scan is whole", "[budget]") {
  const Plan many_tokens = plan_for(transformer(1e9, 32768, 16));
  const Plan few_tokens = plan_for(transformer(1e9, 4096, 16));

  CHECK(many_tokens.gradients.stride == 1);
  CHECK(many_tokens.replica_turns > 1);
  CHECK(few_tokens.gradients.stride > 1);
  CHECK(few_tokens.gradients.stride % 2 == 1);
}

TEST_CASE("A very short step gets the floor, in which a small job is scanned whole", "[budget]") {
  const Demand demand = transformer(1e5, 128, 2);

  const Plan plan = plan_for(demand);

  const Cost cost(demand, plan);
  CHECK(cost.step < 1);
  CHECK(cost.scans + cost.verifying == Approx(0.29).margin(0.02));
  CHECK(plan.gradients.stride * plan.activations.stride * plan.replica_turns == 1);
  CHECK(plan.collective_ns >= demand.collective_ns);
}

TEST_CASE("The host's time in hooks is spent only where the host is the limit", "[budget]") {
  Demand demand = transformer(1e9, 8192, 16);
  const auto spent = [&](double autograd_nodes, double hook_ns) {
    demand.autograd_nodes = autograd_nodes;
    demand.hook_ns = hook_ns;
    const Cost cost(demand, plan_for(demand));
    return cost.scans + cost.verifying;
  };

  CHECK(spent(1'000, 500'000) == spent(1'000, 0));
  CHECK(spent(20'000, 0) - spent(20'000, 1'000'000) == Approx(1).margin(0.25));
}

TEST_CASE("Microbatches take turns, so that their number does not add launches", "[budget]") {
  const double passes = GENERATE(8, 64, 512);
  Demand demand = transformer(1e6, 128 * passes, 16);
  demand.gradients = {{3 * passes, 96 * passes, 4e6 * passes}, passes};

  CHECK(demand.gradients.work.launches / plan_for(demand).gradients.period <= 12);
}

TEST_CASE("A given setting, or a step that no hook has seen, leaves the collectives unplanned",
          "[budget]") {
  CHECK(!plan_for(transformer(1e9, 8192, 16), {.scan_bytes_per_step = 1}).collective_ns);
  Demand only_collectives;
  only_collectives.collective_ns = 1e9;
  CHECK(!plan_for(only_collectives).collective_ns);
}

TEST_CASE("The usual outlier of a sampled tensor is no spike, and a new one is", "[budget]") {
  constexpr std::uint32_t kOneIn = 17;
  detail::Baseline baseline;
  int spikes = 0;
  for (std::uint32_t step = 0; step < 500; ++step)
    spikes += baseline.observe_peak(step % kOneIn == 11 ? 1000 : 1, kOneIn, 3) ? 1 : 0;

  CHECK(spikes == 0);
  CHECK(baseline.observe_peak(1e5, kOneIn, 3));
}

TEST_CASE("Overhead entries cover every step but the first, once", "[budget]") {
  const std::uint64_t steps = GENERATE(1U, 2U, 7U, 200U);
  detail::OverheadMeter meter(true);
  std::uint64_t elapsed = 0;
  std::uint64_t spent = 0;
  const auto add = [&](const std::optional<detail::OverheadEntry>& entry) {
    elapsed += entry ? entry->elapsed_ns : 0;
    spent += entry ? entry->spent_ns[2] : 0;
  };
  for (std::uint64_t step = 0; step < steps; ++step)
    add(meter.end_step(step, 5000 + 100 * step, {0, 0, 900 + 3 * step}));
  add(meter.take());

  CHECK(elapsed == 100 * (steps - 1));
  CHECK(spent == 3 * (steps - 1));
}

}  // namespace
