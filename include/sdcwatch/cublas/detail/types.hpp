#pragma once

// What the cuBLAS and the cuBLASLt wrappers share: finding the verifier, and translating cuBLAS's
// types into the verifier's.

#include <cublas_v2.h>

#include <sdcwatch/detail/process_wide.hpp>
#include <sdcwatch/monitor/detail/record/registry.hpp>
#include <sdcwatch/verify/detail/op_verifier.hpp>

namespace sdcwatch::detail {

/// The current GPU's verifier. Null if there is none, or if the call comes from within a check.
inline std::shared_ptr<OpVerifier> verifier_of_current_gpu() noexcept {
  int device = 0;
  if (ReentryGuard::inside() || cudaGetDevice(&device) != cudaSuccess) return nullptr;
  try {
    const auto recorder = process_wide<MonitorRegistry>().find(device);
    auto verifier = recorder ? std::static_pointer_cast<OpVerifier>(recorder->follower()) : nullptr;
    return verifier && verifier->is_on_gpu() ? verifier : nullptr;
  } catch (const std::exception&) {
    return nullptr;
  }
}

inline void require_success(cublasStatus_t status) {
  if (status != CUBLAS_STATUS_SUCCESS)
    throw Error(
        fmt::format("cuBLAS has refused a check, with status {}", static_cast<int>(status)));
}

/// Returns nothing for complex and packed types, which are not checked.
inline std::optional<Dtype> dtype_of(cudaDataType_t type) noexcept {
  constexpr std::pair<cudaDataType_t, Dtype> kTypes[] = {{CUDA_R_32F, Dtype::kFloat32},
                                                         {CUDA_R_16BF, Dtype::kBFloat16},
                                                         {CUDA_R_16F, Dtype::kFloat16},
                                                         {CUDA_R_8F_E4M3, Dtype::kFloat8E4M3},
                                                         {CUDA_R_8F_E5M2, Dtype::kFloat8E5M2},
                                                         {CUDA_R_64F, Dtype::kFloat64},
                                                         {CUDA_R_8I, Dtype::kInt8},
                                                         {CUDA_R_32I, Dtype::kInt32}};
  for (const auto& [theirs, ours] : kTypes) {
    if (theirs == type) return ours;
  }
  return std::nullopt;
}

inline Matrix transposed(Matrix m) noexcept {
  std::swap(m.rows, m.columns);
  std::swap(m.row_stride, m.column_stride);
  return m;
}

/// A GEMM's alpha and beta, copied from host memory as the raw bytes of their type.
struct Scalars {
  std::uint64_t alpha = 0;
  std::uint64_t beta = 0;
  Dtype dtype = Dtype::kFloat32;

  static Scalars read(const void* alpha, const void* beta, Dtype dtype) noexcept {
    Scalars scalars{.dtype = dtype};
    std::memcpy(&scalars.alpha, alpha, size_of(dtype));
    std::memcpy(&scalars.beta, beta, size_of(dtype));
    return scalars;
  }
};

/// Works out what a GEMM computes and in which precision, which decides the checks that apply to
/// it. `scalars` is empty if alpha and beta are in GPU memory. `has_full_precision_sums` says that
/// no partial sum is rounded to the output's type.
inline GemmForm form_of(const std::optional<Scalars>& scalars, cublasComputeType_t compute,
                        Dtype input, Dtype output, bool has_full_precision_sums) noexcept {
  if (!scalars || !is_float(scalars->dtype)) return {.beta = 1, .formula = GemmForm::kOpaque};
  GemmForm form{value_of(scalars->alpha, scalars->dtype), value_of(scalars->beta, scalars->dtype)};
  const bool is_single = compute == CUBLAS_COMPUTE_32F || compute == CUBLAS_COMPUTE_32F_PEDANTIC;
  if (compute == CUBLAS_COMPUTE_64F || compute == CUBLAS_COMPUTE_64F_PEDANTIC) {
    form.accumulation = Accumulation::kFloat64;
  } else if (size_of(input) == 1 || (!is_single && compute != CUBLAS_COMPUTE_32F_FAST_TF32)) {
    form.formula = GemmForm::kUnbounded;
  } else if (has_full_precision_sums || output == Dtype::kFloat32) {
    form.accumulation = is_single ? Accumulation::kFloat32 : Accumulation::kTensorFloat32;
  }
  if (is_precision_overridden()) form.formula = GemmForm::kUnbounded;
  return form;
}

/// A library handle for sdcwatch's own calls, one for each GPU and thread. It is never destroyed,
/// since that would wait for the GPU.
template <class Handle, class Create>
Handle own_handle(Create create) {
  static thread_local std::map<int, Handle> handles;
  static thread_local std::uint64_t resets = 0;
  if (const std::uint64_t now = gpu_resets; std::exchange(resets, now) != now) handles.clear();
  int device = 0;
  if (cudaGetDevice(&device) != cudaSuccess) throw Error("cannot find the current GPU");
  if (handles[device] != nullptr) return handles[device];
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;  // Another thread may be capturing.
  cudaThreadExchangeStreamCaptureMode(&mode);
  const cublasStatus_t status = create(&handles[device]);
  cudaThreadExchangeStreamCaptureMode(&mode);
  require_success(status);
  return handles[device];
}

}  // namespace sdcwatch::detail
