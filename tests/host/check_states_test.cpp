// The life of a check when its result comes late or never, as it may from a GPU.

#include <deque>

#include "../support/catch.hpp"
#include "../support/gemm_job.hpp"

namespace check_states_test {

using namespace sdcwatch;
using namespace test;

/// Stands in for a GPU's ring. Results wait here until the test delivers or drops them.
struct Ring {
  std::deque<detail::Inbox::Result> results;
  detail::Inbox* inbox = nullptr;
  std::uint64_t arena_bytes = 0;  ///< What the verifier holds of that GPU's memory.

  void deliver() {
    for (const auto& [number, result] : std::exchange(results, {})) inbox->post(number, result);
  }
  void overflow() {
    results.clear();
    inbox->note_ring_overflow();
  }
};

struct LateExecutor final : detail::HostExecutor {
  explicit LateExecutor(Ring& to) : ring(to) {}
  void publish(detail::CheckHandle check, detail::SharedState& shared) override {
    toggle_clock(check);
    ring.inbox = &shared.inbox;
    ring.results.push_back({check.number, *check.result});
  }
  [[nodiscard]] std::uint64_t stream_id(Stream stream) const override {
    return reinterpret_cast<std::uintptr_t>(stream);
  }
  [[nodiscard]] bool is_on_gpu() const noexcept override { return true; }
  std::span<std::byte> allocate(std::uint64_t bytes, std::uint64_t parts) override {
    if (memory.empty()) memory = HostExecutor::allocate(bytes, parts);
    ring.arena_bytes = bytes;
    return memory.first(bytes);
  }
  void free_arena() override { ring.arena_bytes = 0; }
  Ring& ring;
  std::span<std::byte> memory;
};

struct LateVerifier : Verifier {
  LateVerifier(Monitor& monitor, Ring& ring)
      : Verifier(monitor, std::make_unique<LateExecutor>(ring)),
        inner(std::static_pointer_cast<detail::OpVerifier>(recorder_of(monitor)->follower())) {}
  std::shared_ptr<detail::OpVerifier> inner;
};

/// One rank that updates its weights in place, with every call checked.
struct Job {
  /// A faulty call gets one bit wrong in the job's own run alone.
  void call(bool is_faulty = false) {
    verifier.run(
        "update", {{weights, Access::kUpdate}},
        [&](std::span<void* const> at) {
          ++runs;
          for (float& weight : std::span(static_cast<float*>(at[0]), weights.size())) weight += 1;
          if (std::exchange(is_faulty, false)) flip_bit(static_cast<float*>(at[0]), 0);
        },
        stream);
  }

  /// Healthy steps whose results arrive at their end.
  void train(int steps) {
    for (int step = 0; step < steps; ++step) {
      call();
      ring.deliver();
      monitor.step();
    }
  }

  std::string findings() {
    ring.deliver();
    monitor.close();
    return findings_of(judge(folder.path));
  }

  const Warnings quiet;
  TempFolder folder;
  Ring ring;
  Monitor monitor{{.out = folder.path, .close_timeout = std::chrono::seconds(2), .verify = 1}};
  LateVerifier verifier{monitor, ring};
  Values weights = Values(64);
  int runs = 0;
  Stream stream = nullptr;  ///< Of the calls. Steps end in the null stream.
};

TEST_CASE("A mismatch is confirmed on its snapshot, however late its result comes", "[verify]") {
  const int steps_late = GENERATE(0, 1, 5);
  Job job;
  job.train(20);

  job.call(true);
  for (int step = 0; step < steps_late; ++step) {
    job.monitor.step();
    job.call();
  }
  job.train(3);

  CHECK(job.findings() == "proof recompute gpu 0@20");
}

TEST_CASE("A mismatch whose result is lost does not keep the snapshot buffer", "[verify]") {
  Job job;
  job.train(20);
  job.call(true);
  job.ring.overflow();
  job.train(2);

  job.call(true);
  job.train(3);

  CHECK(job.findings() == "proof recompute gpu 0@22");
}

TEST_CASE("Nor does one in a stream that the job never uses again", "[verify]") {
  Job job;
  job.train(20);
  job.stream = reinterpret_cast<Stream>(&job);
  job.call(true);
  job.ring.overflow();
  job.stream = nullptr;
  job.train(20);

  job.call(true);
  job.train(3);

  CHECK(job.findings() == "proof recompute gpu 0@40");
}

TEST_CASE("The loss of another result does not cost a mismatch its snapshot", "[verify]") {
  Job job;
  job.train(20);
  job.call();
  job.ring.overflow();

  job.call(true);
  job.train(3);

  CHECK(job.findings() == "proof recompute gpu 0@20");
}

TEST_CASE("A mismatch whose reruns are lost is unconfirmed, and the next one is proven",
          "[verify]") {
  Job job;
  job.train(20);
  job.call(true);
  job.ring.deliver();
  job.call();  // It queues the reruns.
  job.ring.overflow();
  job.train(2);

  job.call(true);
  job.train(3);

  CHECK(job.findings() == "suspicion recompute gpu 0@20; proof recompute gpu 0@22");
}

TEST_CASE("Checks go on after the results of a full queue are lost", "[verify]") {
  constexpr int kInFlight = 1024;
  Job job;
  if (GENERATE(false, true)) job.stream = reinterpret_cast<Stream>(&job);
  for (int i = 0; i < kInFlight + 10; ++i) job.call();
  REQUIRE(job.runs == 2 * kInFlight + 10);

  job.ring.overflow();
  job.monitor.step();
  job.call();
  job.ring.deliver();
  job.runs = 0;
  job.call();

  CHECK(job.runs == 2);
  CHECK(job.findings().empty());
}

TEST_CASE("An arena that must shrink is kept until its checks end, and no longer", "[verify]") {
  constexpr std::uint64_t kMiB = 1 << 20;
  const bool captures_graph = GENERATE(false, true);
  Job job;
  job.train(20);
  job.call();
  job.verifier.inner->leave_room(-512.0 * kMiB);
  job.monitor.step();
  CHECK(job.ring.arena_bytes == 1024 * kMiB);

  job.ring.deliver();
  if (captures_graph) {
    job.verifier.inner->make_room();
    CHECK(job.ring.arena_bytes == 0);
  }
  job.train(1);
  CHECK(job.ring.arena_bytes == 192 * kMiB);  // Three eighths of the 512 that the job leaves.

  job.call(true);
  job.train(3);
  CHECK(job.findings() == "proof recompute gpu 0@22");
}

}  // namespace check_states_test
