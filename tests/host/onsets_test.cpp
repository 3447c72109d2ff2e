#include <random>
#include <sdcwatch/judge/detail/numeric/mismatch_grader.hpp>

#include "../support/catch.hpp"
#include "../support/gemm_job.hpp"

using namespace sdcwatch;
using namespace test;

namespace {

/// A job whose rank r gets one sign wrong in one run of `one_in`, from step `from[r]` on.
GemmJob failing_from(const std::vector<int>& from, int steps, std::uint64_t one_in = 5) {
  GemmJob job{.ranks = static_cast<int>(from.size()), .steps = steps, .sites = 3};
  job.config.verify = 1;
  job.after_kernel = [=](GemmJob::Kernel at, std::span<float> result, Values&) {
    const std::uint64_t draw = detail::mix(at.rank + 1, at.step, at.site, at.run);
    if (at.step >= from[at.rank] && draw % one_in == 0) result[(draw >> 20) % result.size()] *= -1;
  };
  return job;
}

std::set<int> proven(const Verdict& verdict) {
  std::set<int> ranks;
  for (const Finding& finding : verdict.findings) {
    if (finding.grade == Grade::kProof && finding.component == Component::kGpu)
      ranks.insert(finding.rank.value_or(-1));
  }
  return ranks;
}

constexpr int kSound = 1 << 20;

}  // namespace

TEST_CASE("A second faulty card takes nothing from the proof against the first", "[judge]") {
  std::vector<int> from(GENERATE(2, 3, 4), kSound);
  from[0] = 40;
  from[1] = 120;

  const Verdict verdict = failing_from(from, 300).verdict();

  INFO(findings_of(verdict));
  CHECK(proven(verdict) == std::set{0, 1});
  CHECK(verdict.last_clean_step.value_or(0) < 40);
}

TEST_CASE("Most ranks failing at once are a suspicion, and clear nothing after it", "[judge]") {
  const auto from = GENERATE(std::vector{80, 80}, std::vector{80, 81, 80, kSound});

  const Verdict verdict = failing_from(from, 200).verdict();

  INFO(findings_of(verdict));
  CHECK(proven(verdict).empty());
  CHECK(verdict.outcome() == Outcome::kSuspect);
  CHECK(verdict.last_clean_step.value_or(0) < 82);
}

TEST_CASE("A lone card that gets known answers wrong from its first step is a finding", "[judge]") {
  const Verdict verdict = failing_from({0}, 400, GENERATE(1, 2)).verdict();

  REQUIRE_FALSE(verdict.findings.empty());
  CHECK(verdict.findings[0].rank == 0);
  CHECK_FALSE(verdict.last_clean_step.has_value());
}

TEST_CASE("A finding starts at its earliest mismatch, whichever was confirmed first", "[judge]") {
  detail::MismatchGrader grader;
  grader.add(0, {.step = 5, .signature = 1, .op_key = 2, .count = 32}, 1);
  for (const std::uint64_t step : {17, 16}) {
    grader.add(
        0, {.step = step, .signature = 1, .op_key = 2, .outcome = detail::CheckOutcome::kTransient},
        1);
  }

  const auto episodes = grader.episodes(1, [](auto... /*all*/) { return false; });

  REQUIRE(episodes.size() == 1);
  CHECK(episodes[0].finding.first_step == 16);
  CHECK(episodes[0].last_clean == 15);
}

TEST_CASE("A proof in a steady operation outlasts whatever other ranks do later", "[judge]") {
  const unsigned seed = GENERATE(range(0U, 200U));
  CAPTURE(seed);
  std::mt19937 random(seed);
  const std::uint32_t ranks = 2 + random() % 7;
  std::vector<std::uint64_t> from(ranks), one_in(ranks);
  for (std::uint32_t rank = 0; rank < ranks; ++rank) {
    from[rank] = rank == 0 ? 50 + random() % 50 : 300 + random() % 400;
    one_in[rank] = 1 + random() % 8;
  }
  detail::MismatchGrader grader;
  const auto is_first_proven = [&] {
    return std::ranges::any_of(
        grader.episodes(1, [](auto... /*all*/) { return false; }), [](const auto& episode) {
          return episode.finding.rank == 0 && episode.finding.grade == Grade::kProof;
        });
  };

  for (std::uint64_t step = 0; step < 900; ++step) {
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      detail::CheckEntry check{.step = step, .signature = 1, .op_key = 2};
      if (step >= from[rank] && random() % one_in[rank] == 0)
        check.outcome = detail::CheckOutcome::kTransient;
      grader.add(rank, check, 1);
    }
    if (step >= 250 && step % 25 == 0) REQUIRE(is_first_proven());
  }
}
