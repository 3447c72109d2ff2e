#include <barrier>

#include "../support/catch.hpp"
#include "../support/gemm_job.hpp"

using namespace sdcwatch;
using namespace test;

namespace {

/// Ranks on threads of their own, which meet in each step, as in an all-reduce.
struct StoppableJob {
  static constexpr int kRanks = 8;
  static constexpr int kFaulty = 5;

  std::vector<int> last_steps = std::vector<int>(kRanks);
  std::vector<int> refused_checkpoints = std::vector<int>(kRanks);

  void run(const std::filesystem::path& out, const Config& config,
           const std::function<bool()>& is_over) {
    Ranks monitors(out, kRanks, config);
    std::atomic<bool> over = false;
    std::barrier meeting(kRanks, [&]() noexcept { over = is_over(); });
    std::vector<std::jthread> threads(kRanks);
    for (int rank = 0; rank < kRanks; ++rank) {
      threads[rank] = std::jthread([&, rank] {
        Verifier verifier(monitors[rank]);
        faults::Defect defect({.skipped_calls = 80, .max_strikes = rank == kFaulty ? 1U : 0U});
        Values values(16);
        for (int& step = last_steps[rank]; !over && step < 3000; ++step) {
          verifier.run("fill", {{values, Access::kWrite}}, [&](std::span<void* const> at) {
            std::fill_n(static_cast<float*>(at[0]), 16, 1.0F);
            defect.next(faults::kFloat32, 16, 16).apply(at[0]);
          });
          std::this_thread::sleep_for(std::chrono::milliseconds(20));
          meeting.arrive_and_wait();
          monitors[rank].step();
          refused_checkpoints[rank] += monitors[rank].may_checkpoint() ? 0 : 1;
          if (monitors[rank].should_stop()) return meeting.arrive_and_drop();
        }
      });
    }
  }
};

}  // namespace

TEST_CASE("Eight ranks stop after the same step on one rank's proof", "[control]") {
  const TempFolder folder;
  const Warnings quiet;
  StoppableJob job;

  job.run(folder.path, {.verify = 1, .on_fault = OnFault::kStop}, [] { return false; });

  CHECK(job.last_steps[0] < 3000);
  CHECK(job.last_steps == std::vector<int>(8, job.last_steps[0]));
  for (const int refused : job.refused_checkpoints) CHECK(refused > 0);
  const Verdict verdict = judge(folder.path);
  CHECK(findings_of(verdict) == "proof recompute gpu 5@40");
  CHECK(gaps_of(verdict).empty());

  // What the last attempt was told does not stop the next.
  StoppableJob next;
  int steps = 0;
  next.run(folder.path, {.verify = 0, .on_fault = OnFault::kStop},
           [&] { return ++steps > job.last_steps[0] + 2; });
  CHECK(next.last_steps[0] > job.last_steps[0] + 1);
  CHECK(next.refused_checkpoints == std::vector<int>(8));
}

TEST_CASE("Otherwise a proof is called back on its rank, and not even a throw stops the job",
          "[control]") {
  const TempFolder folder;
  const Warnings warnings;
  std::vector<Proof> proofs;
  StoppableJob job;

  job.run(folder.path,
          {.verify = 1,
           .on_proof =
               [&](const Proof& proof) {
                 proofs.push_back(proof);
                 throw proof.step;  // NOLINT(bugprone-std-exception-baseclass): as users may.
               }},
          [&] { return !proofs.empty(); });

  REQUIRE(proofs.size() == 1);
  CHECK(proofs[0].step == 40);
  CHECK(proofs[0].site == "fill #0");
  CHECK(job.refused_checkpoints == std::vector<int>(8));
  CHECK_THAT(warnings.text(), contains("rank 5 has confirmed a mismatch at step 40"));
}

TEST_CASE("A judge's order has every collective scanned, where the budget had them take turns",
          "[control]") {
  const TempFolder folder;
  const auto recorder = std::make_shared<detail::Recorder>(
      Config{.out = folder.path, .rank = 0, .world_size = 2, .job_id = "job"}, nullptr,
      detail::CostModel::cpu());
  Values values(1 << 20);
  const Collective call{Operation::kAllReduce, values.data(), values.data(), values.size()};
  const auto scanned_in_a_step = [&] {
    int scanned = 0;
    for (int i = 0; i < 16; ++i)
      scanned +=
          detail::CollectiveRecorder::is_sampled(recorder->collectives().admit(call, nullptr)) ? 1
                                                                                               : 0;
    recorder->shared().budget.note([](detail::Demand& demand) {
      demand.operations = 1;
      demand.operations_ns = 1e5;
    });
    recorder->end_step(nullptr);
    return scanned;
  };

  CHECK(scanned_in_a_step() == 16);
  CHECK(scanned_in_a_step() <= 2);
  CHECK(eventually([&] {
    detail::ControlFile(folder.path, "job").append("scan");
    return scanned_in_a_step() == 16;
  }));
  recorder->close();
}

TEST_CASE("The control file raises the budget of a passive job, whatever else it holds",
          "[control]") {
  const TempFolder folder;
  Monitor monitor({.out = folder.path, .job_id = "job", .verify = 0});
  Verifier verifier(monitor);
  Values values(4);
  const detail::ControlFile file(folder.path, "job");

  CHECK(eventually([&] {
    for (const auto& entry : std::filesystem::directory_iterator(folder.path)) {
      if (entry.is_regular_file())
        std::ofstream(entry.path(), std::ios::app)
            << "2 stop 0\n1 stop -1\n\xff\n1 verify 1000001\n";
    }
    file.append("verify", 1'000'000);
    int runs = 0;
    verifier.run("count", {{values, Access::kUpdate}}, [&](auto /*addresses*/) { ++runs; });
    monitor.step();
    return runs == 2;
  }));
  CHECK(!monitor.should_stop());
}

TEST_CASE("A stop is far enough ahead for all ranks to see it, and not much further", "[control]") {
  using Seconds = detail::StepPace::Seconds;
  constexpr double kInterval = 0.25;
  constexpr double kNotice = 1;
  // The host takes a burst of steps, of which the last one waits for the GPU.
  const int burst = GENERATE(1, 2, 10, 100);
  const double host = GENERATE(2e-5, 1e-3);
  const double gpu = GENERATE(2e-3, 0.1, 10.0);
  const double at_first = GENERATE(1e-3, 5.0);
  CAPTURE(burst, host, gpu, at_first);
  const auto length = [&](std::uint64_t step) {
    return (step + 1) % burst == 0 ? burst * (gpu - host) + host : host;
  };
  detail::StepPace pace{Seconds(kInterval)};
  for (int step = 0; step < 2000; ++step) pace.note(Seconds(at_first));

  constexpr std::uint64_t kSettled = 4000;
  double shortest = 1e9;
  double longest = 0;
  for (std::uint64_t step = 0; step < kSettled + 300; ++step) {
    pace.note(Seconds(length(step)));
    if (step < kSettled) continue;
    double until_stop = 0;
    for (std::uint64_t i = 1; i <= pace.steps().value_or(0); ++i) until_stop += length(step + i);
    shortest = std::min(shortest, until_stop);
    longest = std::max(longest, until_stop);
  }

  CHECK(shortest >= 0.75 * kNotice);
  CHECK(longest <= 2 * kNotice + 5 * burst * gpu);
}

TEST_CASE("A job's pace is unknown at first, and is followed at once when it rises", "[control]") {
  using namespace std::chrono_literals;
  detail::StepPace pace(250ms);

  pace.note(60s);
  CHECK(!pace.steps());
  pace.note(500ms);
  CHECK(pace.steps() == 2);
  for (int step = 0; step < 100; ++step) pace.note(1ms);
  CHECK(pace.steps() >= 250);
}
