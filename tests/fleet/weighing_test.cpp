#include <site/fleet/ledger/tasks.hpp>

#include "fleet.hpp"

namespace test {
namespace {

/// A job on 16 nodes of its own name, in which `node` has a rank of its own.
Job job_around(Fleet& fleet, int node) {
  return fleet.job(fmt::format("job {}", fleet.now), nodes(node - node % 16, 16));
}

/// Ends all queued replays, as the service does, with this verdict or with none.
void end_replays(Fleet& fleet, const std::string& verdict) {
  for (Task& task : load_due_tasks(*fleet.ledger, /*remedies=*/false, fleet.now)) {
    task.stage = verdict;
    task.due_at = 0;
    update_task(*fleet.ledger, task);
  }
}

void derate(Fleet& fleet, int node) {
  for (int i = 0; i < 3; ++i) {
    fleet.pass(14 * kHour);
    fleet.add(fleet.job(fmt::format("{} {}", node, i), nodes(node - i, 4)).suspect(node));
  }
}

}  // namespace

TEST_CASE("A script that fails at one site and step gives one proof, however often it runs",
          "[weighing]") {
  const std::string check = GENERATE("replica", "recompute");
  Fleet fleet;
  for (int run = 0; run < 5; ++run) fleet.add(job_around(fleet, 3).prove(3).by(check, 40));
  CHECK(fleet.state("n3") == "watched");
  fleet.add(job_around(fleet, 3).prove(3).by(check, 41));
  CHECK(fleet.state("n3") == "quarantined");
}

TEST_CASE("A script that parts replicas on node after node makes no storm in the fleet",
          "[weighing]") {
  Fleet fleet;
  for (const int node : {1, 18, 35, 52}) {
    const Plan plan = fleet.add(job_around(fleet, node).prove(node).by("replica", 40));
    CHECK(plan.trip.empty());
    CHECK(fleet.state(fmt::format("n{}", node)) == "watched");
  }
  CHECK(guards(fleet.pass().refusals) == std::set<std::string>{"follows_job"});
}

TEST_CASE("A storm of drift sets no wrong rerun aside", "[weighing]") {
  Fleet fleet;
  fleet.add(job_around(fleet, 1).prove(1, 2).by("recompute", 5));
  fleet.add(job_around(fleet, 18).prove(18).by("replica", 10));
  CHECK_FALSE(fleet.add(job_around(fleet, 35).prove(35).by("replica", 20)).trip.empty());

  CHECK(fleet.out() == Names{"n1"});
  CHECK(fleet.state("n18") == "watched");
}

TEST_CASE("In any order, a storm leaves its cards watched and those that stand out quarantined",
          "[weighing]") {
  std::mt19937 random(GENERATE(range(0, 12)));
  Numbers order = nodes(0, 96);
  std::ranges::shuffle(order, random);
  order.resize(5 + random() % 20);
  const std::set<int> bad(order.begin(), order.begin() + (random() % 2 == 0 ? 1 : 2));
  std::ranges::shuffle(order, random);
  CAPTURE(order, bad);
  Fleet fleet;
  fleet.rules.can_replay = true;

  for (const int node : order) {
    // A bad card's first proofs may come with the storm's, and be set aside for a while.
    Job job = job_around(fleet, node).prove(node, 1 + static_cast<int>(random() % 3));
    fleet.add(job);
    if (!bad.contains(node)) continue;
    job.report.findings[0].events = 44;
    ++job.report.extent;
    fleet.add(job);
  }
  fleet.request(reset_breaker, "", "the bug is mended");

  for (const int node : order) {
    CHECK(fleet.state(fmt::format("n{}", node)) ==
          (bad.contains(node) ? "quarantined" : "watched"));
  }
  fleet.pass(8 * kDay);
  for (const int node : order)
    CHECK((fleet.state(fmt::format("n{}", node)) == "healthy") == !bad.contains(node));
}

TEST_CASE("A card that went wrong a day before a storm is no part of it", "[weighing]") {
  Fleet fleet;
  Job early = job_around(fleet, 1).prove(1, 2);
  early.report.findings[0].first_at -= 2 * kDay;
  fleet.add(early);
  for (const int node : {18, 35}) fleet.add(job_around(fleet, node).prove(node));

  CHECK(fleet.out() == Names{"n1"});
}

TEST_CASE("A burst of proofs waits for its replay", "[weighing]") {
  Fleet fleet;
  fleet.rules.can_replay = true;
  Job job = job_around(fleet, 3).prove(3, 7);
  CHECK(guards(fleet.add(job).refusals) == std::set<std::string>{"replay"});
  CHECK(fleet.state("n3") == "watched");
  ++job.report.extent;

  SECTION("which convicts the card") { fleet.add(job.replay(3)); }
  SECTION("unless that gives no verdict") {
    end_replays(fleet, "");
    fleet.pass();
  }
  SECTION("unless it grows") {
    job.report.findings[0].events = 8;
    fleet.add(job);
  }
  SECTION("and after a replay that passes, for a later proof") {
    end_replays(fleet, "not_reproduced");
    fleet.pass(3 * kDay);
    CHECK(fleet.state("n3") == "watched");
    fleet.add(job_around(fleet, 3).prove(3));
  }
  CHECK(fleet.out() == Names{"n3"});
}

TEST_CASE("Where replays run, it takes two wrong reruns or four drifts, hours apart",
          "[weighing]") {
  const auto [check, needed] = GENERATE(std::pair("recompute", 2), std::pair("replica", 4));
  Fleet fleet;
  fleet.rules.can_replay = true;
  for (int count = 1; count <= needed; ++count) {
    fleet.pass(2 * kHour);
    fleet.add(job_around(fleet, 3).prove(3).by(check, count));
    CHECK(fleet.state("n3") == (count < needed ? "watched" : "quarantined"));
  }
}

TEST_CASE("Proofs that came when a storm was near wait for one that does not", "[weighing]") {
  Fleet fleet;
  fleet.rules.can_replay = true;
  for (const int node : {1, 18, 1}) {
    fleet.pass(2 * kHour);
    fleet.add(job_around(fleet, node).prove(node));
  }
  CHECK(guards(fleet.pass(3 * kDay).refusals) == std::set<std::string>{"replay"});
  CHECK(fleet.out().empty());

  fleet.add(job_around(fleet, 1).prove(1));
  CHECK(fleet.out() == Names{"n1"});
}

TEST_CASE("Suspicions under a rank that is often suspected derate only at twice the score",
          "[weighing]") {
  const int rank = GENERATE(0, 1);
  Fleet fleet(1000);
  for (int other = 0; other < 4; ++other) {
    fleet.pass(2 * kDay);
    fleet.add(job_around(fleet, 16 * other).suspect(16 * other));
  }
  for (int jobs = 1; jobs <= 6; ++jobs) {
    fleet.pass(14 * kHour);
    const Plan plan = fleet.add(job_around(fleet, 160).suspect(160 + rank));
    CHECK(fleet.out().size() == (jobs >= (rank == 0 ? 6 : 3) ? 1 : 0));
    CHECK(plan.tasks.size() == (jobs >= 3 ? 1 : 0));
  }
}

TEST_CASE("A quarantine displaces a derate, which returns once there is room", "[weighing]") {
  Fleet fleet;
  fleet.rules.max_out = fleet.rules.max_per_hour = 1;
  derate(fleet, 90);
  REQUIRE(fleet.out() == Names{"n90"});

  CHECK(fleet.add(job_around(fleet, 1).prove(1, 2)).trip.empty());
  CHECK(fleet.out() == Names{"n1"});
  CHECK(fleet.state("GPU-90") == "derated");
  CHECK(fleet.pass(2 * kHour).decisions.empty());

  fleet.request(release, "n1", "repaired");
  CHECK(fleet.out() == Names{"n90"});
}

TEST_CASE("The last place goes to wrong reruns, and not to drift", "[weighing]") {
  Fleet fleet;
  fleet.rules.max_out = 1;
  store_report(*fleet.ledger, job_around(fleet, 1).prove(1, 2).by("replica", 5).report);
  fleet.add(job_around(fleet, 18).prove(18, 2).by("recompute", 5));

  CHECK(fleet.out() == Names{"n18"});
}

}  // namespace test
