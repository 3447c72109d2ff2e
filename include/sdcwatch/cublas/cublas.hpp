#pragma once

// Wrappers for cuBLAS's GEMMs, with the same arguments and results. The current GPU's
// `cuda::Verifier` checks a sample of the calls, and without a verifier they only forward the call.

#include <sdcwatch/cublas/detail/gemm_ex.hpp>

namespace sdcwatch::detail {

/// The functions of the cuBLAS that the program links.
inline Blas linked_blas() noexcept {
  return {cublasGemmEx,       cublasGemmStridedBatchedEx, cublasCreate_v2,
          cublasGetStream_v2, cublasSetStream_v2,         cublasGetMathMode,
          cublasSetMathMode,  cublasGetPointerMode_v2,    cublasGetAtomicsMode};
}

}  // namespace sdcwatch::detail

namespace sdcwatch::cublas {

inline cublasStatus_t gemm_ex(cublasHandle_t handle, cublasOperation_t transa,
                              cublasOperation_t transb, int m, int n, int k, const void* alpha,
                              const void* a, cudaDataType a_type, int lda, const void* b,
                              cudaDataType b_type, int ldb, const void* beta, void* c,
                              cudaDataType c_type, int ldc, cublasComputeType_t compute,
                              cublasGemmAlgo_t algorithm) noexcept {
  return detail::GemmExCall(detail::linked_blas(), {handle,
                                                    m,
                                                    n,
                                                    k,
                                                    alpha,
                                                    beta,
                                                    {a, a_type, lda, 0, transa},
                                                    {b, b_type, ldb, 0, transb},
                                                    {c, c_type, ldc},
                                                    compute,
                                                    algorithm})
      .watch();
}

inline cublasStatus_t gemm_strided_batched_ex(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType a_type, int lda, long long a_stride,
    const void* b, cudaDataType b_type, int ldb, long long b_stride, const void* beta, void* c,
    cudaDataType c_type, int ldc, long long c_stride, int batches, cublasComputeType_t compute,
    cublasGemmAlgo_t algorithm) noexcept {
  return detail::GemmExCall(detail::linked_blas(), {handle,
                                                    m,
                                                    n,
                                                    k,
                                                    alpha,
                                                    beta,
                                                    {a, a_type, lda, a_stride, transa},
                                                    {b, b_type, ldb, b_stride, transb},
                                                    {c, c_type, ldc, c_stride},
                                                    compute,
                                                    algorithm,
                                                    batches})
      .watch();
}

}  // namespace sdcwatch::cublas
