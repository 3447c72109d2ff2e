// Whatever goes wrong around a monitor, training goes on, with one warning and a gap.

#include <sys/resource.h>
#include <sys/wait.h>

#include "../support/catch.hpp"
#include "../support/job.hpp"

using namespace sdcwatch;
using namespace test;
using detail::DropCause;
using namespace std::chrono_literals;

namespace {

void train(Monitor& monitor, int steps) {
  for (int step = 0; step < steps; ++step) {
    monitor.record("weight", Values(10, 1), Role::kReplica);
    monitor.step();
  }
}

class Variables {
 public:
  Variables(std::initializer_list<std::pair<const char*, const char*>> settings)
      : settings_(settings) {
    for (const auto& [name, value] : settings_) setenv(name, value, 1);
  }
  Variables(const Variables&) = delete;
  Variables& operator=(const Variables&) = delete;
  ~Variables() {
    for (const auto& [name, value] : settings_) unsetenv(name);
  }

 private:
  std::vector<std::pair<const char*, const char*>> settings_;
};

/// Reaches the shared state, to stall the drain or to kill it.
struct Inspected : Monitor {
  using Monitor::Monitor;
  detail::SharedState& shared() { return recorder_->shared(); }
  detail::Recorder& recorder() { return *recorder_; }
};

}  // namespace

TEST_CASE("Identity comes from the launcher, unless SDCWATCH variables override it", "[monitor]") {
  const TempFolder folder;
  const Variables slurm = {{"SLURM_PROCID", "0"},
                           {"SLURM_NTASKS", "2"},
                           {"SLURM_JOB_ID", "77"},
                           {"SLURMD_NODENAME", "n7"}};
  const Variables torchrun = {{"RANK", "5"}, {"WORLD_SIZE", " 16\r"}};
  SECTION("from the launcher") {
    Monitor({.out = folder.path}).close();
    const detail::Identity who = read_log(folder.path, 5).identity;
    CHECK(who.world_size == 16);
    CHECK(who.job_id == "77");
    CHECK(folder.segments().at(0).parent_path() == folder.path / "n7");
  }
  SECTION("with the ids that torchrun makes up, which tell only the attempts apart") {
    std::set<std::uint64_t> attempts;
    for (const char* id :
         {"34614bff-0000-4000-8000-000000000001", "34614bff-0000-4000-8000-000000000002"}) {
      const TempFolder own;
      const Variables launch = {{"SLURM_JOB_ID", ""}, {"TORCHELASTIC_RUN_ID", id}};
      Monitor({.out = own.path}).close();
      CHECK(read_log(own.path, 5).identity.job_id == "unnamed");
      attempts.insert(read_log(own.path, 5).identity.attempt);
    }
    CHECK(attempts.size() == 2);
  }
  SECTION("overridden, with a node id that tries to leave the folder") {
    const Variables own = {
        {"SDCWATCH_JOB_ID", "mine"}, {"SDCWATCH_NODE_ID", "../x"}, {"SDCWATCH_DEVICE_ID", "GPU-x"}};
    Monitor({.out = folder.path, .job_id = "given"}).close();
    const detail::Identity who = read_log(folder.path, 5).identity;
    CHECK(who.job_id == "mine");
    CHECK(who.node_id == "../x");
    CHECK(who.gpu_uuid == "GPU-x");
    CHECK(folder.segments().at(0).parent_path() == folder.path / "_._x");
  }
}

TEST_CASE("The environment is read at set-up, and never by the drain", "[monitor]") {
  const TempFolder folder;
  std::optional<Monitor> monitor;
  {
    const Variables run = {{"SDCWATCH_RUN_ID", "r"}};
    monitor.emplace(Config{.out = folder.path, .job_id = "j", .node_id = "n"});
  }

  monitor.reset();

  std::set<std::string> markers;
  for (const auto& marker : std::filesystem::directory_iterator(folder.path / ".run-r"))
    markers.insert(read_file(marker.path()));
  CHECK(markers == std::set<std::string>{"j", "n"});
}

TEST_CASE("A bad setting is an error that names it", "[monitor]") {
  const TempFolder folder;
  CHECK_THROWS_WITH(Monitor({.out = folder.path, .rank = 4, .world_size = 4}),
                    contains("they are 4 and 4"));
  CHECK_THROWS_WITH(Monitor({.out = folder.path, .max_log_bytes = 5}),
                    contains("max_log_bytes must be a whole number from 65536"));
  CHECK_THROWS_WITH(Monitor({.out = folder.path, .job_id = std::string(256, 'j')}),
                    contains("may have 255 bytes"));
  CHECK_THROWS_WITH(Monitor({.out = ""}), contains("out must name"));
  Monitor monitor({.out = folder.path, .rank = 0, .world_size = 2});
  CHECK_THROWS_WITH(monitor.group("g", std::vector{1}), contains("does not list this rank"));
  CHECK_THROWS_WITH(monitor.group("g", std::vector{0, 2}), contains("rank 2"));
  CHECK_THROWS_WITH(
      monitor.prepare(std::vector<NamedTensor>{{"a", {}}, {"a", {}}}, Role::kGradient),
      contains("two tensors named 'a'"));
  const Variables bad = {{"SDCWATCH_MAX_LOG_BYTES", "1GB"}};
  CHECK_THROWS_WITH(Monitor({.out = folder.path}),
                    contains("SDCWATCH_MAX_LOG_BYTES must be a whole number"));
}

TEST_CASE("A bad call of a hook is one warning and a gap", "[monitor]") {
  const TempFolder folder;
  const Warnings warnings;
  Monitor monitor({.out = folder.path});
  monitor.record("null", {nullptr, 5, Dtype::kFloat32}, Role::kGradient);
  monitor.record(std::string(300, 'x'), Values(1), Role::kGradient);
  monitor.after(monitor.before({.count = 1, .peer = 9}));
  monitor.record("empty", {}, Role::kGradient);
  monitor.close();
  CHECK(warnings.count() == 1);
  CHECK_THAT(warnings.text(), contains("no address"));
  CHECK(read_log(folder.path).lost(DropCause::kNotRecorded) == 3);
  CHECK_THAT(gaps_of(judge(folder.path)), contains("not_recorded"));
}

TEST_CASE("Records reach the disk while the job hangs", "[monitor]") {
  const TempFolder folder;
  const bool asked = GENERATE(false, true);
  Monitor monitor({.out = folder.path, .flush_interval = asked ? 1h : 20ms});
  monitor.record("weight", Values(10, 1), Role::kReplica);
  if (asked) monitor.flush_async();
  CHECK(eventually([&] { return read_log(folder.path).records.size() == 1; }));
  CHECK_THAT(gaps_of(judge(folder.path)), contains("not_closed"));
}

TEST_CASE("A proof is written at once, and other records wait for their batch", "[monitor]") {
  const TempFolder folder;
  Inspected monitor({.out = folder.path, .flush_interval = 1h});
  train(monitor, 3);
  const std::uint64_t passes = monitor.shared().drain.rounds();
  REQUIRE(eventually([&] { return monitor.shared().drain.rounds() > passes + 2; }));
  CHECK(read_log(folder.path).records.empty());

  detail::Record proof{};
  proof.label.kind = detail::Kind::kDistance;
  proof.result.totals.count = 1;
  monitor.shared().ring.try_push(proof);
  CHECK(eventually([&] { return read_log(folder.path).records.size() == 4; }));
}

TEST_CASE("An unwritable folder is one warning, and the log says what was lost once it can",
          "[monitor]") {
  const TempFolder folder;
  write_file(folder.path / "out", "a file is in the way");
  const Warnings warnings;
  Inspected monitor({.out = folder.path / "out", .flush_interval = 1ms});
  train(monitor, 10);
  const std::uint64_t passes = monitor.shared().drain.rounds();
  REQUIRE(eventually([&] { return monitor.shared().drain.rounds() > passes + 3; }));
  std::filesystem::remove(folder.path / "out");
  train(monitor, 10);
  monitor.close();

  CHECK(warnings.count() == 1);
  const Log log = read_log(folder.path);
  CHECK(log.records.size() + log.ended_steps.size() + log.lost(DropCause::kWriteFailed) == 40);
  CHECK(log.lost(DropCause::kWriteFailed) >= 20);
  CHECK_THAT(gaps_of(judge(folder.path)), contains("write_failed"));
}

TEST_CASE("A disk that fills up does not stop the job, not even with SIGXFSZ", "[monitor]") {
  const TempFolder folder;
  const Warnings warnings;
  rlimit saved{};
  getrlimit(RLIMIT_FSIZE, &saved);
  const rlimit small{4096, saved.rlim_max};
  Monitor monitor({.out = folder.path});
  REQUIRE(eventually([&] { return !read_log(folder.path).groups.empty(); }));
  setrlimit(RLIMIT_FSIZE, &small);
  train(monitor, 1000);
  monitor.close();
  setrlimit(RLIMIT_FSIZE, &saved);

  CHECK(warnings.count() == 1);
  CHECK_THAT(warnings.text(), contains("cannot write"));
  CHECK(read_log(folder.path).records.size() > 10);
  CHECK(judge(folder.path).outcome() == Outcome::kUnknown);
  CHECK_THAT(gaps_of(judge(folder.path)), contains("not_closed"));
}

TEST_CASE("While the drain is stalled, the ring drops and counts, and the count reaches the log",
          "[monitor]") {
  const TempFolder folder;
  const Warnings warnings;
  Inspected monitor({.out = folder.path, .ring_records = 16});
  {
    const auto stall = monitor.shared().drain.stall();
    train(monitor, 100);
  }
  monitor.close();
  const Log log = read_log(folder.path);
  CHECK(log.lost(DropCause::kRingFull) >= 200 - 2 * 16);
  CHECK(log.records.size() + log.ended_steps.size() + log.lost(DropCause::kRingFull) == 200);
  CHECK(warnings.count() == 1);
  CHECK_THAT(gaps_of(judge(folder.path)), contains("ring_full"));
}

TEST_CASE("A dead drain thread is one warning and a gap", "[monitor]") {
  const TempFolder folder;
  const Warnings warnings;
  Inspected monitor({.out = folder.path, .ring_records = 16, .close_timeout = 1h});
  detail::Record poison{};
  poison.label.group = 999;
  monitor.shared().ring.try_push(poison);
  REQUIRE(eventually([&] { return warnings.count() != 0; }));
  train(monitor, 100);
  monitor.close();
  CHECK(warnings.count() == 1);
  CHECK_THAT(warnings.text(), contains("has stopped"));
  CHECK_THAT(gaps_of(judge(folder.path)), contains("not_closed"));
}

TEST_CASE("A forked child leaves its parent's log alone", "[monitor]") {
  const TempFolder folder;
  const Warnings warnings;
  auto monitor = std::make_unique<Monitor>(Config{.out = folder.path});
  auto verifier = std::make_unique<Verifier>(*monitor);
  train(*monitor, 5);
  const int childs_steps = GENERATE(0, 3);
  const pid_t child = fork();
  if (child == 0) {
    train(*monitor, childs_steps);
    verifier.reset();
    monitor.reset();
    _exit(0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  train(*monitor, 5);
  monitor.reset();

  CHECK(status == 0);
  const Log log = read_log(folder.path);
  CHECK(log.records.size() == 10);
  CHECK(log.closed);
  CHECK(log.lost(DropCause::kForkedChild) == 2U * childs_steps);
  CHECK(warnings.count() == (childs_steps == 0 ? 0 : 1));
}

TEST_CASE("An earlier monitor's group or list is a gap in the next one's", "[monitor]") {
  const TempFolder earlier, folder;
  const Warnings quiet;
  const Values values(4, 1);
  std::optional<Monitor> monitor(std::in_place, Config{.out = earlier.path});
  const Group group = monitor->group("old", std::vector{0});
  const TensorSet list =
      monitor->prepare(std::vector<NamedTensor>{{"old", values}}, Role::kGradient);
  monitor.emplace(Config{.out = folder.path});
  std::ignore = monitor->group("new", std::vector{0});

  monitor->record("weight", values, Role::kReplica, nullptr, group);
  monitor->record(list);
  monitor.reset();

  CHECK(read_log(folder.path).lost(DropCause::kNotRecorded) == 2);
  CHECK_THROWS_WITH(
      Monitor({.out = folder.path, .close_timeout = std::chrono::milliseconds::max()}),
      contains("close_timeout"));
}

TEST_CASE("A second forward pass is no mismatch if its own first one was dropped", "[monitor]") {
  const TempFolder folder;
  const Warnings quiet;
  const bool is_dropped = GENERATE(false, true);
  Inspected monitor({.out = folder.path, .ring_records = 64});
  const auto pass = [&](detail::ForwardPart part, std::uint64_t run, float value) {
    const detail::Label label = monitor.recorder().tensors().named_label(
        "layer", detail::Kind::kForwardDigest, Dtype::kFloat32, {});
    monitor.recorder().tensors().record_forward_digest({Values(4, value), Parts::kDigest, label},
                                                       part, run, 0, false, nullptr);
  };
  {
    const auto stall = monitor.shared().drain.stall();
    pass(detail::kFirstInput, 0, 1);
    pass(detail::kFirstOutput, 0, 2);
    pass(detail::kFirstInput, 1, 1);
    for (int i = 0; is_dropped && i < 200; ++i) monitor.record("x", Values(1), Role::kGradient);
    if (is_dropped) pass(detail::kFirstOutput, 1, 3);
  }
  const std::uint64_t passes = monitor.shared().drain.rounds();
  REQUIRE(eventually([&] { return monitor.shared().drain.rounds() > passes + 1; }));
  pass(detail::kSecondInput, 2, 1);
  pass(detail::kSecondOutput, 2, 3);
  monitor.step();
  monitor.close();

  CHECK(read_log(folder.path).mismatches == (is_dropped ? 0 : 1));
}
