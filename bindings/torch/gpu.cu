#include <map>
#include <sdcwatch/cuda/detail/gpu.cuh>

#include "gpu.hpp"
#include "unpack.hpp"

namespace sdcwatch::pytorch {
namespace {

__global__ void unpack_kernel(const Summary* summaries, std::uint64_t count, double* reals,
                              std::int64_t* counts) {
  const std::uint64_t i = std::uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) unpack(summaries[i], reals + i * kReals, counts + i * kCounts);
}

/// Made at first use and never freed, since a graph may replay its scans until the process ends.
detail::Launcher& launcher_of(int device) {
  static std::mutex mutex;
  static auto& launchers = *new std::map<int, detail::Launcher>();
  const std::lock_guard lock(mutex);
  const auto found = launchers.find(device);
  if (found != launchers.end()) return found->second;
  return launchers.try_emplace(device, detail::SetUp(device), device).first->second;
}

}  // namespace

bool built_with_cuda() noexcept { return true; }

std::shared_ptr<detail::Device> open_gpu(int device, std::uint64_t ring_records,
                                         std::uint64_t first_step) {
  return detail::Gpu::open(device, ring_records, first_step);
}

Stream new_stream(int device) {
  const detail::DeviceGuard guard(device);
  cudaStream_t stream = nullptr;
  detail::checked("create a stream",
                  [&] { return cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking); });
  return stream;
}

void scan_on_gpu(int device, std::span<const detail::Request> requests, Summary* results,
                 Stream stream) {
  detail::ScanLaunch launch{};
  launch.results = results;
  launcher_of(device).scan(launch, requests, stream);
}

void unpack_on_gpu(int device, const Summary* summaries, std::uint64_t count, double* reals,
                   std::int64_t* counts, Stream stream) {
  if (count == 0) return;
  constexpr unsigned kThreads = 64;
  const detail::DeviceGuard guard(device);
  void* arguments[] = {static_cast<void*>(&summaries), &count, static_cast<void*>(&reals),
                       static_cast<void*>(&counts)};
  detail::checked("unpack the summaries", [&] {
    return cudaLaunchKernel(unpack_kernel, static_cast<unsigned>(detail::ceil_div(count, kThreads)),
                            kThreads, arguments, 0, stream);
  });
}

}  // namespace sdcwatch::pytorch
