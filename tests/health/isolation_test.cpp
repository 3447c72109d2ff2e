// Blaming the right node from NCCL sweeps, and the right GPU from the probe's output.

#include <bit>
#include <functional>
#include <random>
#include <site/health/checks/fabric.hpp>
#include <site/health/checks/probe_results.hpp>

#include "support.hpp"

namespace test {

struct Isolated {
  Strings unpassed;
  std::size_t rounds = 0;
};

/// Simulates rounds of paired sweeps on `count` nodes, with 5% of noise in each time. `spoil` is
/// called for each node of each pair, and may damage the sweep.
Isolated isolate(int count, const std::function<void(int node, SweepResult&)>& spoil) {
  Strings nodes;
  for (int node = 0; node < count; ++node) nodes.push_back(std::to_string(node));
  std::mt19937 random(count);
  std::vector<SweepResult> sweeps;
  for (std::size_t rounds = 0;; ++rounds) {
    const NodeIsolation isolation(sweeps, 0.25, 2);
    const auto pairs = isolation.next_pairs(nodes);
    if (pairs.empty() || rounds == 20) return {unpassed(isolation.results("fabric")), rounds};
    for (const std::set<std::string>& pair : pairs) {
      SweepResult& sweep = sweeps.emplace_back(SweepResult{pair, 16});
      for (std::uint64_t bytes = 8; bytes <= 1U << 31; bytes *= 16)
        sweep.microseconds[bytes] =
            (30 + static_cast<double>(bytes) / 4e4) * std::normal_distribution<>(1, 0.05)(random);
      for (const std::string& node : pair) spoil(std::stoi(node), sweep);
    }
  }
}

TEST_CASE("A node that is slow at one size is isolated in a few rounds, and its partners pass") {
  const int count = GENERATE(4, 7, 256);
  const Isolated found = isolate(count, [](int node, SweepResult& sweep) {
    sweep.microseconds[8 << 20] *= node == 2 ? 2 : 1;
  });

  CHECK(found.unpassed == Strings{"degraded fabric 2"});
  CHECK(found.rounds <= 4);
}

TEST_CASE("Rounds grow with the logarithm even if most nodes are bad") {
  const Isolated found = isolate(128, [](int node, SweepResult& sweep) {
    if (node % 2 == 0 && node > 60) sweep.wrong_sizes.insert(8);
  });

  CHECK(found.unpassed.size() == 33);
  CHECK(std::ranges::all_of(found.unpassed, [](const std::string& text) {
    return text.starts_with("failed") && text.back() % 2 == 0;
  }));
  CHECK(found.rounds <= std::bit_width(128U));
}

TEST_CASE("What cannot be placed blames neither node, and is not forgotten") {
  bool is_first = true;
  const auto once = [&](int node, SweepResult& sweep) {
    if (node == 0 && std::exchange(is_first, false)) sweep.wrong_sizes.insert(8);
  };
  CHECK(isolate(GENERATE(2, 8), once).unpassed ==
        Strings{"noticed fabric 0", "skipped fabric 0", "noticed fabric 1", "skipped fabric 1"});
}

TEST_CASE("An error fails a node only if another has done without it") {
  std::vector<SweepResult> sweeps{{.nodes = {"a"}, .error = "NCCL has failed"}, {.nodes = {"b"}}};
  CHECK(unpassed(NodeIsolation(sweeps, 0.25, 1).results("own")) == Strings{"failed own a"});
  sweeps[1].error = sweeps[0].error;
  CHECK(unpassed(NodeIsolation(sweeps, 0.25, 1).results("own")) ==
        Strings{"noticed own a", "skipped own a", "noticed own b", "skipped own b"});
}

TEST_CASE("A GPU that is cut off has hung only if it had far longer than the others took") {
  ProbeOutput output;
  output.timed_out_after_ms = 25'000;
  const int others_ms = GENERATE(2000, 24'900);
  for (const std::string gpu : {"0", "1", "2"}) {
    output.lines.push_back({{"test", "device"}, {"gpu", gpu}});
    output.lines.push_back({{"test", "memory"}, {"gpu", gpu}, {"ms", 500}, {"begun", true}});
    if (gpu != "2") output.lines.push_back({{"test", "memory"}, {"gpu", gpu}, {"ms", others_ms}});
  }
  CHECK(std::ranges::count(ProbeChecks(output, {}).results, Status::kFailed, &Result::status) ==
        (others_ms == 2000 ? 1 : 0));
}

/// Checks the copies between four GPUs on NVLink. `speed` gives each copy's GB/s, or 0 for no
/// direct path, or -1 for too little memory.
Results check_copies(const std::function<double(int from, int to)>& speed) {
  ProbeOutput output;
  std::vector<GpuSample> samples(4);
  for (int from = 0; from < 4; ++from) {
    samples[from].uuid = std::to_string(from);
    output.lines.push_back({{"test", "device"}, {"gpu", samples[from].uuid}});
    for (int to = 0; to < 4; ++to) {
      if (to == from) continue;
      samples[from].nvlink_peers.push_back(std::to_string(to));
      output.lines.push_back({{"test", "peers"},
                              {"gpu", samples[from].uuid},
                              {"to", std::to_string(to)},
                              {"bytes", 1 << 28},
                              {"is_direct", speed(from, to) != 0 ? 1 : 0},
                              {"gb_per_s", speed(from, to)}});
      if (speed(from, to) >= 0) continue;
      output.lines.back().update({{"unable", "out of memory"}, {"is_direct", 0}});
    }
  }
  Results results = ProbeChecks(output, samples).results;
  std::erase_if(results, [](const Result& result) {
    return !result.is_finding() && result.detail != "out of memory";
  });
  return results;
}

TEST_CASE("Slow or missing paths name the GPU that they share, and a board's design names none") {
  const Results slow = check_copies([](int from, int) { return from == 2 ? 200 : 370; });
  REQUIRE(unpassed(slow) == Strings{"degraded peer_speed"});
  CHECK(slow[0].gpu == "2");
  CHECK(unpassed(check_copies([](int from, int to) { return from + to == 1 ? 0 : 370; })).at(0) ==
        "failed peers 0 to 1");
  CHECK(check_copies([](int from, int to) { return (from ^ to) == 1 ? 24 : 48; }).empty());
  CHECK(unpassed(check_copies([](int from, int) { return from == 2 ? -1 : 370; })) ==
        Strings{"skipped peers"});
}

}  // namespace test
