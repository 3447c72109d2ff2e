#pragma once

// A wrapper for cublasLtMatmul, with the same arguments and result. The current GPU's
// `cuda::Verifier` checks a sample of the calls, and without a verifier it only forwards the call.

#include <sdcwatch/cublas/detail/lt_matmul.hpp>

namespace sdcwatch::detail {

/// The functions of the cuBLASLt that the program links.
inline Lt linked_lt() noexcept {
  return {cublasLtMatmul,
          cublasLtGetVersion,
          cublasLtCreate,
          cublasLtMatmulDescCreate,
          cublasLtMatmulDescDestroy,
          cublasLtMatmulDescGetAttribute,
          cublasLtMatmulDescSetAttribute,
          cublasLtMatrixLayoutCreate,
          cublasLtMatrixLayoutDestroy,
          cublasLtMatrixLayoutGetAttribute,
          cublasLtMatrixLayoutSetAttribute};
}

}  // namespace sdcwatch::detail

namespace sdcwatch::cublas {

inline cublasStatus_t lt_matmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                                const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                                const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                                const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                                cublasLtMatrixLayout_t d_layout,
                                const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                                std::size_t workspace_bytes, cudaStream_t stream) noexcept {
  return detail::LtCall(detail::linked_lt(),
                        {handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d,
                         d_layout, algorithm, workspace, workspace_bytes, stream})
      .watch();
}

}  // namespace sdcwatch::cublas
