// Stands before cuBLASLt. cudasim ends the process when it is asked for an attribute that it lacks,
// so under it these functions refuse such a one, as an older release does.

#include <cublasLt.h>
#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>

namespace {

bool is_lacking(int attribute, std::initializer_list<int> simulated) {
  return std::getenv("CUDASIM") != nullptr && std::ranges::count(simulated, attribute) == 0;
}

template <class Function>
Function* next(Function* /*like*/, const char* name) {
  return reinterpret_cast<Function*>(dlsym(RTLD_NEXT, name));
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

cublasStatus_t cublasLtMatmulDescGetAttribute(cublasLtMatmulDesc_t operation,
                                              cublasLtMatmulDescAttributes_t attribute, void* to,
                                              size_t size, size_t* written) {
  if (is_lacking(attribute, {0, 1, 2, 3, 4, 7, 8, 11, 15, 17, 18, 19, 20, 21, 25, 26}))
    return CUBLAS_STATUS_INVALID_VALUE;
  return next(cublasLtMatmulDescGetAttribute, __func__)(operation, attribute, to, size, written);
}

cublasStatus_t cublasLtMatrixLayoutGetAttribute(cublasLtMatrixLayout_t layout,
                                                cublasLtMatrixLayoutAttribute_t attribute, void* to,
                                                size_t size, size_t* written) {
  if (is_lacking(attribute, {0, 1, 2, 3, 4, 5, 6})) return CUBLAS_STATUS_INVALID_VALUE;
  return next(cublasLtMatrixLayoutGetAttribute, __func__)(layout, attribute, to, size, written);
}

/// The shim takes the other functions from the library that has this one.
cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation,
                              const void* alpha, const void* a, cublasLtMatrixLayout_t a_layout,
                              const void* b, cublasLtMatrixLayout_t b_layout, const void* beta,
                              const void* c, cublasLtMatrixLayout_t c_layout, void* d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t* algorithm, void* workspace,
                              size_t workspace_bytes, cudaStream_t stream) {
  return next(cublasLtMatmul, __func__)(handle, operation, alpha, a, a_layout, b, b_layout, beta, c,
                                        c_layout, d, d_layout, algorithm, workspace,
                                        workspace_bytes, stream);
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
