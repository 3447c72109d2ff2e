#include "fleet.hpp"

namespace test {

TEST_CASE("One proof puts a card on watch for good, and a second one quarantines it",
          "[reputation]") {
  Fleet fleet;
  const Plan plan = fleet.add(fleet.job("a", nodes(0, 8)).prove(3));
  CHECK(fleet.state("GPU-3") == "watched");
  REQUIRE(plan.tasks.size() == 1);
  CHECK(plan.tasks[0].kind == "replay");
  CHECK(plan.tasks[0].card == "GPU-3");

  const Plan later = fleet.pass(700 * kDay);
  CHECK(later.tasks.empty());
  CHECK(fleet.state("n3") == "watched");

  fleet.add(fleet.job("b", nodes(2, 8)).prove(3));
  CHECK(fleet.out() == Names{"n3"});
  const JournalEntry decision =
      load_entries(*fleet.ledger, "kind = 'card' AND outcome = 'quarantined'").at(0);
  CHECK(decision.evidence.size() == 2);
  CHECK(decision.reason == "it has 2 independent proofs against it");
}

TEST_CASE("Repeated proofs, or a failed replay, quarantine within one job", "[reputation]") {
  Fleet fleet;
  const Plan plan = fleet.add(fleet.job("a", nodes(0, 8)).prove(3, 2).replay(5));
  CHECK(fleet.state("n3") == "quarantined");
  CHECK(fleet.state("n5") == "quarantined");
  CHECK(std::ranges::count(plan.tasks, "diagnostics", &Task::kind) == 2);
}

TEST_CASE("One fault that two checks see is one proof", "[reputation]") {
  Fleet fleet;
  Job job = fleet.job("a", nodes(0, 8)).prove(3).prove(3);
  job.report.findings[1].id = "by another check";
  fleet.add(job);
  CHECK(fleet.state("n3") == "watched");
}

TEST_CASE("A suspicion fades", "[reputation]") {
  Fleet fleet;
  CHECK(fleet.add(fleet.job("a", nodes(0, 8)).suspect(3)).tasks.empty());
  fleet.pass(13 * kDay);
  CHECK(fleet.state("n3") == "watched");
  fleet.pass(2 * kDay);
  CHECK(fleet.state("n3") == "healthy");
}

TEST_CASE("A lasting suspicion queues one replay", "[reputation]") {
  Fleet fleet;
  Job job = fleet.job("a", nodes(0, 8)).suspect(3);
  job.report.findings[0].first_at -= kHour;
  CHECK(fleet.add(job).tasks.size() == 1);
  CHECK(fleet.add(job).tasks.empty());
  CHECK(fleet.state("n3") == "watched");
}

TEST_CASE("Suspicions derate only when they recur over time and across unrelated jobs",
          "[reputation]") {
  const bool is_one_job = GENERATE(false, true);
  const Time apart = kHour * GENERATE(1, 14);
  const int count = GENERATE(2, 3, 10);
  CAPTURE(is_one_job, apart, count);
  Fleet fleet;
  for (int i = 0; i < count; ++i) {
    fleet.pass(apart);
    fleet.add(fleet.job(is_one_job ? "a" : std::to_string(i), nodes(20 - i, 16)).suspect(20));
  }
  const bool should_derate = !is_one_job && count >= 3 && apart > kHour;
  CHECK(fleet.state("n20") == (should_derate ? "derated" : "watched"));
  fleet.pass(90 * kDay);
  CHECK(fleet.state("n20") == "healthy");
}

TEST_CASE("Suspicions are weighed against the job's other ranks, and the fleet's noise",
          "[reputation]") {
  const bool is_in_own_jobs = GENERATE(false, true);
  Fleet fleet;
  fleet.rules.storm_nodes = 1000;
  for (int i = 0; i < 3; ++i) {
    fleet.pass(14 * kHour);
    fleet.add(fleet.job(std::to_string(i), nodes(20 - i, 16)).suspect(20));
    fleet.add(
        fleet.job(is_in_own_jobs ? std::to_string(i) : "", nodes(30 + i, 16)).suspect(35 + i));
    for (int other = 0; other < 8 && !is_in_own_jobs; ++other)
      fleet.add(
          fleet.job(fmt::format("{} {}", i, other), nodes(50, 40)).suspect(50 + 8 * i + other));
  }
  CHECK(fleet.out().empty());
}

TEST_CASE("The same suspicions count for less on a card that works more", "[reputation]") {
  const bool is_busy = GENERATE(false, true);
  Fleet fleet;
  for (int other = 0; other < 10; ++other)
    fleet.add(fleet.job(fmt::format("other {}", other), nodes(40, 50)).suspect(40 + other));
  fleet.rules.storm_nodes = 1000;
  fleet.ledger->run("UPDATE flags SET excused_events = 0");
  const int node = is_busy ? 20 : 100;  // The latter is new.
  for (int i = 0; i < 3; ++i) {
    fleet.pass(14 * kHour);
    fleet.add(fleet.job(std::to_string(i), nodes(node - i, 16)).suspect(node));
  }
  CHECK(fleet.out() == (is_busy ? Names{} : Names{"n100"}));
}

TEST_CASE("Unplaced proofs are resolved by who keeps turning up", "[reputation]") {
  Fleet fleet;
  fleet.add(fleet.job("a", {1, 7}).tie({1, 7}));
  fleet.add(fleet.job("b", {7, 2}).tie({7, 2}));
  CHECK(fleet.state("n1") == "watched");
  CHECK(fleet.out().empty());
  fleet.add(fleet.job("c", {3, 7}).tie({3, 7}));
  CHECK(fleet.out() == Names{"n7"});
  for (const char* partner : {"n1", "n2", "n3"}) CHECK(fleet.state(partner) == "healthy");
}

TEST_CASE("Two cards that always work together are told apart only by a replay", "[reputation]") {
  Fleet fleet;
  for (int i = 0; i < 5; ++i) fleet.add(fleet.job("a", {1, 7}).tie({1, 7}));
  CHECK(fleet.out().empty());
  fleet.add(fleet.job("a", {1, 7}).replay(7));
  CHECK(fleet.out() == Names{"n7"});
  CHECK(fleet.state("n1") == "healthy");
}

TEST_CASE("After any conviction and a release, one proof quarantines a card again",
          "[reputation]") {
  Fleet fleet;
  if (GENERATE(false, true)) {
    fleet.add(fleet.job("a", nodes(0, 8)).replay(7));
  } else {
    for (const int partner : {1, 2, 3}) fleet.add(fleet.job("a", {partner, 7}).tie({partner, 7}));
  }
  CHECK(fleet.request(release, "n7", "reseated").refusals.empty());
  REQUIRE(fleet.out().empty());

  fleet.add(fleet.job("b", nodes(0, 8)).prove(7));

  CHECK(fleet.out() == Names{"n7"});
}

TEST_CASE("A card's record follows it to another node", "[reputation]") {
  Fleet fleet;
  fleet.add(fleet.job("a", nodes(0, 8)).prove(3));
  Job moved = fleet.job("b", {50, 51});
  moved.report.runs[0].card = "GPU-3";
  fleet.add(moved);
  CHECK(fleet.state("n3") == "healthy");
  CHECK(fleet.state("n50") == "watched");
  fleet.add(moved.prove(50));
  CHECK(fleet.out() == Names{"n50"});
}

TEST_CASE("A release needs a passed test or an override, and leads through probation",
          "[reputation]") {
  Fleet fleet;
  fleet.test("GPU-3", "passed");
  fleet.add(fleet.job("a", nodes(0, 8)).prove(3, 2));
  CHECK_THROWS_WITH(fleet.request(release, "n3"), contains("GPU-3 has not passed"));
  fleet.request(begin_repair, "n3");
  CHECK(fleet.state("n3") == "in_repair");
  fleet.test("GPU-3", "passed");
  fleet.test("GPU-3", "failed");
  CHECK_THROWS_WITH(fleet.request(release, "n3"), contains("GPU-3 has not passed"));

  const bool is_override = GENERATE(false, true);
  if (!is_override) fleet.test("GPU-3", "passed");
  fleet.request(release, "n3", is_override ? "it was reseated" : "");
  CHECK(fleet.state("n3") == "on_probation");
  const JournalEntry entry = load_entries(*fleet.ledger, "kind = 'release'").at(0);
  CHECK(entry.actor == "someone");
  CHECK_THAT(entry.reason, contains(is_override ? "it was reseated" : "passed test"));

  fleet.pass(30 * kDay);
  CHECK(fleet.state("n3") == "on_probation");  // Idle time shows nothing.
  Job week = fleet.job("b", nodes(0, 8));
  week.report.runs[3].started -= 7 * kDay;
  fleet.add(week);
  CHECK(fleet.state("n3") == "healthy");
  fleet.add(fleet.job("c", nodes(1, 8)).prove(3));
  CHECK(fleet.state("n3") == "quarantined");  // The old proofs still count.
}

TEST_CASE("A replaced card is retired, and raises an alert if it returns", "[reputation]") {
  Fleet fleet;
  fleet.add(fleet.job("a", nodes(0, 8)).replay(3));
  CHECK_THROWS_WITH(fleet.request(retire, "n3"), contains("name the GPU"));
  fleet.request(retire, "GPU-3");
  CHECK(fleet.state("n3") == "in_repair");
  fleet.test("n3", "passed");
  fleet.request(release, "n3");
  CHECK(fleet.out().empty());

  Job again = fleet.job("b", {50, 51});
  again.report.runs[0].card = "GPU-3";
  CHECK(guards(fleet.add(again).warnings).contains("retired_card"));
  fleet.pass(kHour);
  CHECK(fleet.out() == Names{"n50"});
  CHECK(load_entries(*fleet.ledger, "outcome = 'retired_card' AND alert_at > 0").size() == 1);
}

TEST_CASE("A withdrawn proof ends a quarantine only before the scheduler knows of it",
          "[reputation]") {
  const bool is_told = GENERATE(false, true);
  Fleet fleet;
  Job job = fleet.job("a", nodes(0, 8)).prove(3, 2);
  fleet.add(job);
  if (is_told) fleet.tell_scheduler();
  job.report.findings.clear();
  job.report.other_causes.emplace_back();
  ++job.report.extent;
  CHECK(guards(fleet.add(job).warnings).contains("in_doubt") == is_told);
  CHECK(fleet.state("n3") == (is_told ? "quarantined" : "healthy"));
}

}  // namespace test
