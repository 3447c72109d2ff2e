// Times the GPU scan: each type and parts beside cub::DeviceReduce::Sum on the same bytes, and
// lists beside one tensor of their total size. Two options only launch, for a profiler or cudasim's
// --stats to count: --once scans 4 MiB of bf16, and --lists scans the lists of docs/figures.md.

#include <cub/device/device_reduce.cuh>
#include <random>
#include <sdcwatch/cuda/scanner.cuh>

#include "gpu_timing.cuh"

namespace {

using bench::report;
using sdcwatch::Dtype;
using sdcwatch::Parts;
using sdcwatch::Summary;
using sdcwatch::Tensor;
using sdcwatch::detail::Request;
using test::check;
using test::DeviceArray;

constexpr std::size_t kInline = sdcwatch::detail::kTensorsPerLaunch;
constexpr std::size_t kTable = 2000;

constexpr std::pair<const char*, Dtype> kTypes[] = {
    {"fp32", Dtype::kFloat32},    {"bf16", Dtype::kBFloat16},   {"fp16", Dtype::kFloat16},
    {"e4m3", Dtype::kFloat8E4M3}, {"e5m2", Dtype::kFloat8E5M2}, {"fp64", Dtype::kFloat64}};
constexpr std::pair<const char*, Parts> kParts[] = {
    {"digest", Parts::kDigest},
    {"moments", Parts::kMoments},
    {"digest+moments", Parts::kDigest | Parts::kMoments},
    {"histogram", Parts::kHistogram},
    {"sketch", Parts::kSketch},
    {"digest+sketch", Parts::kDigest | Parts::kSketch},
    {"all", Parts::kAll}};

/// 2,000 tensors whose sizes spread evenly over 12 octaves, end to end in one buffer.
std::vector<Tensor> mixed_sizes(const Tensor& whole) {
  std::mt19937 random(1);
  std::vector<double> shares(kTable);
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

/// A filled buffer, and the scans of it. It launches as a monitor does, so that lists can be
/// inline.
class Buffer {
 public:
  explicit Buffer(std::size_t bytes) : bytes_(bytes), data_(bytes / 8) {
    bench::fill<<<1024, 256>>>(data_.get(), bytes / 8);
  }

  void time_tensors() {
    const DeviceArray<float> sum(1);
    const auto* floats = reinterpret_cast<const float*>(data_.get());
    std::size_t scratch_bytes = 0;
    check(cub::DeviceReduce::Sum(nullptr, scratch_bytes, floats, sum.get(), bytes_ / 4));
    const DeviceArray<char> scratch(scratch_bytes);
    const auto reduce = [&] {
      check(cub::DeviceReduce::Sum(scratch.get(), scratch_bytes, floats, sum.get(), bytes_ / 4));
    };
    for (const auto& [type_name, dtype] : kTypes) {
      for (const auto& [parts_name, parts] : kParts) {
        if (parts != Parts::kAll && bytes_ != kUsualBytes) continue;
        const std::vector<Request> whole = list(0, 1, bytes_, dtype, parts);
        report(
            fmt::format("{} MiB of {}, {}", bytes_ >> 20, type_name, parts_name), "CUB sum   ",
            bytes_, [&] { scan(whole); }, reduce);
      }
    }
  }

  void time_mixed_sizes() {
    const std::vector<Request> whole = list(0, 1, bytes_, Dtype::kBFloat16, Parts::kAll);
    std::vector<Request> requests;
    for (const Tensor& tensor : mixed_sizes(whole[0].tensor)) requests.push_back({tensor});
    const auto table = launcher_.upload(requests);
    report(
        "  bf16, as 2,000 of mixed sizes", "one tensor", bytes_, [&] { scan(table); },
        [&] { scan(whole); });
  }

  /// Each call moves on to another part of the buffer, so that L2 does not hold it.
  void time_list(std::size_t count, std::size_t each, const char* type_name, Dtype dtype) {
    const std::size_t total = count * each;
    std::vector<std::vector<Request>> lists;
    std::vector<std::vector<Request>> wholes;
    std::vector<sdcwatch::detail::ItemTable> tables;
    for (std::size_t at = 0; at + total <= std::max(total, kUsualBytes / 4); at += total) {
      lists.push_back(list(at, count, each, dtype, Parts::kMoments));
      wholes.push_back(list(at, 1, total, dtype, Parts::kMoments));
      if (count > kInline) tables.push_back(launcher_.upload(lists.back()));
    }
    std::size_t calls = 0;
    const auto next = [&] { return calls++ % lists.size(); };
    report(
        fmt::format("{} x {} KiB of {}, moments", count, each >> 10, type_name), "one tensor",
        total, [&] { tables.empty() ? scan(lists[next()]) : scan(tables[next()]); },
        [&] { scan(wholes[next()]); });
  }

  void launch_list(std::size_t count, std::size_t each, Parts parts) {
    const std::vector<Request> requests = list(0, count, each, Dtype::kBFloat16, parts);
    const auto table = launcher_.upload(requests);
    count > kInline ? scan(table) : scan(requests);
    check(cudaDeviceSynchronize());
  }

  static constexpr std::size_t kUsualBytes = 1 << 30;

 private:
  [[nodiscard]] std::vector<Request> list(std::size_t at, std::size_t count, std::size_t each,
                                          Dtype dtype, Parts parts) const {
    std::vector<Request> requests;
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint64_t* first = data_.get() + (at + i * each) / 8;
      requests.push_back({{first, each / sdcwatch::detail::size_of(dtype), dtype}, parts});
    }
    return requests;
  }

  template <class List>
  void scan(const List& list) {
    sdcwatch::detail::ScanLaunch launch{};
    launch.results = results_.get();
    launcher_.scan(launch, list, nullptr);
  }

  std::size_t bytes_;
  DeviceArray<std::uint64_t> data_;
  DeviceArray<Summary> results_{kTable};
  sdcwatch::detail::Launcher launcher_{sdcwatch::detail::SetUp(0), 0};
};

void time_all() {
  for (const std::size_t mebibytes : {256, 1024, 4096}) {
    Buffer buffer(mebibytes << 20);
    buffer.time_tensors();
    buffer.time_mixed_sizes();
  }
  Buffer buffer(Buffer::kUsualBytes);
  for (const auto& [type_name, dtype] : kTypes) {
    for (const std::size_t count : {kInline, kTable}) {
      for (std::size_t each = 4 << 10; count * each <= Buffer::kUsualBytes; each *= 4)
        buffer.time_list(count, each, type_name, dtype);
    }
  }
}

void launch_lists() {
  constexpr std::pair<std::size_t, std::size_t> kCountsAndKibibytes[] = {
      {1, 16}, {32, 4}, {32, 16}, {32, 64}, {2000, 4}, {2000, 16}, {500, 64}, {1, 32768}};
  Buffer buffer(32 << 20);
  for (const auto& [count, kibibytes] : kCountsAndKibibytes) {
    for (const Parts parts : {Parts::kMoments, Parts::kAll})
      buffer.launch_list(count, kibibytes << 10, parts);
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
  if (argc > 1 && std::string_view(argv[1]) == "--lists") {
    launch_lists();
    return 0;
  }
  if (bench::has_real_gpu("GPU scan")) time_all();
} catch (const std::exception& error) {
  return bench::fail(error);
}
