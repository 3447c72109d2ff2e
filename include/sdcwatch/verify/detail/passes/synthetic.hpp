#pragma once

// Synthetic operands for a GEMM of the job's shapes. A *probe* uses them to learn whether a
// transform is exact for that shape, and a *known-answer test* to compare the kernel with an exact
// product.

#include <sdcwatch/verify/detail/passes/pass.hpp>

namespace sdcwatch::detail {

/// A known answer repeats after this many rows and columns. They are primes, so that
/// every lane of every tile gets every value.
inline constexpr std::uint64_t kRowPeriod = 17;
inline constexpr std::uint64_t kColumnPeriod = 19;

enum class GemmOperand : std::uint8_t { kLeft, kRight, kAddend };

/// Fills one operand, for a probe or a known answer.
struct FillPass {
  StridedView view;
  GemmOperand factor;
  std::uint64_t depth;  ///< The length of the sums.
  std::uint64_t seed;
  /// For a known answer: the factors are integers of this many bits, times a power of two, so that
  /// every partial sum is exact in any order. 0 for a probe.
  int integer_bits = 0;

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t units() const { return view.units(); }

  template <class Lanes>
  SDCWATCH_HOST_DEVICE void run(std::uint64_t unit, Lanes lanes, PassResult& /*result*/) const {
    const BitLayout type(view.matrix.dtype);
    const StridedView::Chunk chunk = view.at(unit);
    void* data = const_cast<void*>(view.matrix.data);
    // By value, since a store could otherwise change any member.
    view.each(chunk, OneByOne(lanes), data, nullptr, [&, pass = *this](auto /*other*/, auto i) {
      const bool left = pass.factor == GemmOperand::kLeft;
      const std::uint64_t row = pass.view.row(chunk, i);
      const std::uint64_t column = pass.view.column(chunk, i);
      const std::uint64_t line = left ? row : column;
      const std::uint64_t term = left ? column : row;
      return type.bits_of(pass.integer_bits != 0 ? pass.integer(line, term)
                                                 : pass.noisy(line, term));
    });
  }

 private:
  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t draw(std::uint64_t line,
                                                        std::uint64_t term) const {
    return mix((seed + static_cast<std::uint64_t>(factor)) * 0xd6e8feb86659fd93 + (line << 32) +
               term);
  }

  /// A probe's element. The terms cancel in pairs, so an output is rounding noise alone. Any other
  /// order of summing then shows, even through bf16, which hides it in all but one of 10,000
  /// ordinary outputs.
  [[nodiscard]] SDCWATCH_HOST_DEVICE double noisy(std::uint64_t line, std::uint64_t term) const {
    const std::uint64_t half = depth / 2;
    double scale = factor == GemmOperand::kAddend ? 0x1p-12 : 16;
    if (factor != GemmOperand::kAddend && term >= half) {
      if (term >= 2 * half) return 0;
      term = 2 * half - 1 - term + half / 3;
      term -= term >= half ? half : 0;
      if (factor == GemmOperand::kRight) scale = -scale;
    }
    const std::uint64_t random = draw(line, term);
    const std::uint64_t exponent = 1023 - 1 - (random >> 52 & 7);
    return scale * bit_cast<double>((random & ~(std::uint64_t{0x7ff} << 52)) | exponent << 52);
  }

  /// A known answer's element. With an even seed the terms of a sum share their sign, so that it
  /// fills all 24 bits.
  [[nodiscard]] SDCWATCH_HOST_DEVICE double integer(std::uint64_t line, std::uint64_t term) const {
    if (factor == GemmOperand::kAddend) return 0;
    line = factor == GemmOperand::kLeft ? line % kRowPeriod : line % kColumnPeriod;
    const std::uint64_t of_line = draw(line, ~0U);
    const std::uint64_t random = draw(line, term);
    const std::uint64_t share =
        (160 + (of_line & 0xff) * 96 / 256) * (0xc000 + (random & 0x3fff)) >> 8;
    const auto value =
        static_cast<double>(static_cast<std::int64_t>((share << integer_bits) >> 16));
    const bool negative = ((seed % 2 == 0 ? of_line : random) >> 63) != 0;
    return (negative ? -value : value) *
           power_of_two(-integer_bits - static_cast<int>(of_line >> 8 & 3));
  }
};

}  // namespace sdcwatch::detail
