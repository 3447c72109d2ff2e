#pragma once

#include <sdcwatch/verify/detail/passes/pass.hpp>

namespace sdcwatch::detail {

/// Measures how far two runs of one result are apart. `sum` counts the elements that differ, `bits`
/// gets the operand's bit if any does, and `largest` is the greatest difference in units of the
/// tolerance. Up to 1, another order of summing may explain it. Integers have no tolerance, and
/// never exceed it: a kernel may choose among indices that tie.
struct DeviationPass {
  StridedView first;
  const void* second;
  std::uint64_t operand_bit;
  Unwritten unwritten{};

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t units() const { return first.units(); }

  template <class Lanes>
  SDCWATCH_HOST_DEVICE void run(std::uint64_t unit, Lanes lanes, PassResult& result) const {
    const Dtype dtype = first.matrix.dtype;
    const BitLayout type(dtype);
    const StridedView::Chunk chunk = first.at(unit);
    std::uint32_t differ = 0;
    first.each(chunk, lanes, second, first.matrix.data,
               [&](auto again, auto own, auto /*i*/) { differ |= again != own ? 1 : 0; });
    if (!lanes.any(differ != 0)) return;

    // A sum that cancels errs in proportion to its terms, for which its neighbours stand in.
    double magnitudes = 0;
    first.each(chunk, OneByOne(lanes), second, nullptr, [&](auto again, auto /*own*/, auto /*i*/) {
      const double value = is_float(dtype) ? value_of(again, dtype) : 0;
      magnitudes += is_finite_value(value) ? magnitude_of(value) : 0;
    });
    const double usual = lanes.sum(magnitudes) / static_cast<double>(chunk.end - chunk.first);
    first.each(chunk, OneByOne(lanes), second, first.matrix.data,
               [&](auto again, auto own, auto i) {
                 if (again == own || unwritten.has(first, chunk, i, again, type)) return;
                 ++result.sum;
                 result.bits |= operand_bit;
                 if (is_float(dtype))
                   result.note_largest(
                       deviation(value_of(own, dtype), value_of(again, dtype), usual, type));
               });
  }

 private:
  SDCWATCH_HOST_DEVICE static double deviation(double a, double b, double usual,
                                               const BitLayout& type) {
    constexpr double kFar = 1e30;
    if (!is_finite_value(a) || !is_finite_value(b)) {
      // A sum near the end of the range may overflow in one order alone.
      return exponent_of(is_finite_value(a) ? a : b) >= type.bias - 2 ? 0 : kFar;
    }
    // Wide enough for some thousand terms that are each rounded to the result's type.
    const double tolerance = type.mantissa_bits > 23   ? 0x1p-20
                             : type.mantissa_bits > 10 ? 0x1p-7
                             : type.mantissa_bits > 3  ? 0x1p-2
                                                       : 1;
    double scale = magnitude_of(a) < magnitude_of(b) ? magnitude_of(a) : magnitude_of(b);
    scale = scale > usual ? scale : usual;
    scale = scale > type.least_normal() ? scale : type.least_normal();
    const double ratio = magnitude_of(a - b) / scale / tolerance;
    return ratio < kFar ? ratio : kFar;
  }
};

}  // namespace sdcwatch::detail
