#pragma once

// Describes a call of cublasGemmEx or cublasGemmStridedBatchedEx to the verifier, and runs it
// again.

#include <sdcwatch/cublas/detail/types.hpp>

namespace sdcwatch::detail {

/// The cuBLAS functions that checks need. They are pointers because the PyTorch extension looks
/// them up at run time.
struct Blas {
  using GemmEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                                const void*, const void*, cudaDataType, int, const void*,
                                cudaDataType, int, const void*, void*, cudaDataType, int,
                                cublasComputeType_t, cublasGemmAlgo_t);
  using Batched = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int,
                                 int, const void*, const void*, cudaDataType, int, long long,
                                 const void*, cudaDataType, int, long long, const void*, void*,
                                 cudaDataType, int, long long, int, cublasComputeType_t,
                                 cublasGemmAlgo_t);

  GemmEx* gemm;
  Batched* batched;
  decltype(&cublasCreate_v2) create;
  decltype(&cublasGetStream_v2) get_stream;
  decltype(&cublasSetStream_v2) set_stream;
  decltype(&cublasGetMathMode) get_math;
  decltype(&cublasSetMathMode) set_math;
  decltype(&cublasGetPointerMode_v2) get_pointer_mode;
  decltype(&cublasGetAtomicsMode) get_atomics;
};

struct GemmExArguments {
  struct Side {
    const void* data;
    cudaDataType_t type;
    int leading;
    long long stride = 0;
    cublasOperation_t operation = CUBLAS_OP_N;
  };

  cublasHandle_t handle;
  int m, n, k;
  const void* alpha;
  const void* beta;
  Side a, b, c;
  cublasComputeType_t compute;
  cublasGemmAlgo_t algorithm;
  std::optional<int> batches{};  ///< Set for the strided and batched form.
};

/// One call of the job. `watch` makes the call, and the verifier may repeat it through `run`.
class GemmExCall final : public Rerun {
 public:
  GemmExCall(const Blas& blas, const GemmExArguments& arguments) noexcept
      : blas_(blas), given_(arguments) {}

  /// Makes the job's call, under the verifier if there is one, and returns cuBLAS's status.
  cublasStatus_t watch() noexcept {
    const Addresses own{const_cast<void*>(given_.a.data), const_cast<void*>(given_.b.data),
                        const_cast<void*>(given_.c.data)};
    const std::shared_ptr<OpVerifier> verifier = verifier_of_current_gpu();
    cudaStream_t stream = nullptr;
    if (!verifier || blas_.get_stream(given_.handle, &stream) != CUBLAS_STATUS_SUCCESS)
      return launch(own);
    cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
    verifier->watch(
        true, stream, *this, [&](OpCall& call) { return describe(call); },
        [&](OpCall* /*call*/) { return (status = launch(own)) == CUBLAS_STATUS_SUCCESS; });
    return status;
  }

  void run(Addresses& addresses, Stream stream) override {
    if (is_kept_) {
      given_.handle = own_handle<cublasHandle_t>(blas_.create);
      given_.alpha = &scalars_.alpha;
      given_.beta = &scalars_.beta;
      require_success(blas_.set_stream(given_.handle, stream));
      require_success(blas_.set_math(given_.handle, math_));
    }
    require_success(launch(addresses));
  }

  /// The copy uses sdcwatch's own handle and scalars, since the job may destroy its own.
  [[nodiscard]] std::shared_ptr<Rerun> detach(OpCall& /*call*/) override {
    auto copy = std::make_shared<GemmExCall>(*this);
    copy->is_kept_ = true;
    return copy;
  }

  [[nodiscard]] std::string arguments() const override {
    return fmt::format(R"({{"compute_type":{},"math_mode":{},"algorithm":{}}})",
                       static_cast<int>(given_.compute), static_cast<int>(math_),
                       static_cast<int>(given_.algorithm));
  }

 private:
  [[nodiscard]] cublasStatus_t launch(const Addresses& at) const noexcept {
    const auto& [handle, m, n, k, alpha, beta, a, b, c, compute, algorithm, batches] = given_;
    if (batches) {
      return blas_.batched(handle, a.operation, b.operation, m, n, k, alpha, at[0], a.type,
                           a.leading, a.stride, at[1], b.type, b.leading, b.stride, beta, at[2],
                           c.type, c.leading, c.stride, *batches, compute, algorithm);
    }
    return blas_.gemm(handle, a.operation, b.operation, m, n, k, alpha, at[0], a.type, a.leading,
                      at[1], b.type, b.leading, beta, at[2], c.type, c.leading, compute, algorithm);
  }

  /// Returns nothing for arguments that cuBLAS will refuse. A check reads the operands before
  /// cuBLAS has validated them.
  [[nodiscard]] std::optional<Matrix> matrix_of(const GemmExArguments::Side& side, int rows,
                                                int columns) const noexcept {
    const bool is_transposed = side.operation != CUBLAS_OP_N;
    if (is_transposed) std::swap(rows, columns);
    const std::optional<Dtype> dtype = dtype_of(side.type);
    const int batches = given_.batches.value_or(1);
    if (!dtype || side.data == nullptr || std::min({rows, columns, batches}) <= 0 ||
        side.leading < rows || side.stride < 0)
      return std::nullopt;
    const auto count = [](long long value) { return static_cast<std::uint64_t>(value); };
    const Matrix stored{side.data,           *dtype,         count(rows),       count(columns), 1,
                        count(side.leading), count(batches), count(side.stride)};
    return is_transposed ? transposed(stored) : stored;
  }

  /// The type of alpha and beta.
  [[nodiscard]] Dtype scalar_type() const noexcept {
    const auto is = [&](auto... types) { return ((given_.compute == types) || ...); };
    if (is(CUBLAS_COMPUTE_16F, CUBLAS_COMPUTE_16F_PEDANTIC)) return Dtype::kFloat16;
    if (is(CUBLAS_COMPUTE_32I, CUBLAS_COMPUTE_32I_PEDANTIC)) return Dtype::kInt32;
    return given_.c.type == CUDA_R_64F ? Dtype::kFloat64 : Dtype::kFloat32;
  }

  /// Fills in `call`. Returns false if the call cannot be checked.
  bool describe(OpCall& call) {
    cublasPointerMode_t pointers{};
    cublasAtomicsMode_t atomics{};
    require_success(blas_.get_pointer_mode(given_.handle, &pointers));
    require_success(blas_.get_atomics(given_.handle, &atomics));
    require_success(blas_.get_math(given_.handle, &math_));
    constexpr int kAutotune = 999;  // It chooses a kernel by timing, so ranks may differ.
    if (given_.algorithm == kAutotune) return false;
    const auto a = matrix_of(given_.a, given_.m, given_.k);
    const auto b = matrix_of(given_.b, given_.k, given_.n);
    const auto c = matrix_of(given_.c, given_.m, given_.n);
    if (!a || !b || !c || given_.alpha == nullptr || given_.beta == nullptr ||
        atomics != CUBLAS_ATOMICS_NOT_ALLOWED)
      return false;

    std::optional<Scalars> scalars;
    if (pointers == CUBLAS_POINTER_MODE_HOST)
      scalars = scalars_ = Scalars::read(given_.alpha, given_.beta, scalar_type());
    constexpr int kFullPrecisionSums = CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
    const int mode = math_ & ~kFullPrecisionSums;
    cublasComputeType_t compute = given_.compute;
    if (compute == CUBLAS_COMPUTE_32F && a->dtype == Dtype::kFloat32 &&
        mode != CUBLAS_PEDANTIC_MATH) {
      // These modes and algorithms let cuBLAS round the inputs to a narrower type.
      if (mode == CUBLAS_TF32_TENSOR_OP_MATH)
        compute = CUBLAS_COMPUTE_32F_FAST_TF32;
      else if (mode != CUBLAS_DEFAULT_MATH)
        compute = CUBLAS_COMPUTE_32F_FAST_16F;
      if (given_.algorithm >= CUBLAS_GEMM_DEFAULT_TENSOR_OP) compute = CUBLAS_COMPUTE_32F_FAST_16F;
    }
    call.name = given_.batches ? "cublasGemmStridedBatchedEx" : "cublasGemmEx";
    GemmForm& form = call.gemm.emplace(
        form_of(scalars, compute, a->dtype, c->dtype, (math_ & kFullPrecisionSums) != 0));
    if (a->dtype == Dtype::kFloat64 && mode > CUBLAS_TF32_TENSOR_OP_MATH)  // May be emulated.
      form.formula = std::max(form.formula, GemmForm::kUnbounded);
    call.setting = mix(given_.compute, math_, given_.algorithm, scalars_.alpha, scalars_.beta);
    call.add(*a, Access::kRead);
    call.add(*b, Access::kRead);
    call.add(*c, form.beta != 0 ? Access::kUpdate : Access::kWrite);
    if (!scalars) {
      call.is_portable = false;
      for (const void* scalar : {given_.alpha, given_.beta})
        call.add({scalar, scalar_type(), 1, 1}, Access::kRead);
    }
    return true;
  }

  Blas blas_;
  GemmExArguments given_;
  Scalars scalars_;
  cublasMath_t math_ = CUBLAS_DEFAULT_MATH;
  bool is_kept_ = false;
};

}  // namespace sdcwatch::detail
