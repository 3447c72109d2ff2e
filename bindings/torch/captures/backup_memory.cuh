#pragma once

#include <sdcwatch/cuda/detail/runtime.cuh>
#include <sdcwatch/kernels/ring.cuh>

#include "../core/gpu.hpp"

namespace sdcwatch::pytorch {

struct BackupLaunch {
  const BackupPiece* pieces;
  std::uint64_t count;
  std::byte* to;
  const std::uint64_t* non_finite_step;
  std::uint64_t* held;  ///< One more than the step that was copied last, in mapped memory.
  std::uint64_t step;
  std::uint64_t free_before;
};

template <int kThreads = 256>
__global__ void __launch_bounds__(kThreads) backup_kernel(BackupLaunch launch) {
  if (*launch.non_finite_step != launch.step + 1) return;
  // Another block may have claimed it for this step already.
  const std::uint64_t held = detail::on_system(*launch.held).load(::cuda::memory_order_relaxed);
  if (held > launch.free_before && held != launch.step + 1) return;
  const std::uint64_t thread = std::uint64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::uint64_t threads = std::uint64_t{gridDim.x} * kThreads;
  if (thread == 0)
    detail::on_system(*launch.held).store(launch.step + 1, ::cuda::memory_order_relaxed);
  for (std::uint64_t index = 0; index < launch.count; ++index) {
    const BackupPiece piece = launch.pieces[index];
    const auto* from = static_cast<const std::byte*>(piece.from);
    std::byte* to = launch.to + piece.offset;
    const std::uint64_t words = reinterpret_cast<std::uintptr_t>(from) % sizeof(uint4) == 0
                                    ? piece.bytes / sizeof(uint4)
                                    : 0;
    for (std::uint64_t i = thread; i < words; i += threads)
      reinterpret_cast<uint4*>(to)[i] = reinterpret_cast<const uint4*>(from)[i];
    for (std::uint64_t i = words * sizeof(uint4) + thread; i < piece.bytes; i += threads)
      to[i] = from[i];
  }
}

/// It is managed memory that prefers the host, which is only addresses until the GPU writes it.
/// Pinned memory would be taken from the start. It is never freed: that waits for the whole GPU.
class ManagedBackup final : public BackupMemory {
 public:
  ManagedBackup(const detail::SetUp& set_up, int device, std::span<const BackupPiece> pieces,
                std::uint64_t bytes, const std::uint64_t* non_finite_step)
      : device_(device), pieces_(set_up.array(pieces.size(), pieces.data())), held_(1) {
    int is_shared = 0;
    detail::checked("query the GPU", [&] {
      return cudaDeviceGetAttribute(&is_shared, cudaDevAttrConcurrentManagedAccess, device);
    });
    if (is_shared == 0) throw Error("the GPU cannot share managed memory with the host");
    cudaFuncAttributes attributes{};
    detail::checked("load the kernel that saves the weights",
                    [&] { return cudaFuncGetAttributes(&attributes, backup_kernel<>); });
    std::byte* data = nullptr;
    detail::checked("reserve managed memory", [&] { return cudaMallocManaged(&data, bytes); });
    detail::checked("keep managed memory on the host", [&] {
#if CUDART_VERSION >= 13000
      const cudaMemLocation host{cudaMemLocationTypeHost, 0};
#else
      const int host = cudaCpuDeviceId;
#endif
      return cudaMemAdvise(data, bytes, cudaMemAdviseSetPreferredLocation, host);
    });
    launch_ = {pieces_.get(), pieces.size(), data, non_finite_step, held_.on_device(), 0, 0};
  }

  void copy_if_non_finite(std::uint64_t step, std::uint64_t free_before, Stream stream) override {
    constexpr unsigned kBlocks = 32;  // Enough to fill a PCIe link.
    const detail::DeviceGuard guard(device_);
    BackupLaunch launch = launch_;
    launch.step = step;
    launch.free_before = free_before;
    void* arguments[] = {&launch};
    detail::launch_kernel("launch the kernel that saves the weights", backup_kernel<>, kBlocks, 256,
                          arguments, stream);
  }

  [[nodiscard]] std::optional<std::uint64_t> held_step() const noexcept override {
    const std::uint64_t held = std::atomic_ref(*held_.on_host()).load(std::memory_order_relaxed);
    return held == 0 ? std::nullopt : std::optional(held - 1);
  }

  [[nodiscard]] std::byte* data() const noexcept override { return launch_.to; }

 private:
  int device_;
  detail::SetUp::Array<BackupPiece> pieces_;
  detail::Mapped<std::uint64_t> held_;
  BackupLaunch launch_{};
};

}  // namespace sdcwatch::pytorch
