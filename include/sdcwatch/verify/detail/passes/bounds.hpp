#pragma once

// The pass that holds a GEMM's result to a rounding bound, in double precision. docs/verify.md
// derives it.

#include <cmath>
#include <sdcwatch/verify/detail/passes/synthetic.hpp>

namespace sdcwatch::detail {

/// A sum, and the sum of the magnitudes of its terms.
struct SumWithMagnitude {
  double value = 0;
  double magnitude_sum = 0;
};

/// d = alpha · a · b + beta · c, and how far off a healthy d may be.
struct Product {
  Matrix a, b, c, d;
  double alpha = 1;
  double beta = 0;
  double relative = 0;  ///< As a share of the sum of the terms' magnitudes.
  double absolute = 0;  ///< For what underflows.
  double limit = 0;     ///< From this sum of magnitudes up, a partial sum may overflow.

  /// Sets the bound for sums in that precision.
  void bound_by(Accumulation accumulation) noexcept {
    const bool wide = accumulation == Accumulation::kFloat64;
    const BitLayout out(d.dtype);
    const auto terms = static_cast<double>(a.columns + 4);
    // Four times the unit roundoff: tensor cores truncate, and so does the reference round.
    relative = std::expm1(terms * (wide ? 0x1p-51 : 0x1p-22));
    if (accumulation == Accumulation::kTensorFloat32) relative += 0x1.1p-9;
    // The product may be rounded before the addend joins it.
    const int roundings = accumulation == Accumulation::kUnknown ? 8 : beta != 0 ? 2 : 0;
    relative += roundings * power_of_two(-out.mantissa_bits - 1);
    absolute = 2 * out.least_normal() +
               2 * terms * (1 + std::abs(alpha)) * power_of_two(wide ? -1022 : -126);
    limit = power_of_two(wide || out.bias < 127 ? out.bias : 127) / 2 /
            std::max(1.0, 1 / std::abs(alpha));
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE SumWithMagnitude element(const Matrix& m,
                                                              std::uint64_t offset) const {
    if (m.dtype == Dtype::kFloat32 || m.dtype == Dtype::kBFloat16) {
      const std::uint32_t bits = m.dtype == Dtype::kFloat32
                                     ? Words<std::uint32_t>::load(m.data, offset)
                                     : std::uint32_t{Words<std::uint16_t>::load(m.data, offset)}
                                           << 16;
      const double value = bit_cast<float>(bits);
      if ((bits >> 23 & 0xff) - 1 < 0xfe) return {value, magnitude_of(value)};
    }
    return any_element(m, offset);
  }

  /// A subnormal may be read as zero, so its magnitude is made large enough to allow for losing its
  /// whole term.
  [[nodiscard]] SDCWATCH_HOST_DEVICE SumWithMagnitude any_element(const Matrix& m,
                                                                  std::uint64_t offset) const {
    return dispatch(m.dtype, [&](auto tag) -> SumWithMagnitude {
      using F = Format<decltype(tag)::kValue>;
      const auto bits =
          static_cast<typename F::Bits>(Words<typename F::Bits>::load(m.data, offset));
      if (!F::is_finite(bits)) return {bit_cast<double>(~std::uint64_t{0} >> 1), limit};
      const double value = F::value(bits);
      const std::uint64_t magnitude = bits & F::kMagnitude;
      const bool subnormal = magnitude != 0 && magnitude >> F::kMantissaBits == 0;
      return {value, subnormal ? 2 * power_of_two(1 - F::kBias) / (relative + 0x1p-60)
                               : magnitude_of(value)};
    });
  }

  /// Sums `term(i)`, which gives a `SumWithMagnitude`, across the lanes.
#ifdef __NVCC__
#pragma nv_exec_check_disable
#endif
  template <class Lanes, class Term>
  SDCWATCH_HOST_DEVICE static SumWithMagnitude sum(Lanes lanes, std::uint64_t count, Term&& term) {
    SumWithMagnitude total;
    for (std::uint64_t i = lanes.index(); i < count; i += Lanes::count()) {
      const SumWithMagnitude one = term(i);
      total.value += one.value;
      total.magnitude_sum += one.magnitude_sum;
    }
    return {lanes.sum(total.value), lanes.sum(total.magnitude_sum)};
  }

  /// Notes an output that is outside the bound. `found.magnitude_sum` is how far the rounding of
  /// the outputs may have moved `found.value`.
  SDCWATCH_HOST_DEVICE void test(SumWithMagnitude product, SumWithMagnitude addend,
                                 SumWithMagnitude found, std::uint64_t index,
                                 PassResult& result) const {
    const double exact = alpha * product.value + beta * addend.value;
    const double magnitude_sum =
        magnitude_of(alpha) * product.magnitude_sum + magnitude_of(beta) * addend.magnitude_sum;
    if (!is_finite_value(exact) || !is_finite_value(magnitude_sum) || magnitude_sum >= limit ||
        product.magnitude_sum >= limit)
      return;
    const double error = found.value - exact;
    if (!is_finite_value(error) ||
        magnitude_of(error) > relative * magnitude_sum + found.magnitude_sum)
      note_wrong(result, index, error);
  }

  [[nodiscard]] SDCWATCH_HOST_DEVICE SumWithMagnitude output(std::uint64_t offset,
                                                             int mantissa_bits) const {
    const double value = element(d, offset).value;
    const int half_unit = is_finite_value(value) ? exponent_of(value) - mantissa_bits - 1 : 0;
    return {value, power_of_two(half_unit) + absolute};
  }
};

/// Computes some outputs in double precision: the top left corner of a known answer, or else a
/// sample drawn from `seed`.
struct BoundPass {
  static constexpr std::uint64_t kSamples = 64;

  Product product;
  bool corner = false;
  std::uint64_t seed = 0;

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t units() const {
    return corner ? kRowPeriod * kColumnPeriod : kSamples;
  }

  /// The length of a unit. There are so few that a GPU gives each a whole block.
  [[nodiscard]] std::uint64_t terms() const noexcept { return product.a.columns; }

  template <class Lanes>
  SDCWATCH_HOST_DEVICE void run(std::uint64_t unit, Lanes lanes, PassResult& result) const {
    const Product& p = product;
    const std::uint64_t batch = corner ? 0 : mix(seed, unit, 0) % p.d.batches;
    const std::uint64_t row = corner ? unit / kColumnPeriod : mix(seed, unit, 1) % p.d.rows;
    const std::uint64_t column = corner ? unit % kColumnPeriod : mix(seed, unit, 2) % p.d.columns;
    if (row >= p.d.rows || column >= p.d.columns) return;
    const SumWithMagnitude dot = Product::sum(lanes, p.a.columns, [&](std::uint64_t i) {
      const SumWithMagnitude left = p.element(p.a, offset_in(p.a, batch, row, i));
      const SumWithMagnitude right = p.element(p.b, offset_in(p.b, batch, i, column));
      return SumWithMagnitude{left.value * right.value, left.magnitude_sum * right.magnitude_sum};
    });
    if (lanes.index() != 0) return;
    p.test(dot,
           p.beta != 0 ? p.element(p.c, offset_in(p.c, batch, row, column)) : SumWithMagnitude{},
           p.output(offset_in(p.d, batch, row, column), BitLayout(p.d.dtype).mantissa_bits),
           (batch * p.d.rows + row) * p.d.columns + column, result);
  }
};

}  // namespace sdcwatch::detail
