#include <sdcwatch/monitor/detail/observe/flight_recorder.hpp>
#include <set>

#include "../support/catch.hpp"
#include "../support/timings.hpp"

namespace hang_test {

using namespace sdcwatch;
using namespace sdcwatch::detail;

CollectiveState call(std::uint64_t sequence, CollectiveStage stage, std::uint16_t group = 0,
                     std::uint64_t count = 64) {
  return {sequence, count, 0, group, Operation::kAllReduce, Dtype::kFloat32, stage};
}

Heartbeat after(std::uint64_t seconds, std::vector<CollectiveState> collectives,
                ExitCause ending = ExitCause::kNone, bool has_failed = false) {
  return {0,      1000 * seconds, 2000, 1000 * seconds,
          ending, has_failed,     true, std::move(collectives)};
}

/// No step has ended. A rank without a heartbeat has written only its header.
Verdict judged(const std::vector<std::optional<Heartbeat>>& heartbeats,
               std::uint32_t per_node = 1) {
  test::Timings logs(static_cast<std::uint32_t>(heartbeats.size()), per_node);
  for (std::size_t rank = 0; rank < heartbeats.size(); ++rank) {
    const std::optional<Heartbeat>& heartbeat = heartbeats[rank];
    if (heartbeat) logs[rank].add(*heartbeat);
    if (heartbeat && heartbeat->ending == ExitCause::kClosed) logs[rank].close();
  }
  return logs.verdict();
}

std::string found(const std::vector<std::optional<Heartbeat>>& heartbeats,
                  std::uint32_t per_node = 1) {
  return test::findings_of(judged(heartbeats, per_node));
}

TEST_CASE("A rank that falls silent while others wait is named, and with its node if all there do",
          "[hang]") {
  const Heartbeat waiting = after(4, {call(7, CollectiveStage::kInside)});
  const Verdict verdict = judged({waiting, waiting, std::nullopt, waiting});

  REQUIRE(test::findings_of(verdict) == "suspicion progress node 2@0");
  CHECK(verdict.findings[0].kind == FindingKind::kHang);
  CHECK(verdict.findings[0].site == "collective 7 of world");
  CHECK(found({waiting, waiting, std::nullopt, std::nullopt}, 2) == "suspicion progress node 2@0");
  CHECK(found({waiting, waiting, std::nullopt, std::nullopt}) ==
        "suspicion progress unplaced nobody@0");
  CHECK(found({after(2, {call(7, CollectiveStage::kInside)}), std::nullopt}).empty());
}

TEST_CASE("A living rank gets a minute, unless the others time out", "[hang]") {
  const auto awaited = [](std::uint64_t seconds, bool has_failed) {
    return judged(
        {after(seconds, {call(7, CollectiveStage::kInside)}, ExitCause::kNone, has_failed),
         after(seconds, {call(6, CollectiveStage::kLeft)})});
  };
  CHECK(awaited(32, false).findings.empty());
  CHECK(test::gaps_of(awaited(32, false)).find("awaited") != std::string::npos);
  CHECK(test::findings_of(awaited(62, false)) == "suspicion progress unplaced 1@0");
  CHECK(test::findings_of(awaited(10, true)) == "suspicion progress unplaced 1@0");
}

TEST_CASE("Waits are followed through other groups to the GPU that is stuck", "[hang]") {
  const Heartbeat in_world =
      after(90, {call(7, CollectiveStage::kInside), call(3, CollectiveStage::kLeft, 1)});
  const Heartbeat in_team =
      after(90, {call(7, CollectiveStage::kIssued), call(3, CollectiveStage::kInside, 1)});
  const Heartbeat stuck =
      after(90, {call(7, CollectiveStage::kIssued), call(3, CollectiveStage::kIssued, 1)});

  CHECK(found({in_world, in_world, in_team, stuck}) == "suspicion progress gpu 3@0");
}

TEST_CASE("Another collective, or another size, is the software's", "[hang]") {
  const Heartbeat usual = after(2, {call(7, CollectiveStage::kInside)});
  CollectiveState odd = call(7, CollectiveStage::kInside, 0, GENERATE(0U, 64U, 65U));
  if (odd.count == 64) odd.operation = Operation::kAllGather;
  const Verdict verdict = judged({usual, after(2, {odd}), usual, usual});

  REQUIRE(test::findings_of(verdict) == "proof progress software 1@0");
  CHECK(verdict.outcome() == Outcome::kSuspect);
  const char* text = odd.count == 0    ? "barrier"
                     : odd.count == 64 ? "all_gather of 64 fp32"
                                       : "all_reduce of 65 fp32";
  CHECK(verdict.findings[0].detail ==
        fmt::format("ranks 0, 2-3 entered all_reduce of 64 fp32, but rank 1 entered {}", text));
}

TEST_CASE("Ranks that wait for each other, or all in one call, blame no rank", "[hang]") {
  const Heartbeat in_world =
      after(90, {call(7, CollectiveStage::kInside), call(2, CollectiveStage::kLeft, 1)});
  const Heartbeat in_team =
      after(90, {call(6, CollectiveStage::kLeft), call(3, CollectiveStage::kInside, 1)});
  CHECK(found({in_world, in_team}) == "suspicion progress software nobody@0");
  CHECK(found({in_world, in_world}) == "suspicion progress path nobody@0");
  const Heartbeat idle = after(900, {call(7, CollectiveStage::kUnknown)});
  CHECK(found({idle, idle}).empty());
}

TEST_CASE("Steps that a GPU had queued behind an aborted collective prove nothing", "[hang]") {
  const ExitCause ending = GENERATE(ExitCause::kAborted, ExitCause::kTerminated);
  test::Timings logs(4);
  for (std::uint64_t step = 0; step < 6; ++step) {
    for (std::size_t rank = 0; rank < 4; ++rank) {
      Record weight{};
      weight.label.step = step;
      weight.label.kind = Kind::kReplica;
      weight.result.parts = Parts::kDigest;
      weight.result.totals.count = 64;
      weight.result.totals.digest = step == 5 && rank == 2 ? 1 : 2;
      logs[rank].add(weight);
    }
    logs.end_step(step);
  }
  for (std::size_t rank = 0; rank < 4; ++rank) logs[rank].add(after(0, {}, ending));

  CHECK((logs.verdict().outcome() == Outcome::kCorrupt) == (ending != ExitCause::kAborted));
}

TEST_CASE("A receive waits for its sender", "[hang]") {
  const auto receiving = [](std::uint32_t from) {
    return after(
        90, {{0, 64, from, 0, Operation::kReceive, Dtype::kFloat32, CollectiveStage::kInside}});
  };
  CHECK(found({receiving(1), receiving(2), after(90, {}), receiving(0)}) ==
        "suspicion progress unplaced 2@0");
}

TEST_CASE(
    "The rank that ended before the launcher's SIGTERM is named, and a cancelled job names none",
    "[hang]") {
  const Heartbeat busy = after(0, {call(6, CollectiveStage::kLeft)}, ExitCause::kTerminated);
  const Heartbeat waiting = after(0, {call(7, CollectiveStage::kInside)}, ExitCause::kTerminated);
  const Heartbeat cut_off =
      after(0, {call(7, CollectiveStage::kInside)}, ExitCause::kTerminated, true);

  CHECK(found({busy, busy, busy, std::nullopt}) == "suspicion progress node 3@0");
  CHECK(found({busy, after(0, {call(6, CollectiveStage::kLeft)}, ExitCause::kClosed), busy,
               waiting}) == "suspicion progress software 1@0");
  CHECK(found({busy, waiting, cut_off, busy}).empty());
}

TEST_CASE("A job that has gone on has no hang", "[hang]") {
  test::Timings logs(2);
  logs[0].add(after(600, {call(7, CollectiveStage::kInside)}));
  logs.end_step(0);

  CHECK(logs.verdict().findings.empty());
}

TEST_CASE("The book keeps where a GPU stands, however far the host has run ahead", "[hang]") {
  FlightRecorder book;
  for (std::uint64_t sequence = 0; sequence < 2000; ++sequence)
    book.enter(
        call(sequence, sequence % 50 == 0 ? CollectiveStage::kIssued : CollectiveStage::kUnknown));
  Label label{};
  label.sequence = 1600;
  book.move(label, CollectiveStage::kLeft);
  book.fail();
  label.sequence = 1950;
  book.move(label, CollectiveStage::kLeft);  // The abort has let it through.

  Heartbeat heartbeat;
  book.describe(heartbeat);

  std::map<CollectiveStage, std::set<std::uint64_t>> listed;
  for (const CollectiveState& visit : heartbeat.collectives)
    listed[visit.stage].insert(visit.sequence);
  CHECK(listed[CollectiveStage::kLeft] == std::set<std::uint64_t>{1600});
  CHECK(*listed[CollectiveStage::kIssued].begin() == 1650);
  CHECK(*listed[CollectiveStage::kUnknown].begin() == 1601);
  CHECK(*listed[CollectiveStage::kUnknown].rbegin() == 1999);
}

}  // namespace hang_test
