// What the judge may conclude where the budget has had scans take turns.

#include "../support/catch.hpp"
#include "../support/job.hpp"

using namespace sdcwatch;
using namespace test;

namespace {

/// Four ranks that label their records as the PyTorch hooks do.
class PlannedRanks {
 public:
  static constexpr int kRanks = 4;

  PlannedRanks() {
    for (int rank = 0; rank < kRanks; ++rank) {
      const Config config{.out = folder_.path, .rank = rank, .world_size = kRanks, .job_id = "job"};
      recorders_.push_back(
          std::make_shared<detail::Recorder>(config, nullptr, detail::CostModel::cpu()));
    }
  }

  void record(int rank, detail::Kind kind, const Values& values, std::uint32_t one_in = 0) {
    detail::Recorder& recorder = *recorders_.at(rank);
    const bool is_replica = kind == detail::Kind::kReplica;
    detail::Request request{Tensor(values),
                            detail::parts_of(is_replica ? Role::kReplica : Role::kGradient),
                            recorder.tensors().named_label("w", kind, Dtype::kFloat32, {})};
    request.label.one_in = one_in;
    request.label.peer = is_replica && one_in != 0 ? 1 : 0;
    recorder.tensors().record({&request, 1}, false, nullptr);
  }

  void step() {
    for (const auto& recorder : recorders_) recorder->end_step(nullptr);
  }

  Verdict verdict() {
    for (const auto& recorder : recorders_) recorder->close();
    return judge(folder_.path);
  }

 private:
  TempFolder folder_;
  std::vector<std::shared_ptr<detail::Recorder>> recorders_;
};

}  // namespace

TEST_CASE("A replica that stays different is one event, though its peers agree between its turns",
          "[judge]") {
  PlannedRanks ranks;
  for (int step = 0; step < 40; ++step) {
    for (int rank = 0; rank < PlannedRanks::kRanks; ++rank) {
      Values weight = normal_values(64, 1);
      if (rank == 3 && step >= 10) flip_low_bit(weight);
      if (step % (rank == 3 ? 8 : 4) == 0) ranks.record(rank, detail::Kind::kReplica, weight);
    }
    ranks.step();
  }

  const Verdict verdict = ranks.verdict();

  REQUIRE(findings_of(verdict) == "proof replica unplaced 3@16");
  CHECK(verdict.findings[0].events == 1);
  CHECK(verdict.last_clean_step == 8U);
}

TEST_CASE("A weight that each step rewrites counts as unchecked between its turns", "[judge]") {
  const bool is_damaged = GENERATE(false, true);
  PlannedRanks ranks;
  for (int step = 0; step < 40; ++step) {
    for (int rank = 0; rank < PlannedRanks::kRanks && step % 4 == 0; ++rank) {
      Values weight = normal_values(64, step);
      if (is_damaged && rank == 1 && step == 32) flip_low_bit(weight);
      ranks.record(rank, detail::Kind::kReplica, weight, 4);
    }
    ranks.step();
  }

  const Verdict verdict = ranks.verdict();

  CHECK(verdict.coverage.at(Check::kReplica).checked == 0.25);
  // One strike in ten looks says that there were others, between the looks.
  CHECK(verdict.last_clean_step == (is_damaged ? std::nullopt : std::optional<std::uint64_t>(36)));
}

TEST_CASE("A rank that begins to sample otherwise than its peers is not compared with them",
          "[judge]") {
  const std::uint32_t own = GENERATE(5, 9);
  PlannedRanks ranks;
  for (int step = 0; step < 80; ++step) {
    for (int rank = 0; rank < PlannedRanks::kRanks; ++rank) {
      const bool is_odd = rank == 2 && step >= 40;
      Values gradient = normal_values(256, splitmix(step) + rank);
      if (is_odd) gradient[0] = 1e3;  // An outlier that only its sample holds.
      ranks.record(rank, detail::Kind::kGradient, gradient, is_odd ? own : 9);
    }
    ranks.step();
  }

  CHECK(findings_of(ranks.verdict()) == (own == 9 ? "suspicion statistics gpu 2@40" : ""));
}

TEST_CASE("A NaN that all ranks have is not put down to software if a collective went unscanned",
          "[judge]") {
  const Training training{.config = {.scan_bytes_per_step = 1},
                          .gradient = [](int, int step, Values& values) {
                            if (step >= 10) values[0] = NAN;
                          }};

  CHECK(findings_of(training.verdict()) == "suspicion statistics unplaced nobody@10");
}
