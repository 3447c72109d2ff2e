#include "fleet.hpp"

namespace test {
namespace {

/// Each in a job of its own, at a rank of its own.
void prove_each(Fleet& fleet, const Numbers& bad, const std::string& software = "v1") {
  for (const int node : bad) {
    store_report(*fleet.ledger,
                 fleet.job(fmt::format("job {}", node), nodes(node - node % 16, 16), software)
                     .prove(node, 2)
                     .report);
  }
}

}  // namespace

TEST_CASE("Proofs on many nodes at once trip the breaker, which waits for a person", "[guards]") {
  Fleet fleet;
  prove_each(fleet, {1, 18, 35});
  const Plan plan = fleet.pass();
  CHECK(guards(plan.refusals).contains("many_nodes"));
  CHECK_THAT(plan.trip, contains("3 nodes had proofs across the fleet within 24 hours"));

  fleet.ledger = fleet.location.open();
  fleet.pass(30 * kDay);
  prove_each(fleet, {52});
  CHECK(guards(fleet.pass().refusals) == std::set<std::string>{"breaker"});
  CHECK(fleet.out().empty());

  fleet.request(reset_breaker, "", "the driver was rolled back");
  CHECK(fleet.out() == Names{"n52"});
  CHECK(fleet.state("n18") == "healthy");
  CHECK_THROWS_WITH(fleet.request(reset_breaker, "", "again"), contains("has not tripped"));
}

TEST_CASE("As many proofs, days apart, are bad cards", "[guards]") {
  Fleet fleet;
  for (const int node : {1, 18, 35}) {
    prove_each(fleet, {node});
    CHECK(fleet.pass().refusals.empty());
    fleet.pass(kDay);
  }
  CHECK(fleet.out() == Names{"n1", "n18", "n35"});
}

TEST_CASE("Flags that follow a job, a version or a rank are set aside", "[guards]") {
  const std::string guard = GENERATE("follows_job", "follows_software", "follows_rank");
  CAPTURE(guard);
  Fleet fleet(2000);
  fleet.add(fleet.job("trial", nodes(0, 48), "v2"));
  fleet.pass(2 * kDay);
  for (int i = 0; i < 3; ++i) {
    Job job = fleet.job(guard == "follows_job" ? "a" : std::to_string(i), nodes(16 * i, 16),
                        guard == "follows_software" ? "v2" : "v1");
    store_report(*fleet.ledger, job.prove(16 * i + (guard == "follows_rank" ? 5 : i), 2).report);
  }
  const Plan plan = fleet.pass();
  CHECK(guards(plan.refusals) == std::set{guard});
  CHECK(plan.decisions.size() == 6);  // Three cards, and their nodes.
  CHECK(std::ranges::count(plan.decisions, State::kWatched, &Decision::to) == 6);
  CHECK(plan.trip.empty());
  CHECK(std::ranges::count(fleet.pass(100 * kDay).decisions, State::kHealthy, &Decision::to) == 6);

  prove_each(fleet, {1000});
  fleet.pass(kHour);
  CHECK(fleet.out() == Names{"n1000"});
}

TEST_CASE("A large fleet waits to see whether proofs are the start of a storm", "[guards]") {
  constexpr Time kMinute = kHour / 60;
  Fleet fleet(2000);
  prove_each(fleet, {1});
  CHECK(guards(fleet.pass(14 * kMinute).refusals).contains("grace"));
  SECTION("and acts if none follows") {
    fleet.pass(kMinute);
    CHECK(fleet.out() == Names{"n1"});
  }
  SECTION("and waits on while others join") {
    prove_each(fleet, {18, 35});
    fleet.pass(40 * kMinute);
    CHECK(fleet.out().empty());
    fleet.pass(20 * kMinute);
    CHECK(fleet.out() == Names{"n1", "n18", "n35"});
  }
}

TEST_CASE("A replay convicts a card in the middle of a job's storm", "[guards]") {
  Fleet fleet(2000);
  fleet.add(fleet.job("a", nodes(0, 16)).prove(1, 2).prove(2, 2).prove(3, 2).prove(4, 2).replay(4));
  CHECK(fleet.out() == Names{"n4"});
}

TEST_CASE("Under new software, proofs wait for a day", "[guards]") {
  Fleet fleet;
  prove_each(fleet, {1}, "v2");
  const Plan plan = fleet.pass();
  CHECK(guards(plan.refusals).contains("new_software"));
  CHECK(plan.tasks.size() == 1);
  CHECK(fleet.state("n1") == "watched");
  fleet.pass(kDay);
  CHECK(fleet.state("n1") == "quarantined");
}

TEST_CASE("Stale evidence takes no node out, yet counts beside fresh evidence", "[guards]") {
  Fleet fleet;
  prove_each(fleet, {1});
  CHECK(guards(fleet.pass(8 * kDay).refusals).contains("stale"));
  CHECK(fleet.state("n1") == "watched");
  fleet.add(fleet.job("b", nodes(1, 4)).prove(1));
  CHECK(fleet.state("n1") == "quarantined");
}

TEST_CASE("Evidence from before a repair does not undo it", "[guards]") {
  Fleet fleet;
  const Job late = fleet.job("late", nodes(1, 4)).prove(1, 5).replay(1);
  prove_each(fleet, {1});
  fleet.pass();
  CHECK(fleet.request(release, "n1", "repaired").refusals.empty());
  CHECK(guards(fleet.add(late).refusals).contains("before_repair"));
  CHECK(fleet.state("n1") == "on_probation");
}

TEST_CASE("The limit on nodes out holds as a count and as a share, and counts derated nodes",
          "[guards]") {
  Fleet fleet;
  if (GENERATE(false, true)) {
    fleet.rules.max_out = 2;
  } else {
    fleet.rules.max_out_share = 0.02;
  }
  for (int i = 0; i < 3; ++i) {
    fleet.pass(14 * kHour);
    fleet.add(fleet.job(std::to_string(i), nodes(90 - i, 8)).suspect(90));
  }
  prove_each(fleet, {1, 18});
  fleet.pass();
  CHECK(guards(fleet.pass().refusals).contains("max_out"));
  CHECK(fleet.out() == Names{"n1", "n18"});
  fleet.request(release, "n1", "repaired");
  CHECK(fleet.out() == Names{"n18", "n90"});
}

TEST_CASE("The limit for an hour trips the breaker, which never keeps a node out", "[guards]") {
  Fleet fleet;
  if (GENERATE(false, true)) {
    fleet.rules.max_per_hour = 1;
  } else {
    fleet.rules.max_per_hour_share = 0.01;
  }
  prove_each(fleet, {1, 18});
  CHECK(guards(fleet.pass().refusals).contains("max_per_hour"));
  fleet.pass(2 * kHour);
  CHECK(fleet.out() == Names{"n1"});
  fleet.request(release, "n1", "repaired");
  CHECK(fleet.out().empty());
  fleet.request(reset_breaker, "", "checked");
  CHECK(fleet.out() == Names{"n18"});
}

TEST_CASE("A node that fails again after its release counts once toward that limit", "[guards]") {
  Fleet fleet;
  fleet.rules.max_per_hour = 1;
  prove_each(fleet, {1});
  fleet.pass();
  fleet.request(release, "n1", "reseated");
  fleet.pass(kHour / 60);
  store_report(*fleet.ledger, fleet.job("next", nodes(0, 4)).prove(1, 2).report);

  CHECK(fleet.pass().trip.empty());
  CHECK(fleet.out() == Names{"n1"});
}

}  // namespace test
