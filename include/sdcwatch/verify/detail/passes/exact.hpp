#pragma once

// The passes that copy and compare bits.

#include <sdcwatch/verify/detail/passes/pass.hpp>

namespace sdcwatch::detail {

/// Adds a digest to `sum`. Unlike a scan, it follows strides, and so leaves out the holes between
/// rows.
struct DigestPass {
  StridedView view;
  std::uint64_t salt = 0;  ///< Tells apart the matrices that share a result.

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t units() const { return view.units(); }

  template <class Lanes>
  SDCWATCH_HOST_DEVICE void run(std::uint64_t unit, Lanes lanes, PassResult& result) const {
    const std::uint64_t key = mix(salt, unit);
    std::uint64_t sum = 0;
    view.each(view.at(unit), lanes, view.matrix.data, nullptr,
              [&](auto bits, auto /*other*/, auto i) {
                const std::uint64_t product = (bits ^ (key + (i << 32))) * 0x9e3779b97f4a7c15;
                sum += product ^ (product >> 29);
              });
    result.sum += sum;
  }
};

/// Sets each element of `to` to its counterpart in the view's matrix, negated and scaled as
/// `transform` says.
struct CopyPass {
  StridedView from;
  void* to;
  Transform transform = 0;

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t units() const { return from.units(); }

  template <class Lanes>
  SDCWATCH_HOST_DEVICE void run(std::uint64_t unit, Lanes lanes, PassResult& /*result*/) const {
    // By value, since a store could otherwise change any member.
    from.each(from.at(unit), lanes, to, from.matrix.data,
              [type = BitLayout(from.matrix.dtype), applied = transform](auto bits, auto /*i*/) {
                return type.transformed(bits, applied);
              });
  }
};

/// Compares each element of `found` with its counterpart in the view's matrix, negated and scaled
/// as `transform` says.
struct ComparePass {
  StridedView expected;
  const void* found;
  Transform transform = 0;
  bool is_repeat = transform == 0;  ///< Then even a zero's sign and a NaN's bits must agree.
  Unwritten unwritten{};

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t units() const { return expected.units(); }

  template <class Lanes>
  SDCWATCH_HOST_DEVICE void run(std::uint64_t unit, Lanes lanes, PassResult& result) const {
    const Dtype dtype = expected.matrix.dtype;
    const BitLayout type(dtype);
    const StridedView::Chunk chunk = expected.at(unit);
    std::uint32_t differ = 0;
    expected.each(chunk, lanes, found, expected.matrix.data,
                  [&](auto seen, auto other, auto /*i*/) {
                    differ |= type.transformed(other, transform) != seen ? 1 : 0;
                  });
    if (!lanes.any(differ != 0)) return;
    expected.each(
        chunk, OneByOne(lanes), found, expected.matrix.data, [&](auto seen, auto other, auto i) {
          const std::uint64_t right = type.transformed(other, transform);
          if (right == seen || (!is_repeat && type.are_alike(right, seen))) return;
          if (unwritten.has(expected, chunk, i, seen, type)) return;
          const double error = is_float(dtype) ? value_of(right, dtype) - value_of(seen, dtype) : 0;
          note_wrong(result, expected.index(chunk, i),
                     error * power_of_two((transform & kScale) != 0 ? -kScaleExponent : 0));
          result.bits |= right ^ seen;
        });
  }
};

/// The largest magnitude, and the least that is not zero. `sum` counts those that are not finite.
struct RangePass {
  StridedView view;

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t units() const { return view.units(); }

  template <class Lanes>
  SDCWATCH_HOST_DEVICE void run(std::uint64_t unit, Lanes lanes, PassResult& result) const {
    const BitLayout type(view.matrix.dtype);
    view.each(view.at(unit), OneByOne(lanes), view.matrix.data, nullptr,
              [&](auto element, auto /*other*/, auto /*i*/) {
                const std::uint64_t bits = element & (type.sign - 1);
                if (bits == 0) return;
                if (bits >= type.non_finite) return static_cast<void>(++result.sum);
                // The caller's floating-point mode may read a subnormal as zero.
                const double magnitude =
                    bits >> type.mantissa_bits == 0 ? 0 : value_of(bits, view.matrix.dtype);
                result.note_largest(magnitude);
                result.note_least(bit_cast<std::uint64_t>(magnitude));
              });
  }
};

}  // namespace sdcwatch::detail
