#include <site/fleet/ledger/schema.hpp>

#include "fleet.hpp"

namespace test {
namespace {

/// All that evidence alone determines.
Names contents(Database& ledger) {
  Names lines;
  for (const char* sql :
       {"SELECT id || ' ' || node || ' ' || first_seen || ' ' || last_seen || ' ' || exposure || "
        "' ' || runs FROM cards",
        "SELECT finding || ' ' || card || ' ' || events || ' ' || last_at FROM flags WHERE "
        "is_withdrawn = 0",
        "SELECT name || ' ' || first_seen || ' ' || nodes FROM software"}) {
    ledger.run(sql, {}, [&](Row& row) { lines.push_back(row.text()); });
  }
  std::ranges::sort(lines);
  return lines;
}

/// Each job is reported three times as it runs. Its second report has a finding that goes away.
std::vector<AttemptReport> growing_jobs(Time start) {
  std::vector<AttemptReport> reports;
  for (int i = 0; i < 4; ++i) {
    for (int extent = 1; extent <= 3; ++extent) {
      Job job(std::to_string(i), nodes(i, 4), start + i * kDay, i < 2 ? "v1" : "v2");
      job.report.extent = extent;
      for (AttemptReport::Run& run : job.report.runs) run.ended += extent * kHour;
      if (i == 3) job.report.runs[1].card = "GPU-0";
      job.prove(i + 1, extent);
      if (extent == 2) job.suspect(i + 2);
      reports.push_back(job.report);
    }
  }
  return reports;
}

}  // namespace

TEST_CASE("Evidence that comes twice, or late, gives the same ledger", "[ledger]") {
  std::vector<AttemptReport> reports = growing_jobs(20'000 * kDay);
  const LedgerLocation first;
  const auto in_order = first.open();
  for (const AttemptReport& report : reports) store_report(*in_order, report);
  const Card card = load_cards(*in_order, "id = 'GPU-0'").at(0);
  CHECK(card.exposure == 2 * (4 * kHour));
  CHECK(card.node == "n4");

  const std::vector<AttemptReport> again = reports;
  reports.insert(reports.end(), again.begin(), again.end());
  std::shuffle(reports.begin(), reports.end(), std::mt19937(GENERATE(range(0, 5))));
  const LedgerLocation second;
  const auto shuffled = second.open();
  for (const AttemptReport& report : reports) store_report(*shuffled, report);
  CHECK(contents(*shuffled) == contents(*in_order));
}

TEST_CASE("Evidence that has been cut short, or has lost a log, withdraws nothing", "[ledger]") {
  Fleet fleet;
  Job job = fleet.job("a", nodes(0, 8)).prove(3, 2).prove(5);
  fleet.add(job);
  if (GENERATE(false, true)) {
    job.report.is_whole = false;
  } else {
    job.report.runs.erase(job.report.runs.begin() + 5);
  }
  job.report.extent += 1;
  job.report.findings.pop_back();
  job.report.findings[0].events = 1;
  CHECK(fleet.add(job).decisions.empty());
  CHECK(fleet.state("n3") == "quarantined");
}

TEST_CASE("A proof that a later report only omits still stands", "[ledger]") {
  Fleet fleet;
  Job job = fleet.job("a", nodes(0, 8));
  const int events = GENERATE(0, 1, 44);  // 0 is for an unplaced proof.
  (events == 0 ? job.tie({3}) : job.prove(3, events)).by("recompute", 100);
  fleet.add(job);
  job.report.findings.clear();
  SECTION("in silence") {}
  SECTION("beside a suspicion of the same fault") { job.suspect(3).by("recompute", 100); }
  SECTION("beside another card's proof") { job.prove(5).by("recompute", events == 0 ? 200 : 100); }
  SECTION("beside other faults of software") {
    job.report.other_causes = {{"replica", 100, 100}, {"recompute", 101, 300}};
  }

  for (int again = 0; again < 2; ++again) {
    ++job.report.extent;
    fleet.add(job);
  }

  fleet.pass(100 * kDay);
  CHECK(fleet.state("n3") == (events > 1 ? "quarantined" : "watched"));
  CHECK(load_entries(*fleet.ledger, "outcome = 'in_doubt' AND alert_at > 0").size() == 1);
}

TEST_CASE("A proof is withdrawn when a later report names another cause", "[ledger]") {
  Fleet fleet;
  Job job = fleet.job("a", nodes(0, 8));
  fleet.add(job.tie({5, 3}).by("replica", 100));
  REQUIRE(fleet.state("n3") == "watched");
  job.report.findings.pop_back();
  ++job.report.extent;
  SECTION("software") { job.report.other_causes = {{"replica", 90, 110}}; }
  SECTION("a path") { job.report.other_causes = {{"", 100, 100}}; }
  SECTION("another suspect") { job.prove(5).by("replica", 100); }

  fleet.add(job);

  CHECK(fleet.state("n3") == "healthy");
}

TEST_CASE("Writers that race count nothing twice, and decide once", "[ledger]") {
  const LedgerLocation location;
  const Time now = 20'000 * kDay;
  {
    std::vector<std::jthread> writers;
    writers.reserve(4);
    for (int i = 0; i < 4; ++i) {
      writers.emplace_back([&] {
        const auto ledger = location.open();
        store_report(*ledger, Job("a", nodes(0, 100), now).prove(3, 2).report);
        apply_policy(*ledger, {}, now);
      });
    }
  }
  const auto ledger = location.open();
  CHECK(ledger->number("SELECT SUM(exposure) FROM cards") == 100 * kHour);
  CHECK(load_entries(*ledger, "kind = 'node'").size() == 1);
}

TEST_CASE("A lock has one holder, and goes with its connection", "[ledger]") {
  const LedgerLocation location;
  auto first = location.open();
  const auto second = location.open();
  CHECK(first->try_lock("a"));
  CHECK(first->try_lock("a"));
  CHECK_FALSE(second->try_lock("a"));
  CHECK(second->try_lock("b"));
  first.reset();
  CHECK(eventually([&] { return second->try_lock("a"); }));
}

TEST_CASE("A migration keeps the rows, and happens whole or not at all", "[ledger]") {
  Fleet fleet;
  fleet.add(fleet.job("a", nodes(0, 8)).prove(3, 2));
  const Names before = contents(*fleet.ledger);
  std::vector<std::string_view> migrations(std::begin(kMigrations), std::end(kMigrations));

  migrations.emplace_back("CREATE TABLE racks (id TEXT); ALTER TABLE absent ADD rack TEXT;");
  CHECK_THROWS_AS(migrate(*fleet.ledger, migrations), LedgerError);
  CHECK_FALSE(fleet.location.open()->has_table("racks"));

  migrations.back() = "CREATE TABLE racks (id TEXT); ALTER TABLE nodes ADD rack TEXT;";
  migrate(*fleet.ledger, migrations);
  migrate(*fleet.ledger, migrations);
  CHECK(fleet.ledger->has_table("racks"));
  CHECK(contents(*fleet.ledger) == before);
  CHECK_THROWS_WITH(fleet.location.open(), contains("use a newer release"));
}

TEST_CASE("Names stay text", "[ledger]") {
  const std::string name = GENERATE("n'; DROP TABLE cards; --", "? $1 %s {} \\ \"", "节点\n2");
  Fleet fleet;
  Job job = fleet.job(name, nodes(0, 8));
  job.report.runs[3].card = name + " card";
  job.prove(3, 2).report.runs[3].node = name;
  fleet.add(job);
  CHECK(fleet.out() == Names{name});
  fleet.request(release, name, name);
  CHECK(fleet.state(name + " card") == "on_probation");
}

TEST_CASE("The policy's plan does not depend on the order of the findings", "[ledger]") {
  Fleet fleet;
  fleet.rules.storm_nodes = 1000;
  for (const AttemptReport& report : growing_jobs(fleet.now - 4 * kDay))
    store_report(*fleet.ledger, report);
  FleetState state = load_fleet_state(*fleet.ledger, fleet.rules, fleet.now);
  const auto decisions = [&] {
    Names lines;
    for (const Decision& each : decide(state, fleet.rules, fleet.now).decisions)
      lines.push_back(fmt::format("{} {} {}", each.subject, name_of(each.to), each.reason));
    return lines;
  };
  const Names expected = decisions();
  CHECK(expected.size() == 8);
  std::ranges::reverse(state.findings);
  CHECK(decisions() == expected);
}

}  // namespace test
