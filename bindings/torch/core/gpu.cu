// This file is compiled with the wheel, and the rest with torch's own fmt. The two must not mix.
#ifndef FMT_BEGIN_NAMESPACE
#define FMT_BEGIN_NAMESPACE \
  namespace fmt {           \
  inline namespace for_gpu {
#define FMT_END_NAMESPACE \
  }                       \
  }
#endif

#include <map>
#include <sdcwatch/cuda/detail/gpu.cuh>
#include <sdcwatch/cuda/detail/gpu_executor.cuh>

#include "../captures/backup_memory.cuh"
#include "../scan/unpack.hpp"
#include "gpu.hpp"
#ifdef SDCWATCH_WITH_GEMM_SHIM
#include "../verify/cublas_shim.hpp"
#endif

namespace sdcwatch::pytorch {
namespace {

__global__ void unpack_kernel(const Summary* summaries, std::uint64_t count, double* reals,
                              std::int64_t* counts) {
  const std::uint64_t i = std::uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < count) unpack(summaries[i], reals + i * kReals, counts + i * kCounts);
}

__global__ void strike_kernel(faults::Strike strike, void* result) {
  const std::uint64_t i = std::uint64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  if (i < strike.size()) strike.apply(result, i);
}

template <class... Arguments>
void launch_for_each(void (*kernel)(Arguments...), std::uint64_t count, int device, Stream stream,
                     std::type_identity_t<Arguments>... arguments) {
  if (count == 0) return;
  constexpr unsigned kThreads = 64;
  const detail::DeviceGuard guard(device);
  void* addresses[] = {static_cast<void*>(&arguments)...};
  detail::launch_kernel("launch a kernel", kernel, detail::ceil_div(count, kThreads), kThreads,
                        addresses, stream);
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

std::unique_ptr<detail::Executor> executor_on_gpu(int device) {
  return std::make_unique<detail::GpuExecutor>(device);
}

std::unique_ptr<detail::SmSets> sets_of_sms(int device, unsigned least_sms) {
  return detail::split_gpu(device, least_sms);
}

std::shared_ptr<BackupMemory> open_backup(int device, std::span<const BackupPiece> pieces,
                                          std::uint64_t bytes,
                                          const std::uint64_t* non_finite_step) {
  auto* memory = new ManagedBackup(detail::SetUp(device), device, pieces, bytes, non_finite_step);
  return {memory, [](BackupMemory* /*kept*/) {}};
}

bool hook_shim([[maybe_unused]] void (*before)() noexcept) noexcept {
#ifdef SDCWATCH_WITH_GEMM_SHIM
  before_gemm = before;
  return set_gemm_hooks();
#else
  return false;
#endif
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
  launch_for_each(unpack_kernel, count, device, stream, summaries, count, reals, counts);
}

void strike_on_gpu(int device, faults::Strike strike, void* result, Stream stream) {
  launch_for_each(strike_kernel, strike.size(), device, stream, strike, result);
}

}  // namespace sdcwatch::pytorch
