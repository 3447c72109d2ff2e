#include <sdcwatch/cuda/scanner.cuh>
#include <sdcwatch/scan/scan.hpp>

#include "../support/scan_claims.hpp"
#include "support.cuh"

using namespace test;
using sdcwatch::Parts;
using sdcwatch::Summary;
using sdcwatch::cuda::Scanner;

namespace {

/// The copy has the host's alignment, and ends where its allocation does, so that reading on shows.
Summary scan_copy(Scanner& scanner, Tensor tensor, Parts parts) {
  const std::size_t shift = reinterpret_cast<std::uintptr_t>(tensor.data) % 16;
  const DeviceArray<unsigned char> bytes(shift + tensor.size_bytes());
  bytes.write({static_cast<const unsigned char*>(tensor.data), tensor.size_bytes()}, shift);
  tensor.data = bytes.get() + shift;
  const DeviceArray<Summary> result(1);
  scanner.scan_async(tensor, result.get(), nullptr, parts);
  return result.read()[0];
}

}  // namespace

TEST_CASE("The kernel agrees with the reference, and with the CPU bit for bit", "[scan]") {
  Scanner scanner;
  const auto scan = [&](const Tensor& tensor, Parts parts) {
    const Summary gpu = scan_copy(scanner, tensor, parts);
    const Summary cpu = sdcwatch::scan(tensor, {.parts = parts});
    CHECK(gpu.digest() == cpu.digest());
    CHECK(gpu.zero_count() == cpu.zero_count());
    CHECK(std::equal(cpu.histogram().begin(), cpu.histogram().end(), gpu.histogram().begin()));
    return gpu;
  };
  check_against_reference(scan);
  check_parts_and_integers(scan);
}

TEST_CASE("Each type gives the same sums with any parts, and zeros for the others", "[scan]") {
  using sdcwatch::detail::ScanResult;
  Scanner scanner;
  for (const Dtype dtype : kFloatTypes) {
    for (const Fill fill : kFills) {
      const std::size_t count = 21'000 / encoding_of(dtype).bytes;
      const Bytes bytes = random_elements(dtype, count, fill, 3);
      const Tensor tensor(bytes.data(), count, dtype);
      const Reference reference(tensor);
      const Summary all = scan_copy(scanner, tensor, Parts::kAll);
      for (const Parts values :
           {Parts::kNone, Parts::kMoments, Parts::kSketch, Parts::kHistogram}) {
        for (const Parts parts : {values, values | Parts::kDigest}) {
          CAPTURE(dtype, fill, parts);
          const Summary some = scan_copy(scanner, tensor, parts);
          CHECK(reference.mismatch(some) == "");
          CHECK(std::bit_cast<ScanResult>(some).parts == parts);
          if (values != Parts::kNone) CHECK(some.l2_norm() == all.l2_norm());
          if (values == Parts::kNone) CHECK(some.zero_count() + some.nan_count() == 0);
          if (!some.has(Parts::kDigest)) CHECK(some.digest() == 0);
          if (!some.has(Parts::kHistogram)) CHECK(std::ranges::max(some.histogram()) == 0);
        }
      }
    }
  }
}

TEST_CASE("Each narrow element is read right when it is the only one of its tensor", "[scan]") {
  const Dtype dtype =
      GENERATE(Dtype::kFloat8E4M3, Dtype::kFloat8E5M2, Dtype::kFloat16, Dtype::kBFloat16);
  // Every top byte, in each place of a word. No NaN nearby sends the others down the slow path.
  const std::size_t size = encoding_of(dtype).bytes;
  Bytes bytes(1024 * 16);
  for (std::size_t i = 0; i < 1024; ++i) bytes[16 * i + i / 256] = static_cast<unsigned char>(i);
  const DeviceArray<unsigned char> on_device(bytes);
  std::vector<Tensor> tensors;
  for (std::size_t i = 0; i < 1024; ++i)
    tensors.emplace_back(on_device.get() + 16 * i, 16 / size, dtype);
  Scanner scanner;
  const sdcwatch::cuda::TensorList list = scanner.prepare(tensors);
  const DeviceArray<Summary> results(tensors.size());
  scanner.scan_async(list, results.get(), nullptr);
  const std::vector<Summary> summaries = results.read();
  for (std::size_t i = 0; i < 1024; ++i) {
    CAPTURE(dtype, i);
    REQUIRE(Reference({&bytes[16 * i], 16 / size, dtype}).mismatch(summaries[i]) == "");
  }
}

TEST_CASE("The sums of fp64 follow its magnitudes from tile to tile", "[scan]") {
  const int slope = GENERATE(-1, 1);
  const int centre = GENERATE(-980, -200, 200, 980);
  CAPTURE(slope, centre);
  std::vector<double> values;
  for (const float value : normal_values(70 * 512, 6)) {
    const int tile = static_cast<int>(values.size() / 512);
    values.push_back(std::ldexp(double{value}, centre + slope * (tile - 35) / 4));
  }
  Scanner scanner;
  CHECK(Reference(values).mismatch(scan_copy(scanner, values, Parts::kAll)) == "");
}

TEST_CASE("A tensor that spans all blocks gives the same bits in every run", "[scan]") {
  const Dtype dtype = GENERATE(Dtype::kBFloat16, Dtype::kFloat64);
  const std::size_t count = (simulated() ? 1'200'000 : 60'000'000) / encoding_of(dtype).bytes;
  const Bytes bytes = random_elements(dtype, count, GENERATE(Fill::kAnyBits, Fill::kNarrow), 9);
  const Tensor tensor(bytes.data(), count, dtype);
  Scanner scanner;
  const Summary first = scan_copy(scanner, tensor, Parts::kAll);
  const Summary second = scan_copy(scanner, tensor, Parts::kAll);
  CHECK(Reference(tensor).mismatch(first) == "");
  CHECK(first.l2_norm() == second.l2_norm());
  CHECK(first.kurtosis() == second.kurtosis());
}

TEST_CASE("One launch scans 2,000 tensors of mixed sizes and types", "[scan]") {
  std::mt19937_64 random(4);
  const Bytes bytes = random_elements(Dtype::kInt8, 1 << 20, Fill::kAnyBits, 1);
  const DeviceArray<unsigned char> on_device(bytes);
  std::vector<Tensor> tensors;
  for (int i = 0; i < 2000; ++i) {
    const auto dtype = static_cast<Dtype>(random() % 10);
    const std::size_t size = i % 500 == 7 ? 900'000 : random() % (std::size_t{1} << random() % 15);
    tensors.emplace_back(on_device.get() + random() % 1000, size / encoding_of(dtype).bytes, dtype,
                         random() % 3 * 1001);
  }
  Scanner scanner;
  const sdcwatch::cuda::TensorList list = scanner.prepare(tensors);
  const DeviceArray<Summary> results(tensors.size());
  const OwnedStream stream;

  const Graph graph(stream, [&] { scanner.scan_async(list, results.get(), stream); });
  graph.launch(stream);

  CHECK(graph.nodes == 1);
  const std::vector<Summary> summaries = results.read();
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    Tensor on_host = tensors[i];
    on_host.data =
        bytes.data() + (static_cast<const unsigned char*>(on_host.data) - on_device.get());
    CAPTURE(i);
    REQUIRE(summaries[i].has(Parts::kDigest));
    REQUIRE(Reference(on_host).mismatch(summaries[i]) == "");
  }
}

TEST_CASE("Scans on many streams and in graphs share no scratch memory, and give it back",
          "[scan]") {
  const std::vector<float> values = normal_values(100'000, 2);
  const DeviceArray<float> on_device(values);
  constexpr std::size_t kRounds = 34;  // With 4 streams each, more than the 128 workspaces.
  const DeviceArray<Summary> results(kRounds * 8);
  Scanner scanner;
  const auto scan_into = [&](std::size_t slot, cudaStream_t stream) {
    scanner.scan_async({on_device.get() + slot, 90'000, Dtype::kFloat32}, results.get() + slot,
                       stream, Parts::kDigest);
  };
  for (std::size_t round = 0; round < kRounds; ++round) {
    const OwnedStream streams[4];
    std::vector<std::unique_ptr<Graph>> graphs;
    for (std::size_t k = 0; k < 4; ++k)
      graphs.push_back(
          std::make_unique<Graph>(streams[k], [&] { scan_into(8 * round + k, streams[k]); }));
    for (std::size_t k = 0; k < 4; ++k) {
      graphs[k]->launch(streams[(k + 1) % 4]);
      scan_into(8 * round + 4 + k, streams[k]);
    }
    check(cudaDeviceSynchronize());
  }
  const std::vector<Summary> summaries = results.read();
  for (std::size_t slot = 0; slot < summaries.size(); ++slot) {
    REQUIRE(summaries[slot].digest() ==
            sdcwatch::scan(std::span(values).subspan(slot, 90'000)).digest());
  }
}

TEST_CASE("Past 2^32 elements, the kernel counts every one and has the last in the digest",
          "[large]") {
  constexpr std::size_t kCount = (std::size_t{1} << 32) + 5;
  const DeviceArray<unsigned char> bytes(kCount);
  check(cudaMemset(bytes.get(), 0, kCount));
  bytes.write(Bytes{0x40}, kCount - 1);  // 2 in e4m3.
  const DeviceArray<Summary> result(1);
  Scanner scanner;
  scanner.scan_async({bytes.get(), kCount, Dtype::kFloat8E4M3}, result.get(), nullptr,
                     simulated() ? Parts::kDigest : Parts::kAll);
  const Summary summary = result.read()[0];
  CHECK(summary.count() == kCount);
  CHECK(summary.digest() == byte_digest(0x40, kCount - 1));
  if (!simulated()) CHECK(summary.zero_count() == kCount - 1);
}
