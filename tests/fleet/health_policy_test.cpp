#include "fleet.hpp"

namespace ailments_test {

using namespace test;
using sdcwatch::health::Status;

Plan report(Fleet& fleet, int node, Status status, Time since = 0, Time skew = 0) {
  sdcwatch::health::Report told{"watch", "", fmt::format("n{}", node), fleet.now += 1000};
  const Time first = since != 0 ? since : fleet.now;
  told.results.push_back({.check = "ecc",
                          .status = status,
                          .gpu = fmt::format("GPU-{}", node),
                          .first_at = first,
                          .last_at = fleet.now + skew,
                          .node = told.node,
                          .id = fmt::format("{} {}", node, first)});
  store_report(*fleet.ledger, told, "", fleet.now);
  return fleet.pass();
}

void bootstrap(Fleet& fleet, const std::string& level, const Names& gpus,
               Status status = Status::kPassed) {
  fleet.now += 1000;
  store_report(*fleet.ledger, {"bootstrap", level, "n7", fleet.now, gpus, {{"memory", status}}}, "",
               fleet.now);
}

Job ailing(Fleet& fleet, const std::string& family, const std::string& kind) {
  Job job = fleet.job(family, nodes(static_cast<int>(family.size()), 8)).suspect(7);
  job.report.findings[0].kind = kind;
  return job;
}

TEST_CASE("A health check's finding decides by itself, and queues no replay") {
  const auto [status, state] =
      GENERATE(std::pair(Status::kNoticed, "watched"), std::pair(Status::kDegraded, "derated"),
               std::pair(Status::kFailed, "quarantined"));
  Fleet fleet;
  const Plan plan = report(fleet, 7, status);

  CHECK(fleet.state("n7") == state);
  CHECK(std::ranges::count(plan.tasks, "replay", &Task::kind) == 0);
  fleet.tell_scheduler();
  fleet.pass(8 * kDay);
  CHECK(fleet.state("n7") == (status == Status::kFailed ? "quarantined" : "healthy"));
}

TEST_CASE("A failure that arrives stale is watched, and not dropped") {
  Fleet fleet;
  const Time then = fleet.now - 8 * kDay;
  store_report(*fleet.ledger,
               {"watch",
                "",
                "n7",
                then,
                {},
                {{.check = "row_remap",
                  .status = Status::kFailed,
                  .gpu = "GPU-7",
                  .first_at = then,
                  .last_at = then,
                  .node = "n7",
                  .id = "old"}}},
               "", fleet.now);
  fleet.pass();
  CHECK(fleet.state("n7") == "watched");
}

TEST_CASE("A node's repair holds a card with one proof, and its own probation ends with work") {
  Fleet fleet;
  fleet.add(fleet.job("a", nodes(0, 8)).prove(7));
  fleet.request(begin_repair, "n7");
  CHECK(fleet.state("GPU-7") == "in_repair");

  fleet.request(begin_repair, "n3");
  fleet.request(release, "n3", "the fan was replaced");
  fleet.pass(8 * kDay);
  CHECK(fleet.state("n3") == "on_probation");
  fleet.add(fleet.job("b", nodes(0, 4)));
  CHECK(fleet.state("n3") == "healthy");
}

TEST_CASE("A node names the card that still keeps it out, and is not released with a retired one") {
  Fleet fleet;
  report(fleet, 7, Status::kFailed);
  const Time at = fleet.now += 1000;
  store_report(*fleet.ledger,
               {"watch",
                "",
                "n7",
                at,
                {},
                {{.check = "pcie",
                  .status = Status::kFailed,
                  .gpu = "GPU-other",
                  .first_at = at,
                  .last_at = at,
                  .node = "n7",
                  .id = "other"}}},
               "", at);
  fleet.pass();
  fleet.request(release, "GPU-7", "reset");
  CHECK(find_target(*fleet.ledger, "n7").node.cause == "GPU-other");

  fleet.request(retire, "GPU-other");
  bootstrap(fleet, "quick", {"GPU-other"});
  CHECK_THROWS_WITH(fleet.request(release, "n7", "replaced"), contains("retire GPU-other again"));
}

TEST_CASE("A fault that outlasts a release takes the node out again") {
  Fleet fleet;
  const Time since = fleet.now;
  const Time skew = GENERATE(0, 60'000);
  report(fleet, 7, Status::kDegraded, since, skew);
  fleet.request(release, "n7", "the fan was replaced");
  CHECK(fleet.state("n7") == "on_probation");

  report(fleet, 7, Status::kDegraded, since, skew);

  CHECK(fleet.state("n7") == "derated");
}

TEST_CASE("A check that fails on a large share of the fleet is a storm") {
  Fleet fleet;
  Plan plan;
  for (const int node : nodes(0, 10)) plan = report(fleet, node, Status::kDegraded);

  CHECK(fleet.out().empty());
  CHECK(guards(plan.refusals).contains("many_nodes"));
}

TEST_CASE(
    "A full bootstrap that saw the card is the test for its release, unless it has corrupted") {
  Fleet fleet;
  report(fleet, 7, Status::kFailed);
  bootstrap(fleet, "quick", {"GPU-7"});
  CHECK_THROWS(fleet.request(release, "n7"));
  bootstrap(fleet, "full", {"GPU-7"}, Status::kSkipped);
  CHECK_THROWS(fleet.request(release, "n7"));
  bootstrap(fleet, "full", {"GPU-other"});
  CHECK_THROWS(fleet.request(release, "n7"));
  const sdcwatch::health::Results ignoring{{"memory"}, sdcwatch::health::skipped("ecc", "", true)};
  fleet.now += 1000;
  store_report(*fleet.ledger, {"bootstrap", "full", "n7", fleet.now, {"GPU-7"}, ignoring}, "",
               fleet.now);
  CHECK_THROWS(fleet.request(release, "n7"));
  bootstrap(fleet, "full", {"GPU-7"});
  fleet.request(release, "n7");
  CHECK(fleet.state("n7") == "on_probation");

  fleet.add(fleet.job("a", nodes(0, 8)).prove(7, 2));
  bootstrap(fleet, "full", {"GPU-7"});
  CHECK_THROWS(fleet.request(release, "n7"));
}

TEST_CASE("Slowdowns and hangs derate as suspicions do, but each kind is counted apart") {
  const std::string kind = GENERATE("slow", "hang");
  const bool is_mixed = GENERATE(false, true);
  Fleet fleet;
  for (const std::string family : {"a", "bb", "ccc"}) {
    fleet.pass(kDay);
    const Plan plan =
        fleet.add(ailing(fleet, family, is_mixed && family == "bb" ? "numeric" : kind));
    CHECK(plan.tasks.empty());
  }

  CHECK(fleet.state("n7") == (is_mixed ? "watched" : "derated"));
}

}  // namespace ailments_test
