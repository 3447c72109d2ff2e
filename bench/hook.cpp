// What a wrapped all-reduce costs the host, beside the bare call. NCCL and the GPU are stubs that
// return at once, so this leaves out the two launches and the CUDA queries that go with them.

#include <nccl.h>

namespace stub {
// NOLINTBEGIN(readability-identifier-naming): NCCL's names.
[[gnu::noinline]] inline ncclResult_t ncclAllReduce(const void*, void*, size_t, ncclDataType_t,
                                                    ncclRedOp_t, ncclComm_t, cudaStream_t) {
  asm volatile("");
  return ncclSuccess;
}
inline ncclResult_t ncclCommCuDevice(ncclComm_t, int* device) { return *device = 0, ncclSuccess; }
inline ncclResult_t ncclCommUserRank(ncclComm_t, int* rank) { return *rank = 0, ncclSuccess; }
inline ncclResult_t ncclCommCount(ncclComm_t, int* count) { return *count = 8, ncclSuccess; }
// NOLINTEND(readability-identifier-naming)
}  // namespace stub

#define SDCWATCH_DETAIL_NCCL(name) stub::name
#include <sdcwatch/nccl/detail/hook.hpp>

#include "../tests/support/folder.hpp"
#include "timing.hpp"

namespace {

using namespace sdcwatch;
using namespace sdcwatch::detail;

struct StubGpu final : Device {
  [[nodiscard]] std::string uuid() const override { return ""; }
  [[nodiscard]] std::string pci_address() const override { return ""; }
  [[nodiscard]] std::string model() const override { return ""; }
  [[nodiscard]] RingView ring() const override { return unused.view(); }
  [[nodiscard]] bool reaches(const void*) const override { return true; }
  [[nodiscard]] bool is_capturing_graph(Stream) const override { return false; }
  void scan(std::span<const Request> requests, Stream, sdcwatch::Summary*) override {
    scans += requests.size();
  }
  const DeviceList* upload(std::span<const Request>) override { return nullptr; }
  void scan(const DeviceList&, const Label&, Stream) override {}
  void end_step(std::uint64_t, Stream) override {}
  [[nodiscard]] const std::uint64_t* non_finite_step() const noexcept override { return nullptr; }
  [[nodiscard]] bool counts_steps() const noexcept override { return false; }
  [[nodiscard]] bool has_graphs() const noexcept override { return false; }
  [[nodiscard]] bool was_reset() const override { return false; }
  [[nodiscard]] std::uint64_t unfinished() const noexcept override { return 0; }

  HostRing unused{1};
  std::uint64_t scans = 0;
};

}  // namespace

int main() try {
  constexpr int kCalls = 200'000;
  const test::TempFolder folder;
  const auto gpu = std::make_shared<StubGpu>();
  const auto recorder = std::make_shared<Recorder>(
      Config{.out = folder.path, .rank = 0, .world_size = 8}, gpu, CostModel::gpu());
  process_wide<MonitorRegistry>().set(0, recorder);
  float buffer[256] = {};
  auto* comm = reinterpret_cast<ncclComm_t>(buffer);
  NcclHook::get().communicators.created(comm, {});

  const auto bare = [&] {
    return stub::ncclAllReduce(buffer, buffer, 256, ncclFloat, ncclSum, comm, nullptr);
  };
  const auto wrapped = [&] {
    for (int call = 1; call <= kCalls; ++call) {
      NcclHook::collective({Operation::kAllReduce, buffer, buffer, 256, ncclFloat, comm, nullptr},
                           bare);
      if (call % 100 == 0) recorder->end_step(nullptr);
    }
  };
  const auto unwrapped = [&] {
    for (int call = 0; call < kCalls; ++call) bare();
  };
  const auto result = bench::compare(
      9, [&] { return bench::seconds(wrapped); }, [&] { return bench::seconds(unwrapped); });
  recorder->close();
  fmt::print("hooked all-reduce: {:.0f} ns on the host, {} scans each   bare call {:.0f} ns\n",
             1e9 * result.subject_seconds / kCalls, gpu->scans / 10 / kCalls,
             1e9 * result.baseline_seconds / kCalls);
} catch (const std::exception& error) {
  return bench::fail(error);
}
