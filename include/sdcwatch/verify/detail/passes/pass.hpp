#pragma once

// A *pass* is work on matrices that the CPU and the GPU share. It has `units()`, which may run in
// any order, and `run(unit, lanes, result)`, where the lanes are one warp. Or they are one thread,
// which runs all the units in their order.

#include <algorithm>
#include <array>
#include <sdcwatch/verify/detail/passes/transforms.hpp>
#include <sdcwatch/verify/operand.hpp>

namespace sdcwatch::detail {

/// Its parts merge in any order, with integer atomics.
struct PassResult {
  std::uint64_t sum;
  std::uint64_t bits;     ///< Merged by OR.
  std::uint64_t largest;  ///< The bits of a magnitude in double precision.
  std::uint64_t least;    ///< Inverted, so that zeros stand for nothing.

  SDCWATCH_HOST_DEVICE void note_largest(double magnitude) noexcept {
    const auto word = bit_cast<std::uint64_t>(magnitude);
    largest = word > largest ? word : largest;
  }
  SDCWATCH_HOST_DEVICE void note_least(std::uint64_t value) noexcept {
    least = ~value > least ? ~value : least;
  }
  /// An element, by its index in the order of rows, is wrong.
  SDCWATCH_HOST_DEVICE void note_wrong(std::uint64_t index, double error) noexcept {
    ++sum;
    note_least(index);
    if (is_finite_value(error)) note_largest(magnitude_of(error));
  }
};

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

/// In any other way than by a stride of 0. It may be wrong for strides that interleave.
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

/// Goes through the elements that a matrix stores, in stretches along its shorter stride.
class StridedView {
 public:
  static constexpr std::uint64_t kStretch = 2048;

  struct Stretch {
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
    return matrix.batches * lines_ * ceil_div(length, kStretch);
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE Stretch at(std::uint64_t unit) const noexcept {
    const std::uint64_t per_line = ceil_div(length, kStretch);
    const std::uint64_t first = unit % per_line * kStretch;
    return {unit / per_line / lines_, unit / per_line % lines_, first,
            first + kStretch < length ? first + kStretch : length};
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t row(const Stretch& s, std::uint64_t i) const {
    return along_rows ? s.line : i;
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t column(const Stretch& s, std::uint64_t i) const {
    return along_rows ? i : s.line;
  }
  /// Of the element `roll` rows further on.
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t offset(const Stretch& s, std::uint64_t i,
                                                          std::uint64_t roll = 0) const {
    const std::uint64_t moved = row(s, i) + roll;
    return offset_in(matrix, s.batch, moved < matrix.rows ? moved : moved - matrix.rows,
                     column(s, i));
  }
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t index(const Stretch& s, std::uint64_t i,
                                                         std::uint64_t roll = 0) const {
    return (s.batch * matrix.rows + (row(s, i) + roll) % matrix.rows) * matrix.columns +
           column(s, i);
  }

  /// Calls `visit(words, i, offset, rolled_offset)` for this lane's share of a stretch.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
  template <class Lanes, class Visit>
  SDCWATCH_HOST_DEVICE void each(const Stretch& s, Lanes lanes, std::uint64_t roll,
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
