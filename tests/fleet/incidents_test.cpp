#include <site/fleet/ledger/incidents.hpp>

#include "fleet.hpp"

namespace incidents_test {

using namespace test;
using sdcwatch::health::Status;

Plan report_health(Fleet& fleet, int node, const std::string& check, Status status,
                   const std::string& site = {}) {
  sdcwatch::health::Report told{"watch", "", fmt::format("n{}", node), fleet.now += 1000};
  told.results.push_back({.check = check,
                          .status = status,
                          .gpu = fmt::format("GPU-{}", node),
                          .site = site,
                          .first_at = fleet.now,
                          .last_at = fleet.now,
                          .node = told.node,
                          .id = std::to_string(fleet.now)});
  store_report(*fleet.ledger, told, "", fleet.now);
  return fleet.pass();
}

Names incidents(const Fleet& fleet) {
  Names all;
  for (const Incident& each : load_incidents(*fleet.ledger))
    all.push_back(
        fmt::format("{} {} {}", each.mode, each.node, each.closed_at == 0 ? "open" : each.outcome));
  return all;
}

Job hang(Fleet& fleet) {
  Job job = fleet.job("a", nodes(0, 8)).suspect(7);
  job.report.findings[0].kind = "hang";
  return job;
}

TEST_CASE("An incident lasts from a card's first proof to its release") {
  Fleet fleet;
  fleet.add(fleet.job("a", nodes(0, 8)).suspect(7));
  CHECK(incidents(fleet).empty());
  fleet.pass(kDay);
  fleet.add(fleet.job("b", nodes(1, 8)).prove(7));
  const Time began = fleet.now;
  fleet.pass(30 * kDay);
  fleet.add(fleet.job("c", nodes(2, 8)).prove(7));
  const Time removed = fleet.now;
  CHECK(incidents(fleet) == Names{"silent-corruption n7 open"});

  fleet.request(release, "n7", "replaced the board");
  fleet.pass(kDay);

  CHECK(incidents(fleet) == Names{"silent-corruption n7 repaired"});
  const Incident incident = find_incident(*fleet.ledger, 1);
  CHECK(std::tie(incident.began_at, incident.removed_at) == std::tie(began, removed));
  CHECK(incident.gave_warning);
  fleet.add(fleet.job("d", nodes(3, 8)).prove(7));
  CHECK(incidents(fleet).size() == 2);
}

TEST_CASE("A hang is part of the failure that has caused it") {
  Fleet fleet;
  report_health(fleet, 7, "xid", Status::kFailed, "Xid 79");
  fleet.add(hang(fleet));
  CHECK(incidents(fleet) == Names{"gpu-fault n7 open"});
  CHECK_FALSE(find_incident(*fleet.ledger, 1).gave_warning);
}

TEST_CASE("An incident that a person has closed stays closed, and one whose findings stop lapses") {
  Fleet fleet;
  report_health(fleet, 3, "fan", Status::kDegraded);
  report_health(fleet, 7, "ib_rate", Status::kDegraded);
  close_incident(*fleet.ledger, 1, {{}, "a duplicate", "someone", fleet.now += 1000});
  fleet.pass(kHour);
  fleet.pass(8 * kDay);
  CHECK(incidents(fleet) == Names{"host-hardware n3 closed", "infiniband-flap n7 lapsed"});
}

TEST_CASE("A storm is one incident, and its refusal names the part that its nodes share") {
  Fleet fleet;
  for (const int node : nodes(0, 100)) {
    fleet.rules.parts.add(fmt::format("n{}", node), fmt::format("PDU p{}", node % 10));
    fleet.rules.parts.add(fmt::format("n{}", node), "cooling loop a");
  }
  fleet.add(fleet.job("a", nodes(0, 100)).prove(3).prove(13).prove(23).prove(43));
  fleet.pass(kHour);

  CHECK(incidents(fleet) == Names{"storm-guard  open"});
  CHECK(load_breaker(*fleet.ledger)
            .reason.ends_with(
                "set aside; 4 of the 4 nodes share PDU p3, which has 10 of the fleet's 100"));
  CHECK(fleet.rules.parts.among({"n1", "n2", "n3", "n13"}).empty());
}

TEST_CASE("A remedy is queued only if it is on, and would fix all that keeps the card out") {
  Fleet fleet;
  const std::string obstacle = GENERATE("none", "off", "worn out", "a proof");
  CAPTURE(obstacle);
  fleet.rules.remedies_ecc = obstacle != "off";
  if (obstacle == "worn out") report_health(fleet, 7, "xid", Status::kFailed, "Xid 64");
  if (obstacle == "a proof") fleet.add(fleet.job("a", nodes(0, 8)).prove(7));

  const Plan plan = report_health(fleet, 7, "xid", Status::kDegraded, "Xid 48");

  CHECK(fleet.state("n7") == (obstacle == "off" ? "derated" : "quarantined"));
  CHECK(std::ranges::count(plan.tasks, "remedy", &Task::kind) == (obstacle == "none" ? 1 : 0));
  CHECK(fleet.pass(kHour).tasks.empty());
}

TEST_CASE("With their remedies on, one hang quarantines a node and any throttling derates it") {
  Fleet fleet;
  const bool is_on = fleet.rules.remedies_timeout = fleet.rules.remedies_throttling =
      GENERATE(false, true);
  fleet.add(hang(fleet));
  report_health(fleet, 20, "throttling", Status::kNoticed);
  CHECK(fleet.state("n7") == (is_on ? "quarantined" : "watched"));
  CHECK(fleet.state("n20") == (is_on ? "derated" : "watched"));
}

TEST_CASE("A remedy's release ends an ECC error that is heard of late only if it was a reset") {
  Fleet fleet;
  const std::string remedy = GENERATE("throttling", "ecc");
  report_health(fleet, 7, "throttling", Status::kNoticed);
  fleet.test("GPU-7", "passed");
  release(*fleet.ledger, {"GPU-7", "", "remedy", fleet.now + 5000, true, remedy});

  report_health(fleet, 7, "xid", Status::kFailed, "Xid 48");

  CHECK(fleet.state("n7") == (remedy == "ecc" ? "on_probation" : "quarantined"));
}

TEST_CASE("Drills are no storm, and use up no place of a real fault's") {
  Fleet fleet(60);
  fleet.rules.remedies_ecc = true;
  for (const int node : {1, 2, 3}) {
    Job drill = fleet.job("drill", {node}).report_finding(node, Strength::kWarning);
    drill.report.findings[0].kind = "health";
    drill.report.findings[0].check = "ecc";
    const Plan plan = fleet.add(drill);
    CHECK(std::ranges::count(plan.tasks, "diagnostics", &Task::kind) == 0);
    REQUIRE(fleet.out() == Names{fmt::format("n{}", node)});
    fleet.request(release, fleet.out()[0], "it was a drill");
  }

  CHECK(report_health(fleet, 7, "ecc", Status::kDegraded).trip.empty());
  CHECK(fleet.out() == Names{"n7"});
}

}  // namespace incidents_test
