// The GPU scan beside cub::DeviceReduce::Sum on the same bytes, and a list beside one large tensor.
// With --once it only scans 4 MiB of bf16 one time, for a profiler or cudasim's --stats to count.

#include <cub/device/device_reduce.cuh>
#include <random>
#include <sdcwatch/cuda/scanner.cuh>

#include "../tests/cuda/support.cuh"
#include "timing.hpp"

namespace {

using sdcwatch::Dtype;
using sdcwatch::Summary;
using sdcwatch::Tensor;
using test::check;
using test::DeviceArray;

/// Bytes that are finite and of ordinary size in every type.
__global__ void fill(std::uint64_t* words, std::size_t count) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count;
       i += gridDim.x * blockDim.x) {
    words[i] = (sdcwatch::detail::mix(i) & 0x8787878787878787) | 0x3838383838383838;
  }
}

/// Ten calls are queued at a time, and the buffers are several times the size of L2.
template <class Work>
double gpu_seconds(Work&& work) {
  cudaEvent_t events[2];
  for (cudaEvent_t& event : events) check(cudaEventCreate(&event));
  work();
  check(cudaEventRecord(events[0]));
  for (int i = 0; i < 10; ++i) work();
  check(cudaEventRecord(events[1]));
  check(cudaEventSynchronize(events[1]));
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, events[0], events[1]));
  for (cudaEvent_t event : events) check(cudaEventDestroy(event));
  return milliseconds / 1e4;
}

template <class Subject, class Baseline>
void report(const std::string& name, const char* against, std::size_t bytes, Subject&& subject,
            Baseline&& baseline) {
  const auto result = bench::compare(
      15, [&] { return gpu_seconds(subject); }, [&] { return gpu_seconds(baseline); });
  fmt::print("{:<28}{:6.0f} GB/s   {} {:6.0f} GB/s   {:3.0f}%\n", name,
             bytes / result.subject_seconds / 1e9, against, bytes / result.baseline_seconds / 1e9,
             100 * result.speed_ratio);
}

/// 2,000 tensors whose sizes spread evenly over 12 octaves, end to end in one buffer.
std::vector<Tensor> mixed_sizes(const Tensor& whole) {
  std::mt19937 random(1);
  std::vector<double> shares(2000);
  double total = 0;
  for (double& share : shares)
    total += share = std::exp2(std::uniform_real_distribution(0.0, 12.0)(random));
  std::vector<Tensor> tensors;
  std::uint64_t first = 0;
  for (const double share : shares) {
    const auto count =
        static_cast<std::uint64_t>(share / total * static_cast<double>(whole.count)) / 8 * 8;
    tensors.emplace_back(whole.shard(std::exchange(first, first + count), count).data, count,
                         whole.dtype);
  }
  return tensors;
}

void measure(std::size_t bytes) {
  sdcwatch::cuda::Scanner scanner;
  const DeviceArray<std::uint64_t> data(bytes / 8);
  fill<<<1024, 256>>>(data.get(), bytes / 8);
  const DeviceArray<Summary> results(2000);
  const DeviceArray<float> sum(1);
  const auto* floats = reinterpret_cast<const float*>(data.get());
  std::size_t scratch_bytes = 0;
  check(cub::DeviceReduce::Sum(nullptr, scratch_bytes, floats, sum.get(), bytes / 4));
  const DeviceArray<char> scratch(scratch_bytes);
  const auto reduce = [&] {
    check(cub::DeviceReduce::Sum(scratch.get(), scratch_bytes, floats, sum.get(), bytes / 4));
  };

  const std::pair<const char*, Dtype> types[] = {{"fp32", Dtype::kFloat32},
                                                 {"bf16", Dtype::kBFloat16},
                                                 {"fp16", Dtype::kFloat16},
                                                 {"e4m3", Dtype::kFloat8E4M3},
                                                 {"fp64", Dtype::kFloat64}};
  for (const auto& type : types) {
    const Tensor tensor(data.get(), bytes / sdcwatch::detail::size_of(type.second), type.second);
    const auto scan = [&] { scanner.scan_async(tensor, results.get(), nullptr); };
    report(fmt::format("{} MiB of {}", bytes >> 20, type.first), "CUB sum   ", bytes, scan, reduce);
    if (type.second != Dtype::kBFloat16) continue;
    const sdcwatch::cuda::TensorList list = scanner.prepare(mixed_sizes(tensor));
    report(
        "  as 2,000 tensors", "one tensor", bytes,
        [&] { scanner.scan_async(list, results.get(), nullptr); }, scan);
  }
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc > 1 && std::string_view(argv[1]) == "--once") {
    const DeviceArray<std::uint16_t> data(std::vector<std::uint16_t>(2 << 20, 0x3f80));
    const DeviceArray<Summary> result(1);
    sdcwatch::cuda::Scanner scanner;
    scanner.scan_async({data.get(), 2 << 20, Dtype::kBFloat16}, result.get(), nullptr);
    return result.read()[0].abs_max() == 1 ? 0 : 1;
  }
  cudaDeviceProp gpu{};
  if (test::simulated() || cudaGetDeviceProperties(&gpu, 0) != cudaSuccess) {
    fmt::print("GPU scan skipped: there is no real GPU to time\n");
    return 0;
  }
  fmt::print("{}\n", gpu.name);
  for (const std::size_t mebibytes : {256, 1024, 4096}) measure(mebibytes << 20);
} catch (const std::exception& error) {
  return bench::fail(error);
}
