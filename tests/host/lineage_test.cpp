// Taint follows the weights, and outlasts the logs.

#include "../support/catch.hpp"
#include "../support/history.hpp"

using namespace sdcwatch;
using namespace test;

namespace {

/// How many histories to try. `HISTORIES` asks for more.
std::uint64_t history_count() {
  const char* wanted = std::getenv("HISTORIES");
  return wanted != nullptr ? std::stoull(wanted) : 30;
}

std::string cleared_in(const std::filesystem::path& folder, const std::string& job = "") {
  std::string names;
  for (const Saved& saved : checkpoints_of(folder, job)) {
    if (saved.is_cleared) names += (names.empty() ? "" : " ") + saved.name;
  }
  return names;
}

/// Three ranks that train one tensor. Rank 0 saves.
class Trainer {
 public:
  std::vector<Values> weights;

  Trainer(const TempFolder& folder, const Config& config, const Values& start)
      : weights(3, start), folder_(folder.path), ranks_(folder.path / "evidence", 3, config) {
    for (int rank = 0; rank < 3; ++rank) ranks_[rank].record_start(std::array{scan(start)});
  }

  /// The weights are compared in one step of `turns`.
  void train(int steps, int turns = 1) {
    for (int step = 0; step < steps; ++step) {
      for (int rank = 0; rank < 3; ++rank) {
        weights[rank][0] += 1;
        ranks_[rank].record("loss", Values(1, 1), Role::kActivation);
        if (step % turns == 0) ranks_[rank].record("weight", weights[rank], Role::kReplica);
      }
      ranks_.step();
    }
  }

  void save(const std::string& name, bool do_peers_vouch) {
    write_file(folder_ / name, name);
    for (int rank = 0; rank < 3; ++rank) {
      const std::array state{scan(weights[rank])};
      if (rank == 0 || do_peers_vouch)
        ranks_[rank].record_checkpoint(rank == 0 ? folder_ / name : "", state);
    }
  }

 private:
  std::filesystem::path folder_;
  Ranks ranks_;
};

}  // namespace

TEST_CASE("In a healthy history the last checkpoint is cleared", "[lineage]") {
  const Warnings quiet;
  for (std::uint64_t seed = 0; seed < history_count(); ++seed) {
    const JobHistory history(seed, true);
    const std::vector<Saved> saved = checkpoints_of(history.evidence());
    CAPTURE(seed, history.story, saved.at(0).why);
    REQUIRE(saved[0].name == history.last_file);
    REQUIRE(saved[0].is_cleared);
  }
}

TEST_CASE("No history clears damaged replicas or unjudged steps, and few a sampled fault",
          "[lineage]") {
  const Warnings quiet;
  std::uint64_t faulty = 0;
  std::uint64_t missed = 0;
  std::uint64_t sound = 0;
  std::uint64_t sound_cleared = 0;
  for (std::uint64_t seed = 0; seed < history_count(); ++seed) {
    const JobHistory history(seed, false);
    bool has_missed = false;
    for (const std::string& job : history.jobs) {
      for (const Saved& saved : checkpoints_of(history.evidence(), job)) {
        const JobHistory::Truth truth = history.files.at(saved.name);
        CAPTURE(seed, history.story, job, saved.name);
        const bool is_unsafe = truth.has_damaged_replica || truth.has_unjudged_steps;
        REQUIRE_FALSE((saved.is_cleared && is_unsafe));
        has_missed = has_missed || (saved.is_cleared && truth.has_caught_fault);
        sound += is_unsafe || truth.has_caught_fault ? 0 : 1;
        sound_cleared += saved.is_cleared ? 1 : 0;
      }
    }
    faulty += std::ranges::any_of(history.files,
                                  [](const auto& file) { return file.second.has_caught_fault; })
                  ? 1
                  : 0;
    missed += has_missed ? 1 : 0;
  }
  CAPTURE(faulty, missed, sound, sound_cleared);
  CHECK(faulty >= history_count() / 3);
  CHECK(missed <= 1 + faulty / 100);
  CHECK(2 * sound_cleared > sound);
}

TEST_CASE("A sampled fault's onset is bounded with the stated confidence", "[lineage]") {
  constexpr int kTrials = 2000;
  const auto [shape, share, more_steps] = GENERATE(
      std::tuple(FaultRate::kConstant, 0.01, 0), std::tuple(FaultRate::kRising, 0.01, 1000),
      std::tuple(FaultRate::kBursty, 0.01, 1000), std::tuple(FaultRate::kConstant, 0.001, 1000),
      std::tuple(FaultRate::kConstant, 0.001, 3), std::tuple(FaultRate::kConstant, 0.0001, 3));
  std::mt19937_64 random(1);
  int wrong = 0;
  for (int trial = 0; trial < kTrials; ++trial)
    wrong += last_clean_step({shape, share}, {.more_steps = more_steps}, random) >= 0 ? 1 : 0;
  CHECK(wrong <= 33);  // 20 are expected, with a deviation of 4.4.
}

TEST_CASE("No later event moves a sampled fault's bound forward", "[lineage]") {
  std::mt19937_64 random(2);
  for (int trial = 0; trial < 100; ++trial) {
    std::vector<Step> events = {5000};
    Step bound = 5000;
    for (Step step = 5000; step < 5600; ++step) {
      if (random() % 600 < static_cast<std::uint64_t>(step - 5000)) events.push_back(step);
      const Step now = detail::step_before_onset(events, 50, step);
      REQUIRE(now <= std::exchange(bound, now));
    }
  }
}

TEST_CASE("A save is vouched for by the step before it, by peers, or by a later step",
          "[lineage]") {
  const TempFolder folder;
  const auto [turns, is_damaged, do_peers_vouch, more_steps, expected] =
      GENERATE(std::tuple(1, false, false, 0, "last"), std::tuple(1, true, false, 0, ""),
               std::tuple(1, true, false, 4, ""), std::tuple(4, false, false, 0, ""),
               std::tuple(4, false, true, 0, "last"), std::tuple(4, true, true, 0, ""),
               std::tuple(4, false, false, 4, "last"), std::tuple(4, true, false, 4, ""));
  CAPTURE(turns, is_damaged, do_peers_vouch, more_steps);
  {
    Trainer job(folder, {}, normal_values(8, 1));
    job.train(8, turns);
    if (is_damaged) flip_low_bit(job.weights[0]);
    job.save("last", do_peers_vouch);
    job.train(more_steps, turns);
  }
  CHECK(cleared_in(folder.path / "evidence") == expected);
}

TEST_CASE("A start that matches nothing is a gap, and after a proof it clears nothing",
          "[lineage]") {
  const TempFolder folder;
  const bool has_proof = GENERATE(false, true);
  {
    Trainer job(folder, {.launch = 1}, normal_values(8, 1));
    job.train(5);
    job.save("first", true);
    job.train(2);
    if (has_proof) flip_low_bit(job.weights[1]);
    job.train(2);
  }
  {
    Trainer job(folder, {.first_step = 100, .launch = 2}, normal_values(8, 2));
    job.train(5);
    job.save("second", true);
  }
  CHECK(gaps_of(judge(folder.path / "evidence")) == "unknown_start");
  CHECK(cleared_in(folder.path / "evidence") == (has_proof ? "first" : "second first"));
}

TEST_CASE("An unknown start does not take its own descendant for its parent", "[lineage]") {
  const TempFolder folder;
  const std::string url = "s3://bucket/latest";
  {
    Trainer job(folder, {.launch = 1}, normal_values(8, 1));
    job.train(2);
    flip_low_bit(job.weights[1]);
    job.train(2);
  }
  for (const int attempt : {2, 3}) {
    CheckedMonitor monitor({.out = folder.path / "evidence", .job_id = "job"});
    monitor.record_start(std::array{scan(normal_values(8, attempt))}, url);
    monitor.check(0, 16, 0);
    monitor.step();
    monitor.record_checkpoint(url, std::array{scan(normal_values(8, attempt + 1))});
  }
  CHECK(checkpoints_of(folder.path / "evidence").size() == 1);
  CHECK(cleared_in(folder.path / "evidence").empty());
}

TEST_CASE("A finding that a judge has seen outlasts the size cap, with its last clean step",
          "[lineage]") {
  const TempFolder folder;
  const Warnings quiet;
  const std::filesystem::path evidence = folder.path / "evidence";
  Trainer job(folder, {.max_log_bytes = 64 << 10}, normal_values(8, 1));
  job.train(10);
  job.save("sound", true);
  job.train(10);
  flip_low_bit(job.weights[2]);
  job.train(10);
  job.save("tainted", true);
  const Verdict before = judge(evidence);
  if (GENERATE(false, true)) job.weights[2] = job.weights[0];
  for (int i = 0; i < 10; ++i) {
    job.train(100);
    job.save("later", true);
  }

  const Verdict after = judge(evidence);
  CHECK(findings_of(after) == "proof replica unplaced 2@20");
  CHECK(after.findings.at(0).id == before.findings.at(0).id);
  CHECK(after.findings[0].gpu_uuid == "GPU-2");
  CHECK(after.findings[0].sides == before.findings[0].sides);
  CHECK(after.last_clean_step == 19U);
  CHECK(gaps_of(after) == "not_closed; size_cap");
  CHECK(cleared_in(evidence) == "sound");
}

TEST_CASE("A fault early in one job doubts the same GPU's work for its parent and its siblings",
          "[lineage]") {
  const TempFolder folder;
  const Warnings quiet;
  const auto run = [&](const std::string& job, const std::string& gpu, int first,
                       int failing_step) {
    CheckedMonitor monitor({.out = folder.path / "evidence", .job_id = job, .device_id = gpu});
    monitor.record_start(std::array{scan(normal_values(8, first))});
    for (int step = 0; step < 100; ++step) {
      monitor.check(step, 16, step == failing_step ? 1 : 0);
      monitor.step();
      if (step % 50 != 49) continue;
      const std::string name = job + std::to_string(first + step + 1);
      write_file(folder.path / name, name);
      monitor.record_checkpoint(folder.path / name,
                                std::array{scan(normal_values(8, first + step + 1))});
      if (failing_step >= 0) break;
    }
  };
  run("parent", "GPU-a", 0, -1);
  run("sibling", "GPU-b", 100, -1);
  CHECK(cleared_in(folder.path / "evidence", "sibling") ==
        "sibling200 sibling150 parent100 parent50");

  run("faulty", "GPU-a", 100, 5);  // Its one event in 50 steps reaches back 203 steps.

  CHECK(cleared_in(folder.path / "evidence", "parent").empty());
  CHECK(cleared_in(folder.path / "evidence", "sibling").empty());
}

TEST_CASE("Launches that start together are judged apart", "[lineage]") {
  const TempFolder folder;
  const bool has_token = GENERATE(false, true);
  std::vector<std::unique_ptr<Monitor>> monitors;
  // In this order of starts, time alone would mix them.
  for (const auto& [launch, rank] : {std::pair(1, 0), {2, 1}, {2, 0}, {1, 1}, {1, 2}, {2, 2}}) {
    monitors.push_back(
        std::make_unique<Monitor>(Config{.out = folder.path,
                                         .rank = rank,
                                         .world_size = 3,
                                         .job_id = "job",
                                         .node_id = "n" + std::to_string(has_token ? rank : launch),
                                         .launch = has_token ? launch : 0U}));
    for (int step = 0; step < 5; ++step) {
      monitors.back()->record("weight", normal_values(8, launch), Role::kReplica);
      monitors.back()->step();
    }
  }
  monitors.clear();

  const Verdict verdict = judge(folder.path);
  CHECK(verdict.attempts == 2);
  CHECK(verdict.outcome() == Outcome::kClean);
}

TEST_CASE("A job that an exception ends has a gap", "[lineage]") {
  const TempFolder folder;
  const auto crash = [&] {
    Trainer job(folder, {}, normal_values(8, 1));
    job.train(5);
    throw std::runtime_error("out of memory");
  };
  CHECK_THROWS(crash());
  CHECK(gaps_of(judge(folder.path / "evidence")) == "crashed");
}
