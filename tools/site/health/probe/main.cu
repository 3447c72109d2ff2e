// sdcwatch-probe, the CUDA test program. It measures this node's GPUs and prints JSON lines.
// `sdcwatch health` starts it and judges them.
//
//   sdcwatch-probe list
//   sdcwatch-probe node quick|full MIB [TEST_TO_LEAVE_OUT...]    MIB 0 means all free memory
//   sdcwatch-probe sweep MIB [SIDE FOLDER]                      ~SIDE is 0 or 1 of a pair of nodes

#include <algorithm>
#include <atomic>
#include <functional>
#include <sdcwatch/cuda/detail/identity.cuh>

#include "arithmetic.cuh"
#include "gemm.cuh"
#include "sweep.cuh"

namespace sdcwatch::probe {
namespace {

using Strings = std::vector<std::string>;

/// Prints a `device` line for each GPU, and returns them all.
std::vector<GpuUnderTest> list_gpus() {
  int count = 0;
  check(cudaGetDeviceCount(&count));
  std::vector<GpuUnderTest> gpus;
  for (int index = 0; index < count; ++index) {
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, index));
    gpus.push_back({index, properties.multiProcessorCount, detail::uuid_of(properties)});
    gpus.back().print_line(
        "device", fmt::format(R"("model":{},"sms":{})", quoted(properties.name), gpus.back().sms));
  }
  return gpus;
}

/// Tests all GPUs at once, with a thread each, and then the copies between them. A `mib` under
/// 1,024 shortens the arithmetic tests too.
void test_node(const std::vector<GpuUnderTest>& gpus, bool is_full, std::uint64_t mib,
               const Strings& ignored) {
  const std::uint64_t bytes = mib == 0 ? ~0ULL : mib << 20;
  const int scale = static_cast<int>(mib == 0 ? 1024 : std::min<std::uint64_t>(mib, 1024));
  const int size = 128 * static_cast<int>(std::sqrt(scale));
  const int rounds = is_full ? 2 + scale / 2 : 1 + scale / 128;
  const auto is_wanted = [&](const char* test) {
    return std::count(ignored.begin(), ignored.end(), test) == 0;
  };
  std::atomic<bool> all_healthy = true;
  const auto test_gpu = [&](const GpuUnderTest& gpu) {
    const std::pair<const char*, std::function<std::string()>> tests[] = {
        {"memory", [&] { return test_memory(gpu, bytes, (rounds + 8) / 9); }},
        {"arithmetic", [&] { return test_arithmetic(gpu, 32 * scale, rounds); }},
        {"tensor_cores", [&] { return test_tensor_cores(gpu, 32 * scale, rounds); }},
        {"gemm", [&] { return test_gemm(gpu, size, 2 * rounds); }}};
    for (const auto& [test, body] : tests) {
      if (!is_wanted(test)) continue;
      gpu.print_line(test, R"("begun":true)");
      if (gpu.run_test(test, "", body)) continue;
      all_healthy = false;
      return;
    }
  };
  std::vector<std::thread> threads;
  threads.reserve(gpus.size());
  for (const GpuUnderTest& gpu : gpus) threads.emplace_back(test_gpu, std::cref(gpu));
  for (std::thread& thread : threads) thread.join();
  for (const GpuUnderTest& from : gpus) {
    for (const GpuUnderTest& to : gpus) {
      if (&to == &from || !all_healthy || !is_wanted("peers")) continue;
      from.run_test("peers", fmt::format(R"("to":"{}",)", to.uuid),
                    [&] { return test_pair(from, to, bytes); });
    }
  }
}

int run(const Strings& words) {
  if (words.size() == 1 && words[0] == "list") {
    list_gpus();
  } else if (words.size() >= 3 && words[0] == "node") {
    test_node(list_gpus(), words[1] == "full", std::stoull(words[2]),
              {words.begin() + 3, words.end()});
  } else if ((words.size() == 2 || words.size() == 4) && words[0] == "sweep") {
    const std::vector<GpuUnderTest> gpus = list_gpus();
    const bool is_paired = words.size() == 4;
    std::unique_ptr<AllReduceSweep> sweep;
    gpus.at(0).run_test("sweep", "", [&] {
      sweep = std::make_unique<AllReduceSweep>(gpus, std::stoull(words[1]) << 20,
                                               is_paired ? std::stoi(words[2]) : 0,
                                               is_paired ? words[3] : "");
      sweep->run();
      return std::string(R"("done":true)");
    });
    std::_Exit(0);  // After a failure, freeing memory would wait for collectives that never end.
  } else {
    throw std::invalid_argument("sdcwatch health starts this program");
  }
  return 0;
}

}  // namespace
}  // namespace sdcwatch::probe

int main(int argc, char** argv) try {
  return sdcwatch::probe::run({argv + 1, argv + argc});
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
