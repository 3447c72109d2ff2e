#pragma once

// A job of cuBLAS's GEMMs, and a monitor with a verifier for it.

#include <cuda_bf16.h>
#include <cuda_fp8.h>

#include <sdcwatch/cublas/cublas.hpp>
#include <sdcwatch/cublas/cublas_lt.hpp>
#include <sdcwatch/cuda/verifier.cuh>
#include <sdcwatch/sdcwatch.hpp>

#include "../support/catch.hpp"
#include "../support/evidence.hpp"
#include "../support/folder.hpp"
#include "../support/reference.hpp"
#include "support.cuh"

namespace test {

using namespace sdcwatch;

inline constexpr int kM = 48, kN = 32, kK = 64;

inline void succeed(cublasStatus_t status) { REQUIRE(status == CUBLAS_STATUS_SUCCESS); }

template <class T>
std::vector<T> drawn(std::size_t count, std::uint64_t seed) {
  const std::vector<float> values = normal_values(count, seed);
  return {values.begin(), values.end()};
}

inline bool has_fp8() {
  cudaDeviceProp gpu{};
  check(cudaGetDeviceProperties(&gpu, detail::current_device()));
  return 10 * gpu.major + gpu.minor >= 89;
}

/// The GEMMs of one layer, as cuBLAS and Transformer Engine's kind of calls make them.
class Gemms {
 public:
  enum Kind : std::uint8_t { kPlain, kBatched, kLtAccumulating, kLtBias, kLtFp8, kKinds };

  explicit Gemms(bool wrapped = true) : wrapped_(wrapped) {
    succeed(cublasCreate(&blas_));
    succeed(cublasSetStream(blas_, stream));
    succeed(cublasLtCreate(&lt_));
  }
  Gemms(const Gemms&) = delete;
  Gemms& operator=(const Gemms&) = delete;
  ~Gemms() {
    cudaDeviceSynchronize();
    cublasLtDestroy(lt_);
    cublasDestroy(blas_);
  }

  void run(Kind kind) {
    if (kind == kLtFp8 && !has_fp8()) kind = kLtBias;
    const float one = 1;
    const float zero = 0;
    if (kind == kPlain) {
      return succeed((wrapped_ ? cublas::gemm_ex : detail::linked_blas().gemm)(
          blas_, CUBLAS_OP_T, CUBLAS_OP_N, kM, kN, kK, &one, a_.get(), CUDA_R_16BF, kK, b_.get(),
          CUDA_R_16BF, kK, &zero, narrow_.get(), CUDA_R_16BF, kM, CUBLAS_COMPUTE_32F,
          CUBLAS_GEMM_DEFAULT));
    }
    if (kind == kBatched) {
      return succeed(cublas::gemm_strided_batched_ex(
          blas_, CUBLAS_OP_N, CUBLAS_OP_N, kM / 2, kN, kK, &one, a_.get(), CUDA_R_16BF, kM, kM / 2,
          b_.get(), CUDA_R_16BF, kK, 0, &one, wide_.get(), CUDA_R_32F, kM / 2, kM / 2 * kN, 2,
          CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT));
    }
    const detail::Lt lt = detail::linked_lt();
    const detail::LtOperation operation = detail::new_operation(lt, CUBLAS_COMPUTE_32F, CUDA_R_32F);
    lt.set(operation.get(), CUBLASLT_MATMUL_DESC_TRANSA, CUBLAS_OP_T);
    if (kind == kLtBias) {
      lt.set(operation.get(), CUBLASLT_MATMUL_DESC_EPILOGUE, CUBLASLT_EPILOGUE_RELU_BIAS);
      lt.set(operation.get(), CUBLASLT_MATMUL_DESC_BIAS_POINTER, b_.get());
    }
    if (kind == kLtFp8) {
      lt.set(operation.get(), CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, scales_.get());
      lt.set(operation.get(), CUBLASLT_MATMUL_DESC_B_SCALE_POINTER, scales_.get() + 4);
    }
    const auto layout = [&](cudaDataType_t type, std::uint64_t rows, std::uint64_t columns) {
      return detail::LtShape{
          type, CUBLASLT_ORDER_COL, rows, columns, static_cast<std::int64_t>(rows), 1, 0, true}
          .make(lt);
    };
    const bool adds = kind == kLtAccumulating;
    const cudaDataType_t input = kind == kLtFp8 ? CUDA_R_8F_E4M3 : CUDA_R_16BF;
    const void* a = kind == kLtFp8 ? static_cast<void*>(tiny_.get()) : a_.get();
    const void* b =
        kind == kLtFp8 ? static_cast<void*>(tiny_.get() + std::ptrdiff_t{kM} * kK) : b_.get();
    void* d = adds ? static_cast<void*>(wide_.get()) : narrow_.get();
    const detail::LtLayout result = layout(adds ? CUDA_R_32F : CUDA_R_16BF, kM, kN);
    succeed((wrapped_ ? cublas::lt_matmul : lt.matmul)(
        lt_, operation.get(), &one, a, layout(input, kK, kM).get(), b, layout(input, kK, kN).get(),
        adds ? &one : &zero, d, result.get(), d, result.get(), nullptr, nullptr, 0, stream));
  }

  /// Of all the job's buffers.
  [[nodiscard]] std::uint64_t digest() const {
    const auto of = [](const auto& array) {
      const auto values = array.read();
      return scan(Tensor(values.data(), values.size() * sizeof(values[0]), Dtype::kInt8)).digest();
    };
    return detail::mix(of(a_), of(b_), of(tiny_), of(narrow_), of(wide_), of(scales_));
  }

  const OwnedStream stream;

 private:
  bool wrapped_;
  cublasHandle_t blas_ = nullptr;
  cublasLtHandle_t lt_ = nullptr;
  DeviceArray<__nv_bfloat16> a_{drawn<__nv_bfloat16>(std::size_t{kM} * kK, 1)};
  DeviceArray<__nv_bfloat16> b_{drawn<__nv_bfloat16>(std::size_t{kK} * kN, 2)};
  DeviceArray<__nv_fp8_e4m3> tiny_{[] {
    std::vector<__nv_fp8_e4m3> values;
    for (const float value : normal_values(std::size_t{kM + kN} * kK, 3))
      values.emplace_back(value);
    return values;
  }()};
  DeviceArray<__nv_bfloat16> narrow_{drawn<__nv_bfloat16>(std::size_t{kM} * kN, 4)};
  DeviceArray<float> wide_{drawn<float>(std::size_t{kM} * kN, 5)};
  DeviceArray<float> scales_{std::vector<float>(8, 0.3F)};
};

struct InspectedMonitor : sdcwatch::cuda::Monitor {
  using Monitor::Monitor;
  [[nodiscard]] detail::SharedState& shared() const { return recorder_->shared(); }
};

struct Watched {
  explicit Watched(std::uint64_t ring_records = 1 << 14)
      : Watched(Config{.ring_records = ring_records, .verify = 1}) {}
  explicit Watched(Config config)
      : monitor([&] {
          config.out = folder.path;
          config.verify_bytes = 1 << 20;
          return config;
        }()) {}

  /// Waits for the GPU, as a job does when it reads its loss. A real step also outlasts the drain's
  /// sleep, so this waits for the step's results too.
  void step(cudaStream_t stream) {
    monitor.step(stream);
    wait(stream);
  }

  void wait(cudaStream_t stream) {
    check(cudaStreamSynchronize(stream));
    const detail::SharedState& shared = monitor.shared();
    REQUIRE(eventually([&] { return shared.drain.first_unread_step() == shared.step; }));
  }

  Verdict verdict() {
    check(cudaDeviceSynchronize());
    monitor.close();
    return judge(folder.path);
  }

  TempFolder folder;
  InspectedMonitor monitor;
  sdcwatch::cuda::Verifier verifier{monitor};
};

}  // namespace test
