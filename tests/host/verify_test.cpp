#include <set>

#include "../support/catch.hpp"
#include "../support/gemm_job.hpp"

using namespace sdcwatch;
using namespace test;
using faults::Effect;
using faults::Spread;
using faults::Trigger;
using Kernel = GemmJob::Kernel;

namespace {

void require_proof_on_the_faulty_rank_alone(const Verdict& verdict) {
  INFO(findings_of(verdict));
  REQUIRE(verdict.outcome() == Outcome::kCorrupt);
  for (const Finding& finding : verdict.findings) {
    CHECK(finding.rank == GemmJob::kFaulty);
    CHECK(finding.check == Check::kRecompute);
  }
}

}  // namespace

TEST_CASE("A sticky fault on one call in ten is proven within 200 steps", "[verify]") {
  const auto effect = static_cast<Effect>(GENERATE(range(0, 11)));
  CAPTURE(effect);
  // One stuck bit is wrong only half the time.
  const Spread spread = effect == Effect::kStuckBit ? Spread::kPeriodic : Spread::kOne;
  const GemmJob job{.steps = 220,
                    .fault = faults::Fault{.effect = effect, .spread = spread, .rate = 0.1},
                    .faulty_from = 20};

  const Verdict verdict = job.verdict();

  require_proof_on_the_faulty_rank_alone(verdict);
  CHECK(verdict.findings[0].first_step >= 20);
  CHECK(verdict.last_clean_step.value_or(0) < 20);
}

TEST_CASE("A job that stops soon after a rare fault's first proof clears no wrong step",
          "[verify]") {
  constexpr int kOnset = 5;
  GemmJob job{.ranks = 3, .steps = 1000, .sites = 200, .config = {.verify = 0.05}};
  job.after_kernel = [&](Kernel at, std::span<float> result, Values& /*left*/) {
    const int call = at.step * job.sites + at.site;
    if (at.rank == GemmJob::kFaulty && at.run == 0 && at.step >= kOnset && call % 1009 == 0)
      result[0] = -result[0];
  };
  int steps = 0;
  int proven_at = job.steps;
  job.config.on_proof = [&](const Proof& /*proof*/) { proven_at = std::min(proven_at, steps); };
  job.stops_after = [&](int step) { return (steps = step + 1) > proven_at + 8; };

  const Verdict verdict = job.verdict();

  require_proof_on_the_faulty_rank_alone(verdict);
  // At 10 checks a step, the least that the judge goes back is 47 steps.
  CHECK(verdict.findings[0].first_step > kOnset + 60);
  CHECK(verdict.last_clean_step.value_or(0) < kOnset);
}

TEST_CASE("A card that is wrong in every call from the start does not pass as inexact",
          "[verify]") {
  const bool repeats = GENERATE(false, true);
  const Trigger trigger = GENERATE(Trigger::kAny, Trigger::kSize, Trigger::kExponent);
  const Effect effect = GENERATE(Effect::kLowMantissaBit, Effect::kScale);
  CAPTURE(repeats, trigger, effect);
  const faults::Fault fault{.effect = effect,
                            .spread = Spread::kPeriodic,
                            .trigger = trigger,
                            .period = 4,
                            .fixed = repeats};

  require_proof_on_the_faulty_rank_alone(GemmJob{.steps = 100, .fault = fault}.verdict());
}

TEST_CASE("A fault that no exact transform exposes is proven by a known answer", "[verify]") {
  const faults::Fault fault{
      .spread = Spread::kPeriodic, .trigger = Trigger::kMantissa, .period = 1, .fixed = true};

  require_proof_on_the_faulty_rank_alone(GemmJob{.fault = fault}.verdict());
}

TEST_CASE("At a budget of 1, a single transient is proven, and its operands are kept", "[verify]") {
  const Kernel struck{GemmJob::kFaulty, GENERATE(0, 5), GENERATE(0, 5), GENERATE(0, 1)};
  CAPTURE(struck.step, struck.site, struck.run);
  GemmJob job{.steps = 8, .beta = 1, .config = {.verify = 1}};
  job.after_kernel = [&](Kernel at, std::span<float> result, Values& /*left*/) {
    if (std::memcmp(&at, &struck, sizeof(at)) == 0) flip_bit(&result[100], 0);
  };
  const TempFolder folder;

  job.run(folder.path);

  const Verdict verdict = judge(folder.path);
  REQUIRE(findings_of(verdict) == fmt::format("proof recompute gpu 2@{}", struck.step));
  CHECK(verdict.findings[0].site == fmt::format("multiply #{}", struck.site));
  CHECK_THAT(verdict.findings[0].detail, contains(struck.run == 0 ? "the job's result was wrong"
                                                                  : "the job's result was right"));
  const std::filesystem::path kept = *std::filesystem::directory_iterator(folder.path / "captures");
  CHECK(status(kept).permissions() == static_cast<std::filesystem::perms>(0600));
  std::string operands;
  for (const std::size_t size : {19 * 32, 32 * 24, 19 * 24}) {
    Values values(size);
    job.fill(values, struck, operands.empty() ? 0 : size == 32UL * 24 ? 1 : 2);
    operands.append(reinterpret_cast<const char*>(values.data()), size * sizeof(float));
  }
  CHECK(read_file(kept).ends_with(operands));
}

TEST_CASE("Operands past the size cap are not stored, and the proof stands", "[verify]") {
  const GemmJob job{.steps = 8,
                    .config = {.verify = 1, .max_capture_bytes = 4096},
                    .fault = faults::Fault{.max_strikes = 1},
                    .faulty_from = 4};
  const TempFolder folder;

  job.run(folder.path);

  CHECK(findings_of(judge(folder.path)) == "proof recompute gpu 2@4");
  CHECK(!exists(folder.path / "captures"));
}

TEST_CASE("Verifying changes no bit of the job's, at any budget", "[verify]") {
  GemmJob job{.ranks = 1, .steps = 30, .beta = 1, .config = {.verify = 0}};
  int runs = 0;
  job.after_kernel = [&](auto&&... /*all*/) { ++runs; };
  const TempFolder passive;
  const std::uint64_t expected = job.run(passive.path);
  REQUIRE(runs == 30 * 6);
  job.config.verify = GENERATE(0.001, 0.3, 1.0);
  const TempFolder folder;

  CHECK(job.run(folder.path) == expected);
  CHECK(judge(folder.path).outcome() == Outcome::kClean);
}

TEST_CASE("Healthy ranks are not blamed for awkward values or ragged kernels", "[verify]") {
  const float scale =
      GENERATE(1.0F, 0x1p-62F, 0x1p-70F, 0x1p-140F, 0x1p61F, 0x1p63F, 0.0F, INFINITY);
  GemmJob job{.ranks = GENERATE(1, 3),
              .steps = 12,
              .ragged = GENERATE(false, true),
              .config = {.verify = 1}};
  job.beta = job.ranks == 1 ? 1 : 0;
  CAPTURE(scale, job.ranks, job.ragged);
  job.prepare = [&](Values& values) {
    for (float& value : values) value *= scale;
  };

  CHECK(findings_of(job.verdict()).empty());
}

TEST_CASE("An operation that is not repeatable on healthy ranks blames nobody", "[verify]") {
  const int one_in = GENERATE(1, 3, 10);
  GemmJob job{.steps = 60, .config = {.verify = 1}};
  std::uint64_t calls = 0;
  job.after_kernel = [&](Kernel /*at*/, std::span<float> result, Values& /*left*/) {
    const std::uint64_t random = splitmix(++calls);
    if (random % one_in == 0) flip_bit(&result[(random >> 32) % result.size()], 0);
  };

  CHECK(findings_of(job.verdict()).empty());
}

TEST_CASE("A peer that could not confirm a mismatch does not count as clean", "[verify]") {
  const TempFolder folder;
  const Warnings quiet;
  Values a(67UL * 128), b(128UL * 8), d(67UL * 8);
  a = normal_values(a.size(), 1);
  b = normal_values(b.size(), 2);
  const Gemm gemm{{a.data(), Dtype::kFloat32, 67, 128},
                  {b.data(), Dtype::kFloat32, 128, 8},
                  {d.data(), Dtype::kFloat32, 67, 8}};
  for (int rank = 0; rank < 4; ++rank) {
    // The others have room for a probe, but not for its operands in the snapshot buffer.
    Monitor monitor({.out = folder.path,
                     .rank = rank,
                     .world_size = 4,
                     .verify = 1,
                     .verify_bytes = rank == 0 ? 1U << 20 : 115'200U});
    Verifier verifier(monitor);
    for (int step = 0; step < 20; ++step) {
      verifier.gemm("ragged", gemm, [&](auto... at) { multiply(gemm, at..., true); });
      monitor.step();
    }
  }

  CHECK(findings_of(judge(folder.path)).empty());
}

TEST_CASE("A second factor of integers is not read as floats", "[verify]") {
  const TempFolder folder;
  const Values a(64, 1.0F);
  const std::vector<std::int8_t> b(64UL * 64, 2);
  Values d(64);
  {
    Monitor monitor({.out = folder.path, .verify = 1});
    Verifier verifier(monitor);
    for (int step = 0; step < 20; ++step) {
      verifier.gemm("quantised",
                    {{a.data(), Dtype::kFloat32, 1, 64},
                     {b.data(), Dtype::kInt8, 64, 64},
                     {d.data(), Dtype::kFloat32, 1, 64},
                     1,
                     0,
                     Accumulation::kFloat32},
                    [](const void* /*a*/, const void* /*b*/, void* result) {
                      std::fill_n(static_cast<float*>(result), 64, 128.0F);
                    });
      monitor.step();
    }
  }

  CHECK(judge(folder.path).outcome() == Outcome::kClean);
}

TEST_CASE("Operands that change between the two runs prove nothing", "[verify]") {
  GemmJob job{.steps = 20, .config = {.verify = 1}};
  job.after_kernel = [](Kernel at, std::span<float> /*result*/, Values& left) {
    if (at.rank == 1 && at.step == 10 && at.run == 0) left[3] += 1;
  };

  CHECK(findings_of(job.verdict()).empty());
}

TEST_CASE("Sampling reaches every site, within the budget, and alike on all ranks", "[verify]") {
  GemmJob job{.ranks = 2, .steps = 102, .sites = 40, .config = {.verify = GENERATE(0.001, 0.05)}};
  std::set<std::pair<int, int>> picked[2];
  std::set<int> sites;
  job.after_kernel = [&](Kernel at, auto&&... /*rest*/) {
    if (at.run == 0) return;
    picked[at.rank].emplace(at.step, at.site);
    sites.insert(at.site);
  };

  const Coverage coverage = job.verdict().coverage.at(Check::kRecompute);

  const double expected = 102 * std::max(0.5, 40 * job.config.verify);
  CHECK(picked[0] == picked[1]);
  CHECK(sites.size() == 40);
  CHECK(std::abs(static_cast<double>(picked[0].size()) - expected) <= 3);
  CHECK(coverage.reachable == 1);
  CHECK(coverage.checked ==
        Approx(static_cast<double>(picked[0].size()) / (102 * 40)).epsilon(1e-3));
}

TEST_CASE("What does not fit in the arena is skipped, and that is said", "[verify]") {
  const TempFolder folder;
  const Warnings warnings;
  Values values(1 << 15, 1.0F);
  {
    Monitor monitor({.out = folder.path, .verify = 1, .verify_bytes = 1 << 16});
    Verifier verifier(monitor);
    CHECK_THROWS_WITH(Verifier(monitor), contains("one verifier"));
    for (int step = 0; step < 3; ++step) {
      verifier.run("double", {{values, Access::kUpdate}}, [&](std::span<void* const> at) {
        for (float& value : std::span(static_cast<float*>(at[0]), values.size())) value *= 2;
      });
      monitor.step();
    }
  }

  CHECK(values == Values(values.size(), 8.0F));
  CHECK(warnings.count() == 1);
  CHECK_THAT(warnings.text(), contains("more memory than verify_bytes gives"));
  CHECK(judge(folder.path).outcome() == Outcome::kUnknown);
}

TEST_CASE("Any callable is verified, counted once, and may throw", "[verify]") {
  const TempFolder folder;
  const Values gradient = normal_values(100, 1);
  Values weights(100);
  faults::Defect defect({.skipped_calls = 40, .max_strikes = 1});
  {
    Monitor monitor({.out = folder.path, .verify = 1});
    Verifier verifier(monitor);
    const auto update = [&](std::span<void* const> at) {
      verifier.run("inner", {{gradient}}, [](auto /*addresses*/) {});
      for (int i = 0; i < 100; ++i)
        static_cast<float*>(at[1])[i] -= static_cast<const float*>(at[0])[i];
      defect.next(faults::kFloat32, 100, 100).apply(at[1]);
    };
    for (int step = 0; step < 30; ++step) {
      verifier.run("update", {{gradient}, {weights, Access::kUpdate}}, update);
      monitor.step();
    }
    CHECK_THROWS_AS(verifier.run("bad", {{weights, Access::kWrite}},
                                 [](auto /*addresses*/) { throw std::domain_error(""); }),
                    std::domain_error);
  }

  const Verdict verdict = judge(folder.path);
  CHECK(findings_of(verdict) == "proof recompute gpu 0@20");
  CHECK(verdict.coverage.at(Check::kRecompute).checked == Approx(30.0 / 31).epsilon(1e-3));
}

TEST_CASE("A rank whose statistics spike spends its budget there", "[verify]") {
  constexpr int kSite = 150;
  GemmJob job{.ranks = 1, .steps = 20, .sites = 200};
  std::vector<int> picked;
  job.after_kernel = [&](Kernel at, auto&&... /*rest*/) {
    if (at.run == 1 && at.step >= 14) picked.push_back(at.site);
  };
  const TempFolder folder;
  job.after_site = [&](Ranks& monitors, Kernel at) {
    const Values output(4, at.site == kSite && at.step == 12 ? 1000.0F : 1.0F);
    monitors[0].record(std::to_string(at.site), output, Role::kActivation);
    if (at.site != 199 || at.step != 13) return;
    monitors[0].flush_async();
    REQUIRE(eventually([&] { return read_log(folder.path).ended_steps.size() == 13; }));
  };

  job.run(folder.path);

  CHECK(picked.size() >= 5);
  for (const int site : picked) CHECK((site <= kSite && site >= kSite - 2));
}
