#include "../support/catch.hpp"
#include "../support/job.hpp"

using namespace sdcwatch;
using namespace test;

namespace {

template <class Factor>
Damage scaled(Factor factor) {
  return [=](int rank, int step, Values& values) {
    for (float& value : values) value *= static_cast<float>(factor(rank, step));
  };
}

}  // namespace

TEST_CASE("A rank whose gradients stay too large is suspected from the first such step",
          "[judge]") {
  const int ranks = GENERATE(2, 4, 8);
  const Verdict verdict = Training{
      .ranks = ranks,
      .steps = 80,
      .gradient = scaled([](int rank, int step) {
        return rank == 1 && step >= 40 ? 16 : 1;
      })}.verdict();
  REQUIRE(findings_of(verdict) == "suspicion statistics gpu 1@40");
  CHECK(verdict.findings[0].site == "layer1.grad");
  CHECK(verdict.findings[0].events == 1);
  CHECK(verdict.outcome() == Outcome::kSuspect);
  CHECK(verdict.last_clean_step.value_or(0) > 35);
  CHECK(verdict.last_clean_step.value_or(0) < 40);
}

TEST_CASE("One huge element in every third step is suspected", "[judge]") {
  const Verdict verdict = Training{
      .steps = 100, .gradient = [](int rank, int step, Values& values) {
        if (rank == 3 && step >= 42 && step % 3 == 0) values[5] = 1e4;
      }}.verdict();
  CHECK(findings_of(verdict) == "suspicion statistics gpu 3@42");
}

TEST_CASE("Unusual but healthy numbers blame nobody", "[judge]") {
  Training training{.ranks = GENERATE(2, 4), .steps = 120};
  SECTION("a spike that all ranks share") {
    training.gradient = scaled([](int, int step) { return step >= 50 && step < 70 ? 1000 : 1; });
  }
  SECTION("a short spike on one rank") {
    training.gradient =
        scaled([](int rank, int step) { return rank == 1 && step >= 50 && step < 53 ? 1e9 : 1; });
  }
  SECTION("a rank that was always different") {
    training.gradient = scaled([](int rank, int) { return rank == 1 ? 30 : 1; });
  }
  SECTION("an expert that gets no tokens") {
    training.gradient = scaled([](int rank, int step) { return rank == 1 && step >= 50 ? 0 : 1; });
  }
  SECTION("an overflow under a loss scaler") {
    training.config.loss_scaling = true;
    training.gradient = at(1, 50, [](Values& v) { v[0] = INFINITY, v[1] = NAN; });
  }
  CHECK(training.verdict().outcome() == Outcome::kClean);
}

TEST_CASE("The rank that goes NaN before the all-reduce is named alone", "[judge]") {
  const float poison = GENERATE(NAN, INFINITY);
  const Verdict verdict = Training{.gradient = [&](int rank, int step, Values& values) {
                            if (rank == 2 && step == 3) values[0] = poison;
                            if (step > 3) values[0] = NAN;
                          }}.verdict();
  REQUIRE(findings_of(verdict) == "suspicion statistics gpu 2@3");
  CHECK(verdict.findings[0].site == "layer1.grad");
  CHECK(verdict.findings[0].events == 1);
  CHECK(verdict.last_clean_step == 2U);
}

TEST_CASE("A NaN that all ranks make in one step blames none", "[judge]") {
  const Verdict verdict = Training{.gradient = [](int, int step, Values& values) {
                            if (step >= 10) values[0] = NAN;
                          }}.verdict();
  CHECK(findings_of(verdict) == "suspicion statistics software nobody@10");
  CHECK(verdict.last_clean_step == 9U);
}

TEST_CASE("A NaN that a rank received is not its own", "[judge]") {
  const Verdict verdict = Training{
      .gradient =
          [](int, int step, Values& values) {
            if (step > 10) values[0] = NAN;
          },
      .received = at(1, 10, [](Values& v) {
        v[0] = NAN;
      })}.verdict();
  CHECK(findings_of(verdict) == "proof conservation path 1@10");
}

TEST_CASE("In a model-parallel job the origin is reported, and not the partner that it feeds",
          "[judge]") {
  // Ranks 2k and 2k + 1 hold the two halves of a model, and the first half feeds both.
  const bool nan = GENERATE(false, true);
  const TempFolder folder;
  Ranks ranks(folder.path, 8);
  std::vector<Group> peers;
  std::vector<Group> partners;
  for (int rank = 0; rank < 8; ++rank) {
    peers.push_back(
        ranks[rank].group("data", std::vector{rank % 2, rank % 2 + 2, rank % 2 + 4, rank % 2 + 6}));
    partners.push_back(ranks[rank].group("model", std::vector{rank / 2 * 2, rank / 2 * 2 + 1}));
  }
  for (int step = 0; step < 80; ++step) {
    std::vector<Values> partial;
    for (int rank = 0; rank < 8; ++rank) {
      partial.push_back(
          normal_values(300, 10ULL * step + rank, rank == 5 && step >= 40 ? (nan ? NAN : 100) : 1));
    }
    for (int rank = 0; rank < 8; ++rank) {
      const Values mask(4, -INFINITY);
      Values sum = partial[rank];
      for (std::size_t i = 0; i < sum.size(); ++i)
        sum[i] = partial[rank / 2 * 2][i] + partial[rank / 2 * 2 + 1][i];
      ranks[rank].record("mask", mask, Role::kActivation, nullptr, peers[rank]);
      ranks[rank].record("partial", partial[rank], Role::kActivation, nullptr, peers[rank]);
      ranks[rank].after(ranks[rank].before({.input = partial[rank].data(),
                                            .output = sum.data(),
                                            .count = 300,
                                            .group = partners[rank]}));
      ranks[rank].record("block", sum, Role::kActivation, nullptr, peers[rank]);
    }
    ranks.step();
  }
  ranks.close();
  const Verdict verdict = judge(folder.path);
  REQUIRE(findings_of(verdict) == "suspicion statistics gpu 5@40");
  CHECK(verdict.findings[0].site == "partial");
}

TEST_CASE("Inf on all ranks, and then NaN, is reported from the first Inf", "[judge]") {
  const Verdict verdict = Training{
      .record_weights = GENERATE(false, true), .gradient = [](int, int step, Values& values) {
        if (step >= 30) values[0] = step == 30 ? INFINITY : NAN;
      }}.verdict();
  CHECK(findings_of(verdict) == "suspicion statistics software nobody@30");
  CHECK(verdict.last_clean_step == 29U);
}

TEST_CASE("Under a loss scaler, a rank that overflows alone step after step is suspected",
          "[judge]") {
  const Verdict verdict = Training{
      .config = {.loss_scaling = true}, .gradient = [](int rank, int step, Values& values) {
        if (rank == 2 && step >= 20) values[0] = NAN;
      }}.verdict();
  CHECK(findings_of(verdict) == "suspicion statistics gpu 2@20");
}

TEST_CASE("A NaN is not charged to a GPU if the evidence of where it came from is missing",
          "[judge]") {
  const TempFolder folder;
  Training training{.steps = 11, .gradient = at(0, 10, [](Values& v) { v[0] = NAN; })};
  SECTION("the others' logs are cut in that step") {
    training.run(folder.path);
    for (const std::size_t rank : {1, 2, 3}) {
      const std::filesystem::path log = folder.segments().at(rank);
      std::filesystem::resize_file(log, std::filesystem::file_size(log) - 400);
    }
    CHECK(findings_of(judge(folder.path)) == "suspicion statistics unplaced nobody@10");
  }
  SECTION("what it received was not scanned") {
    training.config.scan_bytes_per_step = 1;
    CHECK(findings_of(training.verdict()) == "suspicion statistics unplaced 0@10");
  }
}

TEST_CASE("Activations that turn to zeros on one rank are suspected", "[judge]") {
  const TempFolder folder;
  Ranks ranks(folder.path, 4);
  for (int step = 0; step < 60; ++step) {
    for (int rank = 0; rank < 4; ++rank) {
      ranks[rank].record("out",
                         normal_values(200, 4ULL * step + rank, rank == 2 && step >= 30 ? 0 : 1),
                         Role::kActivation);
    }
    ranks.step();
  }
  ranks.close();
  CHECK(findings_of(judge(folder.path)) == "suspicion statistics gpu 2@30");
}

TEST_CASE("A replica that is proven wrong explains outliers on another rank", "[judge]") {
  const Verdict verdict = Training{
      .steps = 80,
      .gradient = scaled([](int rank, int step) { return rank == 0 && step > 40 ? 100 : 1; }),
      .weight = at(2, 40, [](Values& v) {
        v[0] = 50;
      })}.verdict();
  CHECK(findings_of(verdict) == "proof replica gpu 2@40");
}

TEST_CASE("Collectives alone, aggregated for their number, still show an outlier", "[judge]") {
  const TempFolder folder;
  Ranks ranks(folder.path, 4, {.log_bytes_per_step = 512, .ring_records = 1 << 15});
  for (int step = 0; step < 50; ++step) {
    for (int call = 0; call < 400; ++call) {
      const int rank = call % 4;
      const Values input =
          normal_values(32, 400ULL * step + call, rank == 2 && step >= 30 ? 1000 : 1);
      std::ignore = ranks[rank].before({.input = input.data(), .count = 32});
    }
    ranks.step();
  }
  ranks.close();
  CHECK(findings_of(judge(folder.path)) == "suspicion statistics gpu 2@30");
}
