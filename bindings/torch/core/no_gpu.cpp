#include <sdcwatch/error.hpp>

#include "gpu.hpp"

namespace sdcwatch::pytorch {
namespace {

[[noreturn]] void refuse() {
  throw Error(
      "this sdcwatch was built without CUDA, and cannot read a GPU's tensors; install it again "
      "with nvcc on the PATH");
}

}  // namespace

bool built_with_cuda() noexcept { return false; }

std::shared_ptr<detail::Device> open_gpu(int /*device*/, std::uint64_t /*ring_records*/,
                                         std::uint64_t /*first_step*/) {
  refuse();
}

std::unique_ptr<detail::Executor> executor_on_gpu(int /*device*/) { refuse(); }

std::unique_ptr<detail::SmSets> sets_of_sms(int /*device*/, unsigned /*least_sms*/) { refuse(); }

std::shared_ptr<BackupMemory> open_backup(int /*device*/, std::span<const BackupPiece> /*pieces*/,
                                          std::uint64_t /*bytes*/,
                                          const std::uint64_t* /*non_finite_step*/) {
  refuse();
}

bool hook_shim(void (* /*before*/)() noexcept) noexcept { return false; }

void strike_on_gpu(int /*device*/, faults::Strike /*strike*/, void* /*result*/, Stream /*stream*/) {
  refuse();
}

Stream new_stream(int /*device*/) { refuse(); }

void scan_on_gpu(int /*device*/, std::span<const detail::Request> /*requests*/,
                 Summary* /*results*/, Stream /*stream*/) {
  refuse();
}

void unpack_on_gpu(int /*device*/, const Summary* /*summaries*/, std::uint64_t /*count*/,
                   double* /*reals*/, std::int64_t* /*counts*/, Stream /*stream*/) {
  refuse();
}

}  // namespace sdcwatch::pytorch
