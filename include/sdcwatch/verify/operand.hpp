#pragma once

#include <sdcwatch/scan/tensor.hpp>

namespace sdcwatch {

/// A view of one matrix, or of a batch of them. Strides count elements, and may be 0.
struct Matrix {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  std::uint64_t rows = 0;
  std::uint64_t columns = 0;
  std::uint64_t row_stride = columns;
  std::uint64_t column_stride = 1;
  std::uint64_t batches = 1;
  std::uint64_t batch_stride = 0;
};

/// The precision in which a GEMM multiplies and sums, which sets its rounding bound.
enum class Accumulation : std::uint8_t {
  kUnknown,  ///< Partial sums may be rounded to the output's type. Passing the bound proves
             ///< nothing.
  kFloat32,
  kTensorFloat32,  ///< The factors are cut to 11 bits first.
  kFloat64,
};

/// d = alpha · a · b + beta · d
struct Gemm {
  Matrix a;
  Matrix b;
  Matrix d;
  double alpha = 1;
  double beta = 0;
  Accumulation accumulation = Accumulation::kUnknown;
};

enum class Access : std::uint8_t { kRead, kWrite, kUpdate };

/// A buffer of any operation. One that is written must be written whole.
struct Buffer {
  Tensor tensor;
  Access access = Access::kRead;
};

}  // namespace sdcwatch
