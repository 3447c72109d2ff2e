#pragma once

// Checks the GEMMs that the cuBLAS shim passes on: those of libraries that go past torch's ops.

#include <sdcwatch/cublas/detail/gemm_ex.hpp>
#include <sdcwatch/cublas/detail/lt_matmul.hpp>

#include "../../preload/gemm_hooks.hpp"

namespace sdcwatch::pytorch {

inline void (*before_gemm)() noexcept = nullptr;

/// The other functions of the library that has `real`. A process may hold two versions of it.
class LibraryOf {
 public:
  explicit LibraryOf(void* real) noexcept {
    Dl_info owner{};
    if (dladdr(real, &owner) != 0) handle_ = dlopen(owner.dli_fname, RTLD_LAZY | RTLD_NOLOAD);
  }

  template <class Function>
  void find(Function*& function, const char* name) noexcept {
    function = reinterpret_cast<Function*>(handle_ != nullptr ? dlsym(handle_, name) : nullptr);
    is_whole = is_whole && function != nullptr;
  }

  bool is_whole = true;

 private:
  void* handle_ = nullptr;
};

inline cublasStatus_t hook_lt_matmul(preload::LtMatmul* real, cublasLtHandle_t handle,
                                     cublasLtMatmulDesc_t operation, const void* alpha,
                                     const void* a, cublasLtMatrixLayout_t a_layout, const void* b,
                                     cublasLtMatrixLayout_t b_layout, const void* beta,
                                     const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                                     cublasLtMatrixLayout_t d_layout,
                                     const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                                     std::size_t workspace_bytes, cudaStream_t stream) noexcept {
  before_gemm();
  static thread_local detail::Lt lt{};
  static thread_local bool is_whole = false;
  if (std::exchange(lt.matmul, real) != real) {
    LibraryOf library(reinterpret_cast<void*>(real));
    library.find(lt.version, "cublasLtGetVersion");
    library.find(lt.create, "cublasLtCreate");
    library.find(lt.create_operation, "cublasLtMatmulDescCreate");
    library.find(lt.destroy_operation, "cublasLtMatmulDescDestroy");
    library.find(lt.get_operation, "cublasLtMatmulDescGetAttribute");
    library.find(lt.set_operation, "cublasLtMatmulDescSetAttribute");
    library.find(lt.create_layout, "cublasLtMatrixLayoutCreate");
    library.find(lt.destroy_layout, "cublasLtMatrixLayoutDestroy");
    library.find(lt.get_layout, "cublasLtMatrixLayoutGetAttribute");
    library.find(lt.set_layout, "cublasLtMatrixLayoutSetAttribute");
    is_whole = library.is_whole;
  }
  const detail::LtArguments arguments{
      handle, operation, alpha, a,        a_layout,  b,         b_layout,        beta,
      c,      c_layout,  d,     d_layout, algorithm, workspace, workspace_bytes, stream};
  return is_whole ? detail::LtCall(lt, arguments).watch() : arguments.launch(lt);
}

inline cublasStatus_t hook_gemm_ex(preload::GemmEx* real, cublasHandle_t handle,
                                   cublasOperation_t transa, cublasOperation_t transb, int m, int n,
                                   int k, const void* alpha, const void* a, cudaDataType a_type,
                                   int lda, const void* b, cudaDataType b_type, int ldb,
                                   const void* beta, void* c, cudaDataType c_type, int ldc,
                                   cublasComputeType_t compute,
                                   cublasGemmAlgo_t algorithm) noexcept {
  before_gemm();
  static thread_local detail::Blas blas{};
  static thread_local bool is_whole = false;
  if (std::exchange(blas.gemm, real) != real) {
    LibraryOf library(reinterpret_cast<void*>(real));
    library.find(blas.create, "cublasCreate_v2");
    library.find(blas.get_stream, "cublasGetStream_v2");
    library.find(blas.set_stream, "cublasSetStream_v2");
    library.find(blas.get_math, "cublasGetMathMode");
    library.find(blas.set_math, "cublasSetMathMode");
    library.find(blas.get_pointer_mode, "cublasGetPointerMode_v2");
    library.find(blas.get_atomics, "cublasGetAtomicsMode");
    is_whole = library.is_whole;
  }
  if (!is_whole)
    return real(handle, transa, transb, m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c,
                c_type, ldc, compute, algorithm);
  return detail::GemmExCall(blas, {handle,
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

/// False unless the shim is loaded, and comes before cuBLAS.
inline bool set_gemm_hooks() noexcept {
  auto* hooks = static_cast<preload::GemmHooks*>(dlsym(RTLD_DEFAULT, "sdcwatch_gemm_hooks_v1"));
  Dl_info shim{};
  Dl_info first{};
  if (hooks == nullptr || dladdr(hooks, &shim) == 0 ||
      dladdr(dlsym(RTLD_DEFAULT, "cublasLtMatmul"), &first) == 0)
    return false;
  hooks->lt_matmul = hook_lt_matmul;
  hooks->gemm_ex = hook_gemm_ex;
  return shim.dli_fbase == first.dli_fbase;
}

}  // namespace sdcwatch::pytorch
