#pragma once

// Describes a call of cublasLtMatmul to the verifier, and runs it again.

#include <sdcwatch/cublas/detail/lt_descriptors.hpp>

namespace sdcwatch::detail {

/// The arguments of cublasLtMatmul, in its order.
struct LtArguments {
  cublasLtHandle_t handle;
  cublasLtMatmulDesc_t operation;
  const void* alpha;
  const void* a;
  cublasLtMatrixLayout_t a_layout;
  const void* b;
  cublasLtMatrixLayout_t b_layout;
  const void* beta;
  const void* c;
  cublasLtMatrixLayout_t c_layout;
  void* d;
  cublasLtMatrixLayout_t d_layout;
  const cublasLtMatmulAlgo_t* algorithm;
  void* workspace;
  std::size_t workspace_bytes;
  cudaStream_t stream;

  [[nodiscard]] cublasStatus_t launch(const Lt& lt) const noexcept {
    return lt.matmul(handle, operation, alpha, a, a_layout, b, b_layout, beta, c, c_layout, d,
                     d_layout, algorithm, workspace, workspace_bytes, stream);
  }
};

/// What a call's descriptors and scalars say, as values.
struct LtProduct {
  cublasComputeType_t compute = CUBLAS_COMPUTE_32F;
  cudaDataType_t scale_type{};
  cublasOperation_t a_operation{}, b_operation{};
  LtShape a{}, b{}, c{}, d{};
  Scalars scalars;
  bool has_addend = false;  ///< C is read, and is a different matrix from D.
};

/// One call of the job. `watch` makes the call, and the verifier may repeat it through `run`. A
/// repeat uses the job's workspace and stream, and so gets the same kernel.
class LtCall final : public Rerun {
 public:
  LtCall(const Lt& lt, const LtArguments& arguments) noexcept : lt_(lt), given_(arguments) {}

  /// Makes the job's call, under the verifier if there is one, and returns cuBLASLt's status.
  cublasStatus_t watch() noexcept {
    const std::shared_ptr<OpVerifier> verifier = verifier_of_current_gpu();
    if (!verifier) return given_.launch(lt_);
    cublasStatus_t status = CUBLAS_STATUS_SUCCESS;
    verifier->watch(
        true, given_.stream, *this, [&](OpCall& call) { return describe(call); },
        [&](OpCall* /*call*/) { return (status = given_.launch(lt_)) == CUBLAS_STATUS_SUCCESS; });
    return status;
  }

  void run(Addresses& at, Stream stream) override {
    LtArguments again = given_;
    again.a = at[GemmForm::kLeft];
    again.b = at[GemmForm::kRight];
    again.d = at[GemmForm::kResult];
    if (product_.has_addend)
      again.c = at[GemmForm::kAddend];
    else if (given_.c == given_.d)
      again.c = again.d;
    if (kept_) {
      again.handle = own_handle<cublasLtHandle_t>(lt_.create);
      again.workspace = kept_->workspace_slot ? at[*kept_->workspace_slot] : nullptr;
      again.stream = stream;
    }
    const LtOperation copy =
        moved_.empty() ? LtOperation(nullptr, nullptr) : copy_of(lt_, given_.operation);
    for (const auto& [attribute, slot] : moved_) lt_.set(copy.get(), attribute, at[slot]);
    if (copy) again.operation = copy.get();
    require_success(again.launch(lt_));
  }

  /// The copy reads and writes nothing of the job's, not even its workspace.
  [[nodiscard]] std::shared_ptr<Rerun> detach(OpCall& call) override {
    if (!can_be_kept_) return nullptr;
    // Scales for blocks or rows are arrays, of which only the start is described.
    constexpr int kFirstScaleMode = 31;
    for (int mode = kFirstScaleMode; mode < kFirstScaleMode + 4; ++mode) {
      if (get<std::int32_t>(mode) != 0) return nullptr;
    }
    const LtProduct& p = product_;
    auto kept =
        std::make_shared<Kept>(Kept{copy_of(lt_, given_.operation), p.a.make(lt_), p.b.make(lt_),
                                    p.c.make(lt_), p.d.make(lt_), p.scalars});
    auto copy = std::make_shared<LtCall>(*this);
    LtArguments& own = copy->given_;
    own.operation = kept->operation.get();
    own.a_layout = kept->a.get();
    own.b_layout = kept->b.get();
    own.c_layout = kept->c.get();
    own.d_layout = kept->d.get();
    own.alpha = &kept->scalars.alpha;
    own.beta = &kept->scalars.beta;
    if (own.algorithm != nullptr) own.algorithm = &(kept->algorithm = *own.algorithm);
    if (own.workspace != nullptr && own.workspace_bytes != 0) {
      kept->workspace_slot = call.count;
      call.add({own.workspace, Dtype::kInt8, 1, own.workspace_bytes}, Access::kWrite);
      call.slots[call.count - 1].is_shared = true;
    }
    copy->moved_.insert(copy->moved_.end(), fixed_.begin(), fixed_.end());
    copy->kept_ = std::move(kept);
    call.is_portable = true;
    return copy;
  }

  [[nodiscard]] std::string arguments() const override {
    return fmt::format(R"({{"compute_type":{},"epilogue":{}}})", static_cast<int>(product_.compute),
                       epilogue_);
  }

 private:
  using Attribute = cublasLtMatmulDescAttributes_t;

  /// Copies of what the job may destroy once it has captured the call.
  struct Kept {
    LtOperation operation;
    LtLayout a, b, c, d;
    Scalars scalars;
    cublasLtMatmulAlgo_t algorithm{};
    std::optional<std::size_t> workspace_slot{};
  };

  template <class T>
  [[nodiscard]] T get(int attribute) const noexcept {
    return lt_.get<T>(given_.operation, attribute);
  }

  /// Fills in `call`. Returns false if the call cannot be checked.
  bool describe(OpCall& call) {
    for (const void* needed : std::initializer_list<const void*>{
             given_.operation, given_.a_layout, given_.b_layout, given_.c_layout, given_.d_layout,
             given_.alpha, given_.beta}) {
      if (needed == nullptr) return false;
    }
    // CUDA 12's atomic GEMMs synchronise with a collective through these counters, so they cannot
    // be repeated.
    for (const int counters : kLtAtomicCounterPointers) {
      if (lt_.version() < 130000 && get<void*>(counters) != nullptr) return false;
    }
    if (!lt_.fills_all(given_.operation) || sets_unknown_attribute(lt_, given_.operation))
      return false;
    LtProduct& p = product_;
    p.compute = get<cublasComputeType_t>(CUBLASLT_MATMUL_DESC_COMPUTE_TYPE);
    p.scale_type = get<cudaDataType_t>(CUBLASLT_MATMUL_DESC_SCALE_TYPE);
    p.a_operation = get<cublasOperation_t>(CUBLASLT_MATMUL_DESC_TRANSA);
    p.b_operation = get<cublasOperation_t>(CUBLASLT_MATMUL_DESC_TRANSB);
    p.a = LtShape::read(lt_, given_.a_layout);
    p.b = LtShape::read(lt_, given_.b_layout);
    p.c = LtShape::read(lt_, given_.c_layout);
    p.d = LtShape::read(lt_, given_.d_layout);
    epilogue_ = get<std::uint32_t>(CUBLASLT_MATMUL_DESC_EPILOGUE);
    const auto pointers = get<std::int32_t>(CUBLASLT_MATMUL_DESC_POINTER_MODE);
    const auto a = p.a.matrix(given_.a, p.a_operation);
    const auto b = p.b.matrix(given_.b, p.b_operation);
    const auto d = p.d.matrix(given_.d);
    const auto scalar_type = dtype_of(p.scale_type);
    if (!a || !b || !d || !scalar_type || pointers > CUBLASLT_POINTER_MODE_DEVICE ||
        !fit_together(*a, *b, *d))
      return false;

    // With a scalar for each batch, a changed order of the batches would change the result.
    for (const int stride : kLtScalarBatchStrides) {
      if (pointers == CUBLASLT_POINTER_MODE_DEVICE && d->batches > 1 &&
          get<std::int64_t>(stride) != 0)
        return false;
    }

    std::optional<Scalars> scalars;
    if (pointers == CUBLASLT_POINTER_MODE_HOST)
      scalars = p.scalars = Scalars::read(given_.alpha, given_.beta, *scalar_type);
    GemmForm& form = call.gemm.emplace(form_of(scalars, p.compute, a->dtype, d->dtype, false));
    const bool is_in_place = given_.c == given_.d && p.c == p.d;
    p.has_addend = form.beta != 0 && !is_in_place;
    call.name = "cublasLtMatmul";
    call.add(*a, Access::kRead);
    call.add(*b, Access::kRead);
    call.add(*d, form.beta != 0 && is_in_place ? Access::kUpdate : Access::kWrite);
    if (p.has_addend) {
      const auto c = p.c.matrix(given_.c);
      if (!c || !fit_together(*a, *b, *c)) return false;
      call.add(*c, Access::kRead);
    }
    if (!scalars) {
      call.is_portable = can_be_kept_ = false;
      for (const void* scalar : {given_.alpha, given_.beta})
        call.add({scalar, *scalar_type, 1, 1}, Access::kRead);
    }
    call.setting = mix(p.compute, epilogue_, p.scalars.alpha, p.scalars.beta,
                       given_.workspace_bytes, get<std::int8_t>(CUBLASLT_MATMUL_DESC_FAST_ACCUM),
                       get<std::int32_t>(CUBLASLT_MATMUL_DESC_SM_COUNT_TARGET));
    if (given_.algorithm != nullptr) {
      for (const std::uint64_t word : given_.algorithm->data)
        call.setting = mix(call.setting, word);
    }
    return add_scales(call, form, *d) && add_epilogue(call, form, *d);
  }

  /// Adds an input that the descriptor's `attribute` points to. Repeats read it where it is.
  void add_fixed(OpCall& call, Attribute attribute, const Matrix& matrix) {
    call.is_portable = false;
    fixed_.emplace_back(attribute, call.count);
    call.add(matrix, Access::kRead);
  }

  /// Adds an extra output that the descriptor's `attribute` points to, if it is set. Repeats
  /// redirect it through a copy of the descriptor.
  void add_output(OpCall& call, Attribute attribute, Matrix matrix, Access access) {
    matrix.data = get<void*>(attribute);
    if (matrix.data == nullptr) return;
    call.is_portable = false;
    moved_.emplace_back(attribute, call.count);
    call.add(matrix, access);
    // The only updated outputs are amax values, which the chunks of an overlapped GEMM share.
    call.slots[call.count - 1].is_shared = access == Access::kUpdate;
  }

  /// Adds the fp8 scales and the amax. Returns false if the call also writes scales for an 8-bit
  /// result.
  bool add_scales(OpCall& call, GemmForm& form, const Matrix& d) {
    for (const Attribute scale :
         {CUBLASLT_MATMUL_DESC_A_SCALE_POINTER, CUBLASLT_MATMUL_DESC_B_SCALE_POINTER,
          CUBLASLT_MATMUL_DESC_C_SCALE_POINTER, CUBLASLT_MATMUL_DESC_D_SCALE_POINTER}) {
      if (const void* factor = get<void*>(scale))
        add_fixed(call, scale, {factor, Dtype::kInt8, 1, sizeof(float)});
    }
    add_output(call, CUBLASLT_MATMUL_DESC_AMAX_D_POINTER, {.rows = 1, .columns = 1},
               Access::kUpdate);
    if (!call.is_portable) form.formula = std::max(form.formula, GemmForm::kUnbounded);
    return size_of(d.dtype) != 1 || get<void*>(kLtOutputScalePointer) == nullptr;
  }

  /// Adds the epilogue's bias and auxiliary matrix. Returns false for an unknown epilogue, which
  /// might write memory that a repeat cannot redirect.
  bool add_epilogue(OpCall& call, GemmForm& form, const Matrix& d) {
    const auto is = [&](auto... kinds) { return ((epilogue_ == kinds) || ...); };
    if (is(CUBLASLT_EPILOGUE_DEFAULT)) return true;
    form.formula = GemmForm::kOpaque;
    const bool reads_bias = is(CUBLASLT_EPILOGUE_BIAS, CUBLASLT_EPILOGUE_RELU_BIAS,
                               CUBLASLT_EPILOGUE_GELU_BIAS, CUBLASLT_EPILOGUE_GELU_AUX_BIAS);
    const bool writes_bias =
        is(CUBLASLT_EPILOGUE_BGRADA, CUBLASLT_EPILOGUE_BGRADB, CUBLASLT_EPILOGUE_DGELU_BGRAD);
    const bool reads_aux = is(CUBLASLT_EPILOGUE_DGELU, CUBLASLT_EPILOGUE_DGELU_BGRAD);
    const bool writes_aux = is(CUBLASLT_EPILOGUE_GELU_AUX, CUBLASLT_EPILOGUE_GELU_AUX_BIAS);
    if (!reads_bias && !writes_bias && !reads_aux && !writes_aux)
      return is(CUBLASLT_EPILOGUE_RELU, CUBLASLT_EPILOGUE_GELU);
    if (d.batches != 1 || d.row_stride != 1) return false;

    if (reads_bias || writes_bias) {
      const auto dtype = type_of(CUBLASLT_MATMUL_DESC_BIAS_DATA_TYPE, call);
      if (!dtype) return false;
      const Matrix bias{get<void*>(CUBLASLT_MATMUL_DESC_BIAS_POINTER), *dtype, 1,
                        is(CUBLASLT_EPILOGUE_BGRADB) ? d.columns : d.rows};
      if (bias.data == nullptr) return false;
      reads_bias ? add_fixed(call, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)
                 : add_output(call, CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias, Access::kWrite);
    }
    if (reads_aux || writes_aux) {
      const auto dtype = type_of(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_DATA_TYPE, call);
      const auto leading = get<std::int64_t>(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_LD);
      const void* data = get<void*>(CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER);
      if (!dtype || data == nullptr || std::cmp_less(leading, d.rows)) return false;
      const Matrix aux{data, *dtype, d.rows, d.columns, 1, static_cast<std::uint64_t>(leading)};
      reads_aux ? add_fixed(call, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, aux)
                : add_output(call, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_POINTER, aux, Access::kWrite);
      add_output(call, CUBLASLT_MATMUL_DESC_EPILOGUE_AUX_AMAX_POINTER, {.rows = 1, .columns = 1},
                 Access::kUpdate);
    }
    return true;
  }

  /// The type of the bias or the auxiliary matrix. If the attribute is unset, that is the result's
  /// type. With 8-bit inputs the default may depend on the library's version, and then nothing is
  /// returned.
  [[nodiscard]] std::optional<Dtype> type_of(Attribute attribute,
                                             const OpCall& call) const noexcept {
    const auto type = get<std::int32_t>(attribute);
    if (type != -1) return dtype_of(static_cast<cudaDataType_t>(type));
    const Dtype result = call.slots[GemmForm::kResult].matrix.dtype;
    const bool is_plain =
        size_of(call.slots[GemmForm::kLeft].matrix.dtype) != 1 || size_of(result) == 2;
    return is_plain ? std::optional(result) : std::nullopt;
  }

  Lt lt_;
  LtArguments given_;
  LtProduct product_;
  std::uint32_t epilogue_ = 0;
  /// The descriptor's pointers, with their operands' indices: those that a repeat redirects, and
  /// not.
  std::vector<std::pair<Attribute, std::size_t>> moved_;
  std::vector<std::pair<Attribute, std::size_t>> fixed_;
  bool can_be_kept_ = true;
  std::shared_ptr<const Kept> kept_;
};

}  // namespace sdcwatch::detail
