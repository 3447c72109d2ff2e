#include "../support/catch.hpp"
#include "../support/job.hpp"

using namespace sdcwatch;
using namespace test;
using Partition = std::vector<std::vector<int>>;

namespace {

constexpr int kRanks = 4;
constexpr int kRoot = 1;
constexpr std::ptrdiff_t kCount = 333;

/// What each rank receives, worked out from NCCL's definitions. The rest of its buffer is left
/// alone.
void deliver(Operation op, int rank, const std::vector<Values>& inputs, Values& output) {
  const bool sums =
      op == Operation::kAllReduce || op == Operation::kReduceScatter || op == Operation::kReduce;
  if ((op == Operation::kReduce || op == Operation::kGather) && rank != kRoot) return;
  const bool own_part =
      op == Operation::kReduceScatter || op == Operation::kAllToAll || op == Operation::kScatter;
  const bool from_root = op == Operation::kBroadcast || op == Operation::kScatter;
  if (sums) std::fill_n(output.begin(), kCount, 0);
  for (int from = 0; from < kRanks; ++from) {
    if (from_root && from != kRoot) continue;
    for (std::ptrdiff_t i = 0; i < kCount; ++i) {
      const float value = inputs[from][(own_part ? rank * kCount : 0) + i];
      float& place = output[(sums || from_root ? 0 : from * kCount) + i];
      place = sums ? place + value : value;
    }
  }
}

Verdict run_collective(Operation op, const Damage& fault, Dtype dtype = Dtype::kFloat32) {
  const TempFolder folder;
  Ranks ranks(folder.path, kRanks);
  for (int step = 0; step < 10; ++step) {
    std::vector<Values> inputs;
    for (int rank = 0; rank < kRanks; ++rank) {
      inputs.push_back(normal_values(kRanks * kCount, 10ULL * step + rank));
      const bool unused =
          rank != kRoot && (op == Operation::kBroadcast || op == Operation::kScatter);
      if (unused || dtype != Dtype::kFloat32) inputs.back()[0] = NAN;
    }
    for (int rank = 0; rank < kRanks; ++rank) {
      Values output(kRanks * kCount, NAN);
      const PendingCollective call =
          ranks[rank].before({op, inputs[rank].data(), output.data(), kCount, dtype, {}, kRoot});
      deliver(op, rank, inputs, output);
      if (fault) fault(rank, step, output);
      ranks[rank].after(call);
    }
    ranks.step();
  }
  ranks.close();
  return judge(folder.path);
}

void zero_a_run(Values& values) { std::fill_n(values.begin() + 20, 100, 0); }

std::uint16_t to_bf16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  return static_cast<std::uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}
float from_bf16(std::uint16_t bits) { return std::bit_cast<float>(std::uint32_t{bits} << 16); }

}  // namespace

TEST_CASE("Healthy collectives are clean, whatever garbage their buffers held", "[judge]") {
  const auto op = static_cast<Operation>(GENERATE(range(0, 8)));
  CAPTURE(op);
  const Verdict verdict = run_collective(op, {});
  CHECK(verdict.outcome() == Outcome::kClean);
  CHECK(verdict.coverage.at(Check::kConservation).checked == 1);
}

TEST_CASE("Bytes that would be NaN as floats are no finding", "[judge]") {
  CHECK(run_collective(Operation::kAllGather, {}, Dtype::kInt32).outcome() == Outcome::kClean);
}

TEST_CASE("One wrong bit in a copy names the receiver, and charges the path", "[judge]") {
  const Operation op = GENERATE(Operation::kAllReduce, Operation::kAllGather, Operation::kBroadcast,
                                Operation::kAllToAll, Operation::kGather, Operation::kScatter);
  CAPTURE(op);
  const int rank = op == Operation::kGather ? kRoot : 2;
  const Verdict verdict = run_collective(op, at(rank, 6, flip_low_bit));
  REQUIRE(findings_of(verdict) == "proof conservation path " + std::to_string(rank) + "@6");
  CHECK(verdict.findings[0].site == std::string(detail::name_of(op)) + " #0 on world");
  CHECK(verdict.last_clean_step == 5U);
}

TEST_CASE("A gross error in a reduction is a suspicion with no rank", "[judge]") {
  const Operation op = GENERATE(Operation::kReduceScatter, Operation::kReduce);
  CHECK(findings_of(run_collective(op, at(kRoot, 6, zero_a_run))) ==
        "suspicion conservation unplaced nobody@6");
}

TEST_CASE("Copies are judged against their source, not by vote", "[judge]") {
  const Verdict verdict =
      run_collective(Operation::kBroadcast, [](int rank, int step, Values& values) {
        if (step == 6 && rank != 3) flip_low_bit(values);
      });
  REQUIRE(findings_of(verdict) == "proof conservation path nobody@6");
  CHECK_THAT(verdict.findings[0].detail,
             contains("ranks 0-2 received other bytes than rank 1 sent"));
}

TEST_CASE(
    "A run of zeros to one rank charges the path, and the weights that follow are not reported "
    "again",
    "[judge]") {
  const Verdict verdict = Training{.received = at(2, 20, zero_a_run)}.verdict();
  REQUIRE(findings_of(verdict) == "proof conservation path 2@20");
  CHECK(verdict.findings[0].site == "all_reduce #1 on world");
  CHECK(verdict.findings[0].events == 1);
  CHECK(verdict.last_clean_step == 19U);
}

TEST_CASE("When most ranks receive the same damaged chunk, the others are never blamed",
          "[judge]") {
  const int damaged = GENERATE(6, 7);
  const Verdict verdict = Training{
      .ranks = 8, .received = [&](int rank, int step, Values& values) {
        if (step == 20 && rank < damaged) zero_a_run(values);
      }}.verdict();
  REQUIRE(findings_of(verdict) == "proof conservation path nobody@20");
  CHECK(verdict.findings[0].sides.at(1) == (damaged == 6 ? std::vector{6, 7} : std::vector{7}));
}

TEST_CASE("Faults in different collectives are separate events of one finding", "[judge]") {
  const Verdict verdict =
      run_collective(Operation::kAllGather, [](int rank, int step, Values& values) {
        if (rank == 2 && step % 3 == 2) flip_low_bit(values);
      });
  REQUIRE(findings_of(verdict) == "proof conservation path 2@2");
  CHECK(verdict.findings[0].events == 3);
}

TEST_CASE("A collective that always fails on every rank is software", "[judge]") {
  const Verdict verdict =
      run_collective(Operation::kAllGather, [](int, int, Values& values) { values[0] = 0; });
  CHECK(findings_of(verdict) == "proof conservation software nobody@0");
}

TEST_CASE("A message is matched even if its ends are in different steps", "[judge]") {
  const TempFolder folder;
  Ranks ranks(folder.path, 2);
  for (int step = 0; step < 8; ++step) {
    const Values sent = normal_values(100, step);
    ranks[0].after(ranks[0].before(
        {.operation = Operation::kSend, .input = sent.data(), .count = 100, .peer = 1}));
    ranks.step();
    Values received = sent;
    if (step == 4) flip_low_bit(received);
    ranks[1].after(ranks[1].before(
        {.operation = Operation::kReceive, .output = received.data(), .count = 100, .peer = 0}));
  }
  ranks.step();
  ranks.close();
  const Verdict verdict = judge(folder.path);
  CHECK(findings_of(verdict) == "proof conservation path 1@5");
  CHECK(verdict.coverage.at(Check::kConservation).checked == 1);
}

TEST_CASE("Rounding in a bf16 ring is no finding, and in a large ring it leaves sums unchecked",
          "[judge]") {
  const int size = GENERATE(2, 8, 32);
  constexpr std::size_t kEach = 64;
  const TempFolder folder;
  Ranks ranks(folder.path, size, {.ring_records = 256});
  for (int step = 0; step < 30; ++step) {
    std::vector<std::vector<std::uint16_t>> inputs(size);
    std::vector<std::uint16_t> sum(kEach * size);
    for (int rank = 0; rank < size; ++rank) {
      for (const float value : normal_values(sum.size(), 100ULL * step + rank))
        inputs[rank].push_back(to_bf16(value));
      for (std::size_t i = 0; i < sum.size(); ++i)
        sum[i] = to_bf16(from_bf16(sum[i]) + from_bf16(inputs[rank][i]));
    }
    for (int rank = 0; rank < size; ++rank) {
      ranks[rank].after(ranks[rank].before({Operation::kReduceScatter, inputs[rank].data(),
                                            &sum[kEach * rank], kEach, Dtype::kBFloat16}));
    }
    ranks.step();
  }
  ranks.close();
  const Verdict verdict = judge(folder.path);
  CHECK(findings_of(verdict) == "");
  CHECK(verdict.coverage.at(Check::kConservation).checked == (size <= 8 ? 1 : 0));
}

TEST_CASE(
    "Under a scan budget all members pick the same collectives, and a fault reaches further back",
    "[judge]") {
  Training training{.steps = 200, .layers = 20, .record_weights = false};
  training.config.scan_bytes_per_step = 5 * (16ULL << 20);
  training.received = [](int rank, int step, Values& values) {
    if (rank == 1 && step >= 100) flip_low_bit(values);
  };
  const Verdict verdict = training.verdict();
  REQUIRE(verdict.findings.size() == 1);
  CHECK(verdict.findings[0].rank == 1);
  CHECK(verdict.coverage.at(Check::kConservation).reachable == 1);
  CHECK(std::abs(verdict.coverage.at(Check::kConservation).checked - 0.25) < 0.03);
  // With about 10 checked records a step, 460 checks take some 46 steps.
  CHECK(verdict.last_clean_step.value_or(0) > 40);
  CHECK(verdict.last_clean_step.value_or(0) < verdict.findings[0].first_step - 10);
}

TEST_CASE("Wrong bytes that surface in the weights much later are still the path's", "[judge]") {
  const Verdict verdict = Training{
      .received = at(2, 10, [](Values& v) { flip_bit(&v[7], 0); }),
      .weight = [](int rank, int step, Values& values) {
        values[7] = rank == 2 && step % 15 == 14 ? 1 : 0.5F;
      }}.verdict();
  CHECK(findings_of(verdict) == "proof conservation path 2@10");
}

TEST_CASE("A copy that is not logged for lack of room never gets a GPU charged", "[judge]") {
  const bool broadcast = GENERATE(true, false);
  const TempFolder folder;
  Ranks ranks(folder.path, 4, {.log_bytes_per_step = 256, .ring_records = 1 << 15});
  for (int step = 0; step < 10; ++step) {
    for (int rank = 0; rank < 4; ++rank) {
      const Values sent(8, 1);
      ranks[rank].after(ranks[rank].before({.input = sent.data(),
                                            .output = sent.data(),
                                            .count = 8,
                                            .reduction = Reduction::kAverage}));
      for (int call = 0; call < 100; ++call) {
        const Values held(8, rank == 2 && step == 6 && call == 50 ? 2 : 1);
        const Operation op = broadcast       ? Operation::kBroadcast
                             : rank % 2 == 1 ? Operation::kSend
                                             : Operation::kReceive;
        ranks[rank].after(ranks[rank].before(
            {op, held.data(), held.data(), 8, Dtype::kFloat32, {}, broadcast ? 0 : rank ^ 1}));
      }
      ranks[rank].record("weight", Values(8, rank == 2 && step >= 6 ? 2 : 1), Role::kReplica);
    }
    ranks.step();
  }
  ranks.close();
  const Verdict verdict = judge(folder.path);
  CHECK(findings_of(verdict) ==
        (broadcast ? "proof conservation path nobody@6" : "proof replica unplaced 2@6"));
  CHECK((verdict.coverage.at(Check::kConservation).checked < 0.5) == !broadcast);
}
