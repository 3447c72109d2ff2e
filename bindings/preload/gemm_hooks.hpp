#pragma once

// The interface between the cuBLAS shim and the PyTorch extension.

#include <cublasLt.h>

#include <atomic>

namespace sdcwatch::preload {

using LtMatmul = decltype(::cublasLtMatmul);
using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                              const void*, const void*, cudaDataType, int, const void*,
                              cudaDataType, int, const void*, void*, cudaDataType, int,
                              cublasComputeType_t, cublasGemmAlgo_t);

/// The type of a hook for `Function`. A hook takes the real function, and then that function's
/// arguments.
template <class Function>
struct HookOf;
template <class... Arguments>
struct HookOf<cublasStatus_t(Arguments...)> {
  using Type = cublasStatus_t(cublasStatus_t (*)(Arguments...), Arguments...);
};

/// The shim exports one of these, and the extension sets its hooks. While a hook is null, calls go
/// straight to cuBLAS.
struct GemmHooks {
  std::atomic<HookOf<LtMatmul>::Type*> lt_matmul;
  std::atomic<HookOf<GemmEx>::Type*> gemm_ex;
};

}  // namespace sdcwatch::preload
