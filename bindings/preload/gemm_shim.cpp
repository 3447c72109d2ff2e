// libsdcwatch_gemm.so: intercepts the cuBLAS calls of libraries that bypass torch's dispatcher,
// such as Transformer Engine and Apex, and passes them to the extension's hooks.
//
// It must be loaded before torch, which loads cuBLAS. So it links no C++ runtime, or the system's
// would take the place of a newer one that torch needs.

#include <dlfcn.h>

#include <cstdint>
#include <initializer_list>

#include "gemm_hooks.hpp"

extern "C" {
__attribute__((
    visibility("default"))) constinit sdcwatch::preload::GemmHooks sdcwatch_gemm_hooks_v1{};
}

namespace {

/// Looks `name` up in the loaded library at `path` and its dependencies. Returns null if it is
/// absent, or is the shim's own.
void* find_in(const char* path, const char* name) noexcept {
  void* library = dlopen(path, RTLD_LAZY | RTLD_NOLOAD);
  void* found = library != nullptr ? dlsym(library, name) : nullptr;
  Dl_info owner{};
  Dl_info shim{};
  dladdr(&sdcwatch_gemm_hooks_v1, &shim);
  return found != nullptr && dladdr(found, &owner) != 0 && owner.dli_fbase != shim.dli_fbase
             ? found
             : nullptr;
}

/// Finds the real function, preferably the one that `caller` was linked against, since a process
/// may hold two versions of cuBLAS.
void* find_real(const char* name, const void* caller) noexcept {
  Dl_info calling{};
  void* found = dladdr(caller, &calling) != 0 ? find_in(calling.dli_fname, name) : nullptr;
  if (found == nullptr) found = dlsym(RTLD_NEXT, name);
  for (const char* path :
       {"libcublas.so.13", "libcublasLt.so.13", "libcublas.so.12", "libcublasLt.so.12"}) {
    if (found == nullptr) found = find_in(path, name);
  }
  return found;
}

/// Calls the hook if it is set, and otherwise the real function. Each thread caches the real
/// function by call site.
template <class Function, class Hook, class... Arguments>
cublasStatus_t forward(const char* name, const void* caller, const std::atomic<Hook*>& hook,
                       Arguments... arguments) noexcept {
  struct Known {
    const void* caller;
    Function* real;
  };
  constexpr std::uintptr_t kCallers = 61;
  static thread_local Known known[kCallers];
  Known& entry = known[reinterpret_cast<std::uintptr_t>(caller) % kCallers];
  if (entry.caller != caller || entry.real == nullptr)
    entry = {caller, reinterpret_cast<Function*>(find_real(name, caller))};
  if (entry.real == nullptr) return CUBLAS_STATUS_NOT_INITIALIZED;
  Hook* set = hook;
  return set != nullptr ? set(entry.real, arguments...) : entry.real(arguments...);
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the names are cuBLAS's.
extern "C" __attribute__((visibility("default"))) cublasStatus_t cublasLtMatmul(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha, const void* a,
    cublasLtMatrixLayout_t a_layout, const void* b, cublasLtMatrixLayout_t b_layout,
    const void* beta, const void* c, cublasLtMatrixLayout_t c_layout, void* d,
    cublasLtMatrixLayout_t d_layout, const cublasLtMatmulAlgo_t* algorithm, void* workspace,
    size_t workspace_bytes, cudaStream_t stream) {
  return forward<sdcwatch::preload::LtMatmul>(
      __func__, __builtin_return_address(0), sdcwatch_gemm_hooks_v1.lt_matmul, handle, operation,
      alpha, a, a_layout, b, b_layout, beta, c, c_layout, d, d_layout, algorithm, workspace,
      workspace_bytes, stream);
}

extern "C" __attribute__((visibility("default"))) cublasStatus_t cublasGemmEx(
    cublasHandle_t handle, cublasOperation_t transa, cublasOperation_t transb, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType a_type, int lda, const void* b,
    cudaDataType b_type, int ldb, const void* beta, void* c, cudaDataType c_type, int ldc,
    cublasComputeType_t compute, cublasGemmAlgo_t algorithm) {
  return forward<sdcwatch::preload::GemmEx>(
      __func__, __builtin_return_address(0), sdcwatch_gemm_hooks_v1.gemm_ex, handle, transa, transb,
      m, n, k, alpha, a, a_type, lda, b, b_type, ldb, beta, c, c_type, ldc, compute, algorithm);
}
// NOLINTEND(readability-identifier-naming)
