#include "../support/catch.hpp"
#include "../support/job.hpp"

using namespace sdcwatch;
using namespace test;
using Partition = std::vector<std::vector<int>>;

TEST_CASE("A healthy job is clean to its last step", "[judge]") {
  const Verdict verdict = Training{}.verdict();
  CHECK(verdict.outcome() == Outcome::kClean);
  CHECK(verdict.ranks == 4);
  CHECK(verdict.steps == 40);
  CHECK(verdict.last_clean_step == 39U);
  CHECK(verdict.coverage.at(Check::kReplica).checked == 1);
  CHECK(verdict.coverage.at(Check::kConservation).checked == 1);
}

TEST_CASE("The one replica that differs is named, even if it is rank 0", "[judge]") {
  const int rank = GENERATE(0, 3, 6);
  const Verdict verdict =
      Training{.ranks = rank < 4 ? 4 : 8, .weight = at(rank, 20, flip_low_bit)}.verdict();
  REQUIRE(findings_of(verdict) == "proof replica gpu " + std::to_string(rank) + "@20");
  CHECK(verdict.outcome() == Outcome::kCorrupt);
  CHECK(verdict.findings[0].site == "layer1.weight");
  CHECK(verdict.findings[0].node_id == (rank < 4 ? "n0" : "n1"));
  CHECK(verdict.findings[0].gpu_uuid == "GPU-" + std::to_string(rank));
  CHECK(verdict.last_clean_step == 19U);
}

TEST_CASE("Two replicas that differ are a proof with no rank", "[judge]") {
  const Verdict verdict = Training{.ranks = 2, .weight = at(1, 20, flip_low_bit)}.verdict();
  REQUIRE(findings_of(verdict) == "proof replica unplaced nobody@20");
  CHECK(verdict.findings[0].sides == Partition{{0}, {1}});
  CHECK(verdict.outcome() == Outcome::kCorrupt);
}

TEST_CASE("A replica that stays different for 1,000 steps is one event", "[judge]") {
  const Verdict verdict =
      Training{.steps = 1010, .weight = at(2, 5, [](Values& v) { flip_bit(&v[7], 20); })}.verdict();
  REQUIRE(findings_of(verdict) == "proof replica gpu 2@5");
  CHECK(verdict.findings[0].events == 1);
}

TEST_CASE("A replica that agrees again and then differs again is two events", "[judge]") {
  const Verdict verdict = Training{.weight = [](int rank, int step, Values& values) {
                            if (step == 15) std::fill(values.begin(), values.end(), 1);
                            if (rank == 2 && (step == 10 || step == 20)) values[3] += 1;
                          }}.verdict();
  REQUIRE(findings_of(verdict) == "proof replica gpu 2@10");
  CHECK(verdict.findings[0].events == 2);
  CHECK(verdict.last_clean_step == 9U);
}

TEST_CASE("A second faulty rank is found while the first still differs", "[judge]") {
  const Verdict verdict = Training{.weight = [](int rank, int step, Values& values) {
                            if ((rank == 2 && step == 10) || (rank == 0 && step == 25))
                              values[rank] += 1;
                          }}.verdict();
  CHECK(findings_of(verdict) == "proof replica gpu 2@10; proof replica gpu 0@25");
}

TEST_CASE("A GPU is charged only if all that it received was checked", "[judge]") {
  Training training{.received = at(1, 20, [](Values& v) { v[0] += 1; })};
  SECTION("no collective is recorded") { training.record_collectives = false; }
  SECTION("the budget leaves them out") { training.config.scan_bytes_per_step = 1; }
  CHECK(findings_of(training.verdict()) == "proof replica unplaced 1@20");
}

TEST_CASE("Replicas that differ through software blame no card", "[judge]") {
  Training training{.ranks = GENERATE(2, 4)};
  std::string expected = "proof replica software nobody@0";
  SECTION("different seeds") {
    training.initial = [](int rank, int, Values& values) {
      values = normal_values(values.size(), rank);
    };
  }
  SECTION("a missing reduction") {
    training.weight = [](int rank, int, Values& values) { values[0] += static_cast<float>(rank); };
  }
  SECTION("zeros of different sign") {
    training.weight = [](int rank, int step, Values& values) {
      values[9] = rank == 1 && step >= 7 ? -0.0F : 0.0F;
    };
    expected = "suspicion replica software nobody@7";
  }
  const Verdict verdict = training.verdict();
  CHECK(findings_of(verdict) == expected);
  CHECK(verdict.outcome() == Outcome::kSuspect);
}

TEST_CASE("Most replicas drifting at once is software, even after they agreed", "[judge]") {
  const Verdict verdict = Training{.weight = [](int rank, int step, Values& v) {
                            v[0] += step >= 9 ? static_cast<float>(rank) : 0;
                          }}.verdict();
  CHECK(findings_of(verdict) == "proof replica software nobody@9");
}

TEST_CASE("A sign flip beside zeros is not taken for a signed zero", "[judge]") {
  const Verdict verdict = Training{.weight = [](int rank, int step, Values& values) {
                            values[9] = 0;
                            if (rank == 1 && step == 7) values[10] *= -1;
                          }}.verdict();
  CHECK(findings_of(verdict) == "proof replica gpu 1@7");
}

TEST_CASE("One rank that never agreed is named, but its card is not charged", "[judge]") {
  const Verdict verdict = Training{.initial = at(0, 0, [](Values& v) { v[1] = 5; })}.verdict();
  CHECK(findings_of(verdict) == "proof replica unplaced 0@0");
  CHECK_FALSE(verdict.last_clean_step.has_value());
}

TEST_CASE("With slices checked in turn, the oldest agreement is the last clean step", "[judge]") {
  const TempFolder folder;
  Ranks ranks(folder.path, 3);
  for (int step = 0; step < 30; ++step) {
    for (int rank = 0; rank < 3; ++rank) {
      const Values slice(10, rank == 1 && step % 5 == 2 && step >= 19 ? 2 : 1);
      ranks[rank].record("slice" + std::to_string(step % 5), slice, Role::kReplica);
    }
    ranks.step();
  }
  ranks.close();
  const Verdict verdict = judge(folder.path);
  CHECK(findings_of(verdict) == "proof replica unplaced 1@22");
  CHECK(verdict.last_clean_step == 17U);
}

TEST_CASE("A large model stays within the log's budget, and a fault is still placed to the step",
          "[judge]") {
  const TempFolder folder;
  Training training{.steps = 120, .layers = 100};
  training.config.ring_records = 1 << 16;
  std::string expected;
  SECTION("healthy") {}
  SECTION("a weight") {
    training.weight = at(2, 30, [](Values& v) { flip_bit(&v[7], 16); });
    expected = "proof replica gpu 2@30";
  }
  SECTION("a transfer") {
    training.received = at(2, 30, [](Values& v) { v[0] += 1; });
    expected = "proof conservation path 2@30";
  }
  SECTION("a NaN") {
    training.gradient = at(2, 30, [](Values& v) { v[0] = NAN; });
    expected = "suspicion statistics gpu 2@30";
  }
  training.run(folder.path);
  const Verdict verdict = judge(folder.path);
  REQUIRE(findings_of(verdict) == expected);
  CHECK(gaps_of(verdict) == "");
  CHECK(verdict.last_clean_step == (expected.empty() ? 119U : 29U));
  if (training.weight) CHECK(verdict.findings[0].site == "layer1.weight");
  CHECK(std::filesystem::file_size(folder.segments().at(0)) < 120 * 8192);
}

TEST_CASE("Replicas are compared within their own groups", "[judge]") {
  // Two shards of a model, each replicated on three ranks.
  const TempFolder folder;
  Ranks ranks(folder.path, 6);
  std::vector<Group> groups;
  for (int rank = 0; rank < 6; ++rank)
    groups.push_back(
        ranks[rank].group("replicas", std::vector{rank % 2, rank % 2 + 2, rank % 2 + 4}));
  for (int step = 0; step < 10; ++step) {
    for (int rank = 0; rank < 6; ++rank) {
      Values shard = normal_values(50, 10ULL * step + rank % 2);
      ranks[rank].after(ranks[rank].before({.input = shard.data(),
                                            .output = shard.data(),
                                            .count = 50,
                                            .group = groups[rank],
                                            .reduction = Reduction::kAverage}));
      if (rank == 3 && step >= 4) flip_low_bit(shard);
      ranks[rank].record("weight", shard, Role::kReplica, nullptr, groups[rank]);
    }
    ranks.step();
  }
  ranks.close();
  const Verdict verdict = judge(folder.path);
  REQUIRE(findings_of(verdict) == "proof replica gpu 3@4");
  CHECK(verdict.findings[0].sides == Partition{{1, 5}, {3}});
}

TEST_CASE("What a faulty rank passes to its own data-parallel group is not a new fault",
          "[judge]") {
  // Ranks 0 and 2 sum their gradients, and so do 1 and 3. All four hold the weights.
  const TempFolder folder;
  Ranks ranks(folder.path, 4);
  std::vector<Group> groups;
  groups.reserve(4);
  for (int rank = 0; rank < 4; ++rank)
    groups.push_back(ranks[rank].group("data", std::vector{rank % 2, rank % 2 + 2}));
  for (int step = 0; step < 12; ++step) {
    for (int rank = 0; rank < 4; ++rank) {
      const Values own(64, step > 5 && rank == 2 ? 1.5F : 1.0F);
      const Values sum(64, step > 5 && rank % 2 == 0 ? 2.5F : 2.0F);
      ranks[rank].after(ranks[rank].before(
          {.input = own.data(), .output = sum.data(), .count = 64, .group = groups[rank]}));
      ranks[rank].record("bias", Values(8, step >= 5 && rank == 2 ? 3.0F : 1.0F), Role::kReplica);
      ranks[rank].record("norm", sum, Role::kReplica);
    }
    ranks.step();
  }
  ranks.close();

  const Verdict verdict = judge(folder.path);
  CHECK(findings_of(verdict) == "proof replica gpu 2@5");
  CHECK(verdict.last_clean_step == 4U);
}

TEST_CASE("An aggregate clears its replicas from the first step on, before their next turn",
          "[judge]") {
  const std::uint64_t budget = GENERATE(3000, 4000, 5000, 6000);
  const Verdict verdict =
      Training{.steps = 4, .layers = 16, .config = {.log_bytes_per_step = budget}}.verdict();
  CHECK(verdict.last_clean_step == 3U);
}
