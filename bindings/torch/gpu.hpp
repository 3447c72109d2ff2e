#pragma once

// All that the extension needs of CUDA. nvcc sees no torch header, and the rest sees no CUDA one.
// gpu.cu implements it, and no_gpu.cpp stands in where there is no toolkit or no CUDA torch.

#include <sdcwatch/faults/faults.hpp>
#include <sdcwatch/verify/detail/executor.hpp>

namespace sdcwatch::pytorch {

bool built_with_cuda() noexcept;

std::shared_ptr<detail::Device> open_gpu(int device, std::uint64_t ring_records,
                                         std::uint64_t first_step);

std::unique_ptr<detail::Executor> executor_on_gpu(int device);

/// Has the cuBLAS shim hand its calls over. False if it is not there to see them.
bool hook_shim() noexcept;

/// It does not wait for the default stream, and is never destroyed.
Stream new_stream(int device);

/// These are ordered in `stream`, and all that they are given is in the memory of `device`.
void scan_on_gpu(int device, std::span<const detail::Request> requests, Summary* results,
                 Stream stream);
/// Calls `unpack` for each summary.
void unpack_on_gpu(int device, const Summary* summaries, std::uint64_t count, double* reals,
                   std::int64_t* counts, Stream stream);
void strike_on_gpu(int device, faults::Strike strike, void* result, Stream stream);

}  // namespace sdcwatch::pytorch
