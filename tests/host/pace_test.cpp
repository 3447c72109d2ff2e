#include <functional>
#include <random>
#include <sdcwatch/judge/detail/progress/slow_steps.hpp>
#include <sdcwatch/monitor/detail/observe/step_timer.hpp>

#include "../support/catch.hpp"
#include "../support/timings.hpp"

namespace pace_test {

using namespace sdcwatch;
using namespace sdcwatch::detail;

/// What one rank does in one step, in microseconds.
struct Work {
  double model = 900'000;
  double outside = 50'000;
  double transfer = 50'000;  ///< Of its team's all-reduce.
  std::uint64_t elements = 1000;
  std::uint32_t role = 1;
  double starved = 0;
};

/// All ranks meet at each step's end, so each waits for as long as the slowest takes.
Verdict run(std::uint32_t ranks, int steps,
            const std::function<void(int rank, int step, Work&)>& change, double noise = 0.01,
            std::uint32_t per_node = 1) {
  test::Timings logs(ranks, per_node);
  std::mt19937 random(ranks);
  const auto whole = [](double time) { return static_cast<std::uint64_t>(time); };
  for (int step = 0; step < steps; ++step) {
    std::vector<Work> works(ranks);
    double slowest = 0;
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      Work& work = works[rank];
      change(static_cast<int>(rank), step, work);
      work.model *= std::lognormal_distribution<>(0, noise)(random);
      slowest = std::max(slowest, work.model + work.outside + work.transfer);
    }
    for (std::uint32_t rank = 0; rank < ranks; ++rank) {
      const Work& work = works[rank];
      const Work& partner = works[rank ^ 1];
      const double inside = work.transfer + std::max(0.0, partner.model - work.model);
      logs[rank].add(StepTiming{whole(step),
                                work.role,
                                whole(slowest),
                                whole(slowest - work.model - work.outside),
                                whole(work.model),
                                whole(work.starved),
                                work.elements,
                                10,
                                {{1, Operation::kAllReduce, whole(step), 1 << 20, whole(inside)}}});
    }
    logs.end_step(step);
  }
  return logs.verdict();
}

auto slowed(int slow_rank, double factor, int from = 0) {
  return [=](int rank, int step, Work& work) {
    work.model *= rank == slow_rank && step >= from ? factor : 1;
  };
}

TEST_CASE("A rank that is 10% slower is named within 50 steps, with what it has cost", "[pace]") {
  const std::uint32_t ranks = GENERATE(2U, 8U, 256U);
  const int rank = GENERATE(0, 1);
  const Verdict verdict = run(ranks, 50, slowed(rank, 1.1));

  REQUIRE(test::findings_of(verdict) == fmt::format("suspicion pace gpu {}@0", rank));
  CHECK(verdict.findings[0].kind == FindingKind::kSlow);
  const double hours = 50 * 0.09 * ranks / 3600;
  CHECK(std::abs(verdict.findings[0].lost_gpu_hours / hours - 1) < 0.1);
}

TEST_CASE("Noise and short spells name nobody", "[pace]") {
  const std::uint32_t ranks = GENERATE(2U, 16U);
  CHECK(run(ranks, 2000, [](int, int, Work&) {}, 0.3).findings.empty());
  CHECK(run(ranks, 500, [](int rank, int step, Work& work) {
          work.model *= rank == 1 && step % 50 < 25 ? 2 : 1;
        }).findings.empty());
}

TEST_CASE("A rank is not blamed for more work, other work, or a busy machine", "[pace]") {
  const auto is_blamed = [](const std::function<void(Work&)>& change) {
    return !run(4, 100, [&](int rank, int, Work& work) {
              if (rank != 2) return;
              work.model *= 1.4;
              change(work);
            }).findings.empty();
  };
  CHECK(is_blamed([](Work&) {}));
  CHECK_FALSE(is_blamed([](Work& work) { work.elements = 1200; }));
  CHECK_FALSE(is_blamed([](Work& work) { work.role = 3; }));
  CHECK_FALSE(is_blamed([](Work& work) { work.starved = 360'000; }));
  CHECK(is_blamed([](Work& work) { work.elements = 1020; }));
}

TEST_CASE("Time outside the model is the node's, and rank 0 may spend it from the start",
          "[pace]") {
  const auto idling = [](int idle_rank, int from) {
    return test::findings_of(run(4, 150, [=](int rank, int step, Work& work) {
      work.outside += rank == idle_rank && step >= from ? 200'000 : 0;
    }));
  };
  CHECK(idling(3, 0) == "suspicion pace node 3@0");
  CHECK(idling(0, 0).empty());
  CHECK(idling(0, 60) == "suspicion pace node 0@60");
}

TEST_CASE("Ranks that are late together share one finding, against no GPU", "[pace]") {
  const auto late = [](int first, int last) {
    return run(
        32, 60,
        [=](int rank, int, Work& work) { work.model *= rank >= first && rank <= last ? 1.2 : 1; },
        0.01, 4);
  };
  const Verdict node = late(4, 7);
  REQUIRE(test::findings_of(node) == "suspicion pace node 4@0");
  CHECK(node.findings[0].sides == Partition{{4, 5, 6, 7}});
  CHECK(test::findings_of(late(0, 11)) == "suspicion pace unplaced nobody@0");
}

TEST_CASE("A slow link is charged to its group's path, and to no rank", "[pace]") {
  const int from = GENERATE(0, 30);
  const Verdict verdict = run(from == 0 ? 8 : 4, 100, [&](int rank, int step, Work& work) {
    work.transfer *= rank / 2 == 1 && step >= from ? 3 : 1;
  });

  REQUIRE(test::findings_of(verdict) == fmt::format("suspicion pace path nobody@{}", from));
  CHECK(verdict.findings[0].sides == Partition{{2, 3}});
  CHECK(verdict.findings[0].site == "all_reduce on team1");
}

TEST_CASE("The median of the others is what sorting them gives", "[pace]") {
  const std::size_t size = GENERATE(2U, 3U, 4U, 5U, 8U, 33U);
  std::mt19937 random(size);
  std::vector<double> values(size);
  for (double& value : values) value = static_cast<double>(random() % 12);
  const LeaveOneOutMedian others(values);
  for (std::size_t own = 0; own < size; ++own) {
    std::vector<double> rest = values;
    rest.erase(rest.begin() + static_cast<std::ptrdiff_t>(own));
    std::ranges::sort(rest);
    CHECK(others.without(values[own]) == (rest[(size - 2) / 2] + rest[(size - 1) / 2]) / 2);
  }
}

TEST_CASE("Only the time that a job is held up counts as waiting", "[pace]") {
  NameTable catalog;
  catalog.index_of("layer");
  StepTimer pacer(catalog);
  const auto at = [](std::uint64_t microseconds, Kind kind, std::uint64_t sequence = 0,
                     bool is_background = false) {
    Record record{};
    record.label.kind = kind;
    record.label.sequence = sequence;
    record.label.is_background = is_background;
    record.time_ns = 1000 * microseconds;
    record.result.totals.count = 8;
    return record;
  };
  CHECK_FALSE(pacer.end_step(at(1000, Kind::kStep), 0));
  for (const Record& record :
       {at(1100, Kind::kActivation), at(1200, Kind::kInput, 1),
        at(1230, Kind::kOutput, 1),  // It blocks for 30.
        at(1300, Kind::kInput, 2), at(1400, Kind::kAwait, 2),
        at(1405, Kind::kOutput, 2),                                   // Waited for late: 5.
        at(1500, Kind::kInput, 3), at(1600, Kind::kOutput, 3, true),  // Hidden by the model.
        at(1700, Kind::kGradient), at(1710, Kind::kInput, 4), at(1910, Kind::kOutput, 4, true)}) {
    pacer.observe(record);
  }

  const StepTiming pace = pacer.end_step(at(2000, Kind::kStep), 0).value_or(StepTiming{});

  CHECK(pace.step_us == 1000);
  CHECK(pace.waited_us == 30 + 5 + 200);
  CHECK(pace.model_us == 600 - 35);
  REQUIRE(pace.collectives.size() == 1);
  CHECK(pace.collectives[0].microseconds == 200);
}

}  // namespace pace_test
