// Suspicions in 100 million healthy rank-steps, and how large a fault must be to raise one.
// generated.hpp describes the data. An argument sets another seed.

#include <sdcwatch/judge/detail/judge.hpp>

#include "generated.hpp"
#include "timing.hpp"

namespace {

using namespace bench;

AttemptVerdict judge(const Scenario& scenario, Workers& workers) {
  std::vector<RankLog> logs;
  for (std::uint32_t rank = 0; rank < scenario.ranks; ++rank) {
    auto source = std::make_unique<GeneratedRank>(scenario, rank);
    logs.push_back({source->identity(), std::move(source)});
  }
  return Judge(std::move(logs), workers).finish();
}

std::uint64_t events_in(const AttemptVerdict& verdict) {
  std::uint64_t events = 0;
  for (const Finding& finding : verdict.findings) events += finding.events;
  return events;
}

}  // namespace

int main(int argc, char** argv) try {
  const std::uint64_t seed =
      argc > 1 ? std::stoull(argv[1]) : 3;  // The thresholds were set on 1 and 2.
  Workers workers(0);
  std::uint64_t rank_steps = 0;
  std::uint64_t suspicions = 0;
  for (const Scenario& healthy :
       {Scenario{2, 1'000'000, 1, false, seed}, Scenario{4, 1'000'000, 1, false, seed},
        Scenario{8, 250'000, 16, false, seed}, Scenario{256, 100'000, 2, false, seed},
        Scenario{16384, 4100, 1, false, seed}}) {
    const std::uint64_t events = events_in(judge(healthy, workers));
    fmt::print("{:6} ranks, {:8} steps, {:2} sites: {} suspicions\n", healthy.ranks, healthy.steps,
               healthy.layers, events);
    std::fflush(stdout);
    rank_steps += healthy.ranks * healthy.steps;
    suspicions += events;
  }
  fmt::print("{} suspicions in {} healthy rank-steps\n", suspicions, rank_steps);

  for (const double fault : {2, 4, 8, 16, 64}) {
    int named = 0;
    int others = 0;
    for (std::uint64_t trial = 0; trial < 100; ++trial) {
      for (const Finding& finding :
           judge({8, 400, 4, false, 1000 * seed + trial, fault}, workers).findings) {
        ++(finding.rank == 1 ? named : others);
      }
    }
    fmt::print(
        "one of 8 ranks {:2} times too large: named in {} of 100 jobs, with {} other findings\n",
        fault, named, others);
  }
} catch (const std::exception& error) {
  return bench::fail(error);
}
