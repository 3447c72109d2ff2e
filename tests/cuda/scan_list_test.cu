// The scan as a monitor launches it: lists, samples, and what it notes for later kernels.

#include <numeric>
#include <sdcwatch/cuda/detail/launcher.cuh>

#include "../support/sample_claims.hpp"
#include "support.cuh"

namespace test::lists {
namespace {

using namespace sdcwatch::detail;
using sdcwatch::Parts;
using sdcwatch::Summary;

/// A launcher with a ring and notes of its own. Lists too long to be inline are uploaded.
class Rig {
 public:
  std::vector<Summary> scan(const std::vector<Request>& requests) {
    const DeviceArray<Summary> results(requests.size());
    const ItemTable table = launcher.upload(requests);
    ScanLaunch launch = into(results.get());
    launch.first.step = requests[0].label.step;
    if (requests.size() > kTensorsPerLaunch) {
      launcher.scan(launch, table, nullptr);
    } else {
      launcher.scan(launch, requests, nullptr);
    }
    return results.read();
  }

  [[nodiscard]] ScanLaunch into(Summary* results) const {
    ScanLaunch launch{};
    launch.results = results;
    launch.ring = {{slots_.on_device(), counters_.on_device(), kCapacity}, claims_.get()};
    launch.notes = notes_.get();
    return launch;
  }

  std::vector<Record> drain() {
    check(cudaDeviceSynchronize());
    std::vector<Record> records;
    while (reader_.read([&](const Record& record) { records.push_back(record); }) != 0) continue;
    return records;
  }

  [[nodiscard]] ScanNotes notes() const { return notes_.read()[0]; }

  Launcher launcher{SetUp(0), 0};

 private:
  static constexpr std::uint64_t kCapacity = 1024;

  Mapped<Slot> slots_{kCapacity};
  Mapped<RingCounters> counters_{1};
  DeviceArray<RingClaims> claims_{std::vector<RingClaims>(1)};
  DeviceArray<ScanNotes> notes_{std::vector<ScanNotes>(1)};
  RingReader reader_{{slots_.on_host(), counters_.on_host(), kCapacity}};
};

Request request_of(const Tensor& tensor, Parts parts, std::uint32_t stride, std::uint64_t step) {
  Request request{tensor, parts};
  request.label.step = step;
  request.stride = static_cast<std::uint16_t>(stride);
  return request;
}

/// Enough tensors that small ones share rounds, on any GPU.
std::size_t long_list() { return simulated() ? 100 : 1000; }

}  // namespace

TEST_CASE("The kernel's samples agree with the reference, and reach every tile", "[scan]") {
  Rig rig;
  // The copy has the host's alignment, and ends where its allocation does.
  const auto sample = [&](Tensor tensor, Parts parts, std::uint32_t stride, std::uint64_t step) {
    const std::size_t shift = reinterpret_cast<std::uintptr_t>(tensor.data) % 16;
    const DeviceArray<unsigned char> bytes(shift + tensor.size_bytes());
    bytes.write({static_cast<const unsigned char*>(tensor.data), tensor.size_bytes()}, shift);
    tensor.data = bytes.get() + shift;
    return rig.scan({request_of(tensor, parts, stride, step)})[0];
  };
  check_samples_against_reference(sample);
  check_samples_reach_every_tile(sample);
}

TEST_CASE("Each replay of a graph samples the tiles of its own step", "[scan]") {
  const bool uploaded = GENERATE(false, true);
  const std::vector<float> values = normal_values(110 * 1024 - 5, 8);
  const DeviceArray<float> on_device(values);
  const std::size_t counts[] = {values.size(), 10'000};
  std::vector<Request> requests;
  for (const std::size_t count : counts)
    requests.push_back(
        request_of({on_device.get(), count, Dtype::kFloat32}, Parts::kMoments, 3, 0));
  Rig rig;
  const ItemTable table = rig.launcher.upload(requests);
  const DeviceArray<std::uint64_t> step(1);
  const DeviceArray<Summary> results(2);
  const OwnedStream stream;
  const Graph graph(stream, [&] {
    ScanLaunch launch = rig.into(results.get());
    uploaded ? rig.launcher.scan(launch, table, stream, step.get())
             : rig.launcher.scan(launch, requests, stream, step.get());
  });

  for (std::uint64_t now = 40; now < 46; ++now) {
    step.write({&now, 1});
    graph.launch(stream);
    const std::vector<Summary> summaries = results.read();
    CAPTURE(uploaded, now);
    for (std::size_t i = 0; i < 2; ++i)
      CHECK(sample_mismatch(std::span(values).first(counts[i]), 3, now, summaries[i]) == "");
    const std::vector<Record> records = rig.drain();
    REQUIRE(records.size() == 2);
    for (const Record& record : records) {
      CHECK(record.label.step == now);
      CHECK(record.label.graph_launch == now - 40);
    }
  }
}

TEST_CASE("A list may mix sizes, types, parts and samples, and each tensor gets one record",
          "[scan]") {
  const std::size_t count = GENERATE(std::size_t{32}, long_list());
  const Bytes bytes = random_elements(Dtype::kInt8, 1 << 18, Fill::kAnyBits, 2);
  const DeviceArray<unsigned char> on_device(bytes);
  std::mt19937_64 random(count);
  std::vector<Request> requests;
  std::vector<Tensor> on_host;
  for (std::uint32_t i = 0; i < count; ++i) {
    const Dtype dtype = kFloatTypes[random() % kFloatTypes.size()];
    const std::size_t tiles = std::array{0, 1, 1, 2, 4, 5, 8, 9, 16, 29, 32, 33, 41}[random() % 13];
    const std::size_t size = tiles == 0 ? 0 : tiles * 4096 - random() % 2 * (random() % 4096);
    const std::size_t at = random() % 2 * (random() % 16);
    const bool sampled = tiles > 4 && random() % 4 == 0;
    const Parts parts = sampled ? Parts::kHistogram
                                : std::array{Parts::kDigest, Parts::kMoments, Parts::kSketch,
                                             Parts::kHistogram, Parts::kAll}[random() % 5];
    on_host.emplace_back(&bytes[at], size / encoding_of(dtype).bytes, dtype);
    requests.push_back(
        request_of({on_device.get() + at, on_host[i].count, dtype}, parts, sampled ? 3 : 1, 77));
    requests[i].label.site = i;
  }
  Rig rig;

  const std::vector<Summary> summaries = rig.scan(requests);

  std::vector<Record> records = rig.drain();
  std::ranges::sort(records, {}, [](const Record& record) { return record.label.site; });
  REQUIRE(records.size() == count);
  for (std::size_t i = 0; i < count; ++i) {
    CAPTURE(count, i);
    CHECK(records[i].label.site == i);
    const auto result = std::bit_cast<ScanResult>(summaries[i]);
    // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): the bits are the claim.
    CHECK(std::memcmp(&records[i].result.totals, &result.totals, sizeof(Totals)) == 0);
    CHECK(summaries[i].has(requests[i].parts));
    CHECK((requests[i].stride == 1 ? Reference(on_host[i]).mismatch(summaries[i])
                                   : sample_mismatch(on_host[i], 3, 77, summaries[i])) == "");
  }
}

TEST_CASE("No bit of a summary of up to 128 KiB depends on the rest of its list", "[scan]") {
  // Sums of fp64 are rounded at every addition, so they show any change of order.
  const Dtype dtype = GENERATE(Dtype::kFloat64, Dtype::kBFloat16);
  const std::size_t size = encoding_of(dtype).bytes;
  const DeviceArray<unsigned char> bytes(
      random_elements(dtype, (1 << 18) / size, Fill::kNarrow, 5));
  std::mt19937_64 random(3);
  Rig rig;
  for (const std::size_t kibibytes : {4, 13, 64, 128}) {
    const Request subject{{bytes.get(), (kibibytes << 10) / size, dtype}};
    const Summary alone = rig.scan({subject})[0];
    for (const std::size_t count : {std::size_t{7}, std::size_t{32}, long_list()}) {
      std::vector<Request> requests;
      for (std::size_t i = 0; i < count; ++i) {
        const std::size_t other = random() % (std::size_t{1} << (10 + random() % 9)) / size;
        requests.push_back(i % 5 == 3 ? subject : Request{{bytes.get(), other, dtype}});
      }
      const std::vector<Summary> summaries = rig.scan(requests);
      for (std::size_t i = 3; i < count; i += 5) {
        CAPTURE(dtype, kibibytes, count, i);
        // NOLINTNEXTLINE(bugprone-suspicious-memory-comparison): the bits are the claim.
        CHECK(std::memcmp(&summaries[i], &alone, sizeof(Summary)) == 0);
      }
    }
  }
}

TEST_CASE("A tensor of any size notes its NaN, and each launch its time", "[scan]") {
  const std::size_t tiles = GENERATE(1, 12, 150);
  const std::uint32_t stride = GENERATE(1, 3);
  const std::size_t count = GENERATE(std::size_t{1}, long_list());
  CAPTURE(tiles, stride, count);
  std::vector<float> values(tiles * stride * 1024, 1);
  const DeviceArray<float> healthy(values);
  const DeviceArray<float> suspect(values);
  Rig rig;
  std::uint64_t busy_ns = 0;
  // In steps that are multiples of 3, a sample starts at the first tile.
  const auto noted_after = [&](float value, Kind kind, std::uint8_t flags, std::uint64_t step) {
    suspect.write({&value, 1}, (tiles - 1) * stride * 1024);
    std::vector requests(
        count, request_of({healthy.get(), 100, Dtype::kFloat32}, Parts::kMoments, 1, step));
    requests[count / 2] =
        request_of({suspect.get(), values.size(), Dtype::kFloat32}, Parts::kMoments, stride, step);
    for (Request& request : requests) {
      request.label.kind = kind;
      request.label.flags = flags;
    }
    rig.scan(requests);
    const ScanNotes notes = rig.notes();
    const std::uint64_t total = std::accumulate(notes.busy_ns, notes.busy_ns + kCostParts, 0ULL);
    CHECK(notes.busy_ns[static_cast<int>(cost_part_of(kind))] > 0);
    CHECK(total > busy_ns);
    busy_ns = total;
    CHECK(rig.launcher.workspaces().unfinished() == 0);
    return notes.non_finite_step;
  };

  CHECK(noted_after(1, Kind::kGradient, 0, 3) == 0);
  CHECK(noted_after(INFINITY, Kind::kActivation, 0, 6) == 0);
  CHECK(noted_after(NAN, Kind::kGradient, kScaled, 9) == 0);
  CHECK(noted_after(NAN, Kind::kActivation, 0, 12) == 13);
  CHECK(noted_after(INFINITY, Kind::kGradient, 0, 15) == 16);
  CHECK(noted_after(NAN, Kind::kReplica, 0, 18) == 16);
}

}  // namespace test::lists
