#include <sdcwatch/cuda/monitor.cuh>

#include "../support/catch.hpp"
#include "../support/evidence.hpp"
#include "../support/folder.hpp"
#include "../support/reference.hpp"
#include "support.cuh"

using namespace test;
using sdcwatch::Role;
using sdcwatch::detail::DropCause;
using sdcwatch::detail::Record;

namespace {

using GpuMonitor = sdcwatch::cuda::Monitor;

__global__ void add_one(float* value) { *value += 1; }

/// Each warp writes records whose every word follows from their number.
__global__ void push_records(sdcwatch::detail::DeviceRing ring, std::uint64_t first, int each) {
  __shared__ Record record;
  for (int i = 0; i < each; ++i) {
    const std::uint64_t number = first + blockIdx.x * each + i;
    if (threadIdx.x == 0) {
      record = {};
      record.label.sequence = record.result.totals.digest = number;
      record.result.parts = sdcwatch::Parts::kAll;
      for (std::uint64_t& bin : record.result.histogram) bin = number;
    }
    __syncwarp();
    ring.push_by_warp(record);
    __syncwarp();
  }
}

}  // namespace

TEST_CASE("Kernels on several streams lose nothing uncounted from a tiny ring, and tear nothing",
          "[ring]") {
  using namespace sdcwatch::detail;
  const std::uint64_t capacity = GENERATE(4, 8192);
  const Mapped<Slot> slots(capacity);
  const Mapped<RingCounters> counters(1);
  const DeviceArray<RingClaims> claims(std::vector<RingClaims>(1));
  const DeviceRing ring{{slots.on_device(), counters.on_device(), capacity}, claims.get()};
  RingReader reader({slots.on_host(), counters.on_host(), capacity});
  constexpr int kLaunches = 60;
  constexpr std::uint64_t kTotal = kLaunches * 8 * 16;
  std::vector<bool> seen(kTotal);
  std::uint64_t received = 0;
  std::uint64_t bad = 0;
  const auto drain = [&] {
    received += reader.read([&](const Record& record) {
      const std::uint64_t number = record.label.sequence;
      const auto same = [&](std::uint64_t word) { return word == number; };
      const bool whole =
          number < kTotal && same(record.result.totals.digest) &&
          std::all_of(std::begin(record.result.histogram), std::end(record.result.histogram), same);
      bad += whole && !seen[number] ? 0 : 1;
      if (whole) seen[number] = true;
    });
  };

  const OwnedStream streams[3];
  for (int launch = 0; launch < kLaunches; ++launch) {
    push_records<<<8, 32, 0, streams[launch % 3]>>>(ring, launch * 8 * 16, 16);
    while (launch % 3 == 2 && cudaStreamQuery(streams[0]) == cudaErrorNotReady) drain();
    drain();
  }
  check(cudaDeviceSynchronize());
  drain();

  CHECK(bad == 0);
  CHECK(received > 4 * 4);
  CHECK(received + reader.dropped() == kTotal);
  CHECK((reader.dropped() == 0) == (capacity > kTotal));
}

TEST_CASE("Device, pinned and pageable memory are recorded alike, under the GPU's identity",
          "[monitor]") {
  const TempFolder folder;
  const std::vector<float> values = normal_values(5000, 1);
  const DeviceArray<float> on_device(values);
  float* pinned = nullptr;
  check(cudaMallocHost(&pinned, 5000 * sizeof(float)));
  std::copy(values.begin(), values.end(), pinned);
  const OwnedStream stream;
  {
    GpuMonitor monitor({.out = folder.path, .first_step = 7});
    CHECK_THROWS_WITH(GpuMonitor({.out = folder.path}), contains("already has a monitor"));
    const std::vector<sdcwatch::NamedTensor> tensors = {
        {"device", {on_device.get(), 5000, Dtype::kFloat32}},
        {"pinned", {pinned, 5000, Dtype::kFloat32}},
        {"pageable", values}};
    const sdcwatch::TensorSet set = monitor.prepare(tensors, Role::kActivation);
    for (const auto& [name, tensor] : tensors) monitor.record(name, tensor, Role::kReplica, stream);
    monitor.step(stream);
    monitor.record(set, stream);
    monitor.step(stream);
  }
  check(cudaFreeHost(pinned));

  Log log = read_log(folder.path);
  std::erase_if(log.records, [](const Record& r) {
    return (r.label.flags & sdcwatch::detail::kAggregate) != 0;
  });
  REQUIRE(log.records.size() == 6);
  CHECK(log.ended_steps == std::vector<std::uint64_t>{7, 8});
  for (const Record& record : log.records) {
    CHECK(record.label.step == (record.label.kind == sdcwatch::detail::Kind::kReplica ? 7 : 8));
    CHECK(log.names.at(record.label.site) ==
          std::array{"device", "pinned", "pageable"}.at(record.label.order));
    CHECK(Reference(values).mismatch(sdcwatch::Summary(record.result)) == "");
  }
  char pci[32];
  check(cudaDeviceGetPCIBusId(pci, sizeof(pci), 0));
  CHECK(strcasecmp(log.identity.pci_address.c_str(), pci) == 0);
  CHECK(log.identity.gpu_uuid.size() == 40);
}

TEST_CASE("Each replay of a graph records under its own step", "[monitor]") {
  const bool graph_ends_step = GENERATE(false, true);
  const TempFolder folder;
  const DeviceArray<float> counter(std::vector<float>{0});
  const OwnedStream stream;
  GpuMonitor monitor({.out = folder.path});
  const auto work = [&] {
    monitor.record("counter", {counter.get(), 1, Dtype::kFloat32}, Role::kReplica, stream);
    add_one<<<1, 1, 0, stream>>>(counter.get());
  };
  work();
  monitor.step(stream);
  const Graph graph(stream, [&] {
    work();
    if (graph_ends_step) monitor.step(stream);
  });
  for (int replay = 0; replay < 5; ++replay) {
    graph.launch(stream);
    if (!graph_ends_step) monitor.step(stream);
  }
  work();
  monitor.step(stream);
  monitor.close();

  const Log log = read_log(folder.path);
  REQUIRE(log.records.size() == 7);
  CHECK(log.ended_steps == std::vector<std::uint64_t>{0, 1, 2, 3, 4, 5, 6});
  for (const Record& record : log.records)
    CHECK(static_cast<double>(record.label.step) == record.result.totals.moments.abs_max);
  CHECK(log.records[5].label.graph_launch == 4);
  CHECK(log.losses.empty());
}

TEST_CASE("A graph may outlive its monitor", "[monitor]") {
  const TempFolder folder;
  const DeviceArray<float> values(normal_values(100, 1));
  const OwnedStream stream;
  auto monitor =
      std::make_unique<GpuMonitor>(sdcwatch::Config{.out = folder.path, .ring_records = 2});
  const Graph graph(stream, [&] {
    monitor->record(
        monitor->prepare(
            std::vector<sdcwatch::NamedTensor>{{"x", {values.get(), 100, Dtype::kFloat32}}},
            Role::kReplica),
        stream);
  });
  monitor.reset();
  for (int replay = 0; replay < 5; ++replay) graph.launch(stream);
  CHECK(cudaStreamSynchronize(stream) == cudaSuccess);
}

TEST_CASE("What a full ring drops on the GPU reaches the log", "[monitor]") {
  const TempFolder folder;
  const Warnings warnings;
  const DeviceArray<float> values(normal_values(300, 1));
  std::vector<sdcwatch::NamedTensor> tensors;
  for (int i = 0; i < 300; ++i)
    tensors.push_back({std::to_string(i), {values.get() + i, 1, Dtype::kFloat32}});
  GpuMonitor monitor({.out = folder.path, .log_bytes_per_step = 1 << 20, .ring_records = 2});
  monitor.record(monitor.prepare(tensors, Role::kGradient));
  monitor.close();
  const Log log = read_log(folder.path);
  CHECK(log.lost(DropCause::kRingFull) > 0);
  CHECK(log.records.size() + log.lost(DropCause::kRingFull) == 300);
}

TEST_CASE("Closing does not wait for a stream that is stuck", "[monitor]") {
  const TempFolder folder;
  const Warnings warnings;
  const DeviceArray<float> values(normal_values(100, 1));
  const OwnedStream stream;
  GpuMonitor monitor({.out = folder.path, .close_timeout = std::chrono::seconds(2)});
  std::atomic<bool> stuck = true;
  const auto hold = [](void* flag) {
    while (*static_cast<std::atomic<bool>*>(flag)) usleep(1000);
  };
  check(cudaLaunchHostFunc(stream, hold, &stuck));
  monitor.record("x", {values.get(), 100, Dtype::kFloat32}, Role::kReplica, stream);
  monitor.close();
  stuck = false;
  check(cudaStreamSynchronize(stream));
  CHECK_THAT(warnings.text(), contains("still queued"));
  CHECK(eventually([&] { return read_log(folder.path).lost(DropCause::kNotRecorded) == 1; }));
}
