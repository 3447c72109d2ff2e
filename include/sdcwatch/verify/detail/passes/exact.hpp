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
    const void* data = view.matrix.data;
    std::uint64_t sum = 0;
    view.each(view.at(unit), lanes, 0, [&](auto words, auto i, auto at, auto /*rolled*/) {
      const std::uint64_t product = (words.load(data, at) ^ (key + (i << 32))) * 0x9e3779b97f4a7c15;
      sum += product ^ (product >> 29);
    });
    result.sum += sum;
  }
};

/// Copies to a matrix with the same strides, applying `transform`.
struct CopyPass {
  StridedView from;
  void* to;
  Transform transform = 0;

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t units() const { return from.units(); }

  template <class Lanes>
  SDCWATCH_HOST_DEVICE void run(std::uint64_t unit, Lanes lanes, PassResult& /*result*/) const {
    const CopyPass pass = *this;  // A store could otherwise change any member.
    const BitLayout type(from.matrix.dtype);
    const std::uint64_t roll = (transform & kRoll) != 0 ? roll_of(from.matrix.rows) : 0;
    from.each(from.at(unit), lanes, roll, [&](auto words, auto /*i*/, auto at, auto rolled) {
      words.store(pass.to, at,
                  type.transformed(words.load(pass.from.matrix.data, rolled), pass.transform));
    });
  }
};

/// Compares a result with that of a run under `transform`, which has the same strides.
struct ComparePass {
  StridedView first;
  const void* second;
  Transform transform = 0;

  [[nodiscard]] SDCWATCH_HOST_DEVICE std::uint64_t units() const { return first.units(); }

  template <class Lanes>
  SDCWATCH_HOST_DEVICE void run(std::uint64_t unit, Lanes lanes, PassResult& result) const {
    const Dtype dtype = first.matrix.dtype;
    const BitLayout type(dtype);
    const std::uint64_t roll = (transform & kRoll) != 0 ? roll_of(first.matrix.rows) : 0;
    const StridedView::Chunk chunk = first.at(unit);
    std::uint32_t differ = 0;
    first.each(chunk, lanes, roll, [&](auto words, auto /*i*/, auto at, auto rolled) {
      differ |= type.transformed(words.load(first.matrix.data, rolled), transform) !=
                        words.load(second, at)
                    ? 1
                    : 0;
    });
    if (differ == 0) return;
    first.each(chunk, lanes, roll, [&](auto words, auto i, auto at, auto rolled) {
      const std::uint64_t expected =
          type.transformed(words.load(first.matrix.data, rolled), transform);
      const std::uint64_t found = words.load(second, at);
      if (expected == found || (transform != 0 && type.are_alike(expected, found))) return;
      const double error = is_float(dtype) ? value_of(expected, dtype) - value_of(found, dtype) : 0;
      note_wrong(result, first.index(chunk, i, roll),
                 error * power_of_two((transform & kScale) != 0 ? -kScaleExponent : 0));
      result.bits |= expected ^ found;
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
    view.each(view.at(unit), lanes, 0, [&](auto words, auto /*i*/, auto at, auto /*rolled*/) {
      const std::uint64_t bits = words.load(view.matrix.data, at) & (type.sign - 1);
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
