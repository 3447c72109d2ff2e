// Missing evidence is reported as missing, and restarts are kept apart.

#include "../support/catch.hpp"
#include "../support/job.hpp"

using namespace sdcwatch;
using namespace test;

TEST_CASE("A rank without a log is a gap, and clears no step", "[judge]") {
  const TempFolder folder;
  Training{}.run(folder.path);
  std::filesystem::remove(folder.segments().at(1));
  const Verdict verdict = judge(folder.path);
  CHECK(verdict.outcome() == Outcome::kUnknown);
  REQUIRE(gaps_of(verdict) == "missing_rank");
  CHECK(verdict.gaps[0].ranks == std::vector{1});
  CHECK_FALSE(verdict.last_clean_step.has_value());
}

TEST_CASE("A rank that leaves early holds nobody up, and is a gap", "[judge]") {
  const TempFolder folder;
  Ranks ranks(folder.path, 3);
  const Values weights(10, 1);
  for (int step = 0; step < 20; ++step) {
    if (step == 8) ranks[1].close();
    for (int rank = 0; rank < 3; ++rank) ranks[rank].record("weight", weights, Role::kReplica);
    ranks.step();
  }
  ranks.close();
  const Verdict verdict = judge(folder.path);
  REQUIRE(gaps_of(verdict) == "left_early");
  CHECK(verdict.gaps[0].first_step == 8U);
  CHECK(verdict.outcome() == Outcome::kUnknown);
  CHECK(verdict.last_clean_step == 7U);
}

TEST_CASE("Evidence with nothing to compare is not called clean", "[judge]") {
  const TempFolder folder;
  Ranks ranks(folder.path, GENERATE(1, 2));
  for (int step = 0; step < 30; ++step) {
    for (int rank = 0; rank < ranks.size(); ++rank)
      ranks[rank].record("weight" + std::to_string(rank), Values(4, 1), Role::kReplica);
    ranks.step();
  }
  ranks.close();
  const Verdict verdict = judge(folder.path);
  CHECK(verdict.outcome() == Outcome::kUnknown);
  CHECK_THAT(gaps_of(verdict), contains("unchecked"));
  CHECK_FALSE(verdict.last_clean_step.has_value());
}

TEST_CASE("A restart adds to the evidence, and is clean only if it resumed from a clean step",
          "[judge]") {
  const TempFolder folder;
  Training{.weight = at(2, 20, flip_low_bit)}.run(folder.path);
  const std::string id = judge(folder.path).findings.at(0).id;
  const std::filesystem::path first_log = folder.segments().at(0);
  const std::string first_bytes = read_file(first_log);
  const std::uint64_t resumed_at = GENERATE(0, 15, 20, 21);
  std::this_thread::sleep_for(std::chrono::seconds(1));  // The restart.

  Training{.ranks = GENERATE(3, 4), .config = {.first_step = resumed_at}}.run(folder.path);

  const Verdict verdict = judge(folder.path);
  CHECK(read_file(first_log) == first_bytes);
  CHECK(verdict.attempts == 2);
  REQUIRE(findings_of(verdict) == "proof replica gpu 2@20");
  CHECK(verdict.findings[0].id == id);
  CHECK(gaps_of(verdict) == "");
  CHECK(verdict.steps == resumed_at + 40);
  CHECK(verdict.last_clean_step == (resumed_at <= 20 ? resumed_at + 39 : 19));
}

TEST_CASE("A rank that left no log in one attempt does not borrow the next one's", "[judge]") {
  const TempFolder folder;
  Training{}.run(folder.path);
  std::filesystem::remove(folder.segments().at(0));
  std::this_thread::sleep_for(std::chrono::seconds(1));  // The restart.
  Training{.initial = [](int, int, Values& values) { values[0] = 9; }}.run(folder.path);
  const Verdict verdict = judge(folder.path);
  CHECK(findings_of(verdict) == "");
  REQUIRE(gaps_of(verdict) == "missing_rank");
  CHECK(verdict.gaps[0].attempt == 0);
}

TEST_CASE("Steps may start anywhere, or never be ended", "[judge]") {
  const TempFolder folder;
  Ranks ranks(folder.path, 3, {.first_step = 1ULL << 50});
  for (int rank = 0; rank < 3; ++rank) ranks[rank].record("weight", Values(4, 1), Role::kReplica);
  ranks.close();
  const Verdict verdict = judge(folder.path);
  CHECK(verdict.outcome() == Outcome::kClean);
  CHECK(verdict.last_clean_step == 1ULL << 50);
}

TEST_CASE("A rank whose hooks stop firing is a gap", "[judge]") {
  const int silent_from = GENERATE(0, 30);
  const TempFolder folder;
  Ranks ranks(folder.path, 4);
  for (int step = 0; step < 60; ++step) {
    for (int rank = 0; rank < 4; ++rank) {
      if (rank != 2 || step < silent_from)
        ranks[rank].record("grad", normal_values(99, 4ULL * step + rank), Role::kGradient);
    }
    ranks.step();
  }
  ranks.close();
  const Verdict verdict = judge(folder.path);
  CHECK(gaps_of(verdict) == "silent");
  CHECK(verdict.last_clean_step.value_or(-1) + 1 == static_cast<std::uint64_t>(silent_from));
}

TEST_CASE("A rank that ends one step too many is not charged for its replicas' age", "[judge]") {
  const bool before_collective = GENERATE(true, false);
  const TempFolder folder;
  Ranks ranks(folder.path, 4);
  for (int step = 0; step < 30; ++step) {
    for (int rank = 0; rank < 4; ++rank) {
      const Values values = normal_values(50, step);
      if (rank == 0 && step == 20 && before_collective) ranks[rank].step();
      ranks[rank].after(ranks[rank].before({.input = values.data(),
                                            .output = values.data(),
                                            .count = 50,
                                            .reduction = Reduction::kAverage}));
      if (rank == 0 && step == 20 && !before_collective) ranks[rank].step();
      ranks[rank].record("weight", values, Role::kReplica);
    }
    ranks.step();
  }
  ranks.close();
  CHECK(findings_of(judge(folder.path)) ==
        (before_collective ? "proof replica software nobody@21" : "proof replica unplaced 0@21"));
}

TEST_CASE("Collectives after the last step are no step, even if only some ranks make them",
          "[judge]") {
  const TempFolder folder;
  Ranks ranks(folder.path, 3);
  const Values values(64, 1.0F);
  for (int rank = 0; rank < 3; ++rank) ranks[rank].record("weight", values, Role::kReplica);
  ranks.step();
  ranks[0].after(
      ranks[0].before({Operation::kSend, values.data(), nullptr, 64, Dtype::kFloat32, {}, 1}));
  ranks[1].after(ranks[1].before({Operation::kReceive, nullptr, values.data(), 64}));
  ranks.close();

  const Verdict verdict = judge(folder.path);
  CHECK(verdict.outcome() == Outcome::kClean);
  CHECK(verdict.steps == 1);
  CHECK(verdict.coverage.at(Check::kConservation).checked == 1);
}

TEST_CASE("What an abort leaves half made, after a rank has hung, blames no path", "[judge]") {
  const TempFolder folder;
  Ranks ranks(folder.path, 4);
  const Values own(64, 1.0F);
  for (int step = 0; step < 6; ++step) {
    for (int rank = step == 5 ? 1 : 0; rank < 4; ++rank) {
      const Values sum(64, step == 5 && rank == 2 ? 3.0F : 4.0F);
      ranks[rank].after(
          ranks[rank].before({.input = own.data(), .output = sum.data(), .count = 64}));
      ranks[rank].record("weight", sum, Role::kReplica);
      ranks[rank].step();
    }
  }
  ranks.close();

  const Verdict verdict = judge(folder.path);
  CHECK(findings_of(verdict) == "proof conservation software nobody@5");
  CHECK(verdict.last_clean_step == 4U);
}
