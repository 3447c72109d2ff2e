// A step is cleared only as far as the evidence goes, however the job ends or goes on.

#include <sdcwatch/judge/detail/numeric/mismatch_grader.hpp>
#include <sdcwatch/judge/detail/verdict/last_clean.hpp>

#include "../support/catch.hpp"
#include "../support/gemm_job.hpp"
#include "../support/history.hpp"

using namespace sdcwatch;
using namespace test;

namespace {

/// Each of its steps has 6 checks on each rank, and one of rank 2's fails.
GemmJob struck_once(int steps, int step) {
  return {.steps = steps,
          .config = {.verify = 1},
          .fault = faults::Fault{.max_strikes = 1},
          .faulty_from = step};
}

void await_restart() { std::this_thread::sleep_for(std::chrono::milliseconds(300)); }

}  // namespace

TEST_CASE("A job that stops at its first proof clears no step close to it", "[judge]") {
  const Warnings quiet;
  // 100 ln(100) checks take 76.75 steps.
  CHECK(struck_once(202, 200).verdict().last_clean_step == 200U - 1 - 77);
}

TEST_CASE("Checks that are logged ahead of their steps clear no more steps", "[judge]") {
  const std::uint64_t first = GENERATE(0, 1000);
  const TempFolder folder;
  const Warnings quiet;
  {
    CheckedMonitor monitor({.out = folder.path, .rank = 0, .world_size = 1, .first_step = first});
    // As when the drain starts late.
    for (std::uint64_t step = 0; step < 202; ++step)
      monitor.check(first + step, 6, step == 200 ? 1 : 0);
    for (int step = 0; step < 202; ++step) monitor.step();
  }

  CHECK(judge(folder.path).last_clean_step.value_or(0) == first + 200 - 1 - 77);
}

TEST_CASE("A fault soon after a restart casts doubt on the same card's earlier work", "[judge]") {
  const TempFolder folder;
  const Warnings quiet;
  GemmJob{.config = {.verify = 1}}.run(folder.path);
  await_restart();
  GemmJob resumed = struck_once(12, 10);
  resumed.config.first_step = 200;
  resumed.run(folder.path);

  CHECK(judge(folder.path).last_clean_step == 210U - 1 - 77);
}

TEST_CASE("The size cap neither uproots a resumed attempt, nor makes a proof vanish", "[judge]") {
  const TempFolder folder;
  const Warnings quiet;
  SECTION("resumed") {
    Training{}.run(folder.path);
    await_restart();
    Training{.steps = 400, .config = {.first_step = 40, .max_log_bytes = 64 << 10}}.run(
        folder.path);
    const Verdict verdict = judge(folder.path);
    CHECK(gaps_of(verdict) == "size_cap");
    CHECK(verdict.last_clean_step == 39U);  // Nobody has judged the steps that are gone.
  }
  SECTION("proven") {
    GemmJob{.steps = 20, .config = {.verify = 1}}.run(folder.path);
    await_restart();
    GemmJob job = struck_once(3000, 20);
    job.config.first_step = 20;
    job.sites = 1;
    job.config.max_log_bytes = 64 << 10;
    job.run(folder.path);
    const Verdict verdict = judge(folder.path);
    REQUIRE(gaps_of(verdict) == "size_cap");
    CHECK(findings_of(verdict) == "proof recompute gpu 2@40");
    CHECK_FALSE(verdict.last_clean_step.has_value());
  }
}

TEST_CASE("A lone rank whose GEMM scatters is suspected", "[judge]") {
  const Warnings quiet;
  GemmJob job{.ranks = 1, .steps = 30, .config = {.verify = 1}};
  const int from = GENERATE(0, 20);
  std::uint64_t calls = 0;
  job.after_kernel = [&](GemmJob::Kernel at, std::span<float> result, Values& /*left*/) {
    if (at.step >= from) flip_bit(&result[splitmix(++calls) % result.size()], 0);
  };

  CHECK(findings_of(job.verdict()) == fmt::format("suspicion recompute gpu 0@{}", from));
}

TEST_CASE("A loss's all-reduce does not vouch for gradients that came another way", "[judge]") {
  const TempFolder folder;
  Ranks ranks(folder.path, 4);
  const Values loss(1, 1.0F), total(1, 4.0F);
  for (int step = 0; step < 20; ++step) {
    for (int rank = 0; rank < 4; ++rank) {
      ranks[rank].after(
          ranks[rank].before({.input = loss.data(), .output = total.data(), .count = 1}));
      ranks[rank].record("weight", Values(64, step >= 10 && rank == 2 ? 2 : 1), Role::kReplica);
    }
    ranks.step();
  }
  ranks.close();

  CHECK(findings_of(judge(folder.path)) == "proof replica unplaced 2@10");
}

TEST_CASE("A sampled fault reaches as far back as in the manual's example", "[judge]") {
  const std::vector<detail::Step> events = {1000, 1030, 1070};

  CHECK(detail::step_before_onset(std::span(events).first(1), 8, 1000) == 941);
  CHECK(detail::step_before_onset(events, 8, 1080) == 676);
}

TEST_CASE("Mismatches that all ranks share crowd no proof out, and a full table says so",
          "[judge]") {
  using detail::CheckOutcome;
  const auto [ranks, kinds] = GENERATE(std::pair(1024U, 100U), std::pair(8U, 9000U));
  detail::MismatchGrader recomputes;
  for (std::uint32_t i = 0; i < ranks * kinds; ++i)
    recomputes.add(i % ranks,
                   {.step = 1, .signature = 10 + i / ranks, .outcome = CheckOutcome::kScattered},
                   1);
  for (std::uint32_t rank = 0; rank < 4; ++rank)
    recomputes.add(rank, {.step = 2, .signature = 1, .op_key = 2}, 1);
  recomputes.add(2, {.step = 3, .signature = 1, .op_key = 2, .outcome = CheckOutcome::kTransient},
                 1);

  const auto found = recomputes.episodes(1, [](auto... /*all*/) { return false; });

  CHECK(found.size() == (ranks == 8 ? 0 : 1));
  CHECK(recomputes.first_unweighed() == (ranks == 8 ? 1 : detail::kForever));
}
