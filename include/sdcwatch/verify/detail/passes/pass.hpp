#pragma once

// A *pass* is a loop over matrices that the CPU and the GPU share. Its work is split into
// `units()`, which may run in any order. `run(unit, lanes, result)` does one unit. On a GPU the
// lanes are one warp. On a CPU they are one thread, which runs all the units in their order.

#include <algorithm>
#include <array>
#include <sdcwatch/ring/check_result.hpp>
#include <sdcwatch/verify/detail/passes/transforms.hpp>
#include <sdcwatch/verify/operand.hpp>

namespace sdcwatch::detail {

/// Counts a wrong element. `index` is its place in row-major order.
SDCWATCH_HOST_DEVICE inline void note_wrong(PassResult& result, std::uint64_t index,
                                            double error) noexcept {
  ++result.sum;
  result.note_least(index);
  if (is_finite_value(error)) result.note_largest(magnitude_of(error));
}

/// The lanes of a CPU.
struct OneLane {
  static constexpr std::uint64_t kCount = 1;
  SDCWATCH_HOST_DEVICE static constexpr std::uint64_t index() noexcept { return 0; }
  SDCWATCH_HOST_DEVICE static constexpr double sum(double value) noexcept { return value; }
};

SDCWATCH_HOST_DEVICE constexpr std::uint64_t offset_in(const Matrix& m, std::uint64_t batch,
                                                       std::uint64_t row,
                                                       std::uint64_t column) noexcept {
  return batch * m.batch_stride + row * m.row_stride + column * m.column_stride;
}

constexpr std::uint64_t elements_in(const Matrix& m) noexcept {
  return m.batches * m.rows * m.columns;
}

/// From the first element to the end of the last.
constexpr std::uint64_t extent_bytes(const Matrix& m) noexcept {
  if (elements_in(m) == 0) return 0;
  return (offset_in(m, m.batches - 1, m.rows - 1, m.columns - 1) + 1) * size_of(m.dtype);
}

/// Whether two elements share an address, other than through a stride of 0. Strides that interleave
/// without overlapping are taken to overlap too.
inline bool overlaps_itself(const Matrix& m) noexcept {
  std::array axes{std::pair(m.batch_stride, m.batches), std::pair(m.row_stride, m.rows),
                  std::pair(m.column_stride, m.columns)};
  std::ranges::sort(axes);
  std::uint64_t extent = 1;
  for (const auto& [stride, size] : axes) {
    if (stride == 0 || size <= 1) continue;
    if (stride < extent) return true;
    extent += stride * (size - 1);
  }
  return false;
}

/// Iterates over the elements that a matrix stores. A *line* is a row or a column, whichever has
/// the shorter stride, and a unit of work is a *chunk* of one line.
class StridedView {
 public:
  static constexpr std::uint64_t kChunk = 2048;

  struct Chunk {
    std::uint64_t batch, line, first, end;
  };

  explicit StridedView(const Matrix& whole) noexcept : matrix(whole) {
    if (matrix.batch_stride == 0 && matrix.batches > 1) matrix.batches = 1;
    if (matrix.row_stride == 0 && matrix.rows > 1) matrix.rows = 1;
    if (matrix.column_stride == 0 && matrix.columns > 1) matrix.columns = 1;
    along_rows =
        matrix.rows == 1 || (matrix.columns > 1 && matrix.column_stride <= matrix.row_stride);
    length = along_rows ? matrix.columns : matrix.rows;
    stride = along_rows ? matrix.column_stride : matrix.row_stride;
    lines_ = along_rows ? matrix.rows : matrix.columns;
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t units() const noexcept {
    return matrix.batches * lines_ * ceil_div(length, kChunk);
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE Chunk at(std::uint64_t unit) const noexcept {
    const std::uint64_t per_line = ceil_div(length, kChunk);
    const std::uint64_t first = unit % per_line * kChunk;
    return {unit / per_line / lines_, unit / per_line % lines_, first,
            first + kChunk < length ? first + kChunk : length};
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t row(const Chunk& s, std::uint64_t i) const {
    return along_rows ? s.line : i;
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t column(const Chunk& s, std::uint64_t i) const {
    return along_rows ? i : s.line;
  }
  /// The offset of element `i` of a chunk, or of the one `roll` rows further on.
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t offset(const Chunk& s, std::uint64_t i,
                                                          std::uint64_t roll = 0) const {
    const std::uint64_t moved = row(s, i) + roll;
    return offset_in(matrix, s.batch, moved < matrix.rows ? moved : moved - matrix.rows,
                     column(s, i));
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t index(const Chunk& s, std::uint64_t i,
                                                         std::uint64_t roll = 0) const {
    return (s.batch * matrix.rows + (row(s, i) + roll) % matrix.rows) * matrix.columns +
           column(s, i);
  }

  /// Calls `visit(words, i, offset, rolled_offset)` for this lane's share of a chunk.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
  template <class Lanes, class Visit>
  SDCWATCH_HOST_DEVICE void each(const Chunk& s, Lanes lanes, std::uint64_t roll,
                                 Visit&& visit) const {
    const std::uint64_t base = offset(s, 0);
    const std::uint64_t rolled_base = along_rows ? offset(s, 0, roll) : base;
    const std::uint64_t shift = along_rows ? 0 : roll;
    const std::uint64_t step = stride;
    const std::uint64_t size = length;
    const std::uint64_t end = s.end;
    with_words(matrix.dtype, [&](auto words) {
      if (Lanes::kCount == 1 && step == 1) {  // Loops that a compiler can vectorise.
        const std::uint64_t wrap = size - shift < s.first ? s.first
                                   : size - shift < end   ? size - shift
                                                          : end;
        for (std::uint64_t i = s.first; i < wrap; ++i)
          visit(words, i, base + i, rolled_base + shift + i);
        for (std::uint64_t i = wrap; i < end; ++i)
          visit(words, i, base + i, rolled_base + shift - size + i);
        return;
      }
      for (std::uint64_t i = s.first + lanes.index(); i < end; i += Lanes::kCount) {
        const std::uint64_t moved = i + shift < size ? i + shift : i + shift - size;
        visit(words, i, base + i * step, rolled_base + moved * step);
      }
    });
  }

  Matrix matrix;
  bool along_rows;
  std::uint64_t length;
  std::uint64_t stride;

 private:
  std::uint64_t lines_;
};

}  // namespace sdcwatch::detail
