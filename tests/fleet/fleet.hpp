#pragma once

// A fleet with a clock of its own. Node `n7` holds the card `GPU-7`.
// Its ledger is in SQLite, or in a new schema of the database that TEST_POSTGRES names.

#include <numeric>
#include <random>
#include <site/fleet/ledger/journal.hpp>
#include <site/fleet/ledger/repairs.hpp>
#include <site/fleet/policy/policy.hpp>

#include "../support/catch.hpp"
#include "../support/folder.hpp"

namespace test {

using namespace sdcwatch::fleet;
using Numbers = std::vector<int>;
using Names = std::vector<std::string>;

inline Numbers nodes(int first, int count) {
  Numbers numbers(count);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

/// Where one test keeps its ledger. `open` gives a new connection to it.
class LedgerLocation {
 public:
  LedgerLocation() {
    const char* server = std::getenv("TEST_POSTGRES");
    if (server == nullptr) return;
    const std::string schema = fmt::format("s{}_{}", getpid(), std::random_device()());
    open_postgres(server)->run("CREATE SCHEMA " + schema);
    url_ = fmt::format("{}?options=-csearch_path%3D{}", server, schema);
  }

  [[nodiscard]] std::unique_ptr<Database> open() const {
    auto ledger = open_ledger(url_.empty() ? path() : url_, true);
    ledger->run(url_.empty() ? "PRAGMA synchronous = OFF" : "SET synchronous_commit = off");
    return ledger;
  }

 private:
  [[nodiscard]] std::string path() const { return folder_.path / "ledger.db"; }

  TempFolder folder_;
  std::string url_;
};

/// The report of a job that has ended `at`, after an hour. Ranks follow the order of
/// `node_numbers`.
struct Job {
  Job(const std::string& family, const Numbers& node_numbers, Time at,
      const std::string& software = "v1")
      : report{.job = fmt::format("{} at {} on {}", family, at, node_numbers[0]),
               .family = family,
               .ranks = std::ssize(node_numbers)} {
    for (const int node : node_numbers) {
      report.runs.push_back({fmt::format("{}/{}", report.job, node), fmt::format("GPU-{}", node),
                             fmt::format("n{}", node), software, std::ssize(report.runs),
                             at - kHour, at});
    }
  }

  Job& report_finding(int node, Strength strength, std::int64_t events = 1) {
    return add_finding(fmt::format("{} {} {}", report.job, node, static_cast<int>(strength)), node,
                       strength, events, true);
  }
  Job& suspect(int node) { return report_finding(node, Strength::kSuspicion); }
  Job& prove(int node, std::int64_t events = 1) {
    return report_finding(node, Strength::kProof, events);
  }
  Job& replay(int node) { return report_finding(node, Strength::kReplay); }
  /// Says which check made the last finding, and at which step. The site is always the same.
  Job& by(const std::string& check, std::int64_t step) {
    AttemptReport::Finding& finding = report.findings.back();
    finding.check = check;
    finding.step = step;
    finding.site = "head.weight";
    return *this;
  }
  Job& tie(const Numbers& suspects) {
    for (const int node : suspects)
      add_finding(report.job + " tie", node, Strength::kProof, 1, false);
    return *this;
  }

  AttemptReport report;

 private:
  Job& add_finding(const std::string& id, int node, Strength strength, std::int64_t events,
                   bool is_placed) {
    const auto run =
        std::ranges::find(report.runs, fmt::format("n{}", node), &AttemptReport::Run::node);
    report.findings.push_back({static_cast<std::size_t>(run - report.runs.begin()), id, run->card,
                               strength, is_placed, events, 100, run->ended, run->ended});
    return *this;
  }
};

class Fleet {
 public:
  /// All of its nodes have worked cleanly for a month.
  explicit Fleet(int size = 100) {
    Job past("past", nodes(0, size), now);
    for (AttemptReport::Run& run : past.report.runs) run.started = now - 30 * kDay;
    add(past);
  }

  /// A job that ends now, a minute after the last thing that happened.
  Job job(const std::string& family, const Numbers& node_numbers,
          const std::string& software = "v1") {
    return {family, node_numbers, now += 60'000, software};
  }
  Plan add(const Job& job) {
    store_report(*ledger, job.report);
    return pass();
  }
  Plan pass(Time wait = 0) { return apply_policy(*ledger, rules, now += wait); }
  Plan request(void (*what)(Database&, const Request&), const std::string& name,
               const std::string& reason = {}) {
    what(*ledger, {name, reason, "someone", now += 1000});
    return pass();
  }
  void test(const std::string& subject, const std::string& outcome) {
    commit_entry(*ledger, {"test", subject, "", outcome, ""}, now += 1000);
  }
  void tell_scheduler() {
    ledger->run("UPDATE nodes SET marked_at = ? WHERE state <> 'healthy'", {now});
  }

  [[nodiscard]] std::string state(const std::string& name) const {
    const Target target = find_target(*ledger, name);
    return std::string(name_of(target.is_node ? target.node.state : target.cards[0].state));
  }
  [[nodiscard]] Names out() const {
    Names names;
    for (const Node& node : load_nodes(*ledger)) {
      if (is_out(node.state)) names.push_back(node.id);
    }
    return names;
  }

  LedgerLocation location;
  std::unique_ptr<Database> ledger = location.open();
  Rules rules;
  Time now = 20'000 * kDay;
};

inline std::set<std::string> guards(const std::vector<Notice>& notices) {
  std::set<std::string> names;
  for (const Notice& notice : notices) names.insert(notice.guard);
  return names;
}

}  // namespace test
