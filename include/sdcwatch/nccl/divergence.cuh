#pragma once

// Measures exactly how the replicas of a tensor differ, where a finding gives only an estimate from
// sketches.

#include <sdcwatch/cuda/detail/runtime.cuh>
#include <sdcwatch/kernels/difference.cuh>
#include <sdcwatch/nccl/nccl.hpp>
#include <sdcwatch/scan/summary.hpp>

namespace sdcwatch::nccl {

/// Every rank must pass the same options.
struct DivergenceOptions {
  int reference = 0;  ///< The rank, within the communicator, that the others compare with.
  std::uint64_t chunk_bytes = 256 << 10;  ///< A multiple of 16.
  /// How much of the reference's tensor is held in GPU memory at a time. Each chunk of it takes 128
  /// bytes more.
  std::uint64_t scratch_bytes = 64 << 20;
  /// If not empty, the monitor also records the tensor as a replica with this name, and the
  /// distance.
  std::string_view name{};
};

/// How one rank's tensor differs from the reference's.
struct Divergence {
  struct Chunk {
    std::uint64_t first_element = 0;
    std::uint64_t differing = 0;  ///< Elements whose bits differ.
    double l2 = 0;
  };

  /// NaN if integers differ, or if a differing element is NaN or Inf on either side.
  double l2 = 0;
  std::uint64_t differing = 0;
  std::vector<Chunk> chunks;  ///< The chunks that differ, in order.
};

}  // namespace sdcwatch::nccl

namespace sdcwatch::detail {

/// An unrecorded broadcast. On a non-blocking communicator, it waits until NCCL has queued the
/// work.
inline void broadcast_bytes(const void* from, void* to, std::uint64_t bytes, int root,
                            ncclComm_t comm, cudaStream_t stream) {
  ncclResult_t result =
      SDCWATCH_DETAIL_NCCL(ncclBroadcast)(from, to, bytes, ncclUint8, root, comm, stream);
  while (result == ncclInProgress) {
    std::this_thread::yield();
    const ncclResult_t polled = SDCWATCH_DETAIL_NCCL(ncclCommGetAsyncError)(comm, &result);
    if (polled != ncclSuccess) result = polled;
  }
  if (result != ncclSuccess) {
    throw Error(fmt::format("cannot broadcast the reference: {}",
                            SDCWATCH_DETAIL_NCCL(ncclGetErrorString)(result)));
  }
}

inline double l2_of_differences(const Totals& totals) noexcept {
  return totals.nan_count != 0 ? std::numeric_limits<double>::quiet_NaN() : l2_norm(totals.moments);
}

/// Records the tensor and its distance, if the communicator's GPU has a monitor.
inline void record_divergence(const Tensor& tensor, const nccl::Divergence& divergence,
                              const nccl::DivergenceOptions& options, ncclComm_t comm,
                              cudaStream_t stream) {
  const auto watched = NcclHook::get().group_of(comm);
  Recorder* recorder = watched.first.get();
  if (recorder == nullptr) return;
  recorder->guarded([&] {
    recorder->tensors().record(options.name, tensor, Role::kReplica, watched.second, stream);
    // The distance's record makes the log flush at once, so the digest must be in the ring before
    // it.
    checked("record the replica", [&] { return cudaStreamSynchronize(stream); });
    Record record{
        recorder->tensors().label(options.name, Kind::kDistance, tensor.dtype, watched.second),
        divergence.l2,
        0,
        {}};
    record.label.peer = static_cast<std::uint32_t>(options.reference);
    record.result.totals.count = divergence.differing;
    recorder->shared().ring.try_push(record);
  });
}

}  // namespace sdcwatch::detail

namespace sdcwatch::nccl {

/// Computes, on the GPU, the exact L2 distance between this rank's tensor and the reference rank's.
///
/// Unlike the hooks, this is a collective: every rank must call it, outside any NCCL group. It
/// waits for `stream`, and throws `Error` on failure.
[[nodiscard]] inline Divergence exact_divergence(const Tensor& tensor, ncclComm_t comm,
                                                 cudaStream_t stream,
                                                 const DivergenceOptions& options = {}) {
  using detail::checked;
  const std::uint64_t chunk_bytes = options.chunk_bytes;
  if (chunk_bytes == 0 || chunk_bytes % 16 != 0 || chunk_bytes > options.scratch_bytes) {
    throw ConfigError(
        fmt::format("chunk_bytes must be a multiple of 16 from 16 to scratch_bytes ({}), but is {}",
                    options.scratch_bytes, chunk_bytes));
  }
  int device = 0;
  if (SDCWATCH_DETAIL_NCCL(ncclCommCuDevice)(comm, &device) != ncclSuccess) {
    throw ConfigError("exact_divergence needs a communicator that is ready");
  }
  const detail::DeviceGuard guard(device);
  if (stream == nullptr) stream = cudaStreamLegacy;
  const std::uint64_t size = tensor.size_bytes();
  const std::uint64_t chunks = std::clamp<std::uint64_t>(
      detail::ceil_div(size, chunk_bytes), 1,
      std::min<std::uint64_t>(options.scratch_bytes / chunk_bytes, 1 << 16));
  const std::uint64_t window = chunks * chunk_bytes;

  // Loads the kernel now. Loading it after the broadcast was queued would wait for the peers, while
  // holding a lock that they may need.
  cudaFuncAttributes attributes{};
  checked("load the kernel",
          [&] { return cudaFuncGetAttributes(&attributes, detail::difference_kernel<256>); });
  std::byte* scratch = nullptr;
  checked("allocate scratch memory", [&] {
    return cudaMallocAsync(&scratch, window + chunks * sizeof(detail::Totals), stream);
  });
  const auto release = [stream](std::byte* memory) { cudaFreeAsync(memory, stream); };
  const std::unique_ptr<std::byte, decltype(release)> owned(scratch, release);
  auto* on_device = reinterpret_cast<detail::Totals*>(scratch + window);

  Divergence divergence;
  detail::Totals total{};
  std::vector<detail::Totals> found;
  for (std::uint64_t at = 0; at < size; at += window) {
    const std::byte* mine = static_cast<const std::byte*>(tensor.data) + at;
    const std::uint64_t bytes = std::min(window, size - at);
    found.resize(detail::ceil_div(bytes, chunk_bytes));
    detail::broadcast_bytes(mine, scratch, bytes, options.reference, comm, stream);
    checked("compare the replicas", [&] {
      cudaLaunchConfig_t shape{static_cast<unsigned>(found.size()), 256, 0, stream, nullptr, 0};
      return cudaLaunchKernelEx(&shape, detail::difference_kernel<256>, mine, scratch, bytes,
                                chunk_bytes, tensor.dtype, on_device);
    });
    checked("fetch the differences", [&] {
      return cudaMemcpyAsync(found.data(), on_device, found.size() * sizeof(found[0]),
                             cudaMemcpyDeviceToHost, stream);
    });
    checked("compare the replicas", [&] { return cudaStreamSynchronize(stream); });
    for (std::size_t i = 0; i < found.size(); ++i) {
      if (found[i].count == 0) continue;
      total.merge(found[i]);
      divergence.chunks.push_back({(at + i * chunk_bytes) / detail::size_of(tensor.dtype),
                                   found[i].count, detail::l2_of_differences(found[i])});
    }
  }
  divergence.l2 = detail::l2_of_differences(total);
  divergence.differing = total.count;
  if (!options.name.empty()) detail::record_divergence(tensor, divergence, options, comm, stream);
  return divergence;
}

}  // namespace sdcwatch::nccl
