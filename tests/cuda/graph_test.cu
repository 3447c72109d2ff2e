#include <sdcwatch/cuda/graph.cuh>

#include "gemms.cuh"

using namespace sdcwatch;
using namespace test;

namespace {

/// With `calls`, it counts its launches there, and gets one bit wrong in each tenth from the 60th.
__global__ void halve_kernel(const float* from, float* to, unsigned* calls) {
  to[threadIdx.x] = 0.5F * from[threadIdx.x] + 1;
  if (calls == nullptr || threadIdx.x != 0) return;
  ++*calls;
  if (*calls >= 60 && *calls % 10 == 0) to[0] = __uint_as_float(__float_as_uint(to[0]) ^ 1);
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status{};
  check(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

TEST_CASE("A graph's GEMMs are verified, and no bit of the job's changes", "[graph]") {
  const bool graph_ends_step = GENERATE(false, true);
  const auto all_kinds = [](Gemms& layer) {
    for (int kind = 0; kind < Gemms::kKinds; ++kind) layer.run(static_cast<Gemms::Kind>(kind));
  };
  Gemms plain;
  for (int step = 0; step < 8; ++step) all_kinds(plain);
  Watched watched;
  Gemms layer;

  sdcwatch::cuda::Graph graph(watched.verifier, layer.stream, [&] {
    all_kinds(layer);
    if (graph_ends_step) watched.monitor.step(layer.stream);
  });
  for (int step = 0; step < 8; ++step) {
    graph.launch(layer.stream);
    graph_ends_step ? watched.wait(layer.stream) : watched.step(layer.stream);
  }

  const Verdict verdict = watched.verdict();
  CHECK(layer.digest() == plain.digest());
  CHECK(findings_of(verdict) + gaps_of(verdict) == "");
  CHECK(verdict.steps == 8);
  CHECK(verdict.coverage.at(Check::kRecompute).reachable == 1);
  CHECK(verdict.coverage.at(Check::kRecompute).checked > 0.6);
}

TEST_CASE("A fault inside replays alone stops a job whose graph ends its steps", "[graph]") {
  std::vector<Proof> proofs;
  Watched watched({.verify = 1, .on_fault = OnFault::kStop, .on_proof = [&](const Proof& proof) {
                     proofs.push_back(proof);
                   }});
  const OwnedStream stream;
  const DeviceArray<float> a(normal_values(32, 1)), b(normal_values(32, 2));
  const DeviceArray<unsigned> calls(std::vector{0U});
  const auto halve = [calls = calls.get()](std::span<void* const> at, cudaStream_t in) {
    halve_kernel<<<1, 32, 0, in>>>(static_cast<float*>(at[0]), static_cast<float*>(at[1]),
                                   is_capturing(in) ? calls : nullptr);
  };
  const Tensor from(a.get(), 32, Dtype::kFloat32), to(b.get(), 32, Dtype::kFloat32);

  // The second overwrites the first one's operand.
  sdcwatch::cuda::Graph graph(watched.verifier, stream, [&] {
    watched.verifier.run("halve", {{from, Access::kRead}, {to, Access::kWrite}}, halve, stream);
    watched.verifier.run("halve", {{to, Access::kRead}, {from, Access::kWrite}}, halve, stream);
    watched.monitor.step(stream);
  });
  int steps = 0;
  for (; steps < 5000 && !watched.monitor.should_stop(); ++steps) {
    graph.launch(stream);
    watched.wait(stream);
  }

  const Verdict verdict = watched.verdict();
  CHECK(steps < 5000);
  REQUIRE(findings_of(verdict) == "proof recompute gpu 0@29");  // The 60th launch.
  CHECK(verdict.findings[0].site == "halve #1");
  CHECK_THAT(verdict.findings[0].detail, contains("the job's result was wrong"));
  CHECK(proofs.at(0).step == 29);
}

TEST_CASE("At a small share, all of a graph's sites have their turns, at the eager rate",
          "[graph]") {
  constexpr int kSites = 12;
  constexpr int kSteps = 240;
  Watched watched({.verify = 0.05});
  const OwnedStream stream;
  const DeviceArray<float> a(normal_values(32, 1)), b(normal_values(32, 2));
  std::array<int, kSites> reruns{};

  sdcwatch::cuda::Graph graph(watched.verifier, stream, [&] {
    for (int& count : reruns) {
      watched.verifier.run(
          "halve",
          {{Tensor(a.get(), 32, Dtype::kFloat32), Access::kRead},
           {Tensor(b.get(), 32, Dtype::kFloat32), Access::kWrite}},
          [count = &count](std::span<void* const> at, cudaStream_t in) {
            *count += is_capturing(in) ? 0 : 1;
            halve_kernel<<<1, 32, 0, in>>>(static_cast<float*>(at[0]), static_cast<float*>(at[1]),
                                           nullptr);
          },
          stream);
    }
  });
  for (int step = 0; step < kSteps; ++step) {
    graph.launch(stream);
    watched.monitor.step(stream);
    check(cudaStreamSynchronize(stream));
  }

  CHECK(std::ranges::min(reruns) > 0);
  CHECK(std::abs(std::reduce(reruns.begin(), reruns.end()) - 0.05 * kSites * kSteps) <= 2);
  CHECK(findings_of(watched.verdict()).empty());
}

TEST_CASE("A callable that takes no stream is never kept, and counts as out of reach", "[graph]") {
  Watched watched;
  const OwnedStream stream;
  const DeviceArray<float> a(normal_values(32, 1));
  int calls = 0;

  sdcwatch::cuda::Graph graph(watched.verifier, stream, [&] {
    watched.verifier.run(
        "halve", {{Tensor(a.get(), 32, Dtype::kFloat32), Access::kUpdate}},
        [&](std::span<void* const> at) {
          ++calls;
          halve_kernel<<<1, 32, 0, stream>>>(static_cast<float*>(at[0]), static_cast<float*>(at[0]),
                                             nullptr);
        },
        stream);
  });
  for (int step = 0; step < 4; ++step) {
    graph.launch(stream);
    watched.step(stream);
  }

  CHECK(calls == 1);
  CHECK(watched.verdict().coverage.at(Check::kRecompute).reachable == 0);
}

// It needs a card that is wrong, and so cudasim's `--fault`.
TEST_CASE("A faulty GEMM unit is proven from a graph's replays", "[.faulty_gemm]") {
  const auto kind = GENERATE(Gemms::kPlain, Gemms::kLtAccumulating, Gemms::kLtFp8);
  Watched watched;
  Gemms layer;
  sdcwatch::cuda::Graph graph(watched.verifier, layer.stream, [&] { layer.run(kind); });

  for (int step = 0; step < 100; ++step) {
    graph.launch(layer.stream);
    watched.step(layer.stream);
  }

  CHECK_THAT(findings_of(watched.verdict()), contains("proof recompute gpu 0@"));
}
