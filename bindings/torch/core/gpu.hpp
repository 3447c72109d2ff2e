#pragma once

// All that the extension needs of CUDA. nvcc sees no torch header, and the rest calls no CUDA
// function. gpu.cu implements it, and no_gpu.cpp stands in where the wheel was built without a
// toolkit.

#include <sdcwatch/faults/faults.hpp>
#include <sdcwatch/verify/detail/check/executor.hpp>

namespace sdcwatch::pytorch {

bool built_with_cuda() noexcept;

std::shared_ptr<detail::Device> open_gpu(int device, std::uint64_t ring_records,
                                         std::uint64_t first_step);

std::unique_ptr<detail::Executor> executor_on_gpu(int device);

std::unique_ptr<detail::SmSets> sets_of_sms(int device, unsigned least_sms);

struct BackupPiece {
  const void* from;
  std::uint64_t offset;  ///< In the backup, and a multiple of 16.
  std::uint64_t bytes;
};

/// Room on the host for a copy of some of a GPU's memory. It takes no pages until it is written.
class BackupMemory {
 public:
  virtual ~BackupMemory() = default;
  /// Queues a copy that is made only if `step` is the last with a NaN, and the copy held, if any,
  /// is of a step before `free_before`.
  virtual void copy_if_non_finite(std::uint64_t step, std::uint64_t free_before, Stream stream) = 0;
  [[nodiscard]] virtual std::optional<std::uint64_t> held_step() const noexcept = 0;
  [[nodiscard]] virtual std::byte* data() const noexcept = 0;
};

/// `non_finite_step` is from `Device`. Throws if the GPU cannot share memory with the host.
std::shared_ptr<BackupMemory> open_backup(int device, std::span<const BackupPiece> pieces,
                                          std::uint64_t bytes,
                                          const std::uint64_t* non_finite_step);

/// Has the cuBLAS shim hand its calls over, each after `before()`. False if it is not there to see
/// them.
bool hook_shim(void (*before)() noexcept) noexcept;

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
