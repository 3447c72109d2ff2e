#pragma once

// Reads and copies cuBLASLt's descriptors. The job's own descriptors are never changed.

#include <cublasLt.h>

#include <sdcwatch/cublas/detail/types.hpp>

namespace sdcwatch::detail {

/// The cuBLASLt functions that checks need. They are pointers because the PyTorch extension looks
/// them up at run time.
struct Lt {
  decltype(&cublasLtMatmul) matmul;
  decltype(&cublasLtGetVersion) version;
  decltype(&cublasLtCreate) create;
  decltype(&cublasLtMatmulDescCreate) create_operation;
  decltype(&cublasLtMatmulDescDestroy) destroy_operation;
  decltype(&cublasLtMatmulDescGetAttribute) get_operation;
  decltype(&cublasLtMatmulDescSetAttribute) set_operation;
  decltype(&cublasLtMatrixLayoutCreate) create_layout;
  decltype(&cublasLtMatrixLayoutDestroy) destroy_layout;
  decltype(&cublasLtMatrixLayoutGetAttribute) get_layout;
  decltype(&cublasLtMatrixLayoutSetAttribute) set_layout;

  /// Reads an attribute. One that this version of the library lacks reads as 0.
  template <class T>
  [[nodiscard]] T get(cublasLtMatmulDesc_t operation, int attribute) const noexcept {
    std::array<std::byte, sizeof(T)> bytes{};
    std::size_t size = 0;
    get_operation(operation, static_cast<cublasLtMatmulDescAttributes_t>(attribute), bytes.data(),
                  bytes.size(), &size);
    return std::bit_cast<T>(bytes);
  }
  template <class T>
  [[nodiscard]] T get(cublasLtMatrixLayout_t layout, int attribute) const noexcept {
    T value{};
    std::size_t size = 0;
    get_layout(layout, static_cast<cublasLtMatrixLayoutAttribute_t>(attribute), &value,
               sizeof(value), &size);
    return value;
  }
  /// Whether the operation writes the whole result, and not only a triangle. Only GPUs before
  /// Hopper support the latter.
  [[nodiscard]] bool fills_all(cublasLtMatmulDesc_t operation) const noexcept {
    int device = 0;
    int major = 0;
    if (cudaGetDevice(&device) == cudaSuccess)
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device);
    if (major >= 9) return true;
    std::int32_t mode = CUBLAS_FILL_MODE_FULL;
    std::size_t size = 0;
    get_operation(operation, CUBLASLT_MATMUL_DESC_FILL_MODE, &mode, sizeof(mode), &size);
    return mode == CUBLAS_FILL_MODE_FULL;
  }
  template <class T>
  void set(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t attribute,
           T value) const {
    require_success(
        set_operation(operation, attribute, static_cast<const void*>(&value), sizeof(T)));
  }
};

// Attributes by number, since some versions' headers lack their names.
inline constexpr int kLtAtomicCounterPointers[] = {29, 30};
inline constexpr int kLtBatchMode = 8;
inline constexpr int kLtOutputScalePointer = 36;
inline constexpr int kLtScalarBatchStrides[] = {39, 40};
inline constexpr int kLtAttributeLimit = 64;  ///< More than any version has.

using LtOperation =
    std::unique_ptr<cublasLtMatmulDescOpaque_t, decltype(&cublasLtMatmulDescDestroy)>;
using LtLayout =
    std::unique_ptr<cublasLtMatrixLayoutOpaque_t, decltype(&cublasLtMatrixLayoutDestroy)>;

inline LtOperation new_operation(const Lt& lt, cublasComputeType_t compute, cudaDataType_t scale) {
  cublasLtMatmulDesc_t made = nullptr;
  require_success(lt.create_operation(&made, compute, scale));
  return {made, lt.destroy_operation};
}

/// The bytes of an attribute, or none if this version of the library lacks it.
inline std::string bytes_of(const Lt& lt, cublasLtMatmulDesc_t operation, int number) {
  const auto attribute = static_cast<cublasLtMatmulDescAttributes_t>(number);
  std::size_t size = 0;
  if (lt.get_operation(operation, attribute, nullptr, 0, &size) != CUBLAS_STATUS_SUCCESS ||
      size == 0)
    return {};
  std::string bytes(size, '\0');
  require_success(lt.get_operation(operation, attribute, bytes.data(), bytes.size(), &size));
  return bytes;
}

/// Copies a descriptor. It tries every attribute number, so that attributes of newer versions are
/// copied too.
inline LtOperation copy_of(const Lt& lt, cublasLtMatmulDesc_t operation) {
  LtOperation copy =
      new_operation(lt, lt.get<cublasComputeType_t>(operation, CUBLASLT_MATMUL_DESC_COMPUTE_TYPE),
                    lt.get<cudaDataType_t>(operation, CUBLASLT_MATMUL_DESC_SCALE_TYPE));
  for (int number = 0; number < kLtAttributeLimit; ++number) {
    const std::string theirs = bytes_of(lt, operation, number);
    if (theirs != bytes_of(lt, copy.get(), number))
      require_success(lt.set_operation(copy.get(),
                                       static_cast<cublasLtMatmulDescAttributes_t>(number),
                                       theirs.data(), theirs.size()));
  }
  return copy;
}

/// Whether the job has set an attribute that is newer than cuBLASLt 13.4. It might point to memory
/// that a repeat would overwrite.
inline bool sets_unknown_attribute(const Lt& lt, cublasLtMatmulDesc_t operation) {
  constexpr std::size_t kFirstUnknownVersion = 130500;
  constexpr int kFirstUnknownAttribute = 41;
  if (lt.version() < kFirstUnknownVersion) return false;
  const LtOperation fresh = new_operation(lt, CUBLAS_COMPUTE_32F, CUDA_R_32F);
  for (int number = kFirstUnknownAttribute; number < kLtAttributeLimit; ++number) {
    if (bytes_of(lt, operation, number) != bytes_of(lt, fresh.get(), number)) return true;
  }
  return false;
}

/// A matrix layout's attributes, as plain values.
struct LtShape {
  cudaDataType_t type;
  std::int32_t order;
  std::uint64_t rows;
  std::uint64_t columns;
  std::int64_t leading;
  std::int32_t batches;
  std::int64_t stride;
  bool is_strided;  ///< Otherwise the operand is an array of pointers, even for a batch of one.

  static LtShape read(const Lt& lt, cublasLtMatrixLayout_t layout) noexcept {
    return {lt.get<cudaDataType_t>(layout, CUBLASLT_MATRIX_LAYOUT_TYPE),
            lt.get<std::int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_ORDER),
            lt.get<std::uint64_t>(layout, CUBLASLT_MATRIX_LAYOUT_ROWS),
            lt.get<std::uint64_t>(layout, CUBLASLT_MATRIX_LAYOUT_COLS),
            lt.get<std::int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_LD),
            lt.get<std::int32_t>(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT),
            lt.get<std::int64_t>(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET),
            lt.get<std::uint32_t>(layout, kLtBatchMode) == 0};
  }

  /// The matrix at `data`, after `operation`. Returns nothing for tiled orders, arrays of pointers,
  /// and layouts that the library will refuse.
  [[nodiscard]] std::optional<Matrix> matrix(
      const void* data, cublasOperation_t operation = CUBLAS_OP_N) const noexcept {
    const std::optional<Dtype> dtype = dtype_of(type);
    const bool by_rows = order == CUBLASLT_ORDER_ROW;
    const auto step = static_cast<std::uint64_t>(leading);
    if (!dtype || data == nullptr || !is_strided || (!by_rows && order != CUBLASLT_ORDER_COL) ||
        rows == 0 || columns == 0 || batches <= 0 || stride < 0 || leading < 0 ||
        step < (by_rows ? columns : rows)) {
      return std::nullopt;
    }
    const Matrix stored{data,
                        *dtype,
                        rows,
                        columns,
                        by_rows ? step : 1,
                        by_rows ? 1 : step,
                        static_cast<std::uint64_t>(batches),
                        static_cast<std::uint64_t>(stride)};
    return operation == CUBLAS_OP_N ? stored : transposed(stored);
  }

  /// Creates a descriptor with these attributes.
  [[nodiscard]] LtLayout make(const Lt& lt) const {
    cublasLtMatrixLayout_t made = nullptr;
    require_success(lt.create_layout(&made, type, rows, columns, leading));
    LtLayout layout(made, lt.destroy_layout);
    require_success(lt.set_layout(made, CUBLASLT_MATRIX_LAYOUT_ORDER, &order, sizeof(order)));
    require_success(
        lt.set_layout(made, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &batches, sizeof(batches)));
    require_success(
        lt.set_layout(made, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, &stride, sizeof(stride)));
    return layout;
  }

  friend bool operator==(const LtShape&, const LtShape&) = default;
};

}  // namespace sdcwatch::detail
