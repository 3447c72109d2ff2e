#pragma once

// The probe's GEMM test. Every GPU computes the same products with cuBLAS, whose kernels training
// uses too.

#include <cublas_v2.h>

#include <memory>

#include "support.cuh"

namespace sdcwatch::probe {

/// Fills words of one fp32 value, or of two 16-bit values. The bits in `random` (signs and
/// mantissas) are pseudo-random, and `fixed` gives the exponents.
__global__ void write_operands(std::uint32_t* words, std::uint64_t count, std::uint32_t random,
                               std::uint32_t fixed) {
  for_each_index(count, [&](std::uint64_t i) {
    words[i] = (static_cast<std::uint32_t>(mix_bits(i) >> 32) & random) | fixed;
  });
}

__global__ void count_differing(const std::uint32_t* first, const std::uint32_t* second,
                                std::uint64_t count, unsigned long long* differing) {
  for_each_index(count, [&](std::uint64_t i) {
    if (first[i] != second[i]) atomicAdd(differing, 1);
  });
}

/// Repeats a square product in bf16, fp16 and fp32. Returns the number of words that differed
/// between runs, and a digest of the results for comparing GPUs.
inline std::string test_gemm(const GpuUnderTest& gpu, int size, int rounds) {
  struct Type {
    cudaDataType type;
    std::uint32_t random;
    std::uint32_t fixed;
  };
  const auto check_status = [](cublasStatus_t status) {
    check(cudaDeviceSynchronize());
    if (status != CUBLAS_STATUS_SUCCESS)
      throw TestUnavailable(fmt::format("cuBLAS gave status {}", static_cast<int>(status)));
  };
  cublasHandle_t handle = nullptr;
  check_status(cublasCreate(&handle));
  const std::shared_ptr<cublasContext> owner(handle, cublasDestroy);
  const std::uint64_t count = static_cast<std::uint64_t>(size) * size;
  const DeviceArray<std::uint32_t> operands(2 * count);
  const DeviceArray<std::uint32_t> first(count);
  const DeviceArray<std::uint32_t> again(count);
  const DeviceArray<unsigned long long> differing(std::vector<unsigned long long>(1));
  const float one = 1;
  const float zero = 0;
  std::uint64_t digest = 0;
  for (const Type type :
       {Type{CUDA_R_16BF, 0x807f'807f, 0x3f80'3f80}, Type{CUDA_R_16F, 0x83ff'83ff, 0x3c00'3c00},
        Type{CUDA_R_32F, 0x807f'ffff, 0x3f80'0000}}) {
    write_operands<<<blocks_for(2 * count, gpu), kThreads>>>(operands.get(), 2 * count, type.random,
                                                             type.fixed);
    for (int round = 0; round <= rounds; ++round) {
      // A result in fp32 keeps the last bits, which rounding to 16 would hide.
      check_status(cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, size, size, size, &one,
                                operands.get(), type.type, size, operands.get() + count, type.type,
                                size, &zero, (round == 0 ? first : again).get(), CUDA_R_32F, size,
                                CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
      if (round != 0)
        count_differing<<<blocks_for(count, gpu), kThreads>>>(first.get(), again.get(), count,
                                                              differing.get());
    }
    for (const std::uint32_t word : first.read()) digest = mix_bits(digest + word);
  }
  return fmt::format(R"("digest":"{:016x}","differing":{})", digest, differing.read()[0]);
}

}  // namespace sdcwatch::probe
