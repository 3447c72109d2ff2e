#pragma once

// Where the cuBLAS shim and the extension meet. Each hook gets the real function first.

#include <cublasLt.h>

#include <atomic>

namespace sdcwatch::preload {

using LtMatmul = decltype(::cublasLtMatmul);
using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);

template <class Function>
struct HookOf;
template <class... Arguments>
struct HookOf<cublasStatus_t(Arguments...)> {
  using Type = cublasStatus_t(cublasStatus_t (*)(Arguments...), Arguments...);
};

struct GemmHooks {
  std::atomic<HookOf<LtMatmul>::Type*> lt_matmul;
  std::atomic<HookOf<GemmEx>::Type*> gemm_ex;
};

}  // namespace sdcwatch::preload
