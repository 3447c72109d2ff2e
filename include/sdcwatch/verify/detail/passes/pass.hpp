#pragma once

// A *pass* is a loop over matrices that the CPU and the GPU share. Its work is split into
// `units()`, which may run in any order. `run(unit, lanes, result)` does one unit. On a CPU the
// lanes are one thread, and on a GPU one warp or one block. See kernels/pass.cuh.

#include <algorithm>
#include <array>
#include <sdcwatch/ring/check_result.hpp>
#include <sdcwatch/verify/detail/passes/sweep.hpp>
#include <sdcwatch/verify/operand.hpp>

namespace sdcwatch::detail {

/// Counts a wrong element. `index` is its place in row-major order.
SDCWATCH_HOST_DEVICE inline void note_wrong(PassResult& result, std::uint64_t index,
                                            double error) noexcept {
  ++result.sum;
  result.note_least(index);
  if (is_finite_value(error)) result.note_largest(magnitude_of(error));
}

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
///
/// Each element has a *counterpart* in another buffer with the same strides. It is in the same
/// place, unless the view is `rolled` or `repeating`.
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
    along_rows_ =
        matrix.rows == 1 || (matrix.columns > 1 && matrix.column_stride <= matrix.row_stride);
    period_ = {matrix.batches, matrix.rows, matrix.columns};
  }

  /// The counterparts are as many rows further on as `transform` says.
  [[nodiscard]] StridedView rolled(Transform transform) const noexcept {
    StridedView view = *this;
    view.roll_ = (transform & kRoll) != 0 ? roll_of(matrix.rows) : 0;
    return view;
  }

  /// The counterparts are those in the first batch's first `rows` and `columns`, over and over.
  [[nodiscard]] StridedView repeating(std::uint64_t rows, std::uint64_t columns) const noexcept {
    StridedView view = *this;
    view.period_ = {1, rows, columns};
    return view;
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t units() const noexcept {
    return matrix.batches * lines() * ceil_div(length(), kChunk);
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE Chunk at(std::uint64_t unit) const noexcept {
    const std::uint64_t per_line = ceil_div(length(), kChunk);
    const std::uint64_t first = unit % per_line * kChunk;
    return {unit / per_line / lines(), unit / per_line % lines(), first,
            first + kChunk < length() ? first + kChunk : length()};
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t row(const Chunk& s, std::uint64_t i) const {
    return along_rows_ ? s.line : i;
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t column(const Chunk& s, std::uint64_t i) const {
    return along_rows_ ? i : s.line;
  }
  /// The place in row-major order of element `i` of a chunk, before the rows were rolled.
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t index(const Chunk& s, std::uint64_t i) const {
    return (s.batch * matrix.rows + (row(s, i) + roll_) % matrix.rows) * matrix.columns +
           column(s, i);
  }

  /// Calls `visit` for this lane's share of a chunk. See `Sweep::visit_one` for the arguments.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
  template <class Lanes, class Own, class Other, class Visit>
  SDCWATCH_HOST_DEVICE void each(const Chunk& s, Lanes /*lanes*/, Own* own, Other other,
                                 Visit&& visit) const {
    const std::uint64_t batch = wrapped(s.batch, period_.batches);
    const Sweep sweep{
        .first = s.first,
        .end = s.end,
        .step = along_rows_ ? matrix.column_stride : matrix.row_stride,
        .own_start = offset_in(matrix, s.batch, row(s, 0), column(s, 0)),
        .other_start = along_rows_
                           ? offset_in(matrix, batch, wrapped(s.line + roll_, period_.rows), 0)
                           : offset_in(matrix, batch, 0, wrapped(s.line, period_.columns)),
        .shift = along_rows_ ? 0 : roll_,
        .period = along_rows_ ? period_.columns : period_.rows};
    with_words(matrix.dtype, [&](auto words) { Lanes::run(sweep, words, own, other, visit); });
  }

  Matrix matrix;

 private:
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t length() const noexcept {
    return along_rows_ ? matrix.columns : matrix.rows;
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t lines() const noexcept {
    return along_rows_ ? matrix.rows : matrix.columns;
  }

  bool along_rows_;
  std::uint64_t roll_ = 0;
  struct {
    std::uint64_t batches, rows, columns;
  } period_{};
};

/// Tells which elements of a result the second run has not written.
struct Unwritten {
  bool is_poisoned = false;      ///< See `Operand::is_poisoned`.
  const void* before = nullptr;  ///< The old content, for `Operand::is_partly_updated`.

  /// `again` is the second run's element `i` of the chunk.
  template <class Word>
  [[nodiscard]] SDCWATCH_HOST_DEVICE bool has(const StridedView& view,
                                              const StridedView::Chunk& chunk, std::uint64_t i,
                                              Word again, const BitLayout& type) const {
    if (before == nullptr) return is_poisoned && type.is_poison(again);
    return again == Words<Word>::load(before, offset_in(view.matrix, chunk.batch,
                                                        view.row(chunk, i), view.column(chunk, i)));
  }
};

}  // namespace sdcwatch::detail
